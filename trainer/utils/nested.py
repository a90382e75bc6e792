"""Walking nested data, such as a batch or a step's output: tuples, lists, mappings and dataclasses.

Any other value is a leaf. `flatten` and `unflatten` take a value apart and rebuild it, and `map_leaves`
changes its leaves.
"""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, Literal

from torch import Tensor

# `None` for a leaf, else (container type, keys or None, the children's structures).
Structure = tuple[type, tuple[Hashable, ...] | None, tuple["Structure", ...]] | None
_LONG = 64  # A longer list of numbers or strings is data, not structure: `flatten` takes it as one leaf.


@lru_cache(maxsize=1024)
def kind_of(cls: type) -> Literal["sequence", "mapping", "dataclass", "leaf"]:
    """How values of this type are walked. Subclasses of list and tuple, named tuples aside, are leaves."""
    if cls in (tuple, list) or (issubclass(cls, tuple) and field_names(cls)):
        return "sequence"
    if issubclass(cls, Mapping):
        return "mapping"
    return "dataclass" if dataclasses.is_dataclass(cls) else "leaf"


@lru_cache(maxsize=1024)
def field_names(cls: type) -> tuple[str, ...]:
    """The fields of a dataclass or named tuple, torch's own included; nothing for any other type."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "__match_args__", ()) if issubclass(cls, tuple) else ()


def flatten(value: Any, leaves: list[Any]) -> Structure:
    """Append the leaves of `value` to `leaves`, and return its structure, which is hashable."""
    cls: type = type(value)
    is_bulk = cls is list and len(value) > _LONG and isinstance(value[0], int | float | str)
    if cls is Tensor or is_bulk or (kind := kind_of(cls)) == "leaf":
        leaves.append(value)
        return None
    keys = None
    if kind == "mapping":
        keys = tuple(value)
        value = value.values()
    elif kind == "dataclass":
        keys = field_names(cls)
        value = [getattr(value, name, None) for name in keys]
    structures: list[Structure] = []
    for child in value:  # Most children are tensors, which need no call.
        if type(child) is Tensor:
            leaves.append(child)
            structures.append(None)
        else:
            structures.append(flatten(child, leaves))
    return cls, keys, tuple(structures)


def leaves_of(value: Any) -> list[Any]:
    """The leaves of `value`, in order."""
    leaves: list[Any] = []
    flatten(value, leaves)
    return leaves


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Build what `flatten` took apart, around other leaves. A dataclass's `__init__` does not run."""
    if structure is None:
        return next(leaves)
    cls, keys, structures = structure
    children = [unflatten(child, leaves) for child in structures]
    if keys is None:
        return cls._make(children) if hasattr(cls, "_make") else cls(children)
    items = dict(zip(keys, children, strict=True))
    if kind_of(cls) == "dataclass":
        return _set_fields(object.__new__(cls), items)
    if dataclasses.is_dataclass(cls):  # A mapping too, as Hugging Face's outputs are.
        return cls(**items)  # type: ignore[arg-type]
    if issubclass(cls, dict):
        mapping = cls() if cls is defaultdict else cls.__new__(cls)
        for key, child in items.items():
            mapping[key] = child
        return mapping
    return items


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to every leaf. Containers keep their type and their other attributes."""
    cls: type = type(value)
    if cls is Tensor or (kind := kind_of(cls)) == "leaf":
        return function(value)
    if kind == "sequence":
        children = [map_leaves(child, function) for child in value]
        return cls._make(children) if hasattr(cls, "_make") else cls(children)
    return replace(value, {key: map_leaves(child, function) for key, child in items(value)})


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Apply `function` to every tensor, and pass all else through."""
    return map_leaves(value, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def items(value: Any) -> list[tuple[Any, Any]]:
    """A container's children, each with its key, field name or index; nothing for a leaf."""
    cls: type = type(value)
    if kind_of(cls) == "mapping":
        return list(value.items())
    if names := field_names(cls):
        return [(name, getattr(value, name, None)) for name in names]
    return list(enumerate(value)) if kind_of(cls) == "sequence" else []


def attributes(value: Any) -> dict[str, Any]:
    """An object's instance attributes, including those in `__slots__`."""
    cls: type = type(value)
    slots = {name: getattr(value, name) for name in _slot_names(cls) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


@lru_cache(maxsize=1024)
def _slot_names(cls: type) -> tuple[str, ...]:
    with_slots = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return tuple(name for body in with_slots for name in body if type(body[name]) is MemberDescriptorType)


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every leaf, with the expression that reaches it from `name`, for messages."""
    cls: type = type(value)
    if kind_of(cls) == "leaf":
        yield name, value
    for key, child in items(value):
        yield from named_leaves(child, f"{name}.{key}" if field_names(cls) else f"{name}[{key!r}]")


def field(value: Any, name: str) -> Any:
    """The named field of a mapping, dataclass or named tuple, or `None`."""
    cls: type = type(value)
    if kind_of(cls) == "mapping":
        return value.get(name)
    return getattr(value, name, None) if name in field_names(cls) else None


def replace(value: Any, changes: dict[Any, Any]) -> Any:
    """A copy of a mapping, dataclass or named tuple, with some fields changed."""
    cls: type = type(value)
    if cls is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
        return {**value, **changes}
    if isinstance(value, tuple):
        return value._replace(**changes)  # type: ignore[attr-defined]
    changed = copy.copy(value)
    if kind_of(cls) == "dataclass":
        return _set_fields(changed, changes)
    if not isinstance(value, dict):  # Its items are in a dict of its own, which the copy shares.
        vars(changed).update({name: dict(held) for name, held in vars(changed).items() if type(held) is dict})
    for key, child in changes.items():
        changed[key] = child
    return changed


def _set_fields(instance: Any, values: dict[Any, Any]) -> Any:
    for name, value in values.items():
        object.__setattr__(instance, name, value)  # Frozen dataclasses too.
    return instance
