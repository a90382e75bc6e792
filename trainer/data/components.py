"""Finds the objects that a loader is made of, and tells their kinds apart.

Those objects are the loader's *components*: its datasets, samplers, transforms and generators. Each is known
by its path from the loader, such as ".dataset.transform", which stays the same after a resume.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset

from .. import rng
from ..utils import nested
from ..utils.torch_private import LOADER_ITERATOR
from .plain_values import SHORT_CONTAINER

_DATA_TYPES = (Dataset, Sampler, DataLoader)
_IGNORED_NAMES = ("trainer", "_trainer", LOADER_ITERATOR)
_MAX_COMPONENTS = 20_000
_ENDLESS = 2**40  # Endless data often gives `sys.maxsize` as its length, which a loader then divides.
_Category = Literal["generator", "container", "function", "module", "datamodule", "object", "other"]


def find_components(root: Any) -> dict[str, Any]:
    """`root` and everything that it holds at any depth, by path, outermost first.

    The search follows attributes, containers, closures and bound methods. It lists a model but does not
    enter it. A generator is listed under each name that holds it, and anything else once.
    """
    root_type: type = type(root)
    found = {"": root}
    seen = {id(root)}
    queue = deque([("", root, category_of(root_type))])
    while queue and len(found) < _MAX_COMPONENTS:
        parent_path, parent, parent_category = queue.popleft()
        for name, child in _children(parent, parent_category):
            child_type: type = type(child)
            category = category_of(child_type)
            if category == "other" or name in _IGNORED_NAMES or id(child) in seen:
                continue
            path = f"{parent_path}.{name}"
            found[path] = child
            if category != "generator":
                seen.add(id(child))
                queue.append((path, child, category))
    return found


@lru_cache(maxsize=1024)
def category_of(cls: type) -> _Category:
    """How the search treats objects of this class."""
    if issubclass(cls, rng.GENERATOR_TYPES):
        return "other" if issubclass(cls, random.SystemRandom) else "generator"
    if issubclass(cls, list | tuple | dict | deque):
        return "container"
    if issubclass(cls, FunctionType | MethodType | BuiltinMethodType | partial):
        return "function"
    if issubclass(cls, nn.Module):
        return "module"
    if issubclass(cls, _DATA_TYPES):
        return "object"
    package = cls.__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("numpy", "treadle")
    if issubclass(cls, Tensor | type) or (is_library and cls is not SimpleNamespace):
        return "other"
    return "datamodule" if hasattr(cls, "train_dataloader") else "object"


def _children(parent: Any, category: _Category) -> Iterable[tuple[Any, Any]]:
    if category == "object":
        return nested.attributes(parent).items()
    if category == "container":
        return _items_to_search(parent) if parent else ()
    # A closure or a DataModule may also hold another stage's data, which does not belong to this loader.
    if category == "function":
        return [(name, child) for name, child in _bound_values(parent) if not isinstance(child, _DATA_TYPES)]
    if category == "datamodule":
        return [
            (name, child) for name, child in vars(parent).items() if isinstance(child, rng.GENERATOR_TYPES)
        ]
    return vars(parent).items() if category == "module" and not is_model(parent) else ()


def _items_to_search(container: Any) -> list[tuple[Any, Any]]:
    is_dict = isinstance(container, dict)
    values = container.values() if is_dict else container
    items = container.items() if is_dict else enumerate(container)
    searches_all = len(container) <= SHORT_CONTAINER or _is_worth_searching(*islice(values, 2))
    searched = islice(items, _MAX_COMPONENTS if searches_all else 1)
    # The text of any other kind of key might hold its address, which differs after a resume.
    return [(key if isinstance(key, str | int) else at, item) for at, (key, item) in enumerate(searched)]


def _is_worth_searching(first: Any, second: Any) -> bool:
    """Whether a long container holds datasets, transforms or generators, judging by two of its items."""
    if isinstance(first, _DATA_TYPES + rng.GENERATOR_TYPES) or callable(first):
        return True
    cls: type = type(first)
    if category_of(cls) != "object":
        return False
    of_second = nested.attributes(second)
    return any(
        isinstance(value, rng.GENERATOR_TYPES) and value is not of_second.get(name)
        for name, value in nested.attributes(first).items()
    )


def _bound_values(function: Any) -> list[tuple[Any, Any]]:
    """What a partial, a bound method or a closure holds."""
    if isinstance(function, partial):
        return [("func", function.func), *enumerate(function.args), *function.keywords.items()]
    if not isinstance(function, FunctionType):
        return [("self", function.__self__)]
    found: dict[Any, Any] = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable has not been assigned yet.
            found[number] = cell.cell_contents
    return list(found.items())


def is_model(value: Any) -> bool:
    """Whether this is a module that trains, as opposed to a transform."""
    if not isinstance(value, nn.Module):
        return False
    return hasattr(value, "training_step") or next(value.parameters(), None) is not None


def is_data(value: object) -> bool:
    """Whether this is a loader, sampler or dataset of any library, as opposed to a container or a module."""
    cls: type = type(value)
    return category_of(cls) == "object" and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__"))


def decides_order(component: object) -> bool:
    """Whether a component is a sampler, an iterable dataset, a `Subset`, or a wrapper around one of those."""
    cls = type(component)
    if cls is DataLoader or cls.__module__.startswith("datasets."):
        return False
    return isinstance(component, IterableDataset | Subset) or not hasattr(cls, "__getitem__")


def with_set_epoch(components: dict[str, Any]) -> dict[str, Any]:
    """The loaders, samplers and datasets among the components that have a `set_epoch` method."""
    return {
        path: item for path, item in components.items() if is_data(item) and hasattr(type(item), "set_epoch")
    }


def has_state(value: object) -> bool:
    """Whether `value` can save and load its own state."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_hf_stream(value: object) -> bool:
    """Whether this is a streaming dataset of Hugging Face's `datasets`.

    Its `state_dict` is only a position within an epoch, and its order follows from `set_epoch` alone.
    """
    stream_type = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_type is not None and isinstance(value, stream_type)


def rewind_hf_streams(components: dict[str, Any]) -> None:
    """Clear the positions loaded into Hugging Face streams. Each later iteration would begin there too."""
    for stream in filter(is_hf_stream, components.values()):
        stream.load_state_dict(None)


def length_or_none(value: Any) -> int | None:
    """`len(value)`, or `None` if it is absent, raises or is infinite."""
    try:
        length = len(value)
    except Exception:  # Each library refuses in its own way.
        return None
    return length if length < _ENDLESS else None
