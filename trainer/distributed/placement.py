"""Decides from the Trainer's arguments and the environment which rank this process is, and its device."""

import os
from dataclasses import dataclass

import torch

from ..accelerator import ACCELERATORS, choose_device_type
from ..settings import check_count
from ..utils.messages import notice
from .environment import (
    SINGLE_PROCESS,
    RankInfo,
    is_in_slurm_shell,
    is_interactive,
    note_trainer,
    rank_info_from_env,
    started_by_srun,
)

Devices = int | str | list[int]
START_METHODS = {"ddp_fork": "fork", "ddp_notebook": "fork", "ddp_spawn": "spawn"}
"""The strategies whose ranks are children of the calling process, and how `multiprocessing` starts them."""


@dataclass(frozen=True)
class Placement:
    """Where this process runs. One that has yet to start the ranks acts as its machine's first rank."""

    rank_info: RankInfo
    device: torch.device
    backend: str | None
    """The back end of `torch.distributed`, or `None` for a process that runs alone and needs none."""


def start_method(strategy: str) -> str | None:
    """How child ranks are started for each run, or `None` if the script is run again for them."""
    named = START_METHODS.get(strategy.partition("_find_unused")[0])
    return named or ("fork" if is_interactive() else None)


def place_rank(
    accelerator: str, devices: Devices, num_nodes: int, may_run_alone: bool, strategy: str = "auto"
) -> Placement:
    """Check the hardware arguments. Unless it `may_run_alone`, even one rank gets a process group."""
    check_count("num_nodes", num_nodes, 1)
    job = rank_info_from_env()
    may_be_alone = may_run_alone and num_nodes == 1
    if job is None and start_method(strategy) == "fork" and (devices not in ("auto", 1) or not may_be_alone):
        # Asked in the usual way whether there is a GPU, CUDA would refuse to work in a forked process.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    device_type = choose_device_type(accelerator)
    kind = ACCELERATORS[device_type]
    indices = _device_indices(devices, kind.is_gpu)
    is_apart = job is not None and may_be_alone and len(indices or ()) == 1 and _is_one_of_several(job)
    note_trainer(is_apart)
    if job is None:
        indices = indices or _default_indices(kind.device_count(), devices == "auto" and may_be_alone)
        node = int(os.environ.get("NODE_RANK", 0)) if num_nodes > 1 else 0
        rank_info = RankInfo(node * len(indices), num_nodes * len(indices), 0, len(indices))
    elif is_apart:
        notice(f"With devices={devices!r} this Trainer runs alone, apart from the job's other ranks.")
        if indices is None or devices in (1, "1"):  # No GPU was named, so the tasks need not share one.
            indices = [job.local_rank % kind.device_count()]
        rank_info = SINGLE_PROCESS
    else:
        indices = indices or list(range(job.local_world_size))
        _check_matches_job(job, len(indices), num_nodes)
        rank_info = job
    needs_group = rank_info.world_size > 1 or not may_run_alone
    if needs_group and kind.collective_backend is None:
        raise ValueError(
            f"torch has no collectives for {device_type}, so it trains in one process. Leave out strategy, "
            'devices and num_nodes, or use accelerator="cpu".'
        )
    device = _gpu_of_rank(device_type, indices, rank_info) if kind.is_gpu else torch.device(device_type)
    has_own_gpu = kind.is_gpu and len(set(indices)) == len(indices)  # NCCL cannot share one between ranks.
    backend = kind.collective_backend if has_own_gpu else "gloo"
    return Placement(rank_info, device, backend if needs_group else None)


def _is_one_of_several(job: RankInfo) -> bool:
    """Whether `devices=1` asks for less than the job. How SLURM spreads its tasks must not decide that."""
    return job.local_world_size > 1 or (started_by_srun() and "RANK" not in os.environ)


def _default_indices(count: int, prefers_one: bool) -> list[int]:
    """Every device, except that a notebook takes one unless it asks for more."""
    if is_in_slurm_shell():
        notice("This shell is only one task of its SLURM step, so the Trainer does not wait for the others.")
    if count > 1 and prefers_one and is_interactive():
        notice(f"A notebook uses 1 of the {count} GPUs. Pass devices={count} to use them all.")
        return [0]
    return list(range(count))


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
