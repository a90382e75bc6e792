"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from ..data.feed import Feed
from ..data.source import Source
from ..metrics.ledger import Ledger
from ..optimization.base import Optimization
from ..parts import Parts
from ..results import EpochResult
from ..state import Request, Stage, StopReason
from .batches import BatchRunner
from .control import Control
from .epoch import Epoch
from .evaluation import EvaluationLoop
from .training_side import TrainingSide


class Action(StrEnum):
    """What a fit does next. It is stored in checkpoints, and never inferred."""

    START_EPOCH = auto()
    TRAIN = auto()
    CLOSE_BATCHES = auto()
    VALIDATE = auto()
    END_EPOCH = auto()
    NEXT_EPOCH = auto()


_TRAIN = Action.TRAIN  # Looking a member up takes as long as a function call.


@dataclass
class Course:
    """Where a fit stands, beyond its counters."""

    action: Action = Action.START_EPOCH
    has_batches_left: bool = False
    has_validated: bool = False  # From start to end.
    validated_at: int = -1  # In batches, over all epochs.
    validated_second: float = 0
    seconds: float = 0  # Spent before this call of `fit`.
    validation_metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)


class FitLoop:
    """Trains, one action at a time. It can stop, and be resumed, between any two."""

    def __init__(
        self,
        parts: Parts,
        control: Control,
        source: Source,
        runner: BatchRunner,
        optimization: Optimization,
        validation: EvaluationLoop | None,
    ) -> None:
        self._parts, self._control, self._runner = parts, control, runner
        self._hooks, self._progress, self._book = parts.hooks, parts.progress, parts.book
        self._limits, self._schedule = parts.settings.limits, parts.settings.validation
        self.source, self.optimization, self.validation = source, optimization, validation
        self.training_side = TrainingSide(parts.module, source, runner)
        self.course = Course()
        self.ledger = Ledger(Stage.TRAINING, parts.module)  # One for all epochs, since points span them.
        self.epoch: Epoch | None = None
        self.last_epoch: EpochResult[Any] | None = None
        self.last_validation: EpochResult[Any] | None = None
        self.after_batch: Callable[[], None] = lambda: None
        self._validate_every: int | None = None
        self._validates_within = False  # By a count of batches or by the clock, and not at each epoch's end.
        self._began = time.monotonic()

    def run(self, put_back: Callable[[], None] | None = None) -> None:
        """Train until something stops it. A resumed fit calls `put_back` after the hooks that it reruns."""
        self._start(put_back)
        while self._goes_on():
            match self.course.action:
                case Action.TRAIN:
                    self._train_batch()
                case Action.START_EPOCH | Action.NEXT_EPOCH:
                    self._start_epoch()
                case Action.CLOSE_BATCHES:
                    self._close_batches()
                case Action.VALIDATE:
                    self._validate()
                case Action.END_EPOCH:
                    self._end_epoch()
        self._wind_down()
        self._hooks.on_train_end()

    def _start(self, put_back: Callable[[], None] | None) -> None:
        self._began = time.monotonic()
        self._use_feed()
        is_mid_epoch = self.epoch is not None
        self.epoch = self.epoch or self.new_epoch()
        self.epoch.open()
        self._hooks.on_train_start()
        if is_mid_epoch:
            self._feed.stream.set_epoch(self._progress.epoch)
            self._hooks.on_train_epoch_start()
        if put_back is not None:
            put_back()
            self._log_point()  # A save from a batch's end hook comes before its point.

    def _goes_on(self) -> bool:
        """The boundary between two actions: carry out what has been asked, and say whether to go on."""
        control, is_training = self._control, self.course.action is _TRAIN
        if control.halted:
            return False
        limit = self.limit_reached()
        agreed = control.settle(
            not is_training or limit is not None or self._feed.is_fresh,
            hold_signals=is_training and self._progress.batches_in_window > 0 and limit is None,
        )
        if not agreed and limit is None:
            return True
        if agreed & Request.END_EPOCH and self.course.action is not Action.START_EPOCH:
            self._cut_epoch()
        if reason := self._reason_to_stop(limit):
            control.take(Request.SAVE)
            if not agreed & Request.SIGNAL:
                control.stop(reason)
                return False
        return control.carry_out()

    def limit_reached(self) -> StopReason | None:
        """The limit that the counters have reached. Those that a process sees alone become requests."""
        limits, progress, state, action = self._limits, self._progress, self._parts.state, self.course.action
        epochs_done = progress.epoch + (action is not _TRAIN and action is Action.NEXT_EPOCH)
        is_late = state.time_is_up or (limits.max_seconds < math.inf and self.seconds >= limits.max_seconds)
        if (state.should_stop or is_late) and limits.minimum_met(epochs_done, progress.global_step):
            state.requests |= Request.EARLY_STOP if state.should_stop else Request.OUT_OF_TIME
        if action is not _TRAIN:
            if action not in (Action.START_EPOCH, Action.NEXT_EPOCH):
                return None
            if 0 <= limits.max_epochs <= epochs_done:
                return StopReason.MAX_EPOCHS
        return StopReason.MAX_STEPS if 0 <= limits.max_steps <= progress.global_step else None

    def _reason_to_stop(self, limit: StopReason | None) -> StopReason | None:
        """An epoch whose batches have all run gets its validation and its end first."""
        control, course = self._control, self.course
        if course.action is Action.TRAIN and limit is None:
            wants_validation = control.take(Request.VALIDATE) or control.agreed & Request.EARLY_STOP
            if wants_validation and self._may_validate():
                course.action = Action.VALIDATE
        if course.action not in (Action.TRAIN, Action.START_EPOCH, Action.NEXT_EPOCH):
            return None
        if control.agreed & Request.TERMINATE:
            return None
        if control.agreed & Request.EARLY_STOP:
            self._parts.state.should_stop = True
            return StopReason.EARLY_STOPPED
        return limit or (StopReason.MAX_TIME if control.agreed & Request.OUT_OF_TIME else None)

    def _start_epoch(self) -> None:
        self.advance_epoch()
        self._use_feed(reload_at=self._progress.epoch)
        if self.epoch is None:
            self.epoch = self.new_epoch()
            self.epoch.open()
        self.epoch.number = self._progress.epoch
        self.course.action, self.course.has_batches_left = Action.TRAIN, True
        self._feed.stream.set_epoch(self._progress.epoch)
        self._hooks.on_train_epoch_start()
        self._feed.open(self._progress.epoch)

    def _train_batch(self) -> None:
        assert self.epoch is not None
        progress, feed = self._progress, self._feed
        is_last = feed.position == feed.last_position
        closes_window = is_last or progress.batches_in_window + 1 >= self._parts.settings.updates.accumulate
        progress.batch_idx = feed.position
        outcome = self._runner.run(self.epoch, feed, closes_window)
        if outcome != "ran":
            if outcome == "no more":
                progress.batch_idx -= 1
                self._leave_batches()
            return
        progress.total_batches += 1
        progress.batches_in_window += 1
        if is_last:
            feed.next()  # A sampler may draw as it runs out, as it would in a plain loop.
            self._leave_batches()
        if self._validates_within:
            self._plan_validation()
        if closes_window:
            self._close_window(is_applied=True)
        self._runner.announce_end()
        self._log_point()
        self.after_batch()

    def _close_window(self, is_applied: bool) -> None:
        self.optimization.close_window(is_applied)
        self._progress.global_step += 1
        self._progress.batches_in_window = 0
        for listener in self._hooks.on_after_update:
            listener()

    def _log_point(self) -> None:
        progress, book, every = self._progress, self._book, self._parts.settings.outputs.log_every_n_steps
        if every and progress.global_step % every == 0 and progress.batches_in_window == 0:
            book.add_point(self.ledger)
            if self._parts.strategy.world_size > 1:
                book.write_points(self.ledger)
        elif progress.total_batches % 256 == 0:
            book.tape.settle(wait=False)
        elif book.tape.pages:
            book.tape.fold(wait=False)

    def _cut_epoch(self) -> None:
        self._control.take(Request.END_EPOCH)
        if self.epoch is not None and (
            self.course.has_batches_left or self.course.action is Action.CLOSE_BATCHES
        ):
            self.epoch.is_complete = False
            self._leave_batches()

    def _leave_batches(self) -> None:
        self._feed.close()
        self.course.action, self.course.has_batches_left = Action.CLOSE_BATCHES, False

    def _close_batches(self) -> None:
        assert self.epoch is not None
        if self._progress.batches_in_window:
            self._book.tape.begin_batch(0, self._progress.global_step, 1)
            self._close_window(is_applied=False)
            self._log_point()
        self.epoch.hiddens.clear()
        self.epoch.resume_logging()
        self.optimization.after_batches()
        is_due = (
            not self._validates_within or not self.epoch.is_complete or self._control.take(Request.VALIDATE)
        )
        is_due = is_due or Request.EARLY_STOP in self._control.agreed or self._is_validation_due()
        self.course.action = Action.VALIDATE if is_due and self._may_validate() else Action.END_EPOCH
        if not self.epoch.is_complete:
            self._hooks.on_terminate_epoch()

    def _plan_validation(self) -> None:
        """The clock can only ask for a validation, since each process has its own."""
        if self.seconds - self.course.validated_second >= self._schedule.seconds and self._may_validate():
            self._parts.state.requests |= Request.VALIDATE
        elif self.course.has_batches_left and self._is_validation_due():
            self.course.action = Action.VALIDATE

    def _is_validation_due(self) -> bool:
        """Whether the count of batches calls for a validation."""
        if self._validate_every is None:
            return False
        count = (
            self._progress.total_batches
            if self._schedule.every_n_epochs is None
            else self._progress.batch_idx + 1
        )
        return count % self._validate_every == 0 and self._may_validate()

    def _may_validate(self) -> bool:
        is_fresh = self.course.validated_at != self._progress.total_batches
        return self.validation is not None and is_fresh and self._schedule.covers(self._progress.epoch)

    def _validate(self) -> None:
        assert self.validation is not None and self.epoch is not None
        if not self._progress.batches_in_window and self._parts.module.automatic_optimization:
            self._parts.module.on_validation_model_zero_grad()
        self.last_validation = None
        with self.training_side.set_aside():
            self.validation.source.load(self._progress.epoch)
            self.last_validation = self.validation.run(conclude=self._conclude_validation)
        self.epoch.resume_logging()

    def _conclude_validation(self, epoch: Epoch) -> None:
        course = self.course
        course.action = Action.TRAIN if course.has_batches_left else Action.END_EPOCH
        course.validated_at, course.validated_second = self._progress.total_batches, self.seconds
        course.validation_metrics |= epoch.ledger.metrics
        self._control.take(Request.VALIDATE)
        if epoch.is_complete:
            course.has_validated = True
            self._book.agree_on_steps(self.ledger)
            self.optimization.after_validation(set(epoch.ledger.metrics), not course.has_batches_left)
            self._hooks.on_monitor()

    def _end_epoch(self, is_broken_off: bool = False) -> None:
        """The epoch's hooks. One that a limit broke off feeds no monitor and no scheduler."""
        assert self.epoch is not None
        self.epoch.resume_logging()
        self._book.agree_on_steps(self.ledger)
        if not self.epoch.end(self._control, feeds_monitors=not is_broken_off):
            return
        epoch, self.epoch = self.epoch, None
        self.last_epoch = epoch.close()
        self.course.history.append({**self.course.validation_metrics, **self.last_epoch.metrics})
        self.course.validation_metrics = {}
        self.ledger.clear_epoch()
        if not is_broken_off:
            self.course.action = Action.NEXT_EPOCH
            self.optimization.after_epoch()
            self._hooks.on_monitor()

    def _wind_down(self) -> None:
        """What follows a stop. It is no part of the run: a resume goes on from before it."""
        self.source.close()
        is_under_way = self.course.action not in (Action.START_EPOCH, Action.NEXT_EPOCH)
        if self.epoch is not None and self.course.has_batches_left:
            self.epoch.is_complete = False
        if is_under_way and not self._control.halted:
            self._end_epoch(is_broken_off=True)
        if self.epoch is not None:
            self.epoch.is_complete &= is_under_way
            result, self.epoch = self.epoch.close(), None
            self.last_epoch = result if len(result) or self.last_epoch is None else self.last_epoch
        self._book.add_point(self.ledger)
        self._book.write_points(self.ledger)
        self.advance_epoch()

    def new_epoch(self) -> Epoch:
        """An empty training epoch."""
        return Epoch(self._parts, self.ledger)

    def empty_result(self) -> EpochResult[Any]:
        """The result of a fit that ran no epoch."""
        epoch = self.new_epoch()
        epoch.is_complete = False
        return epoch.result()

    def advance_epoch(self) -> None:
        """Count the epoch that has ended, if one has."""
        if self.course.action is Action.NEXT_EPOCH:
            self._progress.epoch += 1
            self.course.action = Action.START_EPOCH

    def _use_feed(self, reload_at: int | None = None) -> None:
        self._feed: Feed = self.source.load(reload_at)[0]
        if self.validation is not None:
            self._validate_every = self._schedule.batches_between(self._feed.length)
            self._validates_within = self._validate_every is not None or self._schedule.seconds < math.inf

    @property
    def seconds(self) -> float:
        """The time spent training, over all resumes."""
        return self.course.seconds + time.monotonic() - self._began
