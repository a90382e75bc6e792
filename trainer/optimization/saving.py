"""What a checkpoint holds of the optimizers and schedulers."""

import inspect
from typing import Any

from ..parts import Parts
from .configuration import Configuration


def optimizer_entries(parts: Parts, configuration: Configuration) -> dict[str, Any]:
    """The checkpoint's entries for the optimizers and schedulers."""
    module, optimizers = parts.module, configuration.optimizers
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return {
        "optimizer_states": [parts.strategy.optimizer_state(module, one) for one in optimizers],
        "parameter_names": [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in one.param_groups]
            for one in optimizers
        ],
        "lr_schedulers": [_scheduler_state(config.scheduler) for config in configuration.schedulers],
    }


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Some schedulers' states hold their functions, which `configure_optimizers` makes again anyway."""
    return {name: value for name, value in scheduler.state_dict().items() if not inspect.isroutine(value)}
