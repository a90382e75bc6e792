"""Runs loaders that can only be iterated: generators, iterable datasets and other libraries' loaders.

A `StatefulLoader` resumes through the loader's own `state_dict`. A `ReplayedLoader` has none to use, so it
runs the epoch again up to the saved position.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, NotRequired, TypedDict

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .. import rng
from ..utils.copying import deep_copy
from ..utils.errors import bad_input
from ..utils.torch_private import LOADER_ITERATOR, copy_loader
from .batches import Counted, CountingCollate, leading_size
from .components import has_state, is_hf_stream, is_model, length_or_none, rewind_hf_streams
from .epoch_indices import (
    EarlierSizes,
    ResizedBatches,
    add_size,
    is_map_style,
    is_torch_batch_sampler,
    iterates_as_torch_does,
    samplers_of,
)
from .generators import restore_generators
from .index_shard import IndexShard
from .iterators import END, FromFunction, Replayable, ReplayPosition, UpToLength, rewound
from .loader_state import LoaderState
from .plain_values import is_same
from .resumable import Fetched, ResumableLoader, ResumableState
from .sharding import DataSharding, ShardState, StreamShard, batches_used, handed_over, new_shard_state
from .signature import Changes, Signature, content_digests, digest
from .workers import LoaderWorkers, WorkersState

_DIGEST_EVERY = 256  # The most batches between two that `ReplayedLoader` digests.


class _Carried(TypedDict):
    workers: WorkersState
    left_off: Any  # Where the previous epoch ended, if the next one goes on from there.
    is_shared: NotRequired[bool | None]  # `StreamShard.is_shared`.


class IteratedLoader(ResumableLoader):
    """The base of the two classes below. It finds a loader's length, and ends each epoch there.

    Args:
        iterated: What to iterate: the user's loader, or a copy of it.
    """

    def __init__(self, loader: Any, iterated: Any, sharding: DataSharding, by_index: bool = False) -> None:
        self._iterated = iterated
        self._stream = StreamShard(sharding, getattr(loader, "drop_last", False) is True, not by_index)
        self._stated_length: int | None = None  # Before `_stream` divides it.
        self._workers = LoaderWorkers(iterated)
        self._is_fetching = False
        known_samplers = [iterated]
        if isinstance(loader, DataLoader):
            known_samplers += samplers_of(loader) if is_map_style(loader) else [loader.dataset]
        super().__init__(loader, known_samplers, sharding)

    def _measure(self) -> None:
        self._stated_length = self._ask_length()
        self.length = self._stream.length(self._stated_length)

    def _ask_length(self) -> int | None:
        loader = self._iterated
        if not hasattr(type(loader), "__len__"):
            return None
        if isinstance(loader, DataLoader):  # Once asked for its length, it warns of every batch beyond that.
            loader = copy_loader(loader)
        if isinstance(getattr(loader, "dataset", None), IterableDataset):  # It has no sampler to disturb.
            return length_or_none(loader) or None
        return self._loader_state.ask_length(loader) or None

    def _ask_num_samples(self) -> int | None:
        """The samples that an iterable dataset states for an epoch, less those that `drop_last` drops."""
        loader, size = self.user_loader, self._batch_size
        if not isinstance(loader, DataLoader) or is_map_style(loader) or not size:
            return None
        if type(loader).__len__ is not DataLoader.__len__:
            return None
        samples = length_or_none(loader.dataset)
        return samples - samples % size if samples and loader.drop_last else samples

    @property
    def _batch_size(self) -> int | None:
        batch_sampler = getattr(self.user_loader, "batch_sampler", None)
        size = getattr(batch_sampler, "batch_size", None) or getattr(self.user_loader, "batch_size", None)
        return size if isinstance(size, int) else None

    @property
    def _has_workers(self) -> bool:
        return isinstance(self.user_loader, DataLoader) and self.user_loader.num_workers > 0

    def _read_signature(self) -> Signature:
        signature = {"batch size": self._batch_size, "length": self._stated_length}
        if isinstance(self.user_loader, DataLoader):
            signature["dataset length"] = length_or_none(self.user_loader.dataset)
        return signature | content_digests(self._loader_state.components)

    def _up_to_length(
        self, batches: Iterator[Any], count_samples: Callable[[Any], int] | None = None
    ) -> Iterator[Any]:
        """End `batches` at the stated length: in samples if possible, as each worker has a last batch."""
        if self._stated_length is None:
            return batches
        if (count_samples or self._has_workers) and (samples := self._ask_num_samples()):
            count_samples = count_samples or self._estimate_samples
            return UpToLength(batches, samples, self._ask_num_samples, self._loader_state, count_samples)
        return UpToLength(batches, self._stated_length, self._ask_length, self._loader_state)

    def _estimate_samples(self, batch: Any) -> int:
        """A number that is never more than the batch's samples, so that the epoch does not end early."""
        if isinstance(batch, Counted):
            return batch.num_items
        return min(leading_size(batch) or 1, self._batch_size or 1)

    def _iterate(self, is_counted: bool = True) -> Iterator[Any]:
        return self._workers.begin(self.epoch, is_counted)

    def _in_new_batches(self, state: ShardState | None, old_size: Any, size: Any) -> ShardState | None:
        """Count what earlier ranks have used in batches of the new size. A partly used one comes again."""
        if state is None or not (batches_used(state) and old_size and size):
            return state
        batches, repeated = divmod(batches_used(state) * old_size, size)
        if repeated:
            self.differences.append(
                f"its batch size was {old_size} and is {size}, so some samples come twice"
            )
        return {**state, "consumed": [[batches]], "rng_before_item": {}, "check": None}

    def _has_all_data(self) -> bool:
        is_own_stream = self._stream.compares and self._stream.is_shared is False
        return self._sharding.world_size == 1 or (self._sharding.divide and not is_own_stream)

    def _with_left_off(self, left_off: Any) -> _Carried:
        return {
            "workers": self._workers.state_dict(),
            "left_off": left_off,
            "is_shared": self._stream.is_shared,
        }

    def _load_carried_state(self, carried: _Carried) -> None:
        self._workers.load_state_dict(carried["workers"])
        if self._stream.compares:
            self._stream.set_shared(carried.get("is_shared", False))

    def _carried_for_new_ranks(self, old: list[_Carried]) -> _Carried:
        return {**old[0], "is_shared": None}

    def _restart_if_empty(
        self, batches: Iterator[Any], before_restart: Callable[[], None] | None = None
    ) -> Iterator[Any]:
        """Yield `batches`. If there are none, they were the end of the previous epoch, so iterate again."""
        batch = next(batches, END)
        if batch is END:
            if before_restart is not None:
                before_restart()
            batches = self._iterate()
            batch = next(batches, END)
        while batch is not END:
            yield batch
            batch = next(batches, END)


class _ReplayProgress(ReplayPosition):
    """How far a `ReplayedLoader` has come."""

    put_back: bool  # The replay's last batch is the next to run.
    pending: NotRequired[Any]  # That batch, if the loader holds the model, so that a replay gives another.
    has_ended: bool
    first_generator_state: bytes | None
    digests: dict[int, int]
    num_items: int | None
    earlier_sizes: EarlierSizes
    shard: NotRequired[ShardState | None]


@dataclass
class _RankSampler:
    """Stands in for a loader's sampler, and gives this rank's share of it while `shard` has an epoch open."""

    batches: Any
    shard: IndexShard

    def __iter__(self) -> Iterator[Any]:
        return self.shard.share(self.shard.order()) if self.shard.state else iter(self.batches)

    def __len__(self) -> int:
        return self.shard.length(len(self.batches)) or 0

    def __getattr__(self, name: str) -> Any:
        if name == "batches" or name.startswith("__"):  # Copying asks before `batches` is set.
            raise AttributeError(name)
        return getattr(self.batches, name)


class ReplayedLoader(IteratedLoader):
    """Runs any iterable. A resume runs it again, and checks digests of a few batches on the way."""

    kind = "replayed"

    def __init__(self, loader: Any, sharding: DataSharding) -> None:
        is_data_loader = isinstance(loader, DataLoader)
        self.is_one_shot = isinstance(loader, Iterator) and not isinstance(loader, Sized)
        # Whether the copy collates with `CountingCollate`.
        self._is_counted = (
            is_data_loader and loader.batch_sampler is not None and iterates_as_torch_does(loader)
        )
        self._copied_settings: dict[str, Any] = {}  # The user's loader's attributes, as the copy has them.
        self._resized: ResizedBatches | None = None
        self._batches: Replayable | None = None
        self._latest: Any = END
        self._put_back = False  # Whether `next` gives `_latest` again.
        self._may_be_unfinished = False  # An iterator that was left at its length has not seen its own end.
        self._digests: dict[int, int] = {}  # Of a few of the epoch's batches, by number.
        self._next_to_digest: int | float = 1
        self._num_items = 0  # How many items the epoch's batches were collated from, if they are counted.
        self._index_shard = IndexShard(loader, sharding) if is_map_style(loader) else None
        self._is_sampler_replaced = self._index_shard is not None and sharding.shared_rng is not None
        iterated = copy_loader(loader) if is_data_loader else loader
        super().__init__(loader, iterated, sharding, by_index=self._index_shard is not None)

    def _measure(self) -> None:
        self._update_copy()
        super()._measure()

    def _update_copy(self) -> None:
        """Give the DataLoader's copy what the user has set on the original since, such as a `collate_fn`."""
        loader = self.user_loader
        if self._iterated is loader:
            return
        settings = {name: value for name, value in vars(loader).items() if name != LOADER_ITERATOR}
        changes = {
            name: value
            for name, value in settings.items()
            if value is not self._copied_settings.get(name, END)
        }
        self._copied_settings = settings
        if self._is_counted and "collate_fn" in changes:
            changes["collate_fn"] = CountingCollate(loader.collate_fn)
        if self._is_sampler_replaced or self._resized is not None:
            batches = self._sampled_batches()
            if self._index_shard is not None and self._is_sampler_replaced:
                batches = _RankSampler(batches, self._index_shard)
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = batches
        vars(self._iterated).update(changes)

    def _sampled_batches(self) -> Any:
        return samplers_of(self.user_loader)[0] if self._resized is None else self._resized

    def _open(self, progress: _ReplayProgress | None, changes: Changes) -> None:
        self._is_fetching = False
        if self.is_one_shot and self._batches is not None:  # It cannot start again, and simply goes on.
            is_ahead = progress is not None and progress["count"] < self._batches.count
            self._put_back = is_ahead or (progress is not None and progress["put_back"])
            return
        if progress is not None:
            self._workers.first_generator_state = progress["first_generator_state"]
            if "batch size" in changes:
                progress = self._with_new_batch_size(progress, *changes["batch size"])
        self._use_sizes(progress["earlier_sizes"] if progress else [])
        self._replay(progress)

    def _own_batches(self, saved: ShardState | None) -> Iterable[Any]:
        """This rank's batches. A map-style loader is divided by index, unless one process began the epoch."""
        batches = FromFunction(self._begin)
        shard = self._index_shard
        if shard is not None and (saved["is_of_indices"] if saved else self._sharding.shared_rng):
            self._is_sampler_replaced = True
            self._update_copy()
            sampled = self._sampled_batches()
            length = self._loader_state.ask_length(sampled)
            if length:
                unlimited, limit = sampled, length
                sampled = FromFunction(lambda: islice(unlimited, limit))
            if self._is_cycling:
                shard.begin_cycle(sampled)
            else:
                shard.begin(sampled, saved, length, self._resized.earlier_sizes if self._resized else [])
            self.length = self._stated_length = shard.length(length)
            return batches
        if shard is not None:
            shard.is_dealt = False
            self._stated_length = self._ask_length()
        if saved is None and self._stream.is_shared is False:
            return batches
        own = self._stream.begin(batches, saved)
        self.length = self._stream.length(self._stated_length)
        return own

    def _check_sampler_is_used(self) -> None:
        shard = self._index_shard
        if shard is not None and shard.state and shard.size > 1 and not shard.has_dealt:
            raise bad_input(
                ValueError(
                    f"{type(self.user_loader).__name__}.__iter__ does not use the loader's sampler, so it "
                    "cannot be divided. Give each rank its own shard, and pass use_distributed_sampler=False."
                )
            )

    def _with_new_batch_size(self, saved: _ReplayProgress, old_size: Any, size: Any) -> _ReplayProgress:
        """The progress that passes the same samples as `saved`, now that the batch size is another."""
        saved = rewound(saved, saved["count"] - saved["put_back"])
        saved["put_back"] = False
        if self._can_resize_batches():
            shard = saved.get("shard")
            ranks = self._sharding.world_size if shard and shard["is_shared"] else 1
            total_batches = batches_used(shard) + saved["count"] * ranks
            return {**saved, "earlier_sizes": add_size(saved["earlier_sizes"], total_batches, old_size)}
        # Otherwise the replay passes those of the new batches that hold only used samples.
        count, repeated = (
            divmod(saved["count"] * old_size, size) if old_size and size else (saved["count"], 1)
        )
        if repeated:
            self.differences.append(
                f"its batch size was {old_size} and is {size}, so some samples may come twice"
            )
        shard = self._in_new_batches(saved.get("shard"), old_size, size)
        return {**rewound(saved, count), "digests": {}, "shard": shard}

    def _can_resize_batches(self) -> bool:
        if not isinstance(self.user_loader, DataLoader):
            return False
        batches = self.user_loader.batch_sampler
        is_streaming = isinstance(self.user_loader.dataset, IterableDataset)
        return is_torch_batch_sampler(batches) or (is_streaming and isinstance(batches, BatchSampler))

    def _use_sizes(self, earlier_sizes: EarlierSizes) -> None:
        """Have the epoch's first batches made at the sizes that they had before a resume."""
        if self._resized is not None:  # It must stay the same object: persistent workers' iterator holds it.
            self._resized.earlier_sizes = earlier_sizes
        elif earlier_sizes:
            self._resized = ResizedBatches(self.user_loader.batch_sampler, earlier_sizes)
        else:
            return
        self._measure()
        if self.length and not is_map_style(self.user_loader):
            self.length = self._stated_length = self._resized.count_batches(len(self.user_loader.dataset))

    def _begin(self) -> Iterator[Any]:
        batches = self._iterate()
        if self._may_be_unfinished:
            batches = self._restart_if_empty(batches)
        self._may_be_unfinished = isinstance(self.user_loader, Iterator) and self._stated_length is not None
        return self._up_to_length(batches, itemgetter(1) if self._is_counted else None)

    def _replay(self, saved: _ReplayProgress | None) -> None:
        """Begin to iterate, run up to the saved position, and note if the batches were not the same."""
        batches = self._own_batches(saved.get("shard") if saved else None)
        self._batches = Replayable(batches, saved["rng_at_iter"] if saved else None)
        self._put_back = False
        self._digests = {}
        self._num_items = 0
        # A loader that calls the model gives other batches in a replay, and yet the right ones after it.
        self._next_to_digest = math.inf if self._holds_model() or self.is_one_shot else 1
        if saved is None:
            return
        self._batches.catch_up(saved, self._note_batch)
        self._put_back = saved["put_back"]
        if self._put_back and saved.get("pending") is not None:
            self._latest = saved["pending"]
        if self.differences:
            return
        if self._latest is END and saved["count"] and not saved["has_ended"]:
            self.differences.append("it ends before the position at which the run stopped")
        elif any(self._digests.get(number, then) != then for number, then in saved["digests"].items()):
            self.differences.append("the order or the contents of its batches have changed")
        elif saved["num_items"] not in (None, self._num_items) and self._resized is not None:
            self.differences.append(
                "a worker had run out at the old batch size, so other samples are skipped"
            )

    def _holds_model(self) -> bool:
        return any(map(is_model, self._loader_state.components.values()))

    def _note_batch(self, number: int, batch: Any) -> None:
        self._latest = batch
        if batch is END:
            return
        if self._is_counted:
            self._num_items += batch[1]
        if number == 1:
            self._check_sampler_is_used()
        if number >= self._next_to_digest:
            # The digests of the batches 1, 2, 4, ... are kept, and the latest one.
            self._digests = {at: value for at, value in self._digests.items() if at.bit_count() == 1}
            self._digests[number] = digest(batch)
            self._next_to_digest = number + min(number, _DIGEST_EVERY)

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        assert self._batches is not None
        if not self._put_back:
            self._is_fetching = True
            batch = self._batches.next()
            self._note_batch(self._batches.count, batch)
        batch = self._latest
        self._put_back = self._is_fetching = False
        if batch is END:
            return None
        return (batch[0], batch[2]) if self._is_counted else (batch, None)

    def close(self, final: bool = False) -> None:
        """End the epoch and release its workers. Persistent workers are released only if this is `final`."""
        super().close()
        if not self.is_one_shot:
            self._batches = None  # First, so that `end` drops the last reference to the iterator.
            self._latest = END
            self._stream.end()
            if self._index_shard is not None:
                self._index_shard.end()
            self._workers.end(final)
            if self._resized is not None:
                self._resized.earlier_sizes = []

    def _is_ahead_of_position(self) -> bool:
        return self._is_fetching or self._is_rng_rewound

    def _progress(self, put_back: bool, is_brief: bool) -> _ReplayProgress:
        assert self._batches is not None
        position = self._batches.position_state()
        put_back = put_back or self._put_back
        if put_back and self._is_rng_rewound:  # Then the batch is fetched anew, with its random draws.
            position = rewound(position, position["count"] - 1)
            put_back = False
        pending = self._latest if put_back and self._latest is not END and self._holds_model() else None
        return {
            **position,
            "put_back": put_back,
            "pending": tuple(pending) if isinstance(pending, Counted) else pending,  # As plain data.
            "has_ended": self._latest is END,
            "first_generator_state": self._workers.first_generator_state,
            "digests": self._digests,
            "num_items": None if put_back or self._is_rng_rewound else self._num_items,
            "earlier_sizes": [] if self._resized is None else self._resized.earlier_sizes,
            "shard": self._stream.state or (self._index_shard.state if self._index_shard else None),
        }

    def _progress_for_new_ranks(self, old: list[_ReplayProgress]) -> _ReplayProgress:
        first = old[0]
        state = first.get("shard")
        if state is None:  # One process drew from the global RNG.
            state = new_shard_state(False, [first["rng_at_iter"]])
            state["rng_before_item"] = first["rng_before_item"]
            state["check"] = (1, first["digests"][1]) if 1 in first["digests"] else None
        consumed = [max(0, one["count"] - one["put_back"] - one["has_ended"]) for one in old]
        return {
            **rewound(first, 0),
            "rng_at_iter": {},
            "put_back": False,
            "pending": None,
            "has_ended": False,
            "digests": {},
            "num_items": None,
            "shard": handed_over(state, consumed),
        }

    def _carried_for_new_ranks(self, old: list[_Carried]) -> _Carried:
        left_off = (
            self._progress_for_new_ranks([one["left_off"] for one in old]) if old[0]["left_off"] else None
        )
        return {**super()._carried_for_new_ranks(old), "left_off": left_off}

    def _repeats_order(self) -> bool:
        return self._is_cycling and self._index_shard is not None and self._index_shard.listed is not None

    def load_state_dict(self, state: ResumableState) -> None:
        """Load what `state_dict` returned. Called before `open`."""
        self._update_copy()
        super().load_state_dict(state)

    def _carried_state(self) -> _Carried:
        is_between_epochs = not (self.is_open or self._is_opening)
        spans_epochs = self.is_one_shot and self._batches is not None and is_between_epochs
        left_off = self._progress(put_back=False, is_brief=True) if spans_epochs else None
        return self._with_left_off(left_off)

    def _load_carried_state(self, carried: _Carried) -> None:
        super()._load_carried_state(carried)
        if carried["left_off"] and self.is_one_shot and self._batches is None:
            self._replay(carried["left_off"])


class _StatefulProgress(TypedDict):
    """How far a `StatefulLoader` has come."""

    loader: dict[str, Any] | None  # The loader's `state_dict`, or `None` for the epoch's start.
    done: int  # `UpToLength.done` at that point.
    skip: int  # The batches that have run since that point.
    has_ended: bool
    rng_at_start: rng.RNGState
    shard: NotRequired[ShardState | None]
    shared_rng: NotRequired[rng.RNGState]  # `StreamShard.rng_state` at the point of `loader`.
    count: NotRequired[int]  # All the batches that have run on this number of ranks.


class StatefulLoader(IteratedLoader):
    """Runs a loader that has `state_dict` and `load_state_dict`, such as torchdata's."""

    kind = "stateful"

    def __init__(self, loader: Any, sharding: DataSharding) -> None:
        self._batches: Iterator[Any] = iter(())
        self._undivided: Iterator[Any] = iter(())
        self._rng_at_start: rng.RNGState = {}
        self._has_ended = False
        self._sampler_check: _SamplerCheck | None = None
        self._loaded: dict[str, Any] | None = None  # The loader's state from which this epoch was resumed.
        self._done_at_load = self._count_at_load = 0
        self._shared_rng_at_load: rng.RNGState = {}
        self._count = 0  # The fetches since `_loaded`, or since the epoch began.
        self._left_off: dict[str, Any] | None = None  # The loaded state from the previous epoch's end.
        super().__init__(loader, loader, sharding)

    def _open(self, progress: _StatefulProgress | None, changes: Changes) -> None:
        self._has_ended = progress["has_ended"] if progress else False
        self._rng_at_start = progress["rng_at_start"] if progress else rng.capture(rng.HOST_RNGS)
        self._loaded = progress["loader"] if progress else None
        self._done_at_load = progress["done"] if progress else 0
        self._count = 0
        self._is_fetching = False
        self._sampler_check = None if self._loaded else _SamplerCheck(self.user_loader, self._loader_state)
        self._count_at_load = progress.get("count", progress["skip"]) - progress["skip"] if progress else 0
        self._shared_rng_at_load = progress.get("shared_rng", {}) if progress else {}
        if progress is None:
            self._begin_own_batches(None)
            return
        with rng.preserved():
            rng.restore(self._rng_at_start)  # A sampler without a state of its own draws its order again.
            shard = progress.get("shard")
            if "batch size" in changes:
                shard = self._in_new_batches(shard, *changes["batch size"])
            self._begin_own_batches(shard)
            if "batch size" in changes and (self._loaded or progress["skip"]):
                self._follow_batch_size(progress, *changes["batch size"])
            if isinstance(self._undivided, UpToLength) and self._loaded:
                self._undivided.done = self._done_at_load
            self._count = sum(1 for _ in islice(self._batches, progress["skip"]))

    def _begin_own_batches(self, saved: ShardState | None) -> None:
        def begin_undivided() -> Iterator[Any]:
            self._undivided = self._up_to_length(self._begin())
            return self._undivided

        rng_at_position = None if self._loaded is None else self._shared_rng_at_load
        self._batches = self._stream.begin(FromFunction(begin_undivided), saved, rng_at_position)
        self.length = self._stream.length(self._stated_length)

    def _begin(self) -> Iterator[Any]:
        left_off, self._left_off = self._left_off, None
        if self._loaded is not None:
            self.user_loader.load_state_dict(deep_copy(self._loaded))
            return iter(()) if self._has_ended else self._iterate()
        if left_off is not None:
            self._state_owner.load_state_dict(left_off)
        # Stand in for the stopped run's last epoch, which used up the loaded state and started the workers.
        if left_off is not None or self._workers.lacks_persistent_workers:
            self._iterate(is_counted=False)
            self._undo_draws()
        batches = self._iterate()
        # Given the state of an epoch's end, some loaders begin the next epoch and others give nothing.
        return batches if left_off is None else self._restart_if_empty(batches, self._undo_draws)

    def _iterate(self, is_counted: bool = True) -> Iterator[Any]:
        """Begin an iteration, in which torchdata's loader collates with `CountingCollate`."""
        loader = self.user_loader
        is_torchdata = isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith("torch")
        if not is_torchdata or loader.batch_sampler is None:
            return super()._iterate(is_counted)
        collate = loader.collate_fn
        loader.collate_fn = CountingCollate(collate)
        try:
            return super()._iterate(is_counted)
        finally:
            loader.collate_fn = collate

    def _undo_draws(self) -> None:
        rng.restore(self._rng_at_start)
        restore_generators(self.generators, self._epoch_start["snapshot"]["generators"])

    def _follow_batch_size(self, saved: _StatefulProgress, old_size: int | None, size: int | None) -> None:
        """torchdata counts samples, except that it skips batches of an iterable dataset without a state."""
        dataset = getattr(self.user_loader, "dataset", None)
        if saved["skip"] or (isinstance(dataset, IterableDataset) and not has_state(dataset)):
            self.differences.append(f"its batch size was {old_size} and is {size}, and it counts in batches")
        if (
            old_size
            and size
            and isinstance(self._undivided, UpToLength)
            and not self._undivided.count_samples
        ):
            self._done_at_load = saved["done"] * old_size // size
            if self.length:
                self.length += (saved["done"] - self._done_at_load) // self._stream.size

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        self._is_fetching = True
        batch = next(self._batches, END)
        self._has_ended = batch is END
        self._is_fetching = False
        self._count += 1
        if self._sampler_check is not None:
            self._sampler_check.note_fetch()
        if isinstance(batch, Counted):
            return batch.batch, batch.size
        return None if self._has_ended else (batch, None)

    def close(self, final: bool = False) -> None:
        """End the epoch and release its workers. Persistent workers are released only if this is `final`."""
        super().close()
        self._batches = self._undivided = iter(())  # So that `end` drops the last reference to the iterator.
        self._stream.end()
        self._workers.end(final)
        if self._loaded is not None:
            rewind_hf_streams(self._loader_state.components)

    def _is_ahead_of_position(self) -> bool:
        return True  # The loader's own state covers its samplers, so they need no snapshot.

    def _progress(self, put_back: bool, is_brief: bool) -> _StatefulProgress:
        is_too_far = put_back or self._stream.is_ahead or (self._is_fetching and not self._has_workers)
        if is_too_far or (self._sampler_check is not None and self._sampler_check.needs_replay()):
            # The present state is of no use, so a resume starts from an earlier one and skips batches.
            state, shared_rng = self._loaded, self._shared_rng_at_load
            done = self._done_at_load
            skip = self._count - put_back
        else:
            state, shared_rng = deep_copy(self.user_loader.state_dict()), self._stream.rng_state()
            done = self._undivided.done if isinstance(self._undivided, UpToLength) else 0
            skip = 0
        return _StatefulProgress(
            loader=state,
            done=done,
            skip=skip,
            has_ended=self._has_ended,
            rng_at_start=self._rng_at_start,
            shard=self._stream.state,
            shared_rng=shared_rng,
            count=self._count_at_load + self._count - put_back,
        )

    def _progress_for_new_ranks(self, old: list[_StatefulProgress]) -> _StatefulProgress:
        """The new ranks must compare their streams from the start, so they run up to the position again."""
        rng_at_start = old[0]["rng_at_start"]
        state = old[0].get("shard") or new_shard_state(False, [rng_at_start])
        consumed = [max(0, one.get("count", one["done"] + one["skip"]) - one["has_ended"]) for one in old]
        shard = handed_over(state, consumed)
        return {
            "loader": None,
            "done": 0,
            "skip": 0,
            "has_ended": False,
            "rng_at_start": rng_at_start,
            "shard": shard,
        }

    @property
    def _state_owner(self) -> Any:
        """What holds state between epochs. The state of torchdata's loader is only a position within one."""
        return self.user_loader.dataset if isinstance(self.user_loader, DataLoader) else self.user_loader

    def _carried_state(self) -> _Carried:
        owner, left_off = self._state_owner, self._left_off
        goes_on_from_here = self._has_ended or (self._stated_length is None and owner is self.user_loader)
        # With workers, it is their copies of the dataset that have advanced.
        has_usable_state = has_state(owner) and not is_hf_stream(owner) and not self._has_workers
        if left_off is None and goes_on_from_here and has_usable_state:
            left_off = deep_copy(owner.state_dict())
        return self._with_left_off(left_off)

    def _load_carried_state(self, carried: _Carried) -> None:
        self._left_off = None if is_hf_stream(self._state_owner) else carried["left_off"]
        super()._load_carried_state(carried)


class _SamplerCheck:
    """Finds out, during one epoch, whether torchdata's loader could resume its custom samplers.

    To resume, that loader loads a sampler's state and calls `iter` on it once more. This gives another order
    if `iter` itself shuffles or counts, unless the sampler's state holds its position.
    """

    def __init__(self, loader: Any, loader_state: LoaderState) -> None:
        samplers = samplers_of(loader) if is_map_style(loader) else []
        libraries = ("torch.", "torchdata.", "builtins")
        custom = [sampler for sampler in samplers if not type(sampler).__module__.startswith(libraries)]
        self._loader_state = loader_state
        self._is_stateful = any(map(has_state, custom))
        self._states_after_first_fetch: Any = None
        self._iter_has_effects = bool(custom) and not self._is_stateful and self._try_iter(custom[0])

    def _try_iter(self, sampler: Any) -> bool:
        """Call `iter` and undo it. Return whether it changed any state that its iterator does not save."""
        snapshot, rng_state = self._loader_state.capture(), rng.capture()
        saves_position = has_state(iter(sampler))
        is_unchanged = rng.capture() == rng_state and is_same(snapshot, self._loader_state.capture())
        self._loader_state.restore(snapshot)
        rng.restore(rng_state)
        return not (saves_position or is_unchanged)

    def note_fetch(self) -> None:
        """Called after each fetch."""
        if self._is_stateful and self._states_after_first_fetch is None:
            self._states_after_first_fetch = self._loader_state.sampler_states()

    def needs_replay(self) -> bool:
        """Whether a resume must run the epoch's batches again, instead of loading the loader's state."""
        if not self._is_stateful:
            return self._iter_has_effects
        # A state that has not changed since the first batch cannot hold the position.
        first = self._states_after_first_fetch
        return first is None or is_same(first, self._loader_state.sampler_states())
