"""Running the present command again in several processes, and seeing them all to their end."""

import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from .environment import FOLDER_AT_START, RankInfo
from .watchdog import BYSTANDER_STATUS, GRACE_SECONDS

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_STOPPING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
_Processes = dict[int, "subprocess.Popen[bytes]"]


def launch(first: RankInfo) -> NoReturn:
    """Start this machine's processes, of which `first` is the first, and exit with their status."""
    arguments = _arguments()
    with ExitStack() as cleanup:
        shared = _on_one_machine(cleanup) if first.size == first.local_size else _across_machines()
        shared["OMP_NUM_THREADS"] = os.environ.get(
            "OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // first.local_size))
        )
        shared |= {"WORLD_SIZE": str(first.size), "LOCAL_WORLD_SIZE": str(first.local_size)}
        local_ranks = range(first.local_size)
        os.chdir(FOLDER_AT_START)
        sys.stdout.flush()
        # torch would install a handler for an ignored signal too, and the ranks would lose what nohup did.
        forwarded = [name for name in _FORWARDED if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN]
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(forwarded)
        context = start_processes(
            name="treadle",
            entrypoint=sys.executable,
            args=dict.fromkeys(local_ranks, arguments),
            envs={n: shared | {"RANK": str(first.rank + n), "LOCAL_RANK": str(n)} for n in local_ranks},
            logs_specs=DefaultLogsSpecs(os.devnull),
        )
        assert isinstance(context, SubprocessContext)
        processes = {first.rank + n: handler.proc for n, handler in context.subprocess_handlers.items()}
        cleanup.callback(context.close)
        cleanup.callback(_kill, processes)
        raise SystemExit(_supervise(processes, forwarded))


def _arguments() -> tuple[str, ...]:
    """What Python was started with. An error says why that cannot be run again."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    if "ipykernel" in sys.modules or not (os.path.exists(script) or sys.argv[0] == "-c"):
        where = "a notebook or an interactive session"
    elif multiprocessing.parent_process() or threading.current_thread() is not threading.main_thread():
        where = "a thread or a worker process"
    else:
        return tuple(script if part == sys.argv[0] != "-c" and script else part for part in sys.orig_argv[1:])
    raise RuntimeError(
        f"Several processes are started by running the script again, which cannot be done from {where}. "
        "Put the training in a script and run it with python or torchrun, or pass devices=1."
    )


def _on_one_machine(cleanup: ExitStack) -> dict[str, str]:
    """Host the job's store on a free port that no other machine can reach."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    cleanup.callback(lambda: store)  # It serves for as long as it is referred to.
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def _across_machines() -> dict[str, str]:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise RuntimeError(
            f"With num_nodes above 1 the machines must find each other, but {', '.join(missing)} is not set. "
            "Start the script with torchrun or srun, or on each machine with MASTER_ADDR and MASTER_PORT "
            "(of the first machine) and its own NODE_RANK."
        )
    return {}


def _supervise(processes: _Processes, forwarded: list[str]) -> int:
    """Pass signals on and wait. torch's own wait would kill a process whose last save is slow."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for process in processes.values():
            process.send_signal(number)

    for name in forwarded:
        signal.signal(signal.Signals[name], forward)
    failures: dict[int, int] = {}  # In the order in which they were seen.
    deadline = math.inf
    while True:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        failures |= {rank: status for rank, status in statuses.items() if status}
        is_in_a_hurry = received.count(signal.SIGINT) > 1
        if None not in statuses.values() or time.monotonic() > deadline:
            return 128 + signal.SIGINT if is_in_a_hurry else _report(failures)
        if is_in_a_hurry or not all(map(_stop_status, failures.values())):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS + 1)
        time.sleep(0.05)


def _stop_status(status: int) -> int | None:
    """The shell's status for a process that was asked to stop and did."""
    numbers = (signal.Signals[name] for name in _STOPPING)
    return next((128 + number for number in numbers if status in (-number, 128 + number)), None)


def _report(failures: dict[int, int]) -> int:
    """Name the process that failed first, and return the job's status."""
    at_fault = {rank: status for rank, status in failures.items() if status != BYSTANDER_STATUS}
    for rank, status in at_fault.items():
        if not _stop_status(status):
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            with suppress(OSError):  # The terminal may be gone.
                print(f"The job has failed: rank {rank} {how}.", file=sys.stderr)
            return status if status > 0 else 128 - status
    return next(filter(None, map(_stop_status, at_fault.values())), int(bool(failures)))


def _kill(processes: _Processes) -> None:
    """Each process leads a group, which holds its loaders' workers."""
    for process in processes.values():
        if process.poll() != 0:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
