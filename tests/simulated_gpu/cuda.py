"""The parts of `torch.cuda` that a CPU-only torch lacks, on top of the simulated back end."""

import contextlib
import os
import weakref

import torch

from . import library

_backend = library.load()
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_new_host_storage = torch.UntypedStorage.__new__
_resize_host_storage = torch.UntypedStorage.resize_


def _index(device: torch.types.Device) -> int:
    """The index that a `device` argument means. Without one it is the current device's."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


# Devices. As with CUDA, nothing is initialised until it is first used.


def init() -> None:
    if not torch.cuda._initialized:
        torch.cuda._initialized = True
        _backend.forbid_use_after_fork()
        os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_initialized", False))


def device_count() -> int:
    return torch._C._accelerator_hooks_device_count()


def current_device() -> int:
    return torch._C._accelerator_hooks_get_current_device()


def set_device(device: torch.types.Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def exchange_device(index: int) -> int:
    """What `with torch.cuda.device(...)` calls on entering and leaving. A negative index changes nothing."""
    previous = current_device()
    if index >= 0:
        set_device(index)
    return previous


def synchronize(device: torch.types.Device = None) -> None:
    init()
    torch.accelerator.synchronize(_index(device))


def _sleep(cycles: int) -> None:
    """Keep the device busy. Any kernel does that, since the device lags until the host waits for it."""
    torch.zeros((), device="cuda")


def set_sync_debug_mode(mode: int | str) -> None:
    _backend.set_sync_debug_mode(_SYNC_DEBUG_MODES.get(mode, mode))


# Streams and events. torch's device-independent classes do the work.


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def stream(stream: Stream | None) -> contextlib.AbstractContextManager:
    """All streams of a device are the same one, so this changes only the current device."""
    return torch.cuda.device(None if stream is None else stream.device)


# Graphs.


class CUDAGraph:
    def capture_begin(self) -> None:
        self._graph = _backend.begin_capture()
        weakref.finalize(self, _backend.delete_graph, self._graph)

    def capture_end(self) -> None:
        _backend.end_capture()

    def replay(self) -> None:
        if error := _backend.replay_graph(self._graph):
            raise RuntimeError(error.decode())


@contextlib.contextmanager
def graph(cuda_graph: CUDAGraph, pool=None, stream=None, capture_error_mode="global"):
    """Capture this thread's kernels, with those of its backward passes. It uses up no random numbers."""
    synchronize()
    with torch.random.fork_rng([current_device()]), torch.autograd.set_multithreading_enabled(False):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


# Random numbers. torch's own functions work on `torch.cuda.default_generators`.


def make_default_generators() -> tuple[torch.Generator, ...]:
    generators = tuple(torch.Generator(f"{library.kind()}:{index}") for index in range(device_count()))
    for generator in generators:
        _backend.set_default_generator(generator._cdata)
    return generators


def call_at_once(function, **options) -> None:
    """torch puts off seeding until CUDA is initialised. These generators exist from the start."""
    function()


# Memory. All devices draw on one pool, which caches nothing.


def memory_stats(device: torch.types.Device = None) -> dict[str, int]:
    amounts = {"current": _backend.allocated_bytes(), "peak": _backend.peak_allocated_bytes()}
    kinds = ("allocated_bytes", "reserved_bytes")
    return {f"{kind}.all.{name}": amount for kind in kinds for name, amount in amounts.items()}


def _new_storage(cls, *args, **kwargs) -> torch.UntypedStorage:
    """`deepcopy` and `torch.load` make a storage by its size, which a CPU-only torch refuses for CUDA."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != library.kind():
        return _new_host_storage(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    """FSDP frees and refills its parameters this way, which is refused likewise."""
    if storage.device.type != library.kind():
        return _resize_host_storage(storage, nbytes)
    _backend.resize_device_storage(storage._cdata, nbytes)
    return storage


def allow_device_storages() -> None:
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage


def install() -> None:
    """Put all this in the place of torch's own."""
    # Dynamo keeps tables of these, so each must be a Python object of its own.
    replacements = {
        "is_available": lambda: True,
        "init": init,
        "_lazy_init": lambda: init(),
        "_lazy_call": call_at_once,
        "device_count": device_count,
        "current_device": current_device,
        "set_device": set_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda index: exchange_device(index),
        "get_device_name": lambda device=None: "Simulated GPU",
        "get_device_capability": lambda device=None: (8, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "synchronize": synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: _backend.get_sync_debug_mode(),
        "_sleep": _sleep,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: Stream(device),
        "default_stream": lambda device=None: Stream(device),
        "stream": stream,
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": lambda: _backend.is_thread_capturing(),
        "memory_stats": memory_stats,
        "empty_cache": lambda: None,
    }
    # The submodules have imported some of these names for themselves.
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.cuda.graphs):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
    torch.cuda.default_generators = make_default_generators()
    allow_device_storages()
    torch.backends.cudnn.enabled = False  # Or recurrent layers would warn that it is missing.
