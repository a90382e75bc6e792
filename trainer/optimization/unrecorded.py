"""Inferring how a run was configured from a checkpoint that does not say: Lightning's, or one of format 1."""

import inspect
import math
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .configuration import OptimizerConfig
from .configured import OptimizerSettings, SchedulerSettings, Settings
from .optimizer_state import saved_options
from .options import Options, same

# What torch's schedulers set once and never change: in parameter groups, and in their own state.
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
_SCHEDULER_SETTINGS = {
    "base_lrs", "gamma", "step_size", "milestones", "factor", "total_iters", "start_factor", "end_factor",
    "power", "T_max", "eta_min", "T_0", "T_mult", "max_lrs", "total_size", "step_ratio", "mode", "patience",
    "cooldown", "threshold", "threshold_mode", "min_lrs", "eps", "total_steps", "cycle_momentum",
    "base_momentums", "max_momentums", "lr_lambdas", "_milestones", "_schedule_phases", "_schedulers",
}  # fmt: skip
_TELLS_OPTIMIZERS_APART = {"betas", "momentum", "eps", "alpha", "rho", "amsgrad", "lr_decay", "train_mode"}


def infer_settings(
    checkpoint: dict[str, Any], configuration: OptimizerConfig, same_run: bool
) -> tuple[Settings, list[str]]:
    """The likely settings, and the values that are in doubt and stay as they were saved.

    A saved `weight_decay` that differs may have been configured so, or set by a hook. A run that is
    continued (`same_run`) keeps it. One that starts from a named file takes the new value.
    """
    new, doubts = configuration.settings, list[str]()
    states = checkpoint.get("lr_schedulers", [])
    schedulers = [_infer_scheduler(index, state, configuration) for index, state in enumerate(states)]
    optimizers = []
    for index, entry in enumerate(checkpoint["optimizer_states"]):
        own = [
            config.scheduler
            for config, settings in zip(configuration.schedulers, new["schedulers"], strict=True)
            if settings["optimizer"] == index
        ]
        has_foreign_scheduler = any(not type(one).__module__.startswith("torch.") for one in own)
        in_doubt = doubts if same_run or has_foreign_scheduler else None
        arguments = set(getattr(configuration.optimizers[index], "defaults", ())) & _arguments_of(
            configuration.optimizers[index]
        )
        optimizers.append(_infer_optimizer(entry, new["optimizers"][index], own, arguments, in_doubt))
    return {"optimizers": optimizers, "schedulers": schedulers}, list(dict.fromkeys(doubts))


def _infer_optimizer(
    entry: dict[str, Any],
    new: OptimizerSettings,
    schedulers: list[Any],
    arguments: set[str],
    doubts: list[str] | None,
) -> OptimizerSettings:
    outer, *inner = new["layers"]
    saved = saved_options(entry)[0]["groups"]
    if not saved or not outer["groups"]:
        return new
    sizes = [len(group["params"]) for group in entry["param_groups"]][: len(new["sizes"])]
    if (saved[0].keys() ^ outer["groups"][0].keys()) & _TELLS_OPTIMIZERS_APART and not inner:
        return {"kind": "another optimizer", "sizes": sizes, "layers": saved_options(entry)}
    groups = []
    for before, now in zip(saved, outer["groups"], strict=False):
        group = {key: value for key, value in now.items() if key not in _SET_BY_SCHEDULERS}
        group |= {key: before[key] for key in before.keys() & _SET_BY_SCHEDULERS}
        for key, value in _unscheduled(before, now, schedulers).items():
            if key in now and (key in arguments or key in ("lr", "weight_decay")):
                if doubts is None:
                    group[key] = value
                elif not same(value, now[key]):
                    doubts.append(f"{key} is {value} in the file and {now[key]} in configure_optimizers")
        groups.append(group)
    return {"kind": new["kind"], "sizes": sizes, "layers": [{**outer, "groups": groups}, *inner]}


def _unscheduled(saved: Options, new: Options, schedulers: list[Any]) -> Options:
    """The saved options, less those that a scheduler accounts for."""
    options = dict(saved)
    if "initial_lr" in saved or any(_explains_rate(one, saved["lr"], new["lr"]) for one in schedulers):
        del options["lr"]
    if "max_momentum" in saved:
        options.pop("momentum", None)
        if "betas" in saved and "betas" in new:
            options["betas"] = (new["betas"][0], *saved["betas"][1:])
    return options


def _explains_rate(scheduler: Any, saved: float, new: float) -> bool:
    """Whether some number of reductions on a plateau leads from the new rate to the saved one."""
    if not isinstance(scheduler, ReduceLROnPlateau) or not 0 < saved <= new or not scheduler.factor:
        return False
    reductions = math.log(saved / new, scheduler.factor)
    return saved in scheduler.min_lrs or math.isclose(reductions, round(reductions), abs_tol=1e-5)


def _infer_scheduler(index: int, saved: Any, configuration: OptimizerConfig) -> SchedulerSettings:
    schedulers = configuration.settings["schedulers"]
    if index < len(schedulers) and _could_be_same_class(saved, schedulers[index]["state"]):
        new, scheduler = schedulers[index], configuration.schedulers[index].scheduler
        names = _SCHEDULER_SETTINGS | _arguments_of(scheduler) - {"last_epoch", "optimizer"}
        return {**new, "state": _with_saved(new["state"], saved, names)}
    last = len(configuration.optimizers) - 1
    optimizer = schedulers[index]["optimizer"] if index < len(schedulers) else min(index, last)
    return {"kind": "the saved one", "optimizer": optimizer, "timing": {}, "state": saved, "functions": []}


def _could_be_same_class(saved: Any, new: Any) -> bool:
    if not (isinstance(saved, dict) and isinstance(new, dict)):
        return True
    if (saved.keys() ^ new.keys()) & _SCHEDULER_SETTINGS:
        return False
    old_members, members = saved.get("_schedulers", []), new.get("_schedulers", [])
    return len(old_members) == len(members) and all(map(_could_be_same_class, old_members, members))


def _with_saved(new: Any, saved: Any, names: set[str]) -> Any:
    """The new scheduler's first state, with the saved values of these settings."""
    if not (isinstance(saved, dict) and isinstance(new, dict)):
        return new
    state = dict(new)
    for key in names & saved.keys() & new.keys() - {"lr_lambdas"}:
        if key == "_schedulers":
            state[key] = [_with_saved(*pair, names) for pair in zip(new[key], saved[key], strict=True)]
        elif isinstance(new[key], list) and key.endswith(("lrs", "momentums")):
            state[key] = saved[key][: len(new[key])]  # Less the groups that training added.
        elif not isinstance(new[key], dict) or key == "milestones":
            state[key] = saved[key]
    return state


def _arguments_of(instance: object) -> set[str]:
    return set(inspect.signature(type(instance).__init__).parameters)
