"""Logged values once they are numbers: agreed between processes, kept as the latest, and written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..distributed.strategy import Strategy
from ..state import Progress, Stage
from ..utils.messages import did_you_mean
from .buffer import LogBuffer
from .logged_metric import RankValue
from .options import Reduce
from .reduction import CUSTOM, RunningReduction
from .stage_metrics import StageMetrics
from .values import epoch_values

Shares = dict[str, RankValue]


class MonitoredValue(NamedTuple):
    """A logged value. `stamp` grows with each fresh value of the same name."""

    value: float
    version: int


class MonitorError(ValueError):
    """Something monitors a name that the run does not log."""

    def __init__(self, name: str, logged: list[str]) -> None:
        super().__init__(name, logged)
        self.name, self._logged = name, logged

    def __str__(self) -> str:
        return (
            f"{self.name!r} is monitored but was never logged.{did_you_mean(self.name, self._logged)} The "
            f"logged names are {self._logged}. Monitor one of them, or call self.log({self.name!r}, value) "
            "in the module."
        )


class MetricTracker:
    """The latest value of every name, and the loggers' points.

    `write_points`, `agree_on_steps`, `reduce` and `state_dict` need all processes.

    Args:
        write: Hands a point to the loggers.
    """

    def __init__(
        self,
        module: nn.Module,
        progress: Progress,
        strategy: Strategy,
        write: Callable[[Mapping[str, float], int], None],
    ) -> None:
        self.buffer = LogBuffer(StageMetrics(Stage.TRAINING, module))
        self.logged: dict[str, float] = {}
        self.may_still_log: Callable[[], bool] = lambda: False
        """Whether a part of the run that could log a new name has yet to run. A fit sets this."""
        self._progress, self._strategy, self._write = progress, strategy, write
        self._latest: dict[str, MonitoredValue] = {}
        self._monitored: dict[str, MonitoredValue] = {}
        self._bar_names: dict[str, None] = {}
        self._points: list[tuple[tuple[int, int, int], Shares]] = []  # By (tick, step, epoch).

    def latest(self, wait: bool = True) -> dict[str, float]:
        """The latest value of every name. Where processes have not yet agreed on it, this process's."""
        self.buffer.flush(wait)
        for stage_metrics in self.buffer.open_stages:
            shares = _step_shares(stage_metrics) | _epoch_shares(stage_metrics, of_batches=False)
            if wait and self.buffer.is_tentative:
                held = [
                    series
                    for series in stage_metrics.by_name.values()
                    if series.values and series.plan.on_step
                ]
                shares |= {series.plan.step_name: series.provisional_share() for series in held}
            known = {name: share for name, share in shares.items() if share.metric is None}
            values = self._results(stage_metrics, known, _function_results(stage_metrics, known))
            is_alone = self._strategy.world_size == 1
            self._keep(
                known, values, monitor=is_alone and stage_metrics.stage is Stage.TRAINING, is_agreed=is_alone
            )
        return {name: reading.value for name, reading in self._latest.items()}

    def progress_bar_values(self) -> dict[str, float]:
        """The latest values that were logged with `prog_bar=True`, without waiting for the accelerator."""
        latest = self.latest(wait=False)
        return {name: latest[name] for name in self._bar_names if name in latest}

    def monitor(self, name: str, strict: bool = True) -> MonitoredValue | None:
        """The latest value of `name` that is fit to act on: no sanity check's or partial validation's."""
        latest = self.latest()
        if name in self._monitored or not strict:
            return self._monitored.get(name)
        pending = [
            series.plan
            for stage_metrics in self.buffer.open_stages
            for series in stage_metrics.by_name.values()
            if series.plan.on_epoch and series.plan.metric_path not in stage_metrics.metric_paths
        ]
        names = sorted({*latest, *(plan.epoch_name for plan in pending)})
        # A metric that has not been computed yet may give a dict, whose keys are unknown.
        if name in names or any(plan.metric_path for plan in pending) or self.may_still_log():
            return None
        raise MonitorError(name, names)

    def add_point(self, stage_metrics: StageMetrics) -> None:
        """Make the loggers' next point from the per-step values, once they are on the host."""
        progress = self._progress
        is_early = (
            stage_metrics.stage is Stage.TRAINING and progress.batches_in_window > 0
        )  # For its window's step.
        place = (self.buffer.tick, progress.global_step + is_early, progress.epoch)
        self.buffer.turn_page(partial(self._make_point, stage_metrics, place))
        self.buffer.fold(wait=False)

    def _make_point(self, stage_metrics: StageMetrics, place: tuple[int, int, int]) -> None:
        shares = {s.plan.step_name: s.take_point() for s in stage_metrics.by_name.values() if s.unwritten}
        self._points.append((place, shares))
        if self._strategy.world_size == 1:
            self._write_queued(stage_metrics, [self._points])

    def write_points(self, stage_metrics: StageMetrics) -> None:
        """Write every point that has been added."""
        self.buffer.fold(wait=True)
        self._write_queued(stage_metrics, self._strategy.gather_objects(self._points))

    def _write_queued(
        self, stage_metrics: StageMetrics, queues: list[list[tuple[tuple[int, int, int], Shares]]]
    ) -> None:
        self._points = []
        by_place: dict[tuple[int, int, int], list[Shares]] = defaultdict(list)
        for queue in queues:
            for place, shares in queue:
                by_place[place].append(shares)
        for (_, step, epoch), parts in sorted(by_place.items()):
            shares, values = self._agree(stage_metrics, parts)
            self._keep(shares, values, monitor=stage_metrics.stage is Stage.TRAINING)
            self._send(
                stage_metrics, {name: values[name] for name in values if shares[name].to_logger}, step, epoch
            )

    def sync_step_values(self, stage_metrics: StageMetrics, monitor: bool = True) -> None:
        """Make the latest per-step values the same on all processes."""
        self.buffer.flush()
        self._keep(
            *self._agree(stage_metrics, self._strategy.gather_objects(_step_shares(stage_metrics))), monitor
        )

    def reduce(self, stage_metrics: StageMetrics, monitor: bool) -> None:
        """Turn what has been logged per epoch into the epoch's metrics."""
        self.buffer.flush()
        own = _epoch_shares(stage_metrics, of_batches=True) | _epoch_shares(stage_metrics, of_batches=False)
        shares, values = self._agree(stage_metrics, self._strategy.gather_objects(own))
        _compute_metrics(stage_metrics, shares, values)
        for series in stage_metrics.by_name.values():
            series.epoch_tally = RunningReduction(series.plan.how)
        self.buffer.tick += 1
        self._keep(
            {name: share._replace(tick=self.buffer.tick) for name, share in shares.items()}, values, monitor
        )
        stage_metrics.metrics |= values
        stage_metrics.unwritten |= {name: values[name] for name in values if shares[name].to_logger}

    def write_epoch(self, stage_metrics: StageMetrics) -> None:
        """Write the epoch's metrics as one point."""
        self._send(stage_metrics, stage_metrics.unwritten, self._progress.global_step, self._progress.epoch)
        stage_metrics.unwritten = {}

    @contextmanager
    def as_one_point(self) -> Iterator[None]:
        """What is logged inside belongs to no epoch, and is written as a point of its own."""
        with self.buffer.apart() as stage_metrics:
            yield
            self.reduce(stage_metrics, monitor=False)
            self.write_epoch(stage_metrics)

    def _agree(self, stage_metrics: StageMetrics, parts: list[Shares]) -> tuple[Shares, dict[str, float]]:
        shares = _merge(parts)
        by_function = _function_results(stage_metrics, shares)
        if any(share.tally.how == CUSTOM for share in shares.values()):  # Not every process has the function.
            for found in self._strategy.gather_objects(by_function):
                by_function = found | by_function
        return shares, self._results(stage_metrics, shares, by_function)

    def _results(
        self, stage_metrics: StageMetrics, shares: Shares, by_function: dict[str, float]
    ) -> dict[str, float]:
        custom = stage_metrics.saved_results | by_function
        return {
            name: custom[name] if share.tally.how == CUSTOM else share.tally.result(share.tally.how)
            for name, share in shares.items()
            if share.metric is None and (share.tally.how != CUSTOM or name in custom)
        }

    def _keep(self, shares: Shares, values: dict[str, float], monitor: bool, is_agreed: bool = True) -> None:
        for name, value in values.items():
            share = shares[name]
            reading = MonitoredValue(value, share.tick)
            if share.to_bar:
                self._bar_names[name] = None
            for table in (self._latest, self._monitored) if monitor else (self._latest,):
                for alias in (name, *share.aliases):
                    stamp = table[alias].version if alias in table else -1
                    if reading.version > stamp or (reading.version == stamp and is_agreed):
                        table[alias] = reading

    def _send(self, stage_metrics: StageMetrics, values: dict[str, float], step: int, epoch: int) -> None:
        if values and stage_metrics.stage is not Stage.SANITY_CHECKING:
            self.logged |= values
            point = {"epoch": epoch, **values}
            self._write(point, int(point.pop("step", step)))

    def clear(self) -> None:
        """Drop all values, after the sanity check."""
        for table in (self._latest, self._monitored, self._bar_names):
            table.clear()

    def state_dict(self) -> dict[str, Any]:
        """The latest values. It also brings every open ledger to where its own `state_dict` is whole."""
        self.buffer.flush()
        for stage_metrics in self.buffer.open_stages:
            self.write_points(stage_metrics)
            shares = _step_shares(stage_metrics) | _epoch_shares(stage_metrics, of_batches=True)
            custom = {name: share for name, share in shares.items() if share.tally.how == CUSTOM}
            stage_metrics.saved_results = self._agree(stage_metrics, self._strategy.gather_objects(custom))[1]
        return {
            "tick": self.buffer.tick,
            "latest": {name: tuple(reading) for name, reading in self._latest.items()},
            "monitored": {name: tuple(reading) for name, reading in self._monitored.items()},
            "bar_names": list(self._bar_names),
            "logged": dict(self.logged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.buffer.tick = state["tick"]
        self._latest = {name: MonitoredValue(*reading) for name, reading in state["latest"].items()}
        self._monitored = {name: MonitoredValue(*reading) for name, reading in state["monitored"].items()}
        self._bar_names = dict.fromkeys(state["bar_names"])
        self.logged = dict(state["logged"])


def _compute_metrics(stage_metrics: StageMetrics, shares: Shares, values: dict[str, float]) -> None:
    """Add the values of the torchmetrics objects among `shares`, and a share for each key of a dict."""
    logged = {
        (plan.logged_as or plan.name, plan.suffix): (plan, share)
        for share in shares.values()
        if (plan := share.metric) is not None
    }
    for name, suffix in sorted(logged):  # `compute` is a collective, so all processes go in one order.
        plan, share = logged[name, suffix]
        stage_metrics.metric_paths.add(str(plan.metric_path))
        for key, value in epoch_values(stage_metrics.module, str(plan.metric_path), name).items():
            named = replace(plan, name=key)
            if key != name and named.epoch_name in values:
                raise ValueError(
                    f"The metric logged as {name!r} gives {named.epoch_name!r}, which is logged already. "
                    "Use another name or prefix for one of them."
                )
            values[named.epoch_name], shares[named.epoch_name] = value, share._replace(aliases=named.aliases)


def _step_shares(stage_metrics: StageMetrics) -> Shares:
    return {s.plan.step_name: s.step_share() for s in stage_metrics.by_name.values() if s.step_tally.count}


def _epoch_shares(stage_metrics: StageMetrics, of_batches: bool) -> Shares:
    return {
        series.plan.epoch_name: series.epoch_share()
        for (scope, _), series in stage_metrics.by_name.items()
        if series.epoch_tally.count and (scope == "batch") == of_batches
    }


def _function_results(stage_metrics: StageMetrics, shares: Shares) -> dict[str, float]:
    """The values of the names whose `reduce_fx` is a user's function that this process has."""
    functions: dict[str, Reduce] = {
        name: series.reduce_fx
        for series in stage_metrics.by_name.values()
        if series.plan.how == CUSTOM and callable(series.reduce_fx)
        for name in (series.plan.step_name, series.plan.epoch_name)
    }
    return {name: shares[name].tally.result(functions[name]) for name in shares if name in functions}


def _merge(parts: Iterable[Shares]) -> Shares:
    """All processes' shares, matched by name."""
    by_name: dict[str, list[RankValue]] = defaultdict(list)
    for part in parts:
        for name, share in part.items():
            by_name[name].append(share)
    merged = {}
    for name, shares in by_name.items():
        counted = shares[:1] if shares[0].is_agreed else sorted(shares, key=lambda share: share.tick)
        first, *rest = [share for share in counted if share.step == counted[-1].step]
        for share in rest:
            first.tally.merge(share.tally)
        merged[name] = first._replace(tick=counted[-1].tick)
    return merged
