"""One loader as the loops use it: with its limit, its count of batches, and a length that all ranks share."""

import math
from typing import Any, NamedTuple, TypedDict

from .. import rng
from ..distributed.strategy import Strategy
from ..utils.errors import bad_input
from ..utils.messages import warn
from .generators import generator_states, restore_generators
from .plain_values import is_same
from .resumable import Fetched, Position, ResumableLoader, ResumableState


class _SavedPosition(TypedDict):
    batches_run: int
    loader: Position


class LimitedState(TypedDict):
    """What `LimitedLoader.state_dict` returns."""

    kind: Any
    loader: ResumableState
    position: _SavedPosition | None  # `None` between epochs.


class _RandomState(NamedTuple):
    global_rng: rng.RNGState
    generators: dict[str, Any]


class LimitedLoader:
    """Gives a `ResumableLoader`'s batches, up to `limit_*_batches`.

    The loop adds one to `position` once a batch has run. A batch that was fetched and not yet counted, or
    that is still being fetched, comes again after a resume. So a checkpoint can be saved at any moment.

    Args:
        limit: A number of batches, or as a float a fraction of them.
        name: The stage's short name in arguments and hooks: `"train"`, `"val"`, `"test"` or `"predict"`.
    """

    def __init__(self, resumable: ResumableLoader, limit: int | float, name: str, strategy: Strategy) -> None:
        self.resumable = resumable
        self.position = 0
        """How many of this epoch's batches have run. It is the same on all ranks."""
        self.skipped = 0
        """How many of this epoch's batches were `None`."""
        self.length: int | float = math.inf
        """The batches in an epoch of the longest rank's loader, within the limit. Infinite if unknown."""
        self.last_position: int | float = math.inf
        """The position of the batch that is certain to be the epoch's last. Infinite if there is none."""
        self.needs_rank_comparison = False
        """Whether the ranks have yet to compare their first batches since `open`."""
        self.is_waiting = False
        """Whether `open` or `next` is waiting for the user's loader. A signal may then save the run."""
        self._name = name
        self._strategy = strategy
        self._given_limit = limit
        self._max_batches: int | float = math.inf  # The given limit, in batches.
        self._open_limit: int | float = math.inf  # The same, lowered to the latest `open`'s `at_most`.
        self._fetched_at = -1  # The latest batch's position. It equals `position` until the loop counts it.
        self._fetches_to_watch: int | float = 0  # How many more fetches capture the RNG state first.
        self._rng_before_wait: _RandomState | None = None
        self._loaded_position: _SavedPosition | None = None
        self._bookmark: _SavedPosition | None = None
        self._sync_length()

    def measure(self) -> None:
        """Ask the loader for its length again, between epochs. All ranks must call it."""
        self.resumable.measure()
        self._sync_length()

    def _sync_length(self) -> int | float:
        """Set the lengths from the longest of the ranks' loaders, and return that one's own length."""
        found = self._strategy.gather_objects((self.resumable.length, self.resumable.is_length_exact))
        longest = max(math.inf if length is None else length for length, _ in found)
        is_exact = all(exact for _, exact in found)
        self._max_batches = self._limit_in_batches(longest)
        self.length = min(longest, self._max_batches)
        self.last_position = (self.length if is_exact else self._max_batches) - 1
        return longest

    def _limit_in_batches(self, length: int | float) -> int | float:
        limit = self._given_limit
        if isinstance(limit, int):
            return limit
        if limit == 1:
            return math.inf
        if length == math.inf:
            problem = f"limit_{self._name}_batches={limit} is a fraction, but the loader has no length."
            raise bad_input(ValueError(f"{problem} Give a number of batches."))
        return int(length * limit)

    def open(self, epoch: int, at_most: int | float = math.inf) -> None:
        """Begin an epoch, or go on from the position that was loaded. All ranks must call it.

        It comes after the epoch's start hooks, which may have changed the data, and reads the length anew.
        """
        saved, may_draw = self._loaded_position, self.resumable.may_draw
        self.position = saved["batches_run"] if saved else 0
        self.skipped = 0
        self.needs_rank_comparison = self._strategy.world_size > 1
        self._fetched_at = -1
        self._fetches_to_watch = 2 if may_draw else 0
        self._rng_before_wait = self._random_state() if may_draw and not saved else None
        self.is_waiting = True
        try:
            self.resumable.open(epoch, saved["loader"] if saved else None)
        finally:
            self.is_waiting = False
        self._loaded_position = self._rng_before_wait = None
        if self.resumable.differences and (saved or self._name == "train"):
            warn(
                f"The resume is not exact. The {self._name} loader differs from the stopped run's: "
                f"{'; '.join(self.resumable.differences)}. If that is not meant, make the data the same in "
                "each run, or give the sampler or dataset a state_dict and a load_state_dict."
            )
        length = self._sync_length()
        self._open_limit = min(self._max_batches, at_most)
        if self._max_batches == 0 < length and isinstance(self._given_limit, float) and self._given_limit:
            problem = (
                f"limit_{self._name}_batches={self._given_limit} of {length} batches is no batch at all."
            )
            raise bad_input(ValueError(f"{problem} Give at least {1 / length:.3g}."))

    def next(self) -> Fetched | None:
        """This rank's next batch, or `None` if it has no more."""
        position = self.position
        if position >= self._open_limit:
            return None
        is_watched = self._fetches_to_watch
        if is_watched:
            self._rng_before_wait = self._random_state()
        self.is_waiting = position <= self.last_position
        try:
            fetched = self.resumable.next()
            if fetched is not None:
                self._fetched_at = position
        finally:
            self.is_waiting = False
        if is_watched:
            self._end_watched_fetch()
        return fetched

    @property
    def draws_in_each_fetch(self) -> bool:
        """Whether this epoch's fetches have been seen to draw random numbers, as augmentations do."""
        return self._fetches_to_watch == math.inf

    def _random_state(self) -> _RandomState:
        return _RandomState(rng.capture(rng.HOST_RNGS), generator_states(self.resumable.generators))

    def _end_watched_fetch(self) -> None:
        """Decide whether later fetches must capture the RNG state, which is too slow to do needlessly.

        Any loader's first fetch may shuffle. If the second draws too, every fetch is taken to draw.
        """
        if self._fetches_to_watch == 1 and (before := self._rng_before_wait) is not None:
            after = self._random_state()
            if after.global_rng != before.global_rng or not is_same(after.generators, before.generators):
                self._fetches_to_watch = math.inf
        self._fetches_to_watch -= 1
        self._rng_before_wait = None

    def restore_rng_before_wait(self) -> None:
        """Undo the random draws of a call of `open` or `next` that is blocked or has failed."""
        if self._rng_before_wait is not None:
            rng.restore(self._rng_before_wait.global_rng)
            restore_generators(self.resumable.generators, self._rng_before_wait.generators)
            self.resumable.note_rng_rewound()

    def close(self, final: bool = False) -> None:
        """End the epoch and release its workers. Persistent workers are released only if this is `final`."""
        self._loaded_position = self._bookmark = None
        self.resumable.close(final)

    def bookmark(self, on: bool) -> None:
        """Set or clear a bookmark at the present position. While it is set, `state_dict` saves that one."""
        self._bookmark = self._position_state(is_brief=True) if on else None

    def empty_error(self, epoch: int) -> ValueError:
        """The error that the loop raises for an epoch without a batch."""
        if self.skipped:
            message = (
                f"Every batch of the {self._name} loader was None in epoch {epoch}. Check that its "
                "collate_fn returns the batch."
            )
        elif self.resumable.is_one_shot:
            message = (
                f"The {self._name} data is an iterator that is empty or used up, so epoch {epoch} has no "
                "batches. Pass something that can be iterated again: a list, a DataLoader, "
                "or an object with __iter__."
            )
        else:
            message = (
                f"The {self._name} loader is empty: it gave no batches in epoch {epoch}. Check that its "
                "dataset has samples, can be iterated more than once and, with drop_last=True, fills at "
                "least one batch on every rank."
            )
        return bad_input(ValueError(message))

    def _position_state(self, is_brief: bool = False) -> _SavedPosition:
        is_uncounted = self._fetched_at == self.position
        return {"batches_run": self.position, "loader": self.resumable.position_state(is_uncounted, is_brief)}

    def state_dict(self) -> LimitedState:
        """The loader's state, with its position if an epoch is open or is about to be resumed."""
        position = self._bookmark
        if position is None:
            position = self._position_state() if self.resumable.is_open else self._loaded_position
        return {"kind": self.resumable.kind, "loader": self.resumable.state_dict(), "position": position}

    def changes_since(self, state: LimitedState) -> list[str]:
        """The reasons, if any, why `state` cannot be loaded into this loader.

        Other sizes are a reason only in evaluation, which starts again. Training goes on with them.
        """
        if not self.resumable.has_kind(state["kind"]):
            return [f"the {self._name} loader is of another kind, or is made of other loaders"]
        changes = {} if self._name == "train" else self.resumable.changed_sizes(state["loader"])
        return [f"the {self._name} {name} was {then} and is {now}" for name, (then, now) in changes.items()]

    def state_for_new_ranks(self, states: list[LimitedState]) -> LimitedState:
        """The state with which this rank takes over from another number of ranks, given each one's."""
        saved = [state["position"] for state in states if state["position"]]
        position = None
        if len(saved) == len(states):
            within = self.resumable.position_for_new_ranks([one["loader"] for one in saved])
            position = _SavedPosition(batches_run=max(one["batches_run"] for one in saved), loader=within)
        loader = self.resumable.state_for_new_ranks([state["loader"] for state in states])
        return {"kind": states[0]["kind"], "loader": loader, "position": position}

    @property
    def has_loaded_position(self) -> bool:
        """Whether the next `open` goes on within an epoch."""
        return self._loaded_position is not None

    def load_state_dict(self, state: LimitedState) -> None:
        """Load what `state_dict` returned. The next `open` goes to the saved position."""
        self.resumable.load_state_dict(state["loader"])
        self._loaded_position = saved = state["position"]
        self.position = saved["batches_run"] if saved else 0
