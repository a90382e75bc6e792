"""Passes over a loader that starts its own workers, made reproducible from outside."""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from ..utils import rng
from ..utils.torch_private import find_worker_pools, stop_workers
from .epochs import UNCHANGED, epoch_targets, epochs_for_workers, set_epochs_in_worker
from .huggingface import forget_loaded_positions
from .lengths import length_or_none
from .loader_state import find_generators, generator_states, reseed, restore_generators
from .search import find_parts, has_state
from .workers import (
    StandIn,
    WorkerStart,
    generator_state,
    seed_worker,
    share_temporary_folder,
    stop_signals_held,
)


class LoaderWorkers:
    """Begins and ends each pass over an iterable. A DataLoader's workers get a dataset that seeds them."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._iterator: Any = None
        self._count = 0
        self.origin: bytes | None = None  # The generator's state, from which the first workers were seeded.
        self._salt: Tensor | None = None  # In shared memory, to reach persistent workers.
        self._epochs = torch.zeros(0)  # Likewise: what they must give to `set_epoch`.
        self._workers_length: int | None = None  # That of the dataset which the workers copied.
        self._own: dict[str, Any] = {}  # The loader's attributes that are replaced until `end`.

    @property
    def lacks_warm_workers(self) -> bool:
        """Whether the run that this one resumes had persistent workers, and none stand in for them yet."""
        is_warm = self._has_workers and self._loader.persistent_workers and self._count > 0
        return is_warm and self._iterator is None

    def begin(self, epoch: int, counts: bool = True) -> Iterator[Any]:
        """A new iterator."""
        self.end()
        share_temporary_folder()  # Any iterable may hide a DataLoader.
        if self._has_workers:
            length = length_or_none(self._loader.dataset)
            self.end(for_good=length != self._workers_length)  # Persistent workers' copies would be stale.
            self._workers_length = length
            self._equip(epoch)
            with stop_signals_held():
                self._iterator = iter(self._loader)
        else:
            self._iterator = iter(self._loader)
        self._count += counts
        return self._iterator  # type: ignore[no-any-return]

    def _equip(self, epoch: int) -> None:
        loader, dataset = self._loader, self._loader.dataset
        changes: dict[str, Any] = {"worker_init_fn": WorkerStart(loader.worker_init_fn)}
        self.origin = self.origin or generator_state(loader)
        is_warm = loader.persistent_workers and self._count > 0
        if is_warm:  # Workers that stand in for an earlier run's get their seed, and draw none.
            changes["generator"] = torch.Generator().set_state(rng.as_tensor(self.origin))
        # Otherwise a replay starts workers that draw just what these will.
        needs_seeds = loader.persistent_workers or has_state(loader)
        if needs_seeds and not isinstance(dataset, IterDataPipe | MapDataPipe):
            self._salt = torch.tensor(0).share_memory_() if self._salt is None else self._salt
            self._share_epochs(epochs_for_workers(dataset, epoch))
            if isinstance(dataset, IterableDataset):
                number = self._salt.fill_(self._count * is_warm)
                changes["dataset"] = _SeededStream(dataset, number, self._epochs)
            else:
                seed = rng.derive_seed(self.origin, self._count)
                changes["dataset"] = _SeededSamples(dataset, self._salt.fill_(seed), self._epochs)
        self._own = {name: vars(loader)[name] for name in changes}
        vars(loader).update(changes)

    def _share_epochs(self, epochs: list[int]) -> None:
        if self._iterator is None:  # New workers copy the dataset as it is now.
            self._epochs = torch.full((len(epochs),), UNCHANGED).share_memory_()
        elif len(epochs) == len(self._epochs):
            self._epochs.copy_(torch.tensor(epochs))

    def end(self, for_good: bool = False) -> None:
        """Release the workers that served only this pass; persistent ones only `for_good`."""
        if self._own:
            vars(self._loader).update(self._own)
            self._own = {}
        if self._has_workers and self._loader.persistent_workers:
            if for_good and self._iterator is not None:
                for pool in find_worker_pools(list(vars(self._loader).values()), depth=2):
                    stop_workers(pool)
                vars(self._loader)["_iterator"] = self._iterator = self._salt = None
        elif self._iterator is not None:
            self._drop_iterator()

    def _drop_iterator(self) -> None:
        """Left to itself, an iterator that is dropped waits five seconds for each busy worker."""
        pools = find_worker_pools(self._iterator) if multiprocessing.active_children() else []
        is_pool = bool(pools) and pools[0] is self._iterator and self._has_workers
        self._iterator = self._salt = None
        # A wrapper may keep its pool for the next pass. Then that has more references than a new object.
        pools.append(object())
        *references, fewest = map(sys.getrefcount, pools)
        for pool, count in zip(pools, references, strict=False):
            if is_pool or count == fewest:
                stop_workers(pool)

    def state_dict(self) -> dict[str, Any]:
        """What the next pass's seeds follow from."""
        return {"count": self._count, "origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self._count, self.origin = state["count"], state["origin"]


@dataclass
class _SeededSamples(StandIn):
    """A map-style dataset whose random numbers follow from the pass's seed and the batch's indices."""

    seed: Tensor
    epochs: Tensor

    def __getitem__(self, index: Any) -> Any:
        set_epochs_in_worker(self.dataset, self.epochs.tolist())
        seed_worker(rng.derive_seed(int(self.seed), index))
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        set_epochs_in_worker(self.dataset, self.epochs.tolist())
        seed_worker(rng.derive_seed(int(self.seed), list(indices)))
        get_items = getattr(self.dataset, "__getitems__", None)
        return get_items(indices) if get_items else [self.dataset[index] for index in indices]

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if has_state(self.dataset) else None

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


@dataclass
class _SeededStream(StandIn, IterableDataset[Any]):
    """An iterable dataset whose worker's streams follow from the pass's number, and are in its state."""

    number: Tensor
    epochs: Tensor
    _at_first: dict[str, Any] | None = None
    _loaded: dict[str, Any] | None = None
    _is_stateful: bool = False

    def __iter__(self) -> Iterator[Any]:
        set_epochs_in_worker(self.dataset, self.epochs.tolist())
        parts = find_parts(self.dataset)
        if self._at_first is not None and self._loaded is None:
            forget_loaded_positions(parts.values())
        self._generators = find_generators(self.dataset)
        first = self._at_first = self._at_first or self._streams()
        # Each stream follows from its own first state, so those that the workers share stay shared.
        if number := int(self.number):
            for name, state in first["global"].items():
                rng.seed_one(name, rng.derive_seed(state, number))
            told = tuple(f"{path}." for path in epoch_targets(parts))  # These vary by epoch in their own way.
            for path, generator in self._generators.items():
                if not path.startswith(told):
                    reseed(generator, rng.derive_seed(first["own"].get(path), number))
        iterator: Iterator[Any] = iter(self.dataset)
        self._is_stateful = has_state(self.dataset) or has_state(iterator)
        if self._loaded is not None:
            rng.restore(self._loaded["global"])
            restore_generators(self._generators, self._loaded["own"])
            self._loaded = None
        return iterator

    def _streams(self) -> dict[str, Any]:
        own = generator_states(self._generators)
        return {"global": rng.capture(rng.HOST_RNGS), "own": own}

    def state_dict(self) -> Any:
        if not self._is_stateful:  # torchdata then replays it.
            return None
        return self._streams() | {"dataset": self.dataset.state_dict() if has_state(self.dataset) else None}

    def load_state_dict(self, state: Any) -> None:
        self._loaded = state
        if state["dataset"] is not None:
            self.dataset.load_state_dict(state["dataset"])
