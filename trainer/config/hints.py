"""What a type hint accepts, and the reading of a scalar that fits it."""

import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache
from typing import Any, Literal, get_args, get_origin

import torch
from jsonargparse import ArgumentError, ArgumentParser

from ..utils.messages import did_you_mean
from .tree import Location, Scalar, Tree, to_python

NO_FIT: Any = object()
_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, or the hint alone. One that is absent or cannot be read becomes `Any`."""
    if get_origin(hint) in (typing.Union, types.UnionType):
        return [option for member in get_args(hint) for option in alternatives(member)]
    if get_origin(hint) in _WRAPPERS:
        return alternatives(get_args(hint)[0])
    for attribute in ("__value__", "__supertype__", "__bound__"):  # An alias, a NewType, a TypeVar.
        if not isinstance(hint, type) and hasattr(hint, attribute):
            return alternatives(getattr(hint, attribute) or Any)
    if hint is inspect.Parameter.empty or hint is object or isinstance(hint, str | typing.ForwardRef):
        return [Any]
    return [types.NoneType if hint is None else hint]


def origin(hint: Any) -> Any:
    """`list` for `list[int]`, and a plain class itself."""
    return get_origin(hint) or hint


def classes_in(options: Sequence[Any]) -> list[type]:
    """The classes among `options` whose objects a config describes by `class_path` and `init_args`."""
    return [
        cls
        for cls in map(origin, options)
        if isinstance(cls, type)
        and cls.__module__.partition(".")[0] not in sys.stdlib_module_names
        and not issubclass(cls, Enum | str | int | float | os.PathLike)
    ]


def callables_in(options: Sequence[Any]) -> list[Any]:
    """The `Callable` hints among `options`."""
    return [option for option in options if origin(option) is Callable]


def made_by(factory: Any) -> list[type]:
    """The classes that a `Callable` hint returns."""
    return classes_in(alternatives(get_args(factory)[-1])) if get_args(factory) else []


def read_scalar(scalar: Scalar, options: Sequence[Any]) -> Any:
    """The value of `scalar` as one of `options`, or `NO_FIT`. The scalar remembers which reading that was."""
    usual = scalar.value
    loses_text = isinstance(usual, int | float) and str(usual).lower() != scalar.lower()
    if type(usual) in options or (Any in options and not (str in options and loses_text)):
        return usual
    for reading in _readings(scalar):
        for option in options:
            if (value := _convert(reading, option)) is not NO_FIT:
                scalar.value = value if type(value) in (bool, int, float) else reading
                return value
    return NO_FIT


def hint_text(options: Sequence[Any]) -> str:
    """What `options` accept, in a config's words: "int or 'auto' or null"."""
    names = [name for option in options for name in [*map(repr, _choices(option))] or [_name(option)]]
    return " or ".join(dict.fromkeys(names))


def mismatch(tree: Tree, options: Sequence[Any], where: Location) -> Exception:
    """The error for a value that is none of `options`."""
    choices = [choice for option in options for choice in _choices(option)]
    expected = hint_text(options)
    if not isinstance(tree, Scalar):
        found = f"a list of {len(tree)}" if isinstance(tree, list) else f"the keys {list(to_python(tree))}"
        advice = " Quote text that starts with { or [." if str in options else ""
        return where.at(tree).error(f"Expected {expected}, received {found}.{advice}")
    found = repr(tree if len(tree) < 80 else f"{tree[:80]}...") if tree else "nothing"
    return where.at(tree).error(
        f"Expected {expected}, received {found}.{did_you_mean(tree, map(str, choices))}"
    )


def _readings(scalar: Scalar) -> Iterator[Any]:
    usual = scalar.value
    if usual is not None:
        yield usual
    if usual is not None or scalar == "None":
        yield str(scalar)
    if isinstance(usual, float) and usual.is_integer():  # max_steps: 1e5
        yield int(usual)


def _convert(reading: Any, option: Any) -> Any:
    if option is str or option is type(reading):
        return reading if option is type(reading) else NO_FIT
    if origin(option) is Literal:
        return next((c for c in get_args(option) if c == reading and type(c) is type(reading)), NO_FIT)
    if isinstance(option, type) and issubclass(option, Enum):
        return next((member for member in option if reading in (member.name, member.value)), NO_FIT)
    if option is torch.device:
        return torch.device(reading) if re.fullmatch(r"(cpu|cuda|meta)(:\d+)?", str(reading)) else NO_FIT
    if (
        option in (Any, types.NoneType)
        or origin(option) is type
        or classes_in([option])
        or callables_in([option])
    ):
        return NO_FIT
    try:
        parser = _parser(option)
        return parser.instantiate(parser.parse_object({"value": reading})).value
    except (ArgumentError, ImportError, AttributeError, ValueError):
        return NO_FIT


@cache
def _parser(hint: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    return parser


def _choices(option: Any) -> list[Any]:
    if isinstance(option, type) and issubclass(option, Enum):
        return list(option.__members__)
    return list(get_args(option)) if origin(option) is Literal else []


def _name(option: Any) -> str:
    if option is types.NoneType:
        return "null"
    return option.__name__ if isinstance(option, type) else re.sub(r"(\w+\.)+(?=\w)", "", str(option))
