"""One loader as the loops see it: limited, counted, and in step with the other processes."""

import math
from typing import Any

from .. import randomness
from ..distributed.strategy import Strategy
from .memory import generator_states, is_same, restore_generators
from .streams import Fetched, Stream


class Feed:
    """A stream's batches, up to a limit.

    Args:
        stream: Where the batches come from.
        limit: A number of batches, or as a float a fraction of them.
        name: The stage's short name in arguments and hooks: `"train"`, `"val"`, `"test"` or `"predict"`.
        strategy: The processes that run these batches together.
    """

    def __init__(self, stream: Stream, limit: int | float, name: str, strategy: Strategy) -> None:
        self.stream, self._name = stream, name
        self.position = 0
        """The number of this epoch's batches that have run, on whichever process."""
        found = strategy.gather_objects((stream.length, stream.is_length_exact))
        lengths = [math.inf if length is None else length for length, _ in found]
        self._full_limit = self.limit = self._in_batches(limit, max(lengths))
        self.length: int | float = min(max(lengths), self.limit)
        """The batches in an epoch, as far as the loader says."""
        self.last_position = self.length - 1 if all(exact for _, exact in found) else self.limit - 1
        if self.last_position < 0:
            raise self.empty_error(0)
        self.is_fresh = False
        """Whether the processes have yet to compare their first batches since `open`."""
        self.is_waiting = False
        """Whether `open` or `next` is inside the loader, while the loop is between two batches."""
        self._rng_before_wait: tuple[randomness.RandomState, dict[str, Any]] | None = None
        self._watched_fetches: int | float = 0  # How many more fetches note the RNG state first.
        self._fetched_at = -1  # The position of the latest batch. It equals `position` until that is counted.
        self._is_shared = strategy.world_size > 1
        self._saved: dict[str, Any] | None = None
        self._bookmark: dict[str, Any] | None = None

    def _in_batches(self, limit: int | float, length: int | float) -> int | float:
        if isinstance(limit, int) or limit == 1:
            return limit if isinstance(limit, int) else math.inf
        argument = f"limit_{self._name}_batches={limit}"
        if length == math.inf:
            raise ValueError(
                f"{argument} is a fraction, but the loader has no length. Give a number of batches."
            )
        if int(length * limit) == 0 < length:
            raise ValueError(
                f"{argument} of {length} batches is no batch at all. Give at least {1 / length:.3g}."
            )
        return int(length * limit)

    def open(self, epoch: int, at_most: int | float = math.inf) -> None:
        """Begin an epoch, or go on from the place that was loaded."""
        saved = self._saved
        self.limit = min(self._full_limit, at_most)
        self.position, self.is_fresh = saved["position"] if saved else 0, self._is_shared
        self._rng_before_wait, self._watched_fetches = None if saved else self._rng_state(), 2
        self._fetched_at, self.is_waiting = -1, True
        try:
            self.stream.open(epoch, saved and saved["stream"])
        finally:
            self.is_waiting = False
        self._saved = self._rng_before_wait = None

    def next(self) -> Fetched | None:
        """This process's next batch, or `None` if it has no more."""
        if self.position >= self.limit:
            return None
        if self._watched_fetches:
            self._rng_before_wait = self._rng_state()
        self.is_waiting = self.position <= self.last_position
        try:
            if (fetched := self.stream.next()) is not None:
                self._fetched_at = self.position
        finally:
            self.is_waiting = False
        if self._watched_fetches:
            self._stop_watching_unless_drawn()
        return fetched

    def _rng_state(self) -> tuple[randomness.RandomState, dict[str, Any]]:
        return randomness.capture(randomness.HOST_STREAMS), generator_states(self.stream.generators)

    def _stop_watching_unless_drawn(self) -> None:
        """The first fetch may shuffle. If the second draws too, the loader is taken to draw in every one."""
        if self._watched_fetches == 1 and not is_same(self._rng_state(), self._rng_before_wait):
            self._watched_fetches = math.inf
        self._watched_fetches -= 1
        self._rng_before_wait = None

    def restore_rng_before_wait(self) -> None:
        """Undo the random draws of a call of `open` or `next` that is blocked or has failed."""
        if self._rng_before_wait is not None:
            randomness.restore(self._rng_before_wait[0])
            restore_generators(self.stream.generators, self._rng_before_wait[1])

    def close(self, for_good: bool = False) -> None:
        """End the epoch."""
        self._saved = self._bookmark = None
        self.stream.close(for_good)

    def bookmark(self, on: bool) -> None:
        """While this is on, a saved place is the present one, as if no later batch had been fetched."""
        self._bookmark = self._place() if on else None

    def empty_error(self, epoch: int) -> ValueError:
        """The error for an epoch without a batch."""
        if self.stream.is_one_shot:
            return ValueError(
                f"The {self._name} data is an iterator that is empty or used up, so epoch {epoch} has no "
                "batches. Pass something that can be iterated again: a list, a DataLoader, "
                "or an object with __iter__."
            )
        return ValueError(
            f"The {self._name} loader is empty: it gave no batches in epoch {epoch}. Check that its dataset "
            "has samples, can be iterated more than once and, with drop_last=True, fills at least one batch."
        )

    def _place(self) -> dict[str, Any]:
        is_uncounted = self._fetched_at == self.position
        return {"position": self.position, "stream": self.stream.place(put_back=is_uncounted)}

    def _signature(self) -> dict[str, Any]:
        return self.stream.signature() | {"loader's kind": type(self.stream).__name__}

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and its position if an epoch is open.

        A batch that is being fetched, or that was fetched and not counted, comes again after a resume.
        """
        place = self._bookmark or (self._place() if self.stream.is_open else self._saved)
        return {"signature": self._signature(), "memory": self.stream.state_dict(), "place": place}

    def changes_since(self, state: dict[str, Any]) -> list[str]:
        """How the loader differs from the one whose state this is."""
        then, now = state["signature"], self._signature()
        return [
            f"the {self._name} {name} was {then.get(name)} and is {now.get(name)}"
            for name in then | now
            if then.get(name) != now.get(name)
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. The next `open` goes to the saved place."""
        self.stream.load_state_dict(state["memory"])
        self._saved = state["place"]
        self.position = self._saved["position"] if self._saved else 0
