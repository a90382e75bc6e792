"""The parts of `torch.xpu` that a CPU-only torch lacks. The device is an Intel GPU without float64."""

import os
from types import SimpleNamespace

import torch

from . import cuda, library


def init() -> None:
    if not torch.xpu._initialized:
        torch.xpu._initialized = True
        library.load().forbid_use_after_fork()
        os.register_at_fork(after_in_child=lambda: setattr(torch.xpu, "_initialized", False))


def install() -> None:
    """Put these in the place of torch's own. Those taken from `cuda.py` depend on no kind of device."""
    replacements = {
        "is_available": lambda: True,
        "init": init,
        "_lazy_init": lambda: init(),
        "_lazy_call": cuda.call_at_once,
        "device_count": cuda.device_count,
        "current_device": cuda.current_device,
        "set_device": cuda.set_device,
        "_exchange_device": cuda.exchange_device,
        "_maybe_exchange_device": lambda index: cuda.exchange_device(index),
        "get_device_properties": lambda device=None: SimpleNamespace(has_fp64=False),
        "synchronize": lambda device=None: torch.accelerator.synchronize(device),
        "current_stream": lambda device=None: torch.accelerator.current_stream(device),
        "is_current_stream_capturing": lambda: False,
        "memory_stats": cuda.memory_stats,
    }
    for module in (torch.xpu, torch.xpu.random):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
    torch.xpu.default_generators = cuda.make_default_generators()
    cuda.allow_device_storages()
