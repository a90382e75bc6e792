"""The training loop."""

from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint.storage.writer import Writer
from ..context import RunContext
from ..data.limited import LimitedLoader
from ..data.stage_loaders import StageLoaders
from ..metrics.stage_metrics import StageMetrics
from ..optimization.base import Optimization
from ..results import EpochResult
from ..state import Request, Stage, StopReason
from ..utils import rng
from .batches import BatchRunner
from .epoch import Epoch
from .evaluation import EvaluationLoop
from .fit_state import BETWEEN_EPOCHS, TRAIN, FitSchedule, FitState, Phase
from .requests import Requests
from .training_side import TrainingSide


class FitLoop:
    """Trains, one action at a time. It can stop, and be resumed, between any two."""

    def __init__(
        self,
        context: RunContext,
        requests: Requests,
        source: StageLoaders,
        runner: BatchRunner,
        optimization: Optimization,
        validation: EvaluationLoop | None,
        writer: Writer,
    ) -> None:
        self._context, self._requests, self._runner, self._writer = context, requests, runner, writer
        self._hooks, self._progress, self._metric_tracker = (
            context.hooks,
            context.progress,
            context.metric_tracker,
        )
        self.train_loaders, self.optimization, self.validation = source, optimization, validation
        self.training_side = TrainingSide(context.module, source, runner)
        self.fit_state, self.schedule = FitState(), FitSchedule(context, validation is not None)
        self.train_metrics = StageMetrics(
            Stage.TRAINING, context.module
        )  # One for all epochs, since points span them.
        self.epoch: Epoch | None = None
        self.last_epoch: EpochResult[Any] | None = None
        self.last_validation: EpochResult[Any] | None = None
        self.finished_epoch: Epoch | None = None
        """The training epoch that ended last."""
        self.is_running = False
        """Whether the start hooks are over, and a resumed fit has been restored after them."""
        self._modes = optimization.config.modes
        self._has_modes, self._is_starting_epoch = bool(self._modes), False

    def run(self, put_back: Callable[[], None] | None = None) -> None:
        """Train until something stops it. A resumed fit calls `put_back` after the hooks that it reruns."""
        self._start(put_back)
        while self._goes_on():
            match self.fit_state.phase:
                case Phase.TRAIN:
                    self._train_batch()
                case Phase.START_EPOCH | Phase.NEXT_EPOCH:
                    self._start_epoch()
                case Phase.CLOSE_BATCHES:
                    self._close_batches()
                case Phase.VALIDATE:
                    self._validate()
                case Phase.END_EPOCH:
                    self._end_epoch()
        self._wind_down()
        self._modes.finish()
        self._hooks.on_train_end()

    def _start(self, put_back: Callable[[], None] | None) -> None:
        fit_state = self.fit_state
        self.schedule.start_clock()
        self.advance_epoch()
        self._use_feed()
        is_mid_epoch = self.epoch is not None
        self.epoch = self.epoch or self.new_epoch()
        self.epoch.open()
        if (
            put_back is not None and not fit_state.has_started
        ):  # Then `on_train_start` runs for the first time.
            put_back()
            put_back = None
        self.is_running = put_back is None
        with self.training_side.noting_start_flags():
            self._hooks.on_train_start()
        fit_state.has_started = True
        self.refuse_early_terminate_epoch()
        if is_mid_epoch:
            self._feed.resumable.set_epoch(self._progress.epoch)
            self._hooks.on_train_epoch_start()
            if not fit_state.has_batches_left:
                self.schedule.set_epoch_length(fit_state.epoch_length or self._feed.length)
        if put_back is not None:
            put_back()
            self.is_running = True
            self._log_point()  # A save from a batch's end hook comes before its point.

    def refuse_early_terminate_epoch(self) -> None:
        """Raise an error if `terminate_epoch` has been called while there was no epoch to end."""
        if (self._context.state.pending_requests | self._requests.agreed) & Request.END_EPOCH:
            raise RuntimeError(
                "trainer.terminate_epoch() was called before the first epoch had begun. Call it from "
                "on_train_epoch_start or a later hook, or call trainer.terminate() to end the fit."
            )

    def _goes_on(self) -> bool:
        """The boundary between two actions: carry out what has been asked, and say whether to go on."""
        requests = self._requests
        if requests.halted:
            return False
        limit = self.schedule.limit_reached(self.fit_state)
        if self.fit_state.phase is TRAIN and limit is None:  # Between batches, a signal waits for the update.
            agreed = requests.sync(self._feed.is_fresh, hold_signals=self._progress.batches_in_window > 0)
        else:
            agreed = requests.sync()
        if not agreed and limit is None:
            return True
        self._change_course(limit)
        if reason := self._reason_to_stop(limit):
            self._context.state.should_stop |= reason is StopReason.EARLY_STOPPED
            requests.take(Request.SAVE)
            requests.stop(reason)
            return False
        return requests.apply()

    def _reason_to_stop(self, limit: StopReason | None) -> StopReason | None:
        """Unlike a halt, these let a validation or an epoch's ending finish first."""
        agreed = self._requests.agreed
        if agreed & Request.HALT or self.fit_state.phase not in (TRAIN, *BETWEEN_EPOCHS):
            return None
        if agreed & Request.EARLY_STOP:
            return StopReason.EARLY_STOPPED
        return limit or (StopReason.MAX_TIME if agreed & Request.OUT_OF_TIME else None)

    def _change_course(self, limit: StopReason | None) -> None:
        """What has been asked may put another action first."""
        requests, fit_state = self._requests, self.fit_state
        if requests.take(Request.END_EPOCH):
            if self.epoch is not None and (
                fit_state.has_batches_left or fit_state.phase is Phase.CLOSE_BATCHES
            ):
                self.epoch.is_complete = False
                self._leave_batches()
        elif fit_state.phase is TRAIN and limit is None:
            is_wanted = requests.take(Request.VALIDATE) or Request.EARLY_STOP in requests.agreed
            if is_wanted and self.schedule.can_validate(fit_state):
                fit_state.phase = Phase.VALIDATE
        elif fit_state.phase is TRAIN and self._feed.position == self._feed.length and self._has_run_out():
            self._leave_batches()

    def _has_run_out(self) -> bool:
        """Whether a loader whose length is only a hint ends where it said. A batch that comes is put back."""
        self._feed.bookmark(True)
        before = rng.capture()
        has_run_out = all(self._context.strategy.gather_objects(self._feed.next() is None))
        if not has_run_out:
            rng.restore(before)
        return has_run_out

    def _start_epoch(self) -> None:
        self.advance_epoch()
        self._use_feed(reload_at=self._progress.epoch)
        if self.epoch is None:
            self.epoch = self.new_epoch()
            self.epoch.open()
        self.epoch.number = self._progress.epoch
        self.fit_state.phase, self.fit_state.has_batches_left, self.fit_state.validated_at = (
            Phase.TRAIN,
            True,
            -1,
        )
        self._feed.resumable.set_epoch(self._progress.epoch)
        self._modes.train()
        self._is_starting_epoch = True
        self._hooks.on_train_epoch_start()
        self._is_starting_epoch = False
        self.open_loader()

    def open_loader(self) -> None:
        """Open the training loader. Its length is known only now, since the start hooks may change it."""
        self._feed.open(self._progress.epoch)
        self.fit_state.epoch_length = self._feed.length
        self.schedule.set_epoch_length(self._feed.length)

    def _train_batch(self) -> None:
        progress, feed, epoch = self._progress, self._feed, self.epoch
        assert epoch is not None
        is_last = feed.position == feed.last_position
        closes_window = is_last or progress.batches_in_window + 1 >= self._context.settings.updates.accumulate
        progress.batch_idx = feed.position
        if self._has_modes:
            self._modes.train()
        epoch.batch_start = self._metric_tracker.buffer.tick, epoch.outputs.count
        outcome = self._runner.run(epoch, feed, closes_window)
        epoch.batch_start = None
        if outcome != "ran":
            if outcome == "no more":
                progress.batch_idx -= 1
                self._leave_batches()
            elif outcome != "put back" and self._is_validation_due():  # The batch was `None`, and skipped.
                self.fit_state.phase = Phase.VALIDATE
            return
        progress.total_batches += 1
        progress.batches_in_window += 1
        if self.schedule.validates_within and self.schedule.should_validate(self.fit_state):
            self.fit_state.phase = Phase.VALIDATE
        if is_last:
            feed.next()  # A sampler may draw as it runs out, as it would in a plain loop.
            self._leave_batches()
        if closes_window:
            self._close_window(is_applied=True)
        self._runner.announce_end()
        self._log_point()
        self._writer.check()

    def _is_validation_due(self) -> bool:
        return self.schedule.validates_within and self.schedule.should_validate(self.fit_state)

    def _close_window(self, is_applied: bool) -> None:
        self.optimization.close_window(is_applied)
        self._progress.global_step += 1
        self._progress.batches_in_window = 0
        self.optimization.after_update()
        for listener in self._hooks.on_after_update:
            listener()

    def _log_point(self) -> None:
        progress, metric_tracker, every = (
            self._progress,
            self._metric_tracker,
            self._context.settings.outputs.log_every_n_steps,
        )
        if every and progress.global_step % every == 0 and progress.batches_in_window == 0:
            metric_tracker.add_point(self.train_metrics)
            if self._context.strategy.world_size > 1:
                metric_tracker.write_points(self.train_metrics)
        elif progress.total_batches % 256 == 0:
            metric_tracker.buffer.flush(wait=False)
        elif metric_tracker.buffer.pages:
            metric_tracker.buffer.fold(wait=False)

    def _leave_batches(self) -> None:
        self._feed.close()
        self.fit_state.phase, self.fit_state.has_batches_left = Phase.CLOSE_BATCHES, False

    def _close_batches(self) -> None:
        assert self.epoch is not None
        if self._progress.batches_in_window:
            self._modes.train()
            self._metric_tracker.buffer.begin_batch(0, self._progress.global_step, 1)
            self._close_window(is_applied=False)
            self._log_point()
        self.epoch.hiddens.clear()
        self.epoch.resume_logging()
        self.optimization.after_batches()
        schedule, fit_state = self.schedule, self.fit_state
        is_asked = self._requests.take(Request.VALIDATE) or Request.EARLY_STOP in self._requests.agreed
        is_due = (
            is_asked
            or not (schedule.validates_within and self.epoch.is_complete)
            or schedule.should_validate(fit_state)
        )
        fit_state.phase = Phase.VALIDATE if is_due and schedule.can_validate(fit_state) else Phase.END_EPOCH
        if not self.epoch.is_complete:
            self._hooks.on_terminate_epoch()

    def _validate(self) -> None:
        assert self.validation is not None and self.epoch is not None
        if not self._progress.batches_in_window and self._context.module.automatic_optimization:
            self._context.module.on_validation_model_zero_grad()
        self.last_validation = None
        self._modes.eval()
        with self.training_side.set_aside():
            self.validation.loaders.load(self._progress.epoch)
            self.last_validation = self.validation.run(conclude=self._conclude_validation)
        self.epoch.resume_logging()

    def _conclude_validation(self, epoch: Epoch) -> None:
        fit_state = self.fit_state
        fit_state.phase = Phase.TRAIN if fit_state.has_batches_left else Phase.END_EPOCH
        fit_state.validated_at, fit_state.validated_second = self._progress.total_batches, self.seconds
        fit_state.validation_metrics |= epoch.metrics.metrics
        self._requests.take(Request.VALIDATE)
        if epoch.is_complete:
            fit_state.has_validated = True
            self._metric_tracker.sync_step_values(self.train_metrics)
            self.optimization.after_validation(set(epoch.metrics.metrics), not fit_state.has_batches_left)
            self._hooks.on_monitor()

    def _end_epoch(self, is_broken_off: bool = False) -> None:
        """The epoch's hooks. One that a limit broke off feeds no monitor and no scheduler."""
        assert self.epoch is not None
        self.epoch.resume_logging()
        self._metric_tracker.sync_step_values(self.train_metrics)
        if not self.epoch.end(self._requests, feeds_monitors=not is_broken_off):
            return
        epoch, self.epoch = self.epoch, None
        self.last_epoch, self.finished_epoch = epoch.close(), epoch
        self.fit_state.history.append({**self.fit_state.validation_metrics, **self.last_epoch.metrics})
        self.fit_state.validation_metrics = {}
        self.train_metrics.clear_epoch()
        if not is_broken_off:
            self.fit_state.phase = Phase.NEXT_EPOCH
            self.optimization.after_epoch()
            self._hooks.on_monitor()

    def _wind_down(self) -> None:
        """What follows a stop. It is no part of the run: a resume goes on from before it."""
        self.train_loaders.close()
        is_under_way = self.fit_state.phase not in BETWEEN_EPOCHS
        if self.epoch is not None and self.fit_state.has_batches_left:
            self.epoch.is_complete = False
        if is_under_way and not self._requests.halted:
            self._end_epoch(is_broken_off=True)
        if self.epoch is not None:
            self.epoch.is_complete &= is_under_way
            result, self.epoch = self.epoch.close(), None
            self.last_epoch = result if len(result) or self.last_epoch is None else self.last_epoch
        self._metric_tracker.add_point(self.train_metrics)
        self._metric_tracker.write_points(self.train_metrics)
        self.advance_epoch()

    def undo_failure(self) -> bool:
        """After an exception, make the state that of the moment before the failed batch or hook.

        Returns whether the gradients of earlier batches were lost, since the failed one had added to them.
        """
        if self._is_starting_epoch:
            self.fit_state.phase, self.fit_state.has_batches_left = Phase.START_EPOCH, False
        if self.validation is not None:
            self.validation.undo_failure()
        self._feed.restore_rng_before_wait()
        for optimizer in self.optimization.config.optimizers:
            self.optimization.untoggle(optimizer)
        if (scaler := self._context.precision.scaler) is not None:  # Have it forget an unfinished update.
            scaler.scale(torch.zeros((), device=self._context.strategy.root_device))  # It starts lazily.
            scaler.update(scaler.get_scale())
        if self.epoch is None or not self.epoch.undo_failure():
            return False
        self.optimization.load_state_dict(self.optimization.state_dict(), with_gradients=False)
        return self._progress.batches_in_window > 0

    def new_epoch(self) -> Epoch:
        """An empty training epoch."""
        return Epoch(self._context, self.train_metrics)

    def report_saved_epoch(self) -> None:
        """A resumed fit has nothing left to do. If it stopped within an epoch, that part is its result."""
        if self.epoch is not None and len(self.epoch.outputs):
            self.epoch.open()
            self._metric_tracker.reduce(self.train_metrics, monitor=False)
            self.train_metrics.unwritten.clear()  # The run that stopped has written them.
            self.epoch.is_complete &= not self.fit_state.has_batches_left
            self.last_epoch, self.epoch = self.epoch.close(), None

    def empty_result(self) -> EpochResult[Any]:
        """The result of a fit that ran no epoch."""
        epoch = self.new_epoch()
        epoch.is_complete = False
        return epoch.result()

    def advance_epoch(self) -> None:
        """Count the epoch that has ended, if one has."""
        if self.fit_state.phase is Phase.NEXT_EPOCH:
            self._progress.epoch += 1
            self.fit_state.phase = Phase.START_EPOCH

    def _use_feed(self, reload_at: int | None = None) -> None:
        self._feed: LimitedLoader = self.train_loaders.load(reload_at)[0]

    @property
    def seconds(self) -> float:
        """The time spent training, over all resumes."""
        return self.schedule.seconds(self.fit_state)
