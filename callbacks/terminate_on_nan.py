"""End a run whose loss is no longer a number."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treadle.accelerator import Event, accelerator_for, copy_to_host
from treadle.core.callback import Callback
from treadle.utils.messages import warn

if TYPE_CHECKING:
    from treadle import Module, Trainer


class TerminateOnNaN(Callback):
    """Calls `trainer.terminate()` after a batch in which a loss was NaN or infinite.

    It sees every loss that reaches a backward pass: of each split and optimizer, and in manual mode.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._arrived: Event | None = None

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Send the loss to the host. It is read later, when the device has other work in its queue."""
        self._losses.append(copy_to_host(loss.detach()))
        self._arrived = accelerator_for(loss.device).record_event()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Read the batch's losses, and stop the run if one is not finite."""
        if self._arrived is not None:
            self._arrived.synchronize()
        values = [loss.item() if loss.ndim == 0 else loss.sum().item() for loss in self._losses]
        self._losses, self._arrived = [], None
        if not math.isfinite(total := sum(values)):
            warn(f"Terminating: the loss is {total} in batch {batch_idx} of epoch {trainer.current_epoch}.")
            trainer.terminate()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Drop the losses of the batch that failed, so that they do not end the next `fit`."""
        self._losses, self._arrived = [], None
