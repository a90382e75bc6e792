"""Runs a function on ranks that are children of this process, and that end when it returns.

This serves notebooks, whose code cannot be run again as `launcher.py` does, and the strategies "ddp_fork"
and "ddp_spawn".
"""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist

from .. import rng
from ..accelerator import initialized_gpus, protect_forks
from ..utils.errors import bad_input
from .launcher import LocalStore, stop_status, supervise

_FORK_REMEDY = (
    "Restart the kernel, and before the run do not use the GPU, call torch.cuda.is_available() or run a "
    'backward pass. Or pass devices=1, or strategy="ddp_spawn" with your classes imported from a file.'
)
_SPAWN_REMEDY = (
    'strategy="ddp_spawn" pickles the Trainer, the module and the data, so their classes and functions must '
    'be importable from a file. Move them there, or use strategy="ddp".'
)


class _Child:
    """A process of `multiprocessing`, with the methods of a `Popen` that `supervise` calls."""

    def __init__(self, process: BaseProcess) -> None:
        process.start()
        assert process.pid is not None
        self.pid = process.pid
        self._process = process

    def poll(self) -> int | None:
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self) -> None:
        self._process.join()


def run_in_children(function: Callable[[], None], size: int, start_method: str) -> None:
    """Call `function` on `size` ranks. The first exception on any of them is raised here."""
    if start_method == "fork":
        _check_can_fork()
    # `multiprocessing` would pickle tensors into shared memory, and the ranks would train the same ones.
    task = function if start_method == "fork" else _pickled(function)
    threads = 1 if start_method == "fork" else max(1, torch.get_num_threads() // size)
    new_process = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    protect_forks()
    with closing(LocalStore()) as store, tempfile.TemporaryDirectory() as folder:
        error_file = Path(folder, "error")
        env = store.env | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        children = {}
        for rank in range(size):
            own_env = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = (task, own_env, threads, rng.capture(rng.HOST_RNGS), rng.last_seed(), error_file)
            children[rank] = _Child(new_process(target=_run_rank, args=arguments))
        store.serve()
        status = supervise(children)
        if error_file.exists():
            raise pickle.loads(error_file.read_bytes())
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if stop_status(status):
        raise SystemExit(status)
    if status:
        raise RuntimeError(f"The ranks ended with the status {status}. Their messages are above.")


def _check_can_fork() -> None:
    if sys.platform != "linux":
        cause = f"that is not safe on {sys.platform}"
    elif gpus := initialized_gpus():
        cause = f"it has already initialised {gpus[0].device.type}, which a forked process cannot use"
    elif dist.is_initialized():
        cause = "it already has a process group"
    else:
        return
    raise bad_input(RuntimeError(f"The ranks would be forks of this process, but {cause}. {_FORK_REMEDY}"))


def _pickled(function: Callable[[], None]) -> bytes:
    try:
        return pickle.dumps(function)
    except Exception as error:
        error.add_note(_SPAWN_REMEDY)
        raise


def _run_rank(
    task: Callable[[], None] | bytes,
    env: dict[str, str],
    threads: int,
    rng_state: rng.RNGState,
    seed: int | None,
    error_file: Path,
) -> None:
    """The whole life of one rank."""
    os.setsid()  # An interrupt goes to the parent's process group, and the parent passes it on.
    os.environ.update(env)
    torch.set_num_threads(threads)  # In a fork, OpenMP would wait forever for the parent's other threads.
    try:
        function = pickle.loads(task) if isinstance(task, bytes) else task
        if seed is not None and isinstance(task, bytes):
            rng.seed_everything(seed, verbose=False)
        rng.restore(rng_state)  # Even a fork reseeds `random`.
        function()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        with suppress(FileExistsError), error_file.open("xb") as file:
            file.write(_for_parent(error))
        sys.exit(1)


def _for_parent(error: Exception) -> bytes:
    """Pickle an exception with its traceback as a note, or else a `RuntimeError` with that text."""
    text = "".join(traceback.format_exception(error))
    error.add_note(f"On rank {os.environ['RANK']}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    # torch and pickle have no classes for these.
    if "forked subprocess" in str(error) or "fork-based multiprocessing" in str(error):
        error.add_note(_FORK_REMEDY)
    elif "Can't get attribute" in str(error):
        error.add_note(_SPAWN_REMEDY)
    try:
        data = pickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return pickle.dumps(RuntimeError(text))
    return data
