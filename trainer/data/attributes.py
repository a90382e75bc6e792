"""Copying, comparing and restoring the plain attributes in which a sampler keeps its counters and orders."""

import copy
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ELEMENTS = 2**22  # Anything larger is taken for data, which is not worth copying in each epoch.
_SHORT = 32  # A longer container is judged by its first item.
_SCALARS = frozenset({int, float, bool, str, bytes, range, type(None)})


def plain_attributes(owner: object, with_floats: bool) -> dict[str, Any]:
    """The attributes that are numbers, strings, vectors or containers of those.

    Args:
        with_floats: Include vectors of floats. They are weights in a sampler, but data in a dataset.
    """
    attributes = getattr(owner, "__dict__", {}).items()
    return {
        name: value
        for name, value in attributes
        if type(value) in _SCALARS or _is_plain(value, _MOST_ELEMENTS, with_floats)
    }


def _is_plain(value: Any, most: int, with_floats: bool) -> bool:
    if type(value) in _SCALARS or isinstance(value, int | float | np.integer):
        return True
    if type(value) is np.ndarray:
        return (
            value.ndim == 1 and value.dtype.kind in ("iubf" if with_floats else "iub") and len(value) <= most
        )
    if type(value) is Tensor:
        is_wanted = not value.requires_grad if with_floats else value.dtype is torch.int64
        return value.ndim == 1 and is_wanted and len(value) <= most
    if not (type(value) in (list, tuple, set, deque) or isinstance(value, dict)) or len(value) > most:
        return False
    # Records cost far more to copy than numbers do.
    most = (
        most // (len(value) or 1) // (16 if isinstance(value, dict | tuple) and len(value) <= _SHORT else 1)
    )
    items = [*islice(value, _SHORT if len(value) <= _SHORT else 1)]
    if isinstance(value, dict):
        items += [value[key] for key in items]
    return all(_is_plain(item, most, with_floats) for item in items)


def is_scalar(value: object) -> bool:
    """Whether a plain value is a counter or a flag, and so says nothing about the dataset's size."""
    return isinstance(value, int | float | str | np.integer | None)


def _is_flat(items: Any) -> bool:
    """Whether a sequence holds only numbers and strings. A long one is judged by its ends."""
    return _SCALARS.issuperset(map(type, items if len(items) <= _SHORT else (items[0], items[-1])))


def copied(value: Any) -> Any:
    """A copy of a plain value that later changes to the value do not reach."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, child in value.items():
            changed[key] = copied(child)
        return changed
    if type(value) in (list, tuple, deque) and not _is_flat(value):
        children = map(copied, value)
        return deque(children, value.maxlen) if type(value) is deque else type(value)(children)
    return copy.copy(value)


def restore_attribute(owner: object, name: str, value: Any) -> None:
    """Set an attribute to a copy of `value`. A list or dict changes in place, since others may hold it."""
    current = vars(owner).get(name)
    if name in vars(owner) and is_same(current, value):
        return
    if type(current) is list and type(value) is list:
        current[:] = copied(value)
    elif isinstance(current, dict) and isinstance(value, dict):
        children = copied(value)
        current.clear()
        for key, child in children.items():
            current[key] = child
    elif isinstance(current, Tensor) and isinstance(value, Tensor):
        vars(owner)[name] = value.to(current.device, copy=True)
    else:
        vars(owner)[name] = copied(value)


def is_same(a: Any, b: Any) -> bool:
    """Whether two states are equal. They may hold tensors and arrays, for which `==` gives no one answer."""
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        if type(a) is not type(b) or a.shape != b.shape:
            return False
        return torch.equal(a.cpu(), b.cpu()) if isinstance(a, Tensor) else np.array_equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(map(is_same, a.values(), b.values()))
    if isinstance(a, list | tuple | deque) and type(a) is type(b):
        return a == b if _is_flat(a) and _is_flat(b) else len(a) == len(b) and all(map(is_same, a, b))
    if a is b or type(a) in _SCALARS or isinstance(a, int | float | set | np.number):
        return a is b or bool(a == b)
    return False  # Another object's `==` may raise, or compare identities.
