"""Send the learning rates to the loggers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from treadle.core.callback import Callback, called_by_overrides
from treadle.core.hooks import overrides

if TYPE_CHECKING:
    from treadle import Module, Trainer

_HELPERS_IN_LIGHTNING = (
    "_add_prefix",
    "_add_suffix",
    "_check_duplicates_and_update_name",
    "_duplicate_param_group_names",
    "_extract_lr",
    "_extract_momentum",
    "_extract_weight_decay",
    "_find_names_from_optimizers",
    "_find_names_from_schedulers",
    "_get_optimizer_stats",
    "_remap_keys",
)


class _Reading(NamedTuple):
    rates: dict[str, float]  # For `lrs`.
    point: dict[str, float]  # For the loggers.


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

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(_HELPERS_IN_LIGHTNING, "Override _extract_stats, which returns the names and values"),
        "_should_log": "Override on_train_batch_start",
    }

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
        self._coming: _Reading | None = None

    def state_dict(self) -> dict[str, Any]:
        """The epoch that has had its point, so that a resumed run does not repeat it."""
        return {"epoch": self._epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the epoch."""
        self._epoch = state_dict["epoch"]

    def on_train_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """A new run begins a new record."""
        if trainer.global_step == trainer.batches_done == 0:
            self.lrs, self._epoch, self._coming = {}, -1, None
        self.lrs = {label: [] for label in _groups(trainer, "any")} | self.lrs

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Read the rates now: the user's hooks have set them, and no scheduler has moved them on."""
        if trainer.current_epoch != self._epoch and "on_train_epoch_start" not in self._overridden:
            self._log_epoch(trainer)
        if _is_due(trainer) and "on_train_batch_start" not in self._overridden:
            self._coming = self._read(trainer, "step")

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Log the rates that the update used, at the same step as its loss."""
        if self._coming:
            self._write(trainer, self._coming)
            self._coming = None

    @called_by_overrides
    def on_train_epoch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Log the epoch's rates, in place of `on_before_backward`."""
        if trainer.current_epoch != self._epoch:
            self._log_epoch(trainer)

    @called_by_overrides
    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Read the rates for the coming update, in place of `on_before_backward`."""
        if _is_due(trainer):
            self._coming = self._read(trainer, "step")

    @cached_property
    def _overridden(self) -> set[str]:
        return {hook for hook in ("on_train_epoch_start", "on_train_batch_start") if overrides(self, hook)}

    def _log_epoch(self, trainer: Trainer) -> None:
        self._epoch = trainer.current_epoch
        if reading := self._read(trainer, "epoch"):
            self._write(trainer, reading)

    def _read(self, trainer: Trainer, interval: str) -> _Reading | None:
        if self.logging_interval not in (None, interval):
            return None
        interval = "any" if self.logging_interval else interval
        rates = {label: float(group["lr"]) for label, group in _groups(trainer, interval).items()}
        return _Reading(rates, self._extract_stats(trainer, interval))

    def _extract_stats(self, trainer: Trainer, interval: str) -> dict[str, float]:
        """The values to log for the schedulers with this interval: `"step"`, `"epoch"` or `"any"`."""
        stats = {}
        for label, group in _groups(trainer, interval).items():
            stats[label] = float(group["lr"])
            if self.log_momentum:
                momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                stats[f"{label}-momentum"] = float(momentum)
            if self.log_weight_decay:
                stats[f"{label}-weight_decay"] = float(group.get("weight_decay", 0))
        return stats

    def _write(self, trainer: Trainer, reading: _Reading) -> None:
        for label, rate in reading.rates.items():
            self.lrs.setdefault(label, []).append(rate)
        if reading.point:
            trainer.log_metrics(reading.point)


def _is_due(trainer: Trainer) -> bool:
    """Whether the coming update is one at which the loggers get a point."""
    every = trainer.log_every_n_steps
    return bool(every) and (trainer.global_step + 1) % every == 0


def _groups(trainer: Trainer, interval: str) -> dict[str, dict[str, Any]]:
    """By name, the parameter groups whose scheduler has this interval, and those that have no scheduler."""
    return {
        label: group
        for name, optimizer, own_interval in _named_optimizers(trainer)
        if interval == "any" or own_interval in (None, interval)
        for label, group in _named_groups(name, optimizer).items()
    }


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
