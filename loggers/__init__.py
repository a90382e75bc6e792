"""Loggers, which record a run's metrics and hyperparameters.

`Logger` is the base class. TensorBoard and CSV write to a versioned folder (`folder.py`). W&B and MLflow send
to a service from a background thread (`remote.py`, `sender.py`).
"""

from typing import TYPE_CHECKING, NoReturn

from .csv import CSVLogger
from .logger import Logger
from .mlflow import MLFlowLogger
from .tensorboard import TensorBoardLogger
from .wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        if name in ("CometLogger", "LitLogger", "NeptuneLogger"):
            raise ImportError(
                f"Treadle has no {name}. Subclass treadle.loggers.Logger, which takes four members."
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
