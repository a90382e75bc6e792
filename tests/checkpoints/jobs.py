"""Runs for a process of their own. Each is forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from checkpoints import resumable

SETUP = resumable.Setup(workers=2, accumulate=2, epochs=2)


def run(job, *arguments):
    """Call `job` in a new process group. Return its exit status, and the group's survivors."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "treadle", "torchdata.stateful_dataloader"])
    process = context.Process(target=_enter, args=(os.getcwd(), job, arguments))
    process.start()
    process.join(60)
    survivors = [pid for pid in psutil.pids() if _is_alive_in_group(pid, process.pid)]
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    process.join()
    return process.exitcode if process.exitcode >= 0 else 128 - process.exitcode, survivors


def _is_alive_in_group(pid, group):
    try:
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def _enter(folder, job, arguments):
    os.setsid()
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    job(*arguments)


def signalled(setup, number):
    """Send a signal to the whole group in the third step. A KeyboardInterrupt gives status 130."""
    calls = iter(range(100))

    def send(module):
        if next(calls) == 2:
            os.killpg(0, number)
            time.sleep(0.1)  # Time for a worker to die of it.

    resumable.Model.on_after_backward = send
    sys.exit(130 if resumable.attempt(setup, "broken") is None else 0)


def killed_while_writing():
    """Die by SIGKILL with the second checkpoint half written."""
    save = torch.save

    def save_half(content, file):
        save(content, file)
        if any(Path("broken").rglob("last.ckpt")):
            file.truncate(file.tell() // 2)
            os.killpg(0, signal.SIGKILL)

    os.environ["TMPDIR"] = "/dev/shm"
    torch.save = save_half
    resumable.attempt(SETUP, "broken")
