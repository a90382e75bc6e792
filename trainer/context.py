"""The objects that one call of `fit`, `validate`, `test` or `predict` works with."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from treadle.loggers import Logger

from .checkpoint.storage.writer import Writer
from .core.callback import Callback
from .core.datamodule import DataModule
from .core.hooks import Hooks
from .core.module import Module
from .distributed.strategy import Strategy
from .metrics.tracker import MetricTracker
from .profilers import Profiler
from .settings import Settings
from .state import Progress, Stage, TrainerState

if TYPE_CHECKING:
    from .loops.steps import Call
    from .optimization.base import Updates
    from .optimization.precision import Precision
    from .trainer import Trainer

    CompileStep = Callable[[Call, Updates, Stage, "RunContext"], tuple[Call, Updates]]

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True, kw_only=True)
class RunContext:
    """What the loops, the optimization and checkpointing share. The Trainer builds one for each run.

    Only the module, the DataModule, `hooks` and `metric_tracker` belong to this run alone. The rest are
    the Trainer's own objects, which outlive it.
    """

    trainer: Trainer
    module: Module
    datamodule: DataModule | None
    callbacks: list[Callback]
    loggers: list[Logger]
    settings: Settings
    state: TrainerState
    progress: Progress
    strategy: Strategy
    precision: Precision
    profiler: Profiler
    writer: Writer
    root_dir: str
    fast_dev_run: bool
    """Whether the run only tries a few batches, so that loggers and checkpoints write nothing."""
    logs_hyperparameters: bool
    compile_step: CompileStep | None
    """Compiles a stage's step, if the Trainer was given `compile`."""
    is_profiled: bool = field(init=False)
    """False for the base `Profiler`, which measures nothing and is therefore never called."""
    hooks: Hooks = field(init=False)
    metric_tracker: MetricTracker = field(init=False)

    def __post_init__(self) -> None:
        self.is_profiled = type(self.profiler) is not Profiler
        profiler = self.profiler if self.is_profiled else None
        self.hooks = Hooks(self.trainer, self.module, self.datamodule, self.callbacks, profiler)
        self.metric_tracker = MetricTracker(self.module, self.progress, self.strategy, self.log_metrics)

    @property
    def log_dir(self) -> str:
        """The run's log folder."""
        return log_dir_of([] if self.fast_dev_run else self.loggers, self.root_dir)

    @property
    def writing_loggers(self) -> list[Logger]:
        """The loggers that this process writes to: all of them on rank 0, and none elsewhere."""
        return self.loggers if self.strategy.is_global_zero and not self.fast_dev_run else []

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Hand a point to every logger, on rank 0."""
        for logger in self.writing_loggers:
            logger.log_metrics(dict(metrics), step)

    def profiled(self, name: str, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, timed under `name` if there is a profiler, and otherwise as it is."""
        return self.profiler.wrap(name, function) if self.is_profiled else function


def log_dir_of(loggers: Sequence[Logger], root_dir: str) -> str:
    """The folder of the first logger that has one, or else one named after the first logger's run."""
    if not loggers:
        return root_dir
    for logger in loggers:
        if logger.log_dir:
            return logger.log_dir
    first = loggers[0]
    version = first.version if isinstance(first.version, str) else f"version_{first.version}"
    return os.path.join(first.save_dir or root_dir, str(first.name), version)
