"""What a process runs while it has no batch and others do, to keep their collectives going."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import randomness
from ..data.feed import Feed
from ..data.streams import Fetched
from ..metrics import stateful
from ..parts import Parts
from .epoch import Epoch


class Filler:
    """A spare batch, and a way to run it that counts nowhere."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._strategy = parts, parts.strategy
        self.batch: Any = None

    def note(self, feed: Feed, fetched: Fetched | None) -> None:
        """Keep the batch that was just fetched. A process that starts with none is given another's."""
        spare = fetched
        if feed.is_fresh:
            feed.is_fresh = False
            has_batch = self._strategy.gather_objects(fetched is not None)
            if any(has_batch) and not all(has_batch):
                spare = self._strategy.broadcast(fetched, has_batch.index(True))
        if spare is not None:
            self.batch = spare[0]
        if fetched is not None:
            self._strategy.expect_batch()

    @contextmanager
    def running(self, epoch: Epoch) -> Iterator[Epoch]:
        """Steps that run inside, in the epoch that this gives, leave no trace."""
        module, scratch = self._parts.module, Epoch(self._parts, epoch.ledger, keep=True)
        scratch.loader_idx = epoch.loader_idx
        with (
            self._parts.book.tape.muted(),
            randomness.preserved(),
            stateful.preserved(module),
            self._strategy.filling(module),
        ):
            yield scratch
