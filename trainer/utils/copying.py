"""Deep copies of a user's objects, also of those on which `copy.deepcopy` fails."""

import copy
import functools
import weakref
from collections import deque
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
    parts = _find_parts(value, memo)
    cells: dict[int, tuple[CellType, CellType]] = {}
    for part in parts.values():
        if isinstance(part, FunctionType) and any(_holds_part(one, parts) for one in part.__closure__ or ()):
            memo[id(part)] = _with_new_cells(part, parts, cells)
    copied = copy.deepcopy(value, memo)
    for old, new in cells.values():
        new.cell_contents = copy.deepcopy(old.cell_contents, memo)
    return copied


def _find_parts(value: Any, memo: dict[int, Any]) -> dict[int, Any]:
    """Every object that a deep copy reaches, by id. `memo` receives a stand-in for each that it fails on."""
    parts: dict[int, Any] = {}
    pending = [value]
    while pending:
        part = pending.pop()
        if type(part) in _ATOMS or id(part) in parts:
            continue
        parts[id(part)] = part
        if isinstance(part, Tensor):
            if not part.is_leaf:
                memo[id(part)] = part.detach().clone()
        elif (children := _children(part)) is None:
            memo[id(part)] = part
        else:
            pending += children
    return parts


def _children(value: Any) -> list[Any] | None:
    """What `copy.deepcopy` goes on to from `value`, or `None` if it would fail on `value` itself."""
    if type(value) in (list, tuple, set, frozenset, deque):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, type | FunctionType | BuiltinFunctionType | weakref.ref | property):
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


def _holds_part(cell: CellType, parts: dict[int, Any]) -> bool:
    """Whether a closure's variable is one of the copied objects, or a method of one."""
    try:
        value = cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return False
    owner = value.__self__ if isinstance(value, MethodType) else value
    return id(owner) in parts and not isinstance(owner, type)


def _with_new_cells(
    function: FunctionType, parts: dict[int, Any], cells: dict[int, tuple[CellType, CellType]]
) -> FunctionType:
    """A copy of a closure, with a new and empty variable for each copied object. `cells` collects them."""
    closure = tuple(
        cells.setdefault(id(old), (old, CellType()))[1] if _holds_part(old, parts) else old
        for old in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]
