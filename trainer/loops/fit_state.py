"""What a fit keeps beside its counters, and the schedule that reads it to say when to validate and stop."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

from torch import nn

from .. import rng
from ..context import RunContext
from ..data.generators import generator_states, restore_generators
from ..data.stage_loaders import StageLoaders
from ..state import Phase, Request, StopReason
from .batches import BatchRunner
from .evaluation import set_modes

TRAIN = Phase.TRAIN  # It is read in every batch, and looking up an enum's member costs as much as a call.
BETWEEN_EPOCHS = (Phase.START_EPOCH, Phase.NEXT_EPOCH)


@dataclass
class FitState:
    """Where a fit stands. Only `FitLoop` changes it. The fields' names are keys in checkpoints."""

    phase: Phase = Phase.START_EPOCH
    has_started: bool = False  # Whether `on_train_start` has run.
    has_batches_left: bool = False  # Whether an epoch is under way whose loader has not run out.
    epoch_length: int | float = 0  # The number of batches that the loader last stated.
    has_validated: bool = False  # Whether any validation has run from start to end.
    validated_at_batch: int = -1  # `total_batches` at this epoch's latest validation.
    validated_at_seconds: float = 0
    earlier_seconds: float = 0  # The time spent training before this call of `fit`.
    validation_metrics: dict[str, float] = field(default_factory=dict)  # This epoch's, for its history.
    history: list[dict[str, float]] = field(default_factory=list)  # The metrics of each epoch that ended.

    def __post_init__(self) -> None:
        self._encoded_history: list[str] = []
        self.start_clock()

    def start_clock(self) -> None:
        """Count the training time from now."""
        self._clock_start = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time spent training, over all resumes."""
        return self.earlier_seconds + time.monotonic() - self._clock_start

    def state_dict(self) -> dict[str, Any]:
        """The fields as plain values, with the history as one JSON string."""
        # Each epoch is encoded only once, or saving after every epoch would take quadratic time.
        new_epochs = self.history[len(self._encoded_history) :]
        self._encoded_history += map(json.dumps, new_epochs)
        return {one.name: getattr(self, one.name) for one in fields(self)} | {
            "phase": self.phase.value,
            "earlier_seconds": self.seconds,
            "validation_metrics": dict(self.validation_metrics),
            "history": f"[{','.join(self._encoded_history)}]",
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        decoded = state | {
            "phase": Phase(state["phase"]),
            "validation_metrics": dict(state["validation_metrics"]),
            "history": json.loads(state["history"]),
        }
        for one in fields(self):
            setattr(self, one.name, decoded[one.name])
        self._encoded_history = []


class _Position(NamedTuple):
    """How far a fit has come, in the unit of each limit."""

    epochs: float
    steps: int
    seconds: float


class FitSchedule:
    """Answers whether to validate and whether to stop. Asking changes nothing.

    The counters are the same on all ranks, so the loop acts on them at once. The clock and `should_stop`
    can differ between ranks, so the loop turns those answers into requests, on which the ranks then agree.
    """

    def __init__(self, context: RunContext, fit_state: FitState, has_validation: bool) -> None:
        self._progress = context.progress
        self._trainer_state = context.state
        self._limits = context.settings.limits
        self._validation = context.settings.validation
        self._fit_state = fit_state
        self._has_validation = has_validation
        self._batches_between_validations: int | None = None
        self.validates_within_epoch = has_validation and self._validation.every_n_steps is not None
        """Whether validation goes by steps, by a count of batches or by the clock, and not by epochs."""
        self._began_at: _Position | None = None

    def set_epoch_length(self, batches: int | float) -> None:
        """Work out the validation interval for the epoch that begins or is resumed."""
        if self._has_validation and self._validation.every_n_steps is None:
            interval = self._batches_between_validations = self._validation.batches_between(batches)
            self.validates_within_epoch = interval is not None or self._validation.seconds < math.inf

    def limit_reached(self) -> StopReason | None:
        """The limit on epochs or steps that stops the fit here. An epoch without batches left ends first."""
        phase, limits = self._fit_state.phase, self._limits
        if phase is not TRAIN:
            if phase not in BETWEEN_EPOCHS:
                return None
            if 0 <= limits.max_epochs <= self._epochs_ended():
                return StopReason.MAX_EPOCHS
        return StopReason.MAX_STEPS if 0 <= limits.max_steps <= self._progress.global_step else None

    def stop_request(self) -> Request | None:
        """The stop that `should_stop` or the clock calls for, once `min_epochs` and `min_steps` allow it."""
        state, limits = self._trainer_state, self._limits
        is_late = state.time_is_up or self._fit_state.seconds >= limits.max_seconds
        wants_to_stop = state.should_stop or is_late
        if not wants_to_stop or not limits.minimum_met(self._epochs_ended(), self._progress.global_step):
            return None
        return Request.EARLY_STOP if state.should_stop else Request.OUT_OF_TIME

    def _epochs_ended(self) -> int:
        is_uncounted = self._fit_state.phase is Phase.NEXT_EPOCH
        return self._progress.epoch + 1 if is_uncounted else self._progress.epoch

    def start_estimate(self, batches_done: int) -> None:
        """Measure the pace from here, where this call of `fit` begins to train."""
        self._began_at = self._position(batches_done)

    def seconds_left(self, batches_done: int) -> float:
        """The time until the first limit, at the pace so far. Validations and saves are part of the pace."""
        if self._began_at is None:
            return math.inf
        began, now, limits = self._began_at, self._position(batches_done), self._limits
        elapsed = now.seconds - began.seconds
        estimates = [limits.max_seconds - now.seconds]
        if limits.max_steps >= 0 and now.steps > began.steps:
            estimates.append((limits.max_steps - now.steps) * elapsed / (now.steps - began.steps))
        if limits.max_epochs >= 0 and now.epochs > began.epochs:
            estimates.append((limits.max_epochs - now.epochs) * elapsed / (now.epochs - began.epochs))
        return max(0, min(estimates))

    def _position(self, batches_done: int) -> "_Position":
        fit_state = self._fit_state
        epochs: float = self._epochs_ended()
        if fit_state.phase not in BETWEEN_EPOCHS:
            length = max(fit_state.epoch_length, batches_done, 1)
            epochs += batches_done / length if fit_state.has_batches_left else 1
        return _Position(epochs, self._progress.global_step, fit_state.seconds)

    def can_validate(self) -> bool:
        """Whether this epoch has validation, and none has run since the latest batch."""
        has_trained_since = self._fit_state.validated_at_batch != self._progress.total_batches
        return (
            self._has_validation
            and has_trained_since
            and self._validation.validates_in_epoch(self._progress.epoch)
        )

    def is_before_first_batch(self) -> bool:
        """Whether this is the moment of `val_at_start`: the run's first epoch has begun, but no batch."""
        progress = self._progress
        is_untrained = progress.epoch == progress.global_step == progress.total_batches == 0
        return self._has_validation and self._validation.at_start and is_untrained

    def should_validate(self, closes_window: bool) -> bool:
        """Whether an interval in batches or steps ends with the latest batch.

        Args:
            closes_window: Whether that batch ends an accumulation window that is yet to be counted.
        """
        if self._validation.every_n_steps is not None:
            step = self._progress.global_step + 1 if closes_window else self._progress.global_step
            is_after_update = closes_window or self._progress.batches_in_window == 0
            is_due = is_after_update and step > 0 and step % self._validation.every_n_steps == 0
            return is_due and self.can_validate()
        if self._batches_between_validations is None:
            return False
        counts_across_epochs = self._validation.every_n_epochs is None
        batches = self._progress.total_batches if counts_across_epochs else self._progress.batch_idx + 1
        return batches % self._batches_between_validations == 0 and self.can_validate()

    def is_validation_time(self) -> bool:
        """Whether a validation interval in seconds has passed on this rank."""
        if self._batches_between_validations is not None:
            return False
        waited = self._fit_state.seconds - self._fit_state.validated_at_seconds
        return waited >= self._validation.seconds and self.can_validate()


class SavedRNGAndFlags(TypedDict):
    """What `RNGAndFlags` stores in a checkpoint."""

    rng: rng.RNGState
    generators: dict[str, Any]  # The states of the generators inside the training loader.
    flags: dict[str, bool]  # The flags that the run has changed.
    start_flags: dict[str, bool]  # Those that `on_train_start` changed.


class RNGAndFlags:
    """Training's RNG state, and the flags: each parameter's `requires_grad` and each submodule's mode.

    Only flags that the run has changed are saved, so that those which the script sets before `fit` still
    hold in a resume.
    """

    def __init__(self, module: nn.Module, train_loaders: StageLoaders, runner: BatchRunner) -> None:
        self._module = module
        self._train_loaders = train_loaders
        self._runner = runner
        self._initial_flags = self._flags()
        self._before_evaluation: SavedRNGAndFlags | None = None
        self.start_flags: dict[str, bool] = {}
        """The flags that `on_train_start` has changed."""

    @contextmanager
    def during_train_start(self) -> Iterator[None]:
        """Note in `start_flags` which flags change inside."""
        before = self._flags()
        yield
        self.start_flags |= self._flags_changed_from(before)

    @contextmanager
    def during_evaluation(self) -> Iterator[None]:
        """Keep what an evaluation draws from changing training's RNG state, also in checkpoints.

        After an exception nothing is restored, so that both RNG states are there for the next `fit`.
        """
        before = self._before_evaluation = self.state_dict()
        yield
        self._before_evaluation = None
        self._restore_rng(before)

    def _flags(self) -> dict[str, bool]:
        modes = {f"mode:{name}": module.training for name, module in self._module.named_modules()}
        return modes | {name: parameter.requires_grad for name, parameter in self._module.named_parameters()}

    def _flags_changed_from(self, before: dict[str, bool]) -> dict[str, bool]:
        return dict(sorted(self._flags().items() - before.items()))

    def state_dict(self) -> SavedRNGAndFlags:
        """The state from which training goes on: that from before an evaluation or an uncounted batch."""
        if self._before_evaluation is not None:
            return self._before_evaluation
        rng_before_batch = self._runner.rng_before_batch
        return {
            "rng": rng_before_batch or rng.capture(),
            # While a batch may yet be put back, the loader's own state has the generators from before it.
            "generators": {} if rng_before_batch else generator_states(self._train_loaders.generators),
            "flags": self._flags_changed_from(self._initial_flags),
            "start_flags": dict(self.start_flags),
        }

    def load_state_dict(self, state: SavedRNGAndFlags) -> None:
        """Take back what `state_dict` returned."""
        self._restore_rng(state)
        self.start_flags = state["start_flags"] | self.start_flags
        flags = state["flags"]
        if not flags:
            return
        for name in flags:  # They must count as changed in later checkpoints, too.
            self._initial_flags.pop(name, None)
        modules = self._module.named_modules()
        set_modes([(module, flags.get(f"mode:{name}", module.training)) for name, module in modules])
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad = flags.get(name, parameter.requires_grad)

    def _restore_rng(self, state: SavedRNGAndFlags) -> None:
        rng.restore(state["rng"])
        restore_generators(self._train_loaders.generators, state["generators"])
