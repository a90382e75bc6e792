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

    The Trainer calls `open`, then the logging methods, then `finalize`, on the first process. On
    the others it calls `follow`.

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
    _follows = False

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
        """A run starts. Returns what the other processes' `follow` needs."""
        return {}

    def follow(self, identity: dict[str, Any]) -> None:
        """Name the same run as the first process, whose `open` returned `identity`, and write nothing."""
        self._follows = True

    def hand_over(self) -> None:
        """This process is about to start several, which run the script again and log in its place."""

    def log_graph(self, model: Module, input_array: Any = None) -> None:
        """Record the model's graph, if the back end can show one."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """A `ModelCheckpoint` has begun a save. The file is there by `finalize`."""

    def save(self) -> None:
        """Write out what is held back."""

    def finalize(self, status: str) -> None:
        """A run ends, as `"success"`, `"failed"` or `"interrupted"`. Another may follow."""
        self.save()

    def _finish_writing(self, status: str) -> None:
        """Wait for background writes. The Trainer calls it after `finalize`, which a subclass may skip."""

    def state_dict(self) -> dict[str, Any]:
        """Where the log stands, in plain types, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before `open`: go back to where the log stood at `state_dict`, and continue it."""

    @property
    def _writes(self) -> bool:
        return not self._follows and is_rank_zero()  # A script may log before any run has begun.


class Silent:
    """The `experiment` of every process but the first: it takes any call and does nothing."""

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
