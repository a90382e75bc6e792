"""How a step's output is laid out as bytes.

An output's leaves go into two records. The scalar record has those of one element, and is always kept.
The bulk record has larger tensors and pickled objects, and may be released or moved to disk. The batch's
indices in its dataset are one more leaf, so they follow the output to disk, checkpoints and other ranks.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils import nested
from .blocks import ALIGNMENT
from .keys import Path, match

# For a tensor (dtype, shape), for a numpy array (dtype, shape, "array"), and otherwise a name for the type.
Signature = tuple[Any, ...] | str

IN_ORDER = 0
"""Stands for the number of a batch's indices, if it comes from a stream and so needs none."""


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

    def tensor(self, block: NDArray[np.uint8], record: int) -> Tensor:
        """This leaf in one record, copied."""
        start = record + self.offset
        return torch.from_numpy(block[start : start + self.nbytes].copy()).view(self.dtype).view(self.shape)

    def restore(self, tensor: Tensor) -> Any:
        """The leaf as the step returned it."""
        if self.kind is Kind.ARRAY:
            return tensor.numpy()[()]
        return tensor.item() if self.kind is Kind.NUMBER else tensor


class Found(NamedTuple):
    """A part of a layout. If `rest` is not empty, that path leads on from the part's value."""

    structure: nested.Structure
    slots: list[Slot]
    rest: Path


class Layout:
    """The slots shared by all outputs that have the same structure, types and shapes.

    Args:
        num_indices: How many dataset indices the batch has; `IN_ORDER`; or `None` if they are unknown.
    """

    def __init__(
        self,
        number: int,
        structure: nested.Structure,
        signatures: tuple[Signature, ...],
        num_indices: int | None = None,
    ) -> None:
        self.number = number
        self.structure, self.signatures, self.num_indices = structure, signatures, num_indices
        self.slots: list[Slot] = []
        ends = {False: 0, True: 0}  # The bytes used in each record so far, by `is_bulk`.
        for index, signature in enumerate(signatures):
            kind, dtype, shape = _parse(signature)
            count = 0 if kind in (Kind.NONE, Kind.OBJECT) else math.prod(shape)
            is_bulk = count != 1 and kind is not Kind.NONE
            offset = aligned(ends[is_bulk], dtype.itemsize)
            self.slots.append(Slot(index, kind, dtype, shape, count * dtype.itemsize, is_bulk, offset))
            ends[is_bulk] = offset + count * dtype.itemsize
        self.scalars = [slot for slot in self.slots if slot.nbytes and not slot.is_bulk]
        self.bulk = [slot for slot in self.slots if slot.nbytes and slot.is_bulk]
        self.objects = [slot for slot in self.slots if slot.kind is Kind.OBJECT]
        self.has_bulk = bool(self.bulk or self.objects)
        self.indices: Slot | None = None
        """Where the batch's indices are. An output that cannot hold a value for each sample has none."""
        has_items = self.has_bulk or any(slot.shape for slot in self.slots) or _has_sequence(structure)
        if num_indices and (has_items or num_indices == 1):
            offset, nbytes = aligned(ends[self.has_bulk], 8), 8 * num_indices
            self.indices = Slot(-1, Kind.ARRAY, torch.int64, (num_indices,), nbytes, self.has_bulk, offset)
            ends[self.has_bulk] = offset + nbytes
        self.scalar_bytes, self.bulk_bytes = aligned(ends[False]), aligned(ends[True])

    def find(self, path: Path) -> Found | None:
        """The part of the output that `path` names. A `None` on the way stands for all that is beneath it."""
        structure, slots = self.structure, self.slots
        if structure is None and path == ("loss",) and self.scalars:  # A bare number is its own loss.
            return Found(None, slots, ())
        while path and structure is not None:
            cls, _, children = structure
            if (matched := match(keys_of(structure), path, is_sequence=structure[1] is None)) is None:
                name = str(path[0]).partition(".")[0]
                is_property = isinstance(getattr(cls, name, None), property)
                return Found(structure, slots, path) if is_property else None
            index, path = matched
            start = sum(map(_count_leaves, children[:index]))
            structure, slots = children[index], slots[start : start + _count_leaves(children[index])]
        if path and slots[0].kind is not Kind.OBJECT:
            return Found(None, slots, ()) if slots[0].kind is Kind.NONE else None
        return Found(structure, slots, path)


def keys_of(structure: nested.Structure) -> tuple[Hashable, ...]:
    """The names, or else the positions, of a container's fields."""
    if structure is None:
        return ()
    cls, keys, children = structure
    return keys or nested.field_names(cls) or tuple(range(len(children)))


def is_sequence(structure: nested.Structure) -> bool:
    """Whether this is a plain list or tuple, whose items have no names."""
    return structure is not None and structure[0] in (list, tuple)


def field_paths(structure: nested.Structure, by_position: bool = False) -> Iterator[Path]:
    """The path of each leaf, list and tuple. With `by_position`, an outermost list or tuple is entered."""
    if structure is None or (is_sequence(structure) and not by_position):
        yield ()
        return
    for key, child in zip(keys_of(structure), structure[2], strict=True):
        yield from ((key, *path) for path in field_paths(child))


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


def _has_sequence(structure: nested.Structure) -> bool:
    return structure is not None and (is_sequence(structure) or any(map(_has_sequence, structure[2])))


def _count_leaves(structure: nested.Structure) -> int:
    return 1 if structure is None else sum(map(_count_leaves, structure[2]))
