"""The base class of the wrappers that run one loader and can resume it, and its simplest subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

from ..rng import RNGState
from .counters import Counters, CounterTracker
from .epoch_indices import is_map_style
from .generators import generator_states
from .loader_state import LoaderState, Snapshot
from .plain_values import is_scalar
from .set_epoch import EpochState, call_set_epoch, epoch_states, load_epoch_states, note_users_calls
from .sharding import UNSHARDED, DataSharding, ListShard, ShardState, handed_over
from .signature import (
    CONTENTS,
    Changes,
    Signature,
    SignatureState,
    SignatureTracker,
    describe_changes,
    digest,
)

Fetched = tuple[Any, int | None]
"""A batch, and its number of samples if the loader knows that."""


class EpochStart(TypedDict):
    """Everything that decides the batches of an epoch, as it was when the epoch began."""

    snapshot: Snapshot
    epochs: dict[str, EpochState] | None  # `None` if the datasets' `set_epoch` must not be called.
    shared_rng: RNGState | None
    carried: Any  # What the subclass's `_carried_state` returned.


class ResumableState(EpochStart):
    """What `ResumableLoader.state_dict` returns."""

    datasets: dict[str, Any]
    signature: SignatureState
    counters: NotRequired[Counters]
    has_all_data: NotRequired[bool]


class Position(TypedDict):
    """What `ResumableLoader.position_state` returns."""

    progress: Any  # What the subclass's `_progress` returned.
    generators: dict[str, Any]
    snapshot: Snapshot | None  # `None` if the samplers are ahead of the position, or there was no time.


class ResumableLoader(ABC):
    """Runs one of the user's loaders epoch after epoch, and can go on from the middle of an epoch.

    An epoch is `set_epoch`, the user's start hooks, `open`, `next` for each batch, and `close`.

    A resume needs two things. `state_dict` holds the loader's state at the start of the epoch, and
    `position_state` says how far the epoch has come. The first goes to `load_state_dict` and the second to
    `open`, which begins the same epoch again and moves to that position, in a way that the subclass chooses.

    Args:
        known_samplers: See `LoaderState`.
    """

    kind: Any
    """Names the layout of the subclass's state. It is stored in checkpoints, so it must never change."""
    length: int | None = None
    """The steps in an epoch, if the loader states that. This rank may have no batch for the last."""
    undivided_length: int | None = None
    """The batches of all ranks together, if Treadle divides them by their indices."""
    is_length_exact = False
    is_one_shot = False
    """Whether the loader is an iterator, such as a generator, which cannot start again."""
    may_draw = True
    """Whether opening the loader or fetching from it may draw random numbers."""
    indices: Any = None
    """The dataset's indices of the latest batch, if it has any."""
    is_reordered = False
    """Whether `collate_fn` has put that batch's rows in another order than its indices."""

    def __init__(
        self, loader: Any, known_samplers: Sequence[object] = (), sharding: DataSharding = UNSHARDED
    ) -> None:
        self.user_loader = loader
        self.epoch = 0
        self.is_open = False
        self.is_stream = not is_map_style(loader)
        """Whether the samples have no other position than the order in which they come."""
        self.differences: list[str] = []
        """Why the latest `open` could not go on exactly as the stopped run would have, in words."""
        self._sharding = sharding
        self._loader_state = LoaderState(loader, known_samplers)
        self._epoch_start: EpochStart
        self._is_opening = False
        self._has_opened = False
        self._is_cycling = False
        self._is_replay_exact = True
        self._is_rng_rewound = False
        self._sets_epoch_of_datasets = True  # False only for the rest of an epoch from a format 1 checkpoint.
        self._loaded_dataset_states: dict[str, Any] = {}
        self._iterators_at_load: dict[str, Iterator[Any]] = {}
        self._counters = CounterTracker()
        self._measure()
        self._signatures = SignatureTracker(self._read_signature())

    @property
    def generators(self) -> dict[str, Any]:
        """The generators within the loader, by path."""
        return self._loader_state.generators

    def measure(self) -> None:
        """Ask the loader for its length again. An open epoch keeps the length that it has."""
        if not self.is_open:
            self._measure()

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers and datasets which epoch comes. Called before the epoch's start hooks."""
        self._loader_state.search()
        targets = self._set_epoch_targets()
        if not self._sets_epoch_of_datasets:
            targets = {path: target for path, target in targets.items() if path.endswith("sampler")}
        if targets:
            call_set_epoch(targets, epoch)
        self._signatures.note_before_hooks(self._read_signature())

    def _set_epoch_targets(self) -> dict[str, Any]:
        targets = self._loader_state.set_epoch_targets
        for name in ("batch_sampler", "sampler"):  # The search misses these if a wrapper has properties.
            sampler = getattr(self.user_loader, name, None)
            if hasattr(sampler, "set_epoch") and all(sampler is not found for found in targets.values()):
                targets = targets | {f".{name}": sampler}
        return targets

    def open(self, epoch: int, saved: Position | None = None) -> None:
        """Begin an epoch, or go on from what `position_state` returned. Called after the start hooks."""
        self.epoch = epoch
        self.is_open = False
        self._sets_epoch_of_datasets = True
        self._loader_state.search()
        note_users_calls(self._set_epoch_targets(), epoch)
        self._measure()
        changes = self._signatures.note_open(self._read_signature(), is_mid_epoch=saved is not None)
        self.differences = describe_changes(changes) if changes else []
        self._is_replay_exact = not changes
        self._is_rng_rewound = False
        self._is_opening = True
        if not self._repeats_order():
            self._epoch_start = self._capture_epoch_start()
        if saved is None:
            self._open(None, {})
            if not self.is_length_exact:  # A custom `__iter__` may have made generators.
                self._loader_state.search()
            if self._iterators_at_load and epoch:
                self._note_unsaved_iterators()
        else:
            self._open(saved["progress"], changes)
            # A replay runs no steps, and those may have changed a sampler, for example with their losses.
            if saved["snapshot"] and self._is_replay_exact:
                self._loader_state.restore(saved["snapshot"])
            self._loader_state.load_dataset_states(self._loaded_dataset_states)
            self._loader_state.restore_generators(saved["generators"])
        self._counters.note_open(self._loader_state.unsaved_counters(), reports=self._sharding.rank == 0)
        self.is_open = self._has_opened = True
        self._is_opening = False
        self._loaded_dataset_states = {}
        self._iterators_at_load = {}

    def cycle(self) -> None:
        """Start again within an epoch. Unlike `open`, a rank may do this without the others."""
        self.close()
        self._is_cycling = True
        self.open(self.epoch)
        self._is_cycling = False

    def _note_unsaved_iterators(self) -> None:
        """After a resume between epochs, name an iterator that goes on from one epoch to the next."""
        for name, iterator in self._loader_state.held_iterators().items():
            if iterator is self._iterators_at_load.get(name):
                self.differences.append(
                    f"its iterator `{name}` cannot be saved, and starts from its beginning"
                )
                return

    @abstractmethod
    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""

    def close(self, final: bool = False) -> None:
        """End the epoch and release its workers. Persistent workers are released only if this is `final`."""
        if self.is_open:
            self._counters.note_progress(self._loader_state.unsaved_counters())
        self.is_open = self._is_opening = False

    def note_rng_rewound(self) -> None:
        """Note that the latest fetch's random draws were undone, so that a resume must make them again."""
        self._is_rng_rewound = True

    def position_state(self, put_back: bool = False, is_brief: bool = False) -> Position:
        """The position in the open epoch. A fetch that has not returned does not count.

        Args:
            put_back: The latest batch that was returned does not count either, so a resume gives it again.
            is_brief: Leave out what is too costly to capture before every batch.
        """
        state = self._loader_state
        snapshot = None
        if not is_brief:
            state.search()
            if not put_back and not self._is_ahead_of_position():
                snapshot = state.without_constants(state.capture())
                snapshot["generators"] = {}
        generators = generator_states(state.generators)
        return {
            "generators": generators,
            "snapshot": snapshot,
            "progress": self._progress(put_back, is_brief),
        }

    def state_dict(self, is_brief: bool = False) -> ResumableState:
        """The loader's state at the start of the open epoch, or its present state between epochs."""
        is_mid_epoch = self.is_open or self._is_opening
        if not is_mid_epoch:
            self._loader_state.search()
        start = self._epoch_start if is_mid_epoch else self._capture_epoch_start()
        signature = None if is_brief else self._read_signature()
        counters = {} if is_brief else self._loader_state.unsaved_counters()
        if self.is_open:
            self._counters.note_progress(counters)
        return {
            **start,
            "snapshot": self._loader_state.without_constants(start["snapshot"]),
            "datasets": {} if is_brief else self._loader_state.dataset_states(),
            "signature": self._signatures.state_dict(signature, is_mid_epoch),
            "counters": self._counters.state_dict(counters),
            "has_all_data": self._has_all_data(),
        }

    def _capture_epoch_start(self) -> EpochStart:
        shared_rng = self._sharding.shared_rng
        return EpochStart(
            snapshot=self._loader_state.capture(),
            epochs=epoch_states(self._set_epoch_targets()) if self._sets_epoch_of_datasets else None,
            shared_rng=shared_rng.state if shared_rng else None,
            carried=self._carried_state(),
        )

    def load_state_dict(self, state: ResumableState) -> None:
        """Load what `state_dict` returned. Called before `open`."""
        self._loader_state.search()
        self._loaded_dataset_states = state["datasets"] or self._loaded_dataset_states
        self._loader_state.load_dataset_states(state["datasets"])
        keeps_indices = self._saved_indices_fit(self.changed_sizes(state))
        self._loader_state.restore(state["snapshot"], only_scalars=not keeps_indices)
        self._sets_epoch_of_datasets = state["epochs"] is not None
        load_epoch_states(self._set_epoch_targets(), state["epochs"] or {})
        if self._sharding.shared_rng and state["shared_rng"]:
            self._sharding.shared_rng.state = state["shared_rng"]
        self._load_carried_state(state["carried"])
        if not self.is_one_shot and not self._has_opened:
            self._iterators_at_load = self._loader_state.held_iterators()
        if not self._has_opened:  # A loader that this process has run still has its counters.
            self._counters.load_state_dict(state.get("counters", {}))
        self._signatures.load_state_dict(state["signature"], self._read_signature())

    def has_kind(self, kind: Any) -> bool:
        """Whether this loader can load the state of one with this `kind`. `None` means any single loader."""
        return kind in (None, self.kind)

    def changed_sizes(self, state: ResumableState) -> Changes:
        """The sizes in which the user has made this loader differ from the one that saved `state`."""
        return self._signatures.changed_sizes(state["signature"], self._read_signature())

    # A resume with another number of ranks. Both take one entry for each of the old ranks.

    def state_for_new_ranks(self, states: list[ResumableState]) -> ResumableState:
        """Rank 0's state, without what described only its own shard of the data."""
        state = states[0].copy()
        is_same_data = state.get("has_all_data", len(states) == 1) and self._has_all_data()
        for when in ("first", "latest"):
            signature = state["signature"][when]
            kept = signature.keys() - {"length"} if is_same_data else signature.keys() & {"batch size"}
            state["signature"] = {**state["signature"], when: {name: signature[name] for name in kept}}  # type: ignore[misc]
        if not is_same_data:
            counters = {
                key: value for key, value in state["snapshot"]["attributes"].items() if is_scalar(value)
            }
            state["snapshot"] = {**state["snapshot"], "attributes": counters, "orders": {}}
        state["carried"] = self._carried_for_new_ranks([one["carried"] for one in states])
        return state

    def position_for_new_ranks(self, positions: list[Position]) -> Position:
        """The position at which this rank begins to share the batches that the old ranks have left."""
        progress = self._progress_for_new_ranks([position["progress"] for position in positions])
        return Position(progress=progress, generators={}, snapshot=None)

    # What a subclass provides. The first two are called by `__init__` too.

    @abstractmethod
    def _measure(self) -> None:
        """Set `length`, and `is_length_exact` if that can change."""

    @abstractmethod
    def _read_signature(self) -> Signature:
        """The sizes and contents that must stay the same for a saved position to mean the same samples."""

    @abstractmethod
    def _open(self, progress: Any, changes: Changes) -> None:
        """Begin to iterate. If `progress` is not `None`, go to it, although the signature has `changes`."""

    @abstractmethod
    def _progress(self, put_back: bool, is_brief: bool) -> Any:
        """What `_open` needs to come this far again. The arguments are those of `position_state`."""

    @abstractmethod
    def _progress_for_new_ranks(self, old: list[Any]) -> Any:
        """See `position_for_new_ranks`. `old` holds what `_progress` returned on each of the old ranks."""

    def _carried_for_new_ranks(self, old: list[Any]) -> Any:
        """The same for what `_carried_state` returned."""
        return old[0]

    def _has_all_data(self) -> bool:
        """Whether the user's loader on this rank covers the whole epoch, and not just the rank's shard."""
        return self._sharding.world_size == 1 or self._sharding.divide

    def _repeats_order(self) -> bool:
        """Whether the cycle that begins has the previous one's order, so that a resume draws that again."""
        return False

    def _is_ahead_of_position(self) -> bool:
        """Whether the samplers have gone further than a replay up to the position would take them."""
        return self._is_rng_rewound

    def _saved_indices_fit(self, changes: Changes) -> bool:
        """Whether the lists of indices that the samplers saved still fit a loader with these changes."""
        return not changes or "batch size" in changes

    def _carried_state(self) -> Any:
        """The subclass's own state that lasts from one epoch to the next."""

    def _load_carried_state(self, carried: Any) -> None:
        """Load what `_carried_state` returned."""


class _SequenceProgress(TypedDict):
    consumed: int
    shard: ShardState | None


class SequenceLoader(ResumableLoader):
    """Runs a list, tuple or range of ready batches. In one process, its progress is just their count."""

    kind = "sequence"
    is_length_exact = True

    def __init__(self, batches: Sequence[Any], sharding: DataSharding) -> None:
        self.may_draw = type(batches) not in (list, tuple, range)  # A subclass's `__getitem__` might.
        self._batches = batches
        self._consumed = 0
        self._remaining: Iterator[int] = iter(())
        self._shard = ListShard(sharding)
        super().__init__((), (), replace(sharding, shared_rng=None))

    def _measure(self) -> None:
        self.undivided_length = len(self._batches) if self._shard.is_dealt else None
        self.length = self._shard.length(len(self._batches))

    def _read_signature(self) -> Signature:
        ends = [self._batches[0], self._batches[-1]] if self._batches else []
        length = len(range(self._sharding.rank % self._shard.size, len(self._batches), self._shard.size))
        return {"length": length, f"{CONTENTS} of the list": digest(ends, with_text=False)}

    def _open(self, progress: _SequenceProgress | int | None, changes: Changes) -> None:
        if not isinstance(progress, dict):
            progress = _SequenceProgress(consumed=progress or 0, shard=None)
        self._consumed = progress["consumed"]
        own = self._shard.begin(len(self._batches), progress["shard"])
        self._remaining = iter(own[self._consumed :])
        self._measure()

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        index = next(self._remaining, None)
        if index is None or index >= len(self._batches):  # A hook may have shortened the list.
            return None
        self._consumed += 1
        return self._batches[index], None

    def close(self, final: bool = False) -> None:
        """End the epoch."""
        super().close()
        self._shard.end()

    def _progress(self, put_back: bool, is_brief: bool) -> _SequenceProgress | int:
        consumed = self._consumed - put_back
        return consumed if self._shard.state is None else {"consumed": consumed, "shard": self._shard.state}

    def _progress_for_new_ranks(self, old: list[Any]) -> _SequenceProgress:
        state = old[0]["shard"] if isinstance(old[0], dict) else None
        consumed = [one["consumed"] if isinstance(one, dict) else one for one in old]
        return {"consumed": 0, "shard": handed_over(state, consumed)}
