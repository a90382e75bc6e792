"""Runs a loader that has a `state_dict` of its own, such as torchdata's, and resumes through that."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NotRequired, TypedDict

from torch.utils.data import DataLoader, IterableDataset

from .. import rng
from ..utils.copying import deep_copy
from .batches import Counted, CountingCollate
from .components import has_state, is_hf_stream, rewind_hf_streams
from .epoch_indices import (
    is_map_style,
    samplers_of,
)
from .generators import restore_generators
from .iterables import Carried, IteratedLoader
from .iterators import END, FromFunction, UpToLength
from .loader_state import LoaderState
from .plain_values import is_same
from .resumable import Fetched
from .sharding import DataSharding, ShardState, handed_over, new_shard_state
from .signature import Changes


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

    def _carried_state(self) -> Carried:
        owner, left_off = self._state_owner, self._left_off
        goes_on_from_here = self._has_ended or (self._stated_length is None and owner is self.user_loader)
        # With workers, it is their copies of the dataset that have advanced.
        has_usable_state = has_state(owner) and not is_hf_stream(owner) and not self._has_workers
        if left_off is None and goes_on_from_here and has_usable_state:
            left_off = deep_copy(owner.state_dict())
        return self._with_left_off(left_off)

    def _load_carried_state(self, carried: Carried) -> None:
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
