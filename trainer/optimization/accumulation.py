"""Gradient accumulation: weighting several losses so that they make the gradient of one large batch."""

import math
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..accelerator import local_shard
from ..distributed.strategy import Strategy, Weight
from ..utils import nested
from ..utils.messages import describe, warn
from .step import FastOptimizerStep
from .wrappers import parameters_of


class WindowState(TypedDict):
    """An unfinished accumulation window, as a checkpoint holds it."""

    unit: Weight
    total: float
    gradients: list[Tensor | None]


class AccumulationWindow:
    """The gradients that build up before one update, for the optimizers that share a loss.

    They hold the sum of weight * gradient, divided by `unit`. The unit is the total weight that the
    window would have if every loss weighed as much as the first, so equal batches are scaled exactly as
    `loss / N` scales them. They are corrected for the real `total` at the end.
    """

    def __init__(self, optimizer_steps: list[FastOptimizerStep], strategy: Strategy) -> None:
        self.optimizer_steps = optimizer_steps
        self._strategy = strategy
        self.unit: Weight = 1
        self.total: float | None = None  # The sum of the weights; `None` before the first backward pass.
        self.loss: Tensor | None = None
        self.set_aside: dict[Tensor, Tensor | None] = {}
        """This window's gradients of shared parameters, while `.grad` holds another window's."""
        self._is_reentrant: bool | None = None

    def parameters(self) -> list[Tensor]:
        """The parameters that the window's optimizers train."""
        if len(self.optimizer_steps) == 1:
            return parameters_of(self.optimizer_steps[0].optimizer)
        by_id = {id(p): p for fast_step in self.optimizer_steps for p in parameters_of(fast_step.optimizer)}
        return list(by_id.values())

    def is_reentrant(self, loss: Tensor) -> bool:
        """Whether the window's losses use reentrant activation checkpointing, judging by the first."""
        if self._is_reentrant is None:
            self._is_reentrant = _graph_has_node(loss, "CheckpointFunctionBackward")
        return self._is_reentrant

    def add(self, loss: Tensor, weight: float) -> Tensor:
        """Count a loss into the window, which has its unit, and return it scaled for the backward pass."""
        self.total = (self.total or 0) + weight
        if isinstance(self.unit, Tensor) or weight == 0:
            return loss * (weight / self.unit)
        return loss if weight == self.unit else loss / (self.unit / weight)

    def state_dict(self) -> WindowState:
        """The gradients and weights so far, of a window that has begun."""
        assert self.total is not None
        gradients = [local_shard(self.set_aside.get(p, p.grad)) for p in self.parameters()]
        return {"unit": self.unit, "total": self.total, "gradients": gradients}

    def load_state_dict(self, state: WindowState | None) -> None:
        """Load what `state_dict` returned, or empty the window if given `None`."""
        self.total = None
        if state is not None:
            unit = state["unit"]
            self.unit = unit.to(self._strategy.root_device) if isinstance(unit, Tensor) else unit
            self.total = state["total"]
            restore_gradients(self.parameters(), state["gradients"])


def loss_weight(output: Any, batch_weight: float | None) -> float:
    """How much a loss counts: 0 for a filler batch, else the output's `loss_weight`, else the batch's."""
    if batch_weight == 0:
        return batch_weight
    given = nested.field(output, "loss_weight")
    if given is None and batch_weight is not None:
        return batch_weight
    if given is None:
        warn(
            "The batch's size is not known, so each loss counts as 1 in its update. "
            'Return "loss_weight" too.'
        )
        return 1
    # This waits for the GPU. It has to, since a loss of no weight may be NaN and must be left out.
    number = given.item() if hasattr(given, "item") and math.prod(given.shape) == 1 else given
    if not isinstance(number, int | float) or not number >= 0:
        raise TypeError(
            f"training_step returned a loss_weight that is {describe(number)}. "
            "Expected one number, 0 or more."
        )
    return number


@torch.no_grad()
def scale_gradients(parameters: list[Tensor], factor: Weight) -> None:
    """Multiply the gradients in place, unless the factor is known to be 1."""
    if isinstance(factor, Tensor) or not math.isclose(factor, 1, rel_tol=1e-12):
        for parameter in parameters:
            if parameter.grad is not None:
                local_shard(parameter.grad).mul_(factor)


def restore_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Give each parameter a copy of its saved gradient, which for a sharded one is this rank's shard."""
    for parameter, gradient in zip(parameters, gradients, strict=False):
        if gradient is not None and local_shard(parameter) is not parameter:
            parameter.grad = torch.empty_like(parameter)
            local_shard(parameter.grad).copy_(gradient)
        else:
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


def _graph_has_node(loss: Tensor, name: str) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == name:
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False
