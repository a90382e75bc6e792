"""One call of `fit_loop.run`, as a fit of Treadle's: where it starts from, and what it saves."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch

from ..checkpoint.parts import Load, Weights
from ..checkpoint.resume.snapshot import Undoable
from ..checkpoint.resume.start_hooks import StartHooks
from ..checkpoint.resume.state import ResumeState
from ..checkpoint.storage import serialize
from ..data.components import has_state
from ..loops.fit import FitLoop
from ..loops.fit_run import FitRun
from ..results import OutputStore
from ..state import Phase, Progress, Stage
from ..utils.messages import printable, warn
from .checkpoints import SavedState, counters_of
from .data import Loaders
from .evaluation import EvaluationHooks
from .mixins import Mixin, extend, overridden
from .runs import OUTPUT_BYTES, LightningRun
from .training import TrainingHooks


class _SharedRNG(Mixin):
    """As in Lightning, what a validation draws moves training's RNG state on. Treadle would set it back."""

    _flags_before: dict[str, bool] | None = None

    @contextmanager
    def during_evaluation(self) -> Iterator[None]:
        self._flags_before = self.state_dict()["flags"]  # A checkpoint must not hold the eval mode.
        yield
        self._flags_before = None

    def state_dict(self) -> Any:
        state = super().state_dict()
        return state if self._flags_before is None else state | {"flags": self._flags_before}


class Fit(LightningRun, FitRun):
    """The training loop. It starts from Treadle's state in a checkpoint, or from Lightning's counters."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._fit_loop = trainer.fit_loop
        self._first_batch = 0  # Where the first epoch begins, if a checkpoint of Lightning's says so.
        self._last_path = ""
        self._ranks_at_stop: list[Any] | None = None

    @property
    def loop(self) -> FitLoop:
        """Treadle's loop."""
        return self._loop

    @property
    def cleanup(self) -> ExitStack:
        """What is closed when the run ends."""
        return self._cleanup

    def run(self) -> None:
        """Train until Lightning's limits are reached."""
        checkpoints = self.trainer._checkpoint_connector
        resume = checkpoints.take_resume_state()
        self.context.setup_rng_state = checkpoints.setup_rng_state
        if resume.rank_state is not None:
            self._fit_loop._combined_loader_states_to_load = []  # Treadle's state has them.
        with self._running():
            loaders = self._add_loaders(self._fit_loop, Stage.TRAINING)
            self._add_loaders(self._fit_loop.epoch_loop.val_loop, Stage.VALIDATING)
            self._set_up_loaders(resume)
            if not loaders.load() and self._fit_loop.skip:
                return
            hooks = self._make_training(loaders, resume)
            with self._keeping_state_for_another_fit(resume):
                if resume.rank_state is None:
                    self._go_on_from_counters(hooks)
                else:
                    self._restore(resume, hooks)
                for loop in (self._fit_loop, self._fit_loop.epoch_loop, self._fit_loop.epoch_loop.val_loop):
                    loop.on_iteration_done()
                if self._fit_loop.skip:
                    return
                self.requests.start()
                is_exact = resume.rank_state is not None
                self._loop.run((lambda: self.checkpoints.restore_after_hooks(resume)) if is_exact else None)

    def has_no_next_batch(self) -> bool:
        """Whether a training batch is under way, and its loader has no length and no further batch."""
        if not self.has_loop or self._fit_loop.max_batches != math.inf or not self._fit_loop.batch_idx >= 0:
            return False
        loaders = cast(Loaders, self.context.stage_loaders["train"])
        return loaders.fetcher is None and loaders.has_none_after(self.context.progress.batch_idx)

    def _make_training(self, loaders: Loaders, resume: ResumeState) -> TrainingHooks:
        context, val_loop = self.context, self._fit_loop.epoch_loop.val_loop
        hooks = self._hooks[Stage.TRAINING] = TrainingHooks(self, loaders)
        if self._has_validation():
            val_loaders = cast(Loaders, context.stage_loaders["val"])
            self._hooks[Stage.VALIDATING] = EvaluationHooks(
                self, Stage.VALIDATING, val_loaders, val_loop, hooks
            )
        context.optimization = hooks.make_optimization()
        context.start_hooks = StartHooks(context, self._undoables(), self.trainer.callbacks)
        self.checkpoints.load(resume, Load.AFTER_CONFIGURE_OPTIMIZERS)
        self._make_loop()
        extend(self._loop.rng_and_flags, _SharedRNG)
        return hooks

    def _has_data(self, name: str) -> bool:
        return name == "train" or self._has_validation()

    def _has_validation(self) -> bool:
        module, source = self.trainer.lightning_module, self._fit_loop.epoch_loop.val_loop._data_source
        return source.is_defined() and overridden(
            module, self.trainer._lightning.LightningModule, "validation_step"
        )

    def _undoables(self) -> list[Undoable]:
        """What a start hook must not change when a resume calls it again."""
        trainer, callbacks = self.trainer, self.trainer._lightning.callbacks
        named = {
            callback.state_key: callback
            for callback in trainer.callbacks
            if overridden(callback, callbacks.Callback, "state_dict")
            and not isinstance(callback, (callbacks.Checkpoint, callbacks.Timer))
        }
        named |= {
            f"scheduler {index}": one.scheduler for index, one in enumerate(trainer.lr_scheduler_configs)
        }
        if trainer.datamodule is not None and overridden(
            trainer.datamodule, trainer._lightning.LightningDataModule, "state_dict"
        ):
            named["datamodule"] = trainer.datamodule
        others = [Undoable(name, owner.state_dict, owner.load_state_dict) for name, owner in named.items()]
        return Weights(Load.AFTER_SETUP).undoables(self.context) + others

    # Starting from Lightning's counters.

    def _go_on_from_counters(self, hooks: TrainingHooks) -> None:
        """Go on as Lightning does: an unfinished epoch gets the number of batches that it still lacks."""
        loop, epoch_loop = self._fit_loop, self._fit_loop.epoch_loop
        epochs, batches = loop.epoch_progress.current, epoch_loop.batch_progress
        has_started = epochs.started > epochs.completed
        has_batches_left = not batches.is_last_batch and batches.current.processed < loop.max_batches
        if loop.restarting and has_batches_left and (has_started or epochs.ready == epochs.started):
            self._first_batch = batches.current.processed
        hooks.continues_epoch = has_started and self._first_batch > 0
        updates = epoch_loop._batches_that_stepped
        if has_started and epochs.processed == epochs.completed and batches.current.processed:
            updates += not epoch_loop._should_accumulate()  # Lightning counts one after the batch's hooks.
        is_over = (
            has_started
            and not hooks.continues_epoch
            and (batches.current.processed or epochs.processed > epochs.completed)
        )
        epoch = max(epochs.completed + bool(is_over), 0 if has_started else epochs.processed)
        self._set_epoch_count(epoch, epoch + hooks.continues_epoch, epoch)
        self.context.progress.copy_from(Progress(epoch, updates, 0, batches.total.processed))
        self._set_batch_count(batches.total.processed, batches.current.processed)
        self._loop.prepare((), None)
        if self._first_batch:
            loader = self.context.stage_loaders["train"].loaders[0]
            if not all(has_state(one) for one in loop._combined_loader.flattened):
                warn(
                    "You're resuming from a checkpoint that ended before the epoch ended, and Treadle did "
                    "not write it. As in Lightning, the rest of that epoch reads the data from its start."
                )
            position: Any = {"batches_run": self._first_batch, "loader": None}
            loader.load_state_dict(loader.state_dict() | {"position": position})
        if hooks.continues_epoch:
            self._first_batch = 0

    def start_batch_count(self) -> None:
        """Called when an epoch begins, to reset Lightning's counters of what happens within one."""
        epoch_loop = self._fit_loop.epoch_loop
        if not self._first_batch:
            epoch_loop.batch_progress.reset_on_run()
            epoch_loop.scheduler_progress.reset_on_run()
            epoch_loop.automatic_optimization.optim_progress.reset_on_run()
            epoch_loop.val_loop.batch_progress.total.reset()
        self._first_batch = 0

    def _set_epoch_count(self, completed: int, started: int, processed: int) -> None:
        for counts in (self._fit_loop.epoch_progress.current, self._fit_loop.epoch_progress.total):
            counts.ready = counts.started = started
            counts.processed, counts.completed = processed, completed

    def _set_batch_count(self, total: int, in_epoch: int) -> None:
        batches = self._fit_loop.epoch_loop.batch_progress
        for counts, count in ((batches.total, total), (batches.current, in_epoch)):
            counts.ready = counts.started = counts.processed = counts.completed = count

    # Resuming exactly.

    def _restore(self, resume: ResumeState, hooks: TrainingHooks) -> None:
        """Restore Treadle's loop, and set Lightning's counters to where that goes on."""
        assert resume.rank_state is not None and self.context.rank_state is not None
        of_old_ranks = self.trainer._checkpoint_connector.take_states_of_old_ranks()
        resume.rank_state = self.context.rank_state.adapt(resume.rank_state, of_old_ranks, False)
        self.checkpoints.load(resume, Load.AFTER_ON_FIT_START)
        progress, phase, epoch_state = (
            self.context.progress,
            self._loop.fit_state.phase,
            resume.rank_state["epoch"],
        )
        epoch = progress.epoch + (phase is Phase.NEXT_EPOCH)
        is_mid_epoch = phase not in (Phase.START_EPOCH, Phase.NEXT_EPOCH)
        has_ended = phase is Phase.END_EPOCH and epoch_state["end_hooks_begun"] > 0
        self._set_epoch_count(epoch, epoch + is_mid_epoch, epoch + has_ended)
        loader = self.context.stage_loaders["train"].loaders[0]
        in_epoch = loader.position if self._loop.fit_state.has_batches_left else progress.batch_idx + 1
        self._set_batch_count(progress.total_batches, in_epoch)
        if has_ended:
            resume.rank_state["train_metrics"]["unwritten"] = {}  # The run that saved has logged them.
            hooks.finish_epoch()

    # Saving.

    def saved_state(self) -> SavedState | None:
        """The state for a checkpoint that is being saved. All ranks must call it."""
        ranks = self._ranks_at_stop or (self._gather_states() if self.has_loop else None)
        return SavedState(ranks, counters_of(self.trainer)) if ranks else None

    def _gather_states(self) -> list[Any]:
        """Every rank's state, without the outputs and the history, which only Treadle's results need."""
        state: dict[str, Any] = dict(
            self.checkpoints._rank_state() or {}, last_epoch=None, last_validation=None
        )
        state["fit_state"] = state["fit_state"] | {"history": "[]"}
        if state["epoch"] is not None:
            no_outputs = OutputStore(OUTPUT_BYTES, False, torch.device("cpu"))
            state["epoch"] = state["epoch"] | {"outputs": no_outputs.state_dict()}
        encoded = serialize.encode(state, tensor=lambda tensor: tensor.detach().to("cpu", copy=True))
        return self.context.strategy.gather_objects(encoded)

    def _save_point(self) -> None:
        """Called when the fit stops. After a signal, write `last.ckpt` beside the other checkpoints."""
        super()._save_point()
        self._ranks_at_stop = self._gather_states()
        trainer = self.trainer
        savers = [
            one for one in trainer.callbacks if isinstance(one, trainer._lightning.callbacks.ModelCheckpoint)
        ]
        if self.context.state.signal and savers and not trainer.fast_dev_run:
            saver = savers[0]
            options = saver.save_last, saver.save_weights_only
            saver.save_last, saver.save_weights_only = True, False
            try:
                saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
            finally:
                saver.save_last, saver.save_weights_only = options
            self._last_path = saver.last_model_path

    def _resume_advice(self) -> str | None:
        path = printable(self._last_path)
        return f"The latest checkpoint is {path}\nTo resume, pass it to fit as ckpt_path." if path else None

    def _after_run(self) -> None:
        stop = self.checkpoints.stopped_at
        if self._ranks_at_stop is None and stop is not None and stop.rank_state is not None:
            self._ranks_at_stop = self._gather_states() if self.context.strategy.world_size == 1 else None
        if self._ranks_at_stop is not None:
            self.trainer._checkpoint_connector.state_at_stop = SavedState(
                self._ranks_at_stop, counters_of(self.trainer)
            )
