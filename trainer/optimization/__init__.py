"""From a step's loss to new weights: backward, accumulate, clip, step and schedule.

Start at `automatic.py`. The batch loop calls its `backward` and `update`, and every optimizer is then
stepped by `FastOptimizerStep.step` in `step.py`, in manual mode (`manual.py`) too. `config.py` reads what
`configure_optimizers` returned, and `checkpointing/` saves and loads it. `distributed.py` extends both
modes for several ranks. `fused_adam.py` and `direct_sgd.py` are `step.py`'s fast paths.
"""

from collections.abc import Collection

from ..context import RunContext
from ..utils.messages import warn
from .automatic import AutomaticOptimization
from .base import Optimization
from .config import OptimizerConfig
from .distributed import DistributedAutomaticOptimization, DistributedManualOptimization
from .manual import ManualOptimization
from .wrappers import parameters_of


def choose_optimization(
    context: RunContext, config: OptimizerConfig, step_arguments: Collection[str]
) -> Optimization:
    """Build automatic or manual optimization, given the names of `training_step`'s arguments."""
    takes_optimizer_idx = "optimizer_idx" in step_arguments
    is_alone = context.strategy.world_size == 1
    if not context.module.automatic_optimization:
        if takes_optimizer_idx:
            raise TypeError(
                "In manual mode training_step runs once per batch. Remove its optimizer_idx argument."
            )
        return (ManualOptimization if is_alone else DistributedManualOptimization)(context, config)
    if len(config.optimizers) > 1 and not step_arguments:
        raise TypeError(
            "With several optimizers, training_step(*args) does not say whether it runs once for each. "
            "Name its arguments: (batch, batch_idx, optimizer_idx) for a loss each, or (batch, "
            "batch_idx) for one loss."
        )
    parameters = [p for optimizer in config.optimizers for p in parameters_of(optimizer)]
    if parameters and not any(p.requires_grad for p in parameters):
        warn("The optimizers' parameters are all frozen, so nothing is trained until one is unfrozen.")
    kind = AutomaticOptimization if is_alone else DistributedAutomaticOptimization
    return kind(context, config, takes_optimizer_idx)
