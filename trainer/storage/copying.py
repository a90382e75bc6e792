"""Deep copies of a user's objects, also of those on which `copy.deepcopy` fails."""

import copy
import functools
import weakref
from collections import deque
from contextlib import suppress
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor

_Value = TypeVar("_Value")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def deep_copy(value: _Value) -> _Value:
    """As `copy.deepcopy`, with three differences.

    A tensor that autograd computed, such as the weight of a layer under `weight_norm`, is copied without
    its graph. What cannot be copied at all, such as a lock or an open file, is shared with the original.
    And a closure over a copied object, as in `self.f = lambda x: self.layer(x)`, refers to the copy.
    """
    memo: dict[int, Any] = {}
    cells: dict[int, tuple[CellType, CellType]] = {}
    seen: dict[int, Any] = {}  # Holds each object, so that its id is not used again.
    pending: list[Any] = [value]
    while pending:
        part = pending.pop()
        if type(part) in _ATOMS or id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, Tensor):
            if not part.is_leaf:
                memo[id(part)] = part.detach().clone()
        elif isinstance(part, FunctionType):
            if part.__closure__:
                memo[id(part)] = _with_new_cells(part, cells)
        elif (children := _children(part)) is None:
            memo[id(part)] = part
        else:
            pending += children
    copied = copy.deepcopy(value, memo)
    for old, new in cells.values():
        with suppress(ValueError):  # The variable has no value yet.
            new.cell_contents = _copy_of(old.cell_contents, memo)
    return copied


def _children(value: Any) -> list[Any] | None:
    """What `copy.deepcopy` goes on to from `value`, or `None` if it would fail on `value` itself."""
    if type(value) in (list, tuple, set, frozenset, deque):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, type | BuiltinFunctionType | weakref.ref | property):
        return []
    if isinstance(value, MethodType):
        return [value.__self__]
    if hasattr(type(value), "__deepcopy__"):
        return [getattr(value, "__dict__", None)]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Each class refuses in its own way.
        return None
    if isinstance(reduced, str):
        return []
    arguments_and_state, item_iterators = reduced[1:3], reduced[3:5]
    return [*arguments_and_state, *(item for items in item_iterators if items for item in items)]


def _with_new_cells(function: FunctionType, cells: dict[int, tuple[CellType, CellType]]) -> FunctionType:
    """A copy of a closure whose variables are still empty. `cells` collects each old and new variable."""
    closure = tuple(cells.setdefault(id(old), (old, CellType()))[1] for old in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]


def _copy_of(value: Any, memo: dict[int, Any]) -> Any:
    """The copy that was made of `value`, or `value` itself if it is no part of what was copied."""
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    return memo.get(id(value), value)
