"""What a CPU-only torch lacks beneath `torch.mps`, whose own functions then run as they are."""

import torch

from . import cuda, library


def install() -> None:
    backend, (generator,) = library.load(), cuda.make_default_generators()
    torch._C._has_mps = True
    torch._C._mps_is_available = lambda: True
    torch._C._mps_is_on_macos_or_newer = lambda major, minor: True
    torch._C._mps_get_default_generator = lambda: generator
    torch._C._mps_deviceSynchronize = lambda: torch.accelerator.synchronize()
    torch._C._mps_currentAllocatedMemory = lambda: backend.allocated_bytes()
    torch._C._mps_driverAllocatedMemory = lambda: backend.peak_allocated_bytes()
    cuda.allow_device_storages()
