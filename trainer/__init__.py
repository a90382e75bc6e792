"""Treadle: a PyTorch trainer with Lightning's interface, typed results and exact resume."""

from typing import TYPE_CHECKING

from .checkpoint.storage.reading import CheckpointError
from .core.callback import Callback
from .core.datamodule import DataModule
from .core.module import Module
from .data import CombinedLoader
from .metrics.tracker import MonitorError
from .porting import missing_import
from .results import BatchResult, EpochResult, FitResult, StepResult
from .rng import seed_everything
from .state import Stage, StopReason
from .trainer import Trainer
from .tuner import LearningRateSweep, Tuner
from .utils.messages import TreadleWarning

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
