"""Snapshots of the leaves that are neither tensors nor numbers: strings, sets, a user's own objects.

A snapshot is the length of a pickle, the pickle, and then the bytes of each tensor inside the objects.
"""

import io
import math
import pickle
import struct
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..utils import nested
from .blocks import Blocks
from .layout import aligned, as_tensor, signature_of

# Code and modules are stored as references to the live object, and not copied.
_REFERENCED = (type, FunctionType, BuiltinFunctionType, nn.Module)
_CANNOT_BE_PICKLED = (TypeError, ValueError, RuntimeError, pickle.PicklingError)
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
_ARRAYS = (Tensor, np.ndarray, np.generic)
_LENGTH = struct.Struct("q")


class Snapshot:
    """Pickled objects, with the tensors that have yet to be copied."""

    def __init__(self, pickled: bytes, tensors: list[tuple[int, Tensor]], tensor_bytes: int) -> None:
        self._head, self._tensors = _LENGTH.pack(len(pickled)) + pickled, tensors
        self.nbytes = aligned(len(self._head)) + tensor_bytes

    def write(self, blocks: Blocks, offset: int) -> None:
        """Copy it into the newest record. Like any other output, this does not wait for the GPU."""
        blocks.write_bytes(offset, self._head)
        start = offset + aligned(len(self._head))
        for within, tensor in self._tensors:
            blocks.write(start + within, tensor, tensor.nbytes)


class ObjectCodec:
    """Pickles objects with their classes as references, so that bytes from a checkpoint can run no code."""

    def __init__(self) -> None:
        self.referenced: dict[int, Any] = {}  # By `id`. These exist only in this process.

    def dumps(self, objects: list[Any]) -> Snapshot:
        """The objects as they are now. Every tensor inside them comes back detached and on the host."""
        if _is_plain(objects):  # Such as texts, for which a call of `persistent_id` each would be slow.
            return Snapshot(pickle.dumps(objects, protocol=5), [], 0)
        try:
            return _Pickler(self, uncopied=[]).snapshot(objects)
        except _CANNOT_BE_PICKLED:  # A lock or an open file, say: keep the object itself.
            leaves = [leaf for leaf in nested.leaves_of(objects) if signature_of(leaf) == "object"]
            return _Pickler(self, uncopied=leaves).snapshot(objects)

    def loads(self, block: NDArray[np.uint8], start: int) -> list[Any]:
        """Rebuild the objects whose snapshot begins at an offset of a block."""
        (length,) = _LENGTH.unpack_from(block.data, start)
        pickled = block[start + _LENGTH.size : start + _LENGTH.size + length].tobytes()
        tensors = block[start + aligned(_LENGTH.size + length) :]
        objects: list[Any] = _Unpickler(pickled, tensors, self).load()
        return objects


def _is_plain(items: list[Any] | tuple[Any, ...], depth: int = 3) -> bool:
    """Whether these are texts and numbers, or lists and tuples of them."""
    types = set(map(type, items))
    if types <= _PLAIN_TYPES:
        return True
    is_nested = depth > 0 and types <= _PLAIN_TYPES | {list, tuple}
    return is_nested and all(_is_plain(item, depth - 1) for item in items if type(item) in (list, tuple))


class _Pickler(pickle.Pickler):
    """A persistent id is an int for a reference, and a string that describes a tensor or an array."""

    def __init__(self, codec: ObjectCodec, uncopied: list[Any]) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=5)
        self._codec = codec
        self._uncopied = {id(item) for item in uncopied if not isinstance(item, str | bytes)}
        self._copies: dict[int, Tensor] = {}
        self._tensors: list[tuple[int, Tensor]] = []
        self._tensor_bytes = 0

    def snapshot(self, objects: list[Any]) -> Snapshot:
        self.dump(objects)
        return Snapshot(self._buffer.getvalue(), self._tensors, self._tensor_bytes)

    def persistent_id(self, obj: Any) -> int | str | None:
        if type(obj) in _PLAIN_TYPES:
            return None
        if isinstance(obj, _ARRAYS) and signature_of(obj) != "object":
            return self._set_aside(obj)
        if not isinstance(obj, _REFERENCED) and id(obj) not in self._uncopied:
            return None
        self._codec.referenced[id(obj)] = obj
        return id(obj)

    def _set_aside(self, value: Any) -> str:
        is_tensor = isinstance(value, Tensor)
        tensor, offset = value if is_tensor else as_tensor(value), self._tensor_bytes
        if nbytes := tensor.nbytes:
            self._tensors.append((offset, tensor))
            self._tensor_bytes += aligned(nbytes)
        kind = "tensor" if is_tensor else "array"
        return f"{kind} {offset} {_describe(tensor.dtype, value.shape)}"

    def reducer_override(self, obj: Any) -> Any:
        """Copy the tensors that have no plain bytes, such as sparse ones."""
        if not isinstance(obj, Tensor) or id(obj) in self._copies:
            return NotImplemented
        copy = obj.detach().to("cpu", copy=True)
        self._copies[id(copy)] = copy
        return _itself, (copy,)


@lru_cache(maxsize=1024)
def _describe(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return " ".join(map(str, (dtype, *shape)))


_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: NDArray[np.uint8], codec: ObjectCodec) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors, self._codec = tensors, codec

    def persistent_load(self, pid: int | str) -> Any:
        if isinstance(pid, int):
            return self._codec.referenced[pid] if pid in self._codec.referenced else self.find_class("", "")
        kind, offset, dtype, *sizes = pid.split()
        shape = list(map(int, sizes))
        if nbytes := math.prod(shape) * _DTYPES[dtype].itemsize:
            data = bytearray(self._tensors[int(offset) : int(offset) + nbytes].data)
            tensor = torch.frombuffer(data, dtype=_DTYPES[dtype]).view(shape)
        else:
            tensor = torch.empty(shape, dtype=_DTYPES[dtype])
        return tensor if kind == "tensor" else tensor.numpy()[()]

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        raise RuntimeError(
            "This output holds an object that could not come through a checkpoint or from another "
            "rank. Return tensors, numbers, strings, or containers and dataclasses of them."
        )


def _itself(value: Any) -> Any:
    return value
