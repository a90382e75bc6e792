"""One call of `fit`."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from treadle.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint

from ..checkpoint.content import announce_resume
from ..checkpoint.lineage import Lineage
from ..checkpoint.resume.continuation import Continuation
from ..checkpoint.resume.origin import ResumeState
from ..checkpoint.resume.rank_state import RankState
from ..checkpoint.resume.snapshot import Digests
from ..checkpoint.resume.start_hooks import StartHooks, digests_in
from ..checkpoint.storage.ranking import Start
from ..context import RunContext
from ..core.callback import Callback
from ..core.hooks import overrides
from ..data.iterables import StatefulLoader
from ..data.stage_loaders import StageLoaders
from ..distributed.strategy import move_state
from ..optimization.base import Optimization
from ..optimization.changes import changed_settings
from ..optimization.choose import choose_optimization
from ..optimization.configuration import OptimizerConfig, read_optimizer_config
from ..optimization.loading import load_optimizers
from ..results import FitResult
from ..results.types import FrozenMetrics
from ..state import Stage, StopReason
from ..utils import files, rng
from ..utils.copying import deep_copy
from ..utils.messages import notice, warn
from .epoch import Epoch
from .fit import FitLoop
from .run import Run

# Each callback's state before its first fit. It may serve several Trainers, one after another.
_FIRST_STATES: WeakKeyDictionary[Callback, dict[str, Any]] = WeakKeyDictionary()


class FitRun(Run):
    """A fit. Afterwards it holds the place from which another call goes on."""

    lineage: Lineage
    """Set by `find_origin`."""
    optimization: Optimization | None = None
    """Set once `configure_optimizers` has run."""
    continuation: Continuation | None = None
    """Set once `on_fit_start` has run."""
    _loads_again = False

    def __init__(self, context: RunContext, loaders: dict[str, Any]) -> None:
        super().__init__(context, loaders)
        context.metric_tracker.may_still_log = self._may_still_log

    def find_origin(
        self, ckpt_path: files.PathLike | None, weights_only: bool | None, earlier: "FitRun | None"
    ) -> ResumeState:
        """What this fit starts from. It is checked, as the module is, before anything is written."""
        self.step(Stage.TRAINING)
        if not overrides(self.context.module, "configure_optimizers"):
            raise TypeError(
                f"Trainer.fit needs {type(self.context.module).__name__}.configure_optimizers. Define it."
            )
        earlier_run = earlier.lineage.record if earlier else None
        lineage = self.lineage = Lineage(
            self.context, self.experiment, earlier_run, weights_only is not False, self._cleanup
        )
        continuation = earlier.continuation if earlier else None
        checkpoint = self.read(lineage.locate(ckpt_path, goes_on=continuation is not None), weights_only)
        if checkpoint is None:
            origin = continuation.origin(earlier.stage_loaders) if earlier and continuation else ResumeState()
            origin.check_trainable(self.context.module)
            return origin
        path = str(self.ckpt_path)
        if self.context.fast_dev_run:  # From the saved place, its few batches would be over already.
            notice(f"fast_dev_run takes only the weights in {path}.")
            checkpoint.pop("optimizer_states", None)
            return ResumeState(checkpoint=checkpoint)
        announce_resume(checkpoint, path)
        lineage.start_from(path, checkpoint)
        self.continues_last = lineage.was_found
        return ResumeState.of_checkpoint(checkpoint, self.context.strategy)

    def train(self, origin: ResumeState) -> None:
        """Fit, up to and including `teardown`."""
        in_file = digests_in(origin.checkpoint) if origin.checkpoint and origin.rank_state else {}
        setup_random = self._set_up_from(origin)
        optimization = self.optimization = self._make_optimization(origin)
        self._settle_lineage(origin, optimization.config)
        self._load_optimizers(origin, optimization.config)
        start_hooks = self._make_start_hooks(origin, optimization.config, in_file)
        self.context.hooks.on_fit_start()
        self.context.progress.copy_from(origin.progress)
        if origin.optimizer_config is None:
            self.log_hyperparameters()
        loop = self._make_loop(optimization)
        place = RankState(self.context, loop, partial(_around_replay, start_hooks))
        self.continuation = Continuation(self.context, loop, place, start_hooks, setup_random)
        self._cleanup.callback(self.continuation.note_end)
        began_from = replace(origin, checkpoint=None)
        try:
            self._go_to(origin, loop, place)
            self._point_out_surprises()
            self.requests.start()
            if self.requests.should_continue() and not self._is_over(self.continuation, origin):
                loop.run(partial(self._put_back, origin, place, start_hooks) if origin.is_resumed else None)
        except BaseException as error:
            self._note_failure(self.continuation, began_from, error)
            raise
        self.tear_down()

    def _note_failure(
        self, continuation: Continuation, began_from: ResumeState, error: BaseException
    ) -> None:
        if isinstance(error, torch.AcceleratorError):  # The device would raise again.
            return
        try:
            if (stop := continuation.note_failure(began_from)) is not None:
                stop.logs = self.checkpointing.logger_states()
        except Exception as second:  # It must not take the place of the first.
            error.add_note(f"The state for another call of fit could not be kept either: {second!r}")

    def _set_up_from(self, origin: ResumeState) -> rng.RNGState:
        """Prepare the logs, the data and the model. Returns the random streams that `setup` found."""
        place, self._earlier_sources = origin.rank_state, origin.sources
        self.loaders_of("train")
        self.context.progress.copy_from(origin.progress_during_setup)
        self._reset_callbacks(is_fresh=origin.optimizer_config is None)
        if self.lineage.start is not None:
            self._open_logs_from(origin)
        self.start_reporting()
        setup_random = self.set_up(origin.checkpoint, place and place["setup_random"])
        for name in ("train", "val"):
            saved = place and place[f"{name}_data"]
            if saved and self.has_data(name) and self.context.settings.data.limits[name]:
                self.loaders_of(name).load_origin(saved)
        return setup_random

    def _reset_callbacks(self, is_fresh: bool) -> None:
        """A fit that starts afresh starts with no best score left over from another module's."""
        for callback in [
            one for one in self.context.callbacks if isinstance(one, EarlyStopping | ModelCheckpoint)
        ]:
            if callback not in _FIRST_STATES:
                _FIRST_STATES[callback] = deep_copy(callback.state_dict())
            elif is_fresh:
                callback.load_state_dict(deep_copy(_FIRST_STATES[callback]))

    def _open_logs_from(self, origin: ResumeState) -> None:
        self.checkpointing.continue_logs(self.lineage.logs or origin.logs)
        self.lineage.lock_logs()
        self.open_logs()

    def _settle_lineage(self, origin: ResumeState, configuration: OptimizerConfig) -> None:
        """Decide for good whether this fit continues a run or forks it, and take its folders."""
        lineage, checkpoint = self.lineage, origin.checkpoint if origin.has_optimizer_states else None
        was_undecided = lineage.start is None
        lineage.settle(checkpoint is not None and bool(changed_settings(checkpoint, configuration)))
        if was_undecided:
            self._open_logs_from(origin)
            self.continues_last = lineage.start is Start.CONTINUED
        origin.has_new_settings = lineage.start is Start.FORKED_WITH_CHANGES
        lineage.claim_folders(self.context.trainer, self.context.module, origin.progress.global_step)

    def _make_optimization(self, origin: ResumeState) -> Optimization:
        module, configuration = self.context.module, origin.optimizer_config
        if configuration is None:
            configuration = read_optimizer_config(
                module.configure_optimizers(), module.automatic_optimization
            )
        # An optimizer that was made in the constructor, or has trained before, has its state on the CPU.
        move_state(configuration.optimizers, self.context.strategy.root_device)
        self.optimizers = configuration.optimizers
        return choose_optimization(self.context, configuration, self.step(Stage.TRAINING).names)

    def _load_optimizers(
        self, origin: ResumeState, configuration: OptimizerConfig, again: bool = False
    ) -> None:
        """The checkpoint is kept for a second load if the start hooks have yet to add parameters."""
        if origin.optimizer_options is not None:
            origin.optimizer_options.restore()
        if origin.checkpoint is not None and origin.has_optimizer_states:
            path, is_same_run = str(self.ckpt_path), self.lineage.was_found
            is_complete = load_optimizers(
                self.context, origin.checkpoint, path, configuration, again, is_same_run
            )
            self._loads_again = not is_complete

    def _make_start_hooks(
        self, origin: ResumeState, configuration: OptimizerConfig, in_file: Digests
    ) -> StartHooks:
        hooks = StartHooks(
            self.context, configuration, self.context.callbacks, self.context.datamodule, self.stage_loaders
        )
        if origin.rank_state is not None:
            state = origin.rank_state["start_hooks"]
            if origin.world_size != self.context.strategy.world_size:  # Digests are of one rank's shards.
                state = state | {"digests": {}, "before_validation": ((), {})}
            origin.note_unloaded_weights(self.context.module)
            hooks.load_state_dict(state, in_file, origin.leftovers, origin.has_new_settings)
        return hooks

    def _make_loop(self, optimization: Optimization) -> FitLoop:
        validation = self.evaluation(Stage.VALIDATING) if self._has_validation() else None
        source, runner = self.loaders_of("train"), self.runner(Stage.TRAINING, optimization)
        return FitLoop(
            self.context, self.requests, source, runner, optimization, validation, self.context.writer
        )

    def _has_validation(self) -> bool:
        has_data, has_step = self.has_data("val"), overrides(self.context.module, "validation_step")
        if self.context.settings.data.limits["val"] == 0:
            return False
        if has_data and not has_step:
            warn("There is validation data but no validation_step, so there is no validation.")
        return has_data and has_step and bool(self.loaders_of("val").load())

    def _go_to(self, origin: ResumeState, loop: FitLoop, place: RankState) -> None:
        """Bring the loop to the saved place, or else to an epoch's start."""
        loop.prepare(origin.history, origin.last_validation)
        if origin.rank_state is not None:
            origin.rank_state = place.load_state_dict(
                origin.rank_state, origin.world_size, origin.has_new_settings
            )
        else:
            if not origin.is_resumed:
                loop.check_sanity(self.evaluation)
            if self.context.settings.data.limits["train"]:
                loop.train_loaders.load()
            rng.seed_per_rank(self.context.strategy.global_rank)
        if not origin.has_optimizer_states:
            origin.checkpoint = None

    def _put_back(self, origin: ResumeState, place: RankState, start_hooks: StartHooks) -> None:
        """Finish the resume once the start hooks have run again, and let go of the checkpoint."""
        assert self.optimization is not None
        configuration = self.optimization.config
        if self._loads_again or origin.rank_state is None:
            configuration.modes.eval()
            self._load_optimizers(origin, configuration, again=True)
        start_hooks.finish_resume(origin.unloaded_weights)
        configuration.modes.resume()
        if origin.rank_state is not None:
            place.put_back(origin.rank_state)
        origin.checkpoint, origin.rank_state, origin.unloaded_weights = None, None, {}

    def _point_out_surprises(self) -> None:
        max_steps = self.context.settings.limits.max_steps
        if not any(module.training for module in self.context.module.modules()):
            warn("The whole module is in eval mode, and trains that way. Call module.train() before fit.")
        if len(self.optimizers) > 1 and max_steps != -1:
            notice(
                f"max_steps={max_steps} counts batches (or accumulation windows), not each optimizer's steps."
            )

    def _is_over(self, continuation: Continuation, origin: ResumeState) -> bool:
        """Whether a limit is reached before training starts. If so, the fit stops here, and saves nothing."""
        loop = continuation.loop
        if self.context.settings.data.limits["train"] == 0:
            notice("There is nothing to train on, since limit_train_batches=0.")
            limit: StopReason | None = StopReason.MAX_EPOCHS
        elif (limit := loop.limit_reached()) is None:
            return False
        elif self.context.progress.global_step:
            notice(f"Nothing is left to do: {limit.value} has been reached. Raise it to train on.")
        continuation.note_stop()
        continuation.optimizer_config.modes.finish()
        self.context.state.stop_reason = limit
        loop.skip_training(report_saved_epoch=origin.optimizer_config is None)
        return True

    def _save_point(self) -> None:
        if self.continuation is None or self.context.state.stage is Stage.SANITY_CHECKING:
            return
        self.context.metric_tracker.sync_step_values(self.continuation.loop.train_metrics)
        if self.context.state.stop_reason is not None:
            stop = self.continuation.note_stop()
            stop.logs = self.checkpointing.logger_states()
        self.context.hooks.on_save_point()

    def _may_still_log(self) -> bool:
        if self.continuation is None:
            return True
        loop, hooks = self.continuation.loop, self.context.hooks
        if loop.validation is not None and not loop.fit_state.has_validated:
            return True
        has_epoch_hooks = (
            hooks.training_epoch_end
            or hooks.on_train_epoch_end
            or hooks.on_epoch_result
            or hooks.last_of_epoch_end()
        )
        return not self.context.progress.total_batches or (
            not loop.fit_state.history and bool(has_epoch_hooks)
        )

    def result(self, saver: ModelCheckpoint | None) -> FitResult[Any, Any]:
        """What `Trainer.fit` returns."""
        reason = self.context.state.stop_reason
        assert self.continuation is not None and reason is not None
        loop = self.continuation.loop
        resumed_last = self.ckpt_path if saver and saver.is_last_file(self.ckpt_path or "") else None
        return FitResult(
            stop_reason=reason,
            global_step=self.context.progress.global_step,
            metrics=FrozenMetrics(self.context.metric_tracker.latest()),
            history=tuple(map(FrozenMetrics, loop.fit_state.history)),
            last_epoch=loop.empty_result() if loop.last_epoch is None else loop.last_epoch,
            last_validation=loop.last_validation,
            best_checkpoint=(saver.best_model_path or None) if saver else None,
            last_checkpoint=(saver.last_model_path or resumed_last) if saver else None,
        )

    def estimated_steps(self) -> int | float:
        """The `global_step` at which the limits will stop this fit."""
        settings = self.context.settings
        limits = settings.limits
        if settings.data.limits["train"] == 0:
            return 0
        most = math.inf if limits.max_steps == -1 else limits.max_steps
        batches = math.inf if limits.max_epochs == -1 else self.loaders_of("train").load()[0].length
        if batches == math.inf:
            return most
        epochs = max(limits.max_epochs, 1)
        for callback in reversed(self.context.callbacks):
            if isinstance(callback, GradientAccumulationScheduler):
                windows = map(callback.get_accumulate_grad_batches, range(epochs))
                return min(most, sum(math.ceil(batches / window) for window in windows))
        return min(most, math.ceil(batches / settings.updates.accumulate) * epochs)

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the stage that is running."""
        return super().running_epoch or (self.continuation.loop.epoch if self.continuation else None)


def _around_replay(start_hooks: StartHooks, source: StageLoaders) -> AbstractContextManager[None]:
    """Only a loader that finds its position by running again can have effects a second time."""
    streams = [feed.resumable for feed in source.loaders]
    can_jump = all(stream.is_length_exact or isinstance(stream, StatefulLoader) for stream in streams)
    return nullcontext() if can_jump else start_hooks.replaying()
