"""What `Module.log` does inside the step: append the value, and leave all else for later."""

import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..accelerator import AsyncHostCopy, accelerator_for
from ..state import Stage
from ..utils.messages import describe, warn
from .metric_objects import batch_values, is_metric
from .stage_metrics import (
    SIZE,
    SPLIT_LENGTH,
    STEP,
    TICK,
    BatchInfo,
    Entries,
    LoggedMetric,
    Scope,
    StageMetrics,
)


class _Chunk(NamedTuple):
    """Entries that were taken from their metrics together, and wait to be folded."""

    entries: list[tuple[LoggedMetric, Entries]]
    losses: list[tuple[Tensor, BatchInfo]]
    host_copy: AsyncHostCopy | None  # Of the values, sizes and losses that are on a GPU.
    on_folded: Callable[[], None] | None


class LogBuffer:
    """Appends logged values to their `LoggedMetric`s, and folds them into the reductions a chunk at a time.

    A value on a GPU is cloned there. Its chunk is folded once a copy has reached the host, so nothing
    waits for the GPU unless someone asks for the numbers.
    """

    def __init__(self, stage_metrics: StageMetrics) -> None:
        # A clock that orders logged values. It advances with each batch of any stage, and each epoch's end.
        self.tick = 0
        self.open_stages: list[StageMetrics] = []  # Those with an epoch under way.
        self.pending_chunks: deque[_Chunk] = deque()  # The chunks that wait to be folded.
        self.is_tentative = False
        self._losses: list[tuple[Tensor, BatchInfo]] = []
        self._given_size: float | None = None
        self._running_tick: int | None = None
        self._has_splits = False
        self._has_gpu_values = False
        self.enter(stage_metrics, "closed")

    def enter(self, stage_metrics: StageMetrics, scope: Scope) -> None:
        """Send what is logged from now on, outside a batch, to this stage and scope."""
        self._stage_metrics = stage_metrics
        self._scope = scope
        self._metrics = stage_metrics.by_scope[scope]
        self._batch: BatchInfo = (self.tick, self.tick, 1, 0, False)

    def begin_batch(self, loader_idx: int, step: int | None, size: int | None) -> None:
        """Begin a batch. It counts toward `step`, or with `None` is a step of its own."""
        self._scope = loader_idx
        self._metrics = self._stage_metrics.by_scope[loader_idx]
        self._running_tick = self.tick = tick = self.tick + 1
        self._batch = (tick, tick if step is None else step, size, 0, False)
        self._given_size = None

    def set_split(self, length: int) -> None:
        """Begin a split of this length in truncated BPTT, or with 0 end the batch's splits."""
        self._batch = (*self._batch[:SPLIT_LENGTH], length, False)
        self._has_splits = True
        self._running_tick = self.tick if length else None

    def record(self, name: str, value: Any, batch_size: int | None, arguments: tuple[Any, ...]) -> None:
        """Append one logged value. This runs for every call of `log`, so the usual cases call no helper."""
        metric = self._metrics.get(name)
        if metric is None or metric.checked_arguments != arguments:
            if is_metric(value):
                self._record_metric_object(name, value, batch_size, arguments)
                return
            metric = self._stage_metrics.declare(self._scope, name, value, arguments)
        batch = self._batch if batch_size is None else self._batch_with_size(name, batch_size)
        if type(value) is Tensor and value.is_cpu:
            try:  # This is quicker than to ask for the number of elements first.
                value = value.item()
            except RuntimeError:
                if value.numel() == 1:
                    raise
                raise _not_one_number(name, value) from None
        elif type(value) is not float:
            value = self._snapshot(name, value)
        metric.values.append(value)
        metric.batches.append(batch)

    def _record_metric_object(
        self, name: str, metric_object: Any, batch_size: int | None, arguments: tuple[Any, ...]
    ) -> None:
        """Append a torchmetrics object's values for this batch."""
        metric = self._metrics.get(name)
        if metric is None or metric.metric_object is not metric_object or metric.arguments != arguments:
            metric = self._stage_metrics.declare(self._scope, name, metric_object, arguments)
            self._check_unshared(metric, metric_object)
        metric.metric_object = metric_object
        metric.update_count = metric_object.update_count
        if metric.options.on_step:
            values = batch_values(
                self._stage_metrics.module, str(metric.options.metric_path), metric_object, name
            )
        else:
            values = {name: math.nan}  # A placeholder, so that the epoch's end computes the object.
        for key, value in values.items():
            target = metric if key == name else self._stage_metrics.declare_key(self._scope, metric, key)
            batch = self._batch if batch_size is None else self._batch_with_size(key, batch_size)
            target.values.append(self._snapshot(key, value))
            target.batches.append(batch)

    def _check_unshared(self, metric: LoggedMetric, metric_object: Any) -> None:
        """Refuse a torchmetrics object that would add up the batches of two stages, or of two loaders."""
        is_muted = self._stage_metrics not in self.open_stages
        if is_muted or not isinstance(self._scope, int):
            return
        for stage_metrics in self.open_stages:
            for (scope, _), other in stage_metrics.by_name.items():
                if scope != "batch" or other.metric_object is not metric_object:
                    continue
                loader_suffixes = {other.options.suffix, metric.options.suffix} - {""}
                is_elsewhere = stage_metrics is not self._stage_metrics or len(loader_suffixes) > 1
                was_not_reset = metric_object.update_count > other.update_count > 0
                would_mix = other.options.on_epoch or (metric.options.on_epoch and was_not_reset)
                if is_elsewhere and would_mix:
                    other_name = other.options.name + other.options.suffix
                    raise ValueError(
                        f"self.log({metric.options.name!r}) received a metric that also holds the batches "
                        f"logged as {other_name!r} in {stage_metrics.stage.step_name}, so it would mix both. "
                        "Give each stage and each loader its own, with metric.clone()."
                    )

    def _batch_with_size(self, name: str, batch_size: Any) -> BatchInfo:
        """The running batch, with the weight that `log` was given in place of its size."""
        if not isinstance(batch_size, int):
            if not isinstance(batch_size, Tensor | numbers.Real):
                raise TypeError(
                    f"self.log({name!r}) expected a number as batch_size, received {describe(batch_size)}."
                )
            batch_size = self._snapshot(name, batch_size)
        self._given_size = batch_size
        tick, step, size, split_length, _ = self._batch
        counts_items = size is not None and (isinstance(batch_size, Tensor) or batch_size != size)
        return tick, step, batch_size, split_length, counts_items

    def known_size(self) -> int | None:
        """The `batch_size` that `log` was last given in this batch, if that is an integer on the host."""
        return self._given_size if isinstance(self._given_size, int) else None

    def _snapshot(self, name: str, value: Any) -> Any:
        """The value as it is now: a Python number, or on a GPU a clone."""
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.full_tensor() if hasattr(value, "full_tensor") else value  # Sharded, under FSDP.
            if not accelerator_for(value.device).is_gpu:
                return value.item()
            self._has_gpu_values = True
            return (value.detach() if value.ndim == 0 else value.detach().reshape(())).clone()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise _not_one_number(name, value)

    def check_loss(self, loss: Tensor) -> None:
        """Warn if a training loss is NaN or infinite: at once on the CPU, and else when it is folded."""
        if not loss.is_cpu:
            self._losses.append((loss.detach().reshape(()), self._batch))
            self._has_gpu_values = True
        elif not math.isfinite(value := loss.item()):
            _warn_of_loss(value, self._batch)

    @contextmanager
    def tentative(self, may_be_put_back: bool) -> Iterator[None]:
        """Wraps a batch's start hooks. What they log is not folded while the batch may be put back."""
        self.is_tentative = may_be_put_back
        try:
            yield
        finally:
            self.is_tentative = False

    def discard_batch(self) -> None:
        """Drop what was logged in a batch that has been put back, since it will be logged again."""
        for metric in self._stage_metrics.by_name.values():
            while metric.batches and metric.batches[-1][TICK] == self.tick:
                del metric.values[-1], metric.batches[-1]
        self.tick -= 1

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Whatever is logged inside this block is checked and then dropped."""
        before = self._stage_metrics, self._metrics, self._losses
        self._stage_metrics = StageMetrics(self._stage_metrics.stage, self._stage_metrics.module)
        self._metrics = {}
        self._losses = []
        try:
            yield
        finally:
            self._stage_metrics, self._metrics, self._losses = before

    @contextmanager
    def redirected(self) -> Iterator[StageMetrics]:
        """Whatever is logged inside this block goes to the new `StageMetrics` that it yields."""
        before = self._stage_metrics, self._scope, self._metrics, self._batch
        stage = self._stage_metrics.stage
        if stage is Stage.SANITY_CHECKING:  # Its values are never written, and these must be.
            stage = Stage.TRAINING
        stage_metrics = StageMetrics(stage, self._stage_metrics.module)
        self.open_stages.append(stage_metrics)
        self.enter(stage_metrics, "epoch")
        try:
            yield stage_metrics
        finally:
            self.open_stages.remove(stage_metrics)
            self._stage_metrics, self._scope, self._metrics, self._batch = before

    def end_chunk(self, on_folded: Callable[[], None] | None = None) -> None:
        """Queue the entries so far as one chunk. `on_folded` runs before any later chunk is folded."""
        running_tick = self._running_tick if self._has_splits or self.is_tentative else None
        entries = []
        for stage_metrics in self.open_stages:
            for metric in stage_metrics.by_name.values():
                if metric.values:
                    values, batches = metric.take_entries(running_tick, self.is_tentative)
                    if values:
                        entries.append((metric, (values, batches)))
        host_copy = None
        if self._has_gpu_values:
            scalars = [loss for loss, _ in self._losses]
            for _, (values, batches) in entries:
                scalars += values + [batch[SIZE] for batch in batches]
            host_copy = AsyncHostCopy([one for one in scalars if not isinstance(one, int | float | None)])
        self.pending_chunks.append(_Chunk(entries, self._losses, host_copy, on_folded))
        self._losses = []

    def fold(self, wait: bool) -> None:
        """Fold the queued chunks in order: all of them, or those whose numbers have reached the host."""
        while self.pending_chunks:
            entries, losses, host_copy, on_folded = self.pending_chunks[0]
            if not (wait or host_copy is None or host_copy.is_ready()):
                return
            self.pending_chunks.popleft()
            numbers_by_id = {} if host_copy is None else host_copy.numbers()
            for metric, (values, batches) in entries:
                if numbers_by_id:
                    values = [numbers_by_id.get(id(value), value) for value in values]
                    batches = [_with_host_size(batch, numbers_by_id) for batch in batches]
                metric.fold(values, batches, self._has_splits)
            for loss, batch in losses:
                if not math.isfinite(numbers_by_id[id(loss)]):
                    _warn_of_loss(numbers_by_id[id(loss)], batch)
            if on_folded is not None:
                on_folded()

    def flush(self, wait: bool = True) -> None:
        """Fold everything that has been logged."""
        self.end_chunk()
        self.fold(wait)


def _with_host_size(batch: BatchInfo, numbers_by_id: dict[int, float]) -> BatchInfo:
    tick, step, size, split_length, counts_items = batch
    return tick, step, numbers_by_id.get(id(size), size), split_length, counts_items


def _not_one_number(name: str, value: object) -> ValueError:
    remedy = "Use self.log_dict" if isinstance(value, dict) else "Reduce it first, with .mean() for example"
    return ValueError(
        f"self.log({name!r}) expected one number or a torchmetrics metric, received {describe(value)}. "
        f"{remedy}."
    )


def _warn_of_loss(loss: float, batch: BatchInfo) -> None:
    warn(f"The training loss is {loss} at global step {batch[STEP]}.")
