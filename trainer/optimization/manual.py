"""Manual optimization: the module calls `manual_backward` and its optimizers' `step` itself."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..accelerator import local_shard
from ..context import RunContext
from ..utils.errors import bad_input
from .accumulation import restore_gradients
from .base import Optimization
from .config import OptimizerConfig, SavedOrder
from .step import FastOptimizerStep
from .wrappers import parameters_of


class ManualOptimization(Optimization):
    """Adds loss scaling and the hooks to the module's own calls."""

    def __init__(self, context: RunContext, config: OptimizerConfig) -> None:
        super().__init__(context, config)
        refused = {
            "gradient_clip_val": (self._settings.clip_value, "Call self.clip_gradients in training_step"),
            "accumulate_grad_batches": (self._settings.accumulate > 1, "Step every so many batches yourself"),
            "an optimizer's frequency": (config.frequencies, "Choose the optimizer in training_step"),
        }
        for name, (is_set, remedy) in refused.items():
            if is_set:
                message = f"With automatic_optimization = False, {name} would do nothing. {remedy}."
                raise bad_input(ValueError(message))
        self.handles = [OptimizerHandle(fast_step, self) for fast_step in self.optimizer_steps]
        self._backward = context.profiled("backward", context.module.backward)
        self._weight = 1.0
        self._overflowed: dict[int, bool] = {}  # By the `id` of each optimizer that has been unscaled.

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """The step runs once. Note `weight`, which this rank's gradients have in the mean over ranks."""
        self._weight = weight
        return (0,)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """See `Module.manual_backward`."""
        if self._overflowed and any(fast_step.has_stepped for fast_step in self.optimizer_steps):
            self._update_scale()  # This begins another update within one step, which needs a new loss scale.
        with self._context.precision.outside_forward():
            self._hooks.on_before_backward(loss)
            self._run_backward(loss, *args, **kwargs)
            self._hooks.on_after_backward()

    def _run_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._backward(loss if self._scaler is None else self._scaler.scale(loss), *args, **kwargs)

    def clip(self, optimizer: Optimizer, value: float | None, algorithm: str | None) -> None:
        """See `Module.clip_gradients`."""
        self._unscale(optimizer.optimizer if isinstance(optimizer, OptimizerHandle) else optimizer)
        super().clip(optimizer, value, algorithm)

    def _unscale(self, optimizer: Optimizer) -> bool:
        """Undo the fp16 loss scale, at most once per update, and return whether the gradients overflowed."""
        if self._scaler is None or all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return False
        if id(optimizer) not in self._overflowed:
            self._overflowed[id(optimizer)] = self._strategy.unscale(
                optimizer, self._context.precision.unscale
            )
        return self._overflowed[id(optimizer)]

    def step(
        self, fast_step: FastOptimizerStep, closure: Callable[[], Any] | None, options: dict[str, Any]
    ) -> Any:
        """Step one optimizer, unless its gradients overflowed."""
        loss = None
        if closure is not None and (self._scaler is not None or not fast_step.wants_closure):
            loss = closure()
        elif closure is not None:
            return fast_step.step(lambda: self._evaluate(fast_step, closure), **options)
        with self._context.precision.outside_forward():
            overflowed = self._unscale(fast_step.optimizer)
            self._hooks.on_before_optimizer_step(fast_step.optimizer)
            if not overflowed:
                self._context.profiled("optimizer", fast_step.step)(**options)
            fast_step.has_stepped = True
        return loss

    def _evaluate(self, fast_step: FastOptimizerStep, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._hooks.on_before_optimizer_step(fast_step.optimizer)
        return self._strategy.mean_loss(loss, self._weight) if isinstance(loss, Tensor) else loss

    def state_dict(self) -> dict[str, Any]:
        """The fp16 loss scale and the gradients: only the module knows whether it is accumulating them."""
        return {
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "gradients": [local_shard(p.grad) for p in self._all_parameters()],
        }

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Load what `state_dict` returned."""
        super().load_state_dict(state, with_gradients)
        if with_gradients:
            restore_gradients(self._all_parameters(), state["gradients"])

    def _reorder(self, state: dict[str, Any], order: SavedOrder) -> None:
        if not order.has_same_parameters:
            state["gradients"] = []

    def end_split(self) -> None:
        """Update the fp16 loss scale, once the optimizers that share a backward pass have stepped."""
        self._update_scale()

    def _update_scale(self) -> None:
        if self._scaler is not None and self._overflowed:
            self._scaler.update()
            self._overflowed.clear()
        for fast_step in self.optimizer_steps:
            fast_step.has_stepped = False


class OptimizerHandle:
    """An optimizer as `Module.optimizers` returns it in manual mode. Other attributes are the optimizer's."""

    def __init__(self, fast_step: FastOptimizerStep, optimization: ManualOptimization) -> None:
        # Through `vars`, since `__setattr__` sets the optimizer's attributes.
        vars(self).update(optimizer=fast_step.optimizer, _fast_step=fast_step, _optimization=optimization)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """`optimizer.step`, with the Trainer's precision and hooks."""
        return self._optimization.step(self._fast_step, closure, options)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """`optimizer.zero_grad`."""
        (self.optimizer if args or kwargs else self._fast_step).zero_grad(*args, **kwargs)

    def toggle_model(self) -> AbstractContextManager[None]:
        """`Module.toggled_optimizer` for this optimizer."""
        return self._optimization._context.module.toggled_optimizer(self.optimizer)  # type: ignore[no-any-return]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that `isinstance` sees the optimizer.
        return type(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.optimizer.__reduce_ex__(protocol)
