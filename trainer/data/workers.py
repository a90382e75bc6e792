"""Starts and ends DataLoader workers, and makes their random numbers repeatable after a resume.

`MapStyleLoader` sends its workers a `WorkerTask` for each batch. Every other loader sends its workers their
tasks itself, so `LoaderWorkers` gives them a wrapper around the dataset that does the seeding.
"""

import multiprocessing.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, get_worker_info

from .. import rng
from ..utils.signals import ignore_stop_signals_in_worker, stop_signals_blocked
from ..utils.torch_private import LOADER_ITERATOR, quick_worker_shutdown, stop_workers
from .components import find_components, has_state, length_or_none, rewind_hf_streams, with_set_epoch
from .generators import find_generators, generator_states, reseed, restore_generators
from .set_epoch import epoch_of

_UNCHANGED = -1  # As an epoch number: the worker's copy of the dataset is up to date.


class WorkersState(TypedDict):
    """What the seeds of a loader's next iteration follow from."""

    num_iterations: int
    first_generator_state: bytes | None


class WorkerOptions(NamedTuple):
    """The workers that `autotune` gives a DataLoader in place of its own."""

    num_workers: int
    prefetch_factor: int | None
    seed: int = 0
    """What the workers' random numbers follow from, if the loader has none and so draws no seed."""

    def loader_attributes(self) -> dict[str, Any]:
        """The attributes to set on a copy of the loader. They silence torch's warning of too many workers."""
        return {
            "num_workers": self.num_workers,
            "prefetch_factor": self.prefetch_factor or 2,
            "check_worker_number_rationality": lambda: None,
        }


class LoaderWorkers:
    """Begins and ends each iteration over a loader that runs its own workers, if it has any."""

    def __init__(self, loader: Any) -> None:
        self.first_generator_state: bytes | None = None
        """The state of the generator from which the first workers took their base seed."""
        self._loader = loader
        self._has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._iterator: Any = None
        self._num_iterations = 0
        self._dataset_length: int | None = None  # When the workers copied the dataset.
        self._replaced: dict[str, Any] = {}  # The loader's own values of the attributes that `_prepare` set.
        # These two are in shared memory, so that they reach persistent workers.
        self._seed: Tensor | None = None
        self._epochs = torch.zeros(0)

    @property
    def _is_persistent(self) -> bool:
        return self._has_workers and bool(self._loader.persistent_workers)

    @property
    def lacks_persistent_workers(self) -> bool:
        """Whether the stopped run had persistent workers, and none have been started to replace them."""
        return self._is_persistent and self._num_iterations > 0 and self._iterator is None

    def begin(self, epoch: int, is_counted: bool = True) -> Iterator[Any]:
        """End the previous iteration and return a new iterator over the loader."""
        self.end()
        share_temporary_folder()  # Any iterable may hide a DataLoader.
        if self._has_workers:
            length = length_or_none(self._loader.dataset)
            self.end(final=length != self._dataset_length)  # Persistent workers' copies would be stale.
            self._dataset_length = length
            self._prepare(epoch)
            with stop_signals_blocked():
                self._iterator = iter(self._loader)
        else:
            self._iterator = iter(self._loader)
        self._num_iterations += is_counted
        return self._iterator  # type: ignore[no-any-return]

    def _prepare(self, epoch: int) -> None:
        """Change the loader's attributes until `end`, so that its workers start and are seeded as needed."""
        loader, dataset = self._loader, self._loader.dataset
        changes: dict[str, Any] = {"worker_init_fn": WorkerInit(loader.worker_init_fn)}
        self.first_generator_state = self.first_generator_state or base_generator_state(loader)
        had_persistent_workers = self._is_persistent and self._num_iterations > 0
        if had_persistent_workers:  # Their replacements get the same base seed, and must not draw one.
            changes["generator"] = torch.Generator().set_state(rng.as_tensor(self.first_generator_state))
        # Other loaders need no seeding, since their replay starts workers that draw just what these will.
        needs_seeding = self._is_persistent or has_state(loader)
        if needs_seeding and not isinstance(dataset, IterDataPipe | MapDataPipe):
            if self._seed is None:
                self._seed = torch.tensor(0).share_memory_()
            self._share_epochs(epochs_for_workers(dataset, epoch))
            if isinstance(dataset, IterableDataset):
                self._seed.fill_(self._num_iterations if had_persistent_workers else 0)
                changes["dataset"] = _SeededIterableDataset(dataset, self._seed, self._epochs)
            else:
                self._seed.fill_(rng.derive_seed(self.first_generator_state, self._num_iterations))
                changes["dataset"] = _SeededDataset(dataset, self._seed, self._epochs)
        self._replaced = {name: vars(loader)[name] for name in changes}
        vars(loader).update(changes)

    def _share_epochs(self, epochs: list[int]) -> None:
        if self._iterator is None:  # New workers copy the dataset as it is now.
            self._epochs = torch.full((len(epochs),), _UNCHANGED).share_memory_()
        elif len(epochs) == len(self._epochs):
            self._epochs.copy_(torch.tensor(epochs))

    def end(self, final: bool = False) -> None:
        """Release this iteration's workers. Persistent workers are released only if this is `final`."""
        if self._replaced:
            vars(self._loader).update(self._replaced)
            self._replaced = {}
        if self._iterator is None or (self._is_persistent and not final):
            return
        if self._is_persistent:
            stop_workers(getattr(self._loader, LOADER_ITERATOR, None))
            vars(self._loader)[LOADER_ITERATOR] = None
        elif self._has_workers:
            stop_workers(self._iterator)
        # A wrapper's iterator may hold a DataLoader's, which is dropped along with it. torch would then wait
        # five seconds for each busy worker. If the wrapper keeps it for the next epoch, its workers live on.
        with quick_worker_shutdown() if multiprocessing.active_children() else nullcontext():
            self._iterator = self._seed = None

    def state_dict(self) -> WorkersState:
        """What the next iteration's seeds follow from."""
        return {"num_iterations": self._num_iterations, "first_generator_state": self.first_generator_state}

    def load_state_dict(self, state: WorkersState) -> None:
        """Load what `state_dict` returned."""
        self._num_iterations = state["num_iterations"]
        self.first_generator_state = state["first_generator_state"]


def base_generator_state(loader: DataLoader[Any]) -> bytes:
    """The state of the generator from which the loader draws its workers' base seed."""
    return bytes((loader.generator or torch.default_generator).get_state().numpy())


def share_temporary_folder() -> None:
    """Have workers use this process's temporary folder. One that is killed would leave its own behind."""
    multiprocessing.util.get_temp_dir()


def epochs_for_workers(dataset: Any, epoch: int) -> list[int]:
    """The numbers that persistent workers must give to each `set_epoch` in their copies of the dataset."""
    values = map(epoch_of, with_set_epoch(find_components(dataset)).values())
    return [epoch if value is None else value for value in values]


# The rest runs in the workers.


@dataclass
class WorkerInit:
    """A `worker_init_fn` that leaves signals to the main process, and then calls the user's function."""

    users_function: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        """Set up a new worker."""
        ignore_stop_signals_in_worker()
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, _DatasetWrapper):
            object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code sees its own dataset.
        if self.users_function is not None:
            self.users_function(worker_id)


@dataclass
class WorkerTask:
    """A batch's indices, which seed the worker that unpickles them and arrive there as the plain indices.

    A worker unpickles a task just before it fetches that batch. So each batch's random numbers follow
    from `seed` alone, and neither the dataset nor the collate function needs a wrapper.
    """

    indices: Any
    seed: int
    epochs: list[int]  # From `epochs_for_workers`.

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_task, (self.indices, self.seed, self.epochs)


def _receive_task(indices: Any, seed: int, epochs: list[int]) -> Any:
    if epochs and (info := get_worker_info()):
        _set_epochs(info.dataset, epochs)
    _seed_worker(rng.derive_seed(seed))
    return indices


def _seed_worker(seed: int) -> None:
    """Seed this worker's global RNGs, and the generators that its dataset holds."""
    rng.seed_host(seed)
    for path, generator in _dataset_generators().items():
        reseed(generator, rng.derive_seed(seed, path))


@cache
def _dataset_generators() -> dict[str, Any]:
    info = get_worker_info()
    return find_generators(info.dataset) if info else {}


_epochs_set_in_this_worker: list[int] = []


def _set_epochs(dataset: Any, epochs: list[int]) -> None:
    """Apply what `epochs_for_workers` returned, if this worker has not done so yet."""
    if epochs == _epochs_set_in_this_worker or _UNCHANGED in epochs:
        return
    _epochs_set_in_this_worker[:] = epochs
    targets = with_set_epoch(find_components(dataset)).values()
    for target, epoch in reversed(list(zip(targets, epochs, strict=False))):
        if epoch_of(target) != epoch:
            target.set_epoch(epoch)
    _dataset_generators.cache_clear()  # `set_epoch` often makes a new generator.


@dataclass
class _DatasetWrapper:
    """Replaces a loader's dataset in the workers. `seed` and `epochs` are in shared memory."""

    dataset: Any
    seed: Tensor
    epochs: Tensor

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):  # Unpickling asks before `dataset` is set.
            raise AttributeError(name)
        return getattr(self.dataset, name)


class _SeededDataset(_DatasetWrapper):
    """A map-style dataset whose random numbers follow from the iteration's seed and the batch's indices."""

    def __getitem__(self, index: Any) -> Any:
        self._prepare_for(index)
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        self._prepare_for(list(indices))
        get_items = getattr(self.dataset, "__getitems__", None)
        return get_items(indices) if get_items else [self.dataset[index] for index in indices]

    def _prepare_for(self, indices: Any) -> None:
        _set_epochs(self.dataset, self.epochs.tolist())
        _seed_worker(rng.derive_seed(int(self.seed), indices))

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if has_state(self.dataset) else None

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


class _SeededIterableDataset(_DatasetWrapper, IterableDataset[Any]):
    """An iterable dataset that adds the worker's RNG state to its `state_dict`, which torchdata saves.

    `seed` is the number of the iteration. From the second on, persistent workers are seeded again from it.
    """

    _first_rng: dict[str, Any] | None = None
    _loaded: dict[str, Any] | None = None
    _is_stateful = False

    def __iter__(self) -> Iterator[Any]:
        _set_epochs(self.dataset, self.epochs.tolist())
        components = find_components(self.dataset)
        if self._first_rng is not None and self._loaded is None:
            rewind_hf_streams(components)
        self._generators = find_generators(self.dataset)
        first = self._first_rng = self._first_rng or self._capture_rng()
        # Each RNG is seeded from its own first state, so those that the workers have in common stay so.
        if iteration := int(self.seed):
            for name, state in first["global"].items():
                rng.seed_one(name, rng.derive_seed(state, iteration))
            # What has a `set_epoch` varies its generators from epoch to epoch in its own way.
            exempt = tuple(f"{path}." for path in with_set_epoch(components))
            for path, generator in self._generators.items():
                if not path.startswith(exempt):
                    reseed(generator, rng.derive_seed(first["own"].get(path), iteration))
        iterator: Iterator[Any] = iter(self.dataset)
        self._is_stateful = has_state(self.dataset) or has_state(iterator)
        if self._loaded is not None:
            rng.restore(self._loaded["global"])
            restore_generators(self._generators, self._loaded["own"])
            self._loaded = None
        return iterator

    def _capture_rng(self) -> dict[str, Any]:
        return {"global": rng.capture(rng.HOST_RNGS), "own": generator_states(self._generators)}

    def state_dict(self) -> Any:
        if not self._is_stateful:  # torchdata then replays the dataset.
            return None
        dataset_state = self.dataset.state_dict() if has_state(self.dataset) else None
        return self._capture_rng() | {"dataset": dataset_state}

    def load_state_dict(self, state: Any) -> None:
        self._loaded = state
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])
