"""The stream of a map-style DataLoader, which resumes without reading any sample twice."""

from collections.abc import Iterator, Sized
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import randomness
from ..torch_private import copy_loader, stop_workers
from .fetching import as_sampled, make_fetch
from .order import Fresh, Order, is_torchs_own, length_of, samplers_of
from .replay import END
from .streams import Fetched, Sharing, Stream
from .workers import Seeded, WorkerStart, generator_state, share_temporary_folder, stop_signals_held


class IndexedStream(Stream):
    """Draws the batches' indices itself, so it knows which were consumed and which only prefetched."""

    _order: Order

    def __init__(self, loader: DataLoader[Any], sharing: Sharing) -> None:
        self._samplers = samplers_of(loader)
        self.is_length_exact = is_torchs_own(self._samplers)
        super().__init__(loader, [] if self.is_length_exact else self._samplers, sharing)
        self.length = length_of(self._samplers, sharing)
        self._is_batched = loader.batch_sampler is not None
        self._batches: Iterator[Fetched] = iter(())
        self._workers: DataLoader[Any] | None = None
        self._pool: Any = None
        self._is_warm = False  # Persistent workers have been started, by this run or the one that it resumes.
        self._seed = 0  # That of the next batch which a step receives from the workers.

    def _open(self, saved: dict[str, Any] | None) -> None:
        loader = self.loader
        starts = 2 if loader.num_workers and not self._is_warm else 1
        self._order = Order(self._samplers, self._sharing, starts, saved)
        if loader.num_workers:
            fresh_seed = randomness.derive_seed(generator_state(loader), self.epoch, self._sharing.rank)
            self._seed = saved["seed"] if saved else fresh_seed
            with stop_signals_held(), randomness.preserved() if saved else nullcontext():
                self._start_workers()
            self._batches = self._from_workers()
        else:
            self._order.start()
            with randomness.preserved() if saved else nullcontext():
                self._draw_workers_seed()
            self._batches = self._from_here(self._order.rest())

    def _draw_workers_seed(self) -> None:
        """A DataLoader draws it even without any workers, and the order follows from the next draw."""
        with self._sharing.streams or nullcontext():
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)

    def _from_here(self, rest: Iterator[Any]) -> Iterator[Fetched]:
        """Being a generator, this turns a dataset's StopIteration into an error, not a short epoch."""
        fetch, is_batched, unused = make_fetch(self.loader), self._is_batched, self._order.unused
        while True:
            if not unused:
                if (indices := next(rest, END)) is END:
                    return
                unused.append(indices)
            batch = fetch(unused[0])
            self.indices = indices = unused.popleft()
            yield batch, len(indices) if is_batched else None

    def _start_workers(self) -> None:
        loader = self.loader
        if self._workers is None:
            share_temporary_folder()
            tasks = {"batch_sampler" if self._is_batched else "sampler": Fresh(self._start_tasks)}
            start = WorkerStart(loader.worker_init_fn)
            self._workers = copy_loader(loader, worker_init_fn=start, in_order=True, **tasks)
        if self._sharing.streams and not self._is_warm:
            self._draw_workers_seed()
        # Workers that are already warm draw no seed, so neither may those that stand in for them.
        draws = not (self._is_warm or self._sharing.streams)
        self._workers.generator = loader.generator if draws else torch.Generator().manual_seed(self._seed)
        self._pool = iter(self._workers)
        self._is_warm = loader.persistent_workers

    def _start_tasks(self) -> Iterator[Seeded]:
        self._order.start()
        return self._tasks(self._seed)

    def _tasks(self, first_seed: int) -> Iterator[Seeded]:
        unused, rest = self._order.unused, self._order.rest()
        again = list(unused)
        yield from (Seeded(seed, indices) for seed, indices in enumerate(again, first_seed))
        for seed, indices in enumerate(map(as_sampled, rest), first_seed + len(again)):
            unused.append(indices)
            yield Seeded(seed, indices)

    def _from_workers(self) -> Iterator[Fetched]:
        unused = self._order.unused
        for batch in self._pool:
            self.indices = unused.popleft()
            self._seed += 1
            yield batch, len(self.indices) if self._is_batched else None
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
        if self._pool is not None and (for_good or not self.loader.persistent_workers):
            stop_workers(self._pool)
            self._pool = self._workers = None
        self._batches = iter(())

    def signature(self) -> dict[str, Any]:
        """What must stay the same for a saved place to mean the same samples."""
        dataset = self.loader.dataset
        return {
            "batch size": getattr(self._samplers[0], "batch_size", None),
            "dataset length": len(dataset) if isinstance(dataset, Sized) else None,
        }

    def _place(self, put_back: bool) -> dict[str, Any]:
        place = self._order.place() | {"seed": self._seed - put_back}
        if put_back:
            place["unused"].insert(0, as_sampled(self.indices))
        return place

    def _carried(self) -> Any:
        return self._is_warm

    def _load_carried(self, carried: Any) -> None:
        self._is_warm = carried and self.loader.persistent_workers
