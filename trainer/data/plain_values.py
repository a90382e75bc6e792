"""Copies, compares and restores plain values: the numbers, vectors and lists that are a sampler's state."""

import copy
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCALAR_TYPES = frozenset({int, float, bool, str, bytes, range, type(None)})
SHORT_CONTAINER = 32  # A longer container usually holds samples, so it is judged by its first item.


def is_plain(value: Any, max_elements: int, with_floats: bool) -> bool:
    """Whether `value` holds only numbers and strings, and is small enough to copy in each epoch."""
    if type(value) in SCALAR_TYPES or isinstance(value, int | float | np.integer):
        return True
    if type(value) is np.ndarray:
        has_wanted_dtype = value.dtype.kind in ("iubf" if with_floats else "iub")
        is_table_of_indices = with_floats and value.ndim == 2 and value.dtype.kind in "iu"
        return (value.ndim == 1 or is_table_of_indices) and has_wanted_dtype and value.size <= max_elements
    if type(value) is Tensor:
        is_wanted = not value.requires_grad if with_floats else value.dtype is torch.int64
        return value.ndim == 1 and is_wanted and len(value) <= max_elements
    is_container = type(value) in (list, tuple, set, deque) or isinstance(value, dict)
    if not is_container or len(value) > max_elements:
        return False
    max_per_item = max_elements // (len(value) or 1)
    is_short = len(value) <= SHORT_CONTAINER
    if is_short and isinstance(value, dict | tuple):  # A record costs far more to copy than a number does.
        max_per_item //= 16
    items = list(islice(value, SHORT_CONTAINER if is_short else 1))
    if isinstance(value, dict):
        items += [value[key] for key in items]
    return all(is_plain(item, max_per_item, with_floats) for item in items)


def is_scalar(value: object) -> bool:
    """Whether a plain value is a counter or a flag, and so does not depend on the dataset's size."""
    return isinstance(value, int | float | str | np.integer | None)


def _is_flat(items: Any) -> bool:
    """Whether a sequence holds only numbers and strings. A long one is judged by its ends."""
    checked = items if len(items) <= SHORT_CONTAINER else (items[0], items[-1])
    return SCALAR_TYPES.issuperset(map(type, checked))


def copy_plain(value: Any) -> Any:
    """A deep copy of a plain value. `copy.deepcopy` is far slower on a long list of indices."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, child in value.items():
            copied[key] = copy_plain(child)
        return copied
    if type(value) in (list, tuple, deque) and not _is_flat(value):
        children = map(copy_plain, value)
        return deque(children, value.maxlen) if type(value) is deque else type(value)(children)
    return copy.copy(value)


def restore_attribute(owner: object, name: str, value: Any) -> None:
    """Set an attribute to a copy of `value`. A list or dict changes in place, since others may hold it."""
    current = vars(owner).get(name)
    if name in vars(owner) and is_same(current, value):
        return
    if type(current) is list and type(value) is list:
        current[:] = copy_plain(value)
    elif isinstance(current, dict) and isinstance(value, dict):
        children = copy_plain(value)
        current.clear()
        for key, child in children.items():
            current[key] = child
    elif isinstance(current, Tensor) and isinstance(value, Tensor):
        vars(owner)[name] = value.to(current.device, copy=True)
    else:
        vars(owner)[name] = copy_plain(value)


def is_same(a: Any, b: Any) -> bool:
    """Whether two states are equal. They may hold tensors and arrays, for which `==` is elementwise."""
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        if type(a) is not type(b) or a.shape != b.shape:
            return False
        return torch.equal(a.cpu(), b.cpu()) if isinstance(a, Tensor) else np.array_equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(map(is_same, a.values(), b.values()))
    if isinstance(a, list | tuple | deque) and type(a) is type(b):
        if _is_flat(a) and _is_flat(b):
            return bool(a == b)
        return len(a) == len(b) and all(map(is_same, a, b))
    # Any other object's `==` may raise, so only its identity counts.
    is_comparable = type(a) in SCALAR_TYPES or isinstance(a, int | float | set | np.number)
    return a is b or (is_comparable and bool(a == b))
