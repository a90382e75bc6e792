"""The parts of a run that its loops and its optimization work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from .distributed.strategy import Strategy
from .hooks import Hooks
from .metrics.logbook import Logbook
from .module import Module
from .precision import Precision
from .profilers import Profiler
from .settings import Settings
from .state import Progress, TrainerState

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Parts:
    """What the Trainer has assembled for one call of `fit`, `validate`, `test` or `predict`."""

    module: Module
    hooks: Hooks
    book: Logbook
    settings: Settings
    state: TrainerState
    progress: Progress
    strategy: Strategy
    precision: Precision
    profiler: Profiler | None

    def profiled(self, name: str, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, timed under `name` if there is a profiler, and otherwise as it is."""
        return self.profiler.wrap(name, function) if self.profiler else function
