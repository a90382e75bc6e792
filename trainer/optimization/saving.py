"""What a checkpoint holds of the optimizers and schedulers."""

from typing import Any

from ..context import RunContext
from .configuration import OptimizerConfig
from .configured import SETTINGS_KEY
from .optimizer_state import save_optimizer


def optimizer_entries(context: RunContext, configuration: OptimizerConfig) -> dict[str, Any]:
    """The checkpoint's entries for the optimizers and schedulers."""
    optimizers = configuration.optimizers
    names = {id(parameter): name for name, parameter in context.module.named_parameters()}
    return {
        "optimizer_states": [save_optimizer(context, optimizer) for optimizer in optimizers],
        "parameter_names": [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in one.param_groups]
            for one in optimizers
        ],
        "lr_schedulers": [config.state.capture() for config in configuration.schedulers],
        SETTINGS_KEY: configuration.settings,
    }
