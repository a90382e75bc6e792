"""One call of `fit`: the steps before and after the training loop. `FitRun.train` lists them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from treadle.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint

from .. import rng
from ..accelerator import DeviceError
from ..checkpoint.parts import Load, logger_states
from ..checkpoint.resume.start_hooks import StartHooks
from ..checkpoint.resume.state import ResumeState, trainable_names
from ..checkpoint.runs.lineage import Lineage
from ..checkpoint.storage.folder import RunStart
from ..context import RunContext
from ..core.callback import Callback
from ..core.hooks import overrides
from ..distributed.batchnorm import BATCH_NORMS
from ..distributed.strategy import move_optimizer_state
from ..optimization import choose_optimization
from ..optimization.checkpointing.changes import changed_settings
from ..optimization.checkpointing.options import OptionsSnapshot
from ..optimization.config import read_optimizer_config
from ..optimization.wrappers import parameters_of
from ..reports.fit_report import FitReport
from ..results import FitResult
from ..results.types import FrozenMetrics
from ..state import Progress, Stage, StopReason
from ..utils import files
from ..utils.copying import deep_copy
from ..utils.errors import bad_input
from ..utils.messages import first_few, notice, warn
from .epoch import Epoch
from .fit import FitLoop
from .rank_state import RankState
from .run import Run

# Each callback's state before its first fit. One callback may serve several Trainers, one after another.
_INITIAL_STATES: WeakKeyDictionary[Callback, dict[str, Any]] = WeakKeyDictionary()


class FitRun(Run):
    """One fit. The Trainer calls `find_resume_state`, `train` and `result`, in that order."""

    lineage: Lineage
    """Which run this fit is. `find_resume_state` sets it."""
    _loop: FitLoop

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.has_loop = False
        """Whether the set-up has succeeded. Only then can the fit be saved, or continued by another call."""
        self._report = FitReport(context)
        self._next_resume: ResumeState | None = None
        context.metric_tracker.may_still_log = self._may_still_log

    def find_resume_state(
        self, ckpt_path: files.PathLike | None, weights_only: bool | None, earlier: "FitRun | None"
    ) -> ResumeState:
        """Check the module, and decide what the fit starts from. Nothing is written yet.

        `earlier` is this Trainer's last fit of the same module, which is continued if there is no file.
        """
        context, module = self.context, self.context.module
        self._step_of(Stage.TRAINING)
        if not overrides(module, "configure_optimizers"):
            raise bad_input(
                TypeError(f"Trainer.fit needs {type(module).__name__}.configure_optimizers. Define it.")
            )
        earlier_record = earlier.lineage.record if earlier else None
        can_continue = earlier is not None and earlier.can_continue
        self.lineage = self.checkpoints.lineage = Lineage(
            context, self.experiment, earlier_record, weights_only is not False, self._cleanup
        )
        path = self.lineage.find_checkpoint(ckpt_path, can_continue)
        if path is not None:
            return self._resume_state_in(path, weights_only)
        return earlier.state_for_another_fit(context) if earlier and can_continue else ResumeState()

    def train(self, resume: ResumeState) -> None:
        """Fit, up to and including `teardown`. The table in `checkpoint/manager.py` says what is loaded."""
        context, checkpoints = self.context, self.checkpoints
        self._prepare(resume)
        checkpoints.load(resume, Load.BEFORE_SETUP)
        self._set_up_model(resume)  # This ends with `Load.AFTER_SETUP`.
        self._set_up_loaders(resume)
        self._configure_optimizers(resume)
        self._settle_lineage(resume)
        context.start_hooks = StartHooks(context, checkpoints.undoables())
        checkpoints.load(resume, Load.AFTER_CONFIGURE_OPTIMIZERS)
        context.hooks.on_fit_start()
        context.progress.copy_from(resume.progress)
        if not resume.is_another_fit:
            self._log_hyperparameters()
        self._make_loop()
        if self.lineage.start is not RunStart.CONTINUED:  # A finished run, started again, stays as it is.
            self._report.begin(self.lineage)
        with self._keeping_state_for_another_fit(resume):
            self._restore_loop(resume)  # This has `Load.AFTER_ON_FIT_START`, or else the sanity check.
            self._warn_of_surprises()
            if self._start_or_skip_training(resume):
                self._report.begin_training(self.lineage)
                after_start_hooks = partial(checkpoints.restore_after_hooks, resume)
                with context.stopwatch.on("step"):
                    self._loop.run(after_start_hooks if resume.is_resumed else None)
        self._tear_down()

    # The steps of a fit, in their order.

    def _resume_state_in(self, path: str, weights_only: bool | None) -> ResumeState:
        """Read a checkpoint, and tell the user what the fit takes from it."""
        checkpoint = self._read_checkpoint(path, weights_only)
        if self.context.fast_dev_run:  # From the saved position, its few batches would be over already.
            notice(f"fast_dev_run takes only the weights in {path}.")
            checkpoint.pop("optimizer_states", None)
            return ResumeState(checkpoint=checkpoint, path=path)
        if "optimizer_states" in checkpoint:
            notice(f"Resuming from {path}, at step {checkpoint.get('global_step')}.")
        else:
            notice(f"{path} holds only weights, so training starts from them at step 0.")
        self.lineage.compare_with(path, checkpoint)
        resume = ResumeState.from_checkpoint(checkpoint, path, self.context.strategy)
        resume.is_newest = self.context.continues_last = self.lineage.was_found
        return resume

    def _prepare(self, resume: ResumeState) -> None:
        """Check that there is training data, reset the counters and callbacks, and open the logs."""
        self._earlier_loaders = resume.stage_loaders
        self._loaders_of("train")
        self.context.progress.copy_from(resume.progress_during_setup)
        for callback in self.context.callbacks:
            if not isinstance(callback, EarlyStopping | ModelCheckpoint):
                continue
            if callback not in _INITIAL_STATES:
                _INITIAL_STATES[callback] = deep_copy(callback.state_dict())
            elif not resume.is_another_fit:  # Forget the best score of another module.
                callback.load_state_dict(deep_copy(_INITIAL_STATES[callback]))
        self._cleanup.push(lambda _kind, error, _traceback: self._report.finish(error))
        if self.lineage.start is not None:  # Otherwise `_settle_lineage` opens them.
            self._continue_logs(resume)
        self._start_reporting()

    def _continue_logs(self, resume: ResumeState) -> None:
        """Open the logs. The lineage decides whether those of a checkpoint are continued."""
        states = self.lineage.logger_states or resume.logger_states
        self.checkpoints.load(replace(resume, logger_states=states), Load.BEFORE_LOGGING)
        self.lineage.lock_log_folders()
        self._open_logs()

    def _set_up_loaders(self, resume: ResumeState) -> None:
        """Have the loader hooks of a resumed fit see the RNG state that they saw the first time."""
        if any(isinstance(layer, BATCH_NORMS) for layer in self.context.module.modules()):
            self._loaders_of("train").min_batch_size = 2  # Batch norm cannot train on a single sample.
        if resume.rank_state is None:
            return
        for name in ("train", "val"):
            saved = resume.rank_state[f"{name}_data"]
            if saved and self._has_data(name) and self.context.settings.data.limits[name]:
                self._loaders_of(name).load_creation_state(saved)

    def _configure_optimizers(self, resume: ResumeState) -> None:
        context, module = self.context, self.context.module
        config = resume.optimizer_config
        if config is None:
            config = read_optimizer_config(module.configure_optimizers(), module.automatic_optimization)
        # An optimizer that was made in the constructor, or has trained before, has its state on the CPU.
        move_optimizer_state(config.optimizers, context.strategy.root_device)
        context.optimization = choose_optimization(context, config, self._step_of(Stage.TRAINING).names)

    def _settle_lineage(self, resume: ResumeState) -> None:
        """Decide whether this fit continues a run or forks it. The optimizers' settings count too."""
        context, lineage = self.context, self.lineage
        has_new_optimizer_settings = False
        if resume.checkpoint is not None and resume.has_optimizer_states:
            has_new_optimizer_settings = bool(changed_settings(resume.checkpoint, context.optimizer_config))
        was_undecided = lineage.start is None
        lineage.finalize(has_new_optimizer_settings)
        if was_undecided:
            self._continue_logs(resume)
            context.continues_last = lineage.start is RunStart.CONTINUED
        resume.has_new_settings = lineage.start is RunStart.FORKED_WITH_CHANGES
        lineage.claim_folders(context.trainer, context.module, resume.progress.global_step)

    def _make_loop(self) -> None:
        context, optimization = self.context, self.context.optimization
        assert optimization is not None and context.start_hooks is not None
        validation = self._make_evaluation_loop(Stage.VALIDATING) if self._has_validation() else None
        loaders = self._loaders_of("train")
        runner = self._make_runner(Stage.TRAINING, optimization)
        if context.autotuner is not None:
            context.autotuner.attach(runner.transfers)
            self._cleanup.push(context.autotuner.close)
        self._loop = FitLoop(
            context, self.requests, loaders, runner, optimization, validation, context.writer
        )
        self._loop.report_progress = self._report.update
        context.rank_state = RankState(context, self._loop, context.start_hooks.around_replay)
        for lists in (context.start_hooks.epoch_lists, context.start_hooks.validation_lists):
            self._cleanup.callback(lists.remove_restored_items)
        self.has_loop = True

    def _has_validation(self) -> bool:
        if self.context.settings.data.limits["val"] == 0 or not self._has_data("val"):
            return False
        if not overrides(self.context.module, "validation_step"):
            warn("There is validation data but no validation_step, so there is no validation.")
            return False
        return bool(self._loaders_of("val").load())

    def _restore_loop(self, resume: ResumeState) -> None:
        """Bring the loop to its saved state, or else to the start of an epoch."""
        context, loop = self.context, self._loop
        assert context.rank_state is not None
        loop.prepare(resume.history, resume.last_validation)
        if resume.rank_state is not None:
            of_all_ranks = resume.checkpoint["loop"] if resume.checkpoint else ()
            resume.rank_state = context.rank_state.adapt(
                resume.rank_state, of_all_ranks, resume.has_new_settings, self.lineage.new_seed
            )
            self.checkpoints.load(resume, Load.AFTER_ON_FIT_START)
            if self.lineage.is_fork:
                context.curves.forget_extremes()
        else:
            if not resume.is_resumed:
                with context.stopwatch.on("validation"):
                    loop.check_sanity(self._make_evaluation_loop)
            if context.settings.data.limits["train"]:
                loop.train_loaders.load()
            rng.seed_per_rank(context.strategy.communicator.data_parallel_rank)
        if not resume.has_optimizer_states:  # Only the optimizers read the checkpoint a second time.
            resume.checkpoint = None

    def _warn_of_surprises(self) -> None:
        context = self.context
        max_steps = context.settings.limits.max_steps
        if not any(module.training for module in context.module.modules()):
            warn("The whole module is in eval mode, and trains that way. Call module.train() before fit.")
        elif names := _trainable_in_eval_mode(context):
            warn(
                f"{first_few(names)} will train in eval mode, with no dropout and no update of batch norm's "
                "statistics. from_pretrained returns models that way. Call .train() on it before fit, or "
                "freeze it with .requires_grad_(False)."
            )
        if len(context.optimizer_config.optimizers) > 1 and max_steps != -1:
            notice(
                f"max_steps={max_steps} counts batches (or accumulation windows), not each optimizer's steps."
            )

    def _start_or_skip_training(self, resume: ResumeState) -> bool:
        """Return whether to train. If a limit has been reached already, end the fit without saving."""
        context, loop = self.context, self._loop
        self.requests.start()
        if not self.requests.should_continue():
            return False
        if context.settings.data.limits["train"] == 0:
            notice("There is nothing to train on, since limit_train_batches=0.")
            limit: StopReason | None = StopReason.MAX_EPOCHS
        else:
            limit = loop.limit_reached()
            if limit is not None and context.progress.global_step:
                notice(f"Nothing is left to do: {limit.value} has been reached. Raise it to train on.")
        if limit is None:
            return True
        self.checkpoints.note_stop()
        context.optimizer_config.modes.finish()
        context.state.stop_reason = limit
        loop.skip_training(report_saved_epoch=not resume.is_another_fit)
        return False

    # Keeping the state from which another call of `fit` goes on.

    @property
    def can_continue(self) -> bool:
        """Whether this fit has left a state for another call of `fit`."""
        return self._next_resume is not None

    def state_for_another_fit(self, context: RunContext) -> ResumeState:
        """That state, for the fit that has this `context`."""
        assert self._next_resume is not None
        return self._next_resume.for_another_fit(context.module)

    def _save_point(self) -> None:
        context = self.context
        if not self.has_loop or context.state.stage is Stage.SANITY_CHECKING:
            return
        context.metric_tracker.sync_step_values(self._loop.train_metrics)
        if context.state.stop_reason is not None:
            stop = self.checkpoints.note_stop()
            stop.logger_states = logger_states(context)
        with context.stopwatch.on("checkpoints"):
            context.hooks.on_save_point()

    @contextmanager
    def _keeping_state_for_another_fit(self, resume: ResumeState) -> Iterator[None]:
        """However the code inside ends, leave a `ResumeState` when the run has been cleaned up."""
        self._cleanup.callback(self._note_return)
        began_from = replace(resume, checkpoint=None, digests_in_file={}, failure_notice="")
        try:
            yield
        except BaseException as error:
            # A device that has failed would only raise again.
            if self.checkpoints.stopped_at is None and not isinstance(error, DeviceError):
                try:
                    self._note_failure(began_from)
                except Exception as second:  # It must not hide the first.
                    error.add_note(f"The state for another call of fit could not be kept either: {second!r}")
            raise

    def _note_failure(self, began_from: ResumeState) -> None:
        """Keep the state from just before the batch or hook that raised an exception."""
        context, progress = self.context, self.context.progress
        if not self._loop.is_running:  # Nothing has been trained, so the next call starts where this one did.
            began_from.optimizer_options = OptionsSnapshot(context.optimizer_config)
            self.checkpoints.stopped_at = began_from
            return
        if context.strategy.world_size > 1:  # Each rank is at another batch, and the state needs them all.
            return
        has_lost_gradients = self._loop.undo_failure()
        stop = self.checkpoints.note_stop()
        context.optimizer_config.modes.finish()
        stop.failure_notice = (
            f"The last fit ended in an exception in epoch {progress.epoch}, at step {progress.global_step}. "
            "Training goes on from the batch or hook that failed. It is exact unless that had already drawn "
            "random numbers, or changed weights, buffers or metrics."
        )
        if has_lost_gradients:
            stop.failure_notice += (
                f" The gradients of the {progress.batches_in_window} accumulated batches before it are lost, "
                "since its backward pass had begun."
            )
        stop.logger_states = logger_states(context)

    def _note_return(self) -> None:
        """Complete the state at the stop with what is known only after the last hook has run."""
        context, progress, stop = self.context, self.context.progress, self.checkpoints.stopped_at
        assert context.start_hooks is not None
        restart = ResumeState(
            progress=Progress(progress.epoch, progress.global_step),
            history=self._loop.fit_state.history,
            failure_notice=f"The last fit ended in an exception, so epoch {progress.epoch} starts again.",
        )
        self._next_resume = replace(
            stop or restart,
            optimizer_config=context.optimizer_config,
            stage_loaders=context.stage_loaders,
            last_validation=self._loop.last_validation,
            trainable_at_return=trainable_names(context.module),
            options_at_return=OptionsSnapshot(context.optimizer_config),
        )
        if stop is not None:
            context.start_hooks.note_return(self._next_resume)

    # What the Trainer asks of a fit.

    def result(self, saver: ModelCheckpoint | None) -> FitResult[Any, Any]:
        """What `Trainer.fit` returns. `saver` is the Trainer's first `ModelCheckpoint`."""
        context, loop = self.context, self._loop
        assert context.state.stop_reason is not None
        best_path = last_path = None
        if saver is not None:
            best_path = saver.best_model_path or None
            last_path = saver.last_model_path or None
            if last_path is None and saver.is_last_file(context.ckpt_path or ""):  # Nothing new was saved.
                last_path = context.ckpt_path
        return FitResult(
            stop_reason=context.state.stop_reason,
            global_step=context.progress.global_step,
            metrics=FrozenMetrics(context.metric_tracker.latest()),
            history=tuple(map(FrozenMetrics, loop.fit_state.history)),
            last_epoch=loop.empty_result() if loop.last_epoch is None else loop.last_epoch,
            last_validation=loop.last_validation,
            best_checkpoint=best_path,
            last_checkpoint=last_path,
            time=context.stopwatch.read(),
            _curves=context.curves,
        )

    def estimated_steps(self) -> int | float:
        """The `global_step` at which the limits will stop this fit."""
        settings = self.context.settings
        limits = settings.limits
        if settings.data.limits["train"] == 0:
            return 0
        max_steps = math.inf if limits.max_steps == -1 else limits.max_steps
        batches = math.inf if limits.max_epochs == -1 else self._loaders_of("train").load()[0].length
        if batches == math.inf:
            return max_steps
        epochs = max(limits.max_epochs, 1)
        for callback in reversed(self.context.callbacks):
            if isinstance(callback, GradientAccumulationScheduler):
                window_sizes = map(callback.get_accumulate_grad_batches, range(epochs))
                return min(max_steps, sum(math.ceil(batches / size) for size in window_sizes))
        return min(max_steps, math.ceil(batches / settings.updates.accumulate) * epochs)

    def estimated_seconds_left(self) -> float:
        """The time until the limits will stop this fit."""
        return self._loop.seconds_left() if self.has_loop else math.inf

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the stage that is running."""
        return super().running_epoch or (self._loop.epoch if self.has_loop else None)

    def _may_still_log(self) -> bool:
        """Whether a step or hook that could log a new name has yet to run. If so, a monitor waits for it."""
        if not self.has_loop or not self.context.progress.total_batches:
            return True
        loop, hooks = self._loop, self.context.hooks
        if loop.validation is not None and not loop.fit_state.has_validated:
            return True
        if loop.fit_state.history:  # An epoch has ended.
            return False
        epoch_end_hooks = (hooks.training_epoch_end, hooks.on_train_epoch_end, hooks.on_epoch_result)
        return any(epoch_end_hooks) or bool(hooks.late_train_epoch_end())


def _trainable_in_eval_mode(context: RunContext) -> list[str]:
    """The outermost submodules that are wholly in eval mode, and have a parameter that will be trained."""
    optimizers = context.optimizer_config.optimizers
    trained = {id(one) for optimizer in optimizers for one in parameters_of(optimizer) if one.requires_grad}
    names: list[str] = []
    for name, module in context.module.named_modules():
        is_named = bool(names) and name.startswith(f"{names[-1]}.")
        is_in_eval_mode = not is_named and not any(one.training for one in module.modules())
        if is_in_eval_mode and not trained.isdisjoint(map(id, module.parameters())):
            names.append(name)
    return names
