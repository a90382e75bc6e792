"""Deep copies of a user's objects, also of those on which `copy.deepcopy` fails."""

import copy
import functools
import weakref
from collections import deque
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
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
    reachable = _find_reachable(value, memo)
    cells: dict[int, tuple[CellType, CellType]] = {}
    for item in reachable.values():
        closure = item.__closure__ if isinstance(item, FunctionType) else None
        if closure and any(_refers_to_copied(cell, reachable) for cell in closure):
            memo[id(item)] = _with_new_cells(item, reachable, cells)
    copied = copy.deepcopy(value, memo)
    for old, new in cells.values():
        new.cell_contents = copy.deepcopy(old.cell_contents, memo)
    return copied


def shared_with_copy(value: Any) -> list[Any]:
    """The objects within `value` that `deep_copy` cannot copy."""
    memo: dict[int, Any] = {}
    reachable = _find_reachable(value, memo)
    return [item for key, item in memo.items() if item is reachable[key]]


def can_copy(value: Any) -> bool:
    """False for a handle such as an open file, a lock or a connection. It does not look inside `value`."""
    return isinstance(value, Tensor) or _children(value) is not None


def _find_reachable(value: Any, memo: dict[int, Any]) -> dict[int, Any]:
    """Every object that a deep copy reaches, by id. `memo` gets a substitute for each that would fail."""
    reachable: dict[int, Any] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in _ATOMS or id(item) in reachable:
            continue
        reachable[id(item)] = item
        if isinstance(item, Tensor):
            if not item.is_leaf or item.layout is not torch.strided or item.is_nested:
                clone = item.detach().clone()
                is_parameter = isinstance(item, torch.nn.Parameter)
                memo[id(item)] = torch.nn.Parameter(clone, item.requires_grad) if is_parameter else clone
        elif (children := _children(item)) is None:
            memo[id(item)] = item
        else:
            pending += children
    return reachable


def _children(value: Any) -> list[Any] | None:
    """The objects that `copy.deepcopy` visits next from `value`, or `None` if it would fail on `value`."""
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
    except Exception:  # Objects that cannot be copied raise all kinds of errors.
        return None
    if isinstance(reduced, str):
        return []
    arguments_and_state = reduced[1:3]
    item_iterators = reduced[3:5]
    return [*arguments_and_state, *(item for items in item_iterators if items for item in items)]


def _refers_to_copied(cell: CellType, reachable: dict[int, Any]) -> bool:
    """Whether a closure's variable is one of the copied objects, or a method of one."""
    try:
        value = cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return False
    owner = value.__self__ if isinstance(value, MethodType) else value
    return id(owner) in reachable and not isinstance(owner, type)


def _with_new_cells(
    function: FunctionType, reachable: dict[int, Any], cells: dict[int, tuple[CellType, CellType]]
) -> FunctionType:
    """Copy a closure, with an empty cell for each copied object. `cells` gets each old cell with its new."""
    closure = []
    for cell in function.__closure__ or ():
        if _refers_to_copied(cell, reachable):
            _, cell = cells.setdefault(id(cell), (cell, CellType()))
        closure.append(cell)
    copied = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(closure)
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copied, function)  # type: ignore[return-value]
