"""Change the number of accumulated batches from epoch to epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.core.callback import Callback
from treadle.utils.errors import bad_input

if TYPE_CHECKING:
    from treadle import Module, Trainer


class GradientAccumulationScheduler(Callback):
    """Sets `trainer.accumulate_grad_batches` at the start of each epoch.

    Args:
        scheduling: The number of batches per update, by the epoch (from 0) at which it begins to
            hold. Before the first entry it is 1. `{4: 2, 8: 4}` doubles the batch twice.
    """

    def __init__(self, scheduling: dict[int, int]) -> None:
        valid = (
            isinstance(e, int) and isinstance(n, int) and e >= 0 and n >= 1 for e, n in scheduling.items()
        )
        if not scheduling or not all(valid):
            raise ValueError(
                "GradientAccumulationScheduler expected a dict from epochs (0 or more) to numbers of "
                f"batches (1 or more), such as {{0: 8, 4: 2}}, received {scheduling!r}."
            )
        self.scheduling = {0: 1} | scheduling
        self.epochs = sorted(self.scheduling)

    def going_to_accumulate_grad_batches(self) -> bool:
        """Whether any epoch has more than one batch per update."""
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        """The number of batches per update in that epoch."""
        return self.scheduling[max(start for start in self.scheduling if start <= epoch)]

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Refuse settings that the schedule would override, or that would ignore it."""
        if not pl_module.automatic_optimization:
            raise bad_input(
                ValueError(
                    "GradientAccumulationScheduler has no effect with automatic_optimization = False. "
                    "Remove it, and decide in training_step when to step."
                )
            )
        if trainer.arguments["accumulate_grad_batches"] != 1:
            raise bad_input(
                ValueError(
                    "Both Trainer(accumulate_grad_batches=...) and GradientAccumulationScheduler are set. "
                    "Remove the argument, and give its value as the schedule's entry for epoch 0."
                )
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Apply the schedule."""
        trainer.accumulate_grad_batches = self.get_accumulate_grad_batches(trainer.current_epoch)
