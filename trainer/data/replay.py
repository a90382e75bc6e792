"""Running an iterator again, so that it makes the same random choices as the first time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from .. import randomness
from ..randomness import HOST_STREAMS, RandomState

END: Any = object()
_PROBATION = 16  # A stream that the iterator has not drawn from by then is no longer watched.
_MOST_MARKS = 1024  # Each holds a few kilobytes.


class Replayable:
    """An iterator that notes where the global random streams stood whenever it drew from them.

    The steps draw from the same streams between its items, and a replay has no steps.
    """

    def __init__(self, iterable: Iterable[Any], saved: dict[str, Any] | None = None) -> None:
        """Begin to iterate; with `saved`, at the place that `place` and `marks` described."""
        self.marks: dict[int, RandomState] = dict(saved["marks"]) if saved else {}
        self.count = 0
        self._watched: Iterable[str] = HOST_STREAMS
        self._left_at: RandomState = {}
        if saved is None:
            self.iterator: Iterator[Any] = self._watch(partial(iter, iterable))
            return
        with randomness.preserved():
            randomness.restore(self.marks.get(0, {}))
            self.iterator = iter(iterable)
            for self.count in range(1, saved["count"] + 1):
                if self.count in self.marks:
                    randomness.restore(self.marks[self.count])
                if next(self.iterator, END) is END:
                    break

    def next(self) -> Any:
        """The next item, or `END`."""
        self.count += 1
        if not self._watched:
            return next(self.iterator, END)
        return self._watch(partial(next, self.iterator, END))

    def _watch(self, advance: Callable[[], Any]) -> Any:
        before = randomness.capture(self._watched)
        item = advance()
        for name, after in randomness.capture(self._watched).items():
            if after != before[name]:
                if before[name] != self._left_at.get(name):
                    self.marks[self.count] = self.marks.get(self.count, {}) | {name: before[name]}
                self._left_at[name] = after
        if len(self.marks) >= _MOST_MARKS:
            self._watched = ()
        elif self.count >= _PROBATION and self._watched is HOST_STREAMS:
            self._watched = {name for mark in self.marks.values() for name in mark}
        return item
