"""The stream of a map-style DataLoader, which resumes without reading any sample twice."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..utils import rng
from ..utils.torch_private import copy_loader, stop_workers
from .batches import Counting, batch_size
from .batching import EarlierSizes, Recorded, Resized, add_size
from .epoch_indices import EpochIndices, Fresh, is_plain_batching, is_torchs_own, samplers_of, share_of
from .epochs import InEpoch, epochs_for_workers
from .fetching import as_sampled, make_fetch, needs_counting
from .lengths import UpToLength, ask_length, length_or_none
from .replay import END, rewound
from .resumable import Changes, DataSharding, Fetched, ResumableLoader
from .signature import CONTENTS, contents_of, digest, is_in_memory
from .workers import Seeded, WorkerStart, generator_state, share_temporary_folder, stop_signals_held


class MapStyleLoader(ResumableLoader):
    """Draws the batches' indices itself, so it knows which were consumed and which only prefetched."""

    _order: EpochIndices

    def __init__(self, loader: DataLoader[Any], sharing: DataSharding) -> None:
        self._samplers = samplers_of(loader)
        self._is_batched = loader.batch_sampler is not None
        self._batches: Iterator[Fetched] = iter(())
        self._consumed = 0
        self._stated: int | None = None  # The batches of all ranks together.
        self._earlier_sizes: EarlierSizes = []
        self._record: Recorded | None = None
        self._batches_before = 0  # Those that the epoch had run when its order was drawn anew.
        self._workers: DataLoader[Any] | None = None
        self._workers_length: int | None = None  # That of the dataset which the workers copied.
        self._pool: Any = None
        self._is_warm = False  # Persistent workers have been started, by this run or the one that it resumes.
        self._worker_epochs: list[int] = []
        self._seed_offset = 0  # A worker's seed for a batch is this plus the batch's number.
        super().__init__(loader, self._samplers, sharing)

    def _measure(self) -> None:
        self.is_length_exact = is_torchs_own(self._samplers)
        self._stated = self._ask_length()
        self.is_length_exact &= self._stated is not None
        self.length = share_of(self._stated, self._sharing)

    def _ask_length(self) -> int | None:
        if is_torchs_own(self._samplers):
            return length_or_none(self._samplers[0])
        return ask_length(self._samplers[0], self._memory) or None

    def _read_signature(self) -> dict[str, Any]:
        dataset = self.user_loader.dataset
        size = getattr(self._samplers[0], "batch_size", None)
        reading = {
            "batch size": size if isinstance(size, int) else None,
            "dataset length": length_or_none(dataset),
        }
        if is_in_memory(dataset):
            reading[f"{CONTENTS} of dataset"] = digest(dataset, with_text=False)
        return reading | contents_of(self._memory.parts)

    def _keeps_orders(self, changes: Changes) -> bool:
        return not changes or (set(changes) == {"batch size"} and is_plain_batching(self._samplers[0]))

    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None:
        loader = self.user_loader
        self._earlier_sizes = saved["earlier_sizes"] if saved else []
        self._batches_before = saved["batches_before"] if saved else 0
        self._consumed = saved["consumed"] if saved else 0
        if saved:
            self._seed_offset = saved["seed"] - self._consumed
            generator = self._resume_order(saved, changes)
        else:
            self._seed_offset = self._first_seed() if loader.num_workers else 0
            self._order, generator = self._new_order(None, None), loader.generator
            self._draw_as_loader_does()
        if loader.num_workers:
            with stop_signals_held(), rng.preserved() if saved else nullcontext():
                self._start_workers(generator)
            self._batches = self._from_workers()
        else:
            self._batches = self._from_here(self._order.rest())

    def _draw_as_loader_does(self, is_replay: bool = False) -> None:
        """`iter(loader)` draws a seed for the workers, even without any, and the order follows from the next
        draw. Workers that are about to be started draw it themselves, unless the ranks share an RNG.
        """
        has_workers, is_shared = self.user_loader.num_workers > 0, self._sharing.shared_rng is not None
        if has_workers and (self._is_warm or not (is_shared or is_replay)):
            return
        if not (has_workers and is_shared):
            self._order.start()
        with rng.preserved() if is_replay else nullcontext(), self._sharing.shared_rng or nullcontext():
            torch.empty((), dtype=torch.int64).random_(generator=self.user_loader.generator)

    def _first_seed(self) -> int:
        return rng.derive_seed(generator_state(self.user_loader), self.epoch, self._sharing.rank)

    def _new_order(self, saved: dict[str, Any] | None, excluded: np.ndarray[Any, Any] | None) -> EpochIndices:
        outer = self._samplers[0]
        batches: Iterable[Any] = outer
        stated = self._stated
        if self._earlier_sizes:
            batches = Resized(outer, self._earlier_sizes)
            stated = stated and length_or_none(batches)
        if stated and not self.is_length_exact:
            whole, most = batches, stated
            batches = Fresh(lambda: UpToLength(iter(whole), most, self._ask_length, self._memory))
        self._record = None
        if self._is_batched and not is_plain_batching(outer):
            batches = self._record = Recorded(batches, excluded)
        self.length = share_of(stated, self._sharing)
        if excluded is not None and self.length:  # Only an estimate: batches keep their unused samples.
            share_left = max(0, 1 - len(excluded) / (length_or_none(self.user_loader.dataset) or math.inf))
            self.length = self._batches_before + math.ceil(self.length * share_left)
        starts = 2 if self.user_loader.num_workers and not self._is_warm else 1
        return EpochIndices(self._samplers, batches, self._sharing, starts, saved)

    def _resume_order(self, saved: dict[str, Any], changes: Changes) -> torch.Generator | None:
        """Replay the order up to the saved position, or else find another way to the unused samples.

        Returns a copy of the loader's generator from before the replay, for the workers' seed.
        """
        own = self.user_loader.generator
        generator = None if own is None else own.clone_state()
        is_resized = "batch size" in changes
        if is_resized or "dataset length" in changes:  # What was only prefetched is drawn again.
            saved = rewound(saved, self._consumed) | {"unused": [], "latest": None}
        if is_resized and is_plain_batching(self._samplers[0]):
            old_size, _ = changes["batch size"]
            self._earlier_sizes = add_size(self._earlier_sizes, self._consumed * self._ranks, old_size)
        self._order = self._new_order(saved, saved["excluded"])
        self._draw_as_loader_does(is_replay=True)
        self._order.rest()
        used = saved["used"] if self._record else None
        differs = self._order.differs or (used is not None and not np.array_equal(used, self._used(False)))
        if is_resized and self._record and used is None:
            self.differences.append("its batch size has changed, and the used samples are not known")
        elif differs and not is_resized and not self.differences:
            self.differences.append("the order of its samples has changed")
        if differs and used is not None:
            self._start_again_without(used)
        return generator

    def _start_again_without(self, used: np.ndarray[Any, Any]) -> None:
        self._memory.restore(self._at_start["memory"])
        self._seed_offset += self._consumed
        self._batches_before, self._consumed = self._batches_before + self._consumed, 0
        self._order = self._new_order(None, used)
        self._is_replay_exact = False

    @property
    def _ranks(self) -> int:
        return self._sharing.size if self._sharing.shared_rng else 1

    def _used(self, put_back: bool) -> Any:
        return self._record.used((self._consumed - put_back) * self._ranks) if self._record else None

    def _from_here(self, rest: Iterator[Any]) -> Iterator[Fetched]:
        """Being a generator, this turns a dataset's StopIteration into an error, not a short epoch."""
        fetch, is_batched, unused = make_fetch(self.user_loader), self._is_batched, self._order.unused
        is_counted = needs_counting(self.user_loader)
        while True:
            if not unused:
                if (indices := next(rest, END)) is END:
                    return
                unused.append(indices)  # Until its fetch has returned.
            batch = fetch(unused[0])
            self.indices = indices = unused.popleft()
            self._consumed += 1
            if is_counted:
                yield _with_size(batch, indices)
            else:
                yield batch, len(indices) if is_batched else None

    def _start_workers(self, generator: torch.Generator | None) -> None:
        loader = self.user_loader
        length = length_or_none(loader.dataset)
        if length != self._workers_length:  # Persistent workers would read their old copy with new indices.
            self._stop_workers()
        self._worker_epochs = [] if self._workers is None else epochs_for_workers(loader.dataset, self.epoch)
        if self._workers is None:
            share_temporary_folder()
            changes: dict[str, Any] = {
                "batch_sampler" if self._is_batched else "sampler": Fresh(self._start_tasks)
            }
            if needs_counting(loader):
                changes["collate_fn"] = Counting(loader.collate_fn)
            start = WorkerStart(loader.worker_init_fn)
            self._workers = copy_loader(loader, worker_init_fn=start, in_order=True, **changes)
            self._workers_length = length
        # Persistent workers take a seed from the RNG only in their first epoch, so those that replace them
        # must not take another.
        draws = not (self._is_warm or self._sharing.shared_rng)
        seed = self._seed_offset + self._consumed
        self._workers.generator = generator if draws else torch.Generator().manual_seed(seed)
        self._pool = iter(self._workers)
        self._is_warm = loader.persistent_workers

    def _start_tasks(self) -> Iterator[Seeded]:
        self._order.start()
        return self._tasks(self._seed_offset + self._consumed)

    def _tasks(self, first_seed: int) -> Iterator[Seeded]:
        unused, rest = self._order.unused, self._order.rest()
        again = list(unused)
        yield from (self._task(seed, indices) for seed, indices in enumerate(again, first_seed))
        for seed, indices in enumerate(map(as_sampled, rest), first_seed + len(again)):
            unused.append(indices)
            yield self._task(seed, indices)

    def _task(self, seed: int, indices: Any) -> Seeded:
        return Seeded(seed, InEpoch(self._worker_epochs, indices) if self._worker_epochs else indices)

    def _from_workers(self) -> Iterator[Fetched]:
        assert self._workers is not None
        unused, is_counted = self._order.unused, isinstance(self._workers.collate_fn, Counting)
        for batch in self._pool:
            self.indices = indices = unused.popleft()
            self._consumed += 1
            if is_counted:
                yield _with_size(batch, indices)
            else:
                yield batch, len(indices) if self._is_batched else None
        if unused:
            raise RuntimeError(
                f"The dataset raised StopIteration while a worker read the samples {unused[0]}, which would "
                "have cut the epoch short. Raise another exception from __getitem__, or handle it there."
            )

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        return next(self._batches, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        if for_good or not self.user_loader.persistent_workers:
            self._stop_workers()
        self._batches = iter(())

    def _stop_workers(self) -> None:
        if self._pool is not None:
            stop_workers(self._pool)
        self._pool = self._workers = None

    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]:
        consumed = self._consumed - put_back
        place: dict[str, Any] = self._order.position_state(is_brief) | {
            "consumed": consumed,
            "seed": self._seed_offset + consumed,
            "earlier_sizes": self._earlier_sizes,
            "batches_before": self._batches_before,
            "excluded": self._record.excluded if self._record else None,
            "used": None if is_brief else self._used(put_back),
        }
        if self._is_rng_rewound and not self.user_loader.num_workers:
            return rewound(place, consumed) | {"unused": [], "latest": None}
        if put_back:
            place["unused"].insert(0, as_sampled(self.indices))
        return place

    def _carried(self) -> Any:
        return self._is_warm

    def _load_carried(self, carried: Any) -> None:
        self._is_warm = carried and self.user_loader.persistent_workers


def _with_size(counted: Any, indices: Any) -> Fetched:
    """What `Counting` returned, as a batch and its size. `__getitems__` may not give an item per index."""
    batch, items, size = counted
    return batch, size if items == len(indices) else batch_size(batch, len(indices))
