"""What all entry points do to set a run up, and to clean up however it ends."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self

import torch

from ..checkpoint.content import Checkpoint, Checkpointing
from ..checkpoint.identity import ExperimentKey
from ..checkpoint.storage import attachments
from ..checkpoint.storage.reading import read_checkpoint
from ..context import RunContext
from ..core.hooks import overrides
from ..core.hyperparameters import logged_hyperparameters
from ..data.stage_loaders import StageLoaders
from ..distributed.environment import given_rank_info
from ..optimization.base import Updates
from ..state import Stage, TrainerFn
from ..utils import rng
from ..utils.messages import throttled_warnings
from .attaching import attached, torch_switches
from .batches import BatchRunner
from .distributed_batches import DistributedBatchRunner
from .epoch import Epoch
from .evaluation import EvaluationLoop
from .last_batch import LastBatch
from .requests import Requests
from .steps import Step


class Run:
    """The parts of one run. It is under way inside `with`."""

    def __init__(self, context: RunContext, loaders: dict[str, Any]) -> None:
        self.context, self.loaders = context, loaders
        module, datamodule = context.module, context.datamodule
        self.requests = Requests(self.context, self._save_point)
        self.checkpointing = Checkpointing(self.context, datamodule, context.callbacks, context.loggers)
        self.last_batch = LastBatch()
        self.stage_loaders: dict[str, StageLoaders] = {}
        self._earlier_sources: dict[str, StageLoaders] = {}  # Of the fit that this one continues.
        self.evaluations: dict[Stage, EvaluationLoop] = {}
        self.optimizers: Sequence[torch.optim.Optimizer] = ()
        self.ckpt_path: str | None = None
        self.continues_last = False
        self.experiment = ExperimentKey.of_run(
            module, datamodule, context.callbacks, context.trainer.arguments
        )
        self._cleanup = ExitStack()
        self._status = "success"
        self._is_borrowed = "_record" in vars(module)  # This run was started from a hook of another.

    def __enter__(self) -> Self:
        if self.context.strategy.world_size > 1 and given_rank_info() is None:  # It only starts the others.
            for logger in self.context.writing_loggers:
                logger.hand_over()
        with ExitStack() as cleanup:
            cleanup.enter_context(self.context.strategy.connect())
            cleanup.enter_context(throttled_warnings())
            cleanup.enter_context(rng.last_seed_kept())
            cleanup.enter_context(torch_switches(self.context.settings.torch))
            cleanup.enter_context(self._attach())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is not None:
                is_exit_by_signal = isinstance(error, SystemExit) and self.context.state.signal
                is_signal = isinstance(error, KeyboardInterrupt) or is_exit_by_signal
                self._status = "interrupted" if is_signal else "failed"
                self.context.state.interrupted = True
                self._salvage(error)
                self.context.hooks.on_exception(error)
            elif self.context.state.signal:
                self._status = "interrupted"
        finally:
            self._cleanup.__exit__(*(sys.exc_info() if sys.exception() else (kind, error, traceback)))

    def _salvage(self, error: BaseException) -> None:
        """Write what was logged before an exception, and clear the metrics that it left half filled."""
        if isinstance(error, torch.AcceleratorError):
            return
        try:
            for stage_metrics in self.context.metric_tracker.buffer.open_stages:
                stage_metrics.reset_metric_objects()
                if self.context.strategy.world_size == 1:  # The others may be waiting in any collective.
                    self.context.metric_tracker.add_point(stage_metrics)
                    self.context.metric_tracker.write_points(stage_metrics)
        except Exception as second:  # It must not take the place of the first.
            error.add_note(f"The last logged values could not be written either: {second!r}")

    def _attach(self) -> AbstractContextManager[None]:
        callbacks = self.context.callbacks
        return attached(
            self.context.trainer, self.context, self.context.datamodule, callbacks, self._is_borrowed
        )

    def read(self, path: str | None, weights_only: bool | None) -> Checkpoint | None:
        """Read the checkpoint that this run starts from, on every process."""
        self.ckpt_path = path
        if path is None:
            return None
        checkpoint = read_checkpoint(
            path, "cpu", weights_only is not False, self.context.strategy.device_mesh
        )
        return attachments.put_back(checkpoint, path)

    def start_reporting(self) -> None:
        """Start the profiler, and have it, the checkpoint writer and the loggers end with the run."""
        context = self.context
        for logger in context.writing_loggers:
            # The first runs last, for a subclass whose `finalize` leaves the run open.
            self._cleanup.callback(lambda logger: logger._finish_writing(self._status), logger)
            self._cleanup.callback(lambda logger: logger.finalize(self._status), logger)
        self._cleanup.callback(context.writer.close)
        context.profiler.start(context.log_dir, str(context.state.fn), context.strategy.global_rank)
        self._cleanup.callback(context.profiler.stop)

    def open_logs(self) -> None:
        """Claim the log folders on rank 0, and tell the other ranks which they are."""
        context, writes = self.context, bool(self.context.writing_loggers)
        opened = [logger.open() if writes else {} for logger in context.loggers]
        for logger, identity in zip(context.loggers, context.strategy.broadcast(opened), strict=True):
            if not writes:
                logger.follow(identity)
        context.profiler.log_dir = context.log_dir

    def set_up(self, checkpoint: Checkpoint | None, random: rng.RNGState | None = None) -> rng.RNGState:
        """Prepare the data and the model. Returns the random streams that `setup` found, or was given."""
        strategy, stage = self.context.strategy, self.context.state.fn
        for owner in (self.context.datamodule, self.context.module):
            if owner is not None and overrides(owner, "prepare_data"):
                if (strategy.local_rank if owner.prepare_data_per_node else strategy.global_rank) == 0:
                    owner.prepare_data()
                strategy.barrier("prepare_data")
        random = strategy.broadcast(random or rng.capture())
        rng.restore(random)
        self.context.hooks.setup(stage)
        with self.context.precision.default_type():
            self.context.module.configure_model()
        self._cleanup.enter_context(self._attach())  # Again, for the submodules that were just made.
        self.context.precision.convert_module(self.context.module)
        strategy.set_up_model(self.context.module)
        self._cleanup.callback(self._release)
        if checkpoint is not None:
            self.checkpointing.load_model(checkpoint, str(self.ckpt_path), stage is TrainerFn.FITTING)
        return random

    def _release(self) -> None:
        if self._status != "failed" and not self._is_borrowed:  # A failed GPU would raise again.
            self.context.strategy.release(self.context.module, self.optimizers)

    def log_hyperparameters(self) -> None:
        """Give the loggers the module's and the DataModule's hyperparameters."""
        context = self.context
        if not context.writing_loggers:
            return
        values = logged_hyperparameters(self.context.datamodule) if self.context.datamodule else {}
        values |= logged_hyperparameters(self.context.module)
        for logger in context.writing_loggers:
            if values and context.logs_hyperparameters:
                logger.log_hyperparams(values)
            if context.state.fn is TrainerFn.FITTING:
                logger.log_graph(self.context.module)

    def has_data(self, name: str) -> bool:
        """Whether loaders were given for a stage, or a hook provides them."""
        return self.loaders.get(name) is not None or bool(self.context.hooks.of_data(f"{name}_dataloader"))

    def loaders_of(self, name: str) -> StageLoaders:
        """A stage's loaders. Their workers end with the run."""
        if name not in self.stage_loaders:
            is_off = self.context.settings.data.limits[name] == 0
            if not self.has_data(name) and not (is_off and name == "train"):
                raise ValueError(
                    f"There is no {name} data. Pass a loader or a DataModule to "
                    f"Trainer.{self.context.state.fn}, or define {name}_dataloader in the module."
                )
            if is_off and name != "train":
                raise ValueError(
                    f"limit_{name}_batches=0 leaves Trainer.{self.context.state.fn} nothing to run. Raise it."
                )
            given = self.loaders.get(name)
            get = self.context.hooks.of_data(f"{name}_dataloader") if given is None else lambda: given
            is_optional = name == "val" and given is None and self.context.state.fn is TrainerFn.FITTING
            context, before = self.context, self._earlier_sources.pop(name, None)
            self.stage_loaders[name] = StageLoaders(
                name, get, context.settings.data, context.progress, context.strategy, before, is_optional
            )
            self._cleanup.callback(self.stage_loaders[name].close)
        return self.stage_loaders[name]

    def step(self, stage: Stage) -> Step:
        """The module's step for a stage, checked."""
        name = stage.step_name
        has_default = stage is Stage.PREDICTING and overrides(self.context.module, "forward")
        if not overrides(self.context.module, name) and not has_default:
            raise TypeError(
                f"Trainer.{self.context.state.fn} needs {type(self.context.module).__name__}.{name}. "
                f"Define it as {name}(self, batch, batch_idx)."
            )
        return Step(name, getattr(self.context.module, name))

    def runner(self, stage: Stage, updates: Updates, several_loaders: bool = False) -> BatchRunner:
        """What runs a stage's batches."""
        context, step = self.context, self.step(stage)
        call = step.bind(several_loaders)
        if self.context.compile_step is None:
            call = call.in_precision(context)
        else:
            call, updates = self.context.compile_step(call, updates, stage, context)
        kind = BatchRunner if context.strategy.world_size == 1 else DistributedBatchRunner
        return kind(context, self.requests, self.last_batch, stage, call, updates, "hiddens" in step.names)

    def evaluation(self, stage: Stage) -> EvaluationLoop:
        """The loop of an evaluation stage, with its loaders made."""
        source = self.loaders_of(stage.data_name)
        runner = self.runner(stage, Updates(), several_loaders=len(source.load()) > 1)
        loop = self.evaluations[stage] = EvaluationLoop(self.context, self.requests, stage, source, runner)
        return loop

    def tear_down(self) -> None:
        """End a run that met no exception."""
        for source in self.stage_loaders.values():
            source.close()
        self.context.writer.wait()
        self.context.strategy.barrier("the last checkpoint")
        self.context.state.stage = None
        if self.context.state.fn is TrainerFn.FITTING:
            self.context.hooks.on_fit_end()
        self.context.hooks.teardown(self.context.state.fn)

    def _save_point(self) -> None:
        """The run is between two actions, and stops or was asked to save. Only a fit has anything to."""

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the evaluation stage that is running."""
        loop = self.evaluations.get(self.context.state.stage or Stage.TRAINING)
        return loop.epoch if loop else None
