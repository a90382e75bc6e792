"""The objects that one call of `fit`, `validate`, `test` or `predict` works with."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from treadle.loggers import Logger

from .checkpoint.storage.writer import CheckpointWriter
from .core.callback import Callback
from .core.datamodule import DataModule
from .core.hooks import Hooks
from .core.module import Module
from .distributed.strategy import Strategy
from .metrics.tracker import MetricTracker
from .profilers import Profiler
from .results.curves import Curves
from .results.kept_fields import KeptFields
from .settings import Settings
from .state import Progress, Stage, TrainerState
from .timing import Stopwatch
from .utils.heap import HeapKeeper

if TYPE_CHECKING:
    from .autotune import Autotuner
    from .checkpoint.resume.start_hooks import StartHooks
    from .data.stage_loaders import StageLoaders
    from .loops.rank_state import RankState
    from .loops.steps import Call
    from .optimization.base import Optimization, Updates
    from .optimization.config import OptimizerConfig
    from .optimization.precision import Precision
    from .rng import RNGState
    from .trainer import Trainer

    CompileStep = Callable[[Call, Updates, Stage, "RunContext"], tuple[Call, Updates]]

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True, kw_only=True)
class RunContext:
    """What the loops, the optimization and checkpointing share. The Trainer builds one for each run."""

    # What the entry point was given.
    module: Module
    datamodule: DataModule | None
    given_loaders: dict[str, Any]
    """The loaders that were passed as arguments, by "train", "val", "test" or "predict"."""

    # The Trainer's own objects, which outlive the run.
    trainer: Trainer
    callbacks: list[Callback]
    loggers: list[Logger]
    settings: Settings
    state: TrainerState
    progress: Progress
    strategy: Strategy
    precision: Precision
    profiler: Profiler
    writer: CheckpointWriter
    root_dir: str
    fast_dev_run: bool
    """Whether the run only tries a few batches, so that loggers and checkpoints write nothing."""
    logs_hyperparameters: bool
    compile_step: CompileStep | None
    """Compiles a stage's step, if the Trainer was given `compile`. An `Autotuner` replaces it."""
    kept_fields: KeptFields | None = None
    """Picks the fields of each output, if `keep_outputs` is a list."""

    # Made with the context.
    is_profiled: bool = field(init=False)
    """False for the base `Profiler`, which measures nothing and is therefore never called."""
    hooks: Hooks = field(init=False)
    metric_tracker: MetricTracker = field(init=False)
    callbacks_by_key: dict[str, Callback] = field(init=False)
    """The callbacks under their `state_key`. A second one with the same key gets `#1` added, and so on."""
    curves: Curves = field(default_factory=Curves)
    heap: HeapKeeper = field(default_factory=HeapKeeper)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    # Filled in by `Run` as it sets up.
    ckpt_path: str | None = None
    setup_rng_state: RNGState | None = None
    """The RNG state with which `setup` is called."""
    stage_loaders: dict[str, StageLoaders] = field(default_factory=dict)

    # Filled in by `FitRun`, and so only in a fit.
    continues_last: bool = False
    """Whether the fit continues the run that wrote `ckpt_path`, as opposed to forking it."""
    optimization: Optimization | None = None
    start_hooks: StartHooks | None = None
    rank_state: RankState | None = None
    autotuner: Autotuner | None = None

    def __post_init__(self) -> None:
        self.is_profiled = type(self.profiler) is not Profiler
        profiler = self.profiler if self.is_profiled else None
        self.hooks = Hooks(self.trainer, self.module, self.datamodule, self.callbacks, profiler)
        self.metric_tracker = MetricTracker(self.module, self.progress, self.strategy, self.log_metrics)
        self.callbacks_by_key = {}
        keys = [callback.state_key for callback in self.callbacks]
        for index, (key, callback) in enumerate(zip(keys, self.callbacks, strict=True)):
            repeats = keys[:index].count(key)
            self.callbacks_by_key[f"{key}#{repeats}" if repeats else key] = callback

    @property
    def optimizer_config(self) -> OptimizerConfig:
        """The fit's optimizers and schedulers. They exist once `configure_optimizers` has run."""
        assert self.optimization is not None
        return self.optimization.config

    @property
    def log_dir(self) -> str:
        """The run's log folder."""
        return log_dir_of([] if self.fast_dev_run else self.loggers, self.root_dir)

    @property
    def writing_loggers(self) -> list[Logger]:
        """The loggers that this rank writes to: all of them on rank 0, and none elsewhere."""
        return self.loggers if self.strategy.is_global_zero and not self.fast_dev_run else []

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a point to the curves, and hand it to every logger on rank 0."""
        self.curves.add(metrics, step)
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
