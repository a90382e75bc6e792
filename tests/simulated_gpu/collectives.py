"""Lets gloo stand in for NCCL. The back end hands it CPU views of the device's tensors."""

import weakref

import torch.distributed as dist

_init_process_group, _get_backend = dist.init_process_group, dist.get_backend
_requested = weakref.WeakKeyDictionary()  # The name of the back end, by process group.


def init_process_group(backend=None, *args, **kwargs) -> None:
    _init_process_group("gloo", *args, **kwargs)
    if backend is not None:
        _requested[dist.group.WORLD] = backend


def get_backend(group=None) -> str:
    """The back end that was asked for, so that a test can check the choice."""
    return _requested.get(group or dist.group.WORLD) or _get_backend(group)


def install() -> None:
    dist.init_process_group, dist.get_backend = init_process_group, get_backend
    # DDP's statistics need a timer for the device, which only a build with CUDA has.
    dist.Logger.set_runtime_stats_and_log = lambda self: None
