"""Running an iterator again, so that it makes the same random choices as the first time."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from ..utils import rng
from ..utils.messages import warn
from ..utils.rng import HOST_RNGS, RNGState

END: Any = object()
_MOST_MARKS = 1024  # Each holds a few kilobytes.


class Replayable:
    """An iterator that marks where the global random streams stood whenever it drew from them.

    The steps draw from the same streams between its items, and a replay has no steps.

    Args:
        iterable: What to iterate.
        start: The `start` of the iteration that this one repeats.
        draws_once: It is known to draw only from torch's stream, and only for its first item.
    """

    def __init__(
        self, iterable: Iterable[Any], start: RNGState | None = None, draws_once: bool = False
    ) -> None:
        self.count = 0
        self._marks: dict[int, RNGState] = {}
        self._draws_once = draws_once
        self._watched: Collection[str] = ("torch",) if draws_once else HOST_RNGS
        self._left_at: RNGState = {}
        if start is None:
            self.iterator: Iterator[Any] = self._watch(partial(iter, iterable), 0)
        else:
            with rng.preserved():
                rng.restore(start)
                self.iterator = iter(iterable)
        self.start = self._marks.pop(0, start or {})
        self._left_at = {}

    def next(self) -> Any:
        """The next item, or `END`."""
        if self._watched:
            return self._watch(partial(next, self.iterator, END), self.count + 1)
        item = next(self.iterator, END)
        self.count += 1  # Only now, since a signal handler may ask for the position while `next` blocks.
        return item

    def position_state(self) -> dict[str, Any]:
        """What `catch_up` needs to come this far."""
        return {"start": self.start, "count": self.count, "marks": self._marks}

    def catch_up(self, place: dict[str, Any], see: Callable[[int, Any], None], skipped: int = 0) -> None:
        """Go to `place`, showing each item and its number to `see`, and `END` if it comes.

        The iterable may leave out its first `skipped` items, if it draws only once.
        """
        self._marks, self.count = dict(place["marks"]), place["count"]
        with rng.preserved():
            for number in range(1, self.count - skipped + 1):
                if number in self._marks:
                    rng.restore(self._marks[number])
                see(number, item := next(self.iterator, END))
                if item is END:
                    break
        self._narrow()
        if len(self._marks) >= _MOST_MARKS and self.count > max(self._marks):
            warn(
                "The loader draws from a global random stream between steps that do too, and only its first "
                f"{_MOST_MARKS} such batches of an epoch are replayed exactly. If those draws set its order, "
                "the rest of this epoch differs from the unbroken run's. Give it a generator of its own."
            )

    def _watch(self, advance: Callable[[], Any], number: int) -> Any:
        before = rng.capture(self._watched)
        item = advance()
        self.count = number
        for name, after in rng.capture(self._watched).items():
            if after != before[name]:
                if before[name] != self._left_at.get(name):
                    self._marks.setdefault(self.count, {})[name] = before[name]
                self._left_at[name] = after
        self._narrow()
        return item

    def _narrow(self) -> None:
        """Stop watching once there is nothing more to see, or no more room."""
        if (self._draws_once and self.count) or len(self._marks) >= _MOST_MARKS:
            self._watched = ()


def rewound(place: dict[str, Any], count: int) -> dict[str, Any]:
    """A place as it was after `count` items."""
    marks = {number: mark for number, mark in place["marks"].items() if number <= count}
    return place | {"count": count, "marks": marks}
