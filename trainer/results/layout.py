"""How a step's output is laid out as bytes.

An output's leaves go into two records. The scalar record has those of one element, and is always kept.
The bulk record has larger tensors and pickled objects, and may be released or moved to disk.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils import nested
from .blocks import ALIGNMENT

Key = str | int | None

# For a tensor (dtype, shape), for a numpy array (dtype, shape, "array"), and otherwise a name for the type.
Signature = tuple[Any, ...] | str


class Kind(Enum):
    """What a leaf was when the step returned it."""

    TENSOR = "tensor"
    ARRAY = "array"
    NUMBER = "number"
    NONE = "none"
    OBJECT = "object"


_NUMBER_TYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}


def signature_of(leaf: Any) -> Signature:
    """All that two leaves must share to be laid out alike."""
    cls = type(leaf)
    if cls is Tensor or (isinstance(leaf, Tensor) and cls.__torch_dispatch__ is Tensor.__torch_dispatch__):
        is_dense = leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)
        return (leaf.dtype, leaf.shape) if is_dense else "object"
    if cls is float or cls is bool or (cls is int and leaf.bit_length() < 64):
        return cls.__name__
    if (cls is np.ndarray or isinstance(leaf, np.generic)) and leaf.dtype.char in "?bBhHiIlLqefdFD":
        return as_tensor(np.empty(0, leaf.dtype)).dtype, leaf.shape, "array"
    return "none" if leaf is None else "object"


def as_tensor(array: NDArray[Any] | np.generic) -> Tensor:
    """A numpy array or number as a tensor, whatever its strides and byte order."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


@dataclass(frozen=True, slots=True)
class Slot:
    """One leaf of a layout: its index among the leaves, its type, and its offset in its record."""

    index: int
    kind: Kind
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    is_bulk: bool
    offset: int

    def tensors(self, block: NDArray[np.uint8], records: NDArray[np.int64]) -> Tensor:
        """This leaf in the records that begin at the given offsets of `block`, copied and stacked."""
        windows = np.ndarray((len(block) - self.nbytes + 1, self.nbytes), np.uint8, block, strides=(1, 1))
        return torch.from_numpy(windows[records + self.offset]).view(self.dtype).view(-1, *self.shape)

    def tensor(self, block: NDArray[np.uint8], record: int) -> Tensor:
        """This leaf in one record, copied."""
        start = record + self.offset
        return torch.from_numpy(block[start : start + self.nbytes].copy()).view(self.dtype).view(self.shape)

    def restore(self, tensor: Tensor) -> Any:
        """The leaf as the step returned it."""
        if self.kind is Kind.ARRAY:
            return tensor.numpy()[()]
        return tensor.item() if self.kind is Kind.NUMBER else tensor


class Layout:
    """The slots shared by all outputs that have the same structure, types and shapes."""

    def __init__(self, number: int, structure: nested.Structure, signatures: tuple[Signature, ...]) -> None:
        self.number = number
        self.structure, self.signatures = structure, signatures
        self.slots: list[Slot] = []
        ends = {False: 0, True: 0}  # The bytes used in each record so far, by `is_bulk`.
        for index, signature in enumerate(signatures):
            kind, dtype, shape = _parse(signature)
            count = 0 if kind in (Kind.NONE, Kind.OBJECT) else math.prod(shape)
            is_bulk = count != 1 and kind is not Kind.NONE
            offset = aligned(ends[is_bulk], dtype.itemsize)
            self.slots.append(Slot(index, kind, dtype, shape, count * dtype.itemsize, is_bulk, offset))
            ends[is_bulk] = offset + count * dtype.itemsize
        self.scalar_bytes, self.bulk_bytes = aligned(ends[False]), aligned(ends[True])
        self.scalars = [slot for slot in self.slots if slot.nbytes and not slot.is_bulk]
        self.bulk = [slot for slot in self.slots if slot.nbytes and slot.is_bulk]
        self.objects = [slot for slot in self.slots if slot.kind is Kind.OBJECT]

    @property
    def keys(self) -> tuple[Hashable, ...]:
        """The names, or else the positions, of the output's fields."""
        if self.structure is None:
            return ()
        cls, keys, children = self.structure
        return keys or nested.field_names(cls) or tuple(range(len(children)))

    def find(self, key: Key) -> tuple[nested.Structure, list[Slot]] | None:
        """The structure and slots of one field, or of the whole output if `key` is `None`."""
        if key is None or (self.structure is None and self.slots[0].kind is Kind.NONE):
            return self.structure, self.slots
        if self.structure is None:  # A bare number is its own loss.
            return (None, self.slots) if key == "loss" and self.scalars else None
        _, names, children = self.structure
        if names is None and isinstance(key, int) and -len(children) <= key < len(children):
            index = key % len(children)
        elif key in self.keys:
            index = self.keys.index(key)
        else:
            return None
        start = sum(map(_count_leaves, children[:index]))
        return children[index], self.slots[start : start + _count_leaves(children[index])]


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    """`nbytes`, rounded up to a multiple of the alignment."""
    return nbytes + -nbytes % alignment


def _parse(signature: Signature) -> tuple[Kind, torch.dtype, tuple[int, ...]]:
    if isinstance(signature, tuple):
        kind = Kind.TENSOR if len(signature) == 2 else Kind.ARRAY
        return kind, signature[0], tuple(signature[1])
    if signature in _NUMBER_TYPES:
        return Kind.NUMBER, _NUMBER_TYPES[signature], ()
    return Kind(signature), torch.uint8, ()


def _count_leaves(structure: nested.Structure) -> int:
    return 1 if structure is None else sum(map(_count_leaves, structure[2]))
