"""Treadle: a PyTorch trainer with Lightning's interface, typed results and exact resume."""

from typing import TYPE_CHECKING

from .callback import Callback
from .data import CombinedLoader
from .datamodule import DataModule
from .metrics.logbook import MonitorError
from .module import Module
from .notices import TreadleWarning
from .porting import missing_import
from .randomness import seed_everything
from .results import BatchResult, EpochResult, FitResult, StepResult
from .state import Stage, StopReason
from .storage.reading import CheckpointError
from .trainer import Trainer
from .tuner import LearningRateSweep, Tuner

if TYPE_CHECKING:
    from .config import CLI, Experiment, load_config
else:

    def __getattr__(name):
        """What is slow to import is imported only by those who use it."""
        if name in ("CLI", "Experiment", "load_config"):
            from . import config

            return getattr(config, name)
        if name == "__version__":
            from importlib.metadata import version

            return version("treadle")
        raise missing_import(name, __all__)


__all__ = [
    "CLI",
    "BatchResult",
    "Callback",
    "CheckpointError",
    "CombinedLoader",
    "DataModule",
    "EpochResult",
    "Experiment",
    "FitResult",
    "LearningRateSweep",
    "Module",
    "MonitorError",
    "Stage",
    "StepResult",
    "StopReason",
    "Trainer",
    "TreadleWarning",
    "Tuner",
    "load_config",
    "seed_everything",
]
