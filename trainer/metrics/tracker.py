"""Logged values once they are numbers: merged across ranks, kept as the latest, and sent to the loggers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..distributed.strategy import Strategy
from ..state import Progress, Stage
from ..utils.messages import did_you_mean
from .buffer import LogBuffer
from .metric_objects import compute_values
from .reduction import CUSTOM, RunningReduction
from .stage_metrics import RankValue, StageMetrics

RankValues = dict[str, RankValue]


class MonitoredValue(NamedTuple):
    """A logged value. `version` grows with each fresh value of the same name."""

    value: float
    version: int

    @property
    def stamp(self) -> int:
        """Another name for `version`."""
        return self.version


class MonitorError(ValueError):
    """Something monitors a name that the run does not log."""

    def __init__(self, name: str, logged: list[str]) -> None:
        super().__init__(name, logged)
        self.name = name
        self._logged = logged

    def __str__(self) -> str:
        return (
            f"{self.name!r} is monitored but was never logged.{did_you_mean(self.name, self._logged)} The "
            f"logged names are {self._logged}. Monitor one of them, or call self.log({self.name!r}, value) "
            "in the module."
        )


class _PointTime(NamedTuple):
    """When a point was added. It is the same on all ranks, and so matches their points."""

    tick: int
    step: int
    epoch: int


class MetricTracker:
    """Keeps the latest value of every name, and writes points: the values that loggers get at one step.

    All ranks must call `write_points`, `sync_step_values`, `reduce` and `state_dict` together.

    Args:
        write: Hands a point and its step to the loggers.
    """

    def __init__(
        self,
        module: nn.Module,
        progress: Progress,
        strategy: Strategy,
        write: Callable[[Mapping[str, float], int], None],
    ) -> None:
        self.buffer = LogBuffer(StageMetrics(Stage.TRAINING, module))
        self.logged: dict[str, float] = {}  # What the loggers were last given of each name.
        # Whether a phase that could log a new name has yet to run. A fit sets this.
        self.may_still_log: Callable[[], bool] = lambda: False
        self._progress = progress
        self._strategy = strategy
        self._gather = strategy.communicator.gather_data_parallel  # Ranks that share their data count once.
        self._write = write
        self._latest: dict[str, MonitoredValue] = {}
        self._monitored: dict[str, MonitoredValue] = {}
        self._bar_names: dict[str, None] = {}  # An ordered set.
        self._points: list[tuple[_PointTime, RankValues]] = []  # This rank's, until they are written.

    def latest(self, wait: bool = True) -> dict[str, float]:
        """The latest value of every name. Where the ranks' values have not been merged yet, this rank's."""
        self.buffer.flush(wait)
        is_only_rank = self._strategy.world_size == 1
        for stage_metrics in self.buffer.open_stages:
            own = stage_metrics.rank_step_values() | stage_metrics.rank_epoch_values(from_batches=False)
            if wait and self.buffer.is_tentative:
                for metric in stage_metrics.by_name.values():
                    if metric.values and metric.options.on_step:
                        own[metric.options.step_name] = metric.tentative_step_value()
            own = {name: value for name, value in own.items() if not value.needs_compute}
            results = _results(stage_metrics, own, _custom_results(stage_metrics, own))
            monitor = is_only_rank and stage_metrics.stage is Stage.TRAINING
            self._keep(own, results, monitor, is_merged=is_only_rank)
        return {name: latest.value for name, latest in self._latest.items()}

    def progress_bar_values(self) -> dict[str, float]:
        """The latest values that were logged with `prog_bar=True`, without waiting for the GPU."""
        latest = self.latest(wait=False)
        return {name: latest[name] for name in self._bar_names if name in latest}

    def monitor(self, name: str, strict: bool = True) -> MonitoredValue | None:
        """The latest value of `name`, except from a sanity check or a validation that was cut short.

        It is `None` if there is none yet. With `strict`, a name that will never be logged is an error.
        """
        latest = self.latest()
        if name in self._monitored or not strict:
            return self._monitored.get(name)
        pending = [
            metric.options
            for stage_metrics in self.buffer.open_stages
            for metric in stage_metrics.by_name.values()
            if metric.options.on_epoch and metric.options.metric_path not in stage_metrics.computed_paths
        ]
        names = sorted({*latest, *(options.epoch_name for options in pending)})
        # A torchmetrics object that has not been computed yet may give a dict, whose keys are unknown.
        if name in names or any(options.metric_path for options in pending) or self.may_still_log():
            return None
        raise MonitorError(name, names)

    def add_point(self, stage_metrics: StageMetrics) -> None:
        """Make a point of the per-step values, once they are on the host. A single rank writes it then."""
        step = self._progress.global_step
        if stage_metrics.stage is Stage.TRAINING and self._progress.batches_in_window > 0:
            step += 1  # The values belong to the update that will end this accumulation window.
        time = _PointTime(self.buffer.tick, step, self._progress.epoch)
        self.buffer.end_chunk(partial(self._make_point, stage_metrics, time))
        self.buffer.fold(wait=False)

    def _make_point(self, stage_metrics: StageMetrics, time: _PointTime) -> None:
        unwritten = [metric for metric in stage_metrics.by_name.values() if metric.is_unwritten]
        values = {metric.options.step_name: metric.take_point_value() for metric in unwritten}
        if self._strategy.world_size == 1:
            self._write_point(stage_metrics, time, [values])
        else:
            self._points.append((time, values))

    def write_points(self, stage_metrics: StageMetrics) -> None:
        """Write every point that any rank has added."""
        self.buffer.fold(wait=True)
        by_time: dict[_PointTime, list[RankValues]] = defaultdict(list)
        for points in self._gather(self._points):
            for time, values in points:
                by_time[time].append(values)
        self._points = []
        for time in sorted(by_time):
            self._write_point(stage_metrics, time, by_time[time])

    def _write_point(self, stage_metrics: StageMetrics, time: _PointTime, per_rank: list[RankValues]) -> None:
        merged, results = self._merge(stage_metrics, per_rank)
        self._keep(merged, results, monitor=stage_metrics.stage is Stage.TRAINING)
        self._send(stage_metrics, _for_loggers(merged, results), time.step, time.epoch)

    def sync_step_values(self, stage_metrics: StageMetrics, monitor: bool = True) -> None:
        """Make the latest per-step values the same on all ranks."""
        self.buffer.flush()
        merged, results = self._merge(stage_metrics, self._gather(stage_metrics.rank_step_values()))
        self._keep(merged, results, monitor)

    def reduce(self, stage_metrics: StageMetrics, monitor: bool) -> None:
        """Reduce what has been logged per epoch, over all ranks. With `monitor`, callbacks may act on it."""
        self.buffer.flush()
        own = stage_metrics.rank_epoch_values(from_batches=True) | stage_metrics.rank_epoch_values(
            from_batches=False
        )
        merged, results = self._merge(stage_metrics, self._gather(own))
        _compute_metric_objects(stage_metrics, merged, results)
        for metric in stage_metrics.by_name.values():
            metric.epoch_reduction = RunningReduction(metric.options.reduce_fx)
        self.buffer.tick += 1
        merged = {name: value._replace(tick=self.buffer.tick) for name, value in merged.items()}
        self._keep(merged, results, monitor)
        stage_metrics.epoch_values |= results
        stage_metrics.unwritten |= _for_loggers(merged, results)

    def write_epoch(self, stage_metrics: StageMetrics) -> None:
        """Write the epoch's reduced values as one point."""
        self._send(stage_metrics, stage_metrics.unwritten, self._progress.global_step, self._progress.epoch)
        stage_metrics.unwritten = {}

    @contextmanager
    def as_one_point(self) -> Iterator[None]:
        """What is logged inside this block belongs to no epoch, and is written as a point of its own."""
        with self.buffer.redirected() as stage_metrics:
            yield
            self.reduce(stage_metrics, monitor=False)
            self.write_epoch(stage_metrics)

    def _merge(
        self, stage_metrics: StageMetrics, per_rank: list[RankValues]
    ) -> tuple[RankValues, dict[str, float]]:
        """The ranks' values merged by name, and the number that each comes to."""
        merged = per_rank[0] if len(per_rank) == 1 else _merge_ranks(per_rank)
        custom: dict[str, float] = {}
        if any(value.reduction.name == CUSTOM for value in merged.values()):
            custom = _custom_results(stage_metrics, merged)
            # Only the ranks that logged it have the function.
            for found in self._gather(custom):
                custom = found | custom
        return merged, _results(stage_metrics, merged, custom)

    def _keep(
        self, values: RankValues, results: dict[str, float], monitor: bool, is_merged: bool = True
    ) -> None:
        """Make the results the latest. A rank's own result never replaces a merged one of the same tick."""
        tables = (self._latest, self._monitored) if monitor else (self._latest,)
        for name, result in results.items():
            options, tick = values[name].options, values[name].tick
            if options.prog_bar:
                self._bar_names[name] = None
            fresh = MonitoredValue(result, tick)
            for table in tables:
                for alias in (name, *options.aliases):
                    kept_tick = table[alias].version if alias in table else -1
                    if tick > kept_tick or (tick == kept_tick and is_merged):
                        table[alias] = fresh

    def _send(self, stage_metrics: StageMetrics, results: dict[str, float], step: int, epoch: int) -> None:
        if results and stage_metrics.stage is not Stage.SANITY_CHECKING:
            self.logged |= results
            point = {"epoch": epoch, **results}
            self._write(point, int(point.pop("step", step)))

    def clear(self) -> None:
        """Drop all values, after the sanity check."""
        for table in (self._latest, self._monitored, self._bar_names):
            table.clear()

    def state_dict(self) -> dict[str, Any]:
        """The latest values. It first writes what is pending, as `StageMetrics.state_dict` needs."""
        self.buffer.flush()
        for stage_metrics in self.buffer.open_stages:
            self.write_points(stage_metrics)
            custom: RankValues = {}
            if any(metric.options.reduce_fx == CUSTOM for metric in stage_metrics.by_name.values()):
                own = stage_metrics.rank_step_values() | stage_metrics.rank_epoch_values(from_batches=True)
                custom = {name: value for name, value in own.items() if value.reduction.name == CUSTOM}
            _, stage_metrics.saved_results = self._merge(stage_metrics, self._gather(custom))
        return {
            "tick": self.buffer.tick,
            "latest": {name: tuple(value) for name, value in self._latest.items()},
            "monitored": {name: tuple(value) for name, value in self._monitored.items()},
            "bar_names": list(self._bar_names),
            "logged": dict(self.logged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.buffer.tick = state["tick"]
        self._latest = {name: MonitoredValue(*value) for name, value in state["latest"].items()}
        self._monitored = {name: MonitoredValue(*value) for name, value in state["monitored"].items()}
        self._bar_names = dict.fromkeys(state["bar_names"])
        self.logged = dict(state["logged"])


def _merge_ranks(per_rank: list[RankValues]) -> RankValues:
    by_name: dict[str, list[RankValue]] = defaultdict(list)
    for rank_values in per_rank:
        for name, value in rank_values.items():
            by_name[name].append(value)
    merged = {}
    for name, values in by_name.items():
        counted = values[:1] if values[0].options.rank_zero_only else sorted(values, key=lambda one: one.tick)
        newest = counted[-1]
        first, *others = [value for value in counted if value.step == newest.step]
        for other in others:
            first.reduction.merge(other.reduction)
        merged[name] = first._replace(tick=newest.tick)
    return merged


def _custom_results(stage_metrics: StageMetrics, values: RankValues) -> dict[str, float]:
    """The results of the names whose `reduce_fx` is a function of the user's that this rank has."""
    functions = {
        name: metric.reduce_fx
        for metric in stage_metrics.by_name.values()
        if metric.options.reduce_fx == CUSTOM and callable(metric.reduce_fx)
        for name in (metric.options.step_name, metric.options.epoch_name)
    }
    return {name: values[name].reduction.result(functions[name]) for name in values if name in functions}


def _results(stage_metrics: StageMetrics, values: RankValues, custom: dict[str, float]) -> dict[str, float]:
    """The number that each value comes to, except those that a torchmetrics object has to compute."""
    custom = stage_metrics.saved_results | custom
    results = {}
    for name, value in values.items():
        if value.needs_compute:
            continue
        if value.reduction.name != CUSTOM:
            results[name] = value.reduction.result()
        elif name in custom:
            results[name] = custom[name]
    return results


def _compute_metric_objects(
    stage_metrics: StageMetrics, values: RankValues, results: dict[str, float]
) -> None:
    """Add what the torchmetrics objects among `values` compute to `results`, and a dict's keys to both."""
    to_compute = {
        (value.options.logged_as or value.options.name, value.options.suffix): value
        for value in values.values()
        if value.needs_compute
    }
    for name, suffix in sorted(to_compute):  # `compute` is a collective, so all ranks need the same order.
        value = to_compute[name, suffix]
        path = str(value.options.metric_path)
        stage_metrics.computed_paths.add(path)
        for key, result in compute_values(stage_metrics.module, path, name).items():
            options = replace(value.options, name=key)
            if key != name and options.epoch_name in results:
                raise ValueError(
                    f"The metric logged as {name!r} gives {options.epoch_name!r}, which is logged already. "
                    "Use another name or prefix for one of them."
                )
            results[options.epoch_name] = result
            values[options.epoch_name] = value._replace(options=options)


def _for_loggers(values: RankValues, results: dict[str, float]) -> dict[str, float]:
    return {name: result for name, result in results.items() if values[name].options.logger}
