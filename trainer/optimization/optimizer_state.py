"""Saving and loading one optimizer, with whatever a wrapper's `state_dict` leaves out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer, RMSprop

from ..context import RunContext
from ..utils import nested
from ..utils.torch_private import is_initialised
from .options import IMPLEMENTATION, LayerOptions, options_of, read_options, set_options, write_options
from .wrappers import layers_of, parameters_of

_OWN, _OPTIONS, _STATES = "treadle_state_dict", "treadle_options", "treadle_states"


class _StateHolder(Optimizer):
    """Lends torch's `state_dict` and `load_state_dict` to any state of an optimizer's parameters."""

    def __init__(self, optimizer: Optimizer, state: Mapping[Any, Any]) -> None:
        kept = ("params", "fused", "capturable")  # The last two say on which device step counts lie.
        super().__init__([{key: g[key] for key in kept if key in g} for g in optimizer.param_groups], {})
        self.state.update(state)


def save_optimizer(context: RunContext, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's `state_dict`. A wrapper's gains the options and the state that it lacks."""
    layers, save = layers_of(optimizer), context.strategy.optimizer_state
    saver = next((layer for layer in layers if _can(layer, "state_dict")), None)
    saved = save(context.module, saver or _StateHolder(optimizer, {}))
    if layers == [saver] and _is_standard(saved):
        return saved | {"param_groups": list(map(_without_functions, saved["param_groups"]))}
    own = saver.state_dict() if saver else None
    covered = set(map(id, nested.leaves_of(own["state"]))) if own and _is_standard(own) else set()
    states = []
    for layer in layers:
        state = _states_of(layer, optimizer)
        tensors = {id(leaf) for leaf in nested.leaves_of(list(state.values())) if isinstance(leaf, Tensor)}
        is_covered = not state or (tensors and tensors <= covered)
        states.append(None if is_covered else save(context.module, _StateHolder(optimizer, state)))
        covered |= tensors
    entry = saved if _is_standard(saved) else {_OWN: saved}
    return entry | {_OPTIONS: read_options(optimizer), _STATES: states}


def saved_options(entry: dict[str, Any]) -> list[LayerOptions]:
    """The options in what `save_optimizer` returned, or in a plain `state_dict`."""
    if _OPTIONS in entry:
        return list(entry[_OPTIONS])
    return [{"groups": [options_of(group) for group in entry.get("param_groups", [])], "attributes": {}}]


def load_optimizer(
    context: RunContext,
    optimizer: Optimizer,
    entry: dict[str, Any],
    options: list[LayerOptions],
    parameters: list[Tensor | None],
) -> None:
    """Load what `save_optimizer` returned.

    Args:
        parts: The run's module and strategy.
        optimizer: What to load into.
        entry: The saved state.
        options: The options to set, in place of the saved ones.
        parameters: For each saved parameter, in order, the one that takes over its state, if any does.
    """
    layers = layers_of(optimizer)

    def load(target: Optimizer, saved: Any) -> None:
        if _is_standard(saved):
            trains_copies = set(parameters_of(target)).isdisjoint(parameters_of(optimizer))
            saved = _renumbered(saved, target, [*parameters_of(target)] if trains_copies else parameters)
        context.strategy.load_optimizer_state(context.module, target, saved)

    write_options(optimizer, options)
    own = entry.get(_OWN, {key: value for key, value in entry.items() if key not in (_OPTIONS, _STATES)})
    if (loader := next(filter(_loads_its_own, layers), None)) is not None:
        with _keeping_containers(layers):
            load(loader, own)
    for layer, saved in zip(layers, entry.get(_STATES, ()), strict=False):
        if saved is not None:
            load(holder := _StateHolder(optimizer, {}), saved)
            for key in [key for key in layer.state if isinstance(key, Tensor | int)]:
                del layer.state[key]  # An int is the `id` that a parameter had in the run that saved it.
            layer.state.update(holder.state)
    write_options(optimizer, options)  # Again, after a `load_state_dict` that brings back its own.
    for layer in layers:
        _begin_missing_state(layer)


def _can(layer: Optimizer, name: str) -> bool:
    """torch's own methods fail on a wrapper that did not call `Optimizer.__init__`."""
    return hasattr(layer, name) and (_overrides(layer, name) or is_initialised(layer))


def _overrides(layer: Optimizer, name: str) -> bool:
    return getattr(type(layer), name, None) is not getattr(Optimizer, name)


def _loads_its_own(layer: Optimizer) -> bool:
    """A wrapper that only passes `state_dict` on leaves the loading to the optimizer inside."""
    passes_on = _overrides(layer, "state_dict") and not _overrides(layer, "load_state_dict")
    return _can(layer, "load_state_dict") and not (passes_on and len(layers_of(layer)) > 1)


def _is_standard(saved: object) -> bool:
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict) and "param_groups" in saved


def _without_functions(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if not callable(value)}


def _states_of(layer: Optimizer, outer: Optimizer) -> dict[Tensor, Any]:
    state = getattr(layer, "state", None)
    return {p: state[p] for p in parameters_of(outer) if p in state} if isinstance(state, Mapping) else {}


def _renumbered(saved: dict[str, Any], target: Optimizer, parameters: list[Tensor | None]) -> dict[str, Any]:
    """A `state_dict` with the target's groups and options, and the saved state of its parameters."""
    old_numbers = [number for group in saved["param_groups"] for number in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(target))}
    heirs = dict(zip(old_numbers, parameters, strict=False))
    known = set(old_numbers)
    state = {key: value for key, value in saved["state"].items() if key not in known}
    for number, heir in heirs.items():
        if heir is not None and heir in numbers and number in saved["state"]:
            state[numbers[heir]] = saved["state"][number]
    groups = [
        options_of(group)
        | {key: group[key] for key in IMPLEMENTATION if key in group}
        | {"params": [numbers[parameter] for parameter in group["params"]]}
        for group in target.param_groups
    ]
    return saved | {"state": state, "param_groups": groups}


@contextmanager
def _keeping_containers(layers: list[Optimizer]) -> Iterator[None]:
    """`load_state_dict` replaces `state` and `param_groups`, which a wrapper shares with its optimizer."""
    tables = [getattr(layer, "__dict__", {}) for layer in layers]
    before = [(table, table.get("state"), table.get("param_groups")) for table in tables]
    yield
    for table, state, groups in before:
        if isinstance(state, dict) and table["state"] is not state:
            loaded, table["state"] = table["state"], state
            state.clear()
            state.update(loaded)
        if groups is not None and table["param_groups"] is not groups:
            for group, loaded in zip(groups, table["param_groups"], strict=False):
                set_options(group, options_of(loaded))
            table["param_groups"] = groups


def _begin_missing_state(optimizer: Optimizer) -> None:
    """Torch's optimizers make these in their first step only, so an option switched on later finds none."""
    if not isinstance(optimizer, Adam | RMSprop):
        return
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            if group.get("amsgrad") and "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
            for option, name in (("momentum", "momentum_buffer"), ("centered", "grad_avg")):
                if group.get(option) and "square_avg" in state and name not in state:
                    state[name] = torch.zeros_like(state["square_avg"])
