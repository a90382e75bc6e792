"""Snapshots of the leaves that are neither tensors nor numbers: strings, sets, a user's own objects."""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn

# Code and modules are stored as references to the live object, and not copied.
_REFERENCED = (type, FunctionType, BuiltinFunctionType, nn.Module)
_CANNOT_BE_PICKLED = (TypeError, ValueError, RuntimeError, pickle.PicklingError)


class ObjectCodec:
    """Pickles objects with their classes as references, so that bytes from a checkpoint can run no code."""

    def __init__(self) -> None:
        self.referenced: dict[int, Any] = {}  # By `id`. These exist only in this process.

    def dumps(self, objects: list[Any]) -> bytes:
        """The objects as they are now, with every tensor inside them detached and on the host."""
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, self, uncopied=[]).dump(objects)
        except _CANNOT_BE_PICKLED:  # A lock or an open file, say: keep the object itself.
            buffer = io.BytesIO()
            _Pickler(buffer, self, uncopied=objects).dump(objects)
        return buffer.getvalue()

    def loads(self, data: bytes) -> list[Any]:
        """Rebuild the objects that `dumps` was given."""
        objects: list[Any] = _Unpickler(io.BytesIO(data), self).load()
        return objects


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, codec: ObjectCodec, uncopied: list[Any]) -> None:
        super().__init__(buffer, protocol=5)
        self._codec = codec
        self._uncopied = {id(item) for item in uncopied if not isinstance(item, str | bytes)}
        self._copies: dict[int, Tensor] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, _REFERENCED) and id(obj) not in self._uncopied:
            return None
        self._codec.referenced[id(obj)] = obj
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor) or id(obj) in self._copies:
            return NotImplemented
        copy = obj.detach().to("cpu", copy=True)
        self._copies[id(copy)] = copy
        return _itself, (copy,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, codec: ObjectCodec) -> None:
        super().__init__(buffer)
        self._codec = codec

    def persistent_load(self, pid: int) -> Any:
        return self._codec.referenced[pid] if pid in self._codec.referenced else self.find_class("", "")

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        raise RuntimeError(
            "This output holds an object that could not come through a checkpoint or from another "
            "rank. Return tensors, numbers, strings, or containers and dataclasses of them."
        )


def _itself(value: Any) -> Any:
    return value
