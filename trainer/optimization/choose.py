"""The optimization that a module and its step ask for."""

from collections.abc import Collection

from ..context import RunContext
from ..utils.messages import warn
from .automatic import AutomaticOptimization
from .base import Optimization
from .configuration import OptimizerConfig
from .manual import ManualOptimization
from .wrappers import parameters_of


def choose_optimization(
    context: RunContext, configuration: OptimizerConfig, step_names: Collection[str]
) -> Optimization:
    """Automatic or manual, for a `training_step` whose arguments have these names."""
    takes_turns = "optimizer_idx" in step_names
    if not context.module.automatic_optimization:
        if takes_turns:
            raise TypeError(
                "In manual mode training_step runs once per batch. Remove its optimizer_idx argument."
            )
        return ManualOptimization(context, configuration)
    if len(configuration.optimizers) > 1 and not step_names:
        raise TypeError(
            "With several optimizers, training_step(*args) does not say whether it runs once for each. "
            "Name its arguments: (batch, batch_idx, optimizer_idx) for a loss each, or (batch, "
            "batch_idx) for one loss."
        )
    parameters = [p for optimizer in configuration.optimizers for p in parameters_of(optimizer)]
    if parameters and not any(p.requires_grad for p in parameters):
        warn("The optimizers' parameters are all frozen, so nothing is trained until one is unfrozen.")
    return AutomaticOptimization(context, configuration, takes_turns)
