"""A config as it was written: a tree of mappings, lists and scalars that remember their file and line.

Keeping each scalar's text lets a type hint decide later whether `no` or `1.10` is a string.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Self, TypeAlias, TypeGuard

import numpy as np

from ..utils.messages import describe, printable

MAX_VALUES = 50_000
MAX_DEPTH = 50

_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]),
    **dict.fromkeys(["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"], True),
    **dict.fromkeys(["false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"], False),
}
_LONGEST_NUMBER = 100
_DIGITS = r"[0-9]+(_[0-9]+)*"


class ConfigError(ValueError):
    """A config or a command line is wrong. The message says where, and what was expected."""


def default_value(text: str) -> Any:
    """The value of unquoted text when no type hint says otherwise.

    This replaces PyYAML's YAML 1.1 rules, by which `5e-4` is a string, `010` is 8 and `12:30` is 750.
    """
    if text in _WORDS or len(text) > _LONGEST_NUMBER:
        return _WORDS.get(text, text)
    if re.fullmatch(rf"[-+]?{_DIGITS}", text):
        return int(text)
    if re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", text):
        return int(text, 0)
    if re.fullmatch(rf"[-+]?({_DIGITS}\.?({_DIGITS})?|\.{_DIGITS})([eE][-+]?[0-9]+)?", text):
        return float(text)
    if re.fullmatch(r"[-+]?\.inf|\.nan", text, re.IGNORECASE):
        return float(text.replace(".", ""))
    return text


class Scalar(str):
    """The text of a key or a value. `value` starts as `default_value(text)`; a type hint may change it."""

    source: str
    value: Any

    def __new__(cls, text: str, source: str = "", quoted: bool = False) -> Self:
        """`source` says where the text came from, such as `run.yaml:11` or `command line`."""
        scalar = super().__new__(cls, text)
        scalar.source = source
        scalar.value = str(text) if quoted else default_value(str(text))
        return scalar


Tree: TypeAlias = Scalar | list["Tree"] | dict[Any, "Tree"]
Section: TypeAlias = dict[Any, Tree]
"""A mapping. Its keys are `Scalar`s, which compare equal to plain strings."""
KeyPath: TypeAlias = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Location:
    """The source (a file and line) and the key that an error is about. `location / key` descends."""

    source: str = ""
    path: KeyPath = ()

    def __truediv__(self, key: str | int) -> Location:
        return Location(getattr(key, "source", "") or self.source, (*self.path, key))

    def at(self, tree: Tree) -> Location:
        """The same key, on the line where `tree` begins."""
        first = tree if isinstance(tree, Scalar) else next(iter(tree), "")
        return Location(getattr(first, "source", "") or self.source, self.path)

    def error(self, message: str) -> ConfigError:
        """A `ConfigError` whose message starts with this location."""
        heading = ": ".join(filter(None, [self.source, dotted(self.path)]))
        lines = [f"{heading}:", *(f"  {line}" for line in message.splitlines())] if heading else [message]
        return ConfigError("\n".join(map(printable, lines)))


def dotted(path: KeyPath) -> str:
    """A key as it is written on the command line."""
    return ".".join(map(str, path))


def split_key(key: str) -> list[str]:
    """The names and indices in a key such as `trainer.callbacks[0].patience`."""
    return re.findall(r"[^.\[\]]+", key)


def has_class_path(tree: object) -> TypeGuard[Section]:
    """Whether `tree` describes an object by its `class_path`."""
    return isinstance(tree, dict) and "class_path" in tree


def is_null(tree: Tree | None) -> bool:
    """Whether `tree` is absent, empty or `null`."""
    return tree is None or (isinstance(tree, Scalar) and tree.value is None)


def is_reference(tree: object) -> TypeGuard[Scalar]:
    """Whether `tree` is text with a `${...}` in it."""
    return isinstance(tree, Scalar) and "${" in tree


def children(tree: Section | list[Tree]) -> Iterable[tuple[Any, Tree]]:
    """The keys or indices of a mapping or list, with their values."""
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def scalars(tree: Tree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Scalar]]:
    """Every scalar value in `tree`, with its key."""
    if isinstance(tree, Scalar):
        yield path, tree
    else:
        for key, child in children(tree):
            yield from scalars(child, (*path, key))


def put(tree: Any, path: KeyPath, value: object) -> None:
    """Replace what `tree` holds at `path`."""
    for key in path[:-1]:
        tree = tree[key]
    tree[path[-1]] = value


def to_python(tree: Tree) -> Any:
    """`tree` as plain data."""
    if isinstance(tree, dict):
        return {getattr(key, "value", key): to_python(child) for key, child in tree.items()}
    return [to_python(child) for child in tree] if isinstance(tree, list) else tree.value


def from_python(value: object, where: Location) -> Tree:
    """The tree that a file would hold for `value`."""
    match value:
        case Scalar():
            return Scalar(value, value.source, quoted=isinstance(value.value, str))
        case Enum():
            return Scalar(value.name, where.source, quoted=True)
        case np.generic():
            return from_python(value.item(), where)
        case str() | os.PathLike():
            return Scalar(str(os.fspath(value)), where.source, quoted=True)
        case None | bool() | int() | float():
            scalar = Scalar("null" if value is None else repr(value).lower(), where.source)
            scalar.value = value
            return scalar
        case list() | tuple():
            return [from_python(item, where / index) for index, item in enumerate(value)]
        case Mapping():
            return {from_python(key, where): from_python(item, where / key) for key, item in value.items()}
    raise where.error(f"A config cannot hold {describe(value)}. Describe it with class_path and init_args.")


def as_tree(value: object) -> Tree | None:
    """Like `from_python`, but returns `None` for a value that a YAML file cannot hold."""
    try:
        return from_python(value, Location())
    except ConfigError:
        return None
