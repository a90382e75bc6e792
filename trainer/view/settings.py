"""The Trainer's settings, with their defaults filled in."""

from operator import attrgetter
from typing import Any, Generic, TypeVar

from ..settings import check_count
from .base import Base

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


class SettingsView(Base):
    """Three can be changed after the Trainer is built: those with setters."""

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
