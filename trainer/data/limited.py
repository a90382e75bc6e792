"""One loader as the loops see it: limited, counted, and in step with the other processes."""

import math
from typing import Any

from ..distributed.strategy import Strategy
from ..utils import rng
from ..utils.messages import warn
from .attributes import is_same
from .combined import is_of_kind, kind_of
from .loader_state import generator_states, restore_generators
from .resumable import Fetched, ResumableLoader


class LimitedLoader:
    """A stream's batches, up to a limit.

    Args:
        stream: Where the batches come from.
        limit: A number of batches, or as a float a fraction of them.
        name: The stage's short name in arguments and hooks: `"train"`, `"val"`, `"test"` or `"predict"`.
        strategy: The processes that run these batches together.
    """

    def __init__(self, stream: ResumableLoader, limit: int | float, name: str, strategy: Strategy) -> None:
        self.resumable, self._name = stream, name
        self.position = 0
        """The number of this epoch's batches that have run, on whichever process."""
        self._strategy, self._given_limit = strategy, limit
        self.length: int | float = math.inf
        """The batches in an epoch, as far as the loader says."""
        self.limit = self.last_position = self._full_limit = self.length
        self._take_length()
        self.skipped = 0
        """How many of this epoch's batches were `None`."""
        self.is_fresh = False
        """Whether the processes have yet to compare their first batches since `open`."""
        self.is_waiting = False
        """Whether `open` or `next` is inside the loader, while the loop is between two batches."""
        self._rng_before_wait: tuple[rng.RNGState, dict[str, Any]] | None = None
        self._watched_fetches: int | float = 0  # How many more fetches note the RNG state first.
        self._fetched_at = -1  # The position of the latest batch. It equals `position` until that is counted.
        self._is_shared = strategy.world_size > 1
        self._saved: dict[str, Any] | None = None
        self._bookmark: dict[str, Any] | None = None

    def measure(self) -> None:
        """Ask the loader for its length again, between epochs. All ranks must call it."""
        self.resumable.measure()
        self._take_length()

    def _take_length(self) -> int | float:
        """Set the limit and the length from the longest of the ranks' loaders, and return its length."""
        found = self._strategy.gather_objects((self.resumable.length, self.resumable.is_length_exact))
        longest = max(math.inf if length is None else length for length, _ in found)
        self._full_limit = self._in_batches(longest)
        self.length = min(longest, self._full_limit)
        self.last_position = (self.length if all(exact for _, exact in found) else self._full_limit) - 1
        return longest

    def _in_batches(self, length: int | float) -> int | float:
        limit = self._given_limit
        if isinstance(limit, int) or limit == 1:
            return limit if isinstance(limit, int) else math.inf
        if length == math.inf:
            raise ValueError(
                f"limit_{self._name}_batches={limit} is a fraction, but the loader has no length. "
                "Give a number of batches."
            )
        return int(length * limit)

    def open(self, epoch: int, at_most: int | float = math.inf) -> None:
        """Begin an epoch, or go on from the position that was loaded. All ranks must call it.

        It comes after the epoch's start hooks, which may have changed the data, and reads the length anew.
        """
        saved = self._saved
        self.position, self.is_fresh = saved["position"] if saved else 0, self._is_shared
        self._rng_before_wait, self._watched_fetches = None if saved else self._rng_state(), 2
        self._fetched_at, self.skipped, self.is_waiting = -1, 0, True
        try:
            self.resumable.open(epoch, saved and saved["stream"])
        finally:
            self.is_waiting = False
        self._saved = self._rng_before_wait = None
        if self.resumable.differences and (saved or self._name == "train"):
            warn(
                f"The resume is not exact. The {self._name} loader differs from the stopped run's: "
                f"{'; '.join(self.resumable.differences)}. If that is not meant, make the data the same in each "
                "run, or give the sampler or dataset a state_dict and a load_state_dict."
            )
        length = self._take_length()
        self.limit = min(self._full_limit, at_most)
        if self._full_limit == 0 < length and isinstance(self._given_limit, float) and self._given_limit:
            raise ValueError(
                f"limit_{self._name}_batches={self._given_limit} of {length} batches is no batch at all. "
                f"Give at least {1 / length:.3g}."
            )

    def next(self) -> Fetched | None:
        """This process's next batch, or `None` if it has no more."""
        if self.position >= self.limit:
            return None
        if self._watched_fetches:
            self._rng_before_wait = self._rng_state()
        self.is_waiting = self.position <= self.last_position
        try:
            if (fetched := self.resumable.next()) is not None:
                self._fetched_at = self.position
        finally:
            self.is_waiting = False
        if self._watched_fetches:
            self._stop_watching_unless_drawn()
        return fetched

    def _rng_state(self) -> tuple[rng.RNGState, dict[str, Any]]:
        return rng.capture(rng.HOST_RNGS), generator_states(self.resumable.generators)

    def _stop_watching_unless_drawn(self) -> None:
        """The first fetch may shuffle. If the second draws too, the loader is taken to draw in every one."""
        if self._watched_fetches == 1 and not is_same(self._rng_state(), self._rng_before_wait):
            self._watched_fetches = math.inf
        self._watched_fetches -= 1
        self._rng_before_wait = None

    def restore_rng_before_wait(self) -> None:
        """Undo the random draws of a call of `open` or `next` that is blocked or has failed."""
        if self._rng_before_wait is not None:
            rng.restore(self._rng_before_wait[0])
            restore_generators(self.resumable.generators, self._rng_before_wait[1])
            self.resumable.note_rng_rewound()

    def close(self, for_good: bool = False) -> None:
        """End the epoch."""
        self._saved = self._bookmark = None
        self.resumable.close(for_good)

    def bookmark(self, on: bool) -> None:
        """While this is on, a saved place is the present one, as if no later batch had been fetched."""
        self._bookmark = self._place(is_brief=True) if on else None

    def empty_error(self, epoch: int) -> ValueError:
        """The error for an epoch without a batch."""
        if self.skipped:
            return ValueError(
                f"Every batch of the {self._name} loader was None in epoch {epoch}. Check that its "
                "collate_fn returns the batch."
            )
        if self.resumable.is_one_shot:
            return ValueError(
                f"The {self._name} data is an iterator that is empty or used up, so epoch {epoch} has no "
                "batches. Pass something that can be iterated again: a list, a DataLoader, "
                "or an object with __iter__."
            )
        return ValueError(
            f"The {self._name} loader is empty: it gave no batches in epoch {epoch}. Check that its dataset "
            "has samples, can be iterated more than once and, with drop_last=True, fills at least one batch."
        )

    def _place(self, is_brief: bool = False) -> dict[str, Any]:
        is_uncounted = self._fetched_at == self.position
        return {"position": self.position, "stream": self.resumable.position_state(is_uncounted, is_brief)}

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and its position if an epoch is open.

        A batch that is being fetched, or that was fetched and not counted, comes again after a resume.
        """
        place = self._bookmark or (self._place() if self.resumable.is_open else self._saved)
        return {"kind": kind_of(self.resumable), "memory": self.resumable.state_dict(), "place": place}

    def changes_since(self, state: dict[str, Any]) -> list[str]:
        """Why the saved position means nothing for this loader, if that is so.

        Training goes on with other sizes, as `open` finds them. An evaluation starts again.
        """
        if not is_of_kind(self.resumable, state["kind"]):
            return [f"the {self._name} loader is of another kind, or is made of other loaders"]
        changes = {} if self._name == "train" else self.resumable.other_sizes(state["memory"])
        return [f"the {self._name} {name} was {then} and is {now}" for name, (then, now) in changes.items()]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. The next `open` goes to the saved place."""
        self.resumable.load_state_dict(state["memory"])
        self._saved = state["place"]
        self.position = self._saved["position"] if self._saved else 0
