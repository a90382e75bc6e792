"""Moving data between the host and the accelerator without making either wait."""

import copy
import gc
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .utils import nested

# A smaller copy travels inside the launch itself, and a second stream would only add overhead.
_OVERLAP_BYTES = 64 * 1024


def move_to(batch: Any, device: torch.device) -> Any:
    """Move every part of `batch` that has a `to` method."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            moved = leaf.to(device) if callable(getattr(leaf, "to", None)) else None
            return leaf if moved is None else moved
        if device.type != "cuda":
            return leaf.to(device)
        is_dense = leaf.layout is torch.strided and not leaf.is_nested
        if leaf.is_cpu and is_dense and leaf.nbytes > _OVERLAP_BYTES:
            return _copy_beside_compute(leaf, device)
        return leaf.to(device, non_blocking=True)

    if callable(getattr(batch, "to", None)):
        return move(batch)
    return nested.map_leaves(batch, move)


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
    """This process's slice of a sharded tensor, or anything else as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copy_beside_compute(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so on its own stream this copy overlaps the previous batch."""
    compute, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.to(device, non_blocking=True)
    compute.wait_stream(copying)
    moved.record_stream(compute)
    return moved


@cache
def protect_forks() -> None:
    """Keep a forked worker from collecting this process's garbage. Freeing pinned memory would abort it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def record_event(device: torch.device) -> torch.cuda.Event:
    """An event that is reached once all work queued on `device` so far is done."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event


class AsyncHostCopy:
    """Scalars on their way from the accelerator to the host."""

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for scalar in scalars:
            groups.setdefault((scalar.device, scalar.dtype), []).append(scalar)
        self._copies = [(group, torch.stack(group).to("cpu", non_blocking=True)) for group in groups.values()]
        self._events = [record_event(device) for device in {device for device, _ in groups}]

    def is_ready(self) -> bool:
        """Whether `numbers` would return at once."""
        return all(event.query() for event in self._events)

    def numbers(self) -> dict[int, float]:
        """Each scalar's value, by the scalar's `id`."""
        for event in self._events:
            event.synchronize()
        return {
            id(scalar): number
            for group, on_host in self._copies
            for scalar, number in zip(group, on_host.tolist(), strict=True)
        }
