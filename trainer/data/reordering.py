"""Finds out whether a `collate_fn` reorders a batch, as one that sorts by length does.

The rows of such a batch do not follow its indices, so a result must not pair the two.
"""

from collections import Counter
from operator import is_not
from typing import Any

from ..utils import nested


def is_reordered(given: list[Any], afterwards: list[Any], batch: Any) -> bool:
    """Whether the items were sorted in place, or the batch has their labels or lengths in another order.

    Args:
        given: A copy of the list of items, from before `collate_fn` ran.
        afterwards: The list that it was called with.
    """
    if any(map(is_not, given, afterwards)) and set(map(id, given)) == set(map(id, afterwards)):
        return True
    try:
        return _has_reordered_field(given, batch)
    except Exception:  # The data can be of any type, such as a sparse matrix whose `len` raises.
        return False


def _has_reordered_field(given: list[Any], batch: Any) -> bool:
    in_batch = [
        marks for field in _fields(batch) if _length(field) == len(given) and (marks := _marks(field))
    ]
    for column in zip(*map(_fields, given), strict=False):
        # Mixup, for example, has the labels in both orders, and its rows are in the first.
        if (marks := _marks(column)) and marks not in in_batch and Counter(marks) in map(Counter, in_batch):
            return True
    return False


def _fields(value: Any) -> list[Any]:
    """The value itself and its direct children, unless it is a long list."""
    is_long = isinstance(value, list) and len(value) > 16
    return [value, *(() if is_long else (child for _, child in nested.items(value)))]


def _length(value: Any) -> int | None:
    if getattr(value, "is_nested", False) or getattr(value, "ndim", 1) == 0:
        return None
    return len(value) if isinstance(value, list | tuple) or hasattr(value, "ndim") else None


def _marks(values: Any) -> list[Any] | None:
    """What tells the samples of one field apart: each one's number or text, or else its length."""
    if getattr(values, "ndim", 1) != 1:
        return None
    marks = []
    for value in values.tolist() if hasattr(values, "tolist") else values:
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        mark = number if isinstance(number, int | float | str) else _length(value)
        if mark is None:
            return None
        marks.append(mark)
    return marks
