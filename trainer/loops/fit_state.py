"""Where a fit stands, and what its limits and its validation schedule call for there."""

import math
import time
from dataclasses import dataclass, field
from enum import StrEnum, auto

from ..context import RunContext
from ..state import Request, StopReason


class Phase(StrEnum):
    """What a fit does next. It is stored in checkpoints, and never inferred.

    An epoch is START_EPOCH, then TRAIN for each batch, CLOSE_BATCHES, VALIDATE if that is due, and
    END_EPOCH. VALIDATE can also come between two batches. NEXT_EPOCH counts the epoch that has ended and
    starts another, so that a checkpoint between the two still bears the number of the first.
    """

    START_EPOCH = auto()
    TRAIN = auto()
    CLOSE_BATCHES = auto()
    VALIDATE = auto()
    END_EPOCH = auto()
    NEXT_EPOCH = auto()


# For every batch: looking a member up takes as long as a function call.
TRAIN, _NEXT_EPOCH = Phase.TRAIN, Phase.NEXT_EPOCH
BETWEEN_EPOCHS = (Phase.START_EPOCH, Phase.NEXT_EPOCH)


@dataclass
class FitState:
    """Where a fit stands, beyond its counters."""

    phase: Phase = Phase.START_EPOCH
    has_started: bool = False  # Whether `on_train_start` has run.
    has_batches_left: bool = False
    epoch_length: int | float = 0  # In batches, as the loader last stated it.
    has_validated: bool = False  # From start to end.
    validated_at: int = -1  # In batches, over all epochs.
    validated_second: float = 0
    seconds: float = 0  # Spent before this call of `fit`.
    validation_metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)


class FitSchedule:
    """Says when to validate and when to stop.

    Counters are the same on all processes, so they can decide. A clock or a flag can only make a request.
    """

    def __init__(self, context: RunContext, validates: bool) -> None:
        self._progress, self._state, self._validates = context.progress, context.state, validates
        self._limits, self._schedule = context.settings.limits, context.settings.validation
        self._validate_every: int | None = None
        self.validates_within = False
        """Whether validation goes by a count of batches or by the clock, and not by epochs."""
        self._began = time.monotonic()

    def start_clock(self) -> None:
        """Training begins now."""
        self._began = time.monotonic()

    def seconds(self, fit_state: FitState) -> float:
        """The time spent training, over all resumes."""
        return fit_state.seconds + time.monotonic() - self._began

    def set_epoch_length(self, batches: int | float) -> None:
        """Take the length of the epoch that begins, or that is resumed."""
        if self._validates:
            self._validate_every = self._schedule.batches_between(batches)
            self.validates_within = self._validate_every is not None or self._schedule.seconds < math.inf

    def limit_reached(self, fit_state: FitState) -> StopReason | None:
        """The limit that stops the fit here. An epoch whose batches have all run is ended first."""
        limits, progress, state, action = self._limits, self._progress, self._state, fit_state.phase
        epochs_done = progress.epoch + (action is _NEXT_EPOCH)
        is_late = state.time_is_up or (
            limits.max_seconds < math.inf and self.seconds(fit_state) >= limits.max_seconds
        )
        if (state.should_stop or is_late) and limits.minimum_met(epochs_done, progress.global_step):
            state.pending_requests |= Request.EARLY_STOP if state.should_stop else Request.OUT_OF_TIME
        if action is not TRAIN:
            if action not in BETWEEN_EPOCHS:
                return None
            if 0 <= limits.max_epochs <= epochs_done:
                return StopReason.MAX_EPOCHS
        return StopReason.MAX_STEPS if 0 <= limits.max_steps <= progress.global_step else None

    def can_validate(self, fit_state: FitState) -> bool:
        """Whether this epoch has validation, and the latest batch has not yet had one."""
        is_fresh = fit_state.validated_at != self._progress.total_batches
        return self._validates and is_fresh and self._schedule.covers(self._progress.epoch)

    def should_validate(self, fit_state: FitState) -> bool:
        """Whether the latest batch is one to validate after."""
        progress = self._progress
        if self._validate_every is None:
            waited = self.seconds(fit_state) - fit_state.validated_second
            if waited >= self._schedule.seconds and self.can_validate(fit_state):
                self._state.pending_requests |= Request.VALIDATE
            return False
        count = progress.total_batches if self._schedule.every_n_epochs is None else progress.batch_idx + 1
        return count % self._validate_every == 0 and self.can_validate(fit_state)
