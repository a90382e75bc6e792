"""Append-only host memory for step outputs, in a few large blocks that can move to disk.

A clone of each output would leave small, long-lived allocations between a step's large temporaries,
and the heap could never shrink.
"""

import ctypes
import mmap
import struct
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..accelerator import Event, accelerator_for

OFFSET_BITS = 40  # An address is a block's number, then an offset of this many bits.
OFFSET_MASK = (1 << OFFSET_BITS) - 1
ALIGNMENT = 16
_SMALLEST, _LARGEST = 2**12, 2**24
_pack_float = struct.Struct("f").pack_into


class Blocks:
    """A list of blocks, of which the last is open for writing. A record of bytes never spans two."""

    def __init__(self, device: torch.device) -> None:
        self.nbytes = 0  # How many bytes of records are in memory.
        self._accelerator = accelerator_for(device)
        self._blocks: list[Tensor | tuple[int, int]] = []  # In memory, or (offset, size) in the file.
        self._copied: dict[int, Event] = {}  # For each full block, the end of the GPU's copies into it.
        self._file: IO[bytes] | None = None
        self._mapped: Callable[[], mmap.mmap | None] = lambda: None
        self._first_in_memory = 0
        self._open = torch.empty(0, dtype=torch.uint8)
        self._memory = memoryview(bytearray())  # The open block again, for writes that bypass torch.
        self._pointer = self._base = 0  # The open block's data pointer, and its first record's address.
        self._used = self._capacity = 0
        self._record = 0  # The newest record's offset in the open block.

    def __len__(self) -> int:
        return len(self._blocks)

    def reserve(self, nbytes: int) -> int:
        """Begin a record of `nbytes`, a multiple of the alignment, and return its address."""
        if self._used + nbytes > self._capacity:
            self._grow(nbytes)
        self._record = self._used
        self._used += nbytes
        self.nbytes += nbytes
        return self._base | self._record

    def write(self, offset: int, tensor: Tensor, nbytes: int) -> None:
        """Copy a tensor into the newest record. A copy from the accelerator is only queued."""
        start = self._record + offset
        if nbytes == 4 and tensor.dtype is torch.float32 and tensor.is_cpu:  # Faster, for a loss.
            _pack_float(self._memory, start, tensor.item())
        elif tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            ctypes.memmove(self._pointer + start, tensor.data_ptr(), nbytes)
        else:
            target = self._open[start : start + nbytes].view(tensor.dtype).view(tensor.shape)
            target.copy_(tensor.detach(), non_blocking=self._accelerator.copies_asynchronously)

    def append_float(self, value: float) -> int:
        """Add a record of one float32, and return its address."""
        address = self.reserve(ALIGNMENT)
        _pack_float(self._memory, self._record, value)
        return address

    def write_bytes(self, offset: int, data: bytes) -> None:
        """Copy bytes into the newest record."""
        start = self._record + offset
        self._memory[start : start + len(data)] = data

    def size(self, number: int) -> int:
        """How many bytes of a block are in use. This waits for the GPU's copies into them."""
        self._await_copies(number)
        block = self._blocks[number]
        if not isinstance(block, Tensor):
            return block[1]
        return self._used if block is self._open else len(block)

    def read(self, number: int) -> NDArray[np.uint8]:
        """The used bytes of a block. The caller must not change them."""
        return self.peek(number)[: self.size(number)]

    def peek(self, number: int) -> NDArray[np.uint8]:
        """A whole block, valid up to an earlier `size`. Another thread may call this during writes."""
        block = self._blocks[number]
        if isinstance(block, Tensor):
            return block.numpy()
        assert self._file is not None
        offset, size = block
        mapped = self._mapped()  # One mapping serves all readers, since each takes a file descriptor.
        if mapped is None or len(mapped) < offset + size:
            mapped = mmap.mmap(self._file.fileno(), 0)
            self._mapped = weakref.ref(mapped)
        return np.frombuffer(mapped, np.uint8, size, offset)

    def adopt(self, block: Tensor) -> None:
        """Append a full block, from another rank or an earlier run."""
        self._close()
        self._blocks.append(block)
        self.nbytes += len(block)

    def spill(self, budget: int) -> None:
        """Move the oldest blocks to a temporary file, until the rest fit in `budget` bytes."""
        # The GPU may still be copying into the last full block.
        newest = len(self._blocks) - (2 if self._accelerator.copies_asynchronously else 1)
        while self.nbytes > budget and self._first_in_memory < newest:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="treadle-outputs-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            data = self.read(self._first_in_memory)
            offset = self._file.tell()
            self._file.write(data.data)
            self._file.flush()
            self._blocks[self._first_in_memory] = (offset, len(data))
            self._first_in_memory += 1
            self.nbytes -= len(data)

    def _grow(self, nbytes: int) -> None:
        size = max(nbytes, min(max(2 * self._capacity, 8 * nbytes, _SMALLEST), _LARGEST))
        self._close()
        with torch.inference_mode(False):
            if self._accelerator.copies_asynchronously:
                self._open = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:  # Mapped outside the heap, which it would otherwise keep from shrinking.
                self._open = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        self._memory = self._open.numpy().data
        self._pointer = self._open.data_ptr()
        self._capacity = size
        self._base = len(self._blocks) << OFFSET_BITS
        self._blocks.append(self._open)

    def _close(self) -> None:
        if self._capacity:
            self._blocks[-1] = self._open[: self._used]
            self._copied[len(self._blocks) - 1] = self._accelerator.record_event()
        self._used = self._capacity = 0

    def _await_copies(self, number: int) -> None:
        if number in self._copied:
            self._copied.pop(number).synchronize()
        elif self._blocks[number] is self._open:
            self._accelerator.record_event().synchronize()

    def __getstate__(self) -> list[NDArray[np.uint8]]:
        return [np.array(self.read(number)) for number in range(len(self))]

    def __setstate__(self, blocks: list[NDArray[np.uint8]]) -> None:
        Blocks.__init__(self, torch.device("cpu"))
        for block in blocks:
            self.adopt(torch.from_numpy(block))
