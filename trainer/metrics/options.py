"""The options of `Module.log`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..utils.messages import warn

Reduce = str | Callable[[Tensor], Tensor | float]

# Takes a name, a value, `batch_size`, and the fields of `LogOptions` as a bare tuple.
Recorder = Callable[[str, Any, int | None, tuple[Any, ...]], None]


class LogOptions(NamedTuple):
    """How a name is logged. `Module.log` describes each field."""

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
        """What is wrong with these options wherever they are used, once the defaults are filled in."""
        if not (self.on_step or self.on_epoch):
            return "has neither on_step nor on_epoch, so it would report nothing. Set one"
        if self.window and not self.on_step:
            return "has window=True, which needs on_step=True"
        if self.enable_graph:
            return "has enable_graph=True, but a logged value holds no graph. Leave it out"
        if self.sync_dist_group is not None:
            return "has a sync_dist_group, but all processes take part. Leave it out"
        return None


def refuse_outside_run(name: str, value: Any, batch_size: int | None, options: tuple[Any, ...]) -> None:
    """The recorder of a module that no Trainer is running. A step called by hand still works."""
    warn(f"self.log({name!r}) recorded nothing, since no Trainer is running this module.")
