"""What all entry points do to set a run up, and to clean up however it ends."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self

import torch

from .. import randomness
from ..checkpoint import Checkpoint, Checkpointing
from ..data.source import Source
from ..datamodule import DataModule
from ..distributed.environment import given_seat
from ..hooks import Hooks, overrides
from ..hyperparameters import logged_hyperparameters
from ..loops.batches import BatchRunner
from ..loops.control import Control
from ..loops.epoch import Epoch
from ..loops.evaluation import EvaluationLoop
from ..loops.last_batch import LastBatch
from ..loops.shared_batches import SharedBatchRunner
from ..loops.steps import Step
from ..metrics.logbook import Logbook
from ..module import Module
from ..notices import throttled_warnings
from ..optimization.base import Updates
from ..parts import Parts
from ..profilers import Profiler
from ..state import Entry, Stage
from ..storage import attachments
from ..storage.reading import read_checkpoint
from .attaching import attached, torch_switches
from .equipment import Equipment
from .identity import ExperimentKey


class Run:
    """The parts of one run. It is under way inside `with`."""

    def __init__(
        self,
        trainer: object,
        equipment: Equipment,
        module: Module,
        datamodule: DataModule | None,
        loaders: dict[str, Any],
    ) -> None:
        self.equipment, self.module, self.datamodule, self.loaders = equipment, module, datamodule, loaders
        self._trainer = trainer
        profiler = None if type(equipment.profiler) is Profiler else equipment.profiler
        self.hooks = Hooks(trainer, module, datamodule, equipment.callbacks, profiler)
        self.book = Logbook(
            module, equipment.progress, equipment.strategy, equipment.write, self._may_still_log
        )
        self.parts = Parts(
            module, self.hooks, self.book, equipment.settings, equipment.state, equipment.progress,
            equipment.strategy, equipment.precision, profiler,
        )  # fmt: skip
        self.control = Control(self.parts, self._save_point)
        self.checkpointing = Checkpointing(self.parts, datamodule, equipment.callbacks, equipment.loggers)
        self.last_batch = LastBatch()
        self.sources: dict[str, Source] = {}
        self._earlier_sources: dict[str, Source] = {}  # Of the fit that this one continues.
        self.evaluations: dict[Stage, EvaluationLoop] = {}
        self.optimizers: Sequence[torch.optim.Optimizer] = ()
        self.ckpt_path: str | None = None
        self.continues_last = False
        self.experiment = ExperimentKey.of_run(module, datamodule, equipment.callbacks, equipment.arguments)
        self._cleanup = ExitStack()
        self._status = "success"
        self._is_borrowed = "_record" in vars(module)  # This run was started from a hook of another.

    def __enter__(self) -> Self:
        if self.equipment.strategy.world_size > 1 and given_seat() is None:  # It only starts the others.
            for logger in self.equipment.writing_loggers:
                logger.hand_over()
        with ExitStack() as cleanup:
            cleanup.enter_context(self.equipment.strategy.connected())
            cleanup.enter_context(throttled_warnings())
            cleanup.enter_context(randomness.last_seed_kept())
            cleanup.enter_context(torch_switches(self.equipment.settings.torch))
            cleanup.enter_context(self._attach())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is not None:
                is_exit_by_signal = isinstance(error, SystemExit) and self.equipment.state.signal
                is_signal = isinstance(error, KeyboardInterrupt) or is_exit_by_signal
                self._status = "interrupted" if is_signal else "failed"
                self.equipment.state.interrupted = True
                self._salvage(error)
                self.hooks.on_exception(error)
            elif self.equipment.state.signal:
                self._status = "interrupted"
        finally:
            self._cleanup.__exit__(*(sys.exc_info() if sys.exception() else (kind, error, traceback)))

    def _salvage(self, error: BaseException) -> None:
        """Write what was logged before an exception, and clear the metrics that it left half filled."""
        if isinstance(error, torch.AcceleratorError):
            return
        try:
            for ledger in self.book.tape.ledgers:
                ledger.reset_metric_objects()
                if self.equipment.strategy.world_size == 1:  # The others may be waiting in any collective.
                    self.book.add_point(ledger)
                    self.book.write_points(ledger)
        except Exception as second:  # It must not take the place of the first.
            error.add_note(f"The last logged values could not be written either: {second!r}")

    def _attach(self) -> AbstractContextManager[None]:
        callbacks = self.equipment.callbacks
        return attached(self._trainer, self.parts, self.datamodule, callbacks, self._is_borrowed)

    def read(self, path: str | None, weights_only: bool | None) -> Checkpoint | None:
        """Read the checkpoint that this run starts from, on every process."""
        self.ckpt_path = path
        if path is None:
            return None
        checkpoint = read_checkpoint(
            path, "cpu", weights_only is not False, self.equipment.strategy.device_mesh
        )
        return attachments.put_back(checkpoint, path)

    def start_reporting(self) -> None:
        """Start the profiler, and have it, the checkpoint writer and the loggers end with the run."""
        equipment = self.equipment
        for logger in equipment.writing_loggers:
            # The first runs last, for a subclass whose `finalize` leaves the run open.
            self._cleanup.callback(lambda logger: logger._finish_writing(self._status), logger)
            self._cleanup.callback(lambda logger: logger.finalize(self._status), logger)
        self._cleanup.callback(equipment.writer.close)
        equipment.profiler.start(equipment.log_dir, str(equipment.state.fn), equipment.strategy.global_rank)
        self._cleanup.callback(equipment.profiler.stop)

    def open_logs(self) -> None:
        """Claim the log folders on rank 0, and tell the other ranks which they are."""
        equipment, writes = self.equipment, bool(self.equipment.writing_loggers)
        opened = [logger.open() if writes else {} for logger in equipment.loggers]
        for logger, identity in zip(equipment.loggers, equipment.strategy.broadcast(opened), strict=True):
            if not writes:
                logger.follow(identity)
        equipment.profiler.log_dir = equipment.log_dir

    def set_up(
        self, checkpoint: Checkpoint | None, random: randomness.RandomState | None = None
    ) -> randomness.RandomState:
        """Prepare the data and the model. Returns the random streams that `setup` found, or was given."""
        strategy, stage = self.equipment.strategy, self.equipment.state.fn
        for owner in (self.datamodule, self.module):
            if owner is not None and overrides(owner, "prepare_data"):
                if (strategy.local_rank if owner.prepare_data_per_node else strategy.global_rank) == 0:
                    owner.prepare_data()
                strategy.barrier("prepare_data")
        random = strategy.broadcast(random or randomness.capture())
        randomness.restore(random)
        self.hooks.setup(stage)
        with self.equipment.precision.default_type():
            self.module.configure_model()
        self._cleanup.enter_context(self._attach())  # Again, for the submodules that were just made.
        self.equipment.precision.convert_module(self.module)
        strategy.place(self.module)
        self._cleanup.callback(self._release)
        if checkpoint is not None:
            self.checkpointing.load_model(checkpoint, str(self.ckpt_path), stage is Entry.FITTING)
        return random

    def _release(self) -> None:
        if self._status != "failed" and not self._is_borrowed:  # A failed GPU would raise again.
            self.equipment.strategy.release(self.module, self.optimizers)

    def log_hyperparameters(self) -> None:
        """Give the loggers the module's and the DataModule's hyperparameters."""
        equipment = self.equipment
        if not equipment.writing_loggers:
            return
        values = logged_hyperparameters(self.datamodule) if self.datamodule else {}
        values |= logged_hyperparameters(self.module)
        for logger in equipment.writing_loggers:
            if values and equipment.logs_hyperparameters:
                logger.log_hyperparams(values)
            if equipment.state.fn is Entry.FITTING:
                logger.log_graph(self.module)

    def has_data(self, name: str) -> bool:
        """Whether loaders were given for a stage, or a hook provides them."""
        return self.loaders.get(name) is not None or bool(self.hooks.of_data(f"{name}_dataloader"))

    def source(self, name: str) -> Source:
        """A stage's loaders. Their workers end with the run."""
        if name not in self.sources:
            is_off = self.parts.settings.data.limits[name] == 0
            if not self.has_data(name) and not (is_off and name == "train"):
                raise ValueError(
                    f"There is no {name} data. Pass a loader or a DataModule to "
                    f"Trainer.{self.equipment.state.fn}, or define {name}_dataloader in the module."
                )
            if is_off and name != "train":
                raise ValueError(
                    f"limit_{name}_batches=0 leaves Trainer.{self.parts.state.fn} nothing to run. Raise it."
                )
            given = self.loaders.get(name)
            get = self.hooks.of_data(f"{name}_dataloader") if given is None else lambda: given
            is_optional = name == "val" and given is None and self.equipment.state.fn is Entry.FITTING
            parts, before = self.parts, self._earlier_sources.pop(name, None)
            self.sources[name] = Source(
                name, get, parts.settings.data, parts.progress, parts.strategy, before, is_optional
            )
            self._cleanup.callback(self.sources[name].close)
        return self.sources[name]

    def step(self, stage: Stage) -> Step:
        """The module's step for a stage, checked."""
        name = stage.step_name
        has_default = stage is Stage.PREDICTING and overrides(self.module, "forward")
        if not overrides(self.module, name) and not has_default:
            raise TypeError(
                f"Trainer.{self.equipment.state.fn} needs {type(self.module).__name__}.{name}. "
                f"Define it as {name}(self, batch, batch_idx)."
            )
        return Step(name, getattr(self.module, name))

    def runner(self, stage: Stage, updates: Updates, several_loaders: bool = False) -> BatchRunner:
        """What runs a stage's batches."""
        parts, step = self.parts, self.step(stage)
        call = step.bind(several_loaders)
        if self.equipment.compiled is None:
            call = call.in_precision(parts)
        else:
            call, updates = self.equipment.compiled(call, updates, stage, parts)
        kind = BatchRunner if parts.strategy.world_size == 1 else SharedBatchRunner
        return kind(parts, self.control, self.last_batch, stage, call, updates, "hiddens" in step.names)

    def evaluation(self, stage: Stage) -> EvaluationLoop:
        """The loop of an evaluation stage, with its loaders made."""
        source = self.source(stage.data_name)
        runner = self.runner(stage, Updates(), several_loaders=len(source.load()) > 1)
        loop = self.evaluations[stage] = EvaluationLoop(self.parts, self.control, stage, source, runner)
        return loop

    def tear_down(self) -> None:
        """End a run that met no exception."""
        for source in self.sources.values():
            source.close()
        self.equipment.writer.wait()
        self.equipment.strategy.barrier("the last checkpoint")
        self.equipment.state.stage = None
        if self.equipment.state.fn is Entry.FITTING:
            self.hooks.on_fit_end()
        self.hooks.teardown(self.equipment.state.fn)

    def _save_point(self) -> None:
        """The run is between two actions, and stops or was asked to save. Only a fit has anything to."""

    def _may_still_log(self) -> bool:
        """Whether a part of the run that could log a new name has yet to run."""
        return False

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the evaluation stage that is running."""
        loop = self.evaluations.get(self.equipment.state.stage or Stage.TRAINING)
        return loop.epoch if loop else None
