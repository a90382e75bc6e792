"""The gradients that several losses add up before one update."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from ..accelerator import local_shard
from ..distributed.strategy import Strategy, Weight
from .base import restore_gradients
from .stepping import FastOptimizerStep
from .wrappers import parameters_of


class AccumulationWindow:
    """The accumulation window of the optimizers that share a loss.

    Its gradients are the sum of weight * gradient, divided by `unit`. The unit is the total weight that
    the first loss suggests, so equal batches are scaled exactly as `loss / N` would scale them.
    """

    def __init__(self, steppers: list[FastOptimizerStep], strategy: Strategy) -> None:
        self.optimizer_steps, self._strategy = steppers, strategy
        self.unit: Weight = 1
        self.total: float | None = None
        """The sum of the weights so far; `None` before the first backward pass."""
        self.loss: Tensor | None = None
        self.set_aside: dict[Tensor, Tensor | None] = {}
        """Its gradients of parameters that another window trains too, while that one has its turn."""
        self._recomputes: bool | None = None

    def parameters(self) -> list[Tensor]:
        """What the window's optimizers train."""
        if len(self.optimizer_steps) == 1:
            return parameters_of(self.optimizer_steps[0].optimizer)
        return list(
            {id(p): p for stepper in self.optimizer_steps for p in parameters_of(stepper.optimizer)}.values()
        )

    def recomputes(self, loss: Tensor) -> bool:
        """Whether its losses use reentrant activation checkpointing. The first one is taken for all."""
        if self._recomputes is None:
            self._recomputes = "CheckpointFunctionBackward" in (node.name() for node in _graph_of(loss))
        return self._recomputes

    def weigh(self, loss: Tensor, weight: float, expected_losses: float) -> Tensor:
        """Count a loss in, and return it scaled for the backward pass."""
        if self.total is None:
            self.unit, self.total = self._strategy.choose_unit(weight * expected_losses or 1), 0
        self.total += weight
        if isinstance(self.unit, Tensor) or weight == 0:
            return loss * (weight / self.unit)
        return loss if weight == self.unit else loss / (self.unit / weight)

    def state_dict(self) -> dict[str, Any] | None:
        """The pending gradients, if there are any."""
        if self.total is None:
            return None
        gradients = [local_shard(self.set_aside.get(p, p.grad)) for p in self.parameters()]
        return {"unit": self.unit, "total": self.total, "gradients": gradients}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Take back what `state_dict` returned."""
        self.total = None
        if state is not None:
            unit, self.total = state["unit"], state["total"]
            self.unit = unit.to(self._strategy.root_device) if isinstance(unit, Tensor) else unit
            restore_gradients(self.parameters(), state["gradients"])


def _graph_of(loss: Tensor) -> Iterator[Node]:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node
