"""What `FSDPStrategy` needs to know about a DTensor, or to do with one, whatever mesh it is on."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor


def _split_dimensions(tensor: Tensor) -> list[dist.ProcessGroup]:
    """This rank's group along each mesh dimension that splits the tensor. A plain tensor has none."""
    if not isinstance(tensor, DTensor):
        return []
    placements = enumerate(tensor.placements)
    return [
        tensor.device_mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate()
    ]


def count_shards(tensor: Tensor) -> int:
    """The number of different parts into which the tensor is split."""
    return math.prod(group.size() for group in _split_dimensions(tensor))


def is_split_along(tensor: Tensor, row: DeviceMesh) -> bool:
    """Whether the ranks of a one-dimensional mesh hold different parts of the tensor."""
    others = set(row.mesh.tolist()) - {dist.get_rank()}
    return any(
        others.intersection(dist.get_process_group_ranks(group)) for group in _split_dimensions(tensor)
    )


@torch.no_grad()
def broadcast_replicas(tensors: Iterable[Tensor], mesh: DeviceMesh) -> None:
    """Give the ranks that hold the same part of a DTensor the first one's values, as torch does not."""
    rows = [mesh[name] for name in mesh.mesh_dim_names or () if mesh[name].size() > 1]
    for tensor in tensors:
        for row in rows:
            if isinstance(tensor, DTensor) and tensor.to_local().numel() and not is_split_along(tensor, row):
                dist.broadcast(tensor.to_local(), group=row.get_group(), group_src=0)


def sharded_like(target: object, saved: Any) -> Any:
    """Return a saved value, sharded as `target` is if it is a tensor of that shape, and otherwise whole."""
    if not (isinstance(target, DTensor) and isinstance(saved, Tensor) and saved.shape == target.shape):
        return saved.full_tensor() if isinstance(saved, DTensor) else saved
    if isinstance(saved, DTensor):
        if (saved.device_mesh, saved.placements) == (target.device_mesh, target.placements):
            return saved
        saved = saved.full_tensor()
    return distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)
