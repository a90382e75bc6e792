"""Checks the Trainer's hardware arguments, and builds the strategy and the communicator for them."""

import os

import torch

from ..accelerator import ACCELERATORS, choose_device_type
from ..settings import check_count
from ..utils.messages import describe, did_you_mean, notice
from .communicator import Communicator, DistributedCommunicator
from .ddp import DDPStrategy
from .environment import SINGLE_PROCESS, RankInfo, rank_info_from_env, started_by_srun
from .strategy import Strategy

Devices = int | str | list[int]
_STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_sharded")
_ALIASES = {"ddp_find_unused_parameters_true": "ddp", "ddp_find_unused_parameters_false": "ddp"}
_ADVICE = {  # For Lightning's other strategies, by how their names begin.
    "ddp_": 'Use strategy="ddp" from a script, which starts its own processes',
    "dp": 'Use strategy="ddp"',
    "deepspeed": 'Use strategy="fsdp", which shards parameters, gradients and optimizer state',
    "fsdp_cpu": 'Use strategy="fsdp", which keeps its shards on the accelerator',
    "single_": "Use devices=1",
}


def choose_strategy(
    accelerator: str, strategy: str, devices: Devices, num_nodes: int, sync_batchnorm: bool
) -> Strategy:
    """Return the strategy for these arguments. No process is started until it connects."""
    device_type = choose_device_type(accelerator)
    kind = ACCELERATORS[device_type]
    name = _strategy_name(strategy)
    check_count("num_nodes", num_nodes, 1)
    indices = _device_indices(devices, kind.is_gpu)
    may_run_alone = name == "auto" and num_nodes == 1
    rank_info = rank_info_from_env()
    if rank_info is None:  # This process will launch the ranks. Until then it acts as local rank 0.
        indices = indices or list(range(kind.device_count()))
        node = int(os.environ.get("NODE_RANK", 0)) if num_nodes > 1 else 0
        rank_info = RankInfo(node * len(indices), num_nodes * len(indices), 0, len(indices))
    elif may_run_alone and indices and len(indices) == 1 and rank_info.local_world_size > 1:
        notice(f"With devices={devices!r} this Trainer runs alone, apart from the job's other ranks.")
        rank_info = SINGLE_PROCESS
    else:
        indices = indices or list(range(rank_info.local_world_size))
        _check_matches_job(rank_info, len(indices), num_nodes)
    device = _gpu_of_rank(device_type, indices, rank_info) if kind.is_gpu else torch.device(device_type)
    if name == "auto" and rank_info.world_size == 1:
        chosen = Strategy()
        chosen.attach(device, Communicator(), sync_batchnorm)
        return chosen
    has_own_gpu = kind.is_gpu and len(set(indices)) == len(indices)  # NCCL cannot share one between ranks.
    communicator = DistributedCommunicator(
        rank_info, device, kind.collective_backend if has_own_gpu else "gloo"
    )
    if name.startswith("fsdp"):
        from .fsdp import FSDPStrategy  # torch's FSDP is slow to import.

        chosen = FSDPStrategy(saves_shards=name == "fsdp_sharded")
    else:
        chosen = DDPStrategy()
    chosen.attach(device, communicator, sync_batchnorm)
    return chosen


def _strategy_name(strategy: object) -> str:
    name = _ALIASES.get(str(strategy), str(strategy))
    if name in _STRATEGIES:
        return name
    hint = did_you_mean(name, [*_STRATEGIES, *_ALIASES] if "unused" in name else _STRATEGIES)
    advice = next((f" {text}." for start, text in _ADVICE.items() if name.startswith(start)), hint)
    raise ValueError(f"strategy expected one of {list(_STRATEGIES)}, received {describe(strategy)}.{advice}")


def _device_indices(devices: object, on_gpu: bool) -> list[int] | None:
    """Return the device index of each rank on a node, or `None` for as many as there are."""
    asked = devices
    if isinstance(asked, str) and asked.replace(",", "").replace(" ", "").isdecimal():
        asked = [int(part) for part in asked.replace(",", " ").split()] if "," in asked else int(asked)
    if asked in ("auto", -1, "-1"):
        return None
    if type(asked) is int and asked > 0:
        return list(range(asked))
    if on_gpu and isinstance(asked, list | tuple) and asked and all(type(i) is int and i >= 0 for i in asked):
        return list(asked)
    expected = "a number of GPUs, a list of their indices" if on_gpu else "a number of CPU processes"
    raise ValueError(f'devices expected {expected} or "auto", received {devices!r}.')


def _check_matches_job(rank_info: RankInfo, per_node: int, num_nodes: int) -> None:
    nodes = rank_info.world_size // rank_info.local_world_size
    if per_node != rank_info.local_world_size or num_nodes not in (1, nodes):
        raise ValueError(
            f"The Trainer asks for {per_node} processes on each of {num_nodes} machines, but the job was "
            f"started with {rank_info.local_world_size} on each of {nodes}. Leave devices and num_nodes "
            "out, or match them with torchrun's --nproc-per-node and --nnodes, or srun's --ntasks-per-node "
            "and --nodes."
        )


def _gpu_of_rank(device_type: str, indices: list[int], rank_info: RankInfo) -> torch.device:
    count = ACCELERATORS[device_type].device_count()
    if count == 1 and started_by_srun():  # With --gpus-per-task, each task sees only its own.
        return torch.device(device_type, 0)
    if max(indices) >= count:
        raise ValueError(
            f"The ranks need the GPUs {indices}, but torch sees {count}. Ask for fewer devices, "
            'or use accelerator="cpu".'
        )
    return torch.device(device_type, indices[rank_info.local_rank])
