"""The training loop. `FitLoop.run` shows the order of an epoch's events, and is the place to start."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from .. import rng
from ..checkpoint.storage.writer import CheckpointWriter
from ..context import RunContext
from ..data.generators import generator_states, restore_generators
from ..data.limited import LimitedLoader
from ..data.stage_loaders import StageLoaders
from ..metrics import metric_objects
from ..metrics.stage_metrics import StageMetrics
from ..optimization.base import Optimization
from ..results import EpochResult
from ..state import Phase, Request, Stage, StopReason
from ..utils.messages import notice
from .batches import BatchRunner
from .epoch import Epoch
from .evaluation import FLUSH_EVERY_N_BATCHES, EvaluationLoop
from .fit_state import BETWEEN_EPOCHS, TRAIN, FitSchedule, FitState, RNGAndFlags
from .requests import Requests


class FitLoop:
    """Trains one phase at a time, and can stop and be resumed between any two phases."""

    def __init__(
        self,
        context: RunContext,
        requests: Requests,
        train_loaders: StageLoaders,
        runner: BatchRunner,
        optimization: Optimization,
        validation: EvaluationLoop | None,
        writer: CheckpointWriter,
    ) -> None:
        self._context = context
        self._requests = requests
        self._runner = runner
        self._writer = writer
        self._hooks = context.hooks
        self._progress = context.progress
        self._autotuner = context.autotuner
        self._metric_tracker = context.metric_tracker
        self._log_buffer = context.metric_tracker.buffer
        self._optimizer_modes = optimization.modes
        self._has_optimizer_modes = bool(self._optimizer_modes)
        self.train_loaders = train_loaders
        self.optimization = optimization
        self.validation = validation

        self.fit_state = FitState()
        self.rng_and_flags = RNGAndFlags(context.module, train_loaders, runner)
        self._schedule = FitSchedule(context, self.fit_state, has_validation=validation is not None)
        self.train_metrics = StageMetrics(Stage.TRAINING, context.module)
        """What training logs. All epochs share it, since a logging interval can span two of them."""
        self.epoch: Epoch | None = None
        """The training epoch that is under way."""
        self.ended_epoch: Epoch | None = None
        """The training epoch that ended last."""
        self.last_epoch: EpochResult[Any] | None = None
        self.last_validation: EpochResult[Any] | None = None
        self.is_running = False
        """Whether training has begun. In a resumed fit, that is once it is restored after the start hooks."""
        self.report_progress: Callable[[], None] = lambda: None
        """Called after each validation and each epoch, and every `log_every_n_steps`."""
        self._loader: LimitedLoader
        self._is_in_epoch_start_hook = False
        self._closes_window = False  # Whether the latest batch is the last of its accumulation window.
        self._has_batch_to_finish = False

    def run(self, finish_resume: Callable[[], None] | None = None) -> None:
        """Train until a limit or a request stops the fit.

        Each phase has two halves. The first does the work and returns the next phase. The second, `_after_*`,
        runs once that phase has been entered, and calls the hooks that follow the work. So a checkpoint from
        any hook names the phase with which a resume must go on: the same one, or else the next.

        Args:
            finish_resume: In a resumed fit, restores the state after the start hooks have run again.
        """
        self._start_training(finish_resume)
        self._schedule.start_estimate(self._batches_done())
        while self._handle_requests():
            phase = self.fit_state.phase
            if phase is TRAIN:
                next_phase = self._train_batch()
                if next_phase is not TRAIN:  # Most batches need no call.
                    self._enter(next_phase)
                self._after_batch()
            elif phase in BETWEEN_EPOCHS:
                self._count_ended_epoch()
                self._enter(self._start_epoch())
                self._after_epoch_start()
            elif phase is Phase.CLOSE_BATCHES:
                self._enter(self._close_batches())
                self._after_batches()
            elif phase is Phase.VALIDATE:
                self._validate(before_end_hook=self._leave_validation)
            else:
                self._enter(self._end_epoch())
                self._after_epoch_end()
        self._close_after_stop()
        self._optimizer_modes.finish()
        self._hooks.on_train_end()

    def _leave_validation(self, epoch: Epoch) -> None:
        """The two halves of VALIDATE. They run inside the evaluation, before `on_validation_end`."""
        self._enter(self._record_validation(epoch))
        self._after_validation(epoch)

    def _enter(self, phase: Phase) -> None:
        """Go to a phase. Nothing else changes the phase, apart from loading a checkpoint."""
        self.fit_state.phase = phase
        if phase is not Phase.VALIDATE:  # A validation can come between two batches, or after the last.
            self.fit_state.has_batches_left = phase is TRAIN

    # Between two phases

    def _handle_requests(self) -> bool:
        """Act on the limits and on what hooks and signals have asked for. Returns whether to go on."""
        requests, state, schedule = self._requests, self._context.state, self._schedule
        if requests.halted:
            return False
        # This runs before every batch, so the schedule is asked only if its answer can matter.
        limits = self._context.settings.limits  # A hook may change them.
        may_stop_early = state.should_stop or state.time_is_up or limits.max_seconds < math.inf
        if may_stop_early and (request := schedule.stop_request()):
            state.pending_requests |= request
        is_between_batches = self.fit_state.phase is TRAIN
        limit = schedule.limit_reached() if limits.max_steps >= 0 or not is_between_batches else None
        if is_between_batches and limit is None:
            # Within an accumulation window, a signal waits for the optimizer step.
            agreed = requests.sync(
                self._loader.needs_rank_comparison, hold_signals=self._progress.batches_in_window > 0
            )
        else:
            agreed = requests.sync()
        if not agreed and limit is None:
            return True
        self._enter(self._redirect(limit))
        reason = self._reason_to_stop(limit)
        if reason is None:
            return requests.apply()
        state.should_stop |= reason is StopReason.EARLY_STOPPED
        requests.take(Request.SAVE)  # Stopping saves anyway.
        requests.stop(reason)
        return False

    def _redirect(self, limit: StopReason | None) -> Phase:
        """Act on a request or a limit that puts another phase first, and return the phase to go on with."""
        phase = self.fit_state.phase
        if self._requests.take(Request.END_EPOCH):
            if self.epoch is not None and (self.fit_state.has_batches_left or phase is Phase.CLOSE_BATCHES):
                self.epoch.is_complete = False
                return self._close_loader()
        elif phase is TRAIN and limit is None:
            if self._take_validation_request() and self._schedule.can_validate():
                return Phase.VALIDATE
        elif phase is TRAIN and self._loader.position == self._loader.length:
            return self._fetch_past_stated_length()
        return phase

    def _take_validation_request(self) -> bool:
        """Consume a request to validate, and return whether there was one. An early stop counts as one."""
        return self._requests.take(Request.VALIDATE) or Request.EARLY_STOP in self._requests.agreed

    def _fetch_past_stated_length(self) -> Phase:
        """Find out whether a loader whose length is only a hint really ends where a limit stops the fit.

        If it does, the epoch is ended first. If a batch comes, it is left for a resume to fetch again.
        """
        self._loader.bookmark(True)
        rng_before = rng.capture()
        is_exhausted = self._loader.next() is None
        if all(self._context.strategy.gather_objects(is_exhausted)):
            return self._close_loader()
        rng.restore(rng_before)
        return TRAIN

    def _reason_to_stop(self, limit: StopReason | None) -> StopReason | None:
        """Why the fit stops here, if it does. Only a halt interrupts a validation or an epoch's end."""
        agreed = self._requests.agreed
        if agreed & Request.HALT or self.fit_state.phase not in (TRAIN, *BETWEEN_EPOCHS):
            return None
        if agreed & Request.EARLY_STOP:
            return StopReason.EARLY_STOPPED
        if limit is None and agreed & Request.OUT_OF_TIME:
            return StopReason.MAX_TIME
        return limit

    # NEXT_EPOCH and START_EPOCH

    def _count_ended_epoch(self) -> None:
        if self.fit_state.phase is Phase.NEXT_EPOCH:
            self._progress.epoch += 1
            self._enter(Phase.START_EPOCH)

    def _start_epoch(self) -> Phase:
        self._loader = self.train_loaders.load(self._progress.epoch)[0]
        if self.epoch is None:
            self.epoch = self.new_epoch()
            self.epoch.open()
        self.epoch.number = self._progress.epoch
        self.fit_state.validated_at_batch = -1
        self.fit_state.has_batches_left = True
        return Phase.VALIDATE if self._schedule.is_before_first_batch() else TRAIN

    def _after_epoch_start(self) -> None:
        self._loader.resumable.set_epoch(self._progress.epoch)
        self._optimizer_modes.train()
        self._is_in_epoch_start_hook = True  # It stays set after an exception, for `undo_failure`.
        self._hooks.on_train_epoch_start()
        self._is_in_epoch_start_hook = False
        self.open_loader()

    def open_loader(self) -> None:
        """Open the training loader. Its length is known only now, since the start hooks may change it."""
        with self._context.stopwatch.on("data"):
            self._loader.open(self._progress.epoch)
        self.fit_state.epoch_length = self._loader.length
        self._schedule.set_epoch_length(self._loader.length)

    def new_epoch(self) -> Epoch:
        """An empty training epoch."""
        return Epoch(self._context, self.train_metrics)

    # TRAIN

    def _train_batch(self) -> Phase:
        """Run the next batch's steps, backward passes and optimizer steps, and count the batch."""
        progress, loader, epoch = self._progress, self._loader, self.epoch
        assert epoch is not None
        if self._autotuner is not None:
            self._autotuner.before_batch(loader)
        is_last = loader.position == loader.last_position
        window_size = self._context.settings.updates.accumulate
        self._closes_window = is_last or progress.batches_in_window + 1 >= window_size
        progress.batch_idx = loader.position
        if self._has_optimizer_modes:
            self._optimizer_modes.train()
        epoch.before_batch = self._log_buffer.tick, epoch.outputs.count
        outcome = self._runner.run(epoch, loader, self._closes_window)
        epoch.before_batch = None

        self._has_batch_to_finish = outcome == "ran"
        if self._has_batch_to_finish:
            progress.total_batches += 1
            progress.batches_in_window += 1
        elif outcome == "no more":
            progress.batch_idx -= 1
            return self._close_loader()
        elif outcome == "put back":
            return TRAIN
        is_validation_due = self._schedule.validates_within_epoch and self._poll_validation_schedule(
            self._closes_window and self._has_batch_to_finish
        )
        if is_last and self._has_batch_to_finish:
            loader.next()  # A sampler may draw random numbers as it runs out, as it would in a plain loop.
            return self._close_loader()
        return Phase.VALIDATE if is_validation_due else TRAIN

    def _after_batch(self) -> None:
        if not self._has_batch_to_finish:
            return
        if self._closes_window:
            self._close_window(is_applied=True)
        self._runner.call_end_hook()
        self._log_step()
        self._writer.raise_if_failed()

    def _poll_validation_schedule(self, closes_window: bool = False) -> bool:
        """Return whether the counters call for a validation, and request one if the clock does."""
        if self._schedule.is_validation_time():
            self._context.state.pending_requests |= Request.VALIDATE
        return self._schedule.should_validate(closes_window)

    def _close_window(self, is_applied: bool) -> None:
        """End the accumulation window. If its last batch has not stepped the optimizers, this does."""
        self.optimization.close_window(is_applied)
        self._progress.global_step += 1
        self._progress.batches_in_window = 0
        self.optimization.scheduling.after_update()
        for listener in self._hooks.on_after_update:
            listener()

    def _log_step(self) -> None:
        """Log the step's values every `log_every_n_steps`, and otherwise keep the log buffer short."""
        progress = self._progress
        interval = self._context.settings.outputs.log_every_n_steps
        if interval and progress.global_step % interval == 0 and progress.batches_in_window == 0:
            self._metric_tracker.add_point(self.train_metrics)
            if self._context.strategy.world_size > 1:
                self._metric_tracker.write_points(self.train_metrics)
            self.report_progress()
        elif progress.total_batches % FLUSH_EVERY_N_BATCHES == 0:
            self._log_buffer.flush(wait=False)
        elif self._log_buffer.pending_chunks:
            self._log_buffer.fold(wait=False)

    def _close_loader(self) -> Phase:
        self._loader.close()
        return Phase.CLOSE_BATCHES

    # CLOSE_BATCHES

    def _close_batches(self) -> Phase:
        """Apply a partial accumulation window, step the epoch's schedulers, and decide on validation."""
        assert self.epoch is not None
        if self._progress.batches_in_window:
            self._optimizer_modes.train()
            self._log_buffer.begin_batch(0, self._progress.global_step, 1)
            self._close_window(is_applied=False)
            self._log_step()
        self.epoch.hiddens.clear()
        self.epoch.resume_logging()
        self.optimization.scheduling.after_batches()
        # An epoch that was cut short is validated even if the schedule goes by batches or by the clock.
        is_due_at_end = not self._schedule.validates_within_epoch or not self.epoch.is_complete
        is_due = self._take_validation_request() or is_due_at_end or self._poll_validation_schedule()
        return Phase.VALIDATE if is_due and self._schedule.can_validate() else Phase.END_EPOCH

    def _after_batches(self) -> None:
        assert self.epoch is not None
        if not self.epoch.is_complete:
            self._hooks.on_terminate_epoch()

    # VALIDATE

    def _validate(self, before_end_hook: Callable[[Epoch], None]) -> None:
        """Run a validation. If a halt interrupts it, the phase stays VALIDATE and a resume finishes it."""
        assert self.validation is not None and self.epoch is not None
        module = self._context.module
        if not self._progress.batches_in_window and module.automatic_optimization:
            module.on_validation_model_zero_grad()
        self.last_validation = None
        self._optimizer_modes.eval()
        untuned = self._autotuner.paused() if self._autotuner else nullcontext()
        with self._context.stopwatch.on("validation"), self.rng_and_flags.during_evaluation(), untuned:
            self.validation.loaders.load(self._progress.epoch)
            self.last_validation = self.validation.run(
                before_end_hook=before_end_hook, is_monitored=self._is_validation_monitored()
            )
        self.epoch.resume_logging()

    def _is_validation_monitored(self) -> bool:
        """False for `val_at_start`, which is only logged, so that it changes nothing that follows."""
        return not (self.fit_state.has_batches_left and self._schedule.is_before_first_batch())

    def _record_validation(self, epoch: Epoch) -> Phase:
        fit_state = self.fit_state
        fit_state.validated_at_batch = self._progress.total_batches
        fit_state.validated_at_seconds = fit_state.seconds
        if self._is_validation_monitored():
            fit_state.validation_metrics |= epoch.metrics.epoch_values
            fit_state.has_validated |= epoch.is_complete
        self._requests.take(Request.VALIDATE)
        return TRAIN if fit_state.has_batches_left else Phase.END_EPOCH

    def _after_validation(self, epoch: Epoch) -> None:
        if epoch.is_complete and self._is_validation_monitored():
            self._metric_tracker.sync_step_values(self.train_metrics)
            ends_epoch = not self.fit_state.has_batches_left
            self.optimization.scheduling.after_validation(set(epoch.metrics.epoch_values), ends_epoch)
            self._hooks.on_monitor()
        self.report_progress()

    # END_EPOCH

    def _end_epoch(self, updates_monitors: bool = True) -> Phase:
        """Call the epoch-end hooks and record the result. After a halt, a resume calls the rest."""
        epoch, fit_state = self.epoch, self.fit_state
        assert epoch is not None
        epoch.resume_logging()
        self._metric_tracker.sync_step_values(self.train_metrics)
        if not epoch.call_end_hooks(self._requests, updates_monitors):
            return Phase.END_EPOCH
        self.epoch = None
        self.last_epoch = epoch.close()
        self.ended_epoch = epoch
        fit_state.history.append({**fit_state.validation_metrics, **self.last_epoch.metrics})
        fit_state.validation_metrics = {}
        self.train_metrics.clear_epoch()
        return Phase.NEXT_EPOCH

    def _after_epoch_end(self) -> None:
        if self.fit_state.phase is Phase.NEXT_EPOCH:
            self.optimization.scheduling.after_epoch()
            self._hooks.on_monitor()
            self.report_progress()

    # Before the first phase

    def prepare(self, history: Iterable[dict[str, float]], last_validation: EpochResult[Any] | None) -> None:
        """Take over the results of an earlier call of `fit`. It comes before any saved state is loaded."""
        self.fit_state.history = list(history)
        self.fit_state.has_started = self._progress.global_step > 0
        self.last_validation = last_validation
        self._refuse_terminate_epoch()

    def limit_reached(self) -> StopReason | None:
        """The limit on epochs or steps that stops the fit here, if there is one."""
        return self._schedule.limit_reached()

    def seconds_left(self) -> float:
        """An estimate of the time until a limit stops the fit, or infinity."""
        return self._schedule.seconds_left(self._batches_done())

    def _batches_done(self) -> int:
        return self.epoch.batches_done if self.epoch else 0

    def check_sanity(self, make_loop: Callable[[Stage], EvaluationLoop]) -> None:
        """Run a few validation batches that leave no trace in the RNG state, the metrics or the logs."""
        context = self._context
        max_batches = context.settings.validation.sanity_batches
        if self.validation is None or not max_batches:
            return
        val_loaders = self.validation.loaders
        would_use_up_data = any(loader.resumable.is_one_shot for loader in val_loaders.loaders)
        if would_use_up_data or not self._requests.should_continue():
            return
        if any(map(is_lazy, context.module.parameters())):
            notice("There is no sanity check, since it would initialize a lazy layer before training does.")
            return
        generators = generator_states(val_loaders.generators)
        with self.rng_and_flags.during_evaluation(), metric_objects.preserved(context.module):
            context.state.stage = Stage.SANITY_CHECKING
            self._hooks.on_sanity_check_start()
            if self._requests.should_continue():
                make_loop(Stage.SANITY_CHECKING).run(max_batches, is_monitored=False)
            self._hooks.on_sanity_check_end()
        context.state.stage = None
        self._metric_tracker.clear()
        restore_generators(val_loaders.generators, generators)

    def _start_training(self, finish_resume: Callable[[], None] | None) -> None:
        """Call `on_train_start`, and `on_train_epoch_start` if a resume goes on within an epoch."""
        fit_state = self.fit_state
        fit_state.start_clock()
        self._count_ended_epoch()
        self._loader = self.train_loaders.load()[0]
        is_mid_epoch = self.epoch is not None
        self.epoch = self.epoch or self.new_epoch()
        self.epoch.open()
        if finish_resume is not None and not fit_state.has_started:
            finish_resume()  # `on_train_start` is about to run for the first time, so its effects must stay.
            finish_resume = None
        self.is_running = finish_resume is None
        with self.rng_and_flags.during_train_start():
            self._hooks.on_train_start()
        fit_state.has_started = True
        self._refuse_terminate_epoch()
        if is_mid_epoch:
            self._loader.resumable.set_epoch(self._progress.epoch)
            self._hooks.on_train_epoch_start()
            if not fit_state.has_batches_left:  # The loader is not opened again, so it states no length.
                self._schedule.set_epoch_length(fit_state.epoch_length or self._loader.length)
        if finish_resume is not None:
            finish_resume()
            self.is_running = True
            self._log_step()  # A checkpoint from `on_train_batch_end` was saved before its step was logged.

    def step_schedulers_for_abandoned_epoch(self) -> None:
        """Give the schedulers the step of an epoch whose rest a resume has skipped, and already counted."""
        self._progress.epoch -= 1
        self.optimization.scheduling.after_batches()
        self._progress.epoch += 1

    def _refuse_terminate_epoch(self) -> None:
        if (self._context.state.pending_requests | self._requests.agreed) & Request.END_EPOCH:
            raise RuntimeError(
                "trainer.terminate_epoch() was called before the first epoch had begun. Call it from "
                "on_train_epoch_start or a later hook, or call trainer.terminate() to end the fit."
            )

    # After the last phase

    def _close_after_stop(self) -> None:
        """Close the epoch that the stop cut short, and write the last logged values.

        The state for a resume was taken at the stop, so nothing that happens here is part of it.
        """
        self.train_loaders.close()
        is_mid_epoch = self.fit_state.phase not in BETWEEN_EPOCHS
        if self.epoch is not None and self.fit_state.has_batches_left:
            self.epoch.is_complete = False
        if is_mid_epoch and not self._requests.halted:
            self._end_epoch(updates_monitors=False)
        if self.epoch is not None:
            self.epoch.is_complete &= is_mid_epoch
            result = self.epoch.close()
            self.epoch = None
            if len(result) or self.last_epoch is None:
                self.last_epoch = result
        self._metric_tracker.add_point(self.train_metrics)
        self._metric_tracker.write_points(self.train_metrics)
        self._count_ended_epoch()

    def skip_training(self, report_saved_epoch: bool) -> None:
        """Take the place of `run` in a fit that has reached a limit already.

        Args:
            report_saved_epoch: Whether a checkpoint's partial epoch becomes this fit's `last_epoch`.
        """
        if report_saved_epoch and self.epoch is not None and len(self.epoch.outputs):
            self.epoch.open()
            self._metric_tracker.reduce(self.train_metrics, monitor=False)
            self.train_metrics.unwritten.clear()  # The run that stopped has written them.
            self.epoch.is_complete &= not self.fit_state.has_batches_left
            self.last_epoch = self.epoch.close()
            self.epoch = None
        self._count_ended_epoch()

    def empty_result(self) -> EpochResult[Any]:
        """The `last_epoch` of a fit that ran no epoch."""
        epoch = self.new_epoch()
        epoch.is_complete = False
        return epoch.result()

    def undo_failure(self) -> bool:
        """After an exception, go back to the state from just before the failed batch or hook.

        Returns whether the gradients of earlier batches were lost, since the failed one had added to them.
        """
        if self._is_in_epoch_start_hook:
            self._enter(Phase.START_EPOCH)
        if self.validation is not None:
            self.validation.undo_failure()
        self._loader.restore_rng_before_wait()
        for optimizer in self.optimization.config.optimizers:
            self.optimization.untoggle(optimizer)
        scaler = self._context.precision.scaler
        if scaler is not None:
            # `update` makes the scaler forget an unfinished step, but works only after a first `scale`.
            scaler.scale(torch.zeros((), device=self._context.strategy.root_device))
            scaler.update(scaler.get_scale())
        if self.epoch is None or not self.epoch.undo_failure():
            return False
        self.optimization.load_state_dict(self.optimization.state_dict(), with_gradients=False)
        return self._progress.batches_in_window > 0
