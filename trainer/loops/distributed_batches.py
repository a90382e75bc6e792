"""What several processes add to running a batch: a vote on each, and fillers for those that have none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from ..data.limited import LimitedLoader
from ..data.resumable import Fetched
from ..metrics import stateful
from ..state import Request
from ..utils import rng
from .batches import BatchRunner, Outcome
from .epoch import Epoch
from .tbptt import Split


class DistributedBatchRunner(BatchRunner):
    """Keeps the others' collectives going, with steps that count nowhere, while this process has no data."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fetch = partial(self._fetch_with_others, self._fetch)
        self._filler: Any = None  # The latest batch.

    def announce_end(self) -> None:
        """After a filler there is no end hook to call, but the others' may need this process."""
        with self._context.strategy.batch_hook(is_start=False) if self._hooks.batch_end else nullcontext():
            super().announce_end()

    def _fetch_with_others(
        self, fetch: Callable[[LimitedLoader], Fetched | None], feed: LimitedLoader
    ) -> Fetched | None:
        strategy = self._context.strategy
        fetched = fetch(feed)
        while fetched is not None and fetched[0] is None:  # The other ranks do not skip, so take the next.
            fetched = fetch(feed)
        spare = fetched
        if feed.is_fresh:  # A process that starts with no batch is given another's to fill with.
            feed.is_fresh = False
            has_batch = strategy.gather_objects(fetched is not None)
            if any(has_batch) and not all(has_batch):
                spare = strategy.broadcast(fetched, has_batch.index(True))
        if spare is not None:
            self._filler = spare[0]
        if fetched is not None:
            strategy.expect_batch()
        return fetched

    def _begin(self, epoch: Epoch, batch: Any, size: int | None, indices: tuple[int, ...]) -> bool:
        return super()._begin(epoch, batch, size, indices) and self._context.strategy.begin_batch(True)

    def _run_steps(
        self, epoch: Epoch, splits: Sequence[Split], size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        _, length, _ = splits[0]
        missing = max(self._context.strategy.gather_objects(len(splits))) - len(splits) if length else 0
        output = super()._run_steps(epoch, splits, size, batch_idx, closes_window and not missing)
        if missing:  # Another process's batch is longer.
            with self._filling(epoch) as scratch:
                super()._run_steps(scratch, [splits[-1]] * missing, 0, batch_idx, closes_window)
        return output

    def _count(self, epoch: Epoch, feed: LimitedLoader) -> Outcome:
        outcome = super()._count(epoch, feed)
        self._end_vote()
        return outcome

    def _without_batch(self, epoch: Epoch, feed: LimitedLoader, closes_window: bool) -> Outcome:
        if not self._context.strategy.begin_batch(False):
            self._end_vote()
            return super()._without_batch(epoch, feed, closes_window)
        self._begin_logging(epoch, 0)
        with self._filling(epoch) as scratch:
            batch = self._filler
            for transfer in self._transfers:
                batch = transfer(batch, epoch.loader_idx)
            self._run_steps(scratch, self._splits(scratch, batch), 0, feed.position, closes_window)
        return self._count(epoch, feed)

    def _end_vote(self) -> None:
        self._context.state.pending_requests |= self._context.strategy.end_batch() or Request.NONE

    @contextmanager
    def _filling(self, epoch: Epoch) -> Iterator[Epoch]:
        """Steps that run inside, in the epoch that this gives, leave no trace."""
        context = self._context
        scratch = Epoch(context, epoch.metrics, keep=True)
        scratch.loader_idx = epoch.loader_idx
        with (
            self._log_buffer.muted(),
            rng.preserved(),
            stateful.preserved(context.module),
            context.strategy.filler_step(context.module),
        ):
            yield scratch
