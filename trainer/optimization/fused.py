"""Adam and AdamW through torch's fused kernel, wherever that is sure to be right.

The kernel is silently wrong unless each parameter, its gradient and its moments are dense and lie alike
in memory. The optimizer's options, and the form of its state, stay as the user made them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from .. import torch_private

_FUSED_TYPES = (torch.float32, torch.float64)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

# Parameters, the three kinds of moments, and step counts.
_Lists = tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor], list[Tensor]]


class FusedAdam:
    """Checks an optimizer's tensors in full only when one has been replaced or laid out anew."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._checked: object = None
        self._lists: list[_Lists | None] = []  # They keep their tensors alive, so no `id` comes twice.

    def step(self) -> bool:
        """Update the parameters if the kernel can, and return whether it did."""
        groups = self._optimizer.param_groups
        if not all(map(_leaves_the_choice, groups)):
            return False
        gradients = [[parameter.grad for parameter in group["params"]] for group in groups]
        if self._fingerprint(gradients) != self._checked:
            self._lists = [_fusable_lists(self._optimizer, group) for group in groups]
            self._checked = self._fingerprint(gradients)
        if None in self._lists:
            return False
        for group, found, lists in zip(groups, gradients, filter(None, self._lists), strict=True):
            parameters, *moments, steps = lists
            if parameters:
                present = [gradient for gradient in found if gradient is not None]
                torch_private.fused_adam([parameters, present, *moments], steps, group)
                increment_version(parameters)  # The kernel does not, and autograd's in-place check needs it.
        return True

    def _fingerprint(self, gradients: list[list[Tensor | None]]) -> object:
        optimizer = self._optimizer
        return (
            [(id(p), p.data_ptr(), p.stride()) for group in optimizer.param_groups for p in group["params"]],
            [
                [None if g is None else g.layout is torch.strided and g.stride() for g in found]
                for found in gradients
            ],
            [group["amsgrad"] for group in optimizer.param_groups],
            [id(value) for state in optimizer.state.values() for value in state.values()],
        )


def _leaves_the_choice(group: dict[str, Any]) -> bool:
    if (
        group["fused"] is not None
        or group["foreach"] is not None
        or group["capturable"]
        or group["differentiable"]
    ):
        return False
    beta1, beta2 = group["betas"]
    return not (isinstance(group["lr"], Tensor) or isinstance(beta1, Tensor) or isinstance(beta2, Tensor))


def _fusable_lists(optimizer: Optimizer, group: dict[str, Any]) -> _Lists | None:
    lists: _Lists = ([], [], [], [], [])
    parameters, *moments, steps = lists
    names = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
    dtype = device = None
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if dtype is None:
            dtype, device = parameter.dtype, parameter.device
            if dtype not in _FUSED_TYPES or device.type not in ("cpu", "cuda"):
                return None
        if (
            type(gradient) is not Tensor
            or gradient.layout is not torch.strided
            or gradient.dtype is not dtype
        ):
            return None
        if (
            parameter.dtype is not dtype
            or parameter.device != device
            or not torch_private.is_dense(parameter)
        ):
            return None
        state = optimizer.state[parameter] or _begin_state(optimizer, parameter, names)
        strides, shape = parameter.stride(), parameter.shape
        if gradient.stride() != strides:
            return None
        for name, found in zip(names, moments, strict=False):
            moment = state[name]
            if moment.stride() != strides or moment.shape != shape or moment.dtype is not dtype:
                return None
            found.append(moment)
        step = state["step"]
        if step.dtype is not torch.float32 or step.device != device:  # As the ordinary step leaves it.
            step = state["step"] = step.to(device, torch.float32)
        parameters.append(parameter)
        steps.append(step)
    return lists


def _begin_state(optimizer: Optimizer, parameter: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = optimizer.state[parameter]
    state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
    state.update({name: torch.zeros_like(parameter) for name in names})
    return state
