"""Loads the compiled back end, and declares the functions that it exports."""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

PATH_VARIABLE = "SIMULATED_GPU_LIBRARY"
KIND_VARIABLE = "SIMULATED_DEVICE"

# The type of the result, then those of the arguments.
_SIGNATURES = {
    "register_storage_operators": (None,),
    "register_operators": (None,),
    "set_device_count": (None, c_int),
    "forbid_use_after_fork": (None,),
    "allocated_bytes": (c_int64,),
    "peak_allocated_bytes": (c_int64,),
    "resize_device_storage": (None, c_void_p, c_size_t),
    "wait_count": (c_int64,),
    "get_sync_debug_mode": (c_int,),
    "set_sync_debug_mode": (None, c_int),
    "set_default_generator": (None, c_void_p),
    "share_host_rng": (None, c_bool),
    "begin_capture": (c_void_p,),
    "is_thread_capturing": (c_bool,),
    "end_capture": (None,),
    "replay_graph": (c_char_p, c_void_p),
    "delete_graph": (None, c_void_p),
}


def path() -> str | None:
    """Where `run.py` built the library, or `None` in a process that it did not start."""
    return os.environ.get(PATH_VARIABLE)


def kind() -> str:
    """The type of the simulated device: "cuda", "xpu" or "mps"."""
    return os.environ[KIND_VARIABLE]


@functools.cache
def load() -> ctypes.CDLL:
    """The library. The first call must come before torch is imported, which looks for devices only once."""
    backend = ctypes.CDLL(path())
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(backend, name)
        function.restype, function.argtypes = result, arguments
    return backend
