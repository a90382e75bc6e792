"""What `EarlyStopping` and `ModelCheckpoint` share: the moment at which they look at their monitor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.core.callback import Callback, called_by_overrides
from treadle.core.hooks import overrides
from treadle.state import TrainerFn

if TYPE_CHECKING:
    from treadle import Module, Trainer


class MonitoringCallback(Callback):
    """A callback that acts on logged values after each validation or training epoch.

    It normally does so in `on_monitor`, when the values are final. Subclasses that were written for
    Lightning override `on_validation_end` or `on_train_epoch_end`, to hold the callback back or to add
    to it. Then it acts only when the override calls `super()`, and has acted when that returns.
    """

    _epoch_end_runs_last = True  # After the module, which may log the monitor in its own hook.

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Act, unless a subclass has taken over Lightning's hook for this moment."""
        if not overrides(self, "on_validation_end" if trainer.validating else "on_train_epoch_end"):
            self._on_final_metrics(trainer, trainer.validating, is_in_override=False)

    @called_by_overrides
    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Act on a validation within `fit`."""
        if (
            trainer.state.fn is TrainerFn.FITTING
            and not trainer.sanity_checking
            and trainer.stop_reason is None
        ):
            self._on_final_metrics(trainer, after_validation=True, is_in_override=True)

    @called_by_overrides
    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Act on a training epoch."""
        self._on_final_metrics(trainer, after_validation=False, is_in_override=True)

    def _on_final_metrics(self, trainer: Trainer, after_validation: bool, is_in_override: bool) -> None:
        raise NotImplementedError


def acts_at_epoch_end(trainer: Trainer, choice: bool | None) -> bool:
    """Whether a callback acts after each training epoch, as opposed to after each validation.

    Unless the user has made that `choice`, it is the epoch, except where validation has its own schedule.
    """
    if choice is not None:
        return choice
    interval = trainer.val_check_interval  # The integer 1 means every batch.
    is_once_an_epoch = trainer.check_val_every_n_epoch == 1 and isinstance(interval, float) and interval == 1
    return is_once_an_epoch or not any(trainer.num_val_batches)


def alias_of(name: str) -> Any:
    """A second name for an attribute: the private one by which subclasses of Lightning's class know it."""
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))
