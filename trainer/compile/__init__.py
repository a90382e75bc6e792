"""Opt-in compilation: other ways to run one step, inside the same loop. Start reading at `compiled` below.

- `compile=True` wraps the step in `torch.compile` (`guarded.py`).
- `compile="static"` (`static.py`) has Dynamo capture the step as one graph (`capture.py`), and capture it
  again when the Python state that it read has changed (`guards.py`). A `Recording` (`recording.py`) adds the
  backward pass and the optimizer's update (`rules.py`), and turns all three into native code or a CUDA graph
  (`engines.py`). A *replay* is one run of that. What a replay could not repeat is refused (`checks.py`).
"""

from typing import Literal

from ..context import RunContext
from ..loops.steps import Call
from ..optimization.base import Updates
from ..state import Stage
from .guarded import compile_step, keep_eager
from .static import StaticUpdates


def compiled(
    call: Call,
    updates: Updates,
    stage: Stage,
    context: RunContext,
    mode: Literal[True, "static"] | None = None,
) -> tuple[Call, Updates]:
    """Replace a stage's step, and for "static" its optimization too, as `Trainer(compile=...)` asks.

    `autotune` passes a `mode` in place of that setting. The step then draws the eager step's random numbers,
    and "static" raises a `Refusal` where it would otherwise warn and go on uncompiled.
    """
    is_autotuned = mode is not None
    if (mode or context.settings.torch.compile) != "static":
        keep_eager(updates)
        call = compile_step(call, stage, context.module, draws_eagerly=is_autotuned)
        return call.in_precision(context), updates
    if stage is not Stage.TRAINING:
        return call.in_precision(context), updates
    static = StaticUpdates(call, updates, context, may_give_up=not is_autotuned)
    return Call(static.run), static  # The graph holds its own casts.
