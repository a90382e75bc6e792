"""Keys that name a part of a step's output, such as `"loss"`, `0` or `"parts.box"`."""

from collections.abc import Hashable, Sequence
from typing import Any

from ..utils import nested

Key = str | int | None
Path = tuple[Hashable, ...]
"""The keys that lead from an output to one of its parts. Each may itself have dots."""


def as_path(key: Key) -> Path:
    """The path of a user's key. `None` is the output itself."""
    return () if key is None else (key,)


def name_of(path: Path) -> str:
    """A path as a key with dots, for messages and the names of columns."""
    return ".".join(map(str, path)) or "output"


def match(keys: Sequence[Hashable], path: Path, is_sequence: bool) -> tuple[int, Path] | None:
    """Which of a container's keys the path begins with, and the rest of the path.

    A key that has a dot of its own comes before a nested one, so `{"a.b": x}` is read as `"a.b"`.
    """
    name: Any = path[0]
    rest = path[1:]
    while True:
        if name in keys:
            return keys.index(name), rest
        number = int(name) if isinstance(name, str) and name.removeprefix("-").isdecimal() else name
        if is_sequence and isinstance(number, int) and -len(keys) <= number < len(keys):
            return number % len(keys), rest
        if number in keys:
            return keys.index(number), rest
        if not isinstance(name, str) or "." not in name:
            return None
        name, _, last = name.rpartition(".")
        rest = (last, *rest)


def follow(value: Any, path: Path) -> Any:
    """The part of a value that a path names, through items and attributes. Raises `KeyError` without one."""
    while path and value is not None:
        items = nested.items(value)
        if matched := match([key for key, _ in items], path, isinstance(value, list | tuple)):
            index, path = matched
            value = items[index][1]
            continue
        name, *others = str(path[0]).split(".", 1)
        is_container = bool(items) or isinstance(value, list | tuple | dict | str)
        if not hasattr(value, name) or (is_container and callable(getattr(value, name))):
            raise KeyError(f"The step's output has a {type(value).__name__} that has no {name!r}.")
        value, path = getattr(value, name), (*others, *path[1:])
    return value
