"""The values logged under one name in one epoch."""

import copy
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Final, Literal, NamedTuple

from torch import Tensor

from ..utils import nested
from ..utils.messages import warn
from .options import LogOptions, Reduce
from .reduction import RunningReduction, reduction_name

# When a value was logged. These are bare tuples, since one is built for every step.
Moment = tuple[int, int, float | None, int, bool]
TICK: Final = 0  # The batch's number in the run.
STEP: Final = 1  # The step that it counts toward.
SIZE: Final = 2  # The value's weight, if that is known.
LENGTH: Final = 3  # The split's length, or 0 in a batch that is whole.
IS_COUNT: Final = 4  # Whether `log` was given a weight other than the batch's size: its split's tokens, say.
Entries = tuple[list[Any], list[Moment]]  # In two lists, since pairs would keep the garbage collector busy.
_size_of = itemgetter(SIZE)
# What a batch that is cut into splits weighs in a mean: its samples times its length, the items that `log`
# was told of, or its samples alone, which is how an epoch from a checkpoint of format 1 began.
SplitWeight = Literal["time steps", "items", "samples"]


class RankValue(NamedTuple):
    """One process's part of a value that is about to be reported."""

    tally: RunningReduction
    tick: int
    step: int | None  # If set, the value is one step's, and shares of older steps are left out.
    to_logger: bool
    to_bar: bool
    aliases: tuple[str, ...]
    metric: "MetricOptions | None" = None  # If set, the value is what a torchmetrics object computes.
    is_agreed: bool = False  # The first process's share is the whole.


@dataclass(frozen=True)
class MetricOptions:
    """What becomes of a name's values."""

    name: str
    suffix: str  # Tells loaders apart.
    on_step: bool
    on_epoch: bool
    how: str
    window: bool
    to_logger: bool
    to_bar: bool
    is_agreed: bool
    metric_path: str | None
    logged_as: str | None = None  # The name that `log` was given, if this is one key of a metric's dict.

    @property
    def step_name(self) -> str:
        """The name of the per-step value."""
        return self._forked("step")

    @property
    def epoch_name(self) -> str:
        """The name of the per-epoch value."""
        return self._forked("epoch")

    @property
    def aliases(self) -> tuple[str, ...]:
        """The bare name, which stands for the latest of the two if there are both."""
        return (self.name + self.suffix,) if self.on_step and self.on_epoch else ()

    def _forked(self, period: str) -> str:
        return f"{self.name}_{period}{self.suffix}" if self.aliases else self.name + self.suffix


class LoggedMetric:
    """A name's newest entries, and the tallies into which older ones were folded."""

    def __init__(self, plan: MetricOptions) -> None:
        self.plan = plan
        self.values: list[Any] = []
        self.moments: list[Moment] = []
        self.given_options: tuple[Any, ...] = ()  # Empty, after a resume, until the name is logged again.
        self.options: tuple[Any, ...] = ()
        """A call with these options needs no checks. For a torchmetrics object, every call does."""
        self.reduce_fx: Reduce = plan.how
        self.tbptt_reduce_fx: Reduce = "mean"
        self.step_tally, self.window_tally, self.epoch_tally = (RunningReduction(plan.how) for _ in range(3))
        self.tick = self.step = -1
        self.unwritten = False
        self.split_weight: SplitWeight = "time steps"
        self.metric: Any = None  # The torchmetrics object that was last logged,
        self.metric_updates = 0  # and its `update_count` then.

    def bind(self, options: tuple[Any, ...]) -> None:
        """Take the options, and the user's functions among them, from a call of `log`."""
        named = LogOptions(*options)
        reduction_name(named.tbptt_reduce_fx, "tbptt_reduce_fx")
        self.reduce_fx, self.tbptt_reduce_fx = named.reduce_fx, named.tbptt_reduce_fx
        self.given_options = options
        self.options = options if self.plan.metric_path is None else ()

    def take(self, running_tick: int | None, is_tentative: bool) -> Entries:
        """Hand over the entries, except the running batch's, if it is split or may yet be put back."""
        values, moments, cut = self.values, self.moments, len(self.values)
        while cut and moments[cut - 1][TICK] == running_tick and (is_tentative or moments[cut - 1][LENGTH]):
            cut -= 1
        self.values, self.moments = values[cut:], moments[cut:]
        del values[cut:], moments[cut:]
        return values, moments

    def fold(self, values: list[float], moments: list[Moment], has_splits: bool) -> None:
        """Reduce entries whose values are numbers."""
        if has_splits:
            values, moments = self._join_splits(values, moments)
        plan = self.plan
        self.tick, step, *_ = moments[-1]
        if plan.on_epoch:
            self._add(self.epoch_tally, values, moments, has_splits)
        if plan.on_step:
            if plan.window:
                self._add(self.window_tally, values, moments, has_splits)
            if step != self.step:
                self.step, self.step_tally = step, RunningReduction(plan.how)
            first = len(moments) - 1
            while first and moments[first - 1][STEP] == step:
                first -= 1
            self._add(self.step_tally, values[first:], moments[first:], has_splits)
            self.unwritten = True

    def _add(
        self, tally: RunningReduction, values: list[float], moments: list[Moment], has_splits: bool
    ) -> None:
        sizes = list(map(_size_of, moments))
        if not all(sizes) and None in sizes:
            is_weighted = tally.how == "mean" and not self.plan.metric_path
            if is_weighted and (tally is not self.step_tally or len(values) + tally.count > 1):
                warn(
                    f"The batch's size is not known, so each batch counts as 1 in the mean of "
                    f"{self.plan.epoch_name!r}. Pass batch_size= to self.log."
                )
            sizes = [1 if size is None else size for size in sizes]
        if has_splits:
            sizes = [size * (moment[LENGTH] or 1) for size, moment in zip(sizes, moments, strict=True)]
        tally.add(values, sizes)

    def _join_splits(self, values: list[float], moments: list[Moment]) -> Entries:
        """Make one entry of each batch's splits. For a mean, its length is that of all of them."""
        how = reduction_name(self.tbptt_reduce_fx, "tbptt_reduce_fx")
        joined: list[tuple[float, Moment]] = []
        entries = zip(values, moments, strict=True)
        for (_, is_split), group in groupby(entries, lambda entry: (entry[1][TICK], bool(entry[1][LENGTH]))):
            batch = list(group)
            if is_split:
                parts, when = [value for value, _ in batch], [moment for _, moment in batch]
                if any(moment[IS_COUNT] for moment in when):  # Even if a later count equals its batch's size.
                    self.split_weight = "items"
                is_count = self.split_weight == "items"
                weights = [moment[SIZE] or 0 if is_count else moment[LENGTH] for moment in when]
                tally = RunningReduction(how)
                tally.add(parts, weights)
                tick, step, size, *_ = when[0]
                length = int(sum(weights)) if how == "mean" and self.split_weight == "time steps" else 0
                whole = (tick, step, sum(weights) if is_count else size, length, False)
                batch = [(tally.result(self.tbptt_reduce_fx), whole)]
            joined += batch
        return [value for value, _ in joined], [moment for _, moment in joined]

    def step_share(self) -> RankValue:
        """The latest step's value."""
        return self._share(self.step_tally, self.step)

    def provisional_share(self) -> RankValue:
        """`step_share` as it will be once the entries are folded, which they are not yet."""
        twin = copy.copy(self)
        twin.step_tally = self.step_share().tally
        twin.window_tally, twin.epoch_tally = RunningReduction(self.plan.how), RunningReduction(self.plan.how)
        values, moments = nested.map_tensors((self.values, self.moments), Tensor.item)
        twin.fold(values, moments, has_splits=False)
        return twin.step_share()

    def take_point(self) -> RankValue:
        """What the loggers' next point holds of this name."""
        share = self._share(self.window_tally, None) if self.plan.window else self.step_share()
        self.window_tally, self.unwritten = RunningReduction(self.plan.how), False
        return share

    def epoch_share(self) -> RankValue:
        """The epoch's value so far."""
        metric = None if self.plan.metric_path is None else self.plan
        return self._share(self.epoch_tally, None)._replace(metric=metric)

    def _share(self, tally: RunningReduction, step: int | None) -> RankValue:
        plan = self.plan
        twin = RunningReduction(
            tally.how, tally.count, tally.total, tally.weight, tally.latest, list(tally.values)
        )
        return RankValue(
            twin, self.tick, step, plan.to_logger, plan.to_bar, plan.aliases, None, plan.is_agreed
        )

    @property
    def tallies(self) -> tuple[RunningReduction, RunningReduction, RunningReduction]:
        """The step's, the window's and the epoch's."""
        return self.step_tally, self.window_tally, self.epoch_tally

    def state_dict(self) -> dict[str, Any]:
        """The tallies. Entries must have been folded."""
        return {
            "plan": _field_values(self.plan),
            "tallies": [(*_field_values(tally)[:-1], list(tally.values)) for tally in self.tallies],
            "place": (self.tick, self.step, self.unwritten),
            "split_weight": self.split_weight,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "LoggedMetric":
        """The series that `state_dict` described."""
        series = cls(MetricOptions(*state["plan"]))
        series.step_tally, series.window_tally, series.epoch_tally = (
            replace(RunningReduction(*fields), values=list(fields[-1])) for fields in state["tallies"]
        )
        series.tick, series.step, series.unwritten = state["place"]
        series.split_weight = state["split_weight"]
        return series


def _field_values(instance: MetricOptions | RunningReduction) -> tuple[Any, ...]:
    """As `dataclasses.astuple`, without its slow deep copy."""
    return tuple([getattr(instance, name) for name in instance.__dataclass_fields__])
