"""Repeats on a checkpoint's training weights what `on_load_checkpoint` did to its `state_dict`.

Under weight averaging, `state_dict` is the average and `current_model_state` holds the weights that training
resumes from. A user's hook that renames, resizes or resets weights knows only of the first.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

TRAINING_KEY = "current_model_state"
_AS_READ_KEY = "treadle_as_read"


class _AsRead:
    """A copy of a checkpoint's two sets of weights, taken before any load hook has run."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self.checkpoint = checkpoint | {key: _cloned(checkpoint[key]) for key in ("state_dict", TRAINING_KEY)}
        self.originals = dict(checkpoint["state_dict"])  # A renamed tensor is recognized by its identity.


@contextmanager
def keeping_weights_as_read(checkpoint: dict[str, Any]) -> Iterator[None]:
    """Run the load hooks inside this, so that `training_weights` can see what they changed."""
    if TRAINING_KEY in checkpoint:
        checkpoint[_AS_READ_KEY] = _AsRead(checkpoint)
    try:
        yield
    finally:
        checkpoint.pop(_AS_READ_KEY, None)


def training_weights(checkpoint: dict[str, Any], run_hooks: Callable[[dict[str, Any]], None]) -> Any:
    """Return the training weights, with the changes that the load hooks have made to `state_dict` so far.

    Renamed and dropped keys are simply repeated. If a value has changed, only the hooks know how, so
    `run_hooks` runs them once more, on a checkpoint whose `state_dict` is the training weights.
    """
    as_read: _AsRead | None = checkpoint.get(_AS_READ_KEY)
    if as_read is None:
        return checkpoint[TRAINING_KEY]
    average = as_read.checkpoint["state_dict"]
    training = as_read.checkpoint[TRAINING_KEY]
    original_names = {id(value): name for name, value in as_read.originals.items()}
    weights = copy.copy(checkpoint["state_dict"])  # Unlike `dict()`, this keeps its `_metadata`.
    for name, value in checkpoint["state_dict"].items():
        original_name = name if name in average else original_names.get(id(value))
        if original_name is None and name in training:  # `on_save_checkpoint` had left it out.
            weights[name] = training[name]
        elif original_name is not None and _is_unchanged(value, average[original_name]):
            # The hook may know of the training weights, and have changed them itself.
            weights[name] = checkpoint.get(TRAINING_KEY, {}).get(name, training.get(original_name, value))
        else:
            second_checkpoint = as_read.checkpoint | {"state_dict": training, TRAINING_KEY: _cloned(training)}
            run_hooks(second_checkpoint)
            return second_checkpoint["state_dict"]
    return weights


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    cloned = copy.copy(state)
    cloned.update({name: value.clone() for name, value in state.items() if _has_values(value)})
    return cloned


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)


def _is_unchanged(value: Any, before: Any) -> bool:
    """Whether two entries of a state dict have equal values, even if their dtypes differ."""
    if not _has_values(value) or not _has_values(before):
        return value is before
    if value.shape != before.shape or value.layout != before.layout:
        return False
    value, before = value.to_dense(), before.to(value).to_dense()
    return bool(((value == before) | (value.isnan() & before.isnan())).all())
