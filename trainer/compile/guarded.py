"""`compile=True`: `torch.compile` around a step, with its guards and its graph breaks."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.compiler.config

from ..core.module import Module
from ..loops.steps import Call
from ..optimization.base import Updates
from ..optimization.manual import ManualOptimization
from ..state import Stage
from .logs import HeldLogs

_BATCH_IDX = "L['treadle_batch_idx']"


def compile_step(call: Call, stage: Stage, module: Module, draws_eagerly: bool) -> Call:
    """`call`, compiled. The module is left as it is, so its keys are the same and it still pickles.

    With `draws_eagerly`, random numbers come from torch's own kernels, and so equal the uncompiled step's.
    """
    config = torch.compiler.config
    if _BATCH_IDX not in config.dynamic_sources:  # Otherwise the first index would become a constant.
        config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, _BATCH_IDX]))
    cls: type = type(module)
    options: dict[str, Any] | None = {"fallback_random": True} if draws_eagerly else None
    compiled, logs = torch.compile(_entry_for(cls, stage.hook_name), options=options), HeldLogs(module)

    def run(*arguments: Any) -> Any:
        with logs as held:
            output = compiled(call, *arguments)
        for logged in held:
            module._record(*logged)
        return output

    return Call(run)


def keep_eager(updates: Updates) -> None:
    """In manual mode, keep the backward pass and the optimizers out of the step's compiled graphs."""
    if isinstance(updates, ManualOptimization):
        methods: list[tuple[object, str]] = [(step, "zero_grad") for step in updates.optimizer_steps]
        methods += [(updates, name) for name in ("manual_backward", "step", "clip", "toggle", "untoggle")]
        for owner, name in methods:
            setattr(owner, name, torch.compiler.disable(getattr(owner, name)))


def _entry(
    call: Call, batch: Any, treadle_batch_idx: int, optimizer_idx: int, hiddens: Any, loader: int
) -> Any:
    """The function that is compiled. `_BATCH_IDX` is a global setting, hence the unusual argument name."""
    return call((batch, treadle_batch_idx, optimizer_idx, hiddens, loader))


@cache
def _entry_for(cls: type, stage: str) -> Callable[..., Any]:
    """A copy of `_entry`. torch counts recompiles per code object, and gives up after eight."""
    return FunctionType(_entry.__code__.replace(co_name=f"{cls.__name__}_{stage}_step"), globals())
