"""Where an optimizer is stepped, in automatic and in manual mode."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from ..accelerator import local_shard
from ..utils import torch_private
from .direct_sgd import step_sgd
from .fused_adam import FusedAdam
from .wrappers import parameters_of, wrapper_chain

_WATCHED_UPDATES = 10
_WATCHED_ELEMENTS = 64


class FastOptimizerStep:
    """Calls one optimizer's `step` and `zero_grad`, by the quickest way that has the same effect.

    torch wraps both methods in hooks and profiler ranges that cost more than a small model's update. For
    torch's own optimizers these wrappers are skipped, Adam takes its fused kernel, and SGD is applied
    directly. Every call first checks that no hook, patch or profiler is waiting for what would be skipped.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.has_stepped = False  # Since the schedulers last looked.
        cls = type(optimizer)
        is_torchs = cls.__module__.startswith("torch.optim.")
        closure = None if is_torchs else inspect.signature(optimizer.step).parameters.get("closure")
        self.wants_closure = closure is not None or any(
            isinstance(o, LBFGS) for o in wrapper_chain(optimizer)
        )
        self._fused = FusedAdam(optimizer) if cls in (Adam, AdamW) else None
        self._is_sgd = cls is SGD
        self._bare_step = torch_private.bare_step(optimizer) if is_torchs else None
        self._always_watch = closure is not None and closure.default is closure.empty
        self._updates_to_watch = 0 if closure is None else _WATCHED_UPDATES

    def zero_grad(self) -> None:
        """Do what `optimizer.zero_grad()` does."""
        if not torch_private.is_zero_grad_plain(self.optimizer):
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Do what `optimizer.step()` does."""
        optimizer = self.optimizer
        self.has_stepped = True
        if closure is not None:
            options["closure"] = closure
        if (
            options
            or self._bare_step is None
            or torch_private.is_profiled()
            or not torch_private.is_step_plain(optimizer)
        ):
            if self._fused:
                self._fused.release()
            return optimizer.step(**options)
        torch_private.note_stepped(optimizer)
        was_enabled = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        try:
            if (self._fused and self._fused.step()) or (self._is_sgd and step_sgd(optimizer)):
                return None
            return self._bare_step(optimizer)
        finally:
            torch_private.set_grad_enabled(was_enabled)

    def watch_weights(self) -> Callable[[], bool]:
        """Return a function that tells whether the weights have moved since this call.

        Some optimizers move them through `.data` before they call the closure, which no version counter
        shows. Comparing values waits for the GPU, so it is done only in the first few updates, unless the
        optimizer requires a closure or has been seen to move the weights.
        """
        if not (self._always_watch or self._updates_to_watch > 0):
            return lambda: False
        self._updates_to_watch -= 1
        before = self._sample_weights()

        def has_moved() -> bool:
            moved = not all(map(torch.equal, before, self._sample_weights()))
            self._always_watch |= moved
            return moved

        return has_moved

    def _sample_weights(self) -> list[Tensor]:
        trained = [p for p in parameters_of(self.optimizer) if p.grad is not None]
        dense = [local_shard(p.detach()) for p in trained if p.layout is torch.strided]
        return [weights.flatten()[:_WATCHED_ELEMENTS].nan_to_num() for weights in dense]
