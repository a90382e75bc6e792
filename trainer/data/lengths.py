"""A loader's stated length: asking for it without side effects, and ending the epoch there."""

import queue
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import queues
from typing import Any

from ..utils import nested, rng
from ..utils.messages import notice
from .loader_state import LoaderState
from .replay import END
from .search import is_data

_ENDLESS = 2**40  # `sys.maxsize` is a common way to say so, and a loader divides it by its batch size.


def length_or_none(value: Any) -> int | None:
    """`len(value)`, or `None` if it is absent, raises or is infinite."""
    with suppress(Exception):
        length = len(value)
        return length if length < _ENDLESS else None
    return None


def ask_length(value: Any, memory: LoaderState) -> int | None:
    """`length_or_none`, undoing what it did to the loader. Some samplers shuffle in order to count."""
    before = memory.capture()
    with rng.preserved():
        length = length_or_none(value)
    # An attribute that was None may now hold the length itself, which can take long to work out again.
    now = memory.capture()["attributes"]
    kept = {
        key: value
        for key, value in before["attributes"].items()
        if not (value is None and isinstance(now.get(key), int))
    }
    memory.restore(before | {"attributes": kept})
    return length


class UpToLength(Iterator[Any]):
    """An epoch's batches, until the data ends or the stated length is reached.

    At that length, a `for` loop would run the code after a generator's last `yield`. So one more batch is
    asked for. If it comes, the data is longer than it said, and the effects of fetching it are undone.

    Args:
        batches: The loader's or sampler's iterator.
        stated: The length, in the unit of `weigh`.
        ask_again: Returns the length now. A sampler may know it only once it has begun.
        memory: The state of the loader's parts.
        weigh: How much of the length a batch makes up. By default the length counts batches.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        stated: int,
        ask_again: Callable[[], int | None],
        memory: LoaderState,
        weigh: Callable[[Any], int] | None = None,
    ) -> None:
        self._batches, self._stated, self._ask_again = batches, stated, ask_again
        self._memory, self._weigh = memory, weigh
        self.done, self.counts_batches = 0, weigh is None
        self._has_ended = False

    def __next__(self) -> Any:
        batch = next(self._batches) if self.done < self._stated else self._beyond_length()
        if batch is END:
            raise StopIteration
        self.done += self._weigh(batch) if self._weigh else 1
        return batch

    def _beyond_length(self) -> Any:
        if self._has_ended:
            return END
        self._memory.search()
        if _holds_cursor(self._memory.parts):
            return next(self._batches, END) if self._has_grown() else self._end()
        state, rng_state = self._memory.capture(), rng.capture()
        if (batch := next(self._batches, END)) is END or self._has_grown():
            return batch
        self._memory.restore(state)
        rng.restore(rng_state)
        if not self._memory.has_outlasted_length:
            self._memory.has_outlasted_length = True
            notice("A loader has more data than its len() says. Each epoch ends at the stated length.")
        return self._end()

    def _has_grown(self) -> bool:
        self._stated = max(self._stated, self._ask_again() or 0)
        return self.done < self._stated

    def _end(self) -> Any:
        self._has_ended = True
        return END


def _holds_cursor(parts: dict[str, Any]) -> bool:
    """Whether the data holds an iterator or a queue, from which one more batch might be lost for good."""
    return any(
        isinstance(value, Iterator | queue.Queue | queue.SimpleQueue | queues.Queue)
        for part in filter(is_data, parts.values())
        for name, value in nested.attributes(part).items()
        if name != "_iterator"
    )
