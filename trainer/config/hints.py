"""What a type hint accepts, and how a scalar's text is converted to fit one."""

import importlib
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

from ..accelerator import ACCELERATORS
from ..utils.messages import did_you_mean
from .object_spec import package_of
from .tree import Location, Scalar, Tree, to_python

NO_FIT: Any = object()
"""Returned for a value that does not fit a hint. `None` cannot serve, since it is a valid value."""
_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.Final)


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, or else the hint alone. Other functions take this list as `options`."""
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
        and package_of(cls) not in sys.stdlib_module_names
        and not issubclass(cls, Enum | str | int | float | os.PathLike)
    ]


def callables_in(options: Sequence[Any]) -> list[Any]:
    """The `Callable` hints among `options`."""
    return [option for option in options if origin(option) is Callable]


def returned_classes(factory: Any) -> list[type]:
    """The classes that a `Callable` hint returns."""
    return classes_in(alternatives(get_args(factory)[-1])) if get_args(factory) else []


def read_scalar(scalar: Scalar, options: Sequence[Any]) -> Any:
    """Convert `scalar` to one of `options`, or return `NO_FIT`.

    It also updates `scalar.value`, so that the saved config shows the interpretation that was chosen.
    """
    usual = scalar.value
    # As a number, `1.10` or `007` would lose part of its text, so a string is preferred where allowed.
    loses_text = isinstance(usual, int | float) and str(usual).lower() != scalar.lower()
    if type(usual) in options or (Any in options and not (str in options and loses_text)):
        return usual
    for candidate in _candidates(scalar):
        for option in options:
            if (value := _convert(candidate, option)) is not NO_FIT:
                scalar.value = value if type(value) in (bool, int, float) else candidate
                return value
    return NO_FIT


def hint_text(options: Sequence[Any]) -> str:
    """Describe `options` for an error or the help, as in `int or 'auto' or null`."""
    names = []
    for option in options:
        choices = _choices(option)
        names += [repr(choice) for choice in choices] if choices else [_name(option)]
    return " or ".join(dict.fromkeys(names))


def mismatch_error(tree: Tree, options: Sequence[Any], where: Location) -> Exception:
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


def _candidates(scalar: Scalar) -> Iterator[Any]:
    """The values that a scalar's text may stand for, the most likely first."""
    usual = scalar.value
    if usual is not None:
        yield usual
    if usual is not None or scalar == "None":
        yield str(scalar)
    if isinstance(usual, float) and usual.is_integer():  # max_steps: 1e5
        yield int(usual)


def _convert(candidate: Any, option: Any) -> Any:
    """Convert one candidate value to one hint, or return `NO_FIT`."""
    if option is str or option is type(candidate):
        return candidate if option is type(candidate) else NO_FIT
    if origin(option) is Literal:
        return next((c for c in get_args(option) if c == candidate and type(c) is type(candidate)), NO_FIT)
    if isinstance(option, type) and issubclass(option, Enum):
        return next((member for member in option if candidate in (member.name, member.value)), NO_FIT)
    if option is torch.device:
        device_types = "|".join([*ACCELERATORS, "meta"])
        is_device = re.fullmatch(rf"({device_types})(:\d+)?", str(candidate))
        return torch.device(candidate) if is_device else NO_FIT
    if (
        option in (Any, types.NoneType)
        or origin(option) is type
        or classes_in([option])
        or callables_in([option])
    ):
        return NO_FIT
    try:
        if option is types.ModuleType:
            return importlib.import_module(str(candidate))
        # jsonargparse knows the remaining types, such as float, Path and timedelta.
        return _parser(option).parse_object({"value": candidate}).value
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
