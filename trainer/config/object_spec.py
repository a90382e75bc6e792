"""A checked description of an object, from which the object can be built."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .tree import Location

# The exceptions with which Treadle's and torch's constructors reject an argument.
_ARGUMENT_ERRORS = (ValueError, TypeError, RuntimeError, ImportError, OSError)


@dataclass
class ObjectSpec:
    """A constructor with its arguments, which may hold other specs. Calling it builds a new object."""

    target: Callable[..., Any]
    location: Location = field(repr=False)
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    locations: dict[str, Location] = field(default_factory=dict, repr=False)
    """Where the config sets each of `kwargs`."""
    num_caller_args: int = 0
    """How many leading arguments the caller passes, such as an optimizer's parameters."""
    is_factory: bool = False
    """Whether this is the value of a `Callable` argument, so that the spec itself is passed, unbuilt."""

    def __call__(self, *caller_args: Any, **caller_kwargs: Any) -> Any:
        """Build the object.

        If a constructor of Treadle or torch rejects an argument, the config is at fault and the error
        becomes a `ConfigError`. An error that may come from the user's code is left as it is.
        """
        args = [*caller_args, *_build(self.args, caller_args)]
        kwargs = _build(self.kwargs, caller_args) | caller_kwargs
        try:
            return self.target(*args, **kwargs)
        except _ARGUMENT_ERRORS as error:
            message = str(error)
            if not is_from_library(self.target):
                raise
            location = self._location_by_name(message)
            if location is None and _holds_user_code([args, kwargs]):
                raise
            location = location or self._location_by_value(message) or self.location
            raise location.error(message) from error

    def _location_by_name(self, message: str) -> Location | None:
        """The location of the first argument whose name is in an error message."""
        names = [word for word in re.findall(r"\w+", message) if word in self.locations]
        return self.locations[names[0]] if names else None

    def _location_by_value(self, message: str) -> Location | None:
        """The location of the first argument whose value is in an error message."""
        names = [name for name in self.locations if str(self.kwargs.get(name)) in message.split()]
        return self.locations[names[0]] if names else None


def package_of(value: object) -> str:
    """The top-level package that defines a class or function, or the class of an object."""
    return (getattr(value, "__module__", None) or "builtins").partition(".")[0]


def is_from_library(value: object) -> bool:
    """Whether a class, function or object is Treadle's or torch's."""
    return package_of(value) in ("treadle", "torch")


def _holds_user_code(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_user_code, value))
    return not is_from_library(value) and package_of(value) not in sys.stdlib_module_names


def _build(value: Any, caller_args: tuple[Any, ...]) -> Any:
    """Replace each spec in `value` by its object. A nested scheduler gets the outer one's optimizer."""
    if isinstance(value, ObjectSpec):
        return value if value.is_factory else value(*caller_args[: value.num_caller_args])
    if type(value) is list:
        return [_build(item, caller_args) for item in value]
    if type(value) is dict:
        return {key: _build(item, caller_args) for key, item in value.items()}
    return value
