"""The record of the settings with which `configure_optimizers` returned its optimizers and schedulers.

Training changes the live values, so only this record can tell a later run what the user has changed.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import Any, TypedDict

from torch import Tensor
from torch.optim import Optimizer

from .options import LayerOptions, Options, read_options
from .scheduler_state import SCALARS
from .wrappers import layers_of


class OptimizerSettings(TypedDict):
    """One optimizer, before its first step."""

    kind: str
    """Its class's name, and those of the optimizers that it wraps."""
    sizes: list[int]
    """How many parameters each group has."""
    layers: list[LayerOptions]


class SchedulerSettings(TypedDict):
    """One scheduler, before its first step."""

    kind: str
    """Its class's name, and those of the schedulers that it holds."""
    optimizer: int
    """The index of its optimizer."""
    timing: Options
    """Its `interval`, `frequency` and `monitor`."""
    state: Any
    functions: list[Options]
    """For each function that it holds, the numbers and strings that are bound to that function."""


class Settings(TypedDict):
    """What a checkpoint holds under `SETTINGS_KEY`."""

    optimizers: list[OptimizerSettings]
    schedulers: list[SchedulerSettings]


SETTINGS_KEY = "optimizer_settings"


def optimizer_settings(optimizer: Optimizer) -> OptimizerSettings:
    """The optimizer's settings as they are now."""
    layers = read_options(optimizer)
    for layer in layers:  # Objects, and a wrapper's copies of the weights, are no settings.
        layer["groups"] = [_plain_only(group) for group in layer["groups"]]
        layer["attributes"] = {key: value for key, value in layer["attributes"].items() if _is_number(value)}
    return {
        "kind": _kind(layers_of(optimizer)),
        "sizes": [len(group["params"]) for group in optimizer.param_groups],
        "layers": layers,
    }


def scheduler_settings(scheduler: Any, optimizer: int, timing: Options, state: Any) -> SchedulerSettings:
    """The scheduler's settings as they are now."""
    family = schedulers_in(scheduler)
    held = [value for member in family for value in _held_by(member)]
    functions = [value for value in held if inspect.isroutine(value) or isinstance(value, partial)]
    return {
        "kind": _kind(family),
        "optimizer": optimizer,
        "timing": timing,
        "state": state,
        "functions": [_constants_of(function) for function in functions],
    }


def schedulers_in(scheduler: Any) -> list[Any]:
    """The scheduler, followed by those that it holds, at any depth."""
    family = [scheduler]
    for member in family:
        for value in _held_by(member):
            is_scheduler = hasattr(type(value), "step") and hasattr(value, "optimizer")
            if is_scheduler and not hasattr(value, "zero_grad") and not any(value is one for one in family):
                family.append(value)
    return family


def bound_values(function: Any) -> Options:
    """What a function carries with it: a partial's arguments, a closure's variables, a method's `self`."""
    if isinstance(function, partial):
        arguments = {f"argument {index}": value for index, value in enumerate(function.args)}
        return bound_values(function.func) | arguments | function.keywords
    if inspect.ismethod(function):
        return {"self": function.__self__}
    if not inspect.isfunction(function):
        return {}
    values = {f"default {index}": value for index, value in enumerate(function.__defaults__ or ())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _constants_of(function: Any) -> Options:
    values = bound_values(function).items()
    return {name: value for name, value in values if isinstance(value, SCALARS)}


def _plain_only(values: Options) -> Options:
    return {name: value for name, value in values.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, SCALARS) or _is_number(item) for item in value)
    return isinstance(value, SCALARS) or _is_number(value)


def _held_by(scheduler: Any) -> Iterator[Any]:
    for value in getattr(scheduler, "__dict__", {}).values():
        yield from value if isinstance(value, list | tuple) else [value]


def _is_number(value: object) -> bool:
    return isinstance(value, Number) or (type(value) is Tensor and value.numel() == 1)


def _kind(family: list[Any]) -> str:
    outer, *inner = (type(member).__name__ for member in family)
    return f"{outer}({', '.join(inner)})" if inner else outer
