"""Saves the order of a list that its owner shuffles in place, such as a stream's files or samples.

The items may be large or impossible to store, so the order is kept as their positions in the list as it
was first seen.
"""

import weakref
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

# By the owner's id and the attribute's name. They outlive a run, since the owner may serve another fit.
_first_seen: dict[tuple[int, str], list[Any]] = {}


def order_of(owner: object, name: str) -> NDArray[Any] | None:
    """Where each item of the list first stood, or `None` if it now holds other items.

    The array is empty if no item has moved.
    """
    items, key = vars(owner)[name], (id(owner), name)
    if not _first_seen.get(key):
        with suppress(TypeError):  # Without a weak reference, a later object might inherit the list.
            if key not in _first_seen:
                weakref.finalize(owner, _first_seen.pop, key, None)
            _first_seen[key] = list(items)
    first = _first_seen.get(key, [])
    if len(items) != len(first):
        return None
    if all(map(is_, items, first)):
        return np.arange(0)
    positions = {id(item): position for position, item in enumerate(first)}
    order = np.array([positions.get(id(item), -1) for item in items])
    return order if order.min() >= 0 else None


def restore_order(owner: object, name: str, order: NDArray[Any]) -> None:
    """Restore what `order_of` returned, if the list still has those items."""
    items = vars(owner).get(name)
    if type(items) is not list or order_of(owner, name) is None:
        return
    first = _first_seen.get((id(owner), name), [])
    if len(order) == 0:
        items[:] = first
    elif len(order) == len(first):
        items[:] = [first[position] for position in order.tolist()]
