"""Streams over what can only be iterated: generators, iterable datasets, other libraries' loaders."""

import copy
import multiprocessing
from collections.abc import Callable, Iterator, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from .. import randomness
from ..torch_private import copy_loader, find_worker_pools, stop_workers
from .replay import END, Replayable
from .streams import Fetched, Stream
from .workers import WorkerStart, stop_signals_held


@dataclass
class _Counting:
    """A collate function that also says how many samples it was given."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Fetched:
        return self.collate(samples), len(samples)


class IterableStream(Stream):
    """Any iterable. It is resumed by running it again up to its place."""

    def __init__(self, loader: Any) -> None:
        is_plain_loader = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        super().__init__(loader, [loader.dataset if isinstance(loader, DataLoader) else loader])
        self.length = _length_hint(loader)
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, Sized)
        self._counts = is_plain_loader and loader.batch_sampler is not None
        self._has_own_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._source = loader
        if isinstance(loader, DataLoader):
            collate = _Counting(loader.collate_fn) if self._counts else loader.collate_fn
            self._source = copy_loader(
                loader, collate_fn=collate, worker_init_fn=WorkerStart(loader.worker_init_fn)
            )
        self._batches: Replayable | None = None
        self._latest: Any = END
        self._put_back = False

    def _open(self, saved: dict[str, Any] | None) -> None:
        if self.is_one_shot and self._batches is not None:  # It cannot start again, and need not.
            self._put_back = saved is not None and saved["count"] < self._batches.count
            return
        with stop_signals_held() if self._has_own_workers else nullcontext():
            self._batches = Replayable(self._source, saved)

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        assert self._batches is not None
        batch = self._latest if self._put_back else self._batches.next()
        if self.is_one_shot:
            self._latest, self._put_back = batch, False
        if batch is END:
            return None
        return (batch[0], batch[1]) if self._counts else (batch, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        if self._batches is not None and not self.is_one_shot:
            _release(self._batches.iterator, for_good and self._source is not self.loader)
            if for_good or not getattr(self.loader, "persistent_workers", False):
                self._batches = None

    def _place(self) -> dict[str, Any]:
        assert self._batches is not None
        return {"count": self._batches.count - self._put_back, "marks": self._batches.marks}

    def state_dict(self) -> dict[str, Any]:
        """What the loader remembers; for a generator that spans epochs, also how far it has come."""
        spans_epochs = self.is_one_shot and self._batches is not None and not self.is_open
        return super().state_dict() | {"spent": self._place() if spans_epochs else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        super().load_state_dict(state)
        if state.get("spent") and self.is_one_shot and self._batches is None:
            self._batches = Replayable(self._source, state["spent"])


class StatefulStream(Stream):
    """A loader with `state_dict` and `load_state_dict`, such as torchdata's."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.length = _length_hint(loader)
        self._iterator: Iterator[Any] | None = None
        self._finished: dict[str, Any] | None = None

    def _open(self, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            self.loader.load_state_dict(saved["loader"])
        with randomness.preserved() if saved is not None else nullcontext():
            self._iterator = iter(self.loader)

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        assert self._iterator is not None
        batch = next(self._iterator, END)
        return None if batch is END else (batch, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers."""
        super().close()
        if self._iterator is not None:
            _release(self._iterator, persistent_too=False)

    def _place(self) -> dict[str, Any]:
        return {"loader": copy.deepcopy(self.loader.state_dict())}


def _length_hint(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # How `len` says that there is no length.
        # A DataLoader that was asked for its length warns of every batch beyond it, so ask a copy.
        return len(copy_loader(loader) if isinstance(loader, DataLoader) else loader)
    return None


def _release(iterator: object, persistent_too: bool) -> None:
    for pool in find_worker_pools(iterator) if multiprocessing.active_children() else ():
        if persistent_too or not getattr(pool, "_persistent_workers", False):
            stop_workers(pool)
