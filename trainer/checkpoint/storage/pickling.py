"""Pickles that leave their tensors and arrays outside.

The checkpoint stores those like any others. So they are copied at the moment of the save, follow
`map_location`, and are written once if the model's `state_dict` holds them too.
"""

import functools
import inspect
import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .classes import find_class

_PROTOCOL = 4


@dataclass(frozen=True)
class Pickled:
    """A pickle as a tensor of bytes, and the tensors and arrays to which it refers by index."""

    data: Tensor
    arrays: list[Any]


def dump(value: Any) -> Pickled:
    """Pickle `value`. Raises whatever its pickling raises."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Pickled(as_tensor(file), pickler.arrays)


def load(pickled: Pickled) -> Any:
    """Undo `dump`. This runs code that the pickle chooses."""
    return _Unpickler(pickled).load()


def as_tensor(file: io.BytesIO) -> Tensor:
    """The file's bytes. `torch.save` writes a tensor as it is, whereas it would escape `bytes`."""
    return torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))


def as_file(data: Tensor) -> io.BytesIO:
    """Undo `as_tensor`."""
    return io.BytesIO(data.cpu().numpy().tobytes())


def is_code(value: Any) -> bool:
    """Whether `value` is a function, class or partial, which the script of a resume defines again."""
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def is_sharded(value: Any) -> bool:
    """Whether `value` is a `DTensor`, of which a process holds only a part."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_plain_array(value: Any) -> bool:
    """Whether `value` is a numpy array that its dtype, shape and bytes describe."""
    return isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.names is None


def stored_array(index: int, requires_grad: bool) -> Any:
    """The name by which a pickle asks for one of its arrays. `load` supplies the real function."""
    raise pickle.UnpicklingError("This pickle's tensors are stored beside it, in its checkpoint.")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if is_sharded(value):
            raise pickle.PicklingError("it holds sharded tensors")
        # A Parameter reduces itself to a plain tensor, which then arrives here.
        is_tensor = type(value) is Tensor and not vars(value)
        if is_tensor or (type(value) is np.ndarray and is_plain_array(value)):
            self.arrays.append(value)
            return stored_array, (len(self.arrays) - 1, is_tensor and value.requires_grad)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Pickled) -> None:
        super().__init__(as_file(pickled.data))
        self._arrays = pickled.arrays

    def find_class(self, module: str, name: str) -> Any:
        if name == stored_array.__name__ and module.startswith("treadle."):
            return self._array
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if found := find_class(f"{module}:{name}"):  # The script that saved it is now imported.
                return found
            raise

    def _array(self, index: int, requires_grad: bool) -> Any:
        array = self._arrays[index]
        return array.detach().requires_grad_(requires_grad) if isinstance(array, Tensor) else array
