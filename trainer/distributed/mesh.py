"""The Trainer's `mesh` argument: checking it, and arranging the ranks by it."""

import math
from collections.abc import Mapping

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..utils.messages import describe, did_you_mean
from .process_groups import ProcessGroups

MeshSizes = dict[str, int]
DIMENSIONS = ("replicate", "shard", "tensor")
"""From outermost to innermost. Ranks along `tensor` communicate most, so they are neighbours."""


def check_mesh(mesh: object) -> MeshSizes:
    """Return the sizes in the order of `DIMENSIONS`. One of them may still be -1."""
    if not isinstance(mesh, Mapping) or not mesh:
        raise ValueError(
            f'mesh expected sizes by name, such as {{"shard": 4, "tensor": 2}}, received {describe(mesh)}.'
        )
    for name, size in mesh.items():
        if name not in DIMENSIONS:
            hint = did_you_mean(str(name), DIMENSIONS)
            raise ValueError(f"mesh expected names among {list(DIMENSIONS)}, received {name!r}.{hint}")
        if type(size) is not int or (size < 1 and size != -1):
            raise ValueError(
                f"mesh[{name!r}] expected a number of ranks, or -1 for those that are left, "
                f"received {describe(size)}."
            )
    if list(mesh.values()).count(-1) > 1:
        raise ValueError(f"mesh={dict(mesh)} has several sizes of -1. Give a number for all but one.")
    return {name: mesh[name] for name in DIMENSIONS if name in mesh}


def fit_mesh(sizes: MeshSizes, world_size: int) -> MeshSizes:
    """Replace a size of -1, and check that the mesh has a place for each rank."""
    given = math.prod(size for size in sizes.values() if size != -1)
    fitted = {name: world_size // given if size == -1 else size for name, size in sizes.items()}
    if math.prod(fitted.values()) != world_size:
        needed = f"a multiple of {given}" if -1 in sizes.values() else given
        raise ValueError(
            f"mesh={sizes} needs {needed} ranks, but the job has {world_size}. Change the sizes, or devices "
            "and num_nodes, so that the product of the sizes is the number of ranks."
        )
    return fitted


def make_device_mesh(sizes: MeshSizes, groups: ProcessGroups, device_type: str) -> DeviceMesh:
    """Arrange all ranks. Unlike those of `init_device_mesh`, the groups wait as long as the watchdog does."""
    ranks = torch.arange(math.prod(sizes.values()), device="cpu").view(*sizes.values())
    own_groups = [groups.group_along(ranks, dimension) for dimension in range(len(sizes))]
    return DeviceMesh.from_group(own_groups, device_type, ranks, mesh_dim_names=tuple(sizes))
