"""Opt-in compilation: other ways to run one step, inside the same loop."""

from ..context import RunContext
from ..loops.steps import Call
from ..optimization.base import Updates
from ..state import Stage
from .guarded import compile_step, keep_eager
from .static import StaticUpdates


def compiled(call: Call, updates: Updates, stage: Stage, context: RunContext) -> tuple[Call, Updates]:
    """A stage's step and what follows it, as `Trainer(compile=...)` asks."""
    if context.settings.torch.compile != "static":
        keep_eager(updates)
        return compile_step(call, stage, context.module).in_precision(context), updates
    if stage is not Stage.TRAINING:
        return call.in_precision(context), updates
    static = StaticUpdates(call, updates, context)
    return Call(static.run), static  # The graph holds its own casts.
