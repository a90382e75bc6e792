"""Stop when a logged value no longer improves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import torch

from treadle.callback import Callback
from treadle.notices import notice, printable

from .cadence import is_turn

if TYPE_CHECKING:
    from treadle import Module, Trainer


class EarlyStopping(Callback):
    """Sets `trainer.should_stop` when a logged value no longer improves. Each value counts once.

    Args:
        monitor: The name of the value.
        min_delta: A change of this much or less is no improvement.
        patience: How many checks in a row may bring no improvement.
        verbose: Say when the value improves, and why the run stops.
        mode: Whether the `"min"` or the `"max"` is best.
        strict: Raise an error if nothing is logged under that name.
        check_finite: Stop when the value is NaN or infinite.
        stopping_threshold: Stop as soon as the value is better than this.
        divergence_threshold: Stop as soon as the value is worse than this.
        check_on_train_epoch_end: Check after each training epoch, not after each validation. By
            default, it does so unless validation has a schedule of its own.
        log_rank_zero_only: Either way only the first process speaks, since all see the same value.
    """

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: Literal["min", "max"] = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"EarlyStopping expected mode='min' or 'max', received {mode!r}.")
        if patience < 0:
            raise ValueError(f"EarlyStopping expected a patience of 0 or more, received {patience!r}.")
        self.monitor = monitor
        self.min_delta = min_delta
        self.patience = patience
        self.verbose = verbose
        self.mode = mode
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.check_on_train_epoch_end = check_on_train_epoch_end
        self.best_score = torch.tensor(math.inf if mode == "min" else -math.inf, dtype=torch.float64)
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason_message: str | None = None
        self._stamp: int | None = None

    @property
    def state_key(self) -> str:
        """Includes the monitor, so that a run may have several."""
        return f"{type(self).__qualname__}{ {'monitor': self.monitor, 'mode': self.mode} }"

    def state_dict(self) -> dict[str, Any]:
        """The record so far. `patience` is not part of it, so that a resumed run may allow more."""
        names = ("best_score", "wait_count", "stopped_epoch", "stopping_reason_message", "_stamp")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the record."""
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A requeued job that had stopped early stays stopped, unless it now has more patience."""
        if trainer.continues_last and self.stopping_reason_message:
            reading = trainer.monitor(self.monitor, strict=False)
            if self.wait_count >= max(self.patience, 1) or (reading and self._limit_passed(reading.value)):
                trainer.should_stop = True
                notice(printable(f"This run had stopped early: {self.stopping_reason_message}"))

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Judge the value, if it is a fresh one."""
        if trainer.fast_dev_run or not is_turn(trainer, self.check_on_train_epoch_end):
            return
        reading = trainer.monitor(self.monitor, strict=self.strict)
        if reading is None or reading.stamp == self._stamp:
            return
        self._stamp = reading.stamp
        reason = self._limit_passed(reading.value) or self._record(reading.value)
        if reason:
            trainer.should_stop = True
            self.stopped_epoch = trainer.current_epoch
            self.stopping_reason_message = f"{self.monitor} = {reading.value:.6g} {reason}."
            self._say(f"Stopping early: {self.stopping_reason_message}")

    def _gain(self, value: float, other: float) -> float:
        return other - value if self.mode == "min" else value - other

    def _limit_passed(self, value: float) -> str | None:
        if self.check_finite and not math.isfinite(value):
            return "is not finite"
        if self.stopping_threshold is not None and self._gain(value, self.stopping_threshold) > 0:
            return f"is better than the stopping threshold, {self.stopping_threshold}"
        if self.divergence_threshold is not None and self._gain(value, self.divergence_threshold) < 0:
            return f"is worse than the divergence threshold, {self.divergence_threshold}"
        return None

    def _record(self, value: float) -> str | None:
        """Count the value. Returns the reason to stop, once patience has run out."""
        best = float(self.best_score)
        if self._gain(value, best) > self.min_delta:
            self.best_score, self.wait_count = torch.tensor(value, dtype=torch.float64), 0
            self._say(f"{self.monitor} improved to {value:.6g}.")
            return None
        self.wait_count += 1
        if self.wait_count < self.patience:
            return None
        margin = f" by more than {self.min_delta}" if self.min_delta else ""
        return f"has not improved on {best:.6g}{margin} in {self.wait_count} checks"

    def _say(self, message: str) -> None:
        if self.verbose:
            notice(printable(message))
