"""What a Trainer works with: the module, callbacks, loggers, optimizers, data and processes."""

from typing import Any

import torch
from torch.optim import Optimizer

from treadle.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from treadle.loggers import Logger

from ..callback import Callback
from ..datamodule import DataModule
from ..distributed.strategy import Strategy
from ..module import Module
from ..optimization.base import Optimization
from ..optimization.configuration import SchedulerConfig
from ..profilers import Profiler
from .base import Base


class PartsView(Base):
    """The Trainer's parts. Those that belong to a run are the latest run's."""

    @property
    def module(self) -> Module:
        """The module of the latest run."""
        return self._started().module

    model = lightning_module = module

    @property
    def datamodule(self) -> DataModule | None:
        """The DataModule of the latest run."""
        return self._run.datamodule if self._run else None

    @property
    def callbacks(self) -> list[Callback]:
        """All callbacks, in the order in which they are called."""
        return self._equipment.callbacks

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        """The `ModelCheckpoint` callbacks."""
        return [callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)]

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        """The first `ModelCheckpoint`."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping`."""
        return next((callback for callback in self.callbacks if isinstance(callback, EarlyStopping)), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The progress bar."""
        return next((callback for callback in self.callbacks if isinstance(callback, ProgressBar)), None)

    @property
    def loggers(self) -> list[Logger]:
        """All loggers."""
        return self._equipment.loggers

    @property
    def logger(self) -> Logger | None:
        """The first logger."""
        return next(iter(self.loggers), None)

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else `default_root_dir`."""
        return self._equipment.log_dir

    @property
    def default_root_dir(self) -> str:
        """Where logs and checkpoints go by default."""
        return self._equipment.root_dir

    @property
    def profiler(self) -> Profiler:
        """The profiler, which by default measures nothing."""
        return self._equipment.profiler

    @property
    def precision(self) -> str:
        """The precision's full name, such as `"32-true"`."""
        return self._equipment.precision.name

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The loss scaler of `"16-mixed"`."""
        return self._equipment.precision.scaler

    @property
    def optimization(self) -> Optimization:
        """What a module's `manual_backward`, `clip_gradients` and `toggle_optimizer` go through."""
        if self._fit is None or self._fit.optimization is None:
            raise RuntimeError("There are no optimizers until fit has called configure_optimizers.")
        return self._fit.optimization

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of the latest fit."""
        return self._fit.optimization.configuration.optimizers if self._fit and self._fit.optimization else []

    @property
    def lr_scheduler_configs(self) -> list[SchedulerConfig]:
        """The schedulers of the latest fit, each with its interval and monitor."""
        return self._fit.optimization.configuration.schedulers if self._fit and self._fit.optimization else []

    # Data.

    @property
    def train_dataloader(self) -> Any:
        """The training loader or loaders, once they have been made."""
        return self._loaders("train")

    @property
    def val_dataloaders(self) -> Any:
        """The validation loader or loaders, once they have been made."""
        return self._loaders("val")

    @property
    def test_dataloaders(self) -> Any:
        """The test loader or loaders, once they have been made."""
        return self._loaders("test")

    @property
    def predict_dataloaders(self) -> Any:
        """The prediction loader or loaders, once they have been made."""
        return self._loaders("predict")

    @property
    def num_training_batches(self) -> int | float:
        """The batches in a training epoch, or infinity if that is not known."""
        return next((feed.length for feed in self._feeds("train")), float("inf"))

    @property
    def num_val_batches(self) -> list[int | float]:
        """The batches of each validation loader."""
        return [feed.length for feed in self._feeds("val")]

    @property
    def num_sanity_val_batches(self) -> list[int | float]:
        """The batches of each validation loader in the sanity check."""
        return [
            min(length, self._equipment.settings.validation.sanity_batches) for length in self.num_val_batches
        ]

    @property
    def num_test_batches(self) -> list[int | float]:
        """The batches of each test loader."""
        return [feed.length for feed in self._feeds("test")]

    @property
    def num_predict_batches(self) -> list[int | float]:
        """The batches of each prediction loader."""
        return [feed.length for feed in self._feeds("predict")]

    # Processes.

    @property
    def strategy(self) -> Strategy:
        """The device (`root_device`), and the collectives `barrier`, `broadcast` and `gather_objects`."""
        return self._equipment.strategy

    @property
    def global_rank(self) -> int:
        """This process's number among all."""
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number."""
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return self.strategy.world_size

    @property
    def num_nodes(self) -> int:
        """The number of machines."""
        return self.strategy.num_nodes

    @property
    def num_devices(self) -> int:
        """The number of processes on each machine."""
        return self.world_size // self.num_nodes

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first process."""
        return self.strategy.is_global_zero

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on each machine's first process only."""
        if self.local_rank == 0:
            print(*args, **kwargs)
