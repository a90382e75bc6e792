"""From the Trainer's hardware arguments to a strategy."""

import os

import torch

from ..settings import check_count
from ..utils.messages import describe, did_you_mean, notice
from .environment import RankInfo, given_rank_info, started_by_srun
from .strategy import Strategy

Devices = int | str | list[int]
_ACCELERATORS = ("auto", "cpu", "cuda", "gpu")
_STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_sharded")
_ALIASES = {"ddp_find_unused_parameters_true": "ddp", "ddp_find_unused_parameters_false": "ddp"}
_NEAREST = {  # By how Lightning's name begins.
    "ddp_": 'Use strategy="ddp" from a script, which starts its own processes',
    "dp": 'Use strategy="ddp"',
    "deepspeed": 'Use strategy="fsdp", which shards parameters, gradients and optimizer state',
    "fsdp_cpu": 'Use strategy="fsdp", which keeps its shards on the accelerator',
    "single_": "Use devices=1",
}


def choose_strategy(
    accelerator: str, strategy: str, devices: Devices, num_nodes: int, sync_batchnorm: bool
) -> Strategy:
    """The strategy for these arguments. Nothing is started yet."""
    on_gpu, name = _is_on_gpu(accelerator), _strategy_name(strategy)
    check_count("num_nodes", num_nodes, 1)
    indices, rank_info = _indices(devices, on_gpu), given_rank_info()
    if rank_info is None:
        indices = indices or list(range(torch.cuda.device_count() if on_gpu else 1))
        node = int(os.environ.get("NODE_RANK", 0)) if num_nodes > 1 else 0
        rank_info = RankInfo(node * len(indices), num_nodes * len(indices), 0, len(indices))
    elif indices and len(indices) == 1 < rank_info.local_size and name == "auto" and num_nodes == 1:
        notice(f"With devices={devices!r} this Trainer runs alone, apart from the job's other processes.")
        rank_info = RankInfo(0, 1, 0, 1)
    else:
        indices = indices or list(range(rank_info.local_size))
        _check_fits(rank_info, len(indices), num_nodes)
    device = _gpu(indices, rank_info) if on_gpu else torch.device("cpu")
    if name == "auto" and rank_info.size == 1:
        return Strategy(device)
    has_own_gpu = on_gpu and len(set(indices)) == len(indices)  # NCCL cannot share one.
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
    if name.startswith("fsdp"):
        from .fsdp import FullySharded

        return FullySharded(device, rank_info, backend, sync_batchnorm, saves_shards=name == "fsdp_sharded")
    from .ddp import DataParallel

    return DataParallel(device, rank_info, backend, sync_batchnorm)


def _is_on_gpu(accelerator: str) -> bool:
    if accelerator not in _ACCELERATORS:
        raise ValueError(
            f"accelerator expected one of {list(_ACCELERATORS)}, received {accelerator!r}."
            f"{did_you_mean(str(accelerator), _ACCELERATORS)}"
        )
    if accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise ValueError(
            f'accelerator={accelerator!r}, but torch sees no GPU. Use accelerator="auto" or "cpu".'
        )
    return accelerator != "cpu" and torch.cuda.is_available()


def _strategy_name(strategy: object) -> str:
    name = _ALIASES.get(str(strategy), str(strategy))
    if name in _STRATEGIES:
        return name
    hint = did_you_mean(name, [*_STRATEGIES, *_ALIASES] if "unused" in name else _STRATEGIES)
    nearest = next((f" {text}." for start, text in _NEAREST.items() if name.startswith(start)), hint)
    raise ValueError(f"strategy expected one of {list(_STRATEGIES)}, received {describe(strategy)}.{nearest}")


def _indices(devices: object, on_gpu: bool) -> list[int] | None:
    """The device of each process on a machine, or `None` for as many as there are."""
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


def _check_fits(rank_info: RankInfo, per_node: int, num_nodes: int) -> None:
    nodes = rank_info.size // rank_info.local_size
    if per_node != rank_info.local_size or num_nodes not in (1, nodes):
        raise ValueError(
            f"The Trainer asks for {per_node} processes on each of {num_nodes} machines, but the job was "
            f"started with {rank_info.local_size} on each of {nodes}. Leave devices and num_nodes out, or match "
            "them with torchrun's --nproc-per-node and --nnodes, or srun's --ntasks-per-node and --nodes."
        )


def _gpu(indices: list[int], rank_info: RankInfo) -> torch.device:
    count = torch.cuda.device_count()
    if count == 1 and started_by_srun():  # With --gpus-per-task, each task sees only its own.
        return torch.device("cuda", 0)
    if max(indices) >= count:
        raise ValueError(
            f"The processes need the GPUs {indices}, but torch sees {count}. Ask for fewer devices, "
            'or use accelerator="cpu".'
        )
    return torch.device("cuda", indices[rank_info.local_rank])
