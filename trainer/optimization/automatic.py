"""Automatic optimization: Treadle runs the backward pass, then unscales, clips and steps."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..context import RunContext
from ..utils import nested
from ..utils.messages import describe
from ..utils.torch_private import run_backward, version_of
from .accumulation import AccumulationWindow, loss_weight, scale_gradients
from .base import Optimization
from .config import OptimizerConfig, SavedOrder
from .step import FastOptimizerStep
from .wrappers import parameters_of


class AutomaticOptimization(Optimization):
    """After each training step the batch loop calls `backward`, and `update` if the window ends there.

    If the step takes `optimizer_idx`, each optimizer has its own accumulation window. Otherwise all share
    one. Both methods run for every batch, so they test whether a hook is defined before they call it.
    """

    def __init__(self, context: RunContext, config: OptimizerConfig, takes_optimizer_idx: bool) -> None:
        super().__init__(context, config)
        if config.frequencies and not takes_optimizer_idx and len(config.optimizers) > 1:
            raise TypeError(
                'With "frequency" the optimizers alternate, so training_step must take optimizer_idx.'
            )
        if self._scaler is not None and any(isinstance(o, LBFGS) for o in config.optimizers):
            raise ValueError(
                'LBFGS cannot work with the loss scaling of "16-mixed". Use precision="bf16-mixed".'
            )
        self.windows = [AccumulationWindow(self.optimizer_steps, self._strategy)]
        self._cycle: list[tuple[int]] = []  # With frequencies: the `optimizer_idx` of each batch, repeating.
        if takes_optimizer_idx and config.optimizers:
            self.windows = [AccumulationWindow([one], self._strategy) for one in self.optimizer_steps]
            self._cycle = [(index,) for index, count in enumerate(config.frequencies) for _ in range(count)]
        self._all_indices = tuple(range(len(self.windows)))
        counts = Counter(parameter for window in self.windows for parameter in window.parameters())
        self._shared = [parameter for parameter, count in counts.items() if count > 1]
        self._shared_owner = self.windows[0]  # The window whose gradients the shared parameters now hold.
        self._has_unscaled = self._is_distributed = False
        self._last_total: float = 1
        self._check_loss = context.metric_tracker.buffer.check_loss
        self._run_backward = context.profiled("backward", self._backward_into)
        self._run_step = context.profiled("optimizer", self._step)

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """Every `optimizer_idx`, or with frequencies the one that gets this batch."""
        cycle = self._cycle
        return cycle[self._context.progress.total_batches % len(cycle)] if cycle else self._all_indices

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """Add the step's gradient to its accumulation window, which the first loss clears."""
        loss = loss_of(output)
        if loss is None:
            return
        self._check_loss(loss)
        window, hooks = self.windows[optimizer_idx], self._hooks
        if self._shared:
            self._swap_in_shared_gradients(window)
        if window.total is None:
            self._zero_grad(window)
        window.loss = loss
        if window.total is None and self._settings.accumulate == 1:
            window.unit = window.total = 1  # The update's only loss needs no weight.
        else:
            loss = self._weigh(window, loss, loss_weight(output, weight), share)
            if loss is None:
                return
        if hooks.on_before_backward:
            hooks.on_before_backward(loss)
        self._run_backward(loss if self._scaler is None else self._scaler.scale(loss), window)
        if hooks.on_after_backward:
            hooks.on_after_backward()

    def update(self, optimizer_idx: int, rerun_step: Callable[[], Any] | None) -> None:
        """Step the optimizers of one accumulation window, which then starts empty."""
        window = self.windows[optimizer_idx]
        ready = self._finish_gradients(window)
        loss, window.loss = window.loss, None
        for fast_step in ready:
            closure = None
            if fast_step.wants_closure or self._hooks.optimizer_step:
                closure = self._make_closure(window, fast_step, loss, rerun_step)
            self._run_step(fast_step, closure)

    def end_split(self) -> None:
        """Update the fp16 loss scale, once no window holds gradients at the present scale."""
        if self._has_unscaled and self._scaler is not None and all(w.total is None for w in self.windows):
            self._scaler.update()
            self._has_unscaled = False

    def close_window(self, is_applied: bool) -> None:
        """Apply pending gradients: those of a short last window, or of optimizers with a frequency."""
        if not is_applied or (self._cycle and self._settings.accumulate > 1):
            for optimizer_idx in self._all_indices:
                self.update(optimizer_idx, None)
            self.end_split()

    def _weigh(self, window: AccumulationWindow, loss: Tensor, weight: float, share: float) -> Tensor | None:
        """Count a loss into its window, and return it scaled, or `None` if it needs no backward pass."""
        if window.total is None:
            accumulate = self._settings.accumulate
            window.unit = weight * (accumulate * share if accumulate > 1 else 1) or 1
        loss = window.add(loss, weight)
        return loss if weight else None  # A mean over no samples may well be NaN.

    def _swap_in_shared_gradients(self, window: AccumulationWindow) -> None:
        """Give the parameters that several windows train this window's gradients as their `.grad`."""
        if window is not self._shared_owner:
            for parameter in self._shared:
                self._shared_owner.set_aside[parameter] = parameter.grad
                parameter.grad = window.set_aside.pop(parameter, None)
            self._shared_owner = window

    def _zero_grad(self, window: AccumulationWindow) -> None:
        hooks = self._hooks
        for fast_step in window.optimizer_steps:
            if hooks.on_before_zero_grad:
                hooks.on_before_zero_grad(fast_step.optimizer)
            if hooks.optimizer_zero_grad:
                progress = self._context.progress
                hooks.optimizer_zero_grad(progress.epoch, progress.batch_idx, fast_step.optimizer)
            else:
                fast_step.zero_grad()

    def _backward_into(self, loss: Tensor, window: AccumulationWindow) -> None:
        """Run the backward pass so that only this window's parameters get gradients."""
        backward = self._hooks.backward or run_backward
        if len(self.windows) == 1:
            backward(loss)
        elif self._hooks.backward or window.is_reentrant(loss):
            # Neither accepts `inputs=`. Autograd also skips parameters that were frozen after the forward.
            frozen = self._freeze_all_but(window.parameters())
            try:
                with self._strategy.confine_backward_to(window.parameters()):
                    backward(loss)
            finally:
                for parameter in frozen:
                    parameter.requires_grad = True
        elif trainable := [parameter for parameter in window.parameters() if parameter.requires_grad]:
            with self._strategy.confine_backward_to(trainable) as inputs:
                run_backward(loss, inputs)

    def _finish_gradients(self, window: AccumulationWindow) -> list[FastOptimizerStep]:
        """Average, unscale and clip the window's gradients, and return the optimizers that can step."""
        total, window.total = window.total, None
        if self._shared:
            self._swap_in_shared_gradients(window)
        if total is None:  # No backward pass ran, so the last update's gradients are still there.
            for fast_step in window.optimizer_steps:
                fast_step.zero_grad()
            return []
        if (self._is_distributed or total != window.unit) and not self._take_mean(window, total):
            return []
        ready, hooks = window.optimizer_steps, self._hooks
        if self._scaler is not None:
            ready = [fast_step for fast_step in ready if self._unscale(fast_step.optimizer)]
        if hooks.on_before_optimizer_step:
            for fast_step in window.optimizer_steps:
                hooks.on_before_optimizer_step(fast_step.optimizer)
        value, algorithm = self._settings.clip_value, self._settings.clip_algorithm
        if hooks.configure_gradient_clipping:
            for fast_step in window.optimizer_steps:
                hooks.configure_gradient_clipping(fast_step.optimizer, value, algorithm)
        elif value:
            self.clip_parameters(window.parameters(), value, algorithm)
        return ready

    def _take_mean(self, window: AccumulationWindow, total: float) -> bool:
        """Turn the window's gradients into their weighted mean, and return whether they had any weight."""
        if total:
            scale_gradients(window.parameters(), window.unit / total)
        return bool(total)

    def _unscale(self, optimizer: Optimizer) -> bool:
        """Undo the fp16 loss scale, and return whether the optimizer has gradients and all are finite."""
        if all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return False
        self._has_unscaled = True
        return not self._strategy.unscale(optimizer, self._context.precision.unscale)

    def _step(self, fast_step: FastOptimizerStep, closure: Callable[[], Any] | None) -> None:
        if self._hooks.optimizer_step:
            progress = self._context.progress
            self._hooks.optimizer_step(progress.epoch, progress.batch_idx, fast_step.optimizer, closure)
            fast_step.has_stepped = True
        else:
            fast_step.step(closure)

    def _make_closure(
        self,
        window: AccumulationWindow,
        fast_step: FastOptimizerStep,
        loss: Tensor | None,
        rerun_step: Callable[[], Any] | None,
    ) -> Callable[[], Tensor | None]:
        """The closure for `optimizer.step`, which reruns the training step and its backward pass.

        Those have just run, so the first call only returns their loss, unless the optimizer has moved the
        parameters or cleared their gradients by then.
        """
        version: object = _version(fast_step.optimizer)
        have_weights_moved = fast_step.watch_weights()

        def closure() -> Tensor | None:
            nonlocal loss, version
            if version != _version(fast_step.optimizer) or have_weights_moved():
                if rerun_step is None or self._settings.accumulate > 1 or self._scaler is not None:
                    raise RuntimeError(
                        f"{type(fast_step.optimizer).__name__} evaluates the loss several times in an "
                        'update, which rules out accumulate_grad_batches and precision="16-mixed". '
                        "Leave them out."
                    )
                with torch.enable_grad():
                    rerun_step()
                self._finish_gradients(window)
                loss, window.loss = window.loss, None
            version = None  # Every later call reruns the step.
            return self._strategy.mean_loss(None if loss is None else loss.detach(), self._last_total)

        return closure

    def state_dict(self) -> dict[str, Any]:
        """The fp16 loss scale, the unfinished accumulation windows, and the schedulers' clocks."""
        return {
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "windows": [None if window.total is None else window.state_dict() for window in self.windows],
            "clocks": [astuple(entry.clock) for entry in self.scheduling.entries],
        }

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Load what `state_dict` returned."""
        super().load_state_dict(state, with_gradients)
        self.scheduling.load_clocks(state["clocks"])
        for window, saved in zip(self.windows, state["windows"], strict=True):
            self._swap_in_shared_gradients(window)
            window.load_state_dict(saved if with_gradients else None)

    def _reorder(self, state: dict[str, Any], order: SavedOrder) -> None:
        saved_indices = map(order.schedulers.get, range(len(self.config.schedulers)))
        state["clocks"] = [None if index is None else state["clocks"][index] for index in saved_indices]
        if not order.has_same_parameters:
            state["windows"] = [None] * len(self.windows)


def loss_of(output: Any) -> Tensor | None:
    """The loss in what `training_step` returned, or `None` to skip the update. Anything else is an error."""
    loss = output if isinstance(output, Tensor) else nested.field(output, "loss")
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss
    if output is None:
        return None
    if loss is None:
        problem, remedy = describe(output), "Return the loss, or None to skip the update"
    elif isinstance(loss, Tensor) and loss.numel() != 1:
        problem, remedy = f"a loss that is {describe(loss)}", "Reduce it, with .mean() for example"
    else:
        problem = f"a loss that is {describe(loss)} with no gradient"
        remedy = "Compute it from trainable parameters, without .item(), .detach() or no_grad"
    raise TypeError(
        f"training_step returned {problem}. Expected a tensor of one element with a gradient, or a mapping, "
        f'dataclass or named tuple that has one as "loss". {remedy}.'
    )


def _version(optimizer: Optimizer) -> object:
    """A value that changes when the optimizer moves its parameters or clears their gradients."""
    parameters = parameters_of(optimizer)
    return version_of(parameters), [parameter.grad is None for parameter in parameters]
