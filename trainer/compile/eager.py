"""The step, backward pass and clipping in ordinary PyTorch. A recording traces them, and must match them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..context import RunContext
from ..loops.steps import Call
from ..optimization.automatic import AutomaticOptimization, loss_of
from ..utils import nested
from .logs import HeldLogs, Logged


class Result(NamedTuple):
    """What a step returned and logged."""

    output: Any
    logs: list[Logged]
    loss: Tensor | None

    def named(self) -> Iterator[tuple[str, Any]]:
        """Each value, with its name for an error message."""
        yield from nested.named_leaves(self.output, "output")
        yield from ((f"logged {name!r}", value) for name, value, _, _ in self.logs)


class EagerUpdate:
    """One optimizer's update, as a function of the leaves of `(batch, batch_idx, hiddens)`."""

    def __init__(
        self,
        call: Call,
        structure: nested.Structure,
        optimizer_idx: int,
        optimization: AutomaticOptimization,
        context: RunContext,
    ) -> None:
        self._call = context.precision.wrap(call)
        self._structure = structure
        self._optimizer_idx = optimizer_idx
        self._optimization = optimization
        self._logs = HeldLogs(context.module)
        window = optimization.windows[optimizer_idx]
        self.fast_steps, self.parameters = window.optimizer_steps, window.parameters()

    def forward(self, leaves: list[Any]) -> Result:
        """Run the step."""
        batch, batch_idx, hiddens = nested.unflatten(self._structure, iter(leaves))
        with self._logs as logs:
            output = self._call((batch, batch_idx, self._optimizer_idx, hiddens, 0))
        return Result(output, logs, loss_of(output))

    def gradients(self, leaves: list[Any]) -> Result:
        """Run the step, the backward pass and the clipping."""
        output, logs, loss = self.forward(leaves)
        self.clear_gradients()
        if loss is not None and (trainable := [p for p in self.parameters if p.requires_grad]):
            loss.backward(inputs=trainable)
            self._optimization.clip_parameters(self.parameters, None, None)
        return Result(
            nested.map_tensors(output, Tensor.detach), logs, None if loss is None else loss.detach()
        )

    def clear_gradients(self) -> None:
        """Drop the gradients of the last update."""
        for parameter in self.parameters:
            parameter.grad = None
