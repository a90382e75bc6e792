"""Snapshots of the leaves that are neither tensors nor numbers: strings, sets, a user's own objects."""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn

# What is code, or a part of the model, is pointed to and not copied.
_POINTED_TO = (type, FunctionType, BuiltinFunctionType, nn.Module)
_CANNOT_BE_PICKLED = (TypeError, ValueError, RuntimeError, pickle.PicklingError)


class ObjectCodec:
    """Pickles objects without naming any code, so that unpickling a checkpoint's bytes can run none."""

    def __init__(self) -> None:
        self.pointed_to: dict[int, Any] = {}

    def dumps(self, objects: list[Any]) -> bytes:
        """The objects as they are now, with every tensor inside them detached and on the host."""
        stream = io.BytesIO()
        try:
            _Pickler(stream, self, uncopied=[]).dump(objects)
        except _CANNOT_BE_PICKLED:  # A lock or an open file, say: keep the object itself.
            stream = io.BytesIO()
            _Pickler(stream, self, uncopied=objects).dump(objects)
        return stream.getvalue()

    def loads(self, data: bytes) -> list[Any]:
        """What `dumps` was given."""
        objects: list[Any] = _Unpickler(io.BytesIO(data), self).load()
        return objects


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, codec: ObjectCodec, uncopied: list[Any]) -> None:
        super().__init__(stream, protocol=5)
        self._codec = codec
        self._uncopied = {id(item) for item in uncopied if not isinstance(item, str | bytes)}
        self._copies: dict[int, Tensor] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, _POINTED_TO) and id(obj) not in self._uncopied:
            return None
        self._codec.pointed_to[id(obj)] = obj
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor) or id(obj) in self._copies:
            return NotImplemented
        copy = obj.detach().to("cpu", copy=True)
        self._copies[id(copy)] = copy
        return _itself, (copy,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, codec: ObjectCodec) -> None:
        super().__init__(stream)
        self._codec = codec

    def persistent_load(self, pid: int) -> Any:
        return self._codec.pointed_to[pid] if pid in self._codec.pointed_to else self.find_class("", "")

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        raise RuntimeError(
            "This output holds an object that could not come through a checkpoint or from another "
            "process. Return tensors, numbers, strings, or containers and dataclasses of them."
        )


def _itself(value: Any) -> Any:
    return value
