"""What the batch loop asks of an optimization, and what automatic and manual mode share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..accelerator import local_shard
from ..context import RunContext
from .configuration import OptimizerConfig, SavedOrder
from .stepping import FastOptimizerStep
from .wrappers import parameters_of


class Updates:
    """What follows each step of a batch. In evaluation, nothing does."""

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """The `optimizer_idx` of each call of the step, for a split of so many samples times time steps."""
        return (0,)

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """Add the step's gradient to its window.

        Args:
            optimizer_idx: Whose turn it is.
            output: What the step returned.
            weight: The samples times time steps in the split: `None` if unknown, and 0 for a filler.
            share: How many splits like this one would make the whole batch.
            updates_now: Whether `update` follows.
        """

    def update(self, optimizer_idx: int, again: Callable[[], Any] | None) -> None:
        """Apply the turn's window. `again` reruns the step, for an optimizer that evaluates a closure."""

    def end_split(self) -> None:
        """Every turn of a split has been updated."""


class Optimization(Updates):
    """A fit's optimizers, and what a module may ask of them."""

    def __init__(self, context: RunContext, configuration: OptimizerConfig) -> None:
        self._context, self._module, self._hooks = context, context.module, context.hooks
        self._settings, self._strategy = context.settings.updates, context.strategy
        self._scaler = context.precision.scaler
        self.config, self.modes = configuration, configuration.modes
        self.optimizer_steps = [FastOptimizerStep(optimizer) for optimizer in configuration.optimizers]
        self.handles: Sequence[Any] = configuration.optimizers
        """What `Module.optimizers` returns."""
        self._positions = {
            id(parameter): index for index, parameter in enumerate(context.module.parameters())
        }
        self._toggled: list[Tensor] = []

    def close_window(self, is_applied: bool) -> None:
        """`global_step` is about to advance. Unless `is_applied`, the data ended before the window did."""

    def after_update(self) -> None:
        """`global_step` has advanced."""

    def after_batches(self) -> None:
        """An epoch's batches have run, and its validation has not."""

    def after_validation(self, names: set[str], ends_epoch: bool) -> None:
        """A whole validation has ended, which logged these names."""

    def after_epoch(self) -> None:
        """An epoch's hooks have run."""

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """See `Module.manual_backward`."""
        raise RuntimeError(
            "manual_backward was called in automatic mode, which runs the backward pass itself. Return the "
            "loss from training_step, or set self.automatic_optimization = False in __init__."
        )

    def clip(self, optimizer: Optimizer, value: float | None, algorithm: str | None) -> None:
        """See `Module.clip_gradients`."""
        self.clip_parameters(parameters_of(optimizer), value, algorithm)

    def clip_parameters(self, parameters: list[Tensor], value: float | None, algorithm: str | None) -> None:
        """Clip these parameters' gradients together. The defaults are the Trainer's."""
        value = self._settings.clip_value if value is None else value
        algorithm = algorithm or self._settings.clip_algorithm or "norm"
        if algorithm not in ("norm", "value"):
            raise ValueError(f"gradient_clip_algorithm expected 'norm' or 'value', received {algorithm!r}.")
        if value and algorithm == "value":
            for gradient in (local_shard(p.grad) for p in parameters if p.grad is not None):
                gradient.detach().clamp_(-value, value)
        elif value:  # In the module's order, so that the norm rounds as that of `model.parameters()`.
            last = len(self._positions)
            self._strategy.clip_norm(
                sorted(parameters, key=lambda p: self._positions.get(id(p), last)), value
            )

    def toggle(self, optimizer: Optimizer) -> None:
        """See `Module.toggle_optimizer`."""
        self.untoggle(optimizer)
        self._toggled = self._freeze_all_but(parameters_of(optimizer))

    def untoggle(self, optimizer: Optimizer) -> None:
        """See `Module.untoggle_optimizer`."""
        while self._toggled:
            self._toggled.pop().requires_grad = True

    def _freeze_all_but(self, own: list[Tensor]) -> list[Tensor]:
        kept = set(map(id, own))
        frozen = [p for p in self._all_parameters() if p.requires_grad and id(p) not in kept]
        for parameter in frozen:
            parameter.requires_grad = False
        return frozen

    def _all_parameters(self) -> list[Tensor]:
        return [
            parameter for stepper in self.optimizer_steps for parameter in parameters_of(stepper.optimizer)
        ]

    def state_dict(self) -> dict[str, Any]:
        """What this process holds between batches, beyond the optimizers' and schedulers' own state."""
        return {"scaler": self._scaler and self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Take back what `state_dict` returned."""
        if (order := self.config.saved_order) is not None:
            self.config.saved_order = None
            self._reorder(state, order)
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _reorder(self, state: dict[str, Any], order: SavedOrder) -> None:
        """Change a checkpoint's state, in place, to suit this run's schedulers and parameters."""


def restore_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Give each parameter a copy of its saved gradient."""
    for parameter, gradient in zip(parameters, gradients, strict=False):
        if gradient is not None and local_shard(parameter) is not parameter:
            parameter.grad = torch.empty_like(parameter)
            local_shard(parameter.grad).copy_(gradient)
        else:
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
