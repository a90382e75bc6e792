"""Checks the Trainer's hardware arguments, and builds the strategy and the communicator for them."""

import copy
import math

from ..settings import check_count
from ..utils.messages import describe, did_you_mean
from .communicator import Communicator, DistributedCommunicator
from .data_parallel import DataParallelStrategy
from .ddp import DDPStrategy
from .environment import rank_info_from_env
from .mesh import MeshSizes, check_mesh, fit_mesh
from .placement import START_METHODS, Devices, place_rank
from .strategy import Strategy

_STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_sharded")
_ALIASES = {  # `placement.py` tells them apart by how they start their ranks.
    f"{name}{suffix}": "ddp"
    for name in ("ddp", *START_METHODS)
    for suffix in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
}
_ADVICE = {  # For Lightning's other strategies, by how their names begin.
    "ddp_": 'Use strategy="ddp", "ddp_fork" or "ddp_spawn"',
    "dp": 'Use strategy="ddp"',
    "deepspeed": 'Use strategy="fsdp", which shards parameters, gradients and optimizer state',
    "fsdp_cpu": 'Use strategy="fsdp", which keeps its shards on the accelerator',
    "single_": "Use devices=1",
}


def choose_strategy(
    accelerator: str,
    strategy: str | Strategy,
    devices: Devices,
    num_nodes: int,
    sync_batchnorm: bool,
    mesh: MeshSizes | None = None,
) -> Strategy:
    """Return the strategy for these arguments. No process is started until it connects."""
    if isinstance(strategy, DataParallelStrategy):
        chosen: Strategy = copy.copy(strategy)
    else:
        chosen = _strategy_named(strategy, has_mesh=mesh is not None)
    if mesh is not None:
        mesh = check_mesh(mesh)
        if isinstance(chosen, DDPStrategy):
            raise ValueError(
                f'mesh={mesh} cannot be combined with DDP. Leave strategy out, or use "fsdp" for checkpoints '
                'in one file. Only a "shard" dimension shards the model.'
            )
        if devices == "auto" and rank_info_from_env() is None and -1 not in mesh.values():
            check_count("num_nodes", num_nodes, 1)
            devices = math.ceil(math.prod(mesh.values()) / num_nodes)
    may_run_alone = strategy == "auto" and mesh is None
    placement = place_rank(accelerator, devices, num_nodes, may_run_alone, str(strategy))
    if placement.backend is None:
        chosen, communicator = Strategy(), Communicator()
    else:
        mesh = mesh and fit_mesh(mesh, placement.rank_info.world_size)
        communicator = DistributedCommunicator(placement.rank_info, placement.device, placement.backend, mesh)
    chosen.attach(placement.device, communicator, sync_batchnorm)
    return chosen


def _strategy_named(strategy: object, has_mesh: bool) -> Strategy:
    """The strategy that this name means for several ranks."""
    name = _ALIASES.get(str(strategy), str(strategy))
    if name not in _STRATEGIES:
        hint = did_you_mean(name, [*_STRATEGIES, *_ALIASES] if "unused" in name else _STRATEGIES)
        advice = next((f" {text}." for start, text in _ADVICE.items() if name.startswith(start)), hint)
        raise ValueError(
            f"strategy expected one of {list(_STRATEGIES)}, or a DDPStrategy or FSDPStrategy from "
            f"treadle.distributed, received {describe(strategy)}.{advice}"
        )
    if name == "ddp" or (name == "auto" and not has_mesh):
        return DDPStrategy()
    from .fsdp import FSDPStrategy  # torch's FSDP is slow to import.

    return FSDPStrategy(state_dict_type="full" if name == "fsdp" else "sharded")
