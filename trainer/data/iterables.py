"""Runs loaders that can only be iterated: generators, iterable datasets and other libraries' loaders.

A `ReplayedLoader` resumes by running the epoch again up to the saved position. A loader with a `state_dict`
of its own needs no replay: see `stateful.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, NotRequired, TypedDict

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..utils.errors import bad_input
from ..utils.torch_private import LOADER_ITERATOR, copy_loader
from .batches import Counted, CountingCollate, leading_size
from .components import is_model, length_or_none
from .epoch_indices import (
    EarlierSizes,
    ResizedBatches,
    add_size,
    is_map_style,
    is_torch_batch_sampler,
    iterates_as_torch_does,
    samplers_of,
)
from .index_shard import IndexShard
from .iterators import END, FromFunction, Replayable, ReplayPosition, UpToLength, rewound
from .resumable import Fetched, ResumableLoader, ResumableState
from .sharding import DataSharding, ShardState, StreamShard, batches_used, handed_over, new_shard_state
from .signature import Changes, Signature, content_digests, digest
from .workers import LoaderWorkers, WorkersState

_DIGEST_EVERY = 256  # The most batches between two that `ReplayedLoader` digests.


class Carried(TypedDict):
    """What an `IteratedLoader` keeps from one epoch to the next."""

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

    def _with_left_off(self, left_off: Any) -> Carried:
        return {
            "workers": self._workers.state_dict(),
            "left_off": left_off,
            "is_shared": self._stream.is_shared,
        }

    def _load_carried_state(self, carried: Carried) -> None:
        self._workers.load_state_dict(carried["workers"])
        if self._stream.compares:
            self._stream.set_shared(carried.get("is_shared", False))

    def _carried_for_new_ranks(self, old: list[Carried]) -> Carried:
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

    def _carried_for_new_ranks(self, old: list[Carried]) -> Carried:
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

    def _carried_state(self) -> Carried:
        is_between_epochs = not (self.is_open or self._is_opening)
        spans_epochs = self.is_one_shot and self._batches is not None and is_between_epochs
        left_off = self._progress(put_back=False, is_brief=True) if spans_epochs else None
        return self._with_left_off(left_off)

    def _load_carried_state(self, carried: Carried) -> None:
        super()._load_carried_state(carried)
        if carried["left_off"] and self.is_one_shot and self._batches is None:
            self._replay(carried["left_off"])
