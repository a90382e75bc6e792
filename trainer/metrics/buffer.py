"""What `Module.log` does inside the step: append the value, and leave all else for later."""

import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..accelerator import AsyncHostCopy
from ..state import Stage
from ..utils.messages import describe, warn
from .finding import is_metric
from .logged_metric import LENGTH, SIZE, STEP, TICK, Entries, LoggedMetric, Moment
from .stage_metrics import Scope, StageMetrics
from .values import batch_values


@dataclass
class _Page:
    """Entries that were taken off the tape together, and what to do once they are folded."""

    entries: list[tuple[LoggedMetric, Entries]]
    losses: list[tuple[Tensor, Moment]]
    download: AsyncHostCopy | None
    then: Callable[[], None] | None


class LogBuffer:
    """Appends logged values to their series, and folds them a page at a time.

    A value on the accelerator is cloned there. Its page is folded once a copy has reached the host,
    so that nothing waits unless someone asks for the numbers.
    """

    def __init__(self, stage_metrics: StageMetrics) -> None:
        self.tick = 0
        self._given_size: float | None = None
        self.pages: deque[_Page] = deque()
        self.open_stages: list[StageMetrics] = []
        self._losses: list[tuple[Tensor, Moment]] = []
        self._running_tick: int | None = None
        self._has_splits = self._has_tensors = self.is_tentative = False
        self._moment: Moment = (0, 0, 1, 0, False)
        self.enter(stage_metrics, "closed")

    def enter(self, stage_metrics: StageMetrics, scope: Scope) -> None:
        """Send what is logged from now on, outside a batch, to this scope."""
        self.stage_metrics, self._scope, self._series = stage_metrics, scope, stage_metrics.scopes[scope]
        self._moment = (self.tick, self.tick, 1, 0, False)

    def begin_batch(self, loader_idx: int, step: int | None, size: int | None) -> None:
        """A batch begins. It counts toward `step`, or is a step of its own."""
        self._scope, self._series = loader_idx, self.stage_metrics.scopes[loader_idx]
        self._running_tick = tick = self.tick = self.tick + 1
        self._moment = (tick, tick if step is None else step, size, 0, False)
        self._given_size = None

    def known_size(self) -> int | None:
        """The `batch_size` that `log` was last given in this batch, if that is on the host."""
        return self._given_size if isinstance(self._given_size, int) else None

    @contextmanager
    def tentative(self, may_be_put_back: bool) -> Iterator[None]:
        """A start hook runs inside. If its batch may come again, what it logs is not folded meanwhile."""
        self.is_tentative = may_be_put_back
        try:
            yield
        finally:
            self.is_tentative = False

    def discard_batch(self) -> None:
        """Drop what was logged in the batch that had begun, since it will come again."""
        for series in self.stage_metrics.by_name.values():
            while series.moments and series.moments[-1][TICK] == self.tick:
                del series.values[-1], series.moments[-1]
        self.tick -= 1

    def set_split(self, length: int) -> None:
        """A split of this length begins; 0 ends the batch's splits."""
        self._moment = (*self._moment[:LENGTH], length, False)
        self._has_splits = True
        self._running_tick = self.tick if length else None

    def record(self, name: str, value: Any, batch_size: int | None, options: tuple[Any, ...]) -> None:
        """Append one logged value."""
        series = self._series.get(name)
        if series is None or series.options != options:
            if is_metric(value):
                self._record_metric(series, name, value, batch_size, options)
                return
            series = self.stage_metrics.declare(self._scope, name, value, options)
        moment = self._moment if batch_size is None else self._sized(name, batch_size)
        if type(value) is Tensor and value.is_cpu and value.numel() == 1:
            series.values.append(value.item())
        else:
            series.values.append(value if type(value) is float else self._snapshot(name, value))
        series.moments.append(moment)

    def _record_metric(
        self,
        series: LoggedMetric | None,
        name: str,
        metric: Any,
        batch_size: int | None,
        options: tuple[Any, ...],
    ) -> None:
        """Append a torchmetrics object's values for this batch, or a mark that it is to be computed."""
        if series is None or series.metric is not metric or series.given_options != options:
            series = self.stage_metrics.declare(self._scope, name, metric, options)
            self._check_unshared(series, metric)
        series.metric, series.metric_updates = metric, metric.update_count
        plan = series.plan
        values = {name: math.nan}
        if plan.on_step:
            values = batch_values(self.stage_metrics.module, str(plan.metric_path), metric, name)
        for key, value in values.items():
            target = (
                series if key == name else self.stage_metrics.declare_key(self._scope, series, key, options)
            )
            moment = self._moment if batch_size is None else self._sized(key, batch_size)
            target.values.append(self._snapshot(key, value))
            target.moments.append(moment)

    def _check_unshared(self, series: LoggedMetric, metric: Any) -> None:
        """Refuse a metric that would add up the batches of two stages, or of two loaders, under one name."""
        if (
            not isinstance(self._scope, int) or self.stage_metrics not in self.open_stages
        ):  # Outside a batch, or muted.
            return
        for stage_metrics in self.open_stages:
            for (scope, _), other in stage_metrics.by_name.items():
                suffixes = {other.plan.suffix, series.plan.suffix}
                is_elsewhere = stage_metrics is not self.stage_metrics or (
                    len(suffixes) > 1 and all(suffixes)
                )
                if scope != "batch" or other.metric is not metric or not is_elsewhere:
                    continue
                was_not_reset = metric.update_count > other.metric_updates > 0
                if other.plan.on_epoch or (series.plan.on_epoch and was_not_reset):
                    raise ValueError(
                        f"self.log({series.plan.name!r}) received a metric that also holds the batches "
                        f"logged as {other.plan.name + other.plan.suffix!r} in {stage_metrics.stage.step_name}, so "
                        "it would mix both. Give each stage and each loader its own, with metric.clone()."
                    )

    def _sized(self, name: str, batch_size: Any) -> Moment:
        tick, step, size, length, _ = self._moment
        if type(batch_size) is not int and not isinstance(batch_size, Tensor | numbers.Real):
            raise TypeError(
                f"self.log({name!r}) expected a number as batch_size, received {describe(batch_size)}."
            )
        self._given_size = batch_size if isinstance(batch_size, int) else self._snapshot(name, batch_size)
        is_count = size is not None and (isinstance(self._given_size, Tensor) or self._given_size != size)
        return tick, step, self._given_size, length, is_count

    def check_loss(self, loss: Tensor) -> None:
        """Have a training loss checked for NaN and infinity."""
        if loss.is_cpu:
            if not math.isfinite(value := loss.item()):
                _warn_of_loss(value, self._moment)
        else:
            self._losses.append((loss.detach().reshape(()), self._moment))
            self._has_tensors = True

    def _snapshot(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.full_tensor() if hasattr(value, "full_tensor") else value  # Sharded, under FSDP.
            if not value.is_cuda:
                return value.item()
            self._has_tensors = True
            return (value.detach() if value.ndim == 0 else value.detach().reshape(())).clone()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        remedy = (
            "Use self.log_dict" if isinstance(value, dict) else "Reduce it first, with .mean() for example"
        )
        raise ValueError(
            f"self.log({name!r}) expected one number or a torchmetrics metric, received {describe(value)}. "
            f"{remedy}."
        )

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Whatever is logged inside counts nowhere."""
        kept = self.stage_metrics, self._series, self._losses
        self.stage_metrics = StageMetrics(self.stage_metrics.stage, self.stage_metrics.module)
        self._series, self._losses = {}, []
        try:
            yield
        finally:
            self.stage_metrics, self._series, self._losses = kept

    @contextmanager
    def apart(self) -> Iterator[StageMetrics]:
        """Whatever is logged inside goes to the new ledger that this gives."""
        kept = self.stage_metrics, self._scope, self._series, self._moment
        stage = (
            Stage.TRAINING if self.stage_metrics.stage is Stage.SANITY_CHECKING else self.stage_metrics.stage
        )
        self.open_stages.append(stage_metrics := StageMetrics(stage, self.stage_metrics.module))
        self.enter(stage_metrics, "epoch")
        try:
            yield stage_metrics
        finally:
            self.open_stages.remove(stage_metrics)
            self.stage_metrics, self._scope, self._series, self._moment = kept

    def turn_page(self, then: Callable[[], None] | None = None) -> None:
        """Take the entries off the tape. `then` runs once they, and none that came later, are folded."""
        running = self._running_tick if self._has_splits or self.is_tentative else None
        pending = [
            series
            for stage_metrics in self.open_stages
            for series in stage_metrics.by_name.values()
            if series.values
        ]
        entries = [
            (series, taken) for series in pending if (taken := series.take(running, self.is_tentative))[0]
        ]
        download = None
        if self._has_tensors:
            found = [loss for loss, _ in self._losses]
            for _, (values, moments) in entries:
                found += values + [moment[SIZE] for moment in moments]
            download = AsyncHostCopy([item for item in found if not isinstance(item, int | float | None)])
        self.pages.append(_Page(entries, self._losses, download, then))
        self._losses = []

    def fold(self, wait: bool) -> None:
        """Fold the pages that have been turned: all of them, or those whose numbers are on the host."""
        while self.pages and (wait or self.pages[0].download is None or self.pages[0].download.is_ready()):
            page = self.pages.popleft()
            known = {} if page.download is None else page.download.numbers()
            for series, (values, moments) in page.entries:
                if known:
                    values = [known.get(id(value), value) for value in values]
                    moments = [
                        (*m[:SIZE], known[id(m[SIZE])], *m[LENGTH:]) if id(m[SIZE]) in known else m
                        for m in moments
                    ]
                series.fold(values, moments, self._has_splits)
            for loss, moment in page.losses:
                if not math.isfinite(known[id(loss)]):
                    _warn_of_loss(known[id(loss)], moment)
            if page.then is not None:
                page.then()

    def flush(self, wait: bool = True) -> None:
        """Fold everything that has been logged."""
        self.turn_page()
        self.fold(wait)


def _warn_of_loss(loss: float, moment: Moment) -> None:
    warn(f"The training loss is {loss} at global step {moment[STEP]}.")
