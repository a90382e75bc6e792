"""Running reductions of logged numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import compress
from operator import add, mul

import numpy as np
import torch

from ..utils.messages import did_you_mean

Reduce = str | Callable[[torch.Tensor], torch.Tensor | float]

_NAMED = ("mean", "sum", "min", "max", "last")
_ALIASES: dict[object, str] = {
    "avg": "mean", torch.mean: "mean", torch.sum: "sum", torch.min: "min", torch.max: "max",
    np.mean: "mean", np.sum: "sum", np.min: "min", np.max: "max", sum: "sum", min: "min", max: "max",
}  # fmt: skip
CUSTOM = "custom"


def reduction_name(reduce_fx: Reduce, argument: str) -> str:
    """The name of the reduction that `reduce_fx` stands for, or `CUSTOM` for a user's own function."""
    given = reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx
    name = _ALIASES.get(given, CUSTOM if callable(given) else given)
    if not callable(given) and name not in _NAMED:
        raise ValueError(
            f"{argument} expected one of {list(_NAMED)} or a function, received {reduce_fx!r}."
            f"{did_you_mean(str(reduce_fx), _NAMED)}"
        )
    return str(name)


@dataclass(slots=True)
class RunningReduction:
    """One reduction in progress, in Python's floats and integers.

    Values are added strictly in order, so the result does not depend on how they were cut into chunks.
    Checkpoints store the fields by name.
    """

    name: str  # As `reduction_name` gives it.
    count: int = 0
    total: float = 0
    weight: float = 0
    latest: float = math.nan
    values: list[float] = field(default_factory=list)  # Only for a user's own function.

    def add(self, values: Sequence[float], weights: Sequence[float]) -> None:
        """Add one or more values. Only a mean reads the weights."""
        total = self.total
        if self.name == "mean":
            # A value without weight is left out, since it may well be NaN.
            total = reduce(add, compress(map(mul, values, weights), weights), total)
            self.weight += sum(weights)
        elif self.name == "sum":
            total = reduce(add, values, total)
        elif self.name == CUSTOM:
            self.values += values
        elif self.name != "last":
            extreme = min if self.name == "min" else max
            seen = [*values, total] if self.count else values
            total = math.nan if any(map(math.isnan, seen)) else extreme(seen)
        self.total = total
        self.latest = values[-1]
        self.count += len(values)

    def merge(self, other: "RunningReduction") -> None:
        """Add all that another rank's reduction holds."""
        count = self.count + other.count
        if self.name == "mean":
            self.total += other.total
            self.weight += other.weight
        else:
            self.add(other.values or [other.total], weights=())
        self.count = count
        self.latest = other.latest

    def copy(self) -> "RunningReduction":
        """A copy that shares nothing with this one."""
        return RunningReduction(self.name, self.count, self.total, self.weight, self.latest, [*self.values])

    def result(self, function: Reduce | None = None) -> float:
        """The reduced value. A `CUSTOM` reduction needs the user's `function`."""
        if self.name == CUSTOM and callable(function):
            return torch.as_tensor(function(torch.tensor(self.values, dtype=torch.float64))).item()
        if self.name == "last" or self.count == 1:
            return self.latest
        if self.name == "mean":
            return self.total / self.weight if self.weight else math.nan
        return self.total
