"""DataLoader workers whose random numbers can be reproduced, and that outlive a signal to their group."""

import multiprocessing.util
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..loops.signals import STOP_SIGNALS, ignore_stop_signals_in_worker
from ..utils.rng import derive_seed, seed_host
from .loader_state import find_generators, reseed


@dataclass
class Seeded:
    """Indices that seed the worker which unpickles them, and arrive there as the plain indices.

    A worker unpickles a task just before it fetches that batch. So each batch's random numbers follow
    from `seed` alone, and neither the dataset nor the collate function needs a wrapper.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Callable[[int, Any], Any], tuple[int, Any]]:
        return _seed_and_return, (self.seed, self.indices)


def _seed_and_return(seed: int, indices: Any) -> Any:
    seed_worker(derive_seed(seed))
    return indices


def seed_worker(seed: int) -> None:
    """Seed this worker's global streams, and the generators that its dataset holds."""
    seed_host(seed)
    for path, generator in _dataset_generators().items():
        reseed(generator, derive_seed(seed, path))


@cache
def _dataset_generators() -> dict[str, Any]:
    info = get_worker_info()
    return find_generators(info.dataset) if info else {}


def generator_state(loader: DataLoader[Any]) -> bytes:
    """The state of the generator from which the loader draws its workers' seed."""
    return bytes((loader.generator or torch.default_generator).get_state().numpy())


@dataclass
class StandIn:
    """Takes a dataset's place in a loader. The dataset's own code never meets it."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):  # While it is unpickled.
            raise AttributeError(name)
        return getattr(self.dataset, name)


@dataclass
class WorkerStart:
    """A `worker_init_fn` that leaves stopping to the main process, then runs the user's own."""

    users: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        """Run in each new worker."""
        ignore_stop_signals_in_worker()
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if (info := get_worker_info()) and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users is not None:
            self.users(worker_id)


def share_temporary_folder() -> None:
    """Have workers use this process's temporary folder. One that is killed would leave its own behind."""
    multiprocessing.util.get_temp_dir()


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Workers started inside do not see a signal to stop before `WorkerStart` has run."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows.
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
