"""One call of a Lightning loop's `run`, as a run of Treadle's. Lightning has set everything up by then."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from types import SimpleNamespace
from typing import Any, Self, cast

import torch

from ..checkpoint.parts import Load, Weights
from ..checkpoint.resume.snapshot import Undoable
from ..checkpoint.resume.start_hooks import StartHooks
from ..checkpoint.resume.state import ResumeState
from ..checkpoint.storage import FORMAT, serialize
from ..checkpoint.storage.placeholders import require
from ..checkpoint.storage.writer import CheckpointWriter
from ..context import RunContext
from ..data.stage_loaders import StageLoaders
from ..loops.batches import BatchRunner
from ..loops.evaluation import EvaluationLoop
from ..loops.fit import FitLoop
from ..loops.fit_run import FitRun
from ..loops.interruption import stopping_on_signals
from ..loops.run import Run
from ..optimization.base import Updates
from ..optimization.precision import Precision
from ..profilers import Profiler
from ..results import OutputStore
from ..settings import (
    DataSettings,
    Limits,
    OutputSettings,
    Settings,
    TorchSettings,
    UpdateSettings,
    ValidationSchedule,
)
from ..state import Phase, Progress, Stage, TrainerFn, TrainerState
from ..utils.messages import notice, printable
from . import strategies
from .data import Loaders
from .evaluation import EvaluationHooks
from .hooks import Holder, Listener, StageHooks
from .metrics import Metrics, checking_logs_once
from .mixins import Mixin, extend, overridden
from .training import TrainingHooks

RESUME_KEY = "treadle"
_OUTPUT_BYTES = 2**26


@dataclass
class SavedState:
    """What a checkpoint of Lightning's lacks for an exact resume."""

    ranks: list[Any]
    """Each rank's state, in types that load without running code."""
    counters: list[int]
    """Lightning's counters, to tell whether the state still goes with them: programs and tools reset them."""
    path: str = ""
    is_trusted: bool = False

    @staticmethod
    def counters_of(trainer: Any) -> list[int]:
        """The Trainer's counters now."""
        batches = trainer.fit_loop.epoch_loop.batch_progress
        return [trainer.current_epoch, trainer.global_step, batches.total.ready, batches.current.ready]

    def fits(self, trainer: Any) -> bool:
        """Whether the Trainer's counters are those that were saved with this state."""
        return self.counters == self.counters_of(trainer)

    def to_entry(self) -> dict[str, Any]:
        """The checkpoint's entry."""
        return {"format": FORMAT, "ranks": self.ranks, "counters": self.counters}

    @classmethod
    def from_entry(cls, entry: dict[str, Any], path: str, is_trusted: bool) -> Self:
        """The state in a checkpoint's entry. Only a trusted file's objects are unpickled."""
        if entry["format"] > FORMAT:
            raise ValueError(
                f"{path} was written by a newer version of Treadle. Upgrade Treadle to resume it."
            )
        return cls(entry["ranks"], entry["counters"], path, is_trusted)


class _Profiler(Profiler):
    """Reports the parts of a batch that Treadle runs to Lightning's profiler."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._profiler = trainer.profiler
        strategy = f"[Strategy]{type(trainer.strategy).__name__}"
        self._names = {
            "data": "dataloader_next",
            "backward": f"{strategy}.backward",
            "optimizer": "optimizer_step",
        }

    def profile(self, name: str) -> AbstractContextManager[object]:
        return self._profiler.profile(self._names[name]) if name in self._names else nullcontext()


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


def _new_context(trainer: Any, inference_mode: bool = False) -> RunContext:
    """The objects of a run. `TrainingHooks` and `Loaders` fill in the limits, which programs may change."""
    strategy = strategies.translate(trainer)
    precision = Precision(None, strategy.root_device)  # Lightning's plugin converts and autocasts.
    precision.name, precision.scaler = trainer.precision, trainer.scaler
    interval = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
    settings = Settings(
        Limits(-1, -1, math.inf, None, None),
        ValidationSchedule(1.0, math.inf, sys.maxsize, sanity_batches=0, at_start=False),
        UpdateSettings(1, None, None),
        OutputSettings(_OUTPUT_BYTES, False, interval if trainer.loggers else 0),
        TorchSettings(None, None, False, inference_mode, False),
        DataSettings(dict.fromkeys(("train", "val", "test", "predict"), 1.0), 0, 0, True),
    )
    is_profiled = type(trainer.profiler) is not trainer._lightning.profilers.PassThroughProfiler
    context = RunContext(
        module=Holder(trainer.lightning_module),
        datamodule=None,
        given_loaders={},
        trainer=cast(Any, SimpleNamespace(arguments={})),
        callbacks=[],
        loggers=[],
        settings=settings,
        state=TrainerState(TrainerFn(trainer.state.fn.value)),
        progress=Progress(trainer.current_epoch),
        strategy=strategy,
        precision=precision,
        profiler=_Profiler(trainer) if is_profiled else Profiler(),
        writer=CheckpointWriter(),
        root_dir=trainer.default_root_dir,
        fast_dev_run=False,
        logs_hyperparameters=False,
        compile_step=None,
    )
    context.metric_tracker = Metrics(trainer, context)
    return context


class _LightningRun(Run):
    """What `Fit` and `Evaluation` share."""

    def __init__(self, trainer: Any, inference_mode: bool = False) -> None:
        super().__init__(_new_context(trainer, inference_mode))
        self.trainer = trainer
        self.metrics = cast(Metrics, self.context.metric_tracker)
        self._hooks: dict[Stage, StageHooks] = {}

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Be the Trainer's run. After a signal, end by the exception that Lightning raises for SIGTERM."""
        trainer, state = self.trainer, self.context.state
        module, lightning = trainer.lightning_module, trainer._lightning
        status: Any = 128 + 15
        with ExitStack() as stack:
            stack.callback(setattr, trainer, "_treadle_run", trainer._treadle_run)  # The Tuner nests runs.
            trainer._treadle_run = self
            if module._compiler_ctx is None:
                stack.enter_context(checking_logs_once(lightning.LightningModule))
            try:
                with stopping_on_signals(self), self:
                    strategies.set_up(self.context)
                    yield
            except SystemExit as exit_request:
                if not state.signal:
                    raise
                status = exit_request.code
            finally:
                self._after_run()
        if state.signal or trainer.received_sigterm:
            raise lightning.utilities.exceptions.SIGTERMException(status)

    def _after_run(self) -> None:
        """Called when the run has been cleaned up, however it ended."""

    def _add_loaders(self, loop: Any, stage: Stage) -> Loaders:
        loaders = self.context.stage_loaders[stage.data_name] = Loaders(
            self.trainer, loop, stage, self.context
        )
        self._cleanup.callback(loaders.close)
        return loaders

    def _make_runner(self, stage: Stage, updates: Updates, several_loaders: bool = False) -> BatchRunner:
        self._hooks[stage].provide_transfer()
        return super()._make_runner(stage, updates, several_loaders)

    def _make_evaluation_loop(self, stage: Stage) -> EvaluationLoop:
        """Unlike Treadle's own, this does not request the loaders yet."""
        loaders, runner = self.context.stage_loaders[stage.data_name], self._make_runner(stage, Updates())
        self._evaluation_loops[stage] = EvaluationLoop(self.context, self.requests, stage, loaders, runner)
        return self._evaluation_loops[stage]

    def as_users(self, name: str, hook: Listener) -> Listener:
        """Mark a start hook as the user's if the program overrides it, so that a resume repeats it exactly."""
        trainer, lightning = self.trainer, self.trainer._lightning
        displays = (lightning.callbacks.ProgressBar, lightning.callbacks.ModelSummary)
        owners = [(one, lightning.Callback) for one in trainer.callbacks if not isinstance(one, displays)]
        for owner, base in [*owners, (trainer.lightning_module, lightning.LightningModule)]:
            if overridden(owner, base, name):
                return wraps(getattr(owner, name), updated=())(lambda: hook())
        return hook


class Evaluation(_LightningRun):
    """The sanity check, or the loop of `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, loop: Any) -> None:
        super().__init__(trainer, loop.inference_mode)
        self._lightning_loop = loop

    def run(self) -> Any:
        """Run one epoch, and return what Lightning's loop would."""
        trainer, loop = self.trainer, self._lightning_loop
        stage = Stage(trainer.state.stage.value)
        with self._running():
            loaders = self._add_loaders(loop, stage)
            if not loaders.load():
                return None if stage is Stage.PREDICTING else []
            self._hooks[stage] = EvaluationHooks(self, stage, loaders, loop)
            is_sanity_check = stage is Stage.SANITY_CHECKING
            self._make_evaluation_loop(stage).run(
                trainer.num_sanity_val_steps if is_sanity_check else math.inf
            )
        if stage is Stage.PREDICTING:
            return loop.predictions if loop.return_predictions else None
        results = self.metrics.by_loader(loaders.names)
        if loop.verbose and trainer.is_global_zero:
            loop._print_results(results, stage.value)
        return results


class Fit(_LightningRun, FitRun):
    """The training loop. It starts from Treadle's state in a checkpoint, or else from Lightning's counters."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._fit_loop = trainer.fit_loop
        self._first_batch = 0
        self._ranks_at_stop: list[Any] | None = None

    @property
    def loop(self) -> FitLoop:
        """Treadle's loop."""
        return self._loop

    def run(self) -> None:
        """Train until Lightning's limits are reached."""
        trainer, context = self.trainer, self.context
        saved, trainer._state_to_resume, trainer._state_at_stop = trainer._state_to_resume, None, None
        with self._running():
            loaders = self._add_loaders(self._fit_loop, Stage.TRAINING)
            self._add_loaders(self._fit_loop.epoch_loop.val_loop, Stage.VALIDATING)
            resume = self._resume_from(saved) if saved and saved.fits(trainer) else ResumeState()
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

    def _make_training(self, loaders: Loaders, resume: ResumeState) -> TrainingHooks:
        context, val_loop = self.context, self._fit_loop.epoch_loop.val_loop
        hooks = self._hooks[Stage.TRAINING] = TrainingHooks(self, loaders)
        if self._has_validation():
            val_loaders = cast(Loaders, context.stage_loaders["val"])
            self._hooks[Stage.VALIDATING] = EvaluationHooks(
                self, Stage.VALIDATING, val_loaders, val_loop, hooks
            )
        context.optimization = hooks.make_optimization()
        context.start_hooks = StartHooks(context, self._undoables())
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

    def _resume_from(self, saved: SavedState) -> ResumeState:
        strategy = self.context.strategy
        rank = strategy.global_rank if len(saved.ranks) == strategy.world_size else 0
        state = serialize.decode(saved.ranks[rank], saved.is_trusted)
        require(state, f"checkpoint[{RESUME_KEY!r}]", saved.path)
        self._fit_loop._combined_loader_states_to_load = []  # Treadle's state has them.
        return ResumeState(
            progress=Progress(**state["progress"]), rank_state=state, world_size=len(saved.ranks)
        )

    def _restore(self, resume: ResumeState, hooks: TrainingHooks) -> None:
        """Restore Treadle's loop, and set Lightning's counters to where that goes on."""
        assert resume.rank_state is not None
        self._restore_loop(resume)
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

    def saved_state(self) -> SavedState | None:
        """The state for a checkpoint that is being saved. All ranks must call it."""
        ranks = self._ranks_at_stop or (self._gather_states() if self.has_loop else None)
        return SavedState(ranks, SavedState.counters_of(self.trainer)) if ranks else None

    def _gather_states(self) -> list[Any]:
        """Every rank's state, without the steps' outputs and the history, which only Treadle's results need."""
        state = dict(self.checkpoints._rank_state() or {}, last_epoch=None, last_validation=None)
        state["fit_state"] = state["fit_state"] | {"history": "[]"}
        if state["epoch"] is not None:
            no_outputs = OutputStore(_OUTPUT_BYTES, False, torch.device("cpu"))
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

    _last_path = ""

    def resume_advice(self) -> str | None:
        """Where the checkpoint that a signal has caused is, and how to resume from it."""
        path = printable(self._last_path)
        return f"The latest checkpoint is {path}\nTo resume, pass it to fit as ckpt_path." if path else None

    def _after_run(self) -> None:
        stop = self.checkpoints.stopped_at
        if self._ranks_at_stop is None and stop is not None and stop.rank_state is not None:
            self._ranks_at_stop = self._gather_states() if self.context.strategy.world_size == 1 else None
        if self._ranks_at_stop is not None:
            self.trainer._state_at_stop = SavedState(
                self._ranks_at_stop, SavedState.counters_of(self.trainer)
            )
