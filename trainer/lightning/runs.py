"""One call of a Lightning loop's `run`, as a run of Treadle's. Lightning has set everything up by then."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any, cast

from ..checkpoint.storage.writer import CheckpointWriter
from ..context import RunContext
from ..distributed.strategy import Strategy
from ..loops.batches import BatchRunner
from ..loops.evaluation import EvaluationLoop
from ..loops.interruption import stopping_on_signals
from ..loops.run import Run
from ..metrics.metric_objects import synced_through
from ..optimization.base import Updates
from ..optimization.precision import Precision
from ..profilers import Profiler
from ..settings import (
    DataSettings,
    Limits,
    OutputSettings,
    Settings,
    TorchSettings,
    UpdateSettings,
    ValidationSchedule,
)
from ..state import Progress, Stage, TrainerFn, TrainerState
from .checkpoints import SavedState
from .data import Loaders
from .evaluation import EvaluationHooks
from .hooks import Holder, Listener, StageHooks
from .metrics import Metrics, checking_logs_once, logging_interval
from .mixins import Mixin, extend, overridden

OUTPUT_BYTES = 2**26


class _Profiler(Profiler):
    """Reports the parts of a batch that Treadle runs to Lightning's profiler."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def profile(self, name: str) -> AbstractContextManager[object]:
        trainer = self._trainer
        loop = "_PredictionLoop" if trainer.predicting else "_EvaluationLoop"
        fetch = f"[{loop}].{trainer.state.stage.dataloader_prefix}_next"
        actions = {
            "data": "[_TrainingEpochLoop].train_dataloader_next" if trainer.training else fetch,
            "backward": f"[Strategy]{type(trainer.strategy).__name__}.backward",
            "optimizer": "optimizer_step",
        }
        return trainer.profiler.profile(actions[name]) if name in actions else nullcontext()


class _AllowsEmptyEpochs(Mixin):
    """A `BatchRunner` for which a loader without batches is no error, as in Lightning."""

    def _run_without_batch(self, epoch: object, loader: object, closes_window: bool) -> str:
        self._bookmark(loader, False)
        return "no more"


def _new_context(trainer: Any, inference_mode: bool = False) -> RunContext:
    """The objects of a run. `TrainingHooks` and `Loaders` fill in the limits, which programs may change."""
    strategy = trainer.strategy.translate()
    precision = Precision(None, strategy.root_device)  # Lightning's plugin converts and autocasts.
    precision.name, precision.scaler = trainer.precision, trainer.scaler
    settings = Settings(
        Limits(-1, -1, math.inf, None, None),
        ValidationSchedule(1.0, math.inf, sys.maxsize, sanity_batches=0, at_start=False),
        UpdateSettings(1, None, None),
        OutputSettings(OUTPUT_BYTES, False, logging_interval(trainer)),
        TorchSettings(None, None, False, inference_mode, False),
        DataSettings(
            dict.fromkeys(("train", "val", "test", "predict"), 1.0), 0, 0, use_distributed_sampler=False
        ),
    )
    is_profiled = type(trainer.profiler) is not trainer._lightning.profilers.PassThroughProfiler
    context = RunContext(
        module=Holder(),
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


class LightningRun(Run):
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
        status: Any = 128 + signal.SIGTERM
        with ExitStack() as stack:
            stack.callback(setattr, trainer, "_treadle_run", trainer._treadle_run)  # The Tuner nests runs.
            trainer._treadle_run = self
            if module._compiler_ctx is None:
                stack.enter_context(checking_logs_once(lightning.LightningModule))
            try:
                with stopping_on_signals(self, self._resume_advice), self:
                    cast(Holder, self.context.module).hold(module)
                    if type(self.context.strategy) is not Strategy:  # Lightning has placed the model.
                        self.context.strategy.set_up_model(module)
                    if trainer.world_size > 1:
                        gather = self.context.strategy.communicator.gather_data_parallel
                        self._cleanup.enter_context(synced_through(gather))
                    yield
            except SystemExit as exit_request:
                if not state.signal:
                    raise
                status = exit_request.code
            finally:
                self._after_run()
        if state.signal or trainer.received_sigterm:
            raise lightning.utilities.exceptions.SIGTERMException(status)

    def saved_state(self) -> SavedState | None:
        """The state for a checkpoint that is being saved. An evaluation leaves the latest fit's as it is."""
        return cast(SavedState | None, self.trainer._checkpoint_connector.state_at_stop)

    def _resume_advice(self) -> str | None:
        """After a signal, where the checkpoint is and how to resume from it."""
        return None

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
        runner = super()._make_runner(stage, updates, several_loaders)
        would_never_end = stage is Stage.TRAINING and self.trainer.max_epochs == -1
        if self.context.strategy.world_size == 1 and not would_never_end:
            extend(runner, _AllowsEmptyEpochs)
        return runner

    def _make_evaluation_loop(self, stage: Stage) -> EvaluationLoop:
        """Unlike Treadle's own, this does not request the loaders yet."""
        loaders, runner = self.context.stage_loaders[stage.data_name], self._make_runner(stage, Updates())
        self._evaluation_loops[stage] = EvaluationLoop(self.context, self.requests, stage, loaders, runner)
        return self._evaluation_loops[stage]

    def as_users(self, name: str, hook: Listener) -> Listener:
        """Mark a start hook as the user's if the program overrides it, for `StartHooks` to record."""
        trainer, lightning = self.trainer, self.trainer._lightning
        displays = (lightning.callbacks.ProgressBar, lightning.callbacks.ModelSummary)
        owners = [(one, lightning.Callback) for one in trainer.callbacks if not isinstance(one, displays)]
        for owner, base in [*owners, (trainer.lightning_module, lightning.LightningModule)]:
            if overridden(owner, base, name):
                return wraps(getattr(owner, name), updated=())(lambda: hook())
        return hook


class Evaluation(LightningRun):
    """The sanity check, or the loop of `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, loop: Any) -> None:
        super().__init__(trainer, loop.inference_mode)
        self._lightning_loop = loop

    def run(self) -> Any:
        """Run one epoch, and return what Lightning's loop would."""
        trainer, loop = self.trainer, self._lightning_loop
        stage = (
            Stage.SANITY_CHECKING if trainer.sanity_checking else Stage(getattr(loop, "_stage", "predict"))
        )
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
