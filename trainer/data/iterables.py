"""Streams over what can only be iterated: generators, iterable datasets, other libraries' loaders."""

import copy
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .. import randomness
from ..torch_private import copy_loader
from .memory import restore_generators
from .order import Fresh, Share, samplers_of
from .passes import Passes, has_state
from .replay import END, Replayable, replayed
from .streams import Fetched, Sharing, Stream


@dataclass
class _Counting:
    """A collate function that also says how many samples it was given."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Fetched:
        return self.collate(samples), len(samples)


class IterableStream(Stream):
    """Any iterable. It is resumed by running it again up to its place."""

    def __init__(self, loader: Any, sharing: Sharing) -> None:
        is_loader = isinstance(loader, DataLoader)
        is_batched = is_loader and loader.batch_sampler is not None
        self._counts = is_batched and type(loader).__iter__ is DataLoader.__iter__
        changes: dict[str, Any] = {"collate_fn": _Counting(loader.collate_fn)} if self._counts else {}
        if sharing.streams:
            changes["batch_sampler" if is_batched else "sampler"] = Share(samplers_of(loader)[0], sharing)
        source = copy_loader(loader, **changes) if is_loader else loader
        super().__init__(loader, [source, *_orderers_within(loader)], sharing)
        self.length = _length_hint(source)
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, Sized)
        self._passes = Passes(source)
        self._batches: Replayable | None = None
        self._latest: Any = END
        self._put_back = False

    def _open(self, saved: dict[str, Any] | None) -> None:
        if self.is_one_shot and self._batches is not None:  # It cannot start again, and need not.
            self._put_back = saved is not None and saved["count"] < self._batches.count
        else:
            self._passes.origin = saved["origin"] if saved else self._passes.origin
            self._batches = replayed(Fresh(self._passes.begin), saved)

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
        if not self.is_one_shot:
            self._batches = None
            self._passes.end(for_good)

    def _place(self, put_back: bool) -> dict[str, Any]:
        assert self._batches is not None
        count = self._batches.count - (self._put_back or put_back)
        return self._batches.place() | {"count": count, "origin": self._passes.origin}

    def _carried(self) -> Any:
        """For a generator that spans epochs, this includes how far it has come."""
        spans_epochs = (
            self.is_one_shot and self._batches is not None and not (self.is_open or self._is_opening)
        )
        return self._passes.state_dict(), self._place(False) if spans_epochs else None

    def _load_carried(self, carried: Any) -> None:
        passes, spent = carried
        self._passes.load_state_dict(passes)
        if spent and self.is_one_shot and self._batches is None:
            self._batches = replayed(self.loader, spent)


class StatefulStream(Stream):
    """A loader with `state_dict` and `load_state_dict`, such as torchdata's."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, [loader, *_orderers_within(loader)])
        self.length = _length_hint(loader)
        self._passes = Passes(loader)
        self._batches: Iterator[Any] = iter(())
        self._streams_at_start: randomness.RandomState = {}
        self._has_ended = False
        self._loaded: dict[str, Any] | None = None  # The state from which this pass began, after a resume.
        self._count = 0  # The batches since then, or since the epoch began.
        self._is_fetching = False
        self._left_off: dict[str, Any] | None = None  # The loader's state after the epoch before a resume.

    def _open(self, saved: dict[str, Any] | None) -> None:
        self._has_ended = bool(saved and saved["has_ended"])
        self._streams_at_start = saved["streams"] if saved else randomness.capture(randomness.HOST_STREAMS)
        self._loaded, self._count, self._is_fetching = saved and saved["loader"], 0, False
        left_off, self._left_off = self._left_off, None
        if saved is None:
            self._begin_epoch(left_off)
            return
        with randomness.preserved():  # A sampler without a state of its own draws its order again.
            randomness.restore(self._streams_at_start)
            if self._loaded is None:
                self._begin_epoch(left_off)
            else:
                self.loader.load_state_dict(copy.deepcopy(self._loaded))
                self._batches = iter(()) if self._has_ended else self._passes.begin()
            self._count = sum(1 for _ in islice(self._batches, saved["skip"]))

    def _begin_epoch(self, left_off: dict[str, Any] | None) -> None:
        if left_off is not None:
            self._keeper.load_state_dict(left_off)
        # The epoch before the resume was a pass too: it took up a loaded state, and started the workers.
        if left_off is not None or self._passes.lacks_warm_workers:
            self._passes.begin(counts=False)
            self._undo_draws()
        self._batches = self._passes.begin()
        if left_off is not None:
            self._batches = self._or_next_pass(self._batches)

    def _undo_draws(self) -> None:
        randomness.restore(self._streams_at_start)
        restore_generators(self.generators, self._at_start["memory"]["generators"])

    def _or_next_pass(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Given the state of an epoch's end, some loaders begin the next one and others give nothing."""
        if (batch := next(batches, END)) is END:
            self._undo_draws()
            batches = self._passes.begin()
            batch = next(batches, END)
        while batch is not END:
            yield batch
            batch = next(batches, END)

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        self._is_fetching = True
        batch = next(self._batches, END)
        self._has_ended, self._is_fetching, self._count = batch is END, False, self._count + 1
        return None if self._has_ended else (batch, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        self._batches = iter(())
        self._passes.end(for_good)

    def _place(self, put_back: bool) -> dict[str, Any]:
        place = {"streams": self._streams_at_start, "has_ended": self._has_ended}
        waits_for_workers = isinstance(self.loader, DataLoader) and self.loader.num_workers > 0
        if put_back or (self._is_fetching and not waits_for_workers):
            # The loader's own state is too far on, so a resume starts from an earlier one and skips batches.
            return place | {"loader": self._loaded, "skip": self._count - put_back}
        return place | {"loader": copy.deepcopy(self.loader.state_dict()), "skip": 0}

    @property
    def _keeper(self) -> Any:
        """What holds state between epochs. That of torchdata's loader is only a place within one."""
        return self.loader.dataset if isinstance(self.loader, DataLoader) else self.loader

    def _carried(self) -> Any:
        is_between_passes = self._has_ended or (self.length is None and self._keeper is self.loader)
        is_here = self._keeper is self.loader or not self.loader.num_workers
        if self._left_off is None and is_between_passes and is_here and has_state(self._keeper):
            return self._passes.state_dict(), copy.deepcopy(self._keeper.state_dict())
        return self._passes.state_dict(), self._left_off

    def _load_carried(self, carried: Any) -> None:
        passes, self._left_off = carried
        self._passes.load_state_dict(passes)


def _orderers_within(loader: Any) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return []
    return [loader.dataset] if isinstance(loader.dataset, IterableDataset) else samplers_of(loader)


def _length_hint(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # How `len` says that there is no length.
        # A DataLoader that was asked for its length warns of every batch beyond it, so ask a copy.
        return len(copy_loader(loader) if isinstance(loader, DataLoader) else loader)
    return None
