"""What all entry points do to set a run up, and to clean up however it ends."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from types import TracebackType
from typing import Any, Self

import torch

from .. import randomness
from ..callback import Callback
from ..checkpoint import Checkpoint, Checkpointing
from ..data.source import Source
from ..datamodule import DataModule
from ..distributed.environment import given_seat
from ..hooks import Hooks, overrides
from ..hyperparameters import logged_hyperparameters
from ..loops.batches import BatchRunner
from ..loops.control import Control
from ..loops.epoch import HOOK_NAMES, Epoch
from ..loops.evaluation import EvaluationLoop
from ..loops.last_batch import LastBatch
from ..loops.steps import Step
from ..metrics.logbook import Logbook
from ..metrics.stateful import is_metric
from ..module import Module
from ..notices import throttled_warnings
from ..optimization.base import Updates
from ..parts import Parts
from ..profilers import Profiler
from ..settings import TorchSettings
from ..state import Entry, Stage
from ..storage import files
from ..storage.reading import read_checkpoint
from .equipment import Equipment
from .finding import find_checkpoint

DATA_NAMES = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}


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
        self.book = Logbook(module, equipment.progress, equipment.strategy, equipment.write)
        self.parts = Parts(
            module, self.hooks, self.book, equipment.settings, equipment.state, equipment.progress,
            equipment.strategy, equipment.precision, profiler,
        )  # fmt: skip
        self.control = Control(self.parts)
        self.checkpointing = Checkpointing(self.parts, datamodule, equipment.callbacks, equipment.loggers)
        self.last_batch = LastBatch()
        self.sources: dict[str, Source] = {}
        self._earlier_sources: dict[str, Source] = {}  # Of the fit that this one continues.
        self.evaluations: dict[Stage, EvaluationLoop] = {}
        self.optimizers: Sequence[torch.optim.Optimizer] = ()
        self.ckpt_path: str | None = None
        self.continues_last = False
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
            cleanup.enter_context(_torch_switches(self.equipment.settings.torch))
            cleanup.enter_context(self._attached())
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is not None:
                self._status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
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

    def _attached(self) -> ExitStack:
        """Let the module, its submodules and the callbacks reach the Trainer and log."""
        equipment, undo = self.equipment, ExitStack()
        undo_trainer = (
            undo if self._is_borrowed else ExitStack()
        )  # Otherwise it stays, for use after the run.
        for module in self.module.modules():
            if isinstance(module, Module):
                _set(undo, module, "_record", self.book.tape.record)
                _set(undo_trainer, module, "_trainer", self._trainer)
            elif is_metric(module) and equipment.strategy.world_size == 1:
                _set(undo, module, "distributed_available_fn", bool)  # A job may be around this process.
        for callback, name in product(equipment.callbacks, ("log", "log_dict")):
            if getattr(type(callback), name) is getattr(Callback, name):
                _set(undo, callback, name, getattr(self.module, name))
        if self.datamodule is not None:
            _set(undo_trainer, self.datamodule, "trainer", self._trainer)
        undo.callback(setattr, equipment.state, "stage", None)
        return undo

    def read(self, ckpt_path: files.PathLike | None, weights_only: bool | None) -> Checkpoint | None:
        """The checkpoint that `ckpt_path` means. The first process finds it, and all read it."""
        if ckpt_path is None:
            return None
        strategy = self.equipment.strategy
        found = find_checkpoint(ckpt_path, self.equipment) if strategy.is_global_zero else None
        self.ckpt_path = strategy.broadcast(found)
        if self.ckpt_path is None:
            return None
        self.continues_last = ckpt_path == "last"
        return read_checkpoint(self.ckpt_path, "cpu", weights_only is not False, strategy.device_mesh)

    def open_logs(self) -> None:
        """Claim the log folders, and start the profiler."""
        equipment, strategy = self.equipment, self.equipment.strategy
        writes = bool(equipment.writing_loggers)
        identities = strategy.broadcast([logger.open() if writes else {} for logger in equipment.loggers])
        for logger, identity in zip(equipment.loggers, identities, strict=True):
            if writes:
                self._cleanup.callback(lambda logger: logger.finalize(self._status), logger)
            else:
                logger.follow(identity)
        self._cleanup.callback(equipment.writer.close)
        equipment.profiler.start(equipment.log_dir, str(equipment.state.fn), strategy.global_rank)
        self._cleanup.callback(equipment.profiler.stop)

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
        self._cleanup.enter_context(self._attached())  # Again, for the submodules that were just made.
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
            if not self.has_data(name):
                raise ValueError(
                    f"There is no {name} data. Pass a loader or a DataModule to "
                    f"Trainer.{self.equipment.state.fn}, or define {name}_dataloader in the module."
                )
            if self.parts.settings.data.limits[name] == 0:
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
        name = "training_step" if stage is Stage.TRAINING else f"{HOOK_NAMES[stage]}_step"
        has_default = stage is Stage.PREDICTING and overrides(self.module, "forward")
        if not overrides(self.module, name) and not has_default:
            raise TypeError(
                f"Trainer.{self.equipment.state.fn} needs {type(self.module).__name__}.{name}. "
                f"Define it as {name}(self, batch, batch_idx)."
            )
        return Step(name, getattr(self.module, name))

    def runner(
        self, stage: Stage, step: Step, updates: Updates, several_loaders: bool = False
    ) -> BatchRunner:
        """What runs a stage's batches."""
        runner = BatchRunner(self.parts, self.control, self.last_batch, stage, step, updates)
        call = step.bind(several_loaders)
        if self.equipment.use_compiled is not None:
            self.equipment.use_compiled(runner, call, stage, self.parts)
        else:
            runner.use(call)
        return runner

    def evaluation(self, stage: Stage) -> EvaluationLoop:
        """The loop of an evaluation stage, with its loaders made."""
        source = self.source(DATA_NAMES[HOOK_NAMES[stage]])
        runner = self.runner(stage, self.step(stage), Updates(), several_loaders=len(source.load()) > 1)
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

    @property
    def running_epoch(self) -> Epoch | None:
        """The epoch of the evaluation stage that is running."""
        loop = self.evaluations.get(self.equipment.state.stage or Stage.TRAINING)
        return loop.epoch if loop else None


def _set(undo: ExitStack, owner: object, name: str, value: object) -> None:
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.update, {name: attributes[name]})
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


@contextmanager
def _torch_switches(settings: TorchSettings) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if settings.detect_anomaly:
            undo.enter_context(torch.autograd.set_detect_anomaly(True))
        if settings.deterministic is not None:
            before = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, before, warn_only=warn_only)
            torch.use_deterministic_algorithms(
                bool(settings.deterministic), warn_only=settings.deterministic == "warn"
            )
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        if settings.benchmark is not None or settings.deterministic:
            cudnn.benchmark = bool(settings.benchmark)
        yield
