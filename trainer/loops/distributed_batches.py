"""What several ranks add to running a batch: the step sync, and filler batches for ranks that have none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

from .. import rng
from ..data.limited import LimitedLoader
from ..data.resumable import Fetched
from ..distributed.data_parallel import DataParallelStrategy
from ..metrics import metric_objects
from ..state import Stage
from .batches import BatchOutcome, BatchRunner
from .epoch import Epoch
from .filler import attributes_preserved
from .tbptt import Split


class DistributedBatchRunner(BatchRunner):
    """Runs batches in step with the other ranks.

    A rank that has run out of data repeats its latest batch as a filler, so that the others' collectives
    still complete. A filler batch calls no hook, and counts in no gradient, metric, result or buffer.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._strategy = cast(DataParallelStrategy, self._context.strategy)
        self._communicator = self._strategy.communicator
        self._fetch = partial(self._fetch_in_step, self._fetch)
        self._filler_batch: Any = None
        if self._is_training:
            step = self._strategy.wrap_training_step(self._call.function, self._context.module)
            self._call = replace(self._call, function=step)

    def call_end_hook(self) -> None:
        """After a filler batch there is no hook to call, but this rank stands by for the others' hooks."""
        with self._communicator.batch_hook(is_start=False) if self._has_end_hook else nullcontext():
            super().call_end_hook()

    def _fetch_in_step(
        self, fetch: Callable[[LimitedLoader], Fetched | None], loader: LimitedLoader
    ) -> Fetched | None:
        fetched = fetch(loader)
        while fetched is not None and fetched[0] is None:  # The other ranks do not skip, so take the next.
            if self._stage is Stage.PREDICTING:  # The ranks' predictions are put in order by `batch_idx`.
                loader.position += 1
                loader.skipped += 1
            fetched = fetch(loader)
        filler = fetched
        if loader.needs_rank_comparison:  # A rank that has no first batch gets another rank's as its filler.
            loader.needs_rank_comparison = False
            has_batch = self._strategy.gather_objects(fetched is not None)
            if any(has_batch) and not all(has_batch):
                filler = self._strategy.broadcast(fetched, has_batch.index(True))
        if filler is not None:
            self._filler_batch = filler[0]
        if fetched is not None:
            self._communicator.step_sync.expect_batch()
            if not self._has_start_hook:
                self._communicator.step_sync.begin_batch()
        return fetched

    def _start_hook_accepts(self, batch: Any, hook_indices: tuple[int, ...]) -> bool:
        is_accepted = super()._start_hook_accepts(batch, hook_indices)
        if is_accepted:
            self._communicator.step_sync.begin_batch()
        return is_accepted

    def _call_start_hook(self, batch: Any, hook_indices: tuple[int, ...]) -> object:
        with self._log_buffer.tentative(self._may_put_back), self._communicator.batch_hook(is_start=True):
            return self._hooks.batch_start(batch, *hook_indices)

    def _run_steps(
        self, epoch: Epoch, splits: Sequence[Split], size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        """Under truncated BPTT, a rank whose batch has fewer splits repeats its last one as a filler."""
        _, length, _ = splits[0]
        missing = max(self._strategy.gather_objects(len(splits))) - len(splits) if length else 0
        output = super()._run_steps(epoch, splits, size, batch_idx, closes_window and not missing)
        if missing:
            with self._filler_epoch(epoch) as scratch:
                super()._run_steps(scratch, [splits[-1]] * missing, 0, batch_idx, closes_window)
        return output

    def _count_batch(self, epoch: Epoch, loader: LimitedLoader) -> BatchOutcome:
        outcome = super()._count_batch(epoch, loader)
        self._end_batch()
        return outcome

    def _run_without_batch(self, epoch: Epoch, loader: LimitedLoader, closes_window: bool) -> BatchOutcome:
        if not self._communicator.begin_filler_batch():
            self._end_batch()
            return super()._run_without_batch(epoch, loader, closes_window)
        global_step = self._context.progress.global_step if self._is_training else None
        self._log_buffer.begin_batch(epoch.loader_idx, global_step, 0)
        with self._filler_epoch(epoch) as scratch:
            batch = self._filler_batch
            for transfer in self.transfers:
                batch = transfer(batch, epoch.loader_idx)
            self._run_steps(scratch, self._splits(scratch, batch), 0, loader.position, closes_window)
        return self._count_batch(epoch, loader)

    def _end_batch(self) -> None:
        """Adopt the requests that other ranks made before this batch, so that all ranks sync them next."""
        if requests := self._communicator.step_sync.end_batch():
            self._context.state.pending_requests |= requests
        self._strategy.after_batch()

    @contextmanager
    def _filler_epoch(self, epoch: Epoch) -> Iterator[Epoch]:
        """Yield a scratch epoch for filler steps, which change no log, RNG state, metric or buffer."""
        module = self._context.module
        scratch = Epoch(self._context, epoch.metrics, keep=True)
        scratch.loader_idx = epoch.loader_idx
        with (
            self._log_buffer.muted(),
            rng.preserved(),
            metric_objects.preserved(module),
            attributes_preserved(module),
            self._strategy.filler_step(module),
        ):
            yield scratch
