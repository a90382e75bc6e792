"""The result of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from ..state import StopReason
from ..timing import TimeSpent
from . import display
from .curves import Curves
from .types import EpochResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T", covariant=True, default=Any)
V = TypeVar("V", covariant=True, default=Any)


@dataclass(frozen=True, repr=False)
class FitResult(Generic[T, V]):
    """What `Trainer.fit` returns. `T` and `V` are the training and validation steps' output types."""

    stop_reason: StopReason
    global_step: int
    metrics: Mapping[str, float]
    """The latest value of everything that was logged."""
    history: Sequence[Mapping[str, float]]
    """Each epoch's training and validation metrics."""
    last_epoch: EpochResult[T]
    """The last training epoch that this call ran, whole or in part. It has no steps if none ran."""
    last_validation: EpochResult[V] | None
    best_checkpoint: str | None
    last_checkpoint: str | None
    time: TimeSpent
    """Where the time of this call of `fit` went."""
    _curves: Curves = field(repr=False)

    def plot(self, *names: str) -> "Figure":
        """Draw logged values against the step, from the run's start, and return the matplotlib figure.

        With no names, all are drawn. A long curve is thinned to a few hundred evenly spaced points.

        Example:
            >>> run.plot("train_loss", "val_loss").savefig("curves.png")
        """
        return self._curves.plot(names)

    def _summary(self) -> display.Summary:
        epochs, steps = display.counted(len(self.history), "epoch"), display.counted(self.global_step, "step")
        facts = {"best checkpoint": self.best_checkpoint, "last checkpoint": self.last_checkpoint}
        known = {name: path for name, path in facts.items() if path} | {"time": str(self.time)}
        return display.Summary(f"FitResult: {self.stop_reason.name}, {epochs}, {steps}", self.metrics, known)

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html() + display.history_html(self.history)
