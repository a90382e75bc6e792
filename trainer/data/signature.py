"""Detects that a resumed loader has other data than the stopped one had.

A loader's *signature* is a dict of its sizes and of digests of its contents, such as
`{"batch size": 8, "dataset length": 100, "contents of dataset.tensors": 123}`. Its keys appear in warnings.
"""

import pickle
import zlib
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..rng import derive_seed
from ..utils import nested
from .components import length_or_none

Signature = dict[str, Any]
Changes = dict[str, tuple[Any, Any]]
"""The entries in which two signatures differ, each with its saved and its present value."""

CONTENTS = "contents"  # The key of each digest begins with this.
IN_MEMORY = (Tensor, np.ndarray, list, range)  # The collections of samples that `digest` can read.
_ELEMENTS_READ = 32  # How many of an array's elements a digest reads.
_ITEMS_READ = 4  # How many of a long list's items it reads.
_MAX_FIELDS = 16  # A longer list is taken to hold samples, and not the fields of one sample.


class SignatureState(TypedDict):
    """What `SignatureTracker` stores in a checkpoint."""

    first: Signature
    latest: Signature
    set_by_hooks: list[str]
    unstable: list[str]


class SignatureTracker:
    """Follows a loader's signature from epoch to epoch, so that a resume reports only real changes.

    Entries that the run itself changes are no evidence of other data. Those that start hooks set are not
    compared on a resume between epochs, since the hooks will set them again. Contents that change while an
    epoch runs, as a cache's do, are *unstable* and are never compared.
    """

    def __init__(self, signature: Signature) -> None:
        self._first = self._at_open = signature
        self._before_hooks: Signature | None = None
        self._set_by_hooks: set[str] = set()
        self._unstable: set[str] = set()
        self._saved: Signature = {}  # The stopped run's, until the next epoch opens.
        self._at_load: Signature = {}

    def note_before_hooks(self, signature: Signature) -> None:
        """Record the signature just before an epoch's start hooks."""
        if not self._saved:
            self._note_unstable(signature)
        self._before_hooks = signature

    def _note_unstable(self, signature: Signature) -> None:
        self._unstable |= {name for name in _differing(self._at_open, signature) if name.startswith(CONTENTS)}

    def note_open(self, signature: Signature, is_mid_epoch: bool) -> Changes:
        """Record the signature after the start hooks. After a resume, return what has changed."""
        before_hooks = self._before_hooks or signature
        saved = self._saved
        self._at_open = signature
        self._before_hooks = None
        self._saved = {}
        changed = _differing(saved, signature) - self._unstable
        if changed and not is_mid_epoch:
            changed &= _differing(saved, before_hooks) & _differing(saved, self._at_load)
            changed -= self._set_by_hooks
        self._set_by_hooks |= _differing(before_hooks, signature)
        return {name: (saved[name], signature[name]) for name in sorted(changed)}

    def changed_sizes(self, state: SignatureState, signature: Signature) -> Changes:
        """The sizes that differ from the stopped loader's, both as it was created and as it was left."""
        changed = _differing(state["first"], self._first) & _differing(state["latest"], signature)
        sizes = sorted(name for name in changed if not name.startswith(CONTENTS))
        return {name: (state["latest"][name], signature[name]) for name in sizes}

    def state_dict(self, signature: Signature | None, is_mid_epoch: bool) -> SignatureState:
        """What a resume compares with. `signature` is the present one, if there was time to read it."""
        if signature is not None and not self._saved and self._before_hooks is None:
            self._note_unstable(signature)
        latest = signature if signature and not is_mid_epoch else self._at_open
        return SignatureState(
            first=self._first,
            latest=self._saved or latest,
            set_by_hooks=sorted(self._set_by_hooks),
            unstable=sorted(self._unstable),
        )

    def load_state_dict(self, state: SignatureState, signature: Signature) -> None:
        """Load what `state_dict` returned. `signature` is the present one."""
        self._saved = state["latest"]
        self._at_load = signature
        self._set_by_hooks.update(state["set_by_hooks"])
        self._unstable.update(state["unstable"])


def _differing(a: Signature, b: Signature) -> set[str]:
    return {name for name in a.keys() & b.keys() if a[name] != b[name]}


def describe_changes(changes: Changes) -> list[str]:
    """The changes that make a resume inexact, in words. A new batch size is none: each sample comes once."""
    ignored = ("batch size", "length") if "batch size" in changes else ()
    sizes = [
        f"its {name} was {then} and is {now}"
        for name, (then, now) in changes.items()
        if name not in ignored and not name.startswith(CONTENTS)
    ]
    return sizes or [f"the {name} have changed" for name in changes if name.startswith(CONTENTS)]


def content_digests(components: dict[str, Any]) -> Signature:
    """Digests of the samples that a loader's map-style datasets hold in memory. No `__getitem__` runs.

    Text is left out, since it is often a path, and the same files may be elsewhere after a resume.
    """
    digests = {}
    datasets = [(path, item) for path, item in components.items() if isinstance(item, Dataset)]
    for path, dataset in datasets[:_MAX_FIELDS]:
        size = None if isinstance(dataset, IterableDataset) else length_or_none(dataset)
        if not size:
            continue
        for name, value in nested.attributes(dataset).items():
            columns = value if type(value) is tuple and 0 < len(value) <= _MAX_FIELDS else (value,)
            if all(isinstance(column, IN_MEMORY) and length_or_none(column) == size for column in columns):
                digests[f"{CONTENTS} of {path[1:]}.{name}"] = digest(columns, with_text=False)
    return digests


def digest(value: Any, with_text: bool = True) -> int:
    """A hash of the shapes in `value` and of a few of its elements. Its cost does not grow with the size."""
    return derive_seed(_summary(value, with_text, depth=4))


def _summary(value: Any, with_text: bool, depth: int) -> Any:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_meta or value.is_quantized:
            return None
        return _array_summary(value.detach() if value.requires_grad else value)
    if isinstance(value, np.ndarray):
        return _array_summary(value) if value.dtype.kind in "biufc" else None
    if isinstance(value, list | tuple):
        children = value if len(value) <= _MAX_FIELDS else value[:: len(value) // _ITEMS_READ]
    elif isinstance(value, np.number):
        return value.item()
    elif isinstance(value, int | float | range) or (with_text and isinstance(value, str)):
        return value
    else:
        children = [child for _, child in nested.items(value)[:_MAX_FIELDS]]
    return [_summary(child, with_text, depth - 1) for child in children] if depth else None


def _array_summary(array: Any) -> tuple[tuple[int, ...], int]:
    """An array's shape, and a checksum of elements from all over it."""
    shape = tuple(array.shape)
    if shape and shape[0] > _ELEMENTS_READ:
        array = array[:: shape[0] // _ELEMENTS_READ]
    if len(shape) != 1:
        flat = array.reshape(-1)
        array = flat[:: flat.shape[0] // _ELEMENTS_READ | 1]  # An even step might read one column only.
    return shape, zlib.crc32(pickle.dumps(array.tolist(), protocol=4))  # Far quicker than `repr` of floats.
