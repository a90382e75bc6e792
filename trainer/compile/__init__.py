"""Opt-in compilation: other ways to run one step, inside the same loop. Start reading at `compiled` below.

- `compile=True` wraps the step in `torch.compile` (`guarded.py`).
- `compile="static"` (`static.py`) records a whole update once for each batch shape, and replays it
  (`recording.py`). It first runs the step under watch, to refuse what a replay would not repeat (`audit.py`).
  It then turns the step, the backward pass (`eager.py`) and the optimizer's update (`rules.py`) into native
  code or a CUDA graph (`engines.py`), and records again when Python state changes (`surroundings.py`).
"""

from ..context import RunContext
from ..loops.steps import Call
from ..optimization.base import Updates
from ..state import Stage
from .guarded import compile_step, keep_eager
from .static import StaticUpdates


def compiled(call: Call, updates: Updates, stage: Stage, context: RunContext) -> tuple[Call, Updates]:
    """Replace a stage's step, and for "static" its optimization too, as `Trainer(compile=...)` asks."""
    if context.settings.torch.compile != "static":
        keep_eager(updates)
        return compile_step(call, stage, context.module).in_precision(context), updates
    if stage is not Stage.TRAINING:
        return call.in_precision(context), updates
    static = StaticUpdates(call, updates, context)
    return Call(static.run), static  # The graph holds its own casts.
