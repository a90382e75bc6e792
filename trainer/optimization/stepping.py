"""One optimizer's `step` and `zero_grad`, by the quickest way that is sure to be right."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from .. import torch_private
from .fused import FusedAdam
from .wrappers import parameters_of as parameters_of

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter)


class Stepper:
    """Steps one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.has_stepped = False
        cls = type(optimizer)
        is_torchs = cls.__module__.startswith("torch.optim.")
        self.wants_closure = cls is LBFGS or (
            not is_torchs and "closure" in inspect.signature(cls.step).parameters
        )
        self._fused = (
            FusedAdam(optimizer)
            if cls in (Adam, AdamW) and all(map(_is_plain, parameters_of(optimizer)))
            else None
        )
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
            options["closure"] = closure
        is_watched = torch_private.is_profiled() or not torch_private.is_step_plain(optimizer)
        if options or self._bare_step is None or is_watched:
            if self._fused:
                self._fused.step_aside()
            return optimizer.step(**options)
        torch_private.note_stepped(optimizer)
        was_enabled = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            return None if self._fused and self._fused.step() else self._bare_step(optimizer)
        finally:
            torch_private.set_grad_enabled(was_enabled)


def _is_plain(parameter: Tensor) -> bool:
    """Not a sharded, sparse or quantized parameter, whose memory is not its own to describe."""
    return type(parameter) in _PLAIN_TYPES and parameter.layout is torch.strided
