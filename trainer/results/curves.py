"""The values that a fit has logged, by step, thinned so that a run of any length takes little memory."""

import importlib.util
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..utils.messages import did_you_mean

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 512
_MOST_PLOTS = 24
_PLOTS_PER_ROW = 3
_MOST_MARKED_POINTS = 40


@dataclass
class Curve:
    """One name's values. When it has too many, every second is dropped. The extremes count them all."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    count: int = 0  # How many values have been added.
    stride: int = 1  # One in this many is kept, and so is the latest.
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, step: int, value: float) -> None:
        """Append a value."""
        if (self.count - 1) % self.stride:  # The one before was kept only for being the latest.
            del self.steps[-1], self.values[-1]
        if len(self.steps) == MAX_POINTS:
            del self.steps[1::2], self.values[1::2]
            self.stride *= 2
        self.steps.append(step)
        self.values.append(value)
        self.count += 1
        self.lowest = min(self.lowest, value)  # With NaN as the second argument, these keep the first.
        self.highest = max(self.highest, value)


class Curves(dict[str, Curve]):
    """A `Curve` for each name that the loggers are given, with or without a logger."""

    def add(self, point: Mapping[str, float], step: int) -> None:
        """Append the values of one step."""
        for name, value in point.items():
            if name != "epoch":
                if name not in self:
                    self[name] = Curve()
                self[name].add(step, value)

    def forget_extremes(self) -> None:
        """Called when a fork begins, whose best values are its own."""
        for name, curve in self.items():
            self[name] = replace(curve, lowest=math.inf, highest=-math.inf)

    def state_dict(self) -> dict[str, Any]:
        """The curves, with their points as hexadecimal text, which is quick to save and loads safely."""
        return {
            name: vars(curve) | {"steps": curve.steps.tobytes().hex(), "values": curve.values.tobytes().hex()}
            for name, curve in self.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.clear()
        for name, saved in state.items():
            steps, values = bytes.fromhex(saved["steps"]), bytes.fromhex(saved["values"])
            self[name] = Curve(**saved | {"steps": array("q", steps), "values": array("d", values)})

    def plot(self, names: Sequence[str]) -> "Figure":
        """Draw the named curves, or else all, each in a plot of its own."""
        if not self:
            raise ValueError("There is nothing to plot, since the fit logged no value. Call self.log.")
        for name in names:
            if name not in self:
                raise KeyError(
                    f"{name!r} was not logged.{did_you_mean(name, self)} These were: {list(self)}."
                )
        if not names and len(self) > _MOST_PLOTS:
            raise ValueError(f"The fit logged {len(self)} names. Name those to plot, of {list(self)}.")
        pyplot = import_pyplot()
        names = names or sorted(self)
        columns = min(len(names), _PLOTS_PER_ROW)
        rows = math.ceil(len(names) / columns)
        figure: Figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for number, name in enumerate(names, 1):
            curve, axes = self[name], figure.add_subplot(rows, columns, number)
            marker = "." if len(curve.steps) <= _MOST_MARKED_POINTS else None
            axes.plot(curve.steps, curve.values, marker=marker, label=name)
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("Step")
        return figure


def import_pyplot() -> Any:
    """`matplotlib.pyplot`, which is an optional dependency."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("The plot needs matplotlib. Run `pip install matplotlib`.")
    from matplotlib import pyplot

    return pyplot
