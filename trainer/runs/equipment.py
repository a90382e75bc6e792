"""What a Trainer keeps from one run to the next."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from treadle.callbacks import EarlyStopping, ModelCheckpoint
from treadle.loggers import Logger

from ..callback import Callback
from ..distributed.strategy import Strategy
from ..loops.steps import Call
from ..optimization.base import Updates
from ..parts import Parts
from ..precision import Precision
from ..profilers import Profiler
from ..settings import Settings
from ..state import Progress, Stage, TrainerState
from ..storage.copying import deep_copy
from ..storage.writer import Writer

# Each callback's state before its first fit. It may serve several Trainers, one after another.
_FIRST_STATES: WeakKeyDictionary[Callback, dict[str, Any]] = WeakKeyDictionary()


@dataclass
class Equipment:
    """The Trainer's settings, and the parts that outlive a run."""

    settings: Settings
    strategy: Strategy
    precision: Precision
    profiler: Profiler
    callbacks: list[Callback]
    loggers: list[Logger]
    root_dir: str
    logs_hyperparameters: bool
    arguments: Mapping[str, Any]  # What the Trainer's constructor was given.
    is_dry: bool  # A `fast_dev_run`, whose loggers write nothing.
    compiled: Callable[[Call, Updates, Stage, Parts], tuple[Call, Updates]] | None = None
    state: TrainerState = field(default_factory=TrainerState)
    progress: Progress = field(default_factory=Progress)
    writer: Writer = field(default_factory=Writer)

    def reset_callbacks(self, is_fresh: bool) -> None:
        """A fit that starts afresh starts with no best score left over from another module's."""
        for callback in [one for one in self.callbacks if isinstance(one, EarlyStopping | ModelCheckpoint)]:
            if callback not in _FIRST_STATES:
                _FIRST_STATES[callback] = deep_copy(callback.state_dict())
            elif is_fresh:
                callback.load_state_dict(deep_copy(_FIRST_STATES[callback]))

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or one named after its run; with no logger, the root."""
        if self.is_dry or not self.loggers:
            return self.root_dir
        if folder := next(filter(None, (logger.log_dir for logger in self.loggers)), None):
            return folder
        first = self.loggers[0]
        version = first.version if isinstance(first.version, str) else f"version_{first.version}"
        return os.path.join(first.save_dir or self.root_dir, str(first.name), version)

    @property
    def writing_loggers(self) -> list[Logger]:
        """The loggers that this process writes to."""
        return self.loggers if self.strategy.is_global_zero and not self.is_dry else []

    def write(self, metrics: Mapping[str, float], step: int) -> None:
        """Hand a point to every logger, on the first process."""
        for logger in self.writing_loggers:
            logger.log_metrics(dict(metrics), step)
