"""Wrappers around one epoch's iterator: one makes it repeatable, and one ends it at the stated length."""

import queue
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing import queues
from typing import Any, TypedDict, TypeVar

from .. import rng
from ..rng import HOST_RNGS, RNGState
from ..utils import nested
from ..utils.messages import notice, warn
from ..utils.torch_private import LOADER_ITERATOR
from .components import is_data
from .loader_state import LoaderState

END: Any = object()
"""Stands for the end of an iterator, since `None` may be a batch."""
_MAX_RNG_RECORDS = 1024  # Each holds a few kilobytes.


@dataclass
class FromFunction:
    """An iterable that calls a function to make each of its iterators."""

    make_iterator: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.make_iterator()


class ReplayPosition(TypedDict):
    """How far a `Replayable` has come."""

    count: int
    rng_at_iter: RNGState
    rng_before_item: dict[int, RNGState]  # By the item's number, from 1.


_Position = TypeVar("_Position", bound=ReplayPosition)


def rewound(position: _Position, count: int) -> _Position:
    """A copy of a position, as it was after `count` items."""
    earlier = position.copy()
    earlier["count"] = count
    earlier["rng_before_item"] = {
        at: state for at, state in position["rng_before_item"].items() if at <= count
    }
    return earlier


class Replayable:
    """An iterator that can be run again after a resume, and then makes the same random choices.

    Training steps draw from the global RNG between its items, and a replay has no steps. So whenever the
    iterator draws, the RNG state from before the draw is recorded, unless its previous draw left that state.

    Args:
        rng_at_iter: For a replay, the attribute of this name of the `Replayable` that is repeated.
        draws_once: The iterator is known to draw only from torch's RNG, and only for its first item.
    """

    def __init__(
        self, iterable: Iterable[Any], rng_at_iter: RNGState | None = None, draws_once: bool = False
    ) -> None:
        self.count = 0
        self.latest: Any = None
        """The latest item that `remaining` or `catch_up` has drawn."""
        self._draws_once = draws_once
        self._watched_rngs: Collection[str] = ("torch",) if draws_once else HOST_RNGS
        self._rng_before_item: dict[int, RNGState] = {}
        self._rng_after_draw: RNGState = {}
        if rng_at_iter is None:
            self._iterator: Iterator[Any] = self._call_watched(partial(iter, iterable), 0)
        else:
            with rng.preserved():
                rng.restore(rng_at_iter)
                self._iterator = iter(iterable)
        self.rng_at_iter = self._rng_before_item.pop(0, rng_at_iter or {})
        self._rng_after_draw = {}

    def next(self) -> Any:
        """The next item, or `END`."""
        if self._watched_rngs:
            return self._call_watched(partial(next, self._iterator, END), self.count + 1)
        item = next(self._iterator, END)
        self.count += 1  # Only now, since a signal handler may ask for the position while `next` blocks.
        return item

    def remaining(self) -> Iterator[Any]:
        """The items that `next` would give, without a call for each once the RNG is no longer watched."""
        while self._watched_rngs:
            if (item := self.next()) is END:
                return
            self.latest = item
            yield item
        for item in self._iterator:
            self.count += 1
            self.latest = item
            yield item
        self.count += 1  # As in `next`, the end counts: a sampler may draw as it runs out.

    def position_state(self) -> ReplayPosition:
        """What `catch_up` needs to come this far."""
        return {
            "count": self.count,
            "rng_at_iter": self.rng_at_iter,
            "rng_before_item": self._rng_before_item,
        }

    def catch_up(
        self, position: ReplayPosition, on_item: Callable[[int, Any], None] | None = None, skipped: int = 0
    ) -> None:
        """Run the iterator up to `position`, leaving the global RNG as it is.

        Args:
            on_item: Called with each item's number and the item, which may be `END`.
            skipped: How many of the first items the iterable leaves out itself. It must draw only once.
        """
        self.count = position["count"]
        self._rng_before_item = recorded = dict(position["rng_before_item"])
        with rng.preserved():
            for number in range(1, self.count - skipped + 1):
                if number in recorded:
                    rng.restore(recorded[number])
                item = next(self._iterator, END)
                if on_item is not None:
                    on_item(number, item)
                if item is END:
                    break
                self.latest = item
        self._stop_watching_if_done()
        if len(recorded) >= _MAX_RNG_RECORDS and self.count > max(recorded):
            warn(
                "The loader draws from the global RNG between steps that do too, and only its first "
                f"{_MAX_RNG_RECORDS} such batches of an epoch are replayed exactly. If those draws set its "
                "order, the rest of this epoch differs from the unbroken run's. "
                "Give it a generator of its own."
            )

    def _call_watched(self, advance: Callable[[], Any], number: int) -> Any:
        before = rng.capture(self._watched_rngs)
        item = advance()
        self.count = number
        for name, after in rng.capture(self._watched_rngs).items():
            if after != before[name]:
                if before[name] != self._rng_after_draw.get(name):
                    self._rng_before_item.setdefault(number, {})[name] = before[name]
                self._rng_after_draw[name] = after
        self._stop_watching_if_done()
        return item

    def _stop_watching_if_done(self) -> None:
        if (self._draws_once and self.count) or len(self._rng_before_item) >= _MAX_RNG_RECORDS:
            self._watched_rngs = ()


class UpToLength(Iterator[Any]):
    """An epoch's batches, until the data ends or the length that it stated is reached.

    At that length, a `for` loop would run the code after a generator's last `yield`. So one more batch is
    asked for. If it comes, the data is longer than it said, and the effects of fetching it are undone.

    Args:
        batches: The loader's or sampler's iterator.
        length: The stated length, in batches unless `count_samples` is given.
        ask_length: Asks for the length again. A sampler may know it only once it has begun.
        count_samples: Returns the number of samples in a batch, if the length is in samples.
    """

    def __init__(
        self,
        batches: Iterator[Any],
        length: int,
        ask_length: Callable[[], int | None],
        loader_state: LoaderState,
        count_samples: Callable[[Any], int] | None = None,
    ) -> None:
        self._batches = batches
        self._length = length
        self._ask_length = ask_length
        self._loader_state = loader_state
        self.count_samples = count_samples
        self.done = 0
        """How much of the length has come."""
        self._has_ended = False

    def __next__(self) -> Any:
        batch = next(self._batches) if self.done < self._length else self._next_beyond_length()
        if batch is END:
            raise StopIteration
        self.done += self.count_samples(batch) if self.count_samples else 1
        return batch

    def _next_beyond_length(self) -> Any:
        if self._has_ended:
            return END
        state = self._loader_state
        state.search()
        if not _holds_iterator(state.components):
            snapshot, rng_state = state.capture(), rng.capture()
            batch = next(self._batches, END)
            if batch is END or self._has_length_grown():
                return batch
            state.restore(snapshot)
            rng.restore(rng_state)
            if not state.has_outlasted_length:
                state.has_outlasted_length = True
                notice("A loader has more data than its len() says. Each epoch ends at the stated length.")
        elif self._has_length_grown():
            return next(self._batches, END)
        self._has_ended = True
        return END

    def _has_length_grown(self) -> bool:
        self._length = max(self._length, self._ask_length() or 0)
        return self.done < self._length


def _holds_iterator(components: dict[str, Any]) -> bool:
    """Whether the data holds an iterator or a queue, to which an extra batch could not be given back."""
    return any(
        isinstance(value, Iterator | queue.Queue | queue.SimpleQueue | queues.Queue)
        for component in filter(is_data, components.values())
        for name, value in nested.attributes(component).items()
        if name != LOADER_ITERATOR
    )
