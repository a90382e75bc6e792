"""Giving optimizers and schedulers the state that a checkpoint holds."""

import copy
from typing import Any

from torch.optim import Optimizer

from ..parts import Parts
from ..storage.reading import CheckpointError
from ..torch_private import note_stepped
from .configuration import Configuration


def load_optimizers(
    parts: Parts, checkpoint: dict[str, Any], path: str, configuration: Configuration, again: bool
) -> None:
    """Load the optimizers and schedulers, and do so `again` after the hooks that a resume reruns.

    Those hooks may add parameter groups, and may set learning rates, which are put back.
    """
    states, schedulers = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
    if (len(states), len(schedulers)) != (len(configuration.optimizers), len(configuration.schedulers)):
        raise CheckpointError(
            path,
            f"it has {len(states)} optimizers and {len(schedulers)} schedulers, and configure_optimizers "
            f"returned {len(configuration.optimizers)} and {len(configuration.schedulers)}. "
            "To start from its weights alone, use load_from_checkpoint.",
        )
    names = checkpoint.get("parameter_names") or [[]] * len(states)
    for optimizer, state, groups in zip(configuration.optimizers, states, names, strict=True):
        has_all_groups = len(optimizer.param_groups) >= len(state["param_groups"])
        if "state" in state and (again or has_all_groups):
            _add_missing_groups(parts, optimizer, groups)
            parts.strategy.load_optimizer_state(parts.module, optimizer, dict(state))
            del state["state"]  # Frees the file's copy of the moments.
        if checkpoint.get("global_step"):  # Or a scheduler that steps next would warn that it is first.
            note_stepped(optimizer)
        for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
            group.update({key: copy.deepcopy(value) for key, value in saved.items() if key != "params"})
    for config, state in zip(configuration.schedulers, schedulers, strict=True):
        config.scheduler.load_state_dict(copy.deepcopy(state))


def _add_missing_groups(parts: Parts, optimizer: Optimizer, groups: list[list[str]]) -> None:
    parameters = dict(parts.module.named_parameters())
    for names in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
