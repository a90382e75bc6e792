"""What hooks and callbacks can read of a Trainer, and ask of it."""

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from treadle.loggers import Logger

from .callback import Callback
from .data.feed import Feed
from .data.source import Source
from .datamodule import DataModule
from .distributed.strategy import Strategy
from .metrics.logbook import Reading
from .module import Module
from .optimization.base import Optimization
from .optimization.configuration import SchedulerConfig
from .porting import missing_attribute
from .profilers import Profiler
from .results import BatchResult
from .runs.equipment import Equipment
from .runs.fit import FitRun
from .runs.run import Run
from .settings import check_count
from .state import Request, Stage, StopReason, TrainerState

T = TypeVar("T")


class _Setting(Generic[T]):
    """One of the constructor's arguments, with its default filled in, to be read."""

    def __init__(self, path: str, key: str | None = None) -> None:
        self._read, self._key = attrgetter(f"_equipment.settings.{path}"), key

    def __get__(self, trainer: object, owner: type) -> T:
        found: Any = self if trainer is None else self._read(trainer)
        return found[self._key] if trainer is not None and self._key else found  # type: ignore[no-any-return]

    def __set__(self, trainer: object, value: T) -> None:
        raise AttributeError("This setting is fixed once the Trainer is built. Pass it to the constructor.")


class TrainerView:
    """The Trainer's state and requests. `Trainer` adds the constructor and the entry points."""

    _equipment: Equipment
    _run: Run | None = None  # The latest, which may still be under way.
    _fit: FitRun | None = None

    min_epochs = _Setting[int | None]("limits.min_epochs")
    min_steps = _Setting[int | None]("limits.min_steps")
    val_check_interval = _Setting[int | float]("validation.interval")
    check_val_every_n_epoch = _Setting[int | None]("validation.every_n_epochs")
    num_sanity_val_steps = _Setting[int | float]("validation.sanity_batches")
    log_every_n_steps = _Setting[int]("outputs.log_every_n_steps")
    gradient_clip_val = _Setting[float | None]("updates.clip_value")
    gradient_clip_algorithm = _Setting[str | None]("updates.clip_algorithm")
    limit_train_batches = _Setting[int | float]("data.limits", "train")
    limit_val_batches = _Setting[int | float]("data.limits", "val")
    limit_test_batches = _Setting[int | float]("data.limits", "test")
    limit_predict_batches = _Setting[int | float]("data.limits", "predict")
    overfit_batches = _Setting[int | float]("data.overfit")
    reload_dataloaders_every_n_epochs = _Setting[int]("data.reload_every")

    # Requests. Each takes effect at the next place between batches, on all processes.

    def terminate(self) -> None:
        """End the run: no further step, validation or epoch-end hook. A fit can be resumed exactly."""
        self.state.requests |= Request.TERMINATE

    def terminate_epoch(self) -> None:
        """Skip the rest of the running stage's epoch, which then ends as usual, with `complete=False`."""
        self.state.requests |= Request.END_EPOCH

    def time_is_up(self) -> None:
        """Stop the fit as `max_time` would."""
        self.state.time_is_up = True

    def request_save_point(self) -> None:
        """Have `Callback.on_save_point` run."""
        self.state.requests |= Request.SAVE

    @property
    def should_stop(self) -> bool:
        """Set this to stop the fit early, once `min_epochs` and `min_steps` are met."""
        return self.state.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.state.should_stop = bool(value)

    # Where the run is.

    @property
    def state(self) -> TrainerState:
        """The entry point (`fn`) and the `stage` that are running."""
        return self._equipment.state

    @property
    def current_epoch(self) -> int:
        """The epoch that is running, counted from 0; after a fit, the number of epochs that it finished."""
        return self._equipment.progress.epoch

    @property
    def global_step(self) -> int:
        """The accumulation windows that have finished, whatever the number of optimizers or splits."""
        return self._equipment.progress.global_step

    @property
    def batches_done(self) -> int:
        """The batches that the running stage has finished in this epoch, over all of its loaders."""
        epoch = self._run and self._run.running_epoch
        return epoch.batches_done if epoch else 0

    @property
    def is_last_batch(self) -> bool:
        """Whether the training batch that is running is known to be its epoch's last."""
        feeds = self._feeds("train")
        return bool(feeds) and self._equipment.progress.batch_idx == feeds[0].last_position

    @property
    def training(self) -> bool:
        """Whether training is the running stage."""
        return self.state.stage is Stage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        """Whether the sanity check is the running stage."""
        return self.state.stage is Stage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        """Whether validation is the running stage."""
        return self.state.stage is Stage.VALIDATING

    @property
    def testing(self) -> bool:
        """Whether testing is the running stage."""
        return self.state.stage is Stage.TESTING

    @property
    def predicting(self) -> bool:
        """Whether prediction is the running stage."""
        return self.state.stage is Stage.PREDICTING

    @property
    def evaluating(self) -> bool:
        """Whether validation or testing is the running stage."""
        return self.validating or self.testing

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the run is stopping or has stopped; `None` until then."""
        return self.state.stop_reason

    @property
    def interrupted(self) -> bool:
        """Whether an exception or a signal ended the latest run."""
        return self.state.interrupted or bool(self.state.signal)

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest run loaded."""
        return self._run.ckpt_path if self._run else None

    @property
    def continues_last(self) -> bool:
        """Whether that file was found by `ckpt_path="last"`."""
        return self._run is not None and self._run.continues_last

    # What has been logged and collected.

    @property
    def last_batch(self) -> BatchResult[Any]:
        """The steps of the batch that ran last, in any stage."""
        return self._started().last_batch.result()

    @property
    def last_batch_size(self) -> int:
        """The number of samples in that batch."""
        return self._started().last_batch.size

    @property
    def last_batch_indices(self) -> Any:
        """That batch's indices in the dataset, if it came from a map-style DataLoader."""
        return self._started().last_batch.indices

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest value of everything that has been logged."""
        return _as_tensors(self._run.book.latest() if self._run else {})

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest values that the loggers were given."""
        return _as_tensors(self._run.book.logged if self._run else {})

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values logged with `prog_bar=True` that have reached the host."""
        return self._run.book.for_bar() if self._run else {}

    def monitor(self, name: str, strict: bool = True) -> Reading | None:
        """The latest value of `name` that is fit to act on, or `None` while it may yet come.

        Once it cannot, `strict` raises an error that lists the names that were logged.
        """
        return self._started().book.monitor(name, strict)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Write a point straight to the loggers, at `global_step`."""
        self._equipment.write(metrics, self.global_step)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on each machine's first process only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    # Settings.

    @property
    def max_epochs(self) -> int:
        """The limit on epochs, or -1. Raise it and call `fit` again to train on."""
        return self._equipment.settings.limits.max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int) -> None:
        check_count("max_epochs", value, -1)
        self._equipment.settings.limits.max_epochs = value

    @property
    def max_steps(self) -> int:
        """The limit on `global_step`, or -1. Raise it and call `fit` again to train on."""
        return self._equipment.settings.limits.max_steps

    @max_steps.setter
    def max_steps(self, value: int) -> None:
        check_count("max_steps", value, -1)
        self._equipment.settings.limits.max_steps = value

    @property
    def accumulate_grad_batches(self) -> int:
        """The batches in an accumulation window. It can be changed during a fit."""
        return self._equipment.settings.updates.accumulate

    @accumulate_grad_batches.setter
    def accumulate_grad_batches(self, value: int) -> None:
        check_count("accumulate_grad_batches", value, 1)
        self._equipment.settings.updates.accumulate = value

    @property
    def fast_dev_run(self) -> bool:
        """Whether this Trainer only tries a few batches, and writes nothing."""
        return self._equipment.is_dry

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The `global_step` at which the limits will stop the fit, or infinity. For `OneCycleLR`, say."""
        if self._fit is None:
            raise RuntimeError("estimated_stepping_batches needs the data. Read it in configure_optimizers.")
        return self._fit.estimated_steps()

    # Parts.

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

    if not TYPE_CHECKING:  # So that a type checker still catches a misspelt name.

        def __getattr__(self, name):
            if hasattr(type(self), name):  # A property raised AttributeError: let it show.
                return object.__getattribute__(self, name)
            raise missing_attribute("Trainer", name, dir(type(self)))

    def _started(self) -> Run:
        if self._run is None:
            raise RuntimeError("This Trainer has not run yet. Call fit, validate, test or predict first.")
        return self._run

    def _source(self, name: str) -> Source | None:
        return next(
            (run.sources[name] for run in (self._run, self._fit) if run and name in run.sources), None
        )

    def _feeds(self, name: str) -> list[Feed]:
        return source.feeds if (source := self._source(name)) else []

    def _loaders(self, name: str) -> Any:
        return source.loaders if (source := self._source(name)) else None


def _as_tensors(values: Mapping[str, float]) -> dict[str, Tensor]:
    return {
        name: torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu"
        )
        for name, value in values.items()
    }
