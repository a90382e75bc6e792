"""Pickles the objects that `serialize` cannot reduce to plain values, and finds classes by name.

A pickle made here holds no tensors or arrays, only indices into a list that the checkpoint stores beside it.
So those tensors are treated like all others: they are copied at the moment of the save, follow
`map_location`, and are written only once if the model's `state_dict` holds them too.
"""

import functools
import importlib
import inspect
import io
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PROTOCOL = 4
_SCRIPT_MODULES = ("__main__", "__mp_main__")
# Treadle's own classes that a checkpoint of format 1 may name, and where they are now.
_MOVED_CLASSES = {
    "treadle.storage.portable:AttributeDict": f"{__package__}.serialize:AttributeDict",
    "treadle.state:Entry": "treadle.state:TrainerFn",
    "treadle.metrics.logbook:Reading": "treadle.metrics.tracker:MonitoredValue",
}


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
    """The file's content as a tensor of bytes, which `torch.save` stores more compactly than `bytes`."""
    return torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))


def as_file(data: Tensor) -> io.BytesIO:
    """Undo `as_tensor`."""
    return io.BytesIO(data.cpu().numpy().tobytes())


def is_code(value: Any) -> bool:
    """Whether `value` is a function, class or partial, which a resuming script defines again by itself."""
    return inspect.isroutine(value) or isinstance(value, type | functools.partial)


def is_sharded(value: Any) -> bool:
    """Whether `value` is a `DTensor`, of which each rank holds only a shard."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_plain_array(value: Any) -> bool:
    """Whether `value` is a numpy array that its dtype, shape and bytes describe."""
    return isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.names is None


def stored_array(index: int, requires_grad: bool) -> Any:
    """The function that a pickle calls to get one of its arrays. `_Unpickler` substitutes the real one."""
    raise pickle.UnpicklingError("This pickle's tensors are stored beside it, in its checkpoint.")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.arrays: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if is_sharded(value):
            raise pickle.PicklingError("it holds sharded tensors")
        # A Parameter needs no case of its own: pickle reduces it to a plain tensor, and calls this again.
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
            if found := find_class(f"{module}:{name}"):  # Such as a class of a script that is now imported.
                return found
            raise

    def _array(self, index: int, requires_grad: bool) -> Any:
        array = self._arrays[index]
        return array.detach().requires_grad_(requires_grad) if isinstance(array, Tensor) else array


def find_class(name: str, may_import: bool = False) -> type | None:
    """The class that a checkpoint names as "module:qualname", or `None` if it is not defined here.

    Importing runs code, so `may_import` is only for files that the user trusts.
    """
    module, _, qualname = _MOVED_CLASSES.get(name, name).partition(":")
    if may_import:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` could trigger a lazy import.
    if isinstance(found, type):
        return found
    # The class is local to a function, or its file ran as the script in one process and is imported here.
    same_name = [cls for cls in _all_classes() if cls.__qualname__ == qualname]
    exact = [cls for cls in same_name if cls.__module__ == module]
    loose = [cls for cls in same_name if module in _SCRIPT_MODULES or cls.__module__ in _SCRIPT_MODULES]
    candidates = exact or loose
    is_unambiguous = len({cls.__module__ for cls in candidates}) == 1
    return candidates[-1] if is_unambiguous else None


def _all_classes() -> list[type]:
    """Every class in the process. Among classes with the same bases, the newest comes last."""
    classes: list[type] = [object]
    seen: set[int] = set()
    child: type
    for cls in classes:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
    return classes
