"""`compile="static"`: each training step, with its backward pass and its update, is one replay."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..context import RunContext
from ..loops.steps import Call
from ..optimization.automatic import AutomaticOptimization
from ..optimization.base import Updates
from ..optimization.step import FastOptimizerStep
from ..optimization.wrappers import parameters_of
from ..utils import nested
from ..utils.messages import warn
from ..utils.torch_private import is_dense, note_stepped, version_of
from .capture import CapturedStep
from .checks import check_run, needs_closure
from .logs import Logged
from .recording import Recording
from .refusal import Uncaptured, refusal


class StaticUpdates(Updates):
    """Replaces the optimization. The loop calls `run` as the step, and that does the whole update.

    It changes nothing in the module or in `optimization`, so a run can drop it and go on uncompiled. With
    `may_give_up` it does so by itself, with a warning, if Dynamo cannot capture the step.
    """

    def __init__(self, call: Call, optimization: Updates, context: RunContext, may_give_up: bool) -> None:
        if not isinstance(optimization, AutomaticOptimization):
            raise refusal("in manual mode the module runs its own", "Return the loss in automatic mode")
        check_run(context)
        self._optimization, self._context, self._may_give_up = optimization, context, may_give_up
        self._uncompiled, self._has_given_up = call.in_precision(context), False
        # Autocast goes into the graph, so that the backward pass is outside it. A default dtype cannot.
        precision = context.precision
        call = call if precision.stored_type else self._uncompiled
        recorders = [partial(Recording, window, optimization, context) for window in optimization.windows]
        self._steps = [CapturedStep(call, record, context) for record in recorders]
        self._runs = [precision.wrap(step.run) if precision.stored_type else step.run for step in self._steps]

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """The optimizers that this batch updates, as without compiling."""
        return self._optimization.optimizer_indices(weight)

    def backward(
        self, optimizer_idx: int, output: Any, weight: float | None, share: float, updates_now: bool
    ) -> None:
        """A replay includes the backward pass, so this runs one only for an uncompiled step."""
        if self._has_given_up:
            self._optimization.backward(optimizer_idx, output, weight, share, updates_now)

    def update(self, optimizer_idx: int, rerun_step: Callable[[], Any] | None) -> None:
        """A replay includes the update, so this steps the optimizers only after an uncompiled step."""
        if self._has_given_up:
            self._optimization.update(optimizer_idx, rerun_step)

    def run(self, batch: Any, batch_idx: int, optimizer_idx: int, hiddens: Any, loader_idx: int) -> Any:
        """Replay one optimizer's update, recording it first if need be, and return the step's output."""
        context, arguments = self._context, (batch, batch_idx, optimizer_idx, hiddens, loader_idx)
        if self._has_given_up:
            return self._uncompiled(arguments)
        if context.settings.updates.accumulate > 1:  # A callback can set it at any time.
            raise refusal("accumulate_grad_batches spreads one over several batches", "Use larger batches")
        if context.module.truncated_bptt_steps:
            arguments = (nested.map_tensors(batch, _dense), *arguments[1:])
        try:
            output, logs, loss = self._runs[optimizer_idx](arguments)
        except Uncaptured as error:
            if not self._may_give_up:
                raise
            reason = str(error)
        else:
            self._finish(optimizer_idx, logs, loss)
            return output
        self._has_given_up = True
        output = self._uncompiled(arguments)  # If the step has a mistake, its own error says more.
        warn(reason)
        return output

    def _finish(self, optimizer_idx: int, logs: list[Logged], loss: Tensor | None) -> None:
        """Do what is left after a replay: log, store the gradients, and step the other optimizers."""
        context = self._context
        log_buffer = context.metric_tracker.buffer
        for logged in logs:
            log_buffer.record(*logged)
        fast_steps = self._optimization.windows[optimizer_idx].optimizer_steps
        if loss is None:
            for fast_step in fast_steps:
                fast_step.zero_grad()
            return
        recording = self._steps[optimizer_idx].recording
        recording.store_gradients()
        log_buffer.check_loss(loss)
        if context.hooks.on_before_backward:
            context.hooks.on_before_backward(loss)
        for fast_step in fast_steps:
            if fast_step in recording.left_out:
                _step(fast_step, loss)
            fast_step.has_stepped = True
            note_stepped(fast_step.optimizer)


def _dense(tensor: Tensor) -> Tensor:
    """A split is copied, or its strides would depend on the length of the sequence that it was cut from."""
    return tensor if is_dense(tensor) else tensor.contiguous()


def _step(fast_step: FastOptimizerStep, loss: Tensor) -> None:
    """Run the step of an optimizer that is not in the graph, on the gradients that the replay has left."""
    version = version_of(parameters_of(fast_step.optimizer))
    has_moved_unseen = fast_step.watch_weights()

    def closure() -> Tensor:
        if version != version_of(parameters_of(fast_step.optimizer)) or has_moved_unseen():
            raise needs_closure(fast_step.optimizer)
        return loss

    fast_step.step(closure if fast_step.wants_closure else None)
