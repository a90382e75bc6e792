"""Applying changed settings to a checkpoint's options and scheduler states.

It is a three-way merge. What the old settings alone lead to is the base, and the saved state and the new
settings are two edits of it. So a value that training changed is kept unless the user changed it too.
Most schedulers compute their rate from the settings and the step count. For those, both the old and the
new schedule are first run up to the saved step.
"""

import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from .changes import Changes
from .configuration import OptimizerConfig, SchedulerConfig
from .options import LayerOptions, Options, read_options, same, write_options
from .scheduler_state import same_sequence

# These multiply the present rate. A new factor applies from now on, and past decays stay.
_DECAYS = (
    lr_scheduler.StepLR, lr_scheduler.MultiStepLR, lr_scheduler.ExponentialLR, lr_scheduler.MultiplicativeLR,
)  # fmt: skip


class Snapshot(NamedTuple):
    """One optimizer's options, and the states of its schedulers by their index."""

    options: list[LayerOptions]
    schedulers: dict[int, Any]


def apply_changes(
    configuration: OptimizerConfig, index: int, changes: Changes, saved: Snapshot, origins: list[int | None]
) -> Snapshot:
    """What to load into an optimizer and its schedulers. It uses both, so they must be loaded afterwards.

    Args:
        configuration: The new optimizers and schedulers.
        index: Which optimizer.
        changes: How its settings differ.
        saved: The checkpoint's values. The schedulers' are under the index of those that continue them.
        origins: For each parameter group, the index of the saved group that it continues.
    """
    optimizer, configs = configuration.optimizers[index], configuration.schedulers
    settings = configuration.settings["schedulers"]
    kept = {i: match[1] for i, match in changes.schedulers.items() if match is not None}
    base = Snapshot(changes.old["layers"], {i: old["state"] for i, old in kept.items()})
    new = Snapshot(changes.new["layers"], {i: settings[i]["state"] for i in changes.schedulers})

    replayed = {i: configs[i] for i in kept if _is_replayed(configs[i], changes)}
    is_comparable = _can_run_old_schedule(changes)
    if replayed:
        base = _replay(optimizer, replayed, base, saved) if is_comparable else base
        new = _replay(optimizer, replayed, new, saved)
    restarts = not changes.has_same_schedulers or bool(replayed and not is_comparable)

    states = dict(new.schedulers)
    for i, old in kept.items():
        if is_comparable or i not in replayed:
            states[i] = merge(base.schedulers[i], saved.schedulers[i], new.schedulers[i])
        if old["timing"].get("monitor") != settings[i]["timing"]["monitor"] and "best" in states[i]:
            states[i] = states[i] | {"best": new.schedulers[i]["best"], "num_bad_epochs": 0}

    options = _merge_options(changes, (base, saved, new), origins, restarts, bool(replayed))
    _align_rates(options[0]["groups"], states, new.options[0]["groups"])
    return Snapshot(options, states)


def merge(base: Any, saved: Any, new: Any) -> Any:
    """`saved`, with the changes that lead from `base` to `new`. Where both changed, `new` wins."""
    if same(base, new):
        return saved
    if all(isinstance(one, dict) for one in (base, saved, new)) and not same(base, saved):
        merged = {key: value for key, value in saved.items() if key in new or key not in base}
        for key, value in new.items():
            if key in base and key in saved:
                merged[key] = saved[key] if key == "rng" else merge(base[key], saved[key], value)
            elif key not in saved or key.endswith(("_lr", "_momentum")):
                merged[key] = value
        return merged
    is_list = all(isinstance(one, list | tuple) for one in (base, saved, new))
    if is_list and len(base) == len(new) <= len(saved):
        return same_sequence(new, [*map(merge, base, saved, new), *saved[len(new) :]])
    return new


def _is_replayed(config: SchedulerConfig, changes: Changes) -> bool:
    if not changes.affects_schedule or config.reduce_on_plateau:
        return False
    if type(config.scheduler) in _DECAYS:
        return not changes.has_same_schedulers
    arguments = inspect.signature(config.scheduler.step).parameters.values()
    needs_arguments = any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
    return not needs_arguments and bool(dict(_step_counts(config.state.capture())))


def _can_run_old_schedule(changes: Changes) -> bool:
    """Whether the new objects can stand in for the old ones, once they are given the old settings."""
    old, new = changes.old, changes.new
    has_same_optimizer = (old["kind"], old["sizes"]) == (new["kind"], new["sizes"])
    has_same_code = changes.has_same_schedulers and changes.has_same_functions
    return has_same_optimizer and has_same_code and changes.is_recorded


def _replay(
    optimizer: Optimizer, configs: dict[int, SchedulerConfig], start: Snapshot, saved: Snapshot
) -> Snapshot:
    """Where these schedulers lead from `start`, in as many steps as the saved ones had taken."""
    write_options(optimizer, start.options)
    states = dict(start.schedulers)
    for index, config in configs.items():
        config.state.restore(states[index])
        goal, counts = dict(_step_counts(saved.schedulers[index])), dict(_step_counts(states[index]))
        to_go = [goal[path] - counts[path] for path in goal.keys() & counts.keys()]
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            for _ in range(max(to_go, default=0)):
                config.scheduler.step()
            # A warm-up may stop counting once it has handed over to the scheduler that it holds.
            for _ in range(sum(to_go) - max(to_go, default=0)):
                if sum(count for _, count in _step_counts(config.state.capture())) >= sum(goal.values()):
                    break
                config.scheduler.step()
        states[index] = config.state.capture()
    options = read_options(optimizer)
    for layer, configured in zip(options, start.options, strict=True):
        layer["attributes"] = configured["attributes"]
    return Snapshot(options, states)


def _step_counts(state: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """The `last_epoch` of a scheduler and of each that it holds."""
    if isinstance(state, dict | list):
        for key, child in state.items() if isinstance(state, dict) else enumerate(state):
            if key == "last_epoch" and isinstance(child, int | float):
                yield path, int(child)
            else:
                yield from _step_counts(child, f"{path}/{key}")


def _merge_options(
    changes: Changes,
    versions: tuple[Snapshot, Snapshot, Snapshot],
    origins: list[int | None],
    restarts: bool,
    is_replayed: bool,
) -> list[LayerOptions]:
    base, saved, new = (version.options for version in versions)
    is_same_class = changes.old["kind"] == changes.new["kind"]
    merged: list[LayerOptions] = []
    for depth, layer in enumerate(new):
        if depth >= len(saved) or (depth and not is_same_class):
            merged.append(layer)
            continue
        groups, old_groups, saved_groups = [], base[depth]["groups"], saved[depth]["groups"]
        for now, origin in zip(layer["groups"], origins, strict=False):
            if origin is None or origin >= len(saved_groups):
                groups.append(now)
                continue
            before, trained = old_groups[origin] if origin < len(old_groups) else now, saved_groups[origin]
            group = dict(merge(before, trained, now) if is_same_class else now)
            if restarts:
                cycled = ("momentum", "betas") if "max_momentum" in before | now else ()
                group |= {key: now[key] for key in ("lr", *cycled) if key in now}
            elif changes.schedulers:
                group["lr"] = _scaled_rate(before, trained, now, is_replayed)
            groups.append(group)
        if is_same_class and changes.old["sizes"] == changes.new["sizes"]:
            groups += saved_groups[len(groups) :]  # Those that training added.
        attributes = merge(base[depth]["attributes"], saved[depth]["attributes"], layer["attributes"])
        merged.append({"groups": groups, "attributes": attributes if is_same_class else layer["attributes"]})
    return merged


def _scaled_rate(base: Options, saved: Options, new: Options, is_replayed: bool) -> Any:
    """The new rate, times whatever factor training had put on the old one."""
    key = "initial_lr" if not is_replayed and "initial_lr" in base and "initial_lr" in new else "lr"
    if same(base[key], new[key]):
        return saved["lr"]
    if not base[key] or math.isclose(saved["lr"], base[key], rel_tol=1e-9):
        return new[key]
    return float(new[key]) * (float(saved["lr"]) / float(base[key]))


def _align_rates(groups: list[Options], states: dict[int, Any], configured: list[Options]) -> None:
    """Keep a scaled rate above a plateau scheduler's floor, and have `get_last_lr` tell the new rates."""
    for index, state in states.items():
        if not isinstance(state, dict):
            continue
        for group, floor, start in zip(groups, state.get("min_lrs", ()), configured, strict=False):
            group["lr"] = max(group["lr"], min(floor, start["lr"]))
        if "_last_lr" in state:
            states[index] = state | {"_last_lr": [group["lr"] for group in groups]}
