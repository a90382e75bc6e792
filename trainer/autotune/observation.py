"""What `autotune` learns from a fit's first batches: a batch for the trials, and where the time goes."""

import statistics
from itertools import pairwise
from time import perf_counter
from typing import Any

from torch import Tensor

from ..checkpoint.resume.snapshot import digest
from ..context import RunContext
from ..data.epoch_indices import as_sampled
from ..data.limited import LimitedLoader
from ..data.map_style import MapStyleLoader
from ..utils import nested
from ..utils.copying import deep_copy
from .datasets import DatasetWatch

BATCHES_TO_RECORD = 5
_MAX_TIMED_BATCHES = 1000


class Observation:
    """Records the first batches on their way to the step. Trials use these, and so take no data of their own.

    Args:
        transfers: The batch runner's functions that prepare a batch. Two are added until `close`.
    """

    def __init__(self, context: RunContext, loader: LimitedLoader, transfers: list[Any]) -> None:
        self._stopwatch = context.stopwatch
        self._transfers = transfers
        transfers[:] = [self._note_fetched, *transfers, self._note_transferred]
        self.loader = loader
        self.batch: Any = None
        """A copy of the first batch, as the step received it."""
        self.indices: list[Any] = []
        self.digests: list[int] = []
        """For each of `indices`, a digest of the batch that the loader gave."""
        self.watch: DatasetWatch | None = None
        self._shapes: list[list[Any]] = []
        self._clock: list[tuple[float, float]] = []  # Before each batch: the time, and that spent on data.
        self._began = perf_counter()
        self.count = -1
        """The batches that have run."""

    def before_batch(self, loader: LimitedLoader) -> None:
        """Note the time. The loader is another one if `train_dataloader` has been called again."""
        self.count += 1
        if len(self._clock) < _MAX_TIMED_BATCHES:
            self._clock.append((perf_counter(), self._stopwatch.read().data))
        if loader is not self.loader:
            self.loader, self.indices, self.digests = loader, [], []
        is_new_epoch = self.watch is None or loader.position == 0  # Its start hooks may change the dataset.
        if is_new_epoch and isinstance(loader.resumable, MapStyleLoader):
            self.watch = DatasetWatch(loader.resumable.user_loader)
            self.indices, self.digests = [], []

    def _note_fetched(self, batch: Any, _loader_idx: int) -> Any:
        if self.watch is not None and len(self.indices) < BATCHES_TO_RECORD:
            self.indices.append(as_sampled(self.loader.resumable.indices))
            self.digests.append(digest(batch))
        return batch

    def _note_transferred(self, batch: Any, _loader_idx: int) -> Any:
        if self.batch is None:
            self.batch = deep_copy(batch)
        if len(self._shapes) < BATCHES_TO_RECORD:
            self._shapes.append([one.shape for one in nested.leaves_of(batch) if _has_shape(one)])
        return batch

    def close(self) -> None:
        """Stop recording."""
        self._transfers[:] = self._transfers[1:-1]

    @property
    def has_one_shape(self) -> bool:
        """Whether the recorded batches all had the same shapes."""
        return all(shapes == self._shapes[0] for shapes in self._shapes)

    @property
    def seconds(self) -> float:
        """The time since the first batch began."""
        return perf_counter() - self._began

    def pace(self) -> tuple[float, float]:
        """The seconds that a batch usually spends in its step, and waiting for its data."""
        spans = [(now - then, data - earlier) for (then, earlier), (now, data) in pairwise(self._clock[1:])]
        waits = [wait for _, wait in spans]
        has_workers = getattr(self.loader.resumable.user_loader, "num_workers", 0)  # They deliver in bursts.
        wait = statistics.mean(waits) if has_workers else statistics.median(waits)
        return statistics.median(whole - wait for whole, wait in spans), wait


def _has_shape(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_nested
