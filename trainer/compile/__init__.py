"""Opt-in compilation: other ways to run one step, inside the same loop."""

from collections.abc import Callable
from typing import Any

from ..loops.batches import BatchRunner
from ..loops.steps import Arguments
from ..parts import Parts
from ..state import Stage
from .guarded import compile_step, keep_eager
from .static import StaticUpdates


def use_compiled(runner: BatchRunner, call: Callable[[Arguments], Any], stage: Stage, parts: Parts) -> None:
    """Have the runner run its steps as `Trainer(compile=...)` asks."""
    if parts.settings.torch.compile != "static":
        keep_eager(runner.updates)
        runner.use(compile_step(call, stage, parts.module))
    elif stage is Stage.TRAINING:
        runner.updates = updates = StaticUpdates(call, runner.updates, parts)
        runner.call = parts.profiled("forward", updates.run)  # Not `use`: the graph holds its own casts.
    else:
        runner.use(call)
