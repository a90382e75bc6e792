"""Carrying what `on_load_checkpoint` does to `state_dict` over to a checkpoint's second set of weights.

Under weight averaging, `state_dict` is the average and `current_model_state` holds the weights that
training goes on from. A hook that renames, resizes or resets weights knows only the first.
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
    """A checkpoint before any hook ran."""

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
    """The training weights, changed as the hooks so far have changed `state_dict`.

    Keys that were only renamed or dropped are followed. If a value changed, only the hooks know how, so
    `run_hooks` runs them once more, on a checkpoint whose `state_dict` is the training weights.
    """
    as_read: _AsRead | None = checkpoint.get(_AS_READ_KEY)
    if as_read is None:
        return checkpoint[TRAINING_KEY]
    average, training = as_read.checkpoint["state_dict"], as_read.checkpoint[TRAINING_KEY]
    first_names = {id(value): name for name, value in as_read.originals.items()}
    followed = copy.copy(checkpoint["state_dict"])  # With its `_metadata`.
    for name, value in checkpoint["state_dict"].items():
        first_name = name if name in average else first_names.get(id(value))
        if first_name is None and name in training:  # `on_save_checkpoint` had left it out.
            followed[name] = training[name]
        elif first_name is not None and _is_unchanged(value, average[first_name]):
            # The hook may know of the training weights, and have changed them itself.
            followed[name] = checkpoint.get(TRAINING_KEY, {}).get(name, training.get(first_name, value))
        else:
            again = as_read.checkpoint | {"state_dict": training, TRAINING_KEY: _cloned(training)}
            run_hooks(again)
            return again["state_dict"]
    return followed


def _cloned(state: dict[str, Any]) -> dict[str, Any]:
    cloned = copy.copy(state)
    cloned.update({name: value.clone() for name, value in state.items() if _has_values(value)})
    return cloned


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)


def _is_unchanged(value: Any, before: Any) -> bool:
    """Whether it has the same values, in whichever dtype."""
    if not _has_values(value) or not _has_values(before):
        return value is before
    if value.shape != before.shape or value.layout != before.layout:
        return False
    value, before = value.to_dense(), before.to(value).to_dense()
    return bool(((value == before) | (value.isnan() & before.isnan())).all())
