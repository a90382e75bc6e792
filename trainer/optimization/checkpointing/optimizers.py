"""A checkpoint's entries for optimizers and schedulers: gathering them, and loading them on a resume."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer, RMSprop

from ...checkpoint.storage import CheckpointError
from ...checkpoint.storage.placeholders import restore
from ...context import RunContext
from ...utils import nested
from ...utils.errors import bad_input
from ...utils.messages import notice
from ...utils.torch_private import is_initialised, note_stepped
from ..config import OptimizerConfig, SavedOrder
from ..wrappers import parameters_of, wrapper_chain
from .changes import Changes, Values
from .options import (
    IMPLEMENTATION,
    OPTIONS_KEY,
    OptimizerOptions,
    options_of,
    read_options,
    saved_options,
    set_options,
    without,
    write_options,
)
from .settings import SETTINGS_KEY, saved_settings

# A wrapper's entry has its `state_dict` under the first key if that is not in torch's form, and under the
# second, for each optimizer in its chain, the per-parameter state that the `state_dict` leaves out.
_CUSTOM_KEY, _STATES_KEY = "treadle_state_dict", "treadle_states"

Names = list[list[str | None]]  # For each parameter group, its parameters' names in the module.


@dataclass
class LoadPlan:
    """What a fit loads from its checkpoint, with the changed settings applied."""

    options: list[list[OptimizerOptions]] = field(default_factory=list)  # For each optimizer.
    schedulers: dict[int, Any] = field(default_factory=dict)  # Each scheduler's state, by its index.
    fresh: set[int] = field(default_factory=set)  # The optimizers of another class, which load no state.
    regrouped: set[int] = field(default_factory=set)  # The optimizers whose parameter groups have changed.


class _StateHolder(Optimizer):
    """A stand-in optimizer, through which torch's `state_dict` methods work on a wrapper's state."""

    def __init__(self, optimizer: Optimizer, state: Mapping[Any, Any]) -> None:
        kept = ("params", "fused", "capturable")  # The last two decide the device of the step counts.
        super().__init__([{key: g[key] for key in kept if key in g} for g in optimizer.param_groups], {})
        self.state.update(state)


def optimizer_entries(context: RunContext, config: OptimizerConfig) -> dict[str, Any]:
    """The checkpoint's entries for the optimizers and schedulers."""
    names = {id(parameter): name for name, parameter in context.module.named_parameters()}
    return {
        "optimizer_states": [save_optimizer(context, optimizer) for optimizer in config.optimizers],
        "parameter_names": [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in config.optimizers
        ],
        "lr_schedulers": [scheduler.state.capture() for scheduler in config.schedulers],
        SETTINGS_KEY: config.settings,
    }


def save_optimizer(context: RunContext, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's `state_dict`. For a wrapper, the options and state that it leaves out are added."""
    chain = wrapper_chain(optimizer)
    save = partial(context.strategy.optimizer_state, context.module)
    saver = next((member for member in chain if _can_call(member, "state_dict")), None)
    saved = save(saver or _StateHolder(optimizer, {}))
    if chain == [saver] and _is_standard(saved):
        groups = [{k: v for k, v in group.items() if not callable(v)} for group in saved["param_groups"]]
        return saved | {"param_groups": groups}
    local = saver.state_dict() if saver else None  # Unlike `saved`, this holds the live tensors.
    covered = set(map(id, nested.leaves_of(local["state"]))) if local and _is_standard(local) else set()
    states = []
    for member in chain:
        state = _parameter_states(member, optimizer)
        tensors = {id(leaf) for leaf in nested.leaves_of(list(state.values())) if isinstance(leaf, Tensor)}
        is_covered = not state or (tensors and tensors <= covered)
        states.append(None if is_covered else save(_StateHolder(optimizer, state)))
        covered |= tensors
    entry = saved if _is_standard(saved) else {_CUSTOM_KEY: saved}
    return entry | {OPTIONS_KEY: read_options(optimizer), _STATES_KEY: states}


def load_optimizers(
    context: RunContext,
    checkpoint: dict[str, Any],
    path: str,
    config: OptimizerConfig,
    again: bool,
    same_run: bool = False,
) -> bool:
    """Load the optimizers and schedulers, apply the settings that have changed, and report which.

    Args:
        context: Gives the module and the strategy.
        checkpoint: What to load. The optimizers may take over its tensors.
        path: The checkpoint's path, for messages.
        config: What `configure_optimizers` returned.
        again: This is the second load, after the start hooks that a resume reruns. Those hooks may add
            parameter groups. Any that are still missing are added now.
        same_run: The checkpoint was found by `"last"`. See `saved_settings`.

    Returns:
        Whether all is loaded. If not, the checkpoint has parameters that training added to an optimizer.
    """
    if config.load_plan is None:
        config.load_plan = _plan_load(context, checkpoint, path, config, same_run)
    plan, is_complete = config.load_plan, True
    for index, optimizer in enumerate(config.optimizers):
        names, options = _saved_names(checkpoint, index), plan.options[index]
        if again:  # A hook may have switched between train and eval mode, which has to match the weights.
            options = without(options, config.modes.flags)
        if index not in plan.regrouped:
            if again:
                _add_missing_parameters(context.module, optimizer, names)
            is_complete &= sum(map(len, names)) <= len(parameters_of(optimizer))
        write_options(optimizer, options)
        if index not in plan.fresh:
            _load_state(context, optimizer, checkpoint["optimizer_states"][index], names)
            write_options(optimizer, options)  # A custom `load_state_dict` may bring back the saved ones.
            for member in wrapper_chain(optimizer):
                _create_missing_state(member)
        if checkpoint.get("global_step"):  # Otherwise a scheduler would warn that it stepped first.
            for member in wrapper_chain(optimizer):
                note_stepped(member)
    for index, scheduler in enumerate(config.schedulers):
        scheduler.state.restore(plan.schedulers[index])
    return is_complete


def _plan_load(
    context: RunContext, checkpoint: dict[str, Any], path: str, config: OptimizerConfig, same_run: bool
) -> LoadPlan:
    """Compare the checkpoint's settings with this run's, and work out the values to load."""
    entries, states = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
    if len(entries) != len(config.optimizers):
        raise CheckpointError(
            path,
            f"it has {len(entries)} optimizers, and configure_optimizers returned "
            f"{len(config.optimizers)}. To start from its weights alone, use load_from_checkpoint.",
        )
    old, doubts = saved_settings(checkpoint, config, same_run)
    plan, order, phrases = LoadPlan(), SavedOrder(), []
    for index, optimizer in enumerate(config.optimizers):
        changes = Changes(index, old, checkpoint, config)
        live_entry = partial(save_optimizer, context, optimizer)
        entries[index] = restore(entries[index], live_entry, f"checkpoint['optimizer_states'][{index}]", path)
        values = Values(saved_options(entries[index]), {})
        for i, saved in changes.saved_indices.items():
            name = f"checkpoint['lr_schedulers'][{saved}]"
            states[saved] = restore(states[saved], config.schedulers[i].state.capture, name, path)
            values.schedulers[i] = states[saved]
        names = _saved_names(checkpoint, index)
        matches = _match_parameters(context.module, optimizer, names)
        if changes.phrases:
            saved_groups: list[int | None] = list(range(len(optimizer.param_groups)))
            if not changes.has_same_groups:
                saved_groups = _match_groups(optimizer, names, matches)
                plan.regrouped.add(index)
            if not changes.has_same_class:
                plan.fresh.add(index)
            try:
                values = changes.apply(values, saved_groups)
            except ValueError as error:  # As from a OneCycleLR that is now shorter than what has been run.
                schedule = f"the new schedule ({'; '.join(changes.phrases)})"
                raise CheckpointError(path, f"{schedule} does not reach the saved step: {error}") from error
        plan.options.append(values.options)
        plan.schedulers |= values.schedulers
        order.schedulers |= changes.saved_indices
        order.has_same_parameters &= all(map(operator.is_, matches, parameters_of(optimizer)))
        phrases += changes.phrases
    config.saved_order = order if checkpoint.get("loop") else None
    if phrases:
        notice(f"Applying the optimizer settings that differ from the checkpoint's: {'; '.join(phrases)}.")
    if doubts:
        notice(
            f"{'; '.join(doubts)}. The file does not record whether training set that, so its value is kept. "
            "To change it, set it in a hook, or start from the file by its path."
        )
    return plan


def _load_state(context: RunContext, optimizer: Optimizer, entry: dict[str, Any], names: Names) -> None:
    """Load the state in what `save_optimizer` returned, into the optimizer and those that it wraps."""
    chain = wrapper_chain(optimizer)
    matches = _match_parameters(context.module, optimizer, names)

    def load(target: Optimizer, saved: Any) -> None:
        if _is_standard(saved):
            trains_copies = set(parameters_of(target)).isdisjoint(parameters_of(optimizer))
            saved = _renumbered(saved, target, [*parameters_of(target)] if trains_copies else matches)
        context.strategy.load_optimizer_state(context.module, target, saved)

    standard = {key: value for key, value in entry.items() if key not in (OPTIONS_KEY, _STATES_KEY)}
    loader = next(filter(_loads_state_dict, chain), None)
    if loader is not None:
        with _keeping_containers(chain):
            load(loader, entry.get(_CUSTOM_KEY, standard))
    for member, saved in zip(chain, entry.get(_STATES_KEY, ()), strict=False):
        if saved is not None:
            holder = _StateHolder(optimizer, {})
            load(holder, saved)
            for key in [key for key in member.state if isinstance(key, Tensor | int)]:
                del member.state[key]  # An int is the `id` that a parameter had in the run that saved it.
            member.state.update(holder.state)


def _saved_names(checkpoint: dict[str, Any], index: int) -> Names:
    """The names of an optimizer's saved parameters. They are all `None` if the file records none."""
    if names := checkpoint.get("parameter_names"):
        return list(names[index])
    groups = checkpoint["optimizer_states"][index].get("param_groups", [])
    return [[None] * len(group["params"]) for group in groups]


def _match_parameters(module: nn.Module, optimizer: Optimizer, names: Names) -> list[Tensor | None]:
    """For each saved parameter, the one that takes over its state: by name, or else by position."""
    by_name: dict[str | None, Tensor] = dict(module.named_parameters())
    groups = [group["params"] for group in optimizer.param_groups]
    has_same_sizes = all(len(saved) == len(group) for saved, group in zip(names, groups, strict=False))
    flat = [name for group in names for name in group]
    if all(name in by_name for name in flat) or not (has_same_sizes or set(flat) == {None}):
        return [by_name.get(name) for name in flat]
    if not has_same_sizes:
        message = (
            f"The checkpoint's optimizer has groups of {list(map(len, names))} parameters, and this one of "
            f"{list(map(len, groups))}. The file does not name them, so their state cannot be matched. "
            "Use the same groups, or start from the weights alone with load_from_checkpoint."
        )
        raise bad_input(ValueError(message))
    parameters = parameters_of(optimizer)
    return [parameters[index] if index < len(parameters) else None for index in range(len(flat))]


def _match_groups(optimizer: Optimizer, names: Names, matches: list[Tensor | None]) -> list[int | None]:
    """For each parameter group, the index of the saved group that held the first of its saved parameters."""
    indices = [index for index, group in enumerate(names) for _ in group]
    saved_group = dict(zip(matches, indices, strict=True))
    return [
        next((saved_group[parameter] for parameter in group["params"] if parameter in saved_group), None)
        for group in optimizer.param_groups
    ]


def _add_missing_parameters(module: nn.Module, optimizer: Optimizer, names: Names) -> None:
    """Add the groups, and the parameters within a group, that training had added."""
    by_name: dict[str | None, Tensor] = dict(module.named_parameters())
    present = set(parameters_of(optimizer))
    for index, group in enumerate(names):
        missing = [by_name[name] for name in group if name in by_name and by_name[name] not in present]
        if index >= len(optimizer.param_groups):
            optimizer.add_param_group({"params": missing})
        elif len(group) > len(optimizer.param_groups[index]["params"]):
            optimizer.param_groups[index]["params"] += missing


def _renumbered(saved: dict[str, Any], target: Optimizer, matches: list[Tensor | None]) -> dict[str, Any]:
    """A `state_dict` with the target's groups and options, and the saved state of its parameters."""
    old_numbers = [number for group in saved["param_groups"] for number in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(target))}
    known = set(old_numbers)
    state = {key: value for key, value in saved["state"].items() if key not in known}
    for number, match in dict(zip(old_numbers, matches, strict=False)).items():
        if match is not None and match in numbers and number in saved["state"]:
            state[numbers[match]] = saved["state"][number]
    groups = [
        options_of(group)
        | {key: group[key] for key in IMPLEMENTATION if key in group}
        | {"params": [numbers[parameter] for parameter in group["params"]]}
        for group in target.param_groups
    ]
    return saved | {"state": state, "param_groups": groups}


@contextmanager
def _keeping_containers(chain: list[Optimizer]) -> Iterator[None]:
    """Keep the `state` and `param_groups` objects, which wrappers share and `load_state_dict` replaces."""
    tables = [getattr(member, "__dict__", {}) for member in chain]
    before = [(table, table.get("state"), table.get("param_groups")) for table in tables]
    yield
    for table, state, groups in before:
        if isinstance(state, dict) and table["state"] is not state:
            state.clear()
            state.update(table["state"])
            table["state"] = state
        if groups is not None and table["param_groups"] is not groups:
            for group, loaded in zip(groups, table["param_groups"], strict=False):
                set_options(group, options_of(loaded))
            table["param_groups"] = groups


def _create_missing_state(optimizer: Optimizer) -> None:
    """Add the buffers that a newly enabled option needs, which torch creates only in the first step."""
    if not isinstance(optimizer, Adam | RMSprop):
        return
    for group in optimizer.param_groups:
        for state in filter(None, map(optimizer.state.get, group["params"])):
            if group.get("amsgrad") and "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
            for option, name in (("momentum", "momentum_buffer"), ("centered", "grad_avg")):
                if group.get(option) and "square_avg" in state and name not in state:
                    state[name] = torch.zeros_like(state["square_avg"])


def _can_call(optimizer: Optimizer, method: str) -> bool:
    """Whether the method works. torch's own fail on a wrapper that did not call `Optimizer.__init__`."""
    return hasattr(optimizer, method) and (_overrides(optimizer, method) or is_initialised(optimizer))


def _overrides(optimizer: Optimizer, method: str) -> bool:
    return getattr(type(optimizer), method, None) is not getattr(Optimizer, method)


def _loads_state_dict(optimizer: Optimizer) -> bool:
    """False for a wrapper that overrides only `state_dict`, which is then that of the optimizer inside."""
    only_saves = _overrides(optimizer, "state_dict") and not _overrides(optimizer, "load_state_dict")
    return _can_call(optimizer, "load_state_dict") and not (only_saves and len(wrapper_chain(optimizer)) > 1)


def _is_standard(saved: object) -> bool:
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict) and "param_groups" in saved


def _parameter_states(member: Optimizer, outer: Optimizer) -> dict[Tensor, Any]:
    state = getattr(member, "state", None)
    return {p: state[p] for p in parameters_of(outer) if p in state} if isinstance(state, Mapping) else {}
