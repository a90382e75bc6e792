"""One optimizer's `step` and `zero_grad`, by the quickest way that is sure to be right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from .. import torch_private

_FUSED_TYPES = (torch.float32, torch.float64)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

# Parameters, gradients, the three kinds of moments, and step counts.
_Lists = tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor], list[Tensor], list[Tensor]]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters as they are now: groups can be added and changed during a run."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Stepper:
    """Steps one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.has_stepped = False
        cls = type(optimizer)
        is_torchs = cls.__module__.startswith("torch.optim.")
        self.wants_closure = cls is LBFGS or not is_torchs
        self._is_adam = cls in (Adam, AdamW)
        self._bare_step = torch_private.bare_step(optimizer) if is_torchs else None
        self._clears_plainly = cls.zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer)

    def zero_grad(self) -> None:
        """`optimizer.zero_grad()`, most of whose time goes on wrappers."""
        if not self._clears_plainly:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """`optimizer.step()`."""
        optimizer, self.has_stepped = self.optimizer, True
        if closure is not None:
            return optimizer.step(closure=closure, **options)
        if options or self._bare_step is None or not torch_private.is_step_plain(optimizer):
            return optimizer.step(**options)
        torch_private.note_stepped(optimizer)
        was_enabled = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            return None if self._is_adam and step_fused(optimizer) else self._bare_step(optimizer)
        finally:
            torch_private.set_grad_enabled(was_enabled)


def step_fused(optimizer: Optimizer) -> bool:
    """Update through torch's fused Adam kernel if that is sure to be right, and return whether it was.

    The kernel is silently wrong unless each parameter, its gradient and its moments are dense and lie
    alike in memory. The optimizer's options and the form of its state stay as the user made them.
    """
    work = []
    for group in optimizer.param_groups:
        lists = _fusable_lists(optimizer, group) if _leaves_the_choice(group) else None
        if lists is None:
            return False
        work.append((group, lists))
    for group, (*tensors, steps) in work:
        if steps:
            torch_private.fused_adam(tensors, steps, group)
            increment_version(tensors[0])  # The kernel does not, which would hide autograd's in-place errors.
    return True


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
    lists: _Lists = ([], [], [], [], [], [])
    parameters, gradients, *moments, steps = lists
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
        gradients.append(gradient)
        steps.append(step)
    return lists


def _begin_state(optimizer: Optimizer, parameter: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = optimizer.state[parameter]
    state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
    state.update({name: torch.zeros_like(parameter) for name in names})
    return state
