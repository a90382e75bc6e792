"""Overrides methods of objects that Lightning has built.

`lightning.pytorch` and `pytorch_lightning` each have their own classes, and a user may have only one of the
two. So the adapter's classes are mixins, which get their base class when the package is known.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:

    class Mixin(Any):  # type: ignore[misc]
        """To a type checker, a mixin has every attribute of the base class that it will get."""

else:
    Mixin = object


def extend(instance: object, mixin: type) -> None:
    """Have the mixin's methods override those of this one object. Its class keeps its name."""
    if not isinstance(instance, mixin):
        base: type = type(instance)
        instance.__class__ = _subclass(mixin, base)


def overridden(instance: object, base: type, name: str) -> bool:
    """Whether an object has its own version of a method of `base`."""
    method = getattr(instance, name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(base, name)


@cache
def _subclass(mixin: type, base: type) -> type:
    def reduce(instance: object, protocol: int) -> tuple[Any, ...]:  # Pickle cannot find the class by name.
        return _new, (mixin, base), instance.__getstate__()

    # Python changes an object's class only to one whose first base has the same layout in memory.
    first_base = type(base.__name__, (base,), {})
    names = {"__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (first_base, *mixin.__mro__[:-1], base), names)


def _new(mixin: type, base: type) -> object:
    return object.__new__(_subclass(mixin, base))
