"""A script in which something goes wrong on rank 1: `python mishaps.py MISHAP`.

With several mishaps, it forks the tasks of a SLURM step for each, which saves importing torch again.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from distributed.toys import Net, loader, make_trainer


def raises(trainer):
    raise ValueError("a bad sample")


def raises_and_lingers(trainer):
    raises(trainer)


def is_killed(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def freezes(trainer):
    os.kill(os.getpid(), signal.SIGSTOP)


def stalls(trainer):
    time.sleep(600)


def calls_a_collective_alone(trainer):
    dist.barrier()


def calls_a_barrier_alone(trainer):
    trainer.strategy.barrier()


def stalls_before_a_collective(trainer):
    """Rank 0 waits in a direct call of torch.distributed, and only torch's timeout ends that."""
    stalls(trainer)


def does_well(trainer):
    pass


class Unlucky(Net):
    def validation_step(self, batch, batch_idx):
        Path(f"pid{self.global_rank}").write_text(str(os.getpid()))
        self.log("count", float(len(batch)), reduce_fx="sum")
        is_collective = batch_idx == 2 and self.mishap == "stalls_before_a_collective"
        group = dist.new_group(timeout=timedelta(seconds=8)) if is_collective else None
        if (batch_idx, self.global_rank) == (2, 1):
            globals()[self.mishap](self.trainer)
        if is_collective:
            dist.barrier(group)


def run(mishap, workers=0, **arguments):
    model = Unlucky()
    model.mishap = mishap
    result = make_trainer(**arguments).validate(model, loader(40, num_workers=workers), verbose=False)
    model.print(dict(result.metrics), model.trainer.num_nodes, flush=True)


def task(mishap, rank, port):
    os.chdir(mishap)
    for descriptor in (1, 2):
        os.dup2(os.open(f"output{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    slurm = {"PROCID": rank, "LOCALID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "JOB_ID": 7}
    os.environ |= {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    os.environ |= {
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if mishap.startswith(("freezes", "stalls", "calls")):
        os.environ["TREADLE_STALL_SECONDS"] = "4"
    try:
        run(mishap)
    finally:
        if (mishap, rank) == ("raises_and_lingers", 1):
            time.sleep(600)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def as_slurm_steps(mishaps):
    """Write how each step's first task ended. Like srun, this then ends the second."""
    fork, steps = multiprocessing.get_context("fork"), {}
    for mishap in mishaps:
        os.mkdir(mishap)
        port = free_port()
        steps[mishap] = [fork.Process(target=task, args=(mishap, rank, port)) for rank in range(2)]
        for process in steps[mishap]:
            process.start()
    deadline = time.monotonic() + 60
    for first, _ in steps.values():
        first.join(max(0, deadline - time.monotonic()))
    Path("statuses").write_text(json.dumps({mishap: first.exitcode for mishap, (first, _) in steps.items()}))
    for tasks in steps.values():
        for process in tasks:
            process.kill()


class Endless(Net):
    def __init__(self):
        super().__init__()

    def training_step(self, batch, batch_idx):
        if self.global_step == 3:
            Path(f"pid{self.global_rank}").write_text(str(os.getpid()))
        return self.loss(batch)

    def train_dataloader(self):
        return loader(3000, num_workers=1)


if __name__ == "__main__":
    run(sys.argv[1], workers=1, devices=2) if len(sys.argv) == 2 else as_slurm_steps(sys.argv[1:])
