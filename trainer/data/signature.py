"""Checking that a resumed loader has the data that the stopped one had."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..utils import nested
from ..utils.rng import derive_seed
from .lengths import length_or_none

_ELEMENTS = 32  # How many of an array's elements a digest reads.
_ITEMS = 4  # How many of a long list's items.
_FIELDS = 16  # A longer list is taken for items, not fields.
CONTENTS = "contents"


def digest(value: Any, with_text: bool = True) -> int:
    """A number that follows from the shapes in `value` and a few of its elements, however large it is."""
    return derive_seed(_summary(value, with_text, depth=4))


def _summary(value: Any, with_text: bool, depth: int) -> Any:
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
        return _spread(value.detach()) if is_dense and not value.is_quantized else None
    if isinstance(value, np.ndarray):
        return _spread(value) if value.dtype.kind in "biufc" else None
    if isinstance(value, int | float | np.number | range) or (with_text and isinstance(value, str)):
        return value.item() if isinstance(value, np.number) else value
    if depth == 0:
        return None
    if isinstance(value, list | tuple):
        children = value if len(value) <= _FIELDS else value[:: len(value) // _ITEMS]
    else:
        children = [child for _, child in nested.items(value)[:_FIELDS]]
    return [_summary(child, with_text, depth - 1) for child in children]


def _spread(array: Any) -> Any:
    """An array's shape, and elements from all over it."""
    shape = tuple(array.shape)
    if shape and shape[0] > _ELEMENTS:
        array = array[:: shape[0] // _ELEMENTS]
    flat = array.reshape(-1)
    return shape, flat[:: len(flat) // _ELEMENTS | 1].tolist()


def contents_of(parts: dict[str, Any]) -> dict[str, int]:
    """Digests of the samples that a loader's map-style datasets hold in memory. No `__getitem__` runs.

    Text is left out, since it is often a path, and the same files may be elsewhere after a resume.
    """
    found = {}
    datasets = [part for part in parts.items() if isinstance(part[1], Dataset)]
    for path, dataset in datasets[:_FIELDS]:
        size = None if isinstance(dataset, IterableDataset) else length_or_none(dataset)
        for name, value in nested.attributes(dataset).items() if size else ():
            columns = value if type(value) is tuple and 0 < len(value) <= _FIELDS else (value,)
            if all(is_in_memory(column) and length_or_none(column) == size for column in columns):
                found[f"{CONTENTS} of {path[1:]}.{name}"] = digest(columns, with_text=False)
    return found


def is_in_memory(data: object) -> bool:
    """Whether `digest` can read this collection of samples."""
    return isinstance(data, Tensor | np.ndarray | list | range)


class Signature:
    """Follows a loader's sizes and contents from epoch to epoch, to tell on a resume which have changed.

    A reading is a dict such as `{"batch size": 8, "dataset length": 100}`.
    """

    def __init__(self, reading: dict[str, Any]) -> None:
        self._at_first = self._at_open = reading
        self._set_by_hooks: set[str] = set()  # Between epochs these mean nothing, as a start hook follows.
        self._unstable: set[str] = set()  # Contents that change while the epoch runs, as a cache's do.
        self._before_hooks: dict[str, Any] | None = None
        self.saved: dict[str, Any] = {}
        """The stopped run's reading, until the next epoch opens."""
        self._at_load: dict[str, Any] = {}

    def note_before_hooks(self, reading: dict[str, Any]) -> None:
        """An epoch's start hooks are about to run."""
        if not self.saved:
            self._note_unstable(reading)
        self._before_hooks = reading

    def _note_unstable(self, reading: dict[str, Any]) -> None:
        self._unstable |= {name for name in _differing(self._at_open, reading) if name.startswith(CONTENTS)}

    def note_open(self, reading: dict[str, Any], is_mid_epoch: bool) -> dict[str, tuple[Any, Any]]:
        """The start hooks have run. Returns the saved and present values of what a resume finds changed."""
        before_hooks, self._before_hooks = self._before_hooks or reading, None
        saved, self.saved, self._at_open = self.saved, {}, reading
        changed = _differing(saved, reading) - self._unstable
        if not is_mid_epoch:
            changed &= _differing(saved, before_hooks) & _differing(saved, self._at_load)
            changed -= self._set_by_hooks
        self._set_by_hooks |= _differing(before_hooks, reading)
        return {name: (saved[name], reading[name]) for name in sorted(changed)}

    def state_dict(self, reading: dict[str, Any] | None, is_mid_epoch: bool) -> dict[str, Any]:
        """What a resume compares with. `reading` is the present one, if there was time to take it."""
        if reading is not None and not self.saved and self._before_hooks is None:
            self._note_unstable(reading)
        return {
            "latest": self.saved or (self._at_open if is_mid_epoch else reading or self._at_open),
            "first": self._at_first,
            "set_by_hooks": sorted(self._set_by_hooks),
            "unstable": sorted(self._unstable),
        }

    def other_sizes(self, state: dict[str, Any], reading: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The sizes in which this loader is neither as the stopped one was made, nor as it was left."""
        changed = _differing(state["first"], self._at_first) & _differing(state["latest"], reading)
        sizes = sorted(name for name in changed if not name.startswith(CONTENTS))
        return {name: (state["latest"][name], reading[name]) for name in sizes}

    def load_state_dict(self, state: dict[str, Any], reading: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.saved, self._at_load = state["latest"], reading
        self._set_by_hooks.update(state["set_by_hooks"])
        self._unstable.update(state["unstable"])


def _differing(a: dict[str, Any], b: dict[str, Any]) -> set[str]:
    return {name for name in a.keys() & b.keys() if a[name] != b[name]}


def describe_changes(changes: dict[str, tuple[Any, Any]]) -> list[str]:
    """What makes a resume inexact, in words. Another batch size does not: each sample still comes once."""
    ignored = ("batch size", "length") if "batch size" in changes else ()
    sizes = [
        f"its {name} was {then} and is {now}"
        for name, (then, now) in changes.items()
        if name not in ignored and not name.startswith(CONTENTS)
    ]
    return sizes or [f"the {name} have changed" for name in changes if name.startswith(CONTENTS)]
