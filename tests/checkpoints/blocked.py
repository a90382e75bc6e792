"""A run that signals its own process group at a chosen point, and then blocks there."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import treadle
from treadle.loops import interruption

SAMPLES = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))


def sleep():
    time.sleep(600)


def sleep_in_c():
    """Python runs no signal handler until this call returns, which it never does."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def sleep_and_retry():
    while True:
        with contextlib.suppress(BaseException):
            sleep()


def be_slow():
    time.sleep(4 * interruption.GRACE_SECONDS)


@dataclass(frozen=True)
class Block:
    """The `visit`-th time that a process passes `point`, it sends `number` and calls `how`."""

    point: str = ""
    visit: int = 1
    number: int = signal.SIGTERM
    how: object = sleep
    workers: int = 0
    is_stream: bool = False
    ranks: tuple = (0, 1)


block, visits = Block(), []


def pass_by(point):
    visits.append(point)
    is_due = (point, visits.count(point)) == (block.point, block.visit)
    if is_due and int(os.environ.get("RANK", 0)) in block.ranks:
        os.killpg(0, block.number)
        block.how()


class Noisy(Dataset):
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        sample = SAMPLES[index] + torch.rand(3)
        pass_by(f"{self.name} sample")
        return sample


class Shuffled:
    def __len__(self):
        return len(SAMPLES)

    def __iter__(self):
        order = torch.randperm(len(SAMPLES)).tolist()
        pass_by("sampler")
        return iter(order)


class Stream(IterableDataset):
    def __iter__(self):
        order = iter(Shuffled())
        return (Noisy("train")[index] for index in order)


class Model(treadle.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def prepare_data(self):
        pass_by("prepare_data")

    def setup(self, stage):
        pass_by("setup")

    def train_dataloader(self):
        if block.is_stream:
            return DataLoader(Stream(), 2)
        return DataLoader(Noisy("train"), 2, sampler=Shuffled(), num_workers=block.workers)

    def val_dataloader(self):
        return DataLoader(Noisy("val"), 3)

    def training_step(self, batch):
        pass_by("step")
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_epoch=True)
        print(loss.item(), flush=True)
        return loss

    def on_train_batch_end(self, *_):
        if block.point == "train sample" and block.ranks == (0,) and self.global_rank == 1:
            time.sleep(
                0.2 * (block.visit % 2)
            )  # An odd visit: rank 1 hears the signal before its next batch.

    def validation_step(self, batch):
        self.log("val", self.net(batch).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def make_trainer(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return treadle.Trainer(default_root_dir=folder, accelerator="cpu", **quiet | options)


def fit(folder, where, ckpt_path="last"):
    """The weights and the history of a run in `folder`, which goes on from its last.ckpt if there is one."""
    global block
    block, visits[:] = where, []
    treadle.seed_everything(0, verbose=False)
    trainer = make_trainer(folder, max_epochs=2, accumulate_grad_batches=2, num_sanity_val_steps=0)
    result = trainer.fit(model := Model(), ckpt_path=ckpt_path)
    return [parameter.tolist() for parameter in model.parameters()], list(map(dict, result.history))


def job(where, folder="broken", environment=None):
    """For `jobs.run`. What it prints goes to the file `output`."""
    os.environ |= environment or {}
    interruption.GRACE_SECONDS = 0.2
    interruption.OTHER_RANKS_SECONDS = 2
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    try:
        Path(f"{folder}.result").write_text(repr(fit(folder, where)))
    except KeyboardInterrupt:
        sys.exit(130)


def job_that_ignores(where):
    signal.signal(where.number, signal.SIG_IGN)
    job(where)


def job_with_a_handler(where, environment):
    signal.signal(where.number, lambda *_: Path("heard").write_text(str(len([*Path().rglob("last.ckpt")]))))
    job(where, environment=environment)


def job_that_loses_its_terminal():
    """Closing a terminal's other end makes the kernel send SIGHUP, and every later write fail."""
    outer, inner = os.openpty()
    os.login_tty(inner)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
    fit("broken", Block("step", 3, number=0, how=lambda: (os.close(outer), time.sleep(0.1))))


def two_ranks(where, folder="broken", environment=None):
    """Run `job` as two ranks, and write their exit statuses."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", **(environment or {})}
    ranks = [
        multiprocessing.Process(target=job, args=(where, folder, shared | {"RANK": str(rank)}))
        for rank in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    signal.signal(where.number, signal.SIG_IGN)
    for rank in ranks:
        rank.join()
    Path("statuses").write_text(" ".join(str(rank.exitcode) for rank in ranks))
