"""Streams over what can only be iterated: generators, iterable datasets, other libraries' loaders."""

import math
from collections.abc import Callable, Iterator, Sized
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..utils import rng
from ..utils.copying import deep_copy
from ..utils.torch_private import copy_loader
from .batches import Counting, leading_size
from .batching import EarlierSizes, Resized, add_size
from .epoch_indices import (
    Fresh,
    RankBatches,
    is_plain_batching,
    iterates_as_torch_does,
    samplers_of,
    share_of,
)
from .huggingface import forget_loaded_positions, is_hf_stream
from .lengths import UpToLength, ask_length, length_or_none
from .loader_state import restore_generators
from .loader_workers import LoaderWorkers
from .replay import END, Replayable, rewound
from .resumable import Changes, DataSharding, Fetched, ResumableLoader
from .sampler_check import SamplerCheck
from .search import has_state, is_model
from .signature import contents_of, digest

_DIGEST_EVERY = 256


class IteratedLoader(ResumableLoader):
    """What streams share that leave the iteration to the loader: its length, and where its epochs end."""

    _source: Any
    """What is iterated: the loader, or a copy of it."""
    _passes: LoaderWorkers

    def _measure(self) -> None:
        self.length = self._ask_length()

    def _ask_length(self) -> int | None:
        source = self._source
        if not hasattr(type(source), "__len__"):
            return None
        # A DataLoader that was asked for its length warns of every batch beyond it, so ask a copy.
        asked = copy_loader(source) if isinstance(source, DataLoader) else source
        if isinstance(getattr(source, "dataset", None), IterableDataset):  # It has no sampler to disturb.
            return length_or_none(asked) or None
        return ask_length(asked, self._memory) or None

    @property
    def _batch_size(self) -> int | None:
        batch_sampler = getattr(self.user_loader, "batch_sampler", None)
        size = getattr(batch_sampler, "batch_size", None) or getattr(self.user_loader, "batch_size", None)
        return size if isinstance(size, int) else None

    def _read_signature(self) -> dict[str, Any]:
        reading = {"batch size": self._batch_size, "length": self.length}
        if isinstance(self.user_loader, DataLoader):
            reading["dataset length"] = length_or_none(self.user_loader.dataset)
        return reading | contents_of(self._memory.parts)

    def _ask_samples(self) -> int | None:
        """The epoch's samples, if it ends by those: each worker may end on a short batch of its own."""
        loader, size = self.user_loader, self._batch_size
        if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) and size):
            return None
        if type(loader).__len__ is not DataLoader.__len__:
            return None
        samples = length_or_none(loader.dataset)
        return samples and (samples - samples % size if loader.drop_last else samples)

    def _up_to_length(
        self, batches: Iterator[Any], count_items: Callable[[Any], int] | None
    ) -> Iterator[Any]:
        """`batches`, ended at the stated length. `count_items` gives a batch's samples, if they are known."""
        if self.length is None:
            return batches
        has_workers = isinstance(self.user_loader, DataLoader) and self.user_loader.num_workers > 0
        if (count_items or has_workers) and (samples := self._ask_samples()):
            weigh = count_items or self._estimate_items
            return UpToLength(batches, samples, self._ask_samples, self._memory, weigh)
        return UpToLength(batches, self.length, self._ask_length, self._memory)

    def _or_next_pass(self, batches: Iterator[Any], undo: Callable[[], None] | None = None) -> Iterator[Any]:
        """`batches`, or a new pass if there are none because they were the end of the previous one."""
        if (batch := next(batches, END)) is END:
            if undo is not None:
                undo()
            batches = self._passes.begin(self.epoch)
            batch = next(batches, END)
        while batch is not END:
            yield batch
            batch = next(batches, END)

    def _estimate_items(self, batch: Any) -> int:
        """Never more than the batch's samples, so that the epoch does not end early."""
        return min(leading_size(batch) or 1, self._batch_size or 1)


class ReplayedLoader(IteratedLoader):
    """Any iterable. It is resumed by running it again up to its place."""

    def __init__(self, loader: Any, sharing: DataSharding) -> None:
        is_loader = isinstance(loader, DataLoader)
        self.user_loader, self._sharing = loader, sharing
        self._counts = is_loader and loader.batch_sampler is not None and iterates_as_torch_does(loader)
        self._source = copy_loader(loader) if is_loader else loader
        self._settings: dict[str, Any] = {}  # The user's loader's attributes, as the copy last took them.
        self._resized: Resized | None = None
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, Sized)
        self._passes = LoaderWorkers(self._source)
        self._batches: Replayable | None = None
        self._latest: Any = END
        self._put_back = self._is_fetching = False
        self._may_be_unfinished = False  # An iterator that was left at its length has yet to see its own end.
        self._digests: dict[int, int] = {}  # Of a few of the epoch's batches, by their numbers.
        self._next_digest: int | float = 1
        self._items = 0  # How many the epoch's batches were collated from, if they are counted.
        super().__init__(loader, [self._source, *_orderers_within(loader)], sharing)

    def _measure(self) -> None:
        self._follow_loader()
        super()._measure()

    def _follow_loader(self) -> None:
        """Give the copy what the user has set on the loader since, such as another `collate_fn`."""
        loader = self.user_loader
        if self._source is loader:
            return
        settings = {name: value for name, value in vars(loader).items() if name != "_iterator"}
        changes = {
            name: value for name, value in settings.items() if value is not self._settings.get(name, END)
        }
        self._settings = settings
        if self._counts and "collate_fn" in changes:
            changes["collate_fn"] = Counting(loader.collate_fn)
        vars(self._source).update(changes)
        if self._sharing.shared_rng or self._resized is not None:
            batches: Any = samplers_of(loader)[0] if self._resized is None else self._resized
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            vars(self._source)[name] = (
                RankBatches(batches, self._sharing) if self._sharing.shared_rng else batches
            )

    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None:
        self._is_fetching = False
        if self.is_one_shot and self._batches is not None:  # It cannot start again, and need not.
            self._put_back = saved is not None and (saved["put_back"] or saved["count"] < self._batches.count)
            return
        self._passes.origin = saved["origin"] if saved else self._passes.origin
        earlier_sizes = saved["earlier_sizes"] if saved else []
        if saved and "batch size" in changes:
            saved = rewound(saved, saved["count"] - saved["put_back"]) | {"put_back": False}
            if self._can_resize():
                ranks = self._sharing.size if self._sharing.shared_rng else 1
                earlier_sizes = add_size(earlier_sizes, saved["count"] * ranks, changes["batch size"][0])
            else:
                saved = self._at_nearest_batch(saved, *changes["batch size"])
        self._use_sizes(earlier_sizes)
        self._replay(Fresh(self._begin), saved)

    def _can_resize(self) -> bool:
        if not isinstance(self.user_loader, DataLoader):
            return False
        batches = self.user_loader.batch_sampler
        is_stream = isinstance(self.user_loader.dataset, IterableDataset)
        return is_plain_batching(batches) or (is_stream and isinstance(batches, BatchSampler))

    def _at_nearest_batch(self, saved: dict[str, Any], then: int | None, now: int | None) -> dict[str, Any]:
        """Where Treadle cannot set the sizes of batches, it skips those that hold only used samples."""
        count, repeated = divmod(saved["count"] * then, now) if then and now else (saved["count"], 1)
        if repeated:
            self.differences.append(f"its batch size was {then} and is {now}, so some samples may come twice")
        return rewound(saved, count) | {"digests": {}}

    def _use_sizes(self, earlier_sizes: EarlierSizes) -> None:
        if self._resized is None and not earlier_sizes:
            return
        if self._resized is None:
            self._resized = Resized(self.user_loader.batch_sampler, earlier_sizes)
        self._resized.earlier = earlier_sizes  # The same object, since persistent workers' iterator holds it.
        self._measure()
        if isinstance(self.user_loader.dataset, IterableDataset) and self.length:
            self.length = share_of(self._resized.count_batches(len(self.user_loader.dataset)), self._sharing)  # type: ignore[arg-type]

    def _begin(self) -> Iterator[Any]:
        batches = self._passes.begin(self.epoch)
        if self._may_be_unfinished:
            batches = self._or_next_pass(batches)
        self._may_be_unfinished = isinstance(self.user_loader, Iterator) and self.length is not None
        return self._up_to_length(batches, itemgetter(1) if self._counts else None)

    def _replay(self, batches: Any, saved: dict[str, Any] | None) -> None:
        """Begin to iterate, and run up to the saved position. The batches must be those that were seen."""
        self._batches = Replayable(batches, saved["start"] if saved else None)
        self._digests, self._put_back, self._items = {}, False, 0
        # What reads the model gives other batches in a replay, and yet the right ones after it.
        is_independent = not (self.is_one_shot or any(map(is_model, self._memory.parts.values())))
        self._next_digest = 1 if is_independent else math.inf
        if saved is None:
            return
        self._batches.catch_up(saved, self._see)
        self._put_back = saved["put_back"]
        if self.differences:
            return
        if self._latest is END and saved["count"] and not saved["has_ended"]:
            self.differences.append("it ends before the position at which the run stopped")
        elif any(self._digests.get(number, then) != then for number, then in saved["digests"].items()):
            self.differences.append("the order or the contents of its batches have changed")
        elif saved["items"] not in (None, self._items) and self._resized is not None:
            self.differences.append(
                "a worker had run out at the old batch size, so other samples are skipped"
            )

    def _see(self, number: int, batch: Any) -> None:
        self._latest = batch
        if self._counts and batch is not END:
            self._items += batch[1]
        if number >= self._next_digest and batch is not END:
            # Those of the batches 1, 2, 4, ... are kept, and the latest.
            self._digests = {at: value for at, value in self._digests.items() if at.bit_count() == 1}
            self._digests[number] = digest(batch)
            self._next_digest = number + min(number, _DIGEST_EVERY)

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        assert self._batches is not None
        if not self._put_back:
            self._is_fetching = True
            batch = self._batches.next()
            self._see(self._batches.count, batch)
        batch, self._put_back, self._is_fetching = self._latest, False, False
        if batch is END:
            return None
        return (batch[0], batch[2]) if self._counts else (batch, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        if not self.is_one_shot:
            self._batches, self._latest = None, END
            self._passes.end(for_good)
            if self._resized is not None:
                self._resized.earlier = []

    def _is_ahead(self) -> bool:
        return self._is_fetching or self._is_rng_rewound

    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]:
        assert self._batches is not None
        place, put_back = self._batches.position_state(), put_back or self._put_back
        if put_back and self._is_rng_rewound:
            place, put_back = rewound(place, place["count"] - 1), False
        return place | {
            "put_back": put_back,  # The replay's last batch is the next to run.
            "has_ended": self._latest is END,
            "origin": self._passes.origin,
            "digests": self._digests,
            "items": None if put_back or self._is_rng_rewound else self._items,
            "earlier_sizes": [] if self._resized is None else self._resized.earlier,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        self._follow_loader()
        super().load_state_dict(state)

    def _carried(self) -> Any:
        """For a generator that spans epochs, this includes how far it has come."""
        spans_epochs = (
            self.is_one_shot and self._batches is not None and not (self.is_open or self._is_opening)
        )
        return self._passes.state_dict(), self._place(False, True) if spans_epochs else None

    def _load_carried(self, carried: Any) -> None:
        passes, spent = carried
        self._passes.load_state_dict(passes)
        if spent and self.is_one_shot and self._batches is None:
            self._replay(self.user_loader, spent)


class StatefulLoader(IteratedLoader):
    """A loader with `state_dict` and `load_state_dict`, such as torchdata's."""

    def __init__(self, loader: Any) -> None:
        self._source, self._passes = loader, LoaderWorkers(loader)
        self._batches: Iterator[Any] = iter(())
        self._streams_at_start: rng.RNGState = {}
        self._has_ended = self._is_fetching = False
        self._loaded: dict[str, Any] | None = None  # The state from which this pass began, after a resume.
        self._count = 0  # The batches since then, or since the epoch began.
        self._sampler_check: SamplerCheck | None = None
        self._done_at_load = 0  # How much of the stated length had come.
        self._left_off: dict[str, Any] | None = None  # The loader's state after the epoch before a resume.
        super().__init__(loader, [loader, *_orderers_within(loader)])

    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None:
        self._has_ended = bool(saved and saved["has_ended"])
        self._streams_at_start = saved["streams"] if saved else rng.capture(rng.HOST_RNGS)
        self._loaded, self._count, self._is_fetching = saved and saved["loader"], 0, False
        self._done_at_load = saved["done"] if saved else 0
        self._sampler_check = None if self._loaded else SamplerCheck(self.user_loader, self._memory)
        left_off, self._left_off = self._left_off, None
        if saved is None:
            self._batches = self._up_to_length(self._begin_epoch(left_off), None)
            return
        with rng.preserved():  # A sampler without a state of its own draws its order again.
            rng.restore(self._streams_at_start)
            self._batches = self._up_to_length(self._begin_again(left_off), None)
            if "batch size" in changes:
                self._follow_batch_size(saved, *changes["batch size"])
            if isinstance(self._batches, UpToLength):
                self._batches.done = self._done_at_load
            self._count = sum(1 for _ in islice(self._batches, saved["skip"]))

    def _begin_again(self, left_off: dict[str, Any] | None) -> Iterator[Any]:
        if self._loaded is None:
            return self._begin_epoch(left_off)
        self.user_loader.load_state_dict(deep_copy(self._loaded))
        return iter(()) if self._has_ended else self._passes.begin(self.epoch)

    def _follow_batch_size(self, saved: dict[str, Any], then: int | None, now: int | None) -> None:
        """torchdata counts samples, except that it skips batches of an iterable dataset without a state."""
        dataset = getattr(self.user_loader, "dataset", None)
        if saved["skip"] or (isinstance(dataset, IterableDataset) and not has_state(dataset)):
            self.differences.append(f"its batch size was {then} and is {now}, and it counts in batches")
        if then and now and isinstance(self._batches, UpToLength) and self._batches.counts_batches:
            done, self._done_at_load = self._done_at_load, self._done_at_load * then // now
            self.length = self.length and self.length + done - self._done_at_load

    def _begin_epoch(self, left_off: dict[str, Any] | None) -> Iterator[Any]:
        if left_off is not None:
            self._keeper.load_state_dict(left_off)
        # The epoch before the resume was a pass too: it took up a loaded state, and started the workers.
        if left_off is not None or self._passes.lacks_warm_workers:
            self._passes.begin(self.epoch, counts=False)
            self._undo_draws()
        batches = self._passes.begin(self.epoch)
        # Given the state of an epoch's end, some loaders begin the next one and others give nothing.
        return batches if left_off is None else self._or_next_pass(batches, self._undo_draws)

    def _undo_draws(self) -> None:
        rng.restore(self._streams_at_start)
        restore_generators(self.generators, self._at_start["memory"]["generators"])

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        self._is_fetching = True
        batch = next(self._batches, END)
        self._has_ended, self._is_fetching, self._count = batch is END, False, self._count + 1
        if self._sampler_check is not None:
            self._sampler_check.note_fetch()
        return None if self._has_ended else (batch, None)

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        super().close()
        self._batches = iter(())
        self._passes.end(for_good)
        if self._loaded is not None:
            forget_loaded_positions(self._memory.parts.values())

    def _is_ahead(self) -> bool:
        return True  # The loader's own state stands for that of its parts.

    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]:
        place = {"streams": self._streams_at_start, "has_ended": self._has_ended}
        waits_for_workers = isinstance(self.user_loader, DataLoader) and self.user_loader.num_workers > 0
        is_too_far = put_back or (self._is_fetching and not waits_for_workers)
        if is_too_far or (self._sampler_check is not None and self._sampler_check.needs_replay()):
            # The loader's own state will not do, so a resume starts from an earlier one and skips batches.
            return place | {
                "loader": self._loaded,
                "skip": self._count - put_back,
                "done": self._done_at_load,
            }
        done = self._batches.done if isinstance(self._batches, UpToLength) else 0
        return place | {"loader": deep_copy(self.user_loader.state_dict()), "skip": 0, "done": done}

    @property
    def _keeper(self) -> Any:
        """What holds state between epochs. That of torchdata's loader is only a place within one."""
        return self.user_loader.dataset if isinstance(self.user_loader, DataLoader) else self.user_loader

    def _carried(self) -> Any:
        keeper = self._keeper
        is_between_passes = self._has_ended or (self.length is None and keeper is self.user_loader)
        is_here = keeper is self.user_loader or not self.user_loader.num_workers
        is_kept = has_state(keeper) and not is_hf_stream(keeper)
        if self._left_off is None and is_between_passes and is_here and is_kept:
            return self._passes.state_dict(), deep_copy(keeper.state_dict())
        return self._passes.state_dict(), self._left_off

    def _load_carried(self, carried: Any) -> None:
        passes, left_off = carried
        self._left_off = None if is_hf_stream(self._keeper) else left_off
        self._passes.load_state_dict(passes)


def _orderers_within(loader: Any) -> list[Any]:
    """A DataLoader's iterable dataset, or else its samplers."""
    if not isinstance(loader, DataLoader):
        return []
    return [loader.dataset] if isinstance(loader.dataset, IterableDataset) else samplers_of(loader)
