"""Measure how long the stages take, and limit the time spent on training."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from treadle.core.callback import Callback, called_by_overrides
from treadle.core.hooks import overrides
from treadle.state import Stage
from treadle.utils.durations import to_seconds
from treadle.utils.messages import notice

if TYPE_CHECKING:
    from treadle import Module, Trainer


class Timer(Callback):
    """Times the stages `"train"`, `"validate"` and `"test"`, and can stop training as `max_time` does.

    Training time includes the validations within it, and adds up over resumes and calls of `fit`.

    Args:
        duration: The limit, as `"DD:HH:MM:SS"`, a `timedelta`, or a dict of a `timedelta`'s arguments.
        interval: Look at the clock after each `"step"`, or after each `"epoch"`.
        verbose: Say when the time is up.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "_duration": "Set duration, in seconds",
        "_interval": "Set interval",
        "_verbose": "Set verbose",
        **dict.fromkeys(("_offset", "_start_time", "_end_time"), "Override time_elapsed"),
    }

    def __init__(
        self,
        duration: str | timedelta | dict[str, float] | None = None,
        interval: Literal["step", "epoch"] = "step",
        verbose: bool = True,
    ) -> None:
        if interval not in ("step", "epoch"):
            raise ValueError(f"Timer expected interval='step' or 'epoch', received {interval!r}.")
        self.duration = None if duration is None else to_seconds(duration)
        self.interval = interval
        self.verbose = verbose
        self._starts: dict[Stage, float] = {}
        self._ends: dict[Stage, float] = {}
        self._trained_before = 0.0

    def start_time(self, stage: str = "train") -> float | None:
        """When the stage last began, by `time.monotonic`."""
        return self._starts.get(Stage(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """When the stage last ended, or `None` while it runs."""
        return self._ends.get(Stage(stage))

    def time_elapsed(self, stage: str = "train") -> float:
        """Seconds spent on all training, or on the latest validation or test."""
        now = time.monotonic()
        latest = self._ends.get(Stage(stage), now) - self._starts.get(Stage(stage), now)
        return latest + (self._trained_before if stage == Stage.TRAINING else 0.0)

    def time_remaining(self, stage: str = "train") -> float | None:
        """Seconds left of `duration`, if there is one."""
        return None if self.duration is None else self.duration - self.time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        """The training time so far."""
        return {"trained": self.time_elapsed()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from the saved training time."""
        lightnings = state_dict.get("time_elapsed", {})
        self._trained_before = state_dict.get("trained", lightnings.get("train", 0.0))
        self._starts.pop(Stage.TRAINING, None)
        self._ends.pop(Stage.TRAINING, None)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop at once if a resumed run has already used up its time."""
        self._check(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Start the clock."""
        self._trained_before = self.time_elapsed()
        self._start(Stage.TRAINING)

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the run if its time is up."""
        if self.interval == "step" and not self._subclass_ends_batches:
            self._check(trainer)

    @called_by_overrides
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """As `on_after_update`, for a subclass that overrides this hook and calls `super()`."""
        if self.interval == "step":
            self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the run if its time is up."""
        if self.interval == "epoch" or not self._subclass_ends_batches:
            self._check(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the clock."""
        self._ends[Stage.TRAINING] = time.monotonic()
        if self.verbose and self._is_up():
            notice(f"The time limit is reached after {timedelta(seconds=int(self.time_elapsed()))}.")

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Start the clock."""
        self._start(Stage.TESTING if trainer.testing else Stage.VALIDATING)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the clock."""
        self._ends[Stage.TESTING if trainer.testing else Stage.VALIDATING] = time.monotonic()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Stop the clocks that run, or the time until the next `fit` would count as training."""
        self._ends = dict.fromkeys(self._starts, time.monotonic()) | self._ends

    def _start(self, stage: Stage) -> None:
        self._starts[stage] = time.monotonic()
        self._ends.pop(stage, None)

    def _is_up(self) -> bool:
        return self.duration is not None and self.time_elapsed() >= self.duration

    @cached_property
    def _subclass_ends_batches(self) -> bool:
        return overrides(self, "on_train_batch_end")

    def _check_time_remaining(self, trainer: Trainer) -> None:
        """Set `trainer.should_stop` if the time is up, which is what Lightning's subclasses expect here."""
        if self._is_up():
            trainer.should_stop = True

    def _check(self, trainer: Trainer) -> None:
        """Have the run stop with the reason `MAX_TIME`, if `_check_time_remaining` says so."""
        if self.duration is None:
            return
        was_stopping = trainer.should_stop
        self._check_time_remaining(trainer)
        if trainer.should_stop and not was_stopping:
            trainer.should_stop = False
            trainer.time_is_up()
