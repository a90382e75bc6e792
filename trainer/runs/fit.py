"""One call of `fit`."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from treadle.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from .. import randomness
from ..checkpoint import announce_resume
from ..data.iterables import StatefulStream
from ..data.source import Source
from ..distributed.strategy import move_state
from ..hooks import overrides
from ..loops.epoch import Epoch
from ..loops.fit import FitLoop
from ..loops.resume import Place
from ..loops.sanity import check_sanity
from ..notices import notice, warn
from ..optimization.base import Optimization
from ..optimization.changes import changed_settings
from ..optimization.choose import choose_optimization
from ..optimization.configuration import Configuration, read_configuration
from ..optimization.loading import load_optimizers
from ..results import FitResult
from ..results.types import FrozenMetrics
from ..state import Stage, StopReason
from ..storage import files
from ..storage.ranking import Start
from .continuation import Continuation
from .lineage import Lineage
from .origin import Origin
from .run import Run
from .snapshot import Digests
from .start_hooks import StartHooks, digests_in


class FitRun(Run):
    """A fit. Afterwards it holds the place from which another call goes on."""

    lineage: Lineage
    """Set by `find_origin`."""
    optimization: Optimization | None = None
    """Set once `configure_optimizers` has run."""
    continuation: Continuation | None = None
    """Set once `on_fit_start` has run."""
    _loads_again = False

    def find_origin(
        self, ckpt_path: files.PathLike | None, weights_only: bool | None, earlier: "FitRun | None"
    ) -> Origin:
        """What this fit starts from. It is checked, as the module is, before anything is written."""
        self.step(Stage.TRAINING)
        if not overrides(self.module, "configure_optimizers"):
            raise TypeError(
                f"Trainer.fit needs {type(self.module).__name__}.configure_optimizers. Define it."
            )
        earlier_run = earlier.lineage.record if earlier else None
        lineage = self.lineage = Lineage(
            self.equipment, self.experiment, earlier_run, weights_only is not False, self._cleanup
        )
        continuation = earlier.continuation if earlier else None
        checkpoint = self.read(lineage.locate(ckpt_path, goes_on=continuation is not None), weights_only)
        if checkpoint is None:
            origin = continuation.origin(earlier.sources) if earlier and continuation else Origin()
            origin.check_trainable(self.module)
            return origin
        path = str(self.ckpt_path)
        if self.equipment.is_dry:  # From the saved place, its few batches would be over already.
            notice(f"fast_dev_run takes only the weights in {path}.")
            checkpoint.pop("optimizer_states", None)
            return Origin(checkpoint=checkpoint)
        announce_resume(checkpoint, path)
        lineage.start_from(path, checkpoint)
        self.continues_last = lineage.was_found
        return Origin.of_checkpoint(checkpoint, self.parts.strategy)

    def train(self, origin: Origin) -> None:
        """Fit, up to and including `teardown`."""
        in_file = digests_in(origin.checkpoint) if origin.checkpoint and origin.place else {}
        setup_random = self._set_up_from(origin)
        optimization = self.optimization = self._make_optimization(origin)
        self._settle_lineage(origin, optimization.configuration)
        self._load_optimizers(origin, optimization.configuration)
        start_hooks = self._make_start_hooks(origin, optimization.configuration, in_file)
        self.hooks.on_fit_start()
        self.parts.progress.become(origin.progress)
        if origin.configuration is None:
            self.log_hyperparameters()
        loop = self._make_loop(optimization, start_hooks)
        place = Place(self.parts, loop, partial(_around_replay, start_hooks))
        self.continuation = Continuation(self.parts, loop, place, start_hooks, setup_random)
        self._cleanup.callback(self.continuation.note_end)
        began_from = replace(origin, checkpoint=None)
        try:
            self._go_to(origin, loop, place)
            self._point_out_surprises()
            self.control.start()
            if self.control.goes_on() and not self._is_over(self.continuation, origin):
                loop.run(partial(self._put_back, origin, place, start_hooks) if origin.is_resumed else None)
        except BaseException as error:
            self._note_failure(self.continuation, began_from, error)
            raise
        self.tear_down()

    def _note_failure(self, continuation: Continuation, began_from: Origin, error: BaseException) -> None:
        if isinstance(error, torch.AcceleratorError):  # The device would raise again.
            return
        try:
            if (stop := continuation.note_failure(began_from)) is not None:
                stop.logs = self.checkpointing.logger_states()
        except Exception as second:  # It must not take the place of the first.
            error.add_note(f"The state for another call of fit could not be kept either: {second!r}")

    def _set_up_from(self, origin: Origin) -> randomness.RandomState:
        """Prepare the logs, the data and the model. Returns the random streams that `setup` found."""
        place, self._earlier_sources = origin.place, origin.sources
        self.source("train")
        self.parts.progress.become(origin.progress_during_setup)
        self.equipment.reset_callbacks(is_fresh=origin.configuration is None)
        if self.lineage.start is not None:
            self._open_logs_from(origin)
        self.start_reporting()
        setup_random = self.set_up(origin.checkpoint, place and place["setup_random"])
        for name in ("train", "val"):
            saved = place and place[f"{name}_data"]
            if saved and self.has_data(name) and self.parts.settings.data.limits[name]:
                self.source(name).load_origin(saved)
        return setup_random

    def _open_logs_from(self, origin: Origin) -> None:
        self.checkpointing.continue_logs(self.lineage.logs or origin.logs)
        self.lineage.lock_logs()
        self.open_logs()

    def _settle_lineage(self, origin: Origin, configuration: Configuration) -> None:
        """Decide for good whether this fit continues a run or forks it, and take its folders."""
        lineage, checkpoint = self.lineage, origin.checkpoint if origin.has_optimizer_states else None
        was_undecided = lineage.start is None
        lineage.settle(checkpoint is not None and bool(changed_settings(checkpoint, configuration)))
        if was_undecided:
            self._open_logs_from(origin)
            self.continues_last = lineage.start is Start.CONTINUED
        origin.has_new_settings = lineage.start is Start.FORKED_WITH_CHANGES
        lineage.claim_folders(self._trainer, self.module, origin.progress.global_step)

    def _make_optimization(self, origin: Origin) -> Optimization:
        module, configuration = self.module, origin.configuration
        if configuration is None:
            configuration = read_configuration(module.configure_optimizers(), module.automatic_optimization)
        # An optimizer that was made in the constructor, or has trained before, has its state on the CPU.
        move_state(configuration.optimizers, self.parts.strategy.root_device)
        self.optimizers = configuration.optimizers
        return choose_optimization(self.parts, configuration, self.step(Stage.TRAINING).names)

    def _load_optimizers(self, origin: Origin, configuration: Configuration, again: bool = False) -> None:
        """The checkpoint is kept for a second load if the start hooks have yet to add parameters."""
        if origin.rates is not None:
            origin.rates.restore()
        if origin.checkpoint is not None and origin.has_optimizer_states:
            path, is_same_run = str(self.ckpt_path), self.lineage.was_found
            is_complete = load_optimizers(
                self.parts, origin.checkpoint, path, configuration, again, is_same_run
            )
            self._loads_again = not is_complete

    def _make_start_hooks(self, origin: Origin, configuration: Configuration, in_file: Digests) -> StartHooks:
        hooks = StartHooks(self.parts, configuration, self.equipment.callbacks, self.datamodule, self.sources)
        if origin.place is not None:
            state = origin.place["start_hooks"]
            if origin.world_size != self.parts.strategy.world_size:  # Digests are of one rank's shards.
                state = state | {"digests": {}, "before_validation": ((), {})}
            origin.note_unloaded_weights(self.module)
            hooks.load_state_dict(state, in_file, origin.leftovers, origin.has_new_settings)
        return hooks

    def _make_loop(self, optimization: Optimization, start_hooks: StartHooks) -> FitLoop:
        validation = self.evaluation(Stage.VALIDATING) if self._has_validation() else None
        if validation is not None:
            validation.around_replay = partial(_around_replay, start_hooks)
        source, runner = self.source("train"), self.runner(Stage.TRAINING, optimization)
        return FitLoop(
            self.parts, self.control, source, runner, optimization, validation, self.equipment.writer
        )

    def _has_validation(self) -> bool:
        has_data, has_step = self.has_data("val"), overrides(self.module, "validation_step")
        if self.equipment.settings.data.limits["val"] == 0:
            return False
        if has_data and not has_step:
            warn("There is validation data but no validation_step, so there is no validation.")
        return has_data and has_step and bool(self.source("val").load())

    def _go_to(self, origin: Origin, loop: FitLoop, place: Place) -> None:
        """Bring the loop to the saved place, or else to an epoch's start."""
        loop.course.history, loop.last_validation = list(origin.history), origin.last_validation
        loop.refuse_early_terminate_epoch()
        if origin.place is not None:
            origin.place = place.load_state_dict(origin.place, origin.world_size, origin.has_new_settings)
        else:
            if loop.validation is not None and not origin.is_resumed:
                check_sanity(
                    self.parts, self.control, loop.training_side, loop.validation.source, self.evaluation
                )
            loop.course.has_started = origin.progress.global_step > 0
            if self.parts.settings.data.limits["train"]:
                loop.source.load()
            randomness.diverge(self.parts.strategy.global_rank)
        if not origin.has_optimizer_states:
            origin.checkpoint = None

    def _put_back(self, origin: Origin, place: Place, start_hooks: StartHooks) -> None:
        """Finish the resume once the start hooks have run again, and let go of the checkpoint."""
        assert self.optimization is not None
        configuration = self.optimization.configuration
        if self._loads_again or origin.place is None:
            configuration.modes.eval()
            self._load_optimizers(origin, configuration, again=True)
        start_hooks.finish_resume(origin.unloaded_weights)
        configuration.modes.resume()
        if origin.place is not None:
            place.put_back(origin.place)
        origin.checkpoint, origin.place, origin.unloaded_weights = None, None, {}

    def _point_out_surprises(self) -> None:
        max_steps = self.parts.settings.limits.max_steps
        if not any(module.training for module in self.module.modules()):
            warn("The whole module is in eval mode, and trains that way. Call module.train() before fit.")
        if len(self.optimizers) > 1 and max_steps != -1:
            notice(
                f"max_steps={max_steps} counts batches (or accumulation windows), not each optimizer's steps."
            )

    def _is_over(self, continuation: Continuation, origin: Origin) -> bool:
        """Whether a limit is reached before training starts. If so, the fit stops here, and saves nothing."""
        loop = continuation.loop
        if self.parts.settings.data.limits["train"] == 0:
            notice("There is nothing to train on, since limit_train_batches=0.")
            limit: StopReason | None = StopReason.MAX_EPOCHS
        elif (limit := loop.timetable.limit_reached(loop.course)) is None:
            return False
        elif self.parts.progress.global_step:
            notice(f"Nothing is left to do: {limit.value} has been reached. Raise it to train on.")
        continuation.note_stop()
        continuation.configuration.modes.finish()
        self.parts.state.stop_reason = limit
        if origin.configuration is None:
            loop.report_saved_epoch()
        loop.advance_epoch()
        return True

    def _save_point(self) -> None:
        if self.continuation is None or self.parts.state.stage is Stage.SANITY_CHECKING:
            return
        self.book.agree_on_steps(self.continuation.loop.ledger)
        if self.parts.state.stop_reason is not None:
            stop = self.continuation.note_stop()
            stop.logs = self.checkpointing.logger_states()
        self.hooks.on_save_point()

    def _may_still_log(self) -> bool:
        if self.continuation is None:
            return True
        loop, hooks = self.continuation.loop, self.hooks
        if loop.validation is not None and not loop.course.has_validated:
            return True
        has_epoch_hooks = (
            hooks.training_epoch_end
            or hooks.on_train_epoch_end
            or hooks.on_epoch_result
            or hooks.last_of_epoch_end()
        )
        return not self.parts.progress.total_batches or (not loop.course.history and bool(has_epoch_hooks))

    def result(self, saver: ModelCheckpoint | None) -> FitResult[Any, Any]:
        """What `Trainer.fit` returns."""
        reason = self.parts.state.stop_reason
        assert self.continuation is not None and reason is not None
        loop = self.continuation.loop
        resumed_last = self.ckpt_path if saver and saver.is_last_file(self.ckpt_path or "") else None
        return FitResult(
            stop_reason=reason,
            global_step=self.parts.progress.global_step,
            metrics=FrozenMetrics(self.book.latest()),
            history=tuple(map(FrozenMetrics, loop.course.history)),
            last_epoch=loop.empty_result() if loop.last_epoch is None else loop.last_epoch,
            last_validation=loop.last_validation,
            best_checkpoint=(saver.best_model_path or None) if saver else None,
            last_checkpoint=(saver.last_model_path or resumed_last) if saver else None,
        )

    def estimated_steps(self) -> int | float:
        """The `global_step` at which the limits will stop this fit."""
        settings = self.equipment.settings
        limits = settings.limits
        if settings.data.limits["train"] == 0:
            return 0
        most = math.inf if limits.max_steps == -1 else limits.max_steps
        batches = math.inf if limits.max_epochs == -1 else self.source("train").load()[0].length
        if batches == math.inf:
            return most
        epochs = max(limits.max_epochs, 1)
        for callback in reversed(self.equipment.callbacks):
            if isinstance(callback, GradientAccumulationScheduler):
                windows = map(callback.get_accumulate_grad_batches, range(epochs))
                return min(most, sum(math.ceil(batches / window) for window in windows))
        return min(most, math.ceil(batches / settings.updates.accumulate) * epochs)

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the stage that is running."""
        return super().running_epoch or (self.continuation.loop.epoch if self.continuation else None)


def _around_replay(start_hooks: StartHooks, source: Source) -> AbstractContextManager[None]:
    """Only a loader that finds its position by running again can have effects a second time."""
    streams = [feed.stream for feed in source.feeds]
    can_jump = all(stream.is_length_exact or isinstance(stream, StatefulStream) for stream in streams)
    return nullcontext() if can_jump else start_hooks.replaying()
