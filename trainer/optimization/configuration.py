"""Reading what `configure_optimizers` returned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..settings import check_count
from ..utils.messages import describe, did_you_mean, warn
from .configured import SchedulerSettings, Settings, optimizer_settings, scheduler_settings
from .modes import OptimizerModes
from .options import LayerOptions
from .scheduler_state import SchedulerState
from .wrappers import layers_of


@dataclass
class SchedulerConfig:
    """A learning-rate scheduler, and when it advances."""

    scheduler: Any
    name: str | None = None
    interval: Literal["epoch", "step"] = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        self._state: SchedulerState | None = None

    @property
    def state(self) -> SchedulerState:
        """What captures and restores the scheduler, also after a hook has put another in its place."""
        if self._state is None or self._state.scheduler is not self.scheduler:
            self._state = SchedulerState(self.scheduler)
        return self._state


@dataclass
class SavedOrder:
    """How the lists in a checkpoint's loop state line up with this run's schedulers and parameters."""

    schedulers: dict[int, int] = field(default_factory=dict)
    """The index that a scheduler had in the checkpoint. A new scheduler has none."""
    has_same_parameters: bool = True


@dataclass
class Resumed:
    """What a fit takes from its checkpoint, with the changed settings applied."""

    options: list[list[LayerOptions]] = field(default_factory=list)
    """For each optimizer."""
    schedulers: dict[int, Any] = field(default_factory=dict)
    """Each scheduler's state, by its index."""
    fresh: set[int] = field(default_factory=set)
    """The optimizers whose class has changed, so that the saved state is not theirs."""
    regrouped: set[int] = field(default_factory=set)
    """The optimizers that have other parameter groups than they had."""


@dataclass
class OptimizerConfig:
    """The optimizers, their schedulers, and the batches that each gets in turn if they take turns."""

    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[SchedulerConfig] = field(default_factory=list)
    frequencies: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.modes = OptimizerModes(self.optimizers)
        self.settings: Settings = {
            "optimizers": [optimizer_settings(optimizer) for optimizer in self.optimizers],
            "schedulers": [self._settings_of(config) for config in self.schedulers],
        }
        """The settings as they were returned, before training or a checkpoint changed anything."""
        self.resumed: Resumed | None = None
        self.saved_order: SavedOrder | None = None
        """Set from loading a checkpoint's optimizers until its loop state has been brought into line."""

    def _settings_of(self, config: SchedulerConfig) -> SchedulerSettings:
        owner = owner_of(config.scheduler, self.optimizers)
        assert owner is not None
        timing = {"interval": config.interval, "frequency": config.frequency, "monitor": config.monitor}
        return scheduler_settings(config.scheduler, owner, timing, config.state.capture())


def owner_of(scheduler: Any, optimizers: Sequence[Optimizer]) -> int | None:
    """The index of the optimizer that a scheduler drives, directly or through one that it wraps."""
    driven = getattr(scheduler, "optimizer", None)
    owners = (i for i, one in enumerate(optimizers) if any(driven is layer for layer in layers_of(one)))
    return next(owners, None)


def read_optimizer_config(returned: Any, is_automatic: bool) -> OptimizerConfig:
    """The configuration in any of the forms that Lightning accepts."""
    is_sequence = isinstance(returned, list | tuple)
    if is_sequence and len(returned) == 2 and isinstance(returned[0], list | tuple):
        schedulers = returned[1] if isinstance(returned[1], list | tuple) else [returned[1]]
        entries: list[Mapping[str, Any]] = [{"optimizer": optimizer} for optimizer in returned[0]]
    else:
        items = returned if is_sequence else [] if returned is None else [returned]
        entries = [item if isinstance(item, Mapping) else {"optimizer": item} for item in items]
        schedulers = [_with_monitor(entry) for entry in entries if entry.get("lr_scheduler") is not None]
    for entry in entries:
        _check_keys(entry, ["optimizer", "lr_scheduler", "monitor", "frequency"], "An optimizer's dict")
        if not hasattr(entry.get("optimizer"), "param_groups"):
            raise TypeError(
                f"configure_optimizers returned {describe(entry.get('optimizer'))} where an optimizer was "
                "expected. Return an optimizer, ([optimizers], [schedulers]), or "
                '{"optimizer": ..., "lr_scheduler": ...}.'
            )
        check_count("An optimizer's frequency", entry.get("frequency"), 1, optional=True)
    if is_automatic and not entries:
        warn(
            f"configure_optimizers returned {returned!r}, so this fit runs its steps and updates no weights. "
            "If that is meant, set self.automatic_optimization = False."
        )
    optimizers = [entry["optimizer"] for entry in entries]
    frequencies = [entry["frequency"] for entry in entries if entry.get("frequency") is not None]
    if frequencies and len(frequencies) < len(entries):
        raise ValueError(
            'configure_optimizers gave "frequency" to only some optimizers. Give it to all or none.'
        )
    return OptimizerConfig(
        optimizers, [_read_scheduler(s, optimizers, is_automatic) for s in schedulers], frequencies
    )


def _with_monitor(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    given = entry["lr_scheduler"]
    return {
        "monitor": entry.get("monitor"),
        **(given if isinstance(given, Mapping) else {"scheduler": given}),
    }


def _read_scheduler(given: Any, optimizers: list[Optimizer], is_automatic: bool) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(options, [option.name for option in fields(SchedulerConfig)], "A scheduler's dict")
    scheduler = options.get("scheduler")
    if owner_of(scheduler, optimizers) is None:
        raise TypeError(
            f"configure_optimizers returned {describe(scheduler)} where a scheduler of one of its optimizers "
            'was expected. In a dict, it goes under "scheduler".'
        )
    config = SchedulerConfig(**options)
    config.reduce_on_plateau |= isinstance(scheduler, ReduceLROnPlateau)
    check_count("A scheduler's frequency", config.frequency, 1)
    if config.interval not in ("epoch", "step"):
        raise ValueError(f"A scheduler's interval expected 'epoch' or 'step', received {config.interval!r}.")
    if is_automatic and config.reduce_on_plateau and config.monitor is None:
        raise ValueError(
            f"{type(scheduler).__name__} needs a value to watch. Return "
            '{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}.'
        )
    return config


def _check_keys(given: Mapping[str, Any], valid: list[str], what: str) -> None:
    for key in given.keys() - valid:
        hint = did_you_mean(key, valid) or " A scheduler's options go in a dict under 'lr_scheduler'."
        raise ValueError(f"{what} from configure_optimizers has the key {key!r}, expected {valid}.{hint}")
