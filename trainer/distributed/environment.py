"""Reads this process's rank and job from the variables that torchrun, SLURM or Treadle's launcher set."""

import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import torch.distributed as dist

P = ParamSpec("P")
T = TypeVar("T")
_INTERACTIVE_JOB_NAMES = ("bash", "interactive")  # Those of `srun --pty bash` and of `salloc`.
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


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
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_in_slurm_shell()


def is_in_slurm_shell() -> bool:
    """Whether this command was typed into one of several tasks, as after `srun -n 4 --pty bash`.

    The other tasks then do not run it. The variables cannot tell for certain, since an `srun` inside that
    shell passes them on, so they count only where the task's own command cannot be read.
    """
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return False
    if is_interactive():
        return True
    try:
        program, *arguments = Path(f"/proc/{env['SLURM_TASK_PID']}/cmdline").read_bytes().split(b"\0")
    except (KeyError, OSError):
        return "SLURM_PTY_PORT" in env or env.get("SLURM_JOB_NAME") in _SHELLS
    has_script = any(argument and not argument.startswith(b"-") for argument in arguments)
    return os.path.basename(os.fsdecode(program)) in _SHELLS and not has_script


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, whose code cannot be run again in another process."""
    ipython = sys.modules.get("IPython")
    is_ipython = "ipykernel" in sys.modules or (ipython is not None and ipython.get_ipython() is not None)
    has_script = hasattr(sys.modules["__main__"], "__file__") or sys.argv[0] in ("-c", "-m")
    return is_ipython or hasattr(sys, "ps1") or not has_script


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


@dataclass
class _Independence:
    """Whether this process works by itself, although it was started as a rank of a job."""

    is_in_lone_run: bool = False
    are_all_trainers_apart: bool | None = None  # `None` until there is a Trainer.


_independence = _Independence()


def note_trainer(is_apart: bool) -> None:
    """Record whether a new Trainer runs apart from the job. While all do, a SLURM task is its own rank 0."""
    if started_by_srun() and "RANK" not in os.environ:
        _independence.are_all_trainers_apart = is_apart and _independence.are_all_trainers_apart is not False


@contextmanager
def running_alone(is_alone: bool) -> Iterator[None]:
    """Wrap a run. One that has a single rank logs and prints, whichever rank of a job this process is."""
    before, _independence.is_in_lone_run = _independence.is_in_lone_run, is_alone
    try:
        yield
    finally:
        _independence.is_in_lone_run = before


def is_rank_zero() -> bool:
    """Whether this is rank 0, or works by itself."""
    if _independence.is_in_lone_run or _independence.are_all_trainers_apart:
        return True
    rank_info = rank_info_from_env()
    return rank_info is None or rank_info.rank == 0


def rank_zero_only(function: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
    """Decorate a function so that it runs on rank 0, and returns `default` on the others."""

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if is_rank_zero() else default

    return on_rank_zero
