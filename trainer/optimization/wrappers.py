"""Optimizers that wrap others, such as Lookahead, LARC and SAM."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters as they are now: groups can be added and changed during a run."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_optimizer(value: object) -> bool:
    """Whether this can be stepped like an optimizer. Many wrappers do not derive from `Optimizer`."""
    return callable(getattr(type(value), "step", None)) and hasattr(value, "param_groups")


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, followed by those that it holds as attributes or in lists, at any depth."""
    layers: list[Any] = [optimizer]
    for layer in layers:
        for value in getattr(layer, "__dict__", {}).values():
            for held in value if isinstance(value, list | tuple) else [value]:
                if is_optimizer(held) and not any(held is known for known in layers):
                    layers.append(held)
    return layers
