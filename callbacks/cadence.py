"""When the callbacks that follow a monitor look at it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle import Trainer


def is_turn(trainer: Trainer, at_epoch_end: bool | None) -> bool:
    """Whether this call of `on_monitor` is of the kind asked for: an epoch's end, or a validation's.

    By default that is the epoch's end, unless validation has a schedule of its own.
    """
    if at_epoch_end is None:
        interval = trainer.val_check_interval  # The integer 1 means every batch.
        is_once = trainer.check_val_every_n_epoch == 1 and isinstance(interval, float) and interval == 1
        at_epoch_end = is_once or not any(trainer.num_val_batches)
    return trainer.validating != at_epoch_end
