"""Automatic mode: Treadle runs the backward pass and the updates."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from ..context import RunContext
from ..utils import nested
from ..utils.messages import describe, warn
from ..utils.torch_private import run_backward, version_of
from .base import Optimization
from .configuration import OptimizerConfig, SavedOrder
from .scheduling import Scheduling
from .stepping import FastOptimizerStep
from .window import AccumulationWindow
from .wrappers import parameters_of


def loss_of(output: Any) -> Tensor | None:
    """The loss in what `training_step` returned, checked."""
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


class AutomaticOptimization(Optimization):
    """One window for each optimizer if the step takes `optimizer_idx`, and otherwise one for all."""

    def __init__(self, context: RunContext, configuration: OptimizerConfig, takes_turns: bool) -> None:
        super().__init__(context, configuration)
        if configuration.frequencies and not takes_turns and len(self.optimizer_steps) > 1:
            raise TypeError(
                'With "frequency" the optimizers take turns, so training_step must take optimizer_idx.'
            )
        if self._scaler is not None and any(isinstance(o, LBFGS) for o in configuration.optimizers):
            raise ValueError(
                'LBFGS cannot work with the loss scaling of "16-mixed". Use precision="bf16-mixed".'
            )
        groups = [[stepper] for stepper in self.optimizer_steps] if takes_turns else []
        self.windows = [
            AccumulationWindow(steppers, self._strategy) for steppers in groups or [self.optimizer_steps]
        ]
        self._all_turns = tuple(range(len(self.windows)))
        cycle = configuration.frequencies if takes_turns else []
        self._cycle = [(index,) for index, count in enumerate(cycle) for _ in range(count)]
        counts = Counter(parameter for window in self.windows for parameter in window.parameters())
        self._shared = [parameter for parameter, count in counts.items() if count > 1]
        self._holder = self.windows[0]  # Whose gradients the shared parameters hold.
        self._is_unscaled = False
        self._last_total: float = 1
        self._scheduling = Scheduling(
            configuration, self.optimizer_steps, context.metric_tracker, self._module.lr_scheduler_step
        )
        self._watch = context.metric_tracker.buffer.check_loss
        self._run_backward = context.profiled("backward", self._backward_into)
        self._run_step = context.profiled("optimizer", self._step)

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """Every optimizer's turn, or with frequencies the one whose batch this is."""
        cycle = self._cycle
        return cycle[self._context.progress.total_batches % len(cycle)] if cycle else self._all_turns

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """Add the step's gradient to its window."""
        loss = loss_of(output)
        if not self._strategy.runs_backward(loss is not None) or loss is None:
            return
        self._watch(loss)
        window, hooks = self.windows[optimizer_idx], self._hooks
        if self._shared:
            self._hand_shared_to(window)
        if window.total is None:
            self._zero_grad(window)
        window.loss = loss
        if window.total is None and self._settings.accumulate == 1 and self._strategy.world_size == 1:
            window.unit = window.total = 1  # The update's only loss needs no weight.
        elif (loss := self._weighted(window, loss, _weight_of(output, weight), share, updates_now)) is None:
            return
        if hooks.on_before_backward:
            hooks.on_before_backward(loss)
        self._run_backward(loss if self._scaler is None else self._scaler.scale(loss), window)
        if hooks.on_after_backward:
            hooks.on_after_backward()

    def _weighted(
        self, window: AccumulationWindow, loss: Tensor, weight: float, share: float, updates_now: bool
    ) -> Tensor | None:
        """Count a loss into its window, and return it scaled, or `None` if it needs no backward pass."""
        accumulate, hooks = self._settings.accumulate, self._hooks
        loss = window.weigh(loss, weight, accumulate * share if accumulate > 1 else 1)
        if self._strategy.world_size == 1:  # A mean over no samples may well be NaN.
            return loss if weight else None
        if updates_now and window.total is not None and not (hooks.backward or hooks.on_after_backward):
            self._strategy.before_last_backward(window.parameters(), window.unit, window.total)
        return loss

    def _hand_shared_to(self, window: AccumulationWindow) -> None:
        if window is not self._holder:
            for parameter in self._shared:
                self._holder.set_aside[parameter] = parameter.grad
                parameter.grad = window.set_aside.pop(parameter, None)
            self._holder = window

    def _zero_grad(self, window: AccumulationWindow) -> None:
        hooks = self._hooks
        for stepper in window.optimizer_steps:
            if hooks.on_before_zero_grad:
                hooks.on_before_zero_grad(stepper.optimizer)
            if hooks.optimizer_zero_grad:
                hooks.optimizer_zero_grad(
                    self._context.progress.epoch, self._context.progress.batch_idx, stepper.optimizer
                )
            else:
                stepper.zero_grad()

    def _backward_into(self, loss: Tensor, window: AccumulationWindow) -> None:
        if len(self.windows) == 1:
            (self._hooks.backward or run_backward)(loss)
        elif self._hooks.backward or window.recomputes(loss):  # Neither can be told which gradients to fill.
            frozen = self._freeze_all_but(window.parameters())  # Autograd passes over what is frozen by now.
            try:
                with self._strategy.confined_to(window.parameters()):
                    (self._hooks.backward or run_backward)(loss)
            finally:
                for parameter in frozen:
                    parameter.requires_grad = True
        elif own := [parameter for parameter in window.parameters() if parameter.requires_grad]:
            with self._strategy.confined_to(own) as inputs:
                run_backward(loss, inputs)

    def update(self, optimizer_idx: int, again: Callable[[], Any] | None) -> None:
        """Apply the turn's window."""
        window = self.windows[optimizer_idx]
        ready = self._prepare(window)
        loss, window.loss = window.loss, None
        for stepper in ready:
            closure = None
            if stepper.wants_closure or self._hooks.optimizer_step:
                closure = self._closure(optimizer_idx, stepper, loss, again)
            self._run_step(stepper, closure)

    def _prepare(self, window: AccumulationWindow) -> list[FastOptimizerStep]:
        """Make the window's gradients final, and return the optimizers that can step on them."""
        total, window.total = window.total, None
        is_mean = type(total) is int and type(window.unit) is int and total == window.unit
        if self._shared:
            self._hand_shared_to(window)
        if not is_mean or self._strategy.world_size > 1:
            if total is None:  # No backward pass has cleared the last update's gradients.
                for stepper in window.optimizer_steps:
                    stepper.zero_grad()
            self._last_total = 0 if total is None else total
            if not self._strategy.finish_gradients(window.parameters(), window.unit, total):
                return []
        ready, hooks = window.optimizer_steps, self._hooks
        if self._scaler is not None:
            ready = [stepper for stepper in ready if self._unscale(stepper)]
        if hooks.on_before_optimizer_step:
            for stepper in window.optimizer_steps:
                hooks.on_before_optimizer_step(stepper.optimizer)
        value, algorithm = self._settings.clip_value, self._settings.clip_algorithm
        if hooks.configure_gradient_clipping:
            for stepper in window.optimizer_steps:
                hooks.configure_gradient_clipping(stepper.optimizer, value, algorithm)
        elif value:
            self.clip_parameters(window.parameters(), value, algorithm)
        return ready

    def _unscale(self, stepper: FastOptimizerStep) -> bool:
        if all(parameter.grad is None for parameter in parameters_of(stepper.optimizer)):
            return False
        self._is_unscaled = True
        return not self._strategy.unscale(stepper.optimizer, self._context.precision.unscale)

    def _step(self, stepper: FastOptimizerStep, closure: Callable[[], Any] | None) -> None:
        if self._hooks.optimizer_step:
            progress = self._context.progress
            self._hooks.optimizer_step(progress.epoch, progress.batch_idx, stepper.optimizer, closure)
            stepper.has_stepped = True
        else:
            stepper.step(closure)

    def _closure(
        self,
        optimizer_idx: int,
        stepper: FastOptimizerStep,
        loss: Tensor | None,
        again: Callable[[], Any] | None,
    ) -> Callable[[], Tensor | None]:
        """Its first call is answered by the step that has just run, if the parameters have not moved."""
        window = self.windows[optimizer_idx]
        version: object = _version(stepper)
        has_moved_unseen = stepper.watch_weights()

        def closure() -> Tensor | None:
            nonlocal loss, version
            if version != _version(stepper) or has_moved_unseen():
                if again is None or self._settings.accumulate > 1 or self._scaler is not None:
                    raise RuntimeError(
                        f"{type(stepper.optimizer).__name__} evaluates the loss several times in an update, "
                        'which rules out accumulate_grad_batches and precision="16-mixed". Leave them out.'
                    )
                with torch.enable_grad():
                    again()
                self._prepare(window)
                loss, window.loss = window.loss, None
            version = None
            return self._strategy.mean_loss(None if loss is None else loss.detach(), self._last_total)

        return closure

    def end_split(self) -> None:
        """Adjust the loss scale, once no window holds gradients at the present one."""
        if self._is_unscaled and self._scaler is not None and all(w.total is None for w in self.windows):
            self._scaler.update()
            self._is_unscaled = False

    def close_window(self, is_applied: bool) -> None:
        """`global_step` is about to advance: apply whatever is still pending."""
        if not is_applied or (self._cycle and self._settings.accumulate > 1):
            for optimizer_idx in self._all_turns:
                self.update(optimizer_idx, None)
            self.end_split()

    def after_update(self) -> None:
        """`global_step` has advanced: the schedulers follow."""
        self._scheduling.after_update()

    def after_batches(self) -> None:
        """An epoch's batches have run, and its validation has not."""
        self._scheduling.after_batches(self._context.progress.epoch)

    def after_validation(self, names: set[str], ends_epoch: bool) -> None:
        """A whole validation has ended, which logged these names."""
        self._scheduling.after_validation(self._context.progress.epoch, names, ends_epoch)

    def after_epoch(self) -> None:
        """An epoch's hooks have run."""
        self._scheduling.after_epoch(self._context.progress.epoch)

    def state_dict(self) -> dict[str, Any]:
        """Also the pending gradients, and the schedulers' clocks."""
        windows = [window.state_dict() for window in self.windows]
        return super().state_dict() | {"windows": windows, "clocks": self._scheduling.state_dict()}

    def load_state_dict(self, state: dict[str, Any], with_gradients: bool) -> None:
        """Take back what `state_dict` returned."""
        super().load_state_dict(state, with_gradients)
        self._scheduling.load_state_dict(state["clocks"])
        for window, saved in zip(self.windows, state["windows"], strict=True):
            self._hand_shared_to(window)
            window.load_state_dict(saved if with_gradients else None)

    def _reorder(self, state: dict[str, Any], order: SavedOrder) -> None:
        origins = map(order.schedulers.get, range(len(self.config.schedulers)))
        state["clocks"] = [None if origin is None else state["clocks"][origin] for origin in origins]
        if not order.has_same_parameters:
            state["windows"] = [None] * len(self.windows)


def _version(stepper: FastOptimizerStep) -> object:
    """It changes when an optimizer moves its parameters, or clears their gradients."""
    parameters = parameters_of(stepper.optimizer)
    return version_of(parameters), [parameter.grad is None for parameter in parameters]


def _weight_of(output: Any, weight: float | None) -> float:
    """How much a loss counts: nothing for a filler, else its `loss_weight`, else its samples."""
    given = None if weight == 0 else nested.field(output, "loss_weight")
    if given is None:
        if weight is None:
            warn(
                "The batch's size is not known, so each loss counts as 1 in its update. "
                'Return "loss_weight" too.'
            )
        return 1 if weight is None else weight
    # This waits for one on the accelerator: a loss of no weight may be NaN, and must not reach the gradients.
    number = given.item() if hasattr(given, "item") and math.prod(given.shape) == 1 else given
    if not isinstance(number, int | float) or not number >= 0:
        raise TypeError(
            f"training_step returned a loss_weight that is {describe(number)}. "
            "Expected one number, 0 or more."
        )
    return number
