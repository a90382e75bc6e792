"""Starts the ranks by running the present command again in several processes, and supervises them."""

import math
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from ..utils import FOLDER_AT_START
from ..utils.errors import bad_input
from ..utils.signals import STOP_SIGNALS
from .environment import RankInfo, is_interactive
from .watchdog import BYSTANDER_STATUS, GRACE_SECONDS

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Process(Protocol):
    """What `supervise` needs of a rank's process. A `Popen` has it."""

    pid: int

    def poll(self) -> int | None:
        """The exit status, or `None` while it runs."""

    def send_signal(self, number: int, /) -> None:
        """Signal it, if it still runs."""

    def wait(self) -> object:
        """Wait until it has ended."""


class LocalStore:
    """The store of a job on one machine, at a free port that no other machine can reach."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._store: dist.TCPStore | None = None
        host, port = self._address = self._listener.getsockname()
        self.env = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        """The variables with which the ranks find it."""
        if sys.platform == "linux":
            self.env["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")

    def serve(self) -> None:
        """Answer the ranks until `close`. This starts a thread, so fork before it."""
        host, port = self._address
        self._store = dist.TCPStore(host, port, is_master=True, master_listen_fd=self._listener.detach())

    def close(self) -> None:
        """End the thread now. A later fork that inherited the store would hang when it freed it."""
        self._listener.close()
        self._store = None


def launch(first: RankInfo) -> NoReturn:
    """Start this node's ranks, of which `first` is the lowest, and exit with the job's status."""
    folder, arguments = _keep_hydra_folders(FOLDER_AT_START, _arguments())
    if first.world_size == first.local_world_size:
        store = LocalStore()
        store.serve()
        shared_env = store.env
    else:
        shared_env = _multi_node_env()
    threads_per_rank = max(1, torch.get_num_threads() // first.local_world_size)
    shared_env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(threads_per_rank))
    shared_env |= {"WORLD_SIZE": str(first.world_size), "LOCAL_WORLD_SIZE": str(first.local_world_size)}
    local_ranks = range(first.local_world_size)
    os.chdir(folder)
    sys.stdout.flush()
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in _forwarded_signals())
    context = start_processes(
        name="treadle",
        entrypoint=sys.executable,
        args=dict.fromkeys(local_ranks, arguments),
        envs={n: shared_env | {"RANK": str(first.rank + n), "LOCAL_RANK": str(n)} for n in local_ranks},
        logs_specs=DefaultLogsSpecs(os.devnull),
    )
    assert isinstance(context, SubprocessContext)
    with closing(context):
        handlers = context.subprocess_handlers
        raise SystemExit(supervise({first.rank + n: handler.proc for n, handler in handlers.items()}))


def _forwarded_signals() -> list[signal.Signals]:
    """A signal that is ignored stays so, or `nohup` would not reach the ranks."""
    numbers = [signal.Signals[name] for name in _FORWARDED]
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


def _arguments() -> tuple[str, ...]:
    """Return the arguments that Python was started with, or raise if they cannot be run again."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    if is_interactive() or not (os.path.exists(script) or sys.argv[0] == "-c"):
        where = "a notebook or an interactive session"
    elif multiprocessing.parent_process() or threading.current_thread() is not threading.main_thread():
        where = "a thread or a worker process"
    elif sys.argv[0] == "-c":
        return tuple(sys.orig_argv[1:])
    else:
        return tuple(script if argument == sys.argv[0] else argument for argument in sys.orig_argv[1:])
    raise RuntimeError(
        f"Several processes are started by running the script again, which cannot be done from {where}. "
        "Put the training in a script and run it with python or torchrun, or pass devices=1."
    )


def _keep_hydra_folders(folder: str, arguments: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Adjust the ranks' working folder and arguments if the script is a Hydra application.

    Hydra names its output folder by the time, so each rank would make its own. It may also have changed
    folder before the config made it import Treadle.
    """
    module = sys.modules.get("hydra.core.hydra_config")
    config = module.HydraConfig.get() if module and module.HydraConfig.initialized() else None
    if config is None or config.mode is None:  # Only `hydra.main` sets a mode, and reads the command line.
        return folder, arguments
    kind = "sweep" if config.mode.name == "MULTIRUN" else "run"
    quoted = str(config[kind].dir).replace("'", "\\'")
    # Hydra's parser needs all overrides in a row, and the last one wins.
    own = range(len(arguments) - len(sys.argv) + 1, len(arguments))
    end = max((n + 1 for n in own if re.match(r"~|[^-].*=", arguments[n])), default=len(arguments))
    return config.runtime.cwd, (*arguments[:end], f"hydra.{kind}.dir='{quoted}'", *arguments[end:])


def _multi_node_env() -> dict[str, str]:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        message = (
            f"With num_nodes above 1 the machines must find each other, but {', '.join(missing)} is not set. "
            "Start the script with torchrun or srun, or on each machine with MASTER_ADDR and MASTER_PORT "
            "(of the first machine) and its own NODE_RANK."
        )
        raise bad_input(RuntimeError(message))
    return {}


def supervise(processes: Mapping[int, Process]) -> int:
    """Forward signals to the ranks until they have ended, and return the job's status."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for process in processes.values():
            process.send_signal(number)

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in _forwarded_signals():
                cleanup.callback(signal.signal, number, signal.signal(number, forward))
        cleanup.callback(_kill, processes)
        return _wait(processes, received)


def _wait(processes: Mapping[int, Process], received: list[int]) -> int:
    """Wait for all ranks, or briefly once one has failed. torch's wait would kill one that saves slowly."""
    failures: dict[int, int] = {}  # In the order in which they were seen.
    deadline = math.inf
    while True:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        failures |= {rank: status for rank, status in statuses.items() if status}
        is_second_ctrl_c = received.count(signal.SIGINT) > 1
        if None not in statuses.values() or time.monotonic() > deadline:
            return 128 + signal.SIGINT if is_second_ctrl_c else _report(failures)
        if is_second_ctrl_c or not all(map(stop_status, failures.values())):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS + 1)
        time.sleep(0.05)


def stop_status(status: int) -> int | None:
    """Return the shell's exit status if the rank ended by a stop signal, and `None` if it failed."""
    return next((128 + number for number in STOP_SIGNALS if status in (-number, 128 + number)), None)


def _report(failures: dict[int, int]) -> int:
    """Name the rank that failed first, and return the job's status."""
    at_fault = {rank: status for rank, status in failures.items() if status != BYSTANDER_STATUS}
    for rank, status in at_fault.items():
        if not stop_status(status):
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            with suppress(OSError):  # The terminal may be gone.
                print(f"The job has failed: rank {rank} {how}.", file=sys.stderr)
            return status if status > 0 else 128 - status
    for status in at_fault.values():
        if by_signal := stop_status(status):
            return by_signal
    return 1 if failures else 0


def _kill(processes: Mapping[int, Process]) -> None:
    """Kill the ranks that did not end well, with their loader workers, which share their process group."""
    for process in processes.values():
        if process.poll() != 0:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.send_signal(signal.SIGKILL)  # It may not have a group of its own yet.
            process.wait()
