"""Which optimizer and scheduler settings differ from those that a checkpoint's run was configured with."""

import inspect
import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from .configuration import OptimizerConfig
from .configured import SETTINGS_KEY, OptimizerSettings, SchedulerSettings, Settings, bound_values
from .options import Options, is_sequence, same
from .scheduler_state import REFERENCE, SCALARS
from .unrecorded import infer_settings

_NOT_SETTINGS = {
    "last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step", "T_cur", "T_i",
    "best", "mode_worse", "default_min_lr", "rng", REFERENCE,
}  # fmt: skip


@dataclass
class Changes:
    """How one optimizer and its schedulers differ from those in a checkpoint."""

    old: OptimizerSettings
    new: OptimizerSettings
    schedulers: dict[int, tuple[int, SchedulerSettings] | None] = field(default_factory=dict)
    """By a scheduler's index, the saved one that it continues: its index and its settings."""
    lines: list[str] = field(default_factory=list)
    has_same_schedulers: bool = True
    has_same_functions: bool = True
    affects_schedule: bool = False
    is_recorded: bool = True
    """Whether `old` was recorded, and not inferred."""


def changed_settings(
    checkpoint: dict[str, Any], configuration: OptimizerConfig, same_run: bool = False
) -> list[str]:
    """A phrase for each setting that `configure_optimizers` now gives another value than in that run."""
    if "optimizer_states" not in checkpoint:
        return []
    if (count := len(checkpoint["optimizer_states"])) != len(configuration.optimizers):
        return [f"optimizers {count} -> {len(configuration.optimizers)}"]
    old, _ = settings_of(checkpoint, configuration, same_run)
    return [line for changes in compare(old, checkpoint, configuration) for line in changes.lines]


def settings_of(
    checkpoint: dict[str, Any], configuration: OptimizerConfig, same_run: bool
) -> tuple[Settings, list[str]]:
    """The settings of the checkpoint's run, and the differences that could not be told from training's."""
    if SETTINGS_KEY in checkpoint:
        return checkpoint[SETTINGS_KEY], []
    return infer_settings(checkpoint, configuration, same_run)


def compare(old: Settings, checkpoint: dict[str, Any], configuration: OptimizerConfig) -> list[Changes]:
    """The changes of each optimizer."""
    found = []
    for index, new in enumerate(configuration.settings["optimizers"]):
        changes = Changes(old["optimizers"][index], new, is_recorded=SETTINGS_KEY in checkpoint)
        names = checkpoint.get("parameter_names")
        _compare_optimizers(changes, list(map(len, names[index])) if names else [])
        _compare_schedulers(changes, index, old, checkpoint.get("lr_schedulers", []), configuration)
        if len(configuration.optimizers) > 1:
            changes.lines = [f"optimizer {index}: {line}" for line in changes.lines]
        found.append(changes)
    return found


def _compare_optimizers(changes: Changes, saved_sizes: list[int]) -> None:
    old, new = changes.old, changes.new
    if old["kind"] != new["kind"]:
        changes.lines.append(f"{old['kind']} -> {new['kind']}, whose state starts afresh")
        changes.affects_schedule = True
        return
    # A module may configure at once the groups that training had added one by one.
    if old["sizes"] != new["sizes"] and saved_sizes[: len(new["sizes"])] != new["sizes"]:
        changes.lines.append(f"parameters per group {old['sizes']} -> {new['sizes']}")
        changes.affects_schedule = True
    for before, now in zip(old["layers"], new["layers"], strict=False):
        changes.lines += _differences(before["attributes"], now["attributes"])
        pairs = zip(before["groups"], now["groups"], strict=False)
        by_group = [list(_differences(*_comparable(*pair))) for pair in pairs]
        for line in dict.fromkeys(line for lines in by_group for line in lines):
            groups = [str(index) for index, lines in enumerate(by_group) if line in lines]
            where = f" in group {' and '.join(groups)}" if len(groups) < len(by_group) else ""
            changes.lines.append(line + where)
            changes.affects_schedule |= line.split()[0].endswith(("lr", "_momentum"))


def _comparable(old: Options, new: Options) -> tuple[Options, Options]:
    """Making a scheduler already changes `lr`, and moves what the user wrote to `initial_lr`."""
    old, new = (group | {"lr": group.get("initial_lr", group.get("lr"))} for group in (old, new))
    derived = ["initial_lr"]
    if "max_lr" in old and "max_lr" in new and not same(old["max_lr"], new["max_lr"]):
        derived += ["lr", "min_lr"]  # OneCycleLR's.
    return {key: value for key, value in old.items() if key not in derived}, new


def _compare_schedulers(
    changes: Changes, optimizer: int, old: Settings, states: list[Any], configuration: OptimizerConfig
) -> None:
    left = [(i, one) for i, one in enumerate(old["schedulers"]) if one["optimizer"] == optimizer]
    added, lines = [], []
    for index, new in enumerate(configuration.settings["schedulers"]):
        if new["optimizer"] != optimizer:
            continue
        match = changes.schedulers[index] = next((one for one in left if one[1]["kind"] == new["kind"]), None)
        if match is None:
            added.append(new["kind"])
            continue
        left = [one for one in left if one is not match]
        position, before = match
        # Rates that the scheduler copied from the optimizer have been named already.
        skipped = {"base_lrs", "base_values"} if changes.affects_schedule else set()
        is_grown = changes.old["sizes"] != changes.new["sizes"]
        own = [
            *_differences(before["timing"], new["timing"]),
            *_differences(before["state"], new["state"], "", skipped, is_grown),
        ]
        functions = list(_differences(before["functions"], new["functions"], "function", set(), True))
        if not (own or functions) and _gives_other_rates(
            configuration.schedulers[index].scheduler, states[position]
        ):
            functions.append("lr_lambda")
        changes.has_same_functions &= not functions
        lines += [f"{new['kind'].partition('(')[0]} {line}" for line in dict.fromkeys(own + functions)]
    if left or added:
        removed = " and ".join(one["kind"] for _, one in left) or "none"
        start = f"{' and '.join(added)}, from its beginning" if added else "none"
        lines.append(f"scheduler {removed} -> {start}")
        changes.has_same_schedulers = False
    changes.lines += lines
    changes.affects_schedule |= bool(lines)


def _gives_other_rates(scheduler: Any, saved: Any) -> bool:
    """A function cannot be stored, so it is asked for the last rate that the saved run had from it."""
    if not isinstance(saved, dict):
        return False
    if "_schedulers" in saved:
        return any(map(_gives_other_rates, getattr(scheduler, "_schedulers", ()), saved["_schedulers"]))
    step = saved.get("last_epoch", -1)
    if not isinstance(scheduler, LambdaLR) or type(scheduler).get_lr is not LambdaLR.get_lr or step < 0:
        return False
    for function, base, rate in zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=False):
        if not (inspect.isroutine(function) or isinstance(function, partial)):
            continue  # Calling an object could change it. Its attributes have been compared.
        factor = function(step)
        if not math.isclose(base * factor, rate, rel_tol=1e-6) and not _ignores_step(function, factor):
            return True
    return False


def _ignores_step(function: Any, factor: float) -> bool:
    """Whether the function seems to read its value from an object, as from `self.global_step`."""
    holds_objects = not all(isinstance(value, SCALARS) for value in bound_values(function).values())
    return holds_objects and function(0) == factor


def _differences(
    old: Any,
    new: Any,
    name: str = "",
    skipped: frozenset[str] | set[str] = frozenset(),
    is_grown: bool = False,
) -> Iterator[str]:
    """A name that only one side has is no change: it comes with another version of torch."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and all(isinstance(key, str) for key in new):
        for key in new:
            if key in old and key not in _NOT_SETTINGS and key not in skipped:
                label = name if key == "state" else key.lstrip("_")
                yield from _differences(old[key], new[key], label, skipped, is_grown)
    elif is_sequence(old) and is_sequence(new) and any(isinstance(item, Mapping) for item in new):
        for before, now in zip(old, new, strict=False):
            yield from _differences(before, now, name, skipped, is_grown)
    elif is_grown and isinstance(old, list) and isinstance(new, list) and len(old) != len(new):
        return  # It has a value for each parameter group.
    elif not same(old, new):
        yield f"{name} {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
        return f"{float(value):.7g}"
    return reprlib.repr(list(value) if isinstance(value, Mapping) else value)
