"""The updates of Adam, AdamW and SGD as tensor operations, with their settings read from a tensor.

torch's own steps take the learning rate and the betas as Python numbers, which a graph would fix.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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


class Rule(ABC):
    """Updates some parameters of one group, and keeps the optimizer's state in its usual form."""

    def __init__(self, optimizer: Optimizer, group: Group, parameters: list[Tensor]) -> None:
        self._optimizer, self._group, self.parameters = optimizer, group, parameters
        self._names = self._state_names()
        for parameter in parameters:
            for name in self._names:
                state = optimizer.state[parameter]
                if name == "step":
                    state[name] = torch.as_tensor(state.get(name, 0)).to(parameter.device, torch.float32)
                elif state.get(name) is None:
                    state[name] = torch.zeros_like(parameter)
        self._numbers = self._read_settings()
        self.settings = torch.tensor(self._numbers, dtype=torch.float64, device=parameters[0].device)

    def state(self) -> list[Tensor]:
        """The tensors that the optimizer now holds for these parameters, one name after another."""
        return [self._optimizer.state[p][name] for name in self._names for p in self.parameters]

    def refresh(self) -> None:
        """Follow what a scheduler has done to the group."""
        if (numbers := self._read_settings()) != self._numbers:
            self._numbers = numbers
            self.settings.copy_(torch.tensor(numbers, dtype=torch.float64, device="cpu"), non_blocking=True)

    def _decayed(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], decay: Tensor) -> Any:
        """The gradients, with an L2 penalty's."""
        if not self._group["weight_decay"] or self._group.get("decoupled_weight_decay"):
            return gradients
        return each("add", each("mul", parameters, decay), gradients)

    @abstractmethod
    def _state_names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _read_settings(self) -> tuple[float, ...]: ...

    @abstractmethod
    def apply(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], tensors: list[Tensor]) -> None:
        """Update in place. `tensors` are `settings` and `state()`, or what stands for them in a trace."""


class _SGDRule(Rule):
    def _state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self._group["momentum"] else ()

    def _read_settings(self) -> tuple[float, ...]:
        return tuple(map(float, _sgd_settings(self._group)))

    def apply(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], tensors: list[Tensor]) -> None:
        settings, *buffers = tensors
        rate, momentum, decay = settings.to(parameters[0].dtype)
        moves = self._decayed(parameters, gradients, decay)
        if buffers:
            each("mul_", buffers, momentum)
            each("add_", buffers, moves)
            moves = each("add", each("mul", buffers, momentum), moves) if self._group["nesterov"] else buffers
        each("sub_", parameters, each("mul", moves, rate))


class _AdamRule(Rule):
    def _state_names(self) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def _read_settings(self) -> tuple[float, ...]:
        rate, (beta1, beta2), eps, decay = _adam_settings(self._group)
        return beta1, beta2, 1 - beta1, 1 - beta2, decay, 1 - rate * decay, rate, eps

    def apply(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], tensors: list[Tensor]) -> None:
        (settings, *state), count, dtype = tensors, len(parameters), parameters[0].dtype
        counts, means, squares = state[:count], state[count:-count], state[-count:]
        beta1, beta2, rest1, rest2, decay, shrink = settings[:6].to(dtype)
        gradients = self._decayed(parameters, gradients, decay)
        if self._group["weight_decay"] and self._group["decoupled_weight_decay"]:
            each("mul_", parameters, shrink)
        each("add_", counts, 1)
        each("mul_", means, beta1)
        each("add_", means, each("mul", gradients, rest1))
        each("mul_", squares, beta2)
        each("addcmul_", squares, each("mul", gradients, rest2), gradients)
        # Bias corrections. Each parameter has its own count, since some may have been frozen for a while.
        correction1, correction2 = 1 - settings[:2, None] ** torch.stack(counts)
        rates, epsilons = settings[6:, None] * correction2.sqrt()
        # Stacked, or the compiler would work out the powers again for each element of a parameter.
        rates, epsilons = torch.stack([rates / -correction1, epsilons]).to(dtype)
        roots = each("sqrt", squares)
        each("add_", roots, epsilons.unbind())
        each("addcdiv_", parameters, each("mul", means, rates.unbind()), roots)
