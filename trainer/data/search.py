"""Finding the objects that a loader is made of: its datasets, samplers, transforms and generators."""

import random
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ..utils import nested

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LOADER_PARTS = (Dataset, Sampler, DataLoader)
_SHORT = 32  # A longer container usually holds samples, and then only its first item is searched.
_MOST_PARTS = 20_000
_IGNORED = ("trainer", "_trainer", "_iterator")

_Kind = Literal["generator", "container", "function", "module", "provider", "object", "other"]


def find_parts(root: Any) -> dict[str, Any]:
    """`root` and all that it holds at any depth, by paths such as ".dataset.transform", outermost first.

    The search follows attributes, containers, closures and bound methods. It lists a model but does not
    enter it. A generator is listed under each name that holds it, and anything else once.
    """
    cls: type = type(root)
    found, seen, queue = {"": root}, {id(root)}, deque([("", root, _kind_of(cls))])
    while queue and len(found) < _MOST_PARTS:
        path, parent, kind = queue.popleft()
        for name, child in _children(parent, kind):
            child_type: type = type(child)
            kind_of_child = _kind_of(child_type)
            if kind_of_child == "other" or name in _IGNORED or id(child) in seen:
                continue
            found[f"{path}.{name}"] = child
            if kind_of_child != "generator":
                seen.add(id(child))
                queue.append((f"{path}.{name}", child, kind_of_child))
    return found


@lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind:
    if issubclass(cls, GENERATORS):
        return "other" if issubclass(cls, random.SystemRandom) else "generator"
    if issubclass(cls, list | tuple | dict | deque):
        return "container"
    if issubclass(cls, FunctionType | MethodType | BuiltinMethodType | partial):
        return "function"
    if issubclass(cls, nn.Module):
        return "module"
    if issubclass(cls, _LOADER_PARTS):
        return "object"
    package = cls.__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("numpy", "treadle")
    if issubclass(cls, Tensor | type) or (is_library and cls is not SimpleNamespace):
        return "other"
    return "provider" if hasattr(cls, "train_dataloader") else "object"


def _children(parent: Any, kind: _Kind) -> Iterable[tuple[Any, Any]]:
    if kind == "object":
        return nested.attributes(parent).items()
    if kind == "container":
        return _items(parent) if parent else ()
    if kind == "function":  # A closure may also see another stage's data, which is no part of this loader.
        return [(name, child) for name, child in _captured(parent) if not isinstance(child, _LOADER_PARTS)]
    if kind == "provider":  # A DataModule holds every stage's data.
        return [(name, child) for name, child in vars(parent).items() if isinstance(child, GENERATORS)]
    return vars(parent).items() if kind == "module" and not is_model(parent) else ()


def is_model(value: object) -> bool:
    """Whether this is a module that trains, as opposed to a transform."""
    is_module = isinstance(value, nn.Module)
    return is_module and (hasattr(value, "training_step") or next(value.parameters(), None) is not None)  # type: ignore[attr-defined]


def _items(container: Any) -> list[tuple[Any, Any]]:
    is_dict = isinstance(container, dict)
    values = container.values() if is_dict else container
    is_searched = len(container) <= _SHORT or _is_worth_searching(*islice(values, 2))
    items = islice(container.items() if is_dict else enumerate(container), _MOST_PARTS if is_searched else 1)
    # The text of another kind of key might hold its address, which differs after a resume.
    return [(key if isinstance(key, str | int) else number, item) for number, (key, item) in enumerate(items)]


def _is_worth_searching(first: Any, second: Any) -> bool:
    """Whether a long container holds datasets, transforms or generators, judging by two of its items."""
    if isinstance(first, _LOADER_PARTS + GENERATORS) or callable(first):
        return True
    cls: type = type(first)
    if _kind_of(cls) != "object":
        return False
    of_second = nested.attributes(second)
    return any(
        isinstance(value, GENERATORS) and value is not of_second.get(name)
        for name, value in nested.attributes(first).items()
    )


def _captured(function: Any) -> list[tuple[Any, Any]]:
    if isinstance(function, partial):
        return [("func", function.func), *enumerate(function.args), *function.keywords.items()]
    if not isinstance(function, FunctionType):
        return [("self", function.__self__)]
    found: list[tuple[Any, Any]] = [
        ("defaults", function.__defaults__),
        ("keywords", function.__kwdefaults__),
    ]
    # `cell_contents` raises for a variable that is not yet assigned.
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            found.append((number, cell.cell_contents))
    return found


def has_state(value: object) -> bool:
    """Whether `value` can save and load its own state."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_data(value: object) -> bool:
    """Whether this is a loader, sampler or dataset of any library, as opposed to a container or a module."""
    cls: type = type(value)
    return _kind_of(cls) == "object" and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__"))


def is_unpatched(cls: type, *names: str) -> bool:
    """Whether these methods are still the functions that the class's own module defined."""
    home = vars(sys.modules[cls.__module__])
    return all(getattr(vars(cls).get(name), "__globals__", None) is home for name in names)
