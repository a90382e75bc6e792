"""Describes any value as short text that is the same in every process.

A run's hyperparameters and config are stored as such fingerprints. Comparing them tells whether two runs are
the same experiment, and gives the user a readable list of the differences.
"""

import dataclasses
import functools
import hashlib
import inspect
import numbers
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import nested, omega

_MAX_TEXT = 120
_MAX_ELEMENTS = 2**20  # Of a larger tensor, about this many evenly spaced elements are read.
_MAX_ITEMS = 1000  # Of a longer list or dict, about this many items are read.
_MAX_OBJECT_DEPTH = 3  # An object nested in this many others is described by its class alone.
_KNOWN_BY_REPR = (type(None), bool, bytes, range, slice, date, time, timedelta, Decimal, np.dtype)


def fingerprints(values: Mapping[str, Any]) -> dict[str, str]:
    """The fingerprint of each value. Mappings, namespaces and dataclasses are flattened to dotted keys."""
    flat: dict[str, str] = {}
    if omega.is_config(values):
        values = omega.with_references_resolved(values)
    for name, value in values.items():
        try:
            flat |= _flatten(str(name), value, ())
        except Exception:  # A user's container can fail in any way, and must not fail their constructor.
            flat[str(name)] = qualified_name(type(value))
    return flat


def qualified_name(named: Any) -> str:
    """The dotted name of a class or function, the same whether its file is the script or is imported."""
    module = getattr(named, "__module__", None) or "builtins"
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    prefix = _import_name(file) if file else module
    name: str = getattr(named, "__qualname__", None) or named.__name__
    return name if prefix in ("builtins", "__main__", "__mp_main__") else f"{prefix}.{name}"


@functools.cache
def _import_name(file: str) -> str:
    """The dotted name under which a file would be imported, judged by the `__init__.py` files above it."""
    path = Path(file).absolute()
    parts = [] if path.stem == "__init__" else [path.name.partition(".")[0]]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _flatten(name: str, value: Any, parents: tuple[int, ...]) -> dict[str, str]:
    if omega.is_config(value):
        value = omega.with_references_resolved(value)
    children = _named_children(value)
    if not children or len(children) > _MAX_ITEMS or id(value) in parents:
        return {name: _Describer().text(value)}
    flat = {name: qualified_name(type(value))} if dataclasses.is_dataclass(value) else {}
    for key, child in children.items():
        label = key if type(key) is str else _Describer().text(key)
        flat |= _flatten(f"{name}.{label}", child, (*parents, id(value)))
    return flat


def _named_children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


class _Describer:
    """Makes the fingerprint of one value. Tensors inside a module are weights, so only their shapes count."""

    def __init__(self) -> None:
        self._ancestors: set[int] = set()
        self._object_depth = 0
        self._module_depth = 0

    def text(self, value: Any) -> str:
        if id(value) in self._ancestors:
            return "..."
        self._ancestors.add(id(value))
        text = self._leaf(value) or self._container(value) or self._object(value)
        self._ancestors.remove(id(value))
        if len(text) <= _MAX_TEXT:
            return text
        return f"{text[: _MAX_TEXT - 16]}...#{_digest(text.encode(errors='backslashreplace'))}"

    def _leaf(self, value: Any) -> str | None:
        match value:
            case Enum():
                return f"{type(value).__name__}.{value.name}"
            case np.number() | np.bool_() if not isinstance(value.item(), np.generic):
                return self.text(value.item())
            case _ if isinstance(value, _KNOWN_BY_REPR):
                return repr(value)
            case float() if value.is_integer() and abs(value) < 2**53:
                return str(int(value))
            case numbers.Number() | torch.dtype() | torch.device():
                return str(value)
            case str():
                return str.__repr__(value)
            case PurePath():
                return repr(str(value))
            case Tensor() | np.ndarray():
                return self._array(value)
            case ModuleType():
                return value.__name__
            case functools.partial():
                return self._call("partial", [value.func, *value.args], value.keywords)
            case _ if inspect.ismethod(value):
                return f"{self.text(value.__self__)}.{value.__name__}"
            case FunctionType() if "<" in value.__qualname__:
                return self._unnamed_function(value)
            case _ if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
                return qualified_name(value)
        return None

    def _unnamed_function(self, function: FunctionType) -> str:
        """Different lambdas and closures share a name, so a lambda's code and any bound numbers count too."""
        name = qualified_name(function)
        if function.__name__ == "<lambda>":
            name += f" #{_digest(self._code(function.__code__).encode(errors='backslashreplace'))}"
        bound = [*(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                bound.append(cell.cell_contents)
        return self._call(name, [value for value in bound if isinstance(value, int | float)], {})

    def _code(self, code: CodeType) -> str:
        constants = [
            self._code(one) if isinstance(one, CodeType) else self.text(one) for one in code.co_consts
        ]
        return f"{code.co_code.hex()} {code.co_names} {constants}"

    def _container(self, value: Any) -> str | None:
        if omega.is_config(value):
            return self.text(omega.with_references_resolved(value))
        if isinstance(value, list | tuple | deque):
            return f"[{self._items(list(value))}]"
        if isinstance(value, Set):
            return f"{{{', '.join(sorted(map(self.text, value)))}}}"
        children = _named_children(value)
        if children is None:
            return None
        keys = sorted(children, key=lambda key: key if type(key) is str else self.text(key))
        if len(keys) > _MAX_ITEMS:
            entries = f"{self._items(keys)}: {self._items([children[key] for key in keys])}"
        else:
            entries = ", ".join(f"{self.text(key)}: {self.text(children[key])}" for key in keys)
        name = qualified_name(type(value)) if dataclasses.is_dataclass(value) else ""
        return f"{name}{{{entries}}}"

    def _items(self, items: list[Any]) -> str:
        """The items' fingerprints, or for many items a hash: of all numbers and strings, else of a sample."""
        if len(items) <= _MAX_ITEMS:
            return ", ".join(map(self.text, items))
        is_simple = all(type(item) in (int, float, str) for item in items)
        texts = map(repr, items) if is_simple else map(self.text, items[:: len(items) // _MAX_ITEMS])
        return f"{len(items)} items #{_digest(', '.join(texts).encode(errors='backslashreplace'))}"

    def _object(self, value: Any) -> str:
        name = qualified_name(type(value))
        if self._object_depth >= _MAX_OBJECT_DEPTH:
            return name
        attributes = {key: child for key, child in nested.attributes(value).items() if key[:1] != "_"}
        if isinstance(value, nn.Module):
            attributes.pop("training", None)
            attributes |= dict(value.named_children()) | dict(value.named_parameters(recurse=False))
            self._module_depth += 1
            text = self._call(name, [], attributes)
            self._module_depth -= 1
        elif not attributes:
            # The repr describes a compiled regex, say. One with an address would differ in each process.
            described = repr(value)
            text = f"{name}()" if "0x" in described.lower() else " ".join(described.split())
        else:
            self._object_depth += 1
            text = self._call(name, [], attributes)
            self._object_depth -= 1
        return text

    def _call(self, name: str, args: Iterable[Any], keywords: Mapping[str, Any]) -> str:
        named = [f"{key}={self.text(keywords[key])}" for key in sorted(keywords)]
        return f"{name}({', '.join([*map(self.text, args), *named])})"

    def _array(self, value: Any) -> str:
        if nn.parameter.is_lazy(value):
            return "uninitialized"
        shape = f"array{list(value.shape)}"
        if self._module_depth or getattr(value, "is_meta", False):
            return shape
        if isinstance(value, Tensor):
            value = value.detach().to_dense()
        flat = value.reshape(-1)
        sample = flat[:: len(flat) // _MAX_ELEMENTS + 1]
        if len(sample) <= 4 or sample.dtype == object:
            return f"{shape} {self.text(sample.tolist())}"
        if isinstance(sample, Tensor):
            sample = sample.cpu().contiguous().view(torch.uint8).numpy()
        return f"{shape} #{_digest(sample.tobytes())}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
