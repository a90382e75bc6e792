"""Logged values once they are numbers: agreed between processes, kept as the latest, and written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..distributed.strategy import Strategy
from ..notices import did_you_mean
from ..state import Progress, Stage
from .ledger import Ledger
from .options import Reduce
from .series import Share
from .tally import CUSTOM, Tally
from .tape import Tape
from .values import epoch_values

Shares = dict[str, Share]


class Reading(NamedTuple):
    """A logged value. `stamp` grows with each fresh value of the same name."""

    value: float
    stamp: int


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


class Logbook:
    """The latest value of every name, and the loggers' points.

    `write_points`, `agree_on_steps`, `reduce` and `state_dict` need all processes.

    Args:
        write: Hands a point to the loggers.
        may_still_log: Whether a part of the run that could log a new name has yet to run.
    """

    def __init__(
        self,
        module: nn.Module,
        progress: Progress,
        strategy: Strategy,
        write: Callable[[Mapping[str, float], int], None],
        may_still_log: Callable[[], bool],
    ) -> None:
        self.tape = Tape(Ledger(Stage.TRAINING, module))
        self.logged: dict[str, float] = {}
        self._may_still_log = may_still_log
        self._progress, self._strategy, self._write = progress, strategy, write
        self._latest: dict[str, Reading] = {}
        self._monitored: dict[str, Reading] = {}
        self._bar_names: dict[str, None] = {}
        self._points: list[tuple[tuple[int, int, int], Shares]] = []  # By (tick, step, epoch).

    def latest(self, wait: bool = True) -> dict[str, float]:
        """The latest value of every name. Where processes have not yet agreed on it, this process's."""
        self.tape.settle(wait)
        for ledger in self.tape.ledgers:
            shares = _step_shares(ledger) | _epoch_shares(ledger, of_batches=False)
            if wait and self.tape.is_tentative:
                held = [series for series in ledger.series.values() if series.values and series.plan.on_step]
                shares |= {series.plan.step_name: series.provisional_share() for series in held}
            known = {name: share for name, share in shares.items() if share.metric is None}
            values = self._results(ledger, known, _function_results(ledger, known))
            is_alone = self._strategy.world_size == 1
            self._keep(known, values, monitor=is_alone and ledger.stage is Stage.TRAINING, is_agreed=is_alone)
        return {name: reading.value for name, reading in self._latest.items()}

    def for_bar(self) -> dict[str, float]:
        """The latest values that were logged with `prog_bar=True`, without waiting for the accelerator."""
        latest = self.latest(wait=False)
        return {name: latest[name] for name in self._bar_names if name in latest}

    def monitor(self, name: str, strict: bool = True) -> Reading | None:
        """The latest value of `name` that is fit to act on: no sanity check's or partial validation's."""
        latest = self.latest()
        if name in self._monitored or not strict:
            return self._monitored.get(name)
        pending = [
            series.plan
            for ledger in self.tape.ledgers
            for series in ledger.series.values()
            if series.plan.on_epoch and series.plan.metric_path not in ledger.metric_paths
        ]
        names = sorted({*latest, *(plan.epoch_name for plan in pending)})
        # A metric that has not been computed yet may give a dict, whose keys are unknown.
        if name in names or any(plan.metric_path for plan in pending) or self._may_still_log():
            return None
        raise MonitorError(name, names)

    def add_point(self, ledger: Ledger) -> None:
        """Make the loggers' next point from the per-step values, once they are on the host."""
        progress = self._progress
        is_early = ledger.stage is Stage.TRAINING and progress.batches_in_window > 0  # For its window's step.
        place = (self.tape.tick, progress.global_step + is_early, progress.epoch)
        self.tape.turn_page(partial(self._make_point, ledger, place))
        self.tape.fold(wait=False)

    def _make_point(self, ledger: Ledger, place: tuple[int, int, int]) -> None:
        shares = {s.plan.step_name: s.take_point() for s in ledger.series.values() if s.unwritten}
        self._points.append((place, shares))
        if self._strategy.world_size == 1:
            self._write_queued(ledger, [self._points])

    def write_points(self, ledger: Ledger) -> None:
        """Write every point that has been added."""
        self.tape.fold(wait=True)
        self._write_queued(ledger, self._strategy.gather_objects(self._points))

    def _write_queued(self, ledger: Ledger, queues: list[list[tuple[tuple[int, int, int], Shares]]]) -> None:
        self._points = []
        by_place: dict[tuple[int, int, int], list[Shares]] = defaultdict(list)
        for queue in queues:
            for place, shares in queue:
                by_place[place].append(shares)
        for (_, step, epoch), parts in sorted(by_place.items()):
            shares, values = self._agree(ledger, parts)
            self._keep(shares, values, monitor=ledger.stage is Stage.TRAINING)
            self._send(ledger, {name: values[name] for name in values if shares[name].to_logger}, step, epoch)

    def agree_on_steps(self, ledger: Ledger, monitor: bool = True) -> None:
        """Make the latest per-step values the same on all processes."""
        self.tape.settle()
        self._keep(*self._agree(ledger, self._strategy.gather_objects(_step_shares(ledger))), monitor)

    def reduce(self, ledger: Ledger, monitor: bool) -> None:
        """Turn what has been logged per epoch into the epoch's metrics."""
        self.tape.settle()
        own = _epoch_shares(ledger, of_batches=True) | _epoch_shares(ledger, of_batches=False)
        shares, values = self._agree(ledger, self._strategy.gather_objects(own))
        _compute_metrics(ledger, shares, values)
        for series in ledger.series.values():
            series.epoch_tally = Tally(series.plan.how)
        self.tape.tick += 1
        self._keep(
            {name: share._replace(tick=self.tape.tick) for name, share in shares.items()}, values, monitor
        )
        ledger.metrics |= values
        ledger.unwritten |= {name: values[name] for name in values if shares[name].to_logger}

    def write_epoch(self, ledger: Ledger) -> None:
        """Write the epoch's metrics as one point."""
        self._send(ledger, ledger.unwritten, self._progress.global_step, self._progress.epoch)
        ledger.unwritten = {}

    @contextmanager
    def as_one_point(self) -> Iterator[None]:
        """What is logged inside belongs to no epoch, and is written as a point of its own."""
        with self.tape.apart() as ledger:
            yield
            self.reduce(ledger, monitor=False)
            self.write_epoch(ledger)

    def _agree(self, ledger: Ledger, parts: list[Shares]) -> tuple[Shares, dict[str, float]]:
        shares = _merge(parts)
        by_function = _function_results(ledger, shares)
        if any(share.tally.how == CUSTOM for share in shares.values()):  # Not every process has the function.
            for found in self._strategy.gather_objects(by_function):
                by_function = found | by_function
        return shares, self._results(ledger, shares, by_function)

    def _results(self, ledger: Ledger, shares: Shares, by_function: dict[str, float]) -> dict[str, float]:
        custom = ledger.saved_results | by_function
        return {
            name: custom[name] if share.tally.how == CUSTOM else share.tally.result(share.tally.how)
            for name, share in shares.items()
            if share.metric is None and (share.tally.how != CUSTOM or name in custom)
        }

    def _keep(self, shares: Shares, values: dict[str, float], monitor: bool, is_agreed: bool = True) -> None:
        for name, value in values.items():
            share = shares[name]
            reading = Reading(value, share.tick)
            if share.to_bar:
                self._bar_names[name] = None
            for table in (self._latest, self._monitored) if monitor else (self._latest,):
                for alias in (name, *share.aliases):
                    stamp = table[alias].stamp if alias in table else -1
                    if reading.stamp > stamp or (reading.stamp == stamp and is_agreed):
                        table[alias] = reading

    def _send(self, ledger: Ledger, values: dict[str, float], step: int, epoch: int) -> None:
        if values and ledger.stage is not Stage.SANITY_CHECKING:
            self.logged |= values
            point = {"epoch": epoch, **values}
            self._write(point, int(point.pop("step", step)))

    def forget(self) -> None:
        """Drop all values, after the sanity check."""
        for table in (self._latest, self._monitored, self._bar_names):
            table.clear()

    def state_dict(self) -> dict[str, Any]:
        """The latest values. It also brings every open ledger to where its own `state_dict` is whole."""
        self.tape.settle()
        for ledger in self.tape.ledgers:
            self.write_points(ledger)
            shares = _step_shares(ledger) | _epoch_shares(ledger, of_batches=True)
            custom = {name: share for name, share in shares.items() if share.tally.how == CUSTOM}
            ledger.saved_results = self._agree(ledger, self._strategy.gather_objects(custom))[1]
        return {
            "tick": self.tape.tick,
            "latest": {name: tuple(reading) for name, reading in self._latest.items()},
            "monitored": {name: tuple(reading) for name, reading in self._monitored.items()},
            "bar_names": list(self._bar_names),
            "logged": dict(self.logged),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.tape.tick = state["tick"]
        self._latest = {name: Reading(*reading) for name, reading in state["latest"].items()}
        self._monitored = {name: Reading(*reading) for name, reading in state["monitored"].items()}
        self._bar_names = dict.fromkeys(state["bar_names"])
        self.logged = dict(state["logged"])


def _compute_metrics(ledger: Ledger, shares: Shares, values: dict[str, float]) -> None:
    """Add the values of the torchmetrics objects among `shares`, and a share for each key of a dict."""
    logged = {
        (plan.logged_as or plan.name, plan.suffix): (plan, share)
        for share in shares.values()
        if (plan := share.metric) is not None
    }
    for name, suffix in sorted(logged):  # `compute` is a collective, so all processes go in one order.
        plan, share = logged[name, suffix]
        ledger.metric_paths.add(str(plan.metric_path))
        for key, value in epoch_values(ledger.module, str(plan.metric_path), name).items():
            named = replace(plan, name=key)
            if key != name and named.epoch_name in values:
                raise ValueError(
                    f"The metric logged as {name!r} gives {named.epoch_name!r}, which is logged already. "
                    "Use another name or prefix for one of them."
                )
            values[named.epoch_name], shares[named.epoch_name] = value, share._replace(aliases=named.aliases)


def _step_shares(ledger: Ledger) -> Shares:
    return {s.plan.step_name: s.step_share() for s in ledger.series.values() if s.step_tally.count}


def _epoch_shares(ledger: Ledger, of_batches: bool) -> Shares:
    return {
        series.plan.epoch_name: series.epoch_share()
        for (scope, _), series in ledger.series.items()
        if series.epoch_tally.count and (scope == "batch") == of_batches
    }


def _function_results(ledger: Ledger, shares: Shares) -> dict[str, float]:
    """The values of the names whose `reduce_fx` is a user's function that this process has."""
    functions: dict[str, Reduce] = {
        name: series.reduce_fx
        for series in ledger.series.values()
        if series.plan.how == CUSTOM and callable(series.reduce_fx)
        for name in (series.plan.step_name, series.plan.epoch_name)
    }
    return {name: shares[name].tally.result(functions[name]) for name in shares if name in functions}


def _merge(parts: Iterable[Shares]) -> Shares:
    """All processes' shares, matched by name."""
    by_name: dict[str, list[Share]] = defaultdict(list)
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
