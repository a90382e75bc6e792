"""The updates of Adam, AdamW and SGD as tensor operations, with their settings read from a tensor.

torch's own steps take the learning rate and the betas as Python numbers, which a graph would fix.
"""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..utils.torch_private import is_adam_plain, is_step_plain
from .private import each

Group = dict[str, Any]
_RARE = ("maximize", "amsgrad", "dampening", "differentiable")
_adam_settings = itemgetter("lr", "betas", "eps", "weight_decay")
_sgd_settings = itemgetter("lr", "momentum", "weight_decay")


def form_of(optimizer: Optimizer) -> list[tuple[Any, ...]] | None:
    """What decides the operations of the optimizer's update; `None` if only its own `step` can do it."""
    if type(optimizer) not in (Adam, AdamW, SGD) or not is_step_plain(optimizer):
        return None
    if type(optimizer) is not SGD and not is_adam_plain(optimizer):
        return None
    form = []
    for group in optimizer.param_groups:
        if any(map(group.get, _RARE)) or isinstance(group["lr"], Tensor):
            return None
        choices = group.get("nesterov"), group.get("decoupled_weight_decay"), not group.get("momentum")
        form.append((*choices, not group["weight_decay"]))
    return form


def rules_for(optimizer: Optimizer, trained: set[Tensor]) -> list["Rule"] | None:
    """A rule for each group that has some of these parameters, or `None` if one group can have none."""
    groups = [(group, [p for p in group["params"] if p in trained]) for group in optimizer.param_groups]
    types = [{p.dtype for p in parameters} for _, parameters in groups if parameters]
    if form_of(optimizer) is None or any(found not in ({torch.float32}, {torch.float64}) for found in types):
        return None
    rule = _SGDRule if type(optimizer) is SGD else _AdamRule
    return [rule(optimizer, group, parameters) for group, parameters in groups if parameters]


class Rule:
    """Updates one group's parameters, and the optimizer's state in its usual form."""

    def __init__(self, optimizer: Optimizer, group: Group, parameters: list[Tensor]) -> None:
        self._group, self._parameters = group, parameters
        self._states = [optimizer.state[p] for p in parameters] if self._names() else []
        for parameter, state in zip(parameters, self._states, strict=False):
            for name in self._names():
                if name == "step":
                    state[name] = torch.as_tensor(state.get(name, 0)).to(parameter.device, torch.float32)
                elif state.get(name) is None:
                    state[name] = torch.zeros_like(parameter)
        self._numbers = self._read()
        self._settings = torch.tensor(self._numbers, dtype=torch.float64, device=parameters[0].device)

    def tensors(self) -> list[Tensor]:
        """What `apply` uses, beside the parameters and their gradients."""
        return [self._settings, *(tensor for name in self._names() for tensor in self._state(name))]

    def refresh(self) -> None:
        """Follow what a scheduler has done to the group."""
        if (numbers := self._read()) != self._numbers:
            self._numbers = numbers
            self._settings.copy_(torch.tensor(numbers, dtype=torch.float64, device="cpu"), non_blocking=True)

    def _state(self, name: str) -> list[Tensor]:
        return [state[name] for state in self._states]

    def _decayed(self, decay: Tensor) -> Any:
        """The gradients, with an L2 penalty's."""
        gradients = [parameter.grad for parameter in self._parameters]
        if not self._group["weight_decay"] or self._group.get("decoupled_weight_decay"):
            return gradients
        return each("add", each("mul", self._parameters, decay), gradients)

    def _names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _read(self) -> tuple[float, ...]:
        raise NotImplementedError

    def apply(self) -> None:
        """Update from the parameters' gradients."""
        raise NotImplementedError


class _SGDRule(Rule):
    def _names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self._group["momentum"] else ()

    def _read(self) -> tuple[float, ...]:
        return tuple(_sgd_settings(self._group))

    def apply(self) -> None:
        rate, momentum, decay = self._settings.to(self._parameters[0].dtype)
        moves = self._decayed(decay)
        if buffers := self._state("momentum_buffer"):
            each("mul_", buffers, momentum)
            each("add_", buffers, moves)
            moves = each("add", each("mul", buffers, momentum), moves) if self._group["nesterov"] else buffers
        each("sub_", self._parameters, each("mul", moves, rate))


class _AdamRule(Rule):
    def _names(self) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def _read(self) -> tuple[float, ...]:
        rate, (beta1, beta2), eps, decay = _adam_settings(self._group)
        return beta1, beta2, 1 - beta1, 1 - beta2, decay, 1 - rate * decay, rate, eps

    def apply(self) -> None:
        parameters, settings, dtype = self._parameters, self._settings, self._parameters[0].dtype
        counts, means, squares = map(self._state, self._names())
        beta1, beta2, rest1, rest2, decay, shrink = settings[:6].to(dtype)
        gradients = self._decayed(decay)
        if self._group["weight_decay"] and self._group["decoupled_weight_decay"]:
            each("mul_", parameters, shrink)
        each("add_", counts, 1)
        each("mul_", means, beta1)
        each("add_", means, each("mul", gradients, rest1))
        each("mul_", squares, beta2)
        each("addcmul_", squares, each("mul", gradients, rest2), gradients)
        # Each parameter has its own count, since some may have been frozen for a while.
        first, second = 1 - settings[:2, None] ** torch.stack(counts)
        rates, floors = settings[6:, None] * second.sqrt()
        # Stacked, or the compiler would work out the powers again for each element of a parameter.
        rates, floors = torch.stack([rates / -first, floors]).to(dtype)
        roots = each("sqrt", squares)
        each("add_", roots, floors.unbind())
        each("addcdiv_", parameters, each("mul", means, rates.unbind()), roots)
