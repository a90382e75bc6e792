"""A checked description of an object, and building the object from it."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .tree import Location

_LIBRARIES = ("treadle", "torch")


@dataclass
class ObjectSpec:
    """A constructor with its arguments, among which there may be other recipes. Call it to build."""

    target: Callable[..., Any]
    location: Location = field(repr=False)
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    locations: dict[str, Location] = field(default_factory=dict, repr=False)
    leading: int = 0
    """How many arguments come first, from the caller: an optimizer's parameters, a scheduler's optimizer."""
    deferred: bool = False
    """Its owner takes a `Callable`, so gets the recipe itself."""

    def __call__(self, *leading: Any, **more: Any) -> Any:
        """A new object."""
        args, kwargs = _build(self.args, leading), _build(self.kwargs, leading) | more
        if not is_library(getattr(self.target, "__module__", None) or ""):
            return self.target(*leading, *args, **kwargs)
        try:
            return self.target(*leading, *args, **kwargs)
        except Exception as error:
            if not is_refusal(error):
                raise
            raise self._blame(str(error)).error(str(error)) from error

    def _blame(self, message: str) -> Location:
        """The place of the argument that an error mentions, by its name or else by its value."""
        by_name = [word for word in re.findall(r"\w+", message) if word in self.locations]
        by_value = [name for name in self.locations if str(self.kwargs.get(name)) in message.split()]
        return next((self.locations[name] for name in by_name + by_value), self.location)


def is_library(module: str) -> bool:
    """Whether a module is Treadle's or torch's."""
    return module.partition(".")[0] in _LIBRARIES


def is_refusal(error: BaseException, by: tuple[str, ...] = _LIBRARIES) -> bool:
    """Whether one of these libraries raised `error` on purpose, with no code of the user's under way.

    Then its message says all, and a traceback would add nothing.
    """
    steps = list(traceback.walk_tb(error.__traceback__))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in steps]
    frame, line = steps[-1]
    on_purpose = linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("raise ")
    return on_purpose and packages[-1] in by and set(packages) <= {*_LIBRARIES, *sys.stdlib_module_names}


def _build(value: Any, leading: tuple[Any, ...]) -> Any:
    if isinstance(value, ObjectSpec):
        return value if value.deferred else value(*leading[: value.leading])
    if type(value) is list:
        return [_build(item, leading) for item in value]
    if type(value) is dict:
        return {key: _build(item, leading) for key, item in value.items()}
    return value
