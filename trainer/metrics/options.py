"""The arguments of `Module.log`: as the user gave them, and with their defaults filled in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..utils.messages import warn
from .reduction import Reduce as Reduce

# What `Module.log` calls: with the name, the value, `batch_size`, and the fields of `LogArguments`.
Recorder = Callable[[str, Any, int | None, tuple[Any, ...]], None]


def refuse_outside_run(name: str, value: Any, batch_size: int | None, arguments: tuple[Any, ...]) -> None:
    """The `Recorder` of a module that no Trainer is running. A step called by hand still works."""
    warn(f"self.log({name!r}) recorded nothing, since no Trainer is running this module.")


class LogArguments(NamedTuple):
    """The arguments of one call of `Module.log`, which describes them. It passes a bare tuple, for speed."""

    prog_bar: bool
    logger: bool | None
    on_step: bool | None
    on_epoch: bool | None
    reduce_fx: Reduce
    enable_graph: bool
    sync_dist_group: None
    add_dataloader_idx: bool
    metric_attribute: str | None
    rank_zero_only: bool
    tbptt_reduce_fx: Reduce
    window: bool

    def problem(self) -> str | None:
        """What is wrong with these arguments in any hook, once `on_step` and `on_epoch` are filled in."""
        if not (self.on_step or self.on_epoch):
            return "has neither on_step nor on_epoch, so it would report nothing. Set one"
        if self.window and not self.on_step:
            return "has window=True, which needs on_step=True"
        if self.enable_graph:
            return "has enable_graph=True, but a logged value holds no graph. Leave it out"
        if self.sync_dist_group is not None:
            return "has a sync_dist_group, but all ranks take part. Leave it out"
        return None


@dataclass(frozen=True)
class MetricOptions:
    """How one name is reduced and reported. Checkpoints store these fields by name."""

    name: str
    suffix: str  # "/" and the loader's name, where a stage has several loaders.
    on_step: bool
    on_epoch: bool
    reduce_fx: str  # As `reduction_name` gives it.
    window: bool
    logger: bool
    prog_bar: bool
    rank_zero_only: bool
    metric_path: str | None  # Where the logged torchmetrics object is, if the value is one.
    logged_as: str | None = None  # The name that `log` was given, if `name` is a key of that object's dict.

    @cached_property
    def step_name(self) -> str:
        """The name of the per-step value."""
        return f"{self.name}_step{self.suffix}" if self.aliases else self.name + self.suffix

    @cached_property
    def epoch_name(self) -> str:
        """The name of the per-epoch value."""
        return f"{self.name}_epoch{self.suffix}" if self.aliases else self.name + self.suffix

    @cached_property
    def aliases(self) -> tuple[str, ...]:
        """The bare name, if there is both a per-step and a per-epoch value. It stands for the later one."""
        return (self.name + self.suffix,) if self.on_step and self.on_epoch else ()
