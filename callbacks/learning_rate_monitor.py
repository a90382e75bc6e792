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
        self._seen = {"step": -1, "epoch": -1}

    def state_dict(self) -> dict[str, Any]:
        """The step and epoch that have had their turn, so that a resumed run repeats no point."""
        return dict(self._seen)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the step and epoch."""
        self._seen = dict(state_dict)

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Log the rates that the coming update will use, if a point is due."""
        step, seen = trainer.global_step, self._seen
        if step == seen["step"]:
            return
        self._seen = {"step": step, "epoch": trainer.current_epoch}
        due = {
            "step": step % trainer.log_every_n_steps == 0,
            "epoch": trainer.current_epoch != seen["epoch"],
        }
        if not any(due.values()):
            return
        point: dict[str, float] = {}
        for name, optimizer, interval in _named_optimizers(trainer):
            interval = self.logging_interval or interval
            if interval is None or due[interval]:
                point |= self._read(name, optimizer)
        if point:
            trainer.log_metrics(point)

    def _read(self, name: str, optimizer: Optimizer) -> dict[str, float]:
        values = {}
        for label, group in _named_groups(name, optimizer).items():
            values[label] = float(group["lr"])
            self.lrs.setdefault(label, []).append(values[label])
            if self.log_momentum:
                momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0.0)
                values[f"{label}-momentum"] = float(momentum)
            if self.log_weight_decay:
                values[f"{label}-weight_decay"] = float(group.get("weight_decay", 0.0))
        return values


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
