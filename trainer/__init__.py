"""Treadle: a PyTorch trainer with Lightning's interface, typed results and exact resume.

Each name is imported on first use. So `treadle run` and `treadle --help` start without torch, and a script
that runs under `treadle run` can still set torch's environment variables before it imports torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .utils.messages import TreadleWarning as TreadleWarning  # This also sets up the `treadle` logger.

_NAMES_BY_MODULE = {
    "checkpoint.storage.reading": ["CheckpointError"],
    "config": ["CLI", "Experiment", "load_config"],
    "core.callback": ["Callback"],
    "core.datamodule": ["DataModule"],
    "core.module": ["Module"],
    "data": ["CombinedLoader"],
    "metrics.tracker": ["MonitorError"],
    "results": ["BatchResult", "EpochResult", "FitResult", "StepResult"],
    "rng": ["seed_everything"],
    "state": ["Stage", "StopReason"],
    "trainer": ["Trainer"],
    "tuner": ["LearningRateSweep", "Tuner"],
}

if TYPE_CHECKING:
    from .checkpoint.storage.reading import CheckpointError as CheckpointError
    from .config import CLI as CLI
    from .config import Experiment as Experiment
    from .config import load_config as load_config
    from .core.callback import Callback as Callback
    from .core.datamodule import DataModule as DataModule
    from .core.module import Module as Module
    from .data import CombinedLoader as CombinedLoader
    from .metrics.tracker import MonitorError as MonitorError
    from .results import BatchResult as BatchResult
    from .results import EpochResult as EpochResult
    from .results import FitResult as FitResult
    from .results import StepResult as StepResult
    from .rng import seed_everything as seed_everything
    from .state import Stage as Stage
    from .state import StopReason as StopReason
    from .trainer import Trainer as Trainer
    from .tuner import LearningRateSweep as LearningRateSweep
    from .tuner import Tuner as Tuner
else:
    _MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
    __all__ = sorted([*_MODULE_OF, "TreadleWarning"])

    def __getattr__(name):
        if name in _MODULE_OF:
            globals()[name] = getattr(import_module(f"treadle.{_MODULE_OF[name]}"), name)
            return globals()[name]
        if name == "__version__":
            return import_module("importlib.metadata").version("treadle")
        if name.startswith("_"):  # Tools such as `inspect` and `pickle` probe every module for these.
            raise AttributeError(f"treadle has no attribute {name!r}.")
        if name.isidentifier() and find_spec(f"treadle.{name}"):
            return import_module(f"treadle.{name}")
        raise import_module("treadle.porting").missing_import(name, __all__)

    def __dir__():
        return sorted({*globals(), *__all__})
