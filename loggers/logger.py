"""The base class of loggers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from treadle.distributed.environment import is_rank_zero

if TYPE_CHECKING:
    from treadle.core.module import Module

Params = Mapping[str, Any] | Namespace


class Logger(ABC):
    """Records a run's values. Define `name`, `version`, `log_metrics` and `log_hyperparams`.

    On rank 0 the Trainer calls `open`, then the logging methods, then `finalize`. On the other ranks it calls
    only `follow`. A *point* is one call of `log_metrics`: some values at one step.

    Example:
        >>> class Printer(Logger):
        ...     name, version = "printer", 0
        ...
        ...     def log_metrics(self, metrics, step=None):
        ...         print(step, metrics)
        ...
        ...     def log_hyperparams(self, params):
        ...         print(params)
    """

    LOGGER_JOIN_CHAR = "-"
    """What the built-in loggers put between their `prefix` and a metric's name."""
    _is_on_other_rank = False

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The experiment's name."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """What tells this run from the experiment's others."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record one point."""

    @abstractmethod
    def log_hyperparams(self, params: Params) -> None:
        """Record hyperparameters."""

    @property
    def save_dir(self) -> str | None:
        """The folder that holds all experiments, if there is one."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder that holds this experiment's runs, if there is one."""
        return None

    @property
    def log_dir(self) -> str | None:
        """This run's folder, if there is one."""
        return None

    @property
    def group_separator(self) -> str:
        """What separates a group from a name in this back end, as in `DeviceStatsMonitor/cpu_percent`."""
        return "/"

    if TYPE_CHECKING:  # A real property would stop a subclass from assigning `self.experiment`.

        @property
        def experiment(self) -> Any:
            """The back end's own writer or client."""

    def open(self) -> dict[str, Any]:
        """Called on rank 0 when a run starts. Returns what the other ranks need to name the same run."""
        return {}

    def follow(self, identity: dict[str, Any]) -> None:
        """Called on the other ranks with the result of rank 0's `open`. From then on nothing is written."""
        self._is_on_other_rank = True

    def adopt(self, version: int | str | None) -> None:
        """Called in a notebook's process with the version to which the ranks that it forked have logged."""

    def hand_over(self) -> None:
        """Called before the launcher starts the ranks, which run the script again and log in its place."""

    def log_graph(self, model: Module, input_array: Any = None) -> None:
        """Record the model's graph, if the back end can show one."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """A `ModelCheckpoint` has begun a save. The file is there by `finalize`."""

    def save(self) -> None:
        """Flush whatever has been buffered."""

    def finalize(self, status: str) -> None:
        """A run ends, as `"success"`, `"failed"` or `"interrupted"`. Another may follow."""
        self.save()

    def _finish_writing(self, status: str) -> None:
        """Wait for background writes. The Trainer calls it after `finalize`, which a subclass may skip."""

    def state_dict(self) -> dict[str, Any]:
        """Return the log's identity and position in plain types. A checkpoint stores it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `open` on a resume, to continue the log from what `state_dict` returned."""

    @property
    def _should_write(self) -> bool:
        """False on every rank but 0, also before a run, since a script may log before it calls `fit`."""
        return not self._is_on_other_rank and is_rank_zero()


class NoOpExperiment:
    """The `experiment` of every rank but 0: it takes any call and does nothing."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        """Do nothing."""
        return self

    def __getitem__(self, key: Any) -> Self:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


class NullLogger(Logger):
    """Writes nothing. It lets a step use `self.logger.experiment` in the trial runs of a tuner."""

    name = "trial"
    version = 0
    experiment = NoOpExperiment()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Drop the values."""

    def log_hyperparams(self, params: Params) -> None:
        """Drop the hyperparameters."""
