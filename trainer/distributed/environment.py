"""Reads this process's rank and job from the variables that torchrun, SLURM or Treadle's launcher set."""

import functools
import math
import os
import re
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch.distributed as dist

P = ParamSpec("P")
T = TypeVar("T")
FOLDER_AT_START = os.getcwd()  # The launcher starts the ranks here, since the script may change folder.
_INTERACTIVE_JOB_NAMES = ("bash", "interactive")  # Those of `srun --pty bash` and of `salloc`.


class RankInfo(NamedTuple):
    """A process's rank and the number of ranks: in the whole job, and on its own node."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


SINGLE_PROCESS = RankInfo(rank=0, world_size=1, local_rank=0, local_world_size=1)


def rank_info_from_env() -> RankInfo | None:
    """Return this process's rank, or `None` if it was not started as a rank of a job."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    elif started_by_srun():
        size = int(env["SLURM_STEP_NUM_TASKS"])
        per_node = math.ceil(size / int(env["SLURM_STEP_NUM_NODES"]))
        return RankInfo(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), per_node)
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        return None
    return RankInfo(rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size)))


def started_by_srun() -> bool:
    """Whether this is one of several tasks of a SLURM step. A batch script itself is not in a step."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def slurm_rendezvous() -> dict[str, str]:
    """Return where the ranks meet: the step's first host, and a port that other jobs are unlikely to use."""
    first = re.split(r",(?![^[]*\])", os.environ["SLURM_STEP_NODELIST"])[0]
    number = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
    return {
        "MASTER_ADDR": re.sub(r"\[(\d+)[^]]*\]", r"\1", first),
        "MASTER_PORT": str(15000 + number % 15000),
    }


def slurm_job_id() -> str | None:
    """The SLURM batch job that this process belongs to, as `scontrol` names it. A requeue keeps the name.

    A task of a job array is `"ARRAY_TASK"`. An interactive allocation gives `None`, since it is never
    requeued and may hold many unrelated runs. As in Lightning, it is known by its job name.
    """
    env = os.environ
    if env.get("SLURM_JOB_NAME") in _INTERACTIVE_JOB_NAMES:
        return None
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID") or None


def is_requeued() -> bool:
    """Whether SLURM has started this batch job before."""
    return slurm_job_id() is not None and int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0


def is_rank_zero() -> bool:
    """Whether this is rank 0, or the only process."""
    rank_info = rank_info_from_env()
    return rank_info is None or rank_info.rank == 0


def rank_zero_only(function: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
    """Decorate a function so that it runs on rank 0, and returns `default` on the others."""

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_rank_zero() else default

    return on_rank_zero
