"""Optimizers with `train()` and `eval()`, such as the schedule-free ones.

These keep one set of weights for training and another for evaluation, and convert the parameters in place.
The conversion rounds. A validation converts there and back, as a plain loop does. A save or a stop must not
change the result, so it puts an exact copy of the training weights into the optimizer's state, and thereby
into the checkpoint.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..accelerator import local_shard
from .wrappers import parameters_of, wrapper_chain

_TRAINING_WEIGHTS = "treadle_training_weights"
Weights = dict[Tensor, Tensor]


class OptimizerModes:
    """Switches optimizers between train and eval mode. It is false, and does nothing, if none has modes."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        outermost = (next(filter(_has_modes, wrapper_chain(optimizer)), None) for optimizer in optimizers)
        self._optimizers: list[Any] = [optimizer for optimizer in outermost if optimizer is not None]
        self._weights_at_stop: list[Weights] = []
        self.flags: set[str] = set()
        """The options in which optimizers were seen to record their mode. Restoring options skips them."""

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def train(self) -> None:
        """Give the parameters their training weights."""
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> None:
        """Give the parameters their evaluation weights."""
        for optimizer in self._optimizers:
            self._leave_training(optimizer, {})

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Switch to eval mode while a checkpoint is gathered and copied, then restore every bit."""
        with ExitStack() as undo:
            for optimizer in self._optimizers:
                weights = _copy_weights(optimizer)
                if self._leave_training(optimizer, weights):
                    for state in _store_training_weights(optimizer, weights):
                        undo.callback(state.pop, _TRAINING_WEIGHTS)
                    undo.callback(_set_weights, weights)
                    undo.callback(optimizer.train)
            yield

    def stop(self) -> None:
        """Called when the fit stops: switch to eval mode, and keep the training weights for `resume`."""
        for optimizer in self._optimizers:
            weights = _copy_weights(optimizer)
            if self._leave_training(optimizer, weights):
                _store_training_weights(optimizer, weights)
        self._weights_at_stop = [_copy_weights(optimizer) for optimizer in self._optimizers]

    def finish(self) -> None:
        """Called after the end hooks, which may switch modes: restore the evaluation weights of `stop`."""
        self.eval()
        for optimizer, weights in zip(self._optimizers, self._weights_at_stop, strict=False):
            _undo_rounding(weights, optimizer.train, optimizer.eval)
        self._weights_at_stop = []

    def resume(self) -> None:
        """Go back to the training weights that a stop or a checkpoint kept, if it kept any."""
        for optimizer in self._optimizers:
            states = _states(optimizer).items()
            kept = {p: state.pop(_TRAINING_WEIGHTS) for p, state in states if _TRAINING_WEIGHTS in state}
            if kept:
                optimizer.train()
                _undo_rounding(kept, optimizer.eval, optimizer.train)

    def _leave_training(self, optimizer: Any, weights: Weights) -> bool:
        """Call `eval()`, and return whether that changed anything. A hook may have called it already."""
        before = _possible_flags(optimizer)
        optimizer.eval()
        changed = {key for key, _ in before ^ _possible_flags(optimizer)}
        self.flags |= changed
        return bool(changed) or not all(_equal(parameter, old) for parameter, old in weights.items())


def _has_modes(optimizer: object) -> bool:
    has_both = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
    return has_both and not isinstance(optimizer, nn.Module)


def _possible_flags(optimizer: Optimizer) -> set[tuple[str, object]]:
    """The options and attributes in which an optimizer might record its mode."""
    tables = [*optimizer.param_groups, *(getattr(one, "__dict__", {}) for one in wrapper_chain(optimizer))]
    return {(key, value) for table in tables for key, value in table.items() if isinstance(value, int | str)}


def _states(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """The state of each parameter that has been updated."""
    return {p: state for p in parameters_of(optimizer) if (state := optimizer.state.get(p))}


def _store_training_weights(optimizer: Optimizer, weights: Weights) -> list[dict[str, Any]]:
    """Put training weights into the states that hold none yet, and return those states."""
    states = {p: state for p, state in _states(optimizer).items() if _TRAINING_WEIGHTS not in state}
    for parameter, state in states.items():
        state[_TRAINING_WEIGHTS] = weights[parameter]
    return list(states.values())


def _copy_weights(optimizer: Optimizer) -> Weights:
    ready = (p for p in parameters_of(optimizer) if not nn.parameter.is_lazy(p))
    return {parameter: parameter.detach().clone() for parameter in ready}


@torch.no_grad()
def _set_weights(weights: Weights) -> None:
    for parameter, value in weights.items():
        parameter.copy_(value)


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(local_shard(first.detach()), local_shard(second))


def _undo_rounding(kept: Weights, switch: Callable[[], None], switch_back: Callable[[], None]) -> None:
    """Give each parameter its kept value, if a switch there and back is all that has changed it since."""
    present = {parameter: parameter.detach().clone() for parameter in kept}
    _set_weights(kept)
    switch()
    switch_back()
    _set_weights({p: kept[p] if _equal(p, value) else value for p, value in present.items()})
