"""Send the learning rates to the loggers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from treadle.callback import Callback

if TYPE_CHECKING:
    from treadle import Module, Trainer


class LearningRateMonitor(Callback):
    """Logs the rate of each parameter group, as `lr-Adam`, `lr-Adam-1` or `lr-Adam/pg2`.

    A scheduler's `"name"` takes the place of `lr-Adam`, and a group's `"name"` that of `pg2`.

    Args:
        logging_interval: Log every `log_every_n_steps` (`"step"`) or once per `"epoch"`. By default
            each rate follows its scheduler's interval, and one with no scheduler is logged at both.
        log_momentum: Log the momentum, or the first beta, too.
        log_weight_decay: Log the weight decay too.

    Attributes:
        lrs: The rates that were logged, by name.
    """

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise ValueError(
                "LearningRateMonitor expected logging_interval='step', 'epoch' or None, "
                f"received {logging_interval!r}."
            )
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        self._epoch = -1
        self._coming: dict[str, dict[str, float]] = {}

    def state_dict(self) -> dict[str, Any]:
        """The epoch that has had its point, so that a resumed run does not repeat it."""
        return {"epoch": self._epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the epoch."""
        self._epoch = state_dict["epoch"]

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A new run begins a new record."""
        if trainer.global_step == trainer.batches_done == 0:
            self.lrs, self._epoch, self._coming = {}, -1, {}

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Read the rates now: the user's hooks have set them, and no scheduler has moved them on."""
        if trainer.current_epoch != self._epoch:
            self._epoch = trainer.current_epoch
            self._write(trainer, self._read(trainer, "epoch"))
        if (every := trainer.log_every_n_steps) and (trainer.global_step + 1) % every == 0:
            self._coming = self._read(trainer, "step")

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Log the rates that the update used, at the same step as its loss."""
        if self._coming:
            self._write(trainer, self._coming)
            self._coming = {}

    def _read(self, trainer: Trainer, interval: str) -> dict[str, dict[str, float]]:
        """The values of each group that is logged at this interval, by the ending of their names."""
        return {
            label: self._values(group)
            for name, optimizer, own_interval in _named_optimizers(trainer)
            if (self.logging_interval or own_interval or interval) == interval
            for label, group in _named_groups(name, optimizer).items()
        }

    def _values(self, group: dict[str, Any]) -> dict[str, float]:
        values = {"": float(group["lr"])}
        if self.log_momentum:
            values["-momentum"] = float(group["betas"][0] if "betas" in group else group.get("momentum", 0))
        if self.log_weight_decay:
            values["-weight_decay"] = float(group.get("weight_decay", 0))
        return values

    def _write(self, trainer: Trainer, groups: dict[str, dict[str, float]]) -> None:
        point: dict[str, float] = {}
        for label, values in groups.items():
            self.lrs.setdefault(label, []).append(values[""])
            point |= {label + ending: value for ending, value in values.items()}
        if point:
            trainer.log_metrics(point)


def _named_optimizers(trainer: Trainer) -> Iterator[tuple[str, Optimizer, str | None]]:
    """Each scheduler's optimizer with its interval, then those that have no scheduler."""
    found: list[tuple[str | None, Optimizer, str | None]] = [
        (config.name, config.scheduler.optimizer, config.interval) for config in trainer.lr_scheduler_configs
    ]
    scheduled = [optimizer for _, optimizer, _ in found]
    found += [(None, optimizer, None) for optimizer in trainer.optimizers if optimizer not in scheduled]
    taken: Counter[str] = Counter()
    for given, optimizer, interval in found:
        name = given or f"lr-{type(optimizer).__name__}"
        yield f"{name}-{taken[name]}" if taken[name] else name, optimizer, interval
        taken[name] += 1


def _named_groups(name: str, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    groups = optimizer.param_groups
    if len(groups) == 1 and not groups[0].get("name"):
        return {name: groups[0]}
    named = {f"{name}/{group.get('name', f'pg{number}')}": group for number, group in enumerate(groups, 1)}
    if len(named) < len(groups):
        raise ValueError(f"Two parameter groups of {name} have the same 'name'. Give each its own.")
    return named
