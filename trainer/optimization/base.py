"""The interface that the loops call, and what automatic and manual optimization share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..accelerator import local_shard
from ..context import RunContext
from .config import OptimizerConfig, SavedOrder
from .scheduling import Scheduling
from .step import FastOptimizerStep
from .wrappers import parameters_of


class Updates:
    """What the batch loop calls around each step. Evaluation uses this class, which does nothing."""

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """The `optimizer_idx` of each call of the step on a split of `weight` samples times time steps."""
        return (0,)

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """Add the step's gradient to its accumulation window.

        Args:
            optimizer_idx: The optimizer for which the step ran.
            output: What the step returned.
            weight: The samples times time steps in the split: `None` if unknown, and 0 for a filler batch.
            share: How many splits like this one would make the whole batch.
            updates_now: Whether `update` follows.
        """

    def update(self, optimizer_idx: int, rerun_step: Callable[[], Any] | None) -> None:
        """Step on the accumulated gradients. An optimizer that evaluates a closure calls `rerun_step`."""

    def end_split(self) -> None:
        """Called once `update` has run for every optimizer of a split."""


class Optimization(Updates, ABC):
    """A fit's optimizers, and the implementation of the `Module` methods that work on them."""

    def __init__(self, context: RunContext, config: OptimizerConfig) -> None:
        self._context = context
        self._hooks = context.hooks
        self._settings = context.settings.updates
        self._strategy = context.strategy
        self._scaler = context.precision.scaler
        self.config = config
        self.modes = config.modes
        self.optimizer_steps = [FastOptimizerStep(optimizer) for optimizer in config.optimizers]
        self.scheduling = Scheduling(context, config, self.optimizer_steps)
        self.handles: Sequence[Any] = config.optimizers  # What `Module.optimizers` returns.
        self._module_order = {id(p): index for index, p in enumerate(context.module.parameters())}
        self._toggled_off: list[Tensor] = []

    def close_window(self, is_applied: bool) -> None:
        """Called before `global_step` advances. `is_applied` is false if the data ended mid-window."""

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
        elif value:  # In the module's order, so that the norm rounds as that of `model.parameters()` does.
            order = self._module_order
            self._strategy.clip_norm(sorted(parameters, key=lambda p: order.get(id(p), len(order))), value)

    def toggle(self, optimizer: Optimizer) -> None:
        """See `Module.toggle_optimizer`."""
        self.untoggle(optimizer)
        self._toggled_off = self._freeze_all_but(parameters_of(optimizer))

    def untoggle(self, optimizer: Optimizer) -> None:
        """See `Module.untoggle_optimizer`."""
        while self._toggled_off:
            self._toggled_off.pop().requires_grad = True

    def _freeze_all_but(self, kept: list[Tensor]) -> list[Tensor]:
        """Freeze the optimizers' other trainable parameters, and return them."""
        kept_ids = set(map(id, kept))
        frozen = [p for p in self._all_parameters() if p.requires_grad and id(p) not in kept_ids]
        for parameter in frozen:
            parameter.requires_grad = False
        return frozen

    def _all_parameters(self) -> list[Tensor]:
        return [p for fast_step in self.optimizer_steps for p in parameters_of(fast_step.optimizer)]

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What this rank holds between batches, beyond the optimizers' and schedulers' own state."""

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Load what `state_dict` returned, with or without the gradients that were being accumulated."""
        if self.config.saved_order is not None:
            self._reorder(state, self.config.saved_order)
            self.config.saved_order = None
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    @abstractmethod
    def _reorder(self, state: dict[str, Any], order: SavedOrder) -> None:
        """Adapt a checkpoint's state to this run's schedulers and parameters. It is changed in place."""
