"""Saving and restoring what torchmetrics objects have accumulated.

A metric's registered states are not all of it. Wrappers and custom metrics also keep plain attributes
(`MinMaxMetric.max_val`), a collection learns its compute groups, and a tracker grows a metric per step.
So the state is every attribute that holds data. A checkpoint gets only those that have changed since the
metric's first run, which leaves settings such as a threshold to the script that resumes.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from operator import methodcaller
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.messages import warn
from .finding import MODULE_INTERNALS, find_metrics, is_metric, is_tracker

_DATA = (type(None), int, float, complex, str, bytes, Enum, Tensor, np.ndarray, np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_NOT_STATE = MODULE_INTERNALS | {"_defaults", "_persistent", "_reductions", "_computed", "_cache"}
_COUNTERS = ("_update_count", "_increment_called", "_groups", "_groups_checked", "_state_is_copy")
_INITIAL: dict[int, dict[str, Any]] = {}  # By id, since a metric's hash changes with its state.


class MetricState(TypedDict):
    """What one metric, collection or tracker has accumulated."""

    attributes: dict[str, Any]
    on_device: list[str]  # The attributes whose tensors were on an accelerator.
    tracker_steps: int


def note_initial_state(metric: Any) -> None:
    """Remember the metric's attributes when a run first meets it, to tell its state from its settings."""
    if id(metric) not in _INITIAL:
        plain = {name: value for name, value in _attributes(metric).items() if name not in _defaults(metric)}
        _INITIAL[id(metric)] = _copy(plain)
        weakref.finalize(metric, _INITIAL.pop, id(metric))


def capture(module: nn.Module) -> dict[str, MetricState]:
    """A copy of what each of the run's metrics has accumulated."""
    states: dict[str, MetricState] = {}
    for path, metric in find_metrics(module).items():
        initial = _initial(metric)
        changed = {
            name: value
            for name, value in _attributes(metric).items()
            if name in _COUNTERS or name not in initial or not _is_equal(value, initial[name])
        }
        states[path] = {
            "attributes": _copy(changed),
            "on_device": [name for name in changed if not all(t.is_cpu for t in _tensors(changed[name]))],
            "tracker_steps": metric.n_steps if is_tracker(metric) else 0,
        }
    return states


def restore(module: nn.Module, states: dict[str, MetricState]) -> None:
    """Put back what `capture` returned."""
    for path, metric in find_metrics(module).items():
        if path in states and is_tracker(metric):
            _resize_tracker(metric, states[path]["tracker_steps"])
    for path, metric in find_metrics(module).items():
        if path in states:
            _load(metric, states[path])


def warn_of_lost_states(module: nn.Module, states: dict[str, MetricState]) -> None:
    """Say so if a metric that had accumulated something does not exist yet when a run is resumed."""
    found = find_metrics(module)
    lost = [path for path in states if path not in found and states[path]["attributes"].get("_update_count")]
    if lost:
        warn(
            f"The checkpoint holds what the metrics {lost} had accumulated, but they do not exist now, so "
            "their values will not be exact. Create them in __init__ or setup."
        )


@contextmanager
def preserved(module: nn.Module) -> Iterator[None]:
    """Whatever the run's metrics see inside does not count. One that is created inside is reset."""
    metrics = list(find_metrics(module).values())
    before = [(one, _copy(_attributes(one)), one.n_steps if is_tracker(one) else 0) for one in metrics]
    yield
    for metric, attributes, steps in before:
        if is_tracker(metric):
            _resize_tracker(metric, steps)
        for name in _attributes(metric).keys() - attributes.keys():
            delattr(metric, name)
        _assign(metric, attributes)
    known = set(map(id, metrics))
    for metric in find_metrics(module).values():
        if id(metric) not in known and is_metric(metric):
            metric.reset()


def _load(metric: Any, state: MetricState) -> None:
    registered, present = _defaults(metric), _attributes(metric)
    # What was not saved was as at first. Of that only tensors are put back: the rest may be settings.
    initial = {
        name: value for name, value in _initial(metric).items() if name in registered or _tensors(value)
    }
    device = next((one.device for one in metric.modules() if is_metric(one)), "cpu")  # A collection has none.
    values = {}
    for name, value in (initial | state["attributes"]).items():
        if name in registered or name in state["on_device"] or name in metric._buffers:
            values[name] = _copy(value, methodcaller("to", device, copy=True))
        else:
            values[name] = _copy(value)
        if isinstance(present.get(name), dict) and isinstance(value, dict):  # Keeps a defaultdict's factory.
            values[name] = _refilled(present[name], values[name])
    _assign(metric, values)


def _refilled(container: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    filled = copy.copy(container)
    filled.clear()
    filled.update(items)
    return filled


def _assign(metric: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in vars(metric):  # Some names are read-only to `setattr`.
            vars(metric)[name] = value
        else:
            setattr(metric, name, value)
    if is_metric(metric):
        metric._computed = None


def _resize_tracker(tracker: Any, steps: int) -> None:
    while tracker.n_steps > steps:
        delattr(tracker, str(tracker.n_steps))
    while tracker.n_steps < steps:
        tracker.increment()


def _defaults(metric: Any) -> dict[str, Any]:
    """The registered states' first values. Some wrappers list those of the metric that they wrap."""
    attributes = vars(metric)
    return {name: value for name, value in attributes.get("_defaults", {}).items() if name in attributes}


def _initial(metric: Any) -> dict[str, Any]:
    return _INITIAL.get(id(metric), {}) | _defaults(metric)


def _attributes(metric: Any) -> dict[str, Any]:
    """The attributes that may be state, not copied."""
    registered = _defaults(metric)
    return {
        name: value
        for name, value in (vars(metric) | metric._buffers).items()
        if name in registered
        or (name not in _NOT_STATE and all(isinstance(leaf, _DATA) for leaf in _leaves(value)))
    }


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _CONTAINERS):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _leaves(child)
    else:
        yield value


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _copy(value: Any, copy_tensor: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """A deep copy without autograd history."""
    return copy.deepcopy(value, {id(tensor): copy_tensor(tensor.detach()) for tensor in _tensors(value)})


def _is_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.dtype == b.dtype and not a.is_sparse and torch.equal(a, b.to(a.device))
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, dict):
        return list(a) == list(b) and all(_is_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    return bool(a == b)
