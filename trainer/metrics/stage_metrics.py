"""The names logged in one stage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor, nn

from ..state import Stage
from ..utils.messages import describe
from .finding import is_metric, metric_at, path_of
from .logged_metric import LoggedMetric, MetricOptions
from .options import LogOptions
from .reduction import reduction_name

# Where `log` is called from: a batch of the loader with this index; a hook between batches;
# `*_epoch_end(result)`, which sees all processes' steps; or a hook that is too late for the epoch.
Scope = int | Literal["epoch", "result", "closed"]
_ARGUMENTS = {
    "how": "reduce_fx",
    "to_logger": "logger",
    "to_bar": "prog_bar",
    "is_agreed": "rank_zero_only",
    "metric_path": "which torchmetrics object the value is",
}


class StageMetrics:
    """A stage's series, and the metrics that this epoch has reduced from them."""

    def __init__(self, stage: Stage, module: nn.Module, loader_names: Sequence[str] = ()) -> None:
        self.stage, self.module, self.loader_names = stage, module, loader_names
        self.scopes: dict[Scope, dict[str, LoggedMetric]] = defaultdict(dict)
        self.by_name: dict[tuple[str, str], LoggedMetric] = {}
        self.metrics: dict[str, float] = {}
        self.unwritten: dict[str, float] = {}
        self.metric_paths: set[str] = set()
        self.saved_results: dict[str, float] = {}  # Stands in for a `reduce_fx` that a resume has lost.
        self.has_step_values = False

    def declare(self, scope: Scope, name: str, value: Any, options: tuple[Any, ...]) -> LoggedMetric:
        """Check a name's first `log` call in this scope, and return the series that it goes to."""
        plan = self._plan(scope, name, value, LogOptions(*options))
        return self._series_for(scope, plan, options)

    def declare_key(
        self, scope: Scope, parent: LoggedMetric, name: str, options: tuple[Any, ...]
    ) -> LoggedMetric:
        """The series for one key of the dict that a metric gives per step."""
        return self._series_for(scope, replace(parent.plan, name=name, logged_as=parent.plan.name), options)

    def _series_for(self, scope: Scope, plan: MetricOptions, options: tuple[Any, ...]) -> LoggedMetric:
        name = plan.name
        series = self.by_name.setdefault(
            ("batch" if isinstance(scope, int) else scope, name + plan.suffix), LoggedMetric(plan)
        )
        if plan.metric_path and series.plan.metric_path and not (series.values or series.epoch_tally.count):
            series.plan = replace(series.plan, metric_path=plan.metric_path)  # Each epoch may have its own.
        if series.plan != plan:
            changed = [
                _ARGUMENTS.get(field, field)
                for field, value in vars(plan).items()
                if value != getattr(series.plan, field)
            ]
            raise ValueError(
                f"self.log({name!r}) was called with other options earlier (they differ in "
                f"{', '.join(changed)}). Use the same options each time, or another name."
            )
        series.bind(options)
        self.has_step_values |= plan.on_step
        self.scopes[scope][name] = series
        return series

    def _plan(self, scope: Scope, name: str, value: Any, options: LogOptions) -> MetricOptions:
        in_batch = isinstance(scope, int)
        per_step = in_batch and self.stage is Stage.TRAINING
        on_step = per_step if options.on_step is None else options.on_step
        on_epoch = not per_step if options.on_epoch is None else options.on_epoch
        if problem := self._problem(scope, name, value, options._replace(on_step=on_step, on_epoch=on_epoch)):
            raise ValueError(f"self.log({name!r}, {describe(value)}) {problem}.")
        path = None
        if is_metric(value):
            path = path_of(self.module, value, name, options.metric_attribute)
        several = len(self.loader_names) > 1 and options.add_dataloader_idx
        return MetricOptions(
            name=name,
            suffix=f"/{self.loader_names[scope]}" if several and isinstance(scope, int) else "",
            on_step=on_step,
            on_epoch=on_epoch,
            how=reduction_name(options.reduce_fx, "reduce_fx"),
            window=options.window,
            to_logger=options.logger is not False,
            to_bar=options.prog_bar,
            is_agreed=options.rank_zero_only or scope == "result",
            metric_path=path,
        )

    def _problem(self, scope: Scope, name: str, value: Any, options: LogOptions) -> str | None:
        if self.stage is Stage.PREDICTING:
            return "cannot be called while predicting. Return the value from predict_step"
        if scope == "closed":
            return (
                "cannot be called from this hook, since no epoch is open. Log in a step, a batch hook or an "
                "epoch hook, or call trainer.log_metrics"
            )
        if not isinstance(name, str):
            return "expected a string as the name"
        if isinstance(value, Tensor) and value.is_complex():
            return "received a complex value. Log its parts"
        if options.on_step and not isinstance(scope, int):
            return "has on_step=True outside a batch. Leave on_step out"
        return options.problem()

    def reset_metric_objects(self) -> None:
        """Clear the torchmetrics objects that were logged, for the next epoch."""
        paths = {series.plan.metric_path for series in self.by_name.values()} | self.metric_paths
        for path in paths - {None}:
            if (metric := metric_at(self.module, str(path))) is not None:
                metric.reset()

    def clear_epoch(self) -> None:
        """Forget the epoch that has ended, and every series that has nothing left to report."""
        self.metrics, self.unwritten = {}, {}
        self.by_name = {key: series for key, series in self.by_name.items() if series.unwritten}
        for series in self.by_name.values():
            series.split_weight = "time steps"
        for scope in self.scopes.values():
            scope.clear()

    def state_dict(self) -> dict[str, Any]:
        """The tallies and metrics so far."""
        return {
            "series": {key: series.state_dict() for key, series in self.by_name.items()},
            "metrics": dict(self.metrics),
            "unwritten": dict(self.unwritten),
            "metric_paths": sorted(self.metric_paths),
            "saved_results": dict(self.saved_results),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace everything with what `state_dict` returned."""
        for scope in self.scopes.values():
            scope.clear()
        self.by_name = {key: LoggedMetric.from_state_dict(saved) for key, saved in state["series"].items()}
        self.metrics, self.unwritten = dict(state["metrics"]), dict(state["unwritten"])
        self.metric_paths, self.saved_results = set(state["metric_paths"]), dict(state["saved_results"])
