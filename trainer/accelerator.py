"""Everything that depends on the kind of device, and moving data between the host and a device.

The rest of Treadle asks `accelerator_for(device)` and names only the CPU. To add one, subclass
`GPUAccelerator` as `XPUAccelerator` does, and enter the class in `ACCELERATORS`, before "cpu". Two
features name CUDA themselves: `compile="static"`, which refuses other GPUs, and `autotune`, for cuDNN.
"""

import copy
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from .utils import nested
from .utils.messages import did_you_mean, notice, warn

# What torch raises when a device has failed. Any further use of that device would raise it again.
DeviceError = torch.AcceleratorError


class Event(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool:
        """Whether the device has finished all work that was queued before this point."""

    def synchronize(self) -> None:
        """Wait until it has."""


class _FinishedEvent:
    """The event of a device that has no queue."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Accelerator:
    """One device. The defaults are the CPU's, which finishes each operation before the call returns."""

    # A GPU has memory of its own and queues its work, so reading a value from it makes the host wait.
    is_gpu = False
    # Whether copies may be non-blocking. Those to the host then need pinned memory and an `Event`.
    copies_asynchronously = False
    is_chosen_by_auto = True
    has_fused_adam = False
    # The back end of `torch.distributed` for ranks that each have a device to themselves, if there is one.
    collective_backend: str | None = "gloo"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def is_available(cls) -> bool:
        """Whether this machine has such a device."""
        return True

    @classmethod
    def device_count(cls) -> int:
        """How many of them `devices="auto"` takes."""
        return 1

    @classmethod
    def is_initialized(cls) -> bool:
        """Whether this process uses such a GPU, so that its RNG state is saved. Asking must not start one."""
        return False

    @cached_property
    def widest_float(self) -> torch.dtype:
        """The most precise floating-point type that the device can hold."""
        return torch.float64

    def set_up(self) -> None:
        """Make this the calling thread's current device. Each run calls it first, and may call it again."""

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, without waiting for the copy where that is possible."""
        return tensor.to(self.device)

    def record_event(self) -> Event:
        """An event that is reached once the work queued so far is done."""
        return _FinishedEvent()

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def memory_stats(self) -> dict[str, int]:
        """The figures about the device's own memory that `DeviceStatsMonitor` logs."""
        return {}

    def get_rng_state(self) -> Tensor:
        """The state of the device's default generator."""
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        """Restore what `get_rng_state` returned."""
        torch.set_rng_state(state)

    def manual_seed(self, seed: int) -> None:
        """Seed the device's default generator, and no other."""
        torch.default_generator.manual_seed(seed)


class CPUAccelerator(Accelerator):
    """The host's processor."""

    has_fused_adam = True


class GPUAccelerator(Accelerator):
    """A device that torch reaches through `torch.accelerator`, and through a module such as `torch.xpu`."""

    module: Any
    is_gpu = True
    copies_asynchronously = True

    _MEMORY_STATS = (
        "allocated_bytes.all.current",
        "allocated_bytes.all.peak",
        "reserved_bytes.all.current",
        "reserved_bytes.all.peak",
        "inactive_split_bytes.all.current",
        "num_alloc_retries",
        "num_ooms",
    )

    @classmethod
    def is_available(cls) -> bool:
        """Whether torch sees such a GPU."""
        return bool(cls.module.is_available())

    @classmethod
    def device_count(cls) -> int:
        """How many of them torch sees."""
        return int(cls.module.device_count())

    @classmethod
    def is_initialized(cls) -> bool:
        """Whether this process has a context on such a GPU."""
        return bool(cls.module.is_initialized())

    def set_up(self) -> None:
        """Select the GPU and create its context, so that its RNG state exists from the run's start."""
        self.module.set_device(self.device)
        self.module.init()
        protect_forks()

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Queue the copy. On a GPU without float64, such a tensor becomes float32."""
        if tensor.dtype is torch.float64 and self.widest_float is not torch.float64:
            warn(f"{self.device} has no float64, so the batch's float64 tensors are converted to float32.")
            tensor = tensor.float()
        return tensor.to(self.device, non_blocking=self.copies_asynchronously)

    def record_event(self) -> Event:
        """An event at the end of the current stream."""
        return torch.accelerator.current_stream(self.device).record_event()

    def synchronize(self) -> None:
        """Wait for all of the GPU's streams."""
        torch.accelerator.synchronize(self.device)

    def memory_stats(self) -> dict[str, int]:
        """The main figures of torch's caching allocator."""
        stats = self.module.memory_stats(self.device)
        return {name: stats.get(name, 0) for name in self._MEMORY_STATS}

    def get_rng_state(self) -> Tensor:
        """The state of the GPU's default generator."""
        state: Tensor = self.module.get_rng_state(self.device)
        return state

    def set_rng_state(self, state: Tensor) -> None:
        """Restore the state only if it differs: setting it makes cuDNN reseed the dropout of its RNNs."""
        if not torch.equal(state, self.get_rng_state()):
            self.module.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        """Seed the current GPU's default generator."""
        self.module.manual_seed(seed)


class CUDAAccelerator(GPUAccelerator):
    """A GPU that torch reaches through `torch.cuda`."""

    module = torch.cuda
    has_fused_adam = True
    collective_backend = "cpu:gloo,cuda:nccl"

    # A copy of up to this size is so quick that a second stream would only add overhead.
    _OVERLAP_BYTES = 64 * 1024

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Queue the copy. A large one gets its own stream, where it overlaps the previous batch's work."""
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if not (tensor.is_cpu and is_dense and tensor.nbytes > self._OVERLAP_BYTES):
            return tensor.to(self.device, non_blocking=True)
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copy_stream):
            moved = tensor.to(self.device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        moved.record_stream(compute_stream)
        return moved

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def record_event(self) -> Event:
        """An event at the end of the current stream."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event


class XPUAccelerator(GPUAccelerator):
    """An Intel GPU."""

    module = torch.xpu
    is_chosen_by_auto = False
    collective_backend = "cpu:gloo,xpu:xccl"

    @cached_property
    def widest_float(self) -> torch.dtype:
        """Only some models have float64."""
        return torch.float64 if torch.xpu.get_device_properties(self.device).has_fp64 else torch.float32


class MPSAccelerator(GPUAccelerator):
    """The one GPU of an Apple processor.

    Every copy waits, since torch pins no memory for it, and may free the source of a copy that is queued.
    """

    module = torch.mps
    is_chosen_by_auto = False
    copies_asynchronously = False
    collective_backend = None
    _is_set_up = False

    @cached_property
    def widest_float(self) -> torch.dtype:
        """Metal has no float64."""
        return torch.float32

    @classmethod
    def is_initialized(cls) -> bool:
        """Whether a run has used the GPU. torch itself does not tell."""
        return MPSAccelerator._is_set_up

    def set_up(self) -> None:
        """There is no device to select, and no context to create."""
        MPSAccelerator._is_set_up = True

    def record_event(self) -> Event:
        """Events are only used to wait for copies, and these have finished."""
        return _FinishedEvent()

    def memory_stats(self) -> dict[str, int]:
        """The bytes in tensors, and those that the driver has given to this process."""
        return {
            "allocated_bytes.all.current": torch.mps.current_allocated_memory(),
            "reserved_bytes.all.current": torch.mps.driver_allocated_memory(),
        }


# The kinds of device, by `torch.device.type`. "auto" and "gpu" take the first that suits and is available.
ACCELERATORS: dict[str, type[Accelerator]] = {
    "cuda": CUDAAccelerator,
    "xpu": XPUAccelerator,
    "mps": MPSAccelerator,
    "cpu": CPUAccelerator,
}


@cache
def accelerator_for(device: torch.device) -> Accelerator:
    """The accelerator of a device. A kind that is not in the table, such as "meta", gets the defaults."""
    return ACCELERATORS.get(device.type, Accelerator)(device)


def choose_device_type(accelerator: str) -> str:
    """The key of `ACCELERATORS` that the Trainer's `accelerator` argument means on this machine."""
    names = sorted(["auto", "gpu", *ACCELERATORS])
    if accelerator not in names:
        raise ValueError(
            f"accelerator expected one of {names}, received {accelerator!r}."
            f"{did_you_mean(str(accelerator), names)}"
        )
    for device_type, kind in ACCELERATORS.items():
        is_meant = accelerator in ("auto", device_type) or (accelerator == "gpu" and kind.is_gpu)
        if not (is_meant and kind.is_available()):
            continue
        if accelerator != "auto" or kind.is_chosen_by_auto:
            return device_type
        _mention_unused(device_type)
    raise ValueError(
        f'accelerator={accelerator!r}, but torch sees no GPU of that kind. Use accelerator="auto" or "cpu".'
    )


@cache
def _mention_unused(device_type: str) -> None:
    notice(
        f'This machine has a GPU, which accelerator="{device_type}" would use. "auto" does not choose it, '
        "since Treadle has run only on a simulation of it."
    )


def initialized_gpus() -> list[Accelerator]:
    """The current device of each kind of GPU that this process has begun to use."""
    return [
        accelerator_for(torch.device(device_type))
        for device_type, kind in ACCELERATORS.items()
        if kind.is_initialized()
    ]


def can_pin_memory() -> bool:
    """Whether there is a GPU to pin memory for. Without one, `DataLoader(pin_memory=True)` does nothing."""
    return any(kind.copies_asynchronously and kind.is_available() for kind in ACCELERATORS.values())


@contextmanager
def kernel_benchmarking(enabled: bool | None) -> Iterator[None]:
    """Set whether cuDNN chooses kernels by timing them (`None` leaves it), and restore it afterwards."""
    before = torch.backends.cudnn.benchmark
    if enabled is not None:
        torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@cache
def protect_forks() -> None:
    """Keep a fork from collecting this process's garbage, such as pinned memory, which would abort it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def move_to(batch: Any, device: torch.device) -> Any:
    """Move every element of `batch` that has a `to` method."""
    accelerator = accelerator_for(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return accelerator.copy_to_device(leaf)
        if not callable(getattr(leaf, "to", None)):
            return leaf
        moved = leaf.to(device)
        return leaf if moved is None else moved  # Some objects move in place and return nothing.

    if callable(getattr(batch, "to", None)):
        return move(batch)
    return nested.map_leaves(batch, move)


def copy_to_host(tensor: Tensor) -> Tensor:
    """Start a copy to the CPU. It may be read once an event that is recorded after this call is reached."""
    return tensor.to("cpu", non_blocking=accelerator_for(tensor.device).copies_asynchronously)


def cast_floats(batch: Any, dtype: torch.dtype | None) -> Any:
    """A batch with its floating-point tensors cast, also within objects that have a `to` method.

    Such an object is copied and its attributes are cast, since its own `to` may take only a device or
    would cast a graph's integer edges too.
    """
    copies: dict[int, Any] = {}

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(dtype) if leaf.is_floating_point() else leaf
        if not hasattr(type(leaf), "to") or isinstance(leaf, torch.nn.Module):
            return leaf
        if id(leaf) not in copies:
            changed = copies[id(leaf)] = copy.copy(leaf)
            for name, value in nested.attributes(changed).items():
                object.__setattr__(changed, name, nested.map_leaves(value, cast))
        return copies[id(leaf)]

    return nested.map_leaves(batch, cast)


def local_shard(tensor: Any) -> Any:
    """This rank's shard of a sharded tensor, or anything else as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class AsyncHostCopy:
    """Copies scalars from a GPU to the host without waiting, in one transfer for each device and dtype."""

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for scalar in scalars:
            groups.setdefault((scalar.device, scalar.dtype), []).append(scalar)
        self._copies = [(group, copy_to_host(torch.stack(group))) for group in groups.values()]
        devices = {device for device, _ in groups}
        self._events = [accelerator_for(device).record_event() for device in devices]

    def is_ready(self) -> bool:
        """Whether `numbers` would return at once."""
        return all(event.query() for event in self._events)

    def numbers(self) -> dict[int, float]:
        """Wait for the copies, and return each scalar's value by the scalar's `id`."""
        for event in self._events:
            event.synchronize()
        return {
            id(scalar): number
            for group, on_host in self._copies
            for scalar, number in zip(group, on_host.tolist(), strict=True)
        }
