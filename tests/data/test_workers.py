import gc
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from data.reading import batches_of
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
from treadle.accelerator import protect_forks

pytestmark = pytest.mark.filterwarnings("ignore")


class Slow(Dataset):
    """All but the first sample take longer than any test may."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(600 * bool(index))
        return torch.ones(1000)


class SlowStream(IterableDataset):
    def __iter__(self):
        return (Slow()[index + get_worker_info().id] for index in range(100))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


SLOW_LOADERS = {
    "generator expression": lambda: type(
        "Wrapper", (), {"__iter__": lambda _: (b for b in SLOW_LOADERS["map"]())}
    )(),
    "map": lambda: DataLoader(Slow(), num_workers=4),
    "persistent": lambda: DataLoader(Slow(), num_workers=2, persistent_workers=True),
    "iterable": lambda: DataLoader(SlowStream(), num_workers=2),
    "persistent iterable": lambda: DataLoader(SlowStream(), num_workers=2, persistent_workers=True),
    "torchdata": lambda: StatefulDataLoader(Slow(), num_workers=2),
    "persistent torchdata": lambda: StatefulDataLoader(Slow(), num_workers=2, persistent_workers=True),
    "wrapped": lambda: Wrapper(DataLoader(Slow(), num_workers=2)),
}


def fail(batch):
    raise KeyError("step")


def held():
    """This process's children and descriptors, once the queues' threads have had time to close theirs."""
    gc.collect(0)
    time.sleep(0.02)
    return len(multiprocessing.active_children()), psutil.Process().num_fds()


@pytest.mark.parametrize("kind", SLOW_LOADERS)
def test_a_stop_does_not_wait_for_busy_workers_and_leaks_nothing(kind, monkeypatch):
    # torch waits this long for each busy worker. If it were left to, the test would time out.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 600)
    loader = SLOW_LOADERS[kind]()
    assert len(batches_of(loader, len, max_steps=1)) == 1
    before = held()
    with pytest.raises(KeyError):
        batches_of(loader, fail)
    assert multiprocessing.active_children() == []
    assert any(held() <= before for _ in range(100))


def test_a_wrapper_that_keeps_its_workers_for_the_next_epoch_may():
    class Endless:
        def __init__(self):
            self.batches = iter(DataLoader(range(99), num_workers=1))

        def __iter__(self):
            yield from (next(self.batches) for _ in range(2))

    loader = Endless()
    assert batches_of(loader, int, max_epochs=2) == [0, 1, 2, 3]
    del loader.batches


class KeepsItsIterator:
    """Starts its loader's workers in the first epoch, and goes on with them in the second."""

    def __init__(self, loader):
        self.loader, self.batches = loader, None

    def __iter__(self):
        self.batches = self.batches or iter(self.loader)
        yield from (next(self.batches) for _ in range(2))


@pytest.mark.parametrize(
    ("wrap", "persistent", "processes"),
    [(Wrapper, False, 2), (Wrapper, True, 1), (KeepsItsIterator, False, 1)],
)
def test_workers_behind_a_wrapper_outlive_the_epoch_only_if_they_are_kept(wrap, persistent, processes):
    loader = DataLoader(
        range(9), num_workers=1, persistent_workers=persistent, collate_fn=lambda _: os.getpid()
    )
    wrapper = wrap(loader)
    pids = batches_of(wrapper, max_epochs=2, limit_train_batches=2)
    assert (len(pids), len(set(pids))) == (4, processes)
    vars(wrapper).clear()
    vars(loader).clear()


def draws():
    assert isinstance(get_worker_info().dataset, Noise | NoiseStream)
    own = get_worker_info().dataset.rng.random()
    return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random(), own], dtype=torch.float64)


class Noise(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return draws()


class NoiseStream(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        yield draws()


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_no_two_samples_or_epochs_get_the_same_augmentation(kind):
    loader = kind(Noise(), 2, num_workers=2, persistent_workers=True)
    dataset = loader.dataset
    numbers = torch.cat(batches_of(loader, max_epochs=3)).flatten()
    assert len(numbers.unique()) == len(numbers) == 48
    assert loader.dataset is dataset and loader.worker_init_fn is None


def seed_python_alike(worker_id):
    random.seed(0)


def test_rngs_that_an_iterables_workers_share_stay_shared():
    treadle.seed_everything(0, verbose=False)
    loader = DataLoader(
        NoiseStream(), num_workers=2, persistent_workers=True, worker_init_fn=seed_python_alike
    )
    numbers = torch.cat(batches_of(loader, max_epochs=3))
    assert [len(column.unique()) for column in numbers.T] == [6, 6, 3, 3]


def test_workers_that_are_killed_leave_no_temporary_folder(tmp_path):
    script = "from data.test_workers import *; batches_of(SLOW_LOADERS['map'](), max_steps=1)"
    environment = os.environ | {
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.glob("pymp-*"))


@pytest.mark.slow
def test_on_a_gpu_a_forked_worker_frees_none_of_its_parents_garbage():
    class Pinned:
        def __del__(self):
            freed.append(os.getpid())

    freed, garbage = [], Pinned()
    garbage.cycle = garbage
    protect_forks()
    gc.collect()
    del garbage
    loader = DataLoader(
        range(1), num_workers=1, collate_fn=lambda _: (gc.collect(), list(freed), os.getpid())
    )
    [(_, seen, worker)] = loader
    assert worker not in seen
