"""SGD on the CPU by the same tensor operations as torch's, without its choice of an implementation.

That choice is made anew at every step, and takes several times as long as a small model's update.
"""

from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..utils import torch_private

_is_cpu = attrgetter("is_cpu")
_NUMBERS = {int, float}


def step_sgd(optimizer: Optimizer) -> bool:
    """Update the parameters if every group has the usual options, and return whether it did."""
    groups = optimizer.param_groups
    if not (all(map(_is_usual, groups)) and torch_private.is_sgd_plain(optimizer)):
        return False
    for group in groups:
        for parameter in group["params"]:
            if (direction := parameter.grad) is not None:
                if group["weight_decay"]:
                    direction = direction.add(parameter, alpha=group["weight_decay"])
                if group["momentum"]:
                    direction = _with_momentum(direction, optimizer.state[parameter], group)
                parameter.add_(direction, alpha=-group["lr"])
    return True


def _is_usual(group: dict[str, Any]) -> bool:
    is_special = group["fused"] or group["foreach"] or group["maximize"] or group["nesterov"]
    has_numbers = type(group["lr"]) in _NUMBERS and type(group["weight_decay"]) in _NUMBERS
    return has_numbers and not is_special and all(map(_is_cpu, group["params"]))


def _with_momentum(gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
    velocity = state.get("momentum_buffer")
    if velocity is None:
        velocity = state["momentum_buffer"] = gradient.detach().clone()
        return velocity
    return velocity.mul_(group["momentum"]).add_(gradient, alpha=1 - group["dampening"])
