"""What one stage has logged in this epoch: a `LoggedMetric` for each name, held by a `StageMetrics`."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Final, Literal, NamedTuple, TypedDict

from torch import Tensor, nn

from ..state import Stage
from ..utils import nested
from ..utils.messages import describe, warn
from .metric_objects import is_metric, metric_at, path_of
from .options import LogArguments, MetricOptions
from .reduction import Reduce, RunningReduction, reduction_name

# Where `log` is called from: a batch of the loader with this index; a hook between batches;
# `*_epoch_end(result)`, which sees the outputs of all ranks; or a hook that is too late for the epoch.
Scope = int | Literal["epoch", "result", "closed"]

# The batch in which a value was logged. It is a bare tuple, since one is built for every step.
BatchInfo = tuple[int, int, float | None, int, bool]
TICK: Final = 0  # `LogBuffer.tick` in that batch.
STEP: Final = 1  # The step that the value counts toward.
SIZE: Final = 2  # The value's weight, if that is known.
SPLIT_LENGTH: Final = 3  # The length of the split in truncated BPTT, or 0 in a batch that is whole.
COUNTS_ITEMS: Final = 4  # Whether `log` was given a weight other than the batch's size, such as its tokens.
# Values and their batches, in two lists, since pairs would keep the garbage collector busy.
Entries = tuple[list[Any], list[BatchInfo]]
_size_of = itemgetter(SIZE)

# The weight in a mean of a batch that is cut into splits: its samples times its length; the items that `log`
# was told of; or its samples alone, which only an epoch that began in a checkpoint of format 1 uses.
SplitWeight = Literal["time steps", "items", "samples"]


class RankValue(NamedTuple):
    """One rank's contribution to a value that is about to be reported."""

    reduction: RunningReduction  # A copy, which may be merged with those of other ranks.
    options: MetricOptions
    tick: int
    step: int | None  # Set for the value of one step. A rank whose step is older is left out.
    needs_compute: bool = False  # The value is what a torchmetrics object computes, not the reduction.


class LoggedMetricState(TypedDict):
    """A `LoggedMetric` in a checkpoint."""

    options: dict[str, Any]
    reductions: list[dict[str, Any]]  # Of the step, the window and the epoch.
    tick: int
    step: int
    is_unwritten: bool
    split_weight: SplitWeight


class LoggedMetric:
    """One logged name: its newest values, and the running reductions into which older ones were folded."""

    def __init__(self, options: MetricOptions) -> None:
        self.options = options
        self.values: list[Any] = []
        self.batches: list[BatchInfo] = []
        self.step_reduction = RunningReduction(options.reduce_fx)
        self.window_reduction = RunningReduction(options.reduce_fx)
        self.epoch_reduction = RunningReduction(options.reduce_fx)
        self.tick = self.step = -1  # Of the last value that was folded.
        self.is_unwritten = False  # Whether it has a per-step value that no point holds yet.
        self.split_weight: SplitWeight = "time steps"

        # The rest is not saved. After a resume it is set when the name is logged again.
        self.arguments: tuple[Any, ...] = ()
        # A call with these arguments needs no checks. It stays empty for a torchmetrics object.
        self.checked_arguments: tuple[Any, ...] = ()
        self.reduce_fx: Reduce = options.reduce_fx
        self.tbptt_reduce_fx: Reduce = "mean"
        self.metric_object: Any = None
        self.update_count = 0  # That of `metric_object`, when it was last logged.

    def set_arguments(self, arguments: tuple[Any, ...]) -> None:
        """Keep the arguments of a call of `log`, and the user's functions among them."""
        named = LogArguments(*arguments)
        reduction_name(named.tbptt_reduce_fx, "tbptt_reduce_fx")  # It raises if the name is unknown.
        self.reduce_fx = named.reduce_fx
        self.tbptt_reduce_fx = named.tbptt_reduce_fx
        self.arguments = arguments
        self.checked_arguments = arguments if self.options.metric_path is None else ()

    def take_entries(self, running_tick: int | None, is_tentative: bool) -> Entries:
        """Remove and return the entries. The running batch's stay if it is split or may yet be put back."""
        values, batches = self.values, self.batches
        end = len(values)
        while end and batches[end - 1][TICK] == running_tick:
            if not (is_tentative or batches[end - 1][SPLIT_LENGTH]):
                break
            end -= 1
        self.values, self.batches = values[end:], batches[end:]
        del values[end:], batches[end:]
        return values, batches

    def fold(self, values: list[float], batches: list[BatchInfo], has_splits: bool) -> None:
        """Add entries, whose values are numbers by now, to the running reductions."""
        if has_splits:
            values, batches = self._join_splits(values, batches)
        options = self.options
        self.tick = batches[-1][TICK]
        if options.on_epoch:
            self._add(self.epoch_reduction, values, batches, has_splits)
        if options.window:
            self._add(self.window_reduction, values, batches, has_splits)
        if options.on_step:
            step = batches[-1][STEP]
            if step != self.step:
                self.step = step
                self.step_reduction = RunningReduction(options.reduce_fx)
            first = len(batches) - 1  # Only the batches of the latest step count.
            while first and batches[first - 1][STEP] == step:
                first -= 1
            self._add(self.step_reduction, values[first:], batches[first:], has_splits)
            self.is_unwritten = True

    def _add(
        self, reduction: RunningReduction, values: list[float], batches: list[BatchInfo], has_splits: bool
    ) -> None:
        sizes = list(map(_size_of, batches))
        if not all(sizes) and None in sizes:  # The first test is the quicker.
            is_weighted = reduction.name == "mean" and not self.options.metric_path
            is_single_value = reduction is self.step_reduction and len(values) + reduction.count == 1
            if is_weighted and not is_single_value:
                warn(
                    f"The batch's size is not known, so each batch counts as 1 in the mean of "
                    f"{self.options.epoch_name!r}. Pass batch_size= to self.log."
                )
            sizes = [1 if size is None else size for size in sizes]
        if has_splits:
            sizes = [size * (batch[SPLIT_LENGTH] or 1) for size, batch in zip(sizes, batches, strict=True)]
        reduction.add(values, sizes)

    def _join_splits(self, values: list[float], batches: list[BatchInfo]) -> Entries:
        """Replace the entries of each batch's splits with one entry for the batch."""
        joined: list[tuple[float, BatchInfo]] = []
        entries = zip(values, batches, strict=True)
        by_batch = groupby(entries, lambda entry: (entry[1][TICK], bool(entry[1][SPLIT_LENGTH])))
        for (_, is_split), group in by_batch:
            if is_split:
                joined.append(self._reduce_splits(*zip(*group, strict=True)))
            else:
                joined.extend(group)
        return [value for value, _ in joined], [batch for _, batch in joined]

    def _reduce_splits(self, values: Sequence[float], splits: Sequence[BatchInfo]) -> tuple[float, BatchInfo]:
        if any(split[COUNTS_ITEMS] for split in splits):
            self.split_weight = "items"  # For the whole epoch, even if a later count equals its batch's size.
        reduction = RunningReduction(reduction_name(self.tbptt_reduce_fx, "tbptt_reduce_fx"))
        tick, step, size, *_ = splits[0]
        length = 0
        if self.split_weight == "items":
            weights = [split[SIZE] or 0 for split in splits]
            size = sum(weights)
        else:
            weights = [split[SPLIT_LENGTH] for split in splits]
            if reduction.name == "mean" and self.split_weight == "time steps":
                length = int(sum(weights))
        reduction.add(values, weights)
        return reduction.result(self.tbptt_reduce_fx), (tick, step, size, length, False)

    def step_value(self) -> RankValue:
        """The latest step's value."""
        return RankValue(self.step_reduction.copy(), self.options, self.tick, self.step)

    def tentative_step_value(self) -> RankValue:
        """What `step_value` would be if the remaining entries were folded. Nothing is changed."""
        scratch = copy.copy(self)
        scratch.step_reduction = self.step_reduction.copy()
        scratch.window_reduction = RunningReduction(self.options.reduce_fx)
        scratch.epoch_reduction = RunningReduction(self.options.reduce_fx)
        values, batches = nested.map_tensors((self.values, self.batches), Tensor.item)
        scratch.fold(values, batches, has_splits=False)
        return scratch.step_value()

    def take_point_value(self) -> RankValue:
        """The value for the loggers' next point. With `window=True`, a new window begins."""
        self.is_unwritten = False
        if not self.options.window:
            return self.step_value()
        value = RankValue(self.window_reduction, self.options, self.tick, None)
        self.window_reduction = RunningReduction(self.options.reduce_fx)
        return value

    def epoch_value(self) -> RankValue:
        """The epoch's value so far."""
        needs_compute = self.options.metric_path is not None
        return RankValue(self.epoch_reduction.copy(), self.options, self.tick, None, needs_compute)

    def merge(self, other: "LoggedMetric") -> None:
        """Add what another rank has folded under the same name. Of their steps, only the later one counts."""
        if other.step > self.step:
            self.step = other.step
            self.step_reduction = RunningReduction(self.options.reduce_fx)
        pairs = [
            (self.window_reduction, other.window_reduction),
            (self.epoch_reduction, other.epoch_reduction),
        ]
        if other.step == self.step:
            pairs.append((self.step_reduction, other.step_reduction))
        for own, others in pairs:
            if others.count:
                own.merge(others)
        self.tick = max(self.tick, other.tick)
        self.is_unwritten |= other.is_unwritten

    def state_dict(self) -> LoggedMetricState:
        """The running reductions. The entries must have been folded."""
        reductions = (self.step_reduction, self.window_reduction, self.epoch_reduction)
        return {
            "options": _fields(self.options),
            "reductions": [
                _fields(reduction) | {"values": list(reduction.values)} for reduction in reductions
            ],
            "tick": self.tick,
            "step": self.step,
            "is_unwritten": self.is_unwritten,
            "split_weight": self.split_weight,
        }

    @classmethod
    def from_state_dict(cls, state: LoggedMetricState) -> "LoggedMetric":
        """The metric that `state_dict` described."""
        metric = cls(MetricOptions(**state["options"]))
        reductions = [RunningReduction(**fields).copy() for fields in state["reductions"]]
        metric.step_reduction, metric.window_reduction, metric.epoch_reduction = reductions
        metric.tick = state["tick"]
        metric.step = state["step"]
        metric.is_unwritten = state["is_unwritten"]
        metric.split_weight = state["split_weight"]
        return metric


def _fields(instance: MetricOptions | RunningReduction) -> dict[str, Any]:
    """As `dataclasses.asdict`, without its slow deep copy."""
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}


class StageMetrics:
    """The names that one stage logs, and the values that its current epoch has reduced from them."""

    def __init__(self, stage: Stage, module: nn.Module, loader_names: Sequence[str] = ()) -> None:
        self.stage = stage
        self.module = module
        self.loader_names = loader_names
        # By the kind of scope, which is "batch" for every loader, and the name with its loader's suffix.
        self.by_name: dict[tuple[str, str], LoggedMetric] = {}
        # The same objects, by the name that `log` was given, so that a later call finds its own at once.
        self.by_scope: dict[Scope, dict[str, LoggedMetric]] = defaultdict(dict)
        self.has_step_values = False
        self.epoch_values: dict[str, float] = {}  # The epoch's values that have been reduced so far.
        self.unwritten: dict[str, float] = {}  # Those of them that the loggers have yet to get.
        self.computed_paths: set[str] = set()  # Of the torchmetrics objects that have been computed.
        # What the user's `reduce_fx` functions gave at the last save. A checkpoint holds no functions.
        self.saved_results: dict[str, float] = {}

    def declare(self, scope: Scope, name: str, value: Any, arguments: tuple[Any, ...]) -> LoggedMetric:
        """Check a name's first `log` call in this scope, and return the metric that takes its values."""
        return self._metric_for(scope, self._resolve(scope, name, value, LogArguments(*arguments)), arguments)

    def declare_key(self, scope: Scope, parent: LoggedMetric, name: str) -> LoggedMetric:
        """The metric for one key of the dict that a torchmetrics object gives per step."""
        options = replace(parent.options, name=name, logged_as=parent.options.name)
        return self._metric_for(scope, options, parent.arguments)

    def _metric_for(self, scope: Scope, options: MetricOptions, arguments: tuple[Any, ...]) -> LoggedMetric:
        key = ("batch" if isinstance(scope, int) else scope, options.name + options.suffix)
        metric = self.by_name.setdefault(key, LoggedMetric(options))
        is_empty = not (metric.values or metric.epoch_reduction.count)
        if is_empty and options.metric_path and metric.options.metric_path:
            # Each epoch may log another torchmetrics object under the same name.
            metric.options = replace(metric.options, metric_path=options.metric_path)
        if metric.options != options:
            changed = [
                name for name, value in _fields(options).items() if value != getattr(metric.options, name)
            ]
            differences = ", ".join(changed).replace("metric_path", "which torchmetrics object the value is")
            raise ValueError(
                f"self.log({options.name!r}) was called with other options earlier (they differ in "
                f"{differences}). Use the same options each time, or another name."
            )
        metric.set_arguments(arguments)
        self.has_step_values |= options.on_step
        self.by_scope[scope][options.name] = metric
        return metric

    def _resolve(self, scope: Scope, name: str, value: Any, arguments: LogArguments) -> MetricOptions:
        """Fill in the defaults, which depend on the stage and the scope, and check the result."""
        is_training_batch = isinstance(scope, int) and self.stage is Stage.TRAINING
        on_step = is_training_batch if arguments.on_step is None else arguments.on_step
        on_epoch = not is_training_batch if arguments.on_epoch is None else arguments.on_epoch
        if problem := self._problem(
            scope, name, value, arguments._replace(on_step=on_step, on_epoch=on_epoch)
        ):
            raise ValueError(f"self.log({name!r}, {describe(value)}) {problem}.")
        path = path_of(self.module, value, name, arguments.metric_attribute) if is_metric(value) else None
        needs_suffix = len(self.loader_names) > 1 and arguments.add_dataloader_idx
        return MetricOptions(
            name=name,
            suffix=f"/{self.loader_names[scope]}" if needs_suffix and isinstance(scope, int) else "",
            on_step=on_step,
            on_epoch=on_epoch,
            reduce_fx=reduction_name(arguments.reduce_fx, "reduce_fx"),
            window=arguments.window,
            logger=arguments.logger is not False,
            prog_bar=arguments.prog_bar,
            rank_zero_only=arguments.rank_zero_only or scope == "result",
            metric_path=path,
        )

    def _problem(self, scope: Scope, name: str, value: Any, arguments: LogArguments) -> str | None:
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
        if arguments.on_step and not isinstance(scope, int):
            return "has on_step=True outside a batch. Leave on_step out"
        return arguments.problem()

    def rank_step_values(self) -> dict[str, RankValue]:
        """This rank's latest per-step values."""
        metrics = self.by_name.values()
        return {
            metric.options.step_name: metric.step_value() for metric in metrics if metric.step_reduction.count
        }

    def rank_epoch_values(self, from_batches: bool) -> dict[str, RankValue]:
        """This rank's per-epoch values so far: those logged in batches, or else those logged between them."""
        return {
            metric.options.epoch_name: metric.epoch_value()
            for (scope, _), metric in self.by_name.items()
            if metric.epoch_reduction.count and (scope == "batch") == from_batches
        }

    def reset_metric_objects(self) -> None:
        """Reset the torchmetrics objects that were logged, for the next epoch."""
        paths = {metric.options.metric_path for metric in self.by_name.values()} | self.computed_paths
        for path in filter(None, paths):
            if (metric_object := metric_at(self.module, path)) is not None:
                metric_object.reset()

    def clear_epoch(self) -> None:
        """Forget the epoch that has ended, and every name that has no per-step value left to write."""
        self.epoch_values = {}
        self.unwritten = {}
        self.by_name = {key: metric for key, metric in self.by_name.items() if metric.is_unwritten}
        for metric in self.by_name.values():
            metric.split_weight = "time steps"
        self._clear_scopes()

    def _clear_scopes(self) -> None:
        for metrics in self.by_scope.values():
            metrics.clear()  # In place, since the `LogBuffer` holds one of these.

    def state_dict(self) -> dict[str, Any]:
        """The epoch so far. `MetricTracker.state_dict` must have been called first."""
        return {
            "logged_metrics": {key: metric.state_dict() for key, metric in self.by_name.items()},
            "metrics": dict(self.epoch_values),
            "unwritten": dict(self.unwritten),
            "metric_paths": sorted(self.computed_paths),
            "saved_results": dict(self.saved_results),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace everything with what `state_dict` returned."""
        self._clear_scopes()
        self.by_name = {
            key: LoggedMetric.from_state_dict(saved) for key, saved in state["logged_metrics"].items()
        }
        self.epoch_values = dict(state["metrics"])
        self.unwritten = dict(state["unwritten"])
        self.computed_paths = set(state["metric_paths"])
        self.saved_results = dict(state["saved_results"])


def joined_state(states: Sequence[dict[str, Any]], is_holder: bool) -> dict[str, Any]:
    """Several ranks' `StageMetrics.state_dict` as one. Only the rank that `is_holder` gets the values."""
    joined: dict[tuple[str, str], LoggedMetric] = {}
    for state in states if is_holder else ():
        for key, saved in state["logged_metrics"].items():
            metric = LoggedMetric.from_state_dict(saved)
            if key not in joined:
                joined[key] = metric
            elif not metric.options.rank_zero_only:
                joined[key].merge(metric)
    return states[0] | {"logged_metrics": {key: metric.state_dict() for key, metric in joined.items()}}
