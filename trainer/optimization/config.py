"""Reading and checking what `configure_optimizers` returned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..settings import check_count
from ..utils.messages import describe, did_you_mean, warn
from .checkpointing.schedulers import SchedulerState
from .checkpointing.settings import SchedulerSettings, Settings, optimizer_settings, scheduler_settings
from .modes import OptimizerModes
from .wrappers import wrapper_chain

if TYPE_CHECKING:
    from .checkpointing.optimizers import LoadPlan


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
        """The object that captures and restores the scheduler. It is renewed if a hook replaces that."""
        if self._state is None or self._state.scheduler is not self.scheduler:
            self._state = SchedulerState(self.scheduler)
        return self._state


@dataclass
class SavedOrder:
    """How a saved `Optimization.state_dict` lines up with this run's schedulers and parameters."""

    schedulers: dict[int, int] = field(default_factory=dict)
    """From a scheduler's index to its index in the checkpoint. A new scheduler has no entry."""
    has_same_parameters: bool = True


@dataclass
class OptimizerConfig:
    """A fit's optimizers and schedulers. `frequencies`, if given, are each optimizer's batches in a row."""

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
        self.load_plan: LoadPlan | None = None  # Made by the first `load_optimizers`, reused by the second.
        self.saved_order: SavedOrder | None = None
        """Set by `load_optimizers`, and used up by the next `Optimization.load_state_dict`."""

    def _settings_of(self, config: SchedulerConfig) -> SchedulerSettings:
        owner = _optimizer_index(config.scheduler, self.optimizers)
        assert owner is not None
        timing = {"interval": config.interval, "frequency": config.frequency, "monitor": config.monitor}
        return scheduler_settings(config.scheduler, owner, timing, config.state.capture())


def _optimizer_index(scheduler: Any, optimizers: Sequence[Optimizer]) -> int | None:
    """The index of the optimizer that a scheduler drives, directly or through one that it wraps."""
    driven = getattr(scheduler, "optimizer", None)
    for index, optimizer in enumerate(optimizers):
        if any(driven is member for member in wrapper_chain(optimizer)):
            return index
    return None


def read_optimizer_config(returned: Any, is_automatic: bool) -> OptimizerConfig:
    """Read what `configure_optimizers` returned, in any of the forms that Lightning accepts."""
    items = [] if returned is None else _as_list(returned)
    if len(items) == 2 and isinstance(items[0], list | tuple):  # ([optimizers], [schedulers])
        entries: list[Mapping[str, Any]] = [{"optimizer": optimizer} for optimizer in items[0]]
        schedulers = _as_list(items[1])
    else:
        entries = [_as_dict(item, "optimizer") for item in items]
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
    schedulers = [_read_scheduler(given, optimizers, is_automatic) for given in schedulers]
    return OptimizerConfig(optimizers, schedulers, frequencies)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _as_dict(given: Any, key: str) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {key: given}


def _with_monitor(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    return {"monitor": entry.get("monitor"), **_as_dict(entry["lr_scheduler"], "scheduler")}


def _read_scheduler(given: Any, optimizers: list[Optimizer], is_automatic: bool) -> SchedulerConfig:
    options = _as_dict(given, "scheduler")
    _check_keys(options, [option.name for option in fields(SchedulerConfig)], "A scheduler's dict")
    scheduler = options.get("scheduler")
    if _optimizer_index(scheduler, optimizers) is None:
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
