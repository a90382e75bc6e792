"""Giving optimizers and schedulers the state that a checkpoint holds."""

import operator
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..checkpoint.storage.errors import CheckpointError
from ..checkpoint.storage.placeholders import restore
from ..context import RunContext
from ..utils.messages import notice
from ..utils.torch_private import note_stepped
from .changes import Changes, compare, settings_of
from .configuration import OptimizerConfig, Resumed, SavedOrder
from .merging import Snapshot, apply_changes
from .optimizer_state import load_optimizer, save_optimizer, saved_options
from .options import without, write_options
from .wrappers import layers_of, parameters_of

Names = list[list[str | None]]
"""For each parameter group, its parameters' names in the module."""


def load_optimizers(
    context: RunContext,
    checkpoint: dict[str, Any],
    path: str,
    configuration: OptimizerConfig,
    again: bool,
    same_run: bool = False,
) -> bool:
    """Load the optimizers and schedulers, apply the settings that have changed, and say which.

    Args:
        parts: The run's module and strategy.
        checkpoint: What to load. The optimizers may take over its tensors.
        path: Where it is from, for messages.
        configuration: What `configure_optimizers` returned.
        again: This is a second load, after the start hooks that a resume reruns. Those hooks may add
            parameter groups. Any that are still missing are added now.
        same_run: The checkpoint was found by `"last"`. See `infer_settings`.

    Returns:
        Whether all is loaded. If not, the checkpoint has parameters that training added to an optimizer.
    """
    if configuration.resumed is None:
        configuration.resumed = _resolve(context, checkpoint, path, configuration, same_run)
    resumed, is_complete = configuration.resumed, True
    for index, optimizer in enumerate(configuration.optimizers):
        names, options = _saved_names(checkpoint, index), resumed.options[index]
        if again:  # The weights may have been converted since, and the mode belongs with them.
            options = without(options, configuration.modes.flags)
        if again and index not in resumed.regrouped:
            _add_missing_parameters(context, optimizer, names)
        is_complete &= index in resumed.regrouped or sum(map(len, names)) <= len(parameters_of(optimizer))
        if index in resumed.fresh:
            write_options(optimizer, options)
        else:
            heirs = _heirs(context, optimizer, names)
            load_optimizer(context, optimizer, checkpoint["optimizer_states"][index], options, heirs)
        if checkpoint.get("global_step"):  # Or a scheduler that steps next would warn that it is first.
            for layer in layers_of(optimizer):
                note_stepped(layer)
    for index, config in enumerate(configuration.schedulers):
        config.state.restore(resumed.schedulers[index])
    return is_complete


def _resolve(
    context: RunContext, checkpoint: dict[str, Any], path: str, configuration: OptimizerConfig, same_run: bool
) -> Resumed:
    """Decide once what is to be loaded."""
    entries, states = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
    if len(entries) != len(configuration.optimizers):
        raise CheckpointError(
            path,
            f"it has {len(entries)} optimizers, and configure_optimizers returned "
            f"{len(configuration.optimizers)}. To start from its weights alone, use load_from_checkpoint.",
        )
    old, doubts = settings_of(checkpoint, configuration, same_run)
    resumed, order, lines = Resumed(), SavedOrder(), []
    for index, changes in enumerate(compare(old, checkpoint, configuration)):
        kept = {i: match[0] for i, match in changes.schedulers.items() if match is not None}
        optimizer = configuration.optimizers[index]
        live = partial(save_optimizer, context, optimizer)
        entries[index] = restore(entries[index], live, f"checkpoint['optimizer_states'][{index}]", path)
        for i, saved in kept.items():
            live_state, name = (
                configuration.schedulers[i].state.capture,
                f"checkpoint['lr_schedulers'][{saved}]",
            )
            states[saved] = restore(states[saved], live_state, name, path)
        values = Snapshot(saved_options(entries[index]), {i: states[saved] for i, saved in kept.items()})
        if changes.lines:
            origins = _group_origins(context, optimizer, checkpoint, index, changes)
            try:
                values = apply_changes(configuration, index, changes, values, origins)
            except ValueError as error:  # As from a OneCycleLR that is now shorter than what has been run.
                cause = (
                    f"the new schedule ({'; '.join(changes.lines)}) does not reach the saved step: {error}"
                )
                raise CheckpointError(path, cause) from error
            if changes.old["kind"] != changes.new["kind"]:
                resumed.fresh.add(index)
            if changes.old["sizes"] != changes.new["sizes"]:
                resumed.regrouped.add(index)
        resumed.options.append(values.options)
        resumed.schedulers |= values.schedulers
        order.schedulers |= kept
        heirs = _heirs(context, optimizer, _saved_names(checkpoint, index))
        order.has_same_parameters &= all(map(operator.is_, heirs, parameters_of(optimizer)))
        lines += changes.lines
    configuration.saved_order = order if checkpoint.get("loop") else None
    if lines:
        notice(f"Applying the optimizer settings that differ from the checkpoint's: {'; '.join(lines)}.")
    if doubts:
        notice(
            f"{'; '.join(doubts)}. The file does not record whether training set that, so its value is kept. "
            "To change it, set it in a hook, or start from the file by its path."
        )
    return resumed


def _saved_names(checkpoint: dict[str, Any], index: int) -> Names:
    if names := checkpoint.get("parameter_names"):
        return list(names[index])
    groups = checkpoint["optimizer_states"][index].get("param_groups", [])
    return [[None] * len(group["params"]) for group in groups]


def _heirs(context: RunContext, optimizer: Optimizer, names: Names) -> list[Tensor | None]:
    """The parameter that each saved one has become: by name, or by position where names do not tell."""
    by_name: dict[str | None, Tensor] = dict(context.module.named_parameters())
    groups = [group["params"] for group in optimizer.param_groups]
    is_aligned = all(len(saved) == len(group) for saved, group in zip(names, groups, strict=False))
    flat = [name for group in names for name in group]
    if all(name in by_name for name in flat) or not (is_aligned or set(flat) == {None}):
        return [by_name.get(name) for name in flat]
    if not is_aligned:
        raise ValueError(
            f"The checkpoint's optimizer has groups of {list(map(len, names))} parameters, and this one of "
            f"{list(map(len, groups))}. The file does not name them, so their state cannot be matched. "
            "Use the same groups, or start from the weights alone with load_from_checkpoint."
        )
    own = parameters_of(optimizer)
    return [own[position] if position < len(own) else None for position in range(len(flat))]


def _group_origins(
    context: RunContext, optimizer: Optimizer, checkpoint: dict[str, Any], index: int, changes: Changes
) -> list[int | None]:
    """For each parameter group, the saved group that it continues."""
    if changes.old["sizes"] == changes.new["sizes"]:
        return list(range(len(optimizer.param_groups)))
    names = _saved_names(checkpoint, index)
    numbers = [number for number, group in enumerate(names) for _ in group]
    origins = dict(zip(_heirs(context, optimizer, names), numbers, strict=True))
    return [
        next((origins[parameter] for parameter in group["params"] if parameter in origins), None)
        for group in optimizer.param_groups
    ]


def _add_missing_parameters(context: RunContext, optimizer: Optimizer, names: Names) -> None:
    """Add the groups, and the parameters within a group, that training had added."""
    by_name: dict[str | None, Tensor] = dict(context.module.named_parameters())
    own = set(parameters_of(optimizer))
    for number, group in enumerate(names):
        missing = [by_name[name] for name in group if name in by_name and by_name[name] not in own]
        if number >= len(optimizer.param_groups):
            optimizer.add_param_group({"params": missing})
        elif len(group) > len(optimizer.param_groups[number]["params"]):
            optimizer.param_groups[number]["params"] += missing
