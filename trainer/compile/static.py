"""`compile="static"`: each training step, with its backward pass and its update, is one replay."""

import inspect
import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, strided
from torch.nn import RNNBase
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS

from treadle.callbacks import LearningRateMonitor, TerminateOnNaN

from ..context import RunContext
from ..core.hooks import overrides
from ..loops.steps import Arguments, Call
from ..optimization.automatic import AutomaticOptimization
from ..optimization.base import Updates
from ..optimization.step import FastOptimizerStep
from ..optimization.wrappers import parameters_of
from ..utils import nested
from ..utils.messages import notice
from ..utils.torch_private import is_dense, note_stepped, version_of
from . import private
from .audit import TO_A_BUFFER
from .eager import EagerUpdate
from .recording import Recording
from .refusal import refusal

MOST_SHAPES = 16
_KEPT_PER_SHAPE = 3
_MID_UPDATE_HOOKS = (
    "on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward",
    "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step",
)  # fmt: skip
# These only read the loss and the rates, which they can do as well right after the update.
_READ_ONLY_HOOKS = (LearningRateMonitor.on_before_backward, TerminateOnNaN.on_before_backward)


class StaticUpdates(Updates):
    """Replaces the optimization. The loop calls `run` as the step, and that does the whole update."""

    def __init__(self, call: Call, optimization: Updates, context: RunContext) -> None:
        if not isinstance(optimization, AutomaticOptimization):
            raise refusal("in manual mode the module runs its own", "Return the loss in automatic mode")
        _check_run(optimization, context)
        self._call, self._optimization, self._context = call, optimization, context
        self._recordings: dict[Hashable, list[Recording]] = {}  # The one that was used last comes first.

    def optimizer_indices(self, weight: float) -> Sequence[int]:
        """The optimizers that this batch updates, as without compiling."""
        return self._optimization.optimizer_indices(weight)

    def run(self, batch: Any, batch_idx: int, optimizer_idx: int, hiddens: Any, loader_idx: int) -> Any:
        """Replay one optimizer's update, recording it first if need be, and return the step's output."""
        if self._context.settings.updates.accumulate > 1:  # A callback can set it at any time.
            raise refusal("accumulate_grad_batches spreads one over several batches", "Use larger batches")
        leaves: list[Any] = []
        structure = nested.flatten((batch, batch_idx, hiddens), leaves)
        leaves = [_dense(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        known = self._recordings.setdefault((optimizer_idx, structure, *map(_kind, leaves)), [])
        if not known or known[0].change() is not None:
            self._find_or_record(
                known, (batch, batch_idx, optimizer_idx, hiddens, loader_idx), structure, leaves
            )
        recording, log_buffer = known[0], self._context.metric_tracker.buffer
        recording.replays += 1
        output, logs, loss = recording.replay(leaves)
        for logged in logs:
            log_buffer.record(*logged)
        if loss is not None:
            log_buffer.check_loss(loss)
            self._context.hooks.on_before_backward(loss)
            for fast_step in self._optimization.windows[optimizer_idx].optimizer_steps:
                if fast_step in recording.left_out:
                    _step(fast_step, loss)
                fast_step.has_stepped = True
                note_stepped(fast_step.optimizer)
        return output

    def _find_or_record(
        self, known: list[Recording], arguments: Arguments, structure: nested.Structure, leaves: list[Any]
    ) -> None:
        """Put a recording that is still valid, or a new one, first among those for this kind of batch."""
        if (recording := next((old for old in known if old.change() is None), None)) is not None:
            known.remove(recording)
        else:
            change = known[0].change() if known else None
            if change and len(known) == _KEPT_PER_SHAPE and all(old.replays == 1 for old in known):
                problem = f"training_step depends on {change}, which changes at every step"
                raise refusal(problem, TO_A_BUFFER, known[0].lines.get(change))
            recording = self._record(arguments, structure, leaves)
            _report(recording, leaves, change)
        known[:] = [recording, *known[: _KEPT_PER_SHAPE - 1]]

    def _record(self, arguments: Arguments, structure: nested.Structure, leaves: list[Any]) -> Recording:
        batch, batch_idx, optimizer_idx, hiddens, _ = arguments
        if len(self._recordings) > MOST_SHAPES * len(self._optimization.windows):
            raise refusal(f"the batches come in over {MOST_SHAPES} shapes", "Pad them to a few sizes")
        given = {"batch": batch, "batch_idx": batch_idx, "hiddens": hiddens}
        names = [name for root, value in given.items() for name, _ in nested.named_leaves(value, root)]
        device = self._context.strategy.root_device
        for name, leaf in zip(names, leaves, strict=True):
            if isinstance(leaf, Tensor) and (leaf.device != device or leaf.requires_grad):
                raise refusal(f"{name} is not on {device}, or requires a gradient", "Move or detach it")
        for name, parameter in self._context.module.named_parameters():
            if is_lazy(parameter):
                raise refusal(f"{name} is lazy and has no shape yet", "Run the layer once, in setup")
            if any(private.gradient_hooks(parameter)):
                raise refusal(f"a hook on the gradient of {name} would not run in it", "Remove the hook")
        for name, layer in self._context.module.named_modules():
            has_inner_dropout = isinstance(layer, RNNBase) and layer.dropout and layer.num_layers > 1
            if has_inner_dropout and device.type == "cuda":
                raise refusal(
                    f"cuDNN may replace the dropout state of {name}", "Put nn.Dropout between layers"
                )
        eager = EagerUpdate(self._call, structure, optimizer_idx, self._optimization, self._context)
        return Recording(eager, leaves, names, self._context)


def _dense(tensor: Tensor) -> Tensor:
    """A view with gaps, such as a split, is copied: its strides depend on what it was cut from."""
    if tensor.layout is not strided:
        raise refusal("the batch holds a sparse or jagged tensor", "Make it dense")
    return tensor if is_dense(tensor) else tensor.contiguous()


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.stride()) if isinstance(leaf, Tensor) else leaf is None


def _step(fast_step: FastOptimizerStep, loss: Tensor) -> None:
    """Run the step of an optimizer that is not in the graph, on the gradients that the replay has left."""
    version = version_of(parameters_of(fast_step.optimizer))
    has_moved_unseen = fast_step.watch_weights()

    def closure() -> Tensor:
        if version != version_of(parameters_of(fast_step.optimizer)) or has_moved_unseen():
            raise _needs_closure(fast_step)
        return loss

    fast_step.step(closure if fast_step.wants_closure else None)


def _needs_closure(fast_step: FastOptimizerStep) -> RuntimeError:
    name = type(fast_step.optimizer).__name__
    return refusal(f"{name} evaluates the loss several times in one", "Choose another optimizer")


def _check_run(optimization: AutomaticOptimization, context: RunContext) -> None:
    private.check_names()
    if context.strategy.world_size > 1:
        raise refusal("several processes must exchange gradients in the middle of it", "Set devices=1")
    if context.precision.scaler is not None:
        raise refusal('"16-mixed" skips those that overflow', 'Set precision="bf16-mixed"')
    if context.settings.torch.detect_anomaly:
        raise refusal("detect_anomaly must look at each operation as it runs", "Turn it off")
    if context.strategy.root_device.type not in ("cpu", "cuda"):
        raise refusal(
            f"none can be recorded on {context.strategy.root_device}", "Train on a CPU or with CUDA"
        )
    for fast_step in optimization.optimizer_steps:
        if isinstance(fast_step.optimizer, LBFGS):
            raise _needs_closure(fast_step)
    for owner in (context.module, *context.module.trainer.callbacks):
        for name in _MID_UPDATE_HOOKS:
            if overrides(owner, name) and getattr(type(owner), name) not in _READ_ONLY_HOOKS:
                code = getattr(inspect.unwrap(getattr(owner, name)), "__code__", None)
                raise refusal(
                    f"{type(owner).__name__}.{name} must run in the middle of it",
                    "Move its work to on_train_batch_end, where the gradients are still there",
                    code and (code.co_filename, code.co_firstlineno),
                )


def _report(recording: Recording, leaves: list[Any], change: str | None) -> None:
    shapes = ", ".join(str(list(leaf.shape)) for leaf in leaves if isinstance(leaf, Tensor))
    gain = "It is no quicker than the eager update."
    if recording.saving > 0:
        steps = math.ceil(recording.seconds / recording.saving)
        gain = f"It saves about {recording.saving * 1e6:,.0f} µs a step, and so pays after {steps:,} steps."
    again = f" again, since {change} changed," if change else ""
    notice(f"Compiled the update for {shapes}{again} in {recording.seconds:.1f} s. {gain}")
