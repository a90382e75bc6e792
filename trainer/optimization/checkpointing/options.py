"""Reading, writing and comparing the options of optimizers: `lr`, `weight_decay` and the like."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..wrappers import wrapper_chain
from .schedulers import same_sequence

if TYPE_CHECKING:
    from ..config import OptimizerConfig

Options = dict[str, Any]

OPTIONS_KEY = "treadle_options"
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable", "param_names")
"""Options that say how this run computes an update on this device. They never come from a checkpoint."""


class OptimizerOptions(TypedDict):
    """The options of one optimizer. A list of these describes an optimizer and those that it wraps."""

    groups: list[Options]
    """One for each parameter group, except groups that it shares with a wrapper around it."""
    attributes: Options
    """A wrapper's own numbers, such as Lookahead's `k` and its count of steps."""


class OptionsSnapshot:
    """The optimizers' options and the schedulers' states at one moment.

    Hooks that run after a stop, or again after a resume, may change a learning rate that they have
    changed before. Restoring a snapshot around them keeps the change from being applied twice.
    """

    def __init__(self, config: "OptimizerConfig") -> None:
        self._config = config
        self._options = [read_options(optimizer) for optimizer in config.optimizers]
        self._schedulers = [scheduler.state.capture() for scheduler in config.schedulers]

    def is_current(self) -> bool:
        """Whether the optimizers still have the snapshot's options."""
        now = map(read_options, self._config.optimizers)
        return same([*map(self._restorable, self._options)], [*map(self._restorable, now)])

    def restore(self) -> None:
        """Give the optimizers and schedulers the snapshot's values."""
        for optimizer, options in zip(self._config.optimizers, self._options, strict=True):
            write_options(optimizer, self._restorable(options))
        for scheduler, state in zip(self._config.schedulers, self._schedulers, strict=True):
            scheduler.state.restore(state)

    def _restorable(self, options: list[OptimizerOptions]) -> list[OptimizerOptions]:
        """Leave out what has to match the weights: the train or eval mode, and a wrapper's attributes."""
        kept = without(options, self._config.modes.flags)
        return [{"groups": member["groups"], "attributes": {}} for member in kept]


def read_options(optimizer: Optimizer) -> list[OptimizerOptions]:
    """A copy of the options of the optimizer and of those that it wraps."""
    return [
        {"groups": [options_of(group) for group in groups], "attributes": _copied(_attributes_of(member))}
        for member, groups in _groups_by_optimizer(optimizer)
    ]


def write_options(optimizer: Optimizer, options: list[OptimizerOptions]) -> None:
    """Set what `read_options` returned. Parameter groups that either side lacks are left out."""
    for (member, groups), saved in zip(_groups_by_optimizer(optimizer), options, strict=False):
        for group, values in zip(groups, saved["groups"], strict=False):
            set_options(group, values)
        set_options(getattr(member, "__dict__", {}), saved["attributes"])


def saved_options(entry: dict[str, Any]) -> list[OptimizerOptions]:
    """The options in what `save_optimizer` returned, or in a plain `state_dict`."""
    if OPTIONS_KEY in entry:
        return list(entry[OPTIONS_KEY])
    return [{"groups": [options_of(group) for group in entry.get("param_groups", [])], "attributes": {}}]


def without(options: list[OptimizerOptions], keys: set[str]) -> list[OptimizerOptions]:
    """The options without these keys."""

    def kept(table: Options) -> Options:
        return {key: value for key, value in table.items() if key not in keys}

    return [{"groups": [*map(kept, one["groups"])], "attributes": kept(one["attributes"])} for one in options]


def options_of(group: Mapping[str, Any]) -> Options:
    """A copy of a parameter group's options. Functions are left out, since each run makes them again."""
    skipped = ("params", *IMPLEMENTATION)
    return {key: _copied(value) for key, value in group.items() if key not in skipped and not callable(value)}


def set_options(table: Options, values: Options) -> None:
    """Update a group. A tensor is filled in place, so that its device and references to it stay valid."""
    for key, value in values.items():
        table[key] = _written(table.get(key), value)


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal, however they are held: as a list or a tuple, a tensor or a number."""
    if isinstance(first, Tensor | np.ndarray) or isinstance(second, Tensor | np.ndarray):
        return _same_arrays(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if is_sequence(first) and is_sequence(second):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return first is second or bool(first == second)


def is_sequence(value: object) -> bool:
    """Whether this is a list, a tuple or the like, and not text."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _same_arrays(first: Any, second: Any) -> bool:
    if not all(isinstance(one, Tensor | np.ndarray | int | float) for one in (first, second)):
        return False
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.array_equal(first, second))
    dtype = next((one.dtype for one in (first, second) if isinstance(one, Tensor)), None)
    return torch.equal(*(torch.as_tensor(one, dtype=dtype).cpu().flatten() for one in (first, second)))


def _groups_by_optimizer(optimizer: Optimizer) -> list[tuple[Optimizer, list[Options]]]:
    """Each optimizer in the wrapper chain, with the parameter groups that no earlier one has."""
    found, seen = [], set[int]()
    for member in wrapper_chain(optimizer):
        found.append((member, [group for group in member.param_groups if id(group) not in seen]))
        seen.update(map(id, member.param_groups))
    return found


def _attributes_of(member: Optimizer) -> Options:
    """A wrapper's numeric attributes, which its `state_dict` often omits. Other optimizers have none."""
    if len(wrapper_chain(member)) == 1 or type(member).__module__.startswith("torch."):
        return {}
    attributes = getattr(member, "__dict__", {}).items()
    return {name: value for name, value in attributes if name != "_opt_called" and _is_numeric(value)}


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return type(value) is Tensor or isinstance(value, int | float)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: _copied(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return same_sequence(value, [_copied(child) for child in value])
    if isinstance(value, np.ndarray | set):
        return value.copy()
    return list(value) if is_sequence(value) else value  # OmegaConf's lists become plain ones.


def _written(live: Any, value: Any) -> Any:
    """What an option that is now `live` becomes when it is set to `value`."""
    if isinstance(live, Tensor) and isinstance(value, Tensor | int | float):
        if not isinstance(value, Tensor):
            live.detach().fill_(value)
        elif value.numel() == live.numel():
            live.detach().copy_(value.reshape(live.shape))
        else:
            return value.to(live.device, copy=True)
        return live
    if isinstance(live, list | tuple) and isinstance(value, list | tuple) and len(live) == len(value):
        return same_sequence(value, list(map(_written, live, value)))
    return _copied(value)
