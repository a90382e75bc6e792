"""Opt-in compilation: other ways to run one step, inside the same loop."""

from ..loops.steps import Call
from ..optimization.base import Updates
from ..parts import Parts
from ..state import Stage
from .guarded import compile_step, keep_eager
from .static import StaticUpdates


def compiled(call: Call, updates: Updates, stage: Stage, parts: Parts) -> tuple[Call, Updates]:
    """A stage's step and what follows it, as `Trainer(compile=...)` asks."""
    if parts.settings.torch.compile != "static":
        keep_eager(updates)
        return compile_step(call, stage, parts.module).in_precision(parts), updates
    if stage is not Stage.TRAINING:
        return call.in_precision(parts), updates
    static = StaticUpdates(call, updates, parts)
    return Call(static.run), static  # The graph holds its own casts.
