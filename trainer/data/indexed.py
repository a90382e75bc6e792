"""The stream of a map-style DataLoader, which resumes without reading any sample twice."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from .. import randomness
from ..torch_private import copy_loader, stop_workers
from . import order
from .fetching import make_fetch
from .replay import END, Replayable
from .streams import Fetched, Sharing, Stream
from .workers import Seeded, WorkerStart, stop_signals_held


@dataclass
class _Fresh:
    """An iterable that calls a function for each of its iterators."""

    make: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class IndexedStream(Stream):
    """Draws the batches' indices itself, so it knows which were consumed and which only prefetched."""

    def __init__(self, loader: DataLoader[Any], sharing: Sharing) -> None:
        self._samplers = order.samplers_of(loader)
        self.is_length_exact = order.is_torchs_own(self._samplers)
        super().__init__(loader, [] if self.is_length_exact else self._samplers)
        is_divided = any(isinstance(sampler, DistributedSampler) for sampler in self._samplers)
        self._rank = sharing.rank
        self._sharing = replace(sharing, streams=None) if is_divided or not sharing.divide else sharing
        self._is_batched = loader.batch_sampler is not None
        if all(isinstance(sampler, Sized) for sampler in self._samplers):
            total = len(self._samplers[0])
            self.length = len(range(sharing.rank, total, sharing.size)) if self._sharing.streams else total
        self._workers: DataLoader[Any] | None = None
        self._pool: Any = None
        self._is_warm = False  # Persistent workers have been started, by this run or the one that it resumes.
        self._order: Replayable | None = None
        self._saved: dict[str, Any] | None = None
        self._ahead: deque[Any] = (
            deque()
        )  # Indices that workers have been given, of batches not yet consumed.
        self._batches: Iterator[Fetched] = iter(())
        self._consumed = self._seed = 0
        self._streams_at_start: randomness.RandomState | None = None

    def _open(self, saved: dict[str, Any] | None) -> None:
        self._saved, self._consumed = saved, saved["consumed"] if saved else 0
        generator = self.loader.generator
        source = (
            randomness.capture(["torch"])["torch"]
            if generator is None
            else generator.get_state().numpy().tobytes()
        )
        self._seed = saved["seed"] if saved else randomness.derive_seed(source, self.epoch, self._rank)
        self._streams_at_start = self._sharing.streams and self._sharing.streams.state
        self._was_warm = self._is_warm
        if self.loader.num_workers:
            self._batches = self._from_workers(self._start_workers())
            return
        self._begin_order()
        # A DataLoader draws its workers' seed even when it has none.
        with self._sharing.streams or (randomness.preserved() if saved else nullcontext()):
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        self._catch_up()
        self._batches = self._from_here()

    def _begin_order(self) -> None:
        """Do what `iter(sampler)` does. A resumed epoch does that, and all that followed, in `_catch_up`."""
        self._ahead.clear()
        self._order = None if self._saved else Replayable(self._iterable(0))

    def _catch_up(self) -> None:
        if (saved := self._saved) is None or self._order is not None:
            return
        if order.can_jump(self._samplers) and not self._sharing.streams and saved["count"]:
            # Jump to the last batch that was drawn, and draw that again, which makes the permutation.
            self._order = Replayable(
                self._iterable(min(saved["count"], self.length or 1) - 1), saved | {"count": 1}
            )
            for _ in range(saved["count"] > (self.length or 0)):
                self._order.next()
            self._order.count = saved["count"]
        else:
            self._order = Replayable(self._iterable(0), saved)

    def _iterable(self, skipped: int) -> Iterable[Any]:
        outer = self._samplers[0]
        batches = _Fresh(lambda: order.jump(outer, skipped)) if order.can_jump(self._samplers) else outer
        return order.share(batches, self._sharing) if self._sharing.streams else batches

    def _from_here(self) -> Iterator[Fetched]:
        """Being a generator, this turns a dataset's StopIteration into an error, not a short epoch."""
        assert self._order is not None
        fetch, is_batched = make_fetch(self.loader), self._is_batched
        ahead = deque(self._saved["ahead"] if self._saved else ())
        while (indices := ahead.popleft() if ahead else self._order.next()) is not END:
            self._ahead = ahead
            batch = fetch(indices)
            self.indices = indices
            self._consumed += 1
            yield batch, len(indices) if is_batched else None

    def _start_workers(self) -> Iterator[Any]:
        loader = self.loader
        if self._workers is None:
            tasks = {"batch_sampler" if self._is_batched else "sampler": _Fresh(self._tasks)}
            start = WorkerStart(loader.worker_init_fn)
            self._workers = copy_loader(loader, worker_init_fn=start, in_order=True, **tasks)
        # Workers that are already warm draw no seed, so neither may those that stand in for them.
        self._workers.generator = torch.Generator() if self._is_warm else loader.generator
        resumes_alone = self._saved is not None and not self._sharing.streams
        with stop_signals_held(), self._sharing.streams or nullcontext():
            with randomness.preserved() if resumes_alone else nullcontext():
                self._pool = iter(self._workers)
        self._is_warm = loader.persistent_workers
        return self._pool  # type: ignore[no-any-return]

    def _tasks(self) -> Iterator[Seeded]:
        self._begin_order()
        return self._seeded_tasks()

    def _seeded_tasks(self) -> Iterator[Seeded]:
        self._catch_up()
        assert self._order is not None
        again = deque(self._saved["ahead"] if self._saved else ())
        while (indices := again.popleft() if again else self._order.next()) is not END:
            self._ahead.append(indices)
            yield Seeded(randomness.derive_seed(self._seed, self._consumed + len(self._ahead)), indices)

    def _from_workers(self, pool: Iterator[Any]) -> Iterator[Fetched]:
        for batch in pool:
            self.indices = self._ahead.popleft()
            self._consumed += 1
            yield batch, len(self.indices) if self._is_batched else None
        if self._ahead:
            raise RuntimeError(
                f"The dataset raised StopIteration while a worker read the samples {self._ahead[0]}, which would "
                "have cut the epoch short. Raise another exception from __getitem__, or handle it there."
            )

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        return next(self._batches, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        self._batches = iter(())
        if self._pool is not None and (for_good or not self.loader.persistent_workers):
            stop_workers(self._pool)
            self._pool = self._workers = None

    def signature(self) -> dict[str, Any]:
        """What must stay the same for a saved place to mean the same samples."""
        dataset = self.loader.dataset
        return {
            "batch size": getattr(self._samplers[0], "batch_size", None),
            "dataset length": len(dataset) if isinstance(dataset, Sized) else None,
        }

    def _place(self) -> dict[str, Any]:
        assert self._order is not None
        return {
            "consumed": self._consumed,
            "ahead": list(self._ahead),
            "seed": self._seed,
            "count": self._order.count,
            "marks": self._order.marks,
        }

    def state_dict(self) -> dict[str, Any]:
        """What the loader remembers: as of the open epoch's start, or else as of now."""
        streams = (
            self._streams_at_start if self.is_open else self._sharing.streams and self._sharing.streams.state
        )
        return super().state_dict() | {
            "warm": self._was_warm if self.is_open else self._is_warm,
            "streams": streams,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        super().load_state_dict(state)
        self._is_warm = state.get("warm", False) and self.loader.persistent_workers
        if self._sharing.streams and state.get("streams"):
            self._sharing.streams.state = state["streams"]
