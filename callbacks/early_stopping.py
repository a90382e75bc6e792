"""Stop when a logged value no longer improves."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from treadle.state import TrainerFn
from treadle.utils.messages import notice, printable

from .monitoring import MonitoringCallback, acts_at_epoch_end, alias_of

if TYPE_CHECKING:
    from treadle import Module, Trainer


class EarlyStoppingReason(Enum):
    """Why `EarlyStopping` ended a fit. The values are those in Lightning's checkpoints."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(MonitoringCallback):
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
        log_rank_zero_only: Either way only rank 0 speaks, since all see the same value.
    """

    mode_dict: ClassVar[dict[str, Callable[..., Tensor]]] = {"min": torch.lt, "max": torch.gt}
    order_dict: ClassVar[dict[str, str]] = {"min": "<", "max": ">"}
    _check_on_train_epoch_end = alias_of("check_on_train_epoch_end")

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
        if mode not in self.mode_dict:
            raise ValueError(f"EarlyStopping expected mode='min' or 'max', received {mode!r}.")
        if patience < 0:
            raise ValueError(f"EarlyStopping expected a patience of 0 or more, received {patience!r}.")
        self.monitor = monitor
        self.patience = patience
        self.verbose = verbose
        self.mode = mode
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.check_on_train_epoch_end = check_on_train_epoch_end
        self.log_rank_zero_only = log_rank_zero_only
        direction = 1 if self.monitor_op is torch.gt else -1
        self.min_delta = direction * min_delta  # Signed, as subclasses of Lightning's class expect it.
        self.best_score = torch.tensor(-direction * math.inf, dtype=torch.float64)
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason_message: str | None = None
        self._stamp: int | None = None
        self._deferred: str | None = None  # The message of a stop that waits for the Trainer's minimum.

    @property
    def state_key(self) -> str:
        """Includes the monitor, so that a run may have several."""
        return f"{type(self).__qualname__}{ {'monitor': self.monitor, 'mode': self.mode} }"

    @property
    def monitor_op(self) -> Callable[..., Tensor]:
        """Tells whether its first argument is better than its second."""
        return self.mode_dict[self.mode]

    def state_dict(self) -> dict[str, Any]:
        """The record so far. `patience` is not part of it, so that a resumed run may allow more."""
        names = (
            "best_score",
            "wait_count",
            "stopped_epoch",
            "stopping_reason_message",
            "_stamp",
            "_deferred",
        )
        return {name: getattr(self, name) for name in names} | {"stopping_reason": self.stopping_reason.value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the record."""
        vars(self).update(
            state_dict, stopping_reason=EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        )

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A requeued job that had stopped early stays stopped, unless it now has more patience."""
        if not (trainer.continues_last and self.stopping_reason_message):
            return
        reading = trainer.monitor(self.monitor, strict=False)
        is_past_limit = reading is not None and self._limit_passed(_as_tensor(reading.value)) is not None
        by_own_rule = type(self)._evaluate_stopping_criteria is not EarlyStopping._evaluate_stopping_criteria
        is_own_rules_stop = by_own_rule and self.stopping_reason is EarlyStoppingReason.NOT_STOPPED
        if self.wait_count >= max(self.patience, 1) or is_past_limit or is_own_rules_stop:
            trainer.should_stop = True
            notice(printable(f"This run had stopped early: {self.stopping_reason_message}"))

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Carry out a deferred stop once `min_steps` is met."""
        if self._deferred is not None and _is_minimum_met(trainer, trainer.current_epoch):
            self._stop_as_deferred(trainer)

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Check the monitor, and carry out a deferred stop once `min_epochs` is met."""
        super().on_monitor(trainer, pl_module)
        epochs_done = trainer.current_epoch + (not trainer.validating)
        if self._deferred is not None and _is_minimum_met(trainer, epochs_done):
            self._stop_as_deferred(trainer)

    def _stop_as_deferred(self, trainer: Trainer) -> None:
        message, self._deferred = self._deferred, None
        if message is not None and self.wait_count >= self.patience:  # A resume may have more patience.
            self.stopping_reason = EarlyStoppingReason.PATIENCE_EXHAUSTED
            self._stop(trainer, message)

    def _stop(self, trainer: Trainer, message: str) -> None:
        trainer.should_stop = True
        self.stopped_epoch, self.stopping_reason_message = trainer.current_epoch, message
        if self.verbose:
            self._log_info(trainer, f"Stopping early: {message}", self.log_rank_zero_only)

    def _on_final_metrics(self, trainer: Trainer, after_validation: bool, is_in_override: bool) -> None:
        is_its_moment = after_validation != acts_at_epoch_end(trainer, self.check_on_train_epoch_end)
        if is_its_moment and not self._should_skip_check(trainer):
            self._run_early_stopping_check(trainer)

    # The methods below have Lightning's names, and can be overridden as they are there.

    def _should_skip_check(self, trainer: Trainer) -> bool:
        return trainer.state.fn is not TrainerFn.FITTING or trainer.sanity_checking

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        """Judge the monitor's value, if it is a fresh one."""
        if trainer.fast_dev_run:
            return
        reading = trainer.monitor(self.monitor, strict=False)
        if not self._validate_condition_metric(trainer.callback_metrics) or reading is None:
            trainer.monitor(self.monitor, self.strict)  # An error, if that name can no longer be logged.
            return
        if reading.version == self._stamp:
            return
        self._stamp = reading.version
        should_stop, message = self._evaluate_stopping_criteria(_as_tensor(reading.value))
        self._deferred = None
        if not should_stop:
            if message and self.verbose:
                self._log_info(trainer, message, self.log_rank_zero_only)
            return
        message = message or f"{self.monitor} = {reading.value:.6g} ended it."
        is_out_of_patience = self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED
        epochs_done = trainer.current_epoch + (not trainer.validating)
        if is_out_of_patience and not _is_minimum_met(trainer, epochs_done):  # The value may yet improve.
            self._deferred, self.stopping_reason = message, EarlyStoppingReason.NOT_STOPPED
        else:
            self._stop(trainer, message)

    def _validate_condition_metric(self, logs: Mapping[str, Tensor]) -> bool:
        return self.monitor in logs

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Count the value. Returns whether to stop, and a sentence on the stop or the improvement."""
        if (passed := self._limit_passed(current)) is not None:
            self.stopping_reason, cause = passed
        elif self.monitor_op(current - self.min_delta, self.best_score):
            message = self._improvement_message(current)
            self.best_score, self.wait_count = current, 0
            return False, message
        else:
            self.wait_count += 1
            if self.wait_count < self.patience:
                return False, None
            self.stopping_reason = EarlyStoppingReason.PATIENCE_EXHAUSTED
            margin = f" by more than {abs(self.min_delta)}" if self.min_delta else ""
            cause = f"has not improved on {float(self.best_score):.6g}{margin} in {self.wait_count} checks"
        return True, f"{self.monitor} = {float(current):.6g} {cause}."

    def _limit_passed(self, value: Tensor) -> tuple[EarlyStoppingReason, str] | None:
        """The reason to stop at this value whatever the patience, and words for it."""
        enough, diverged = self.stopping_threshold, self.divergence_threshold
        if self.check_finite and not value.isfinite():
            return EarlyStoppingReason.NON_FINITE_METRIC, "is not finite"
        if enough is not None and self.monitor_op(value, enough):
            return EarlyStoppingReason.STOPPING_THRESHOLD, f"is better than the stopping threshold, {enough}"
        if diverged is not None and self.monitor_op(-value, -diverged):
            cause = f"is worse than the divergence threshold, {diverged}"
            return EarlyStoppingReason.DIVERGENCE_THRESHOLD, cause
        return None

    def _improvement_message(self, current: Tensor) -> str:
        return f"{self.monitor} improved to {float(current):.6g}."

    @staticmethod
    def _log_info(trainer: Trainer, message: str, log_rank_zero_only: bool) -> None:
        if trainer.is_global_zero or not log_rank_zero_only:
            notice(printable(message))


def _is_minimum_met(trainer: Trainer, epochs_done: int) -> bool:
    return epochs_done >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


def _as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")
