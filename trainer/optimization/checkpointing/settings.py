"""The settings with which a run's optimizers and schedulers were configured.

Training changes the live values, so only a record made before the first step can tell a later run what the
user has changed. Checkpoints hold that record. For Lightning's, and for those of format 1, it is inferred.
"""

import inspect
import math
from contextlib import suppress
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, TypedDict

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..wrappers import attribute_values, scheduler_chain, wrapper_chain
from .options import OptimizerOptions, Options, read_options, same, saved_options
from .schedulers import SCALARS

if TYPE_CHECKING:
    from ..config import OptimizerConfig

SETTINGS_KEY = "optimizer_settings"

# What torch's schedulers set once and never change: in parameter groups, and in their own state.
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
SCHEDULER_SETTINGS = {
    "base_lrs", "gamma", "step_size", "milestones", "factor", "total_iters", "start_factor", "end_factor",
    "power", "T_max", "eta_min", "T_0", "T_mult", "max_lrs", "total_size", "step_ratio", "mode", "patience",
    "cooldown", "threshold", "threshold_mode", "min_lrs", "eps", "total_steps", "cycle_momentum",
    "base_momentums", "max_momentums", "lr_lambdas", "_milestones", "_schedule_phases", "_schedulers",
}  # fmt: skip
_TELLS_OPTIMIZERS_APART = {"betas", "momentum", "eps", "alpha", "rho", "amsgrad", "lr_decay", "train_mode"}


class OptimizerSettings(TypedDict):
    """One optimizer, before its first step."""

    kind: str  # Its class's name, and those of the optimizers that it wraps.
    sizes: list[int]  # How many parameters each group has.
    options: list[OptimizerOptions]


class SchedulerSettings(TypedDict):
    """One scheduler, before its first step."""

    kind: str  # Its class's name, and those of the schedulers that it wraps.
    optimizer: int  # The index of its optimizer.
    timing: Options  # Its `interval`, `frequency` and `monitor`.
    state: Any
    functions: list[Options]  # For each function that it holds, the numbers and strings bound to that.


class Settings(TypedDict):
    """What a checkpoint holds under `SETTINGS_KEY`."""

    optimizers: list[OptimizerSettings]
    schedulers: list[SchedulerSettings]


def optimizer_settings(optimizer: Optimizer) -> OptimizerSettings:
    """Record an optimizer's settings. Objects, and a wrapper's copies of the weights, are left out."""
    options = read_options(optimizer)
    for member in options:
        member["groups"] = [{k: v for k, v in group.items() if _is_plain(v)} for group in member["groups"]]
        member["attributes"] = {k: v for k, v in member["attributes"].items() if _is_number(v)}
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return {"kind": _kind(wrapper_chain(optimizer)), "sizes": sizes, "options": options}


def scheduler_settings(scheduler: Any, optimizer: int, timing: Options, state: Any) -> SchedulerSettings:
    """Record a scheduler's settings."""
    chain = scheduler_chain(scheduler)
    held = [value for member in chain for value in attribute_values(member)]
    functions = [
        {name: value for name, value in bound_values(function).items() if isinstance(value, SCALARS)}
        for function in filter(is_function, held)
    ]
    return SchedulerSettings(
        kind=_kind(chain), optimizer=optimizer, timing=timing, state=state, functions=functions
    )


def is_function(value: object) -> bool:
    """Whether this is a function, method or partial, as opposed to a callable object with state."""
    return inspect.isroutine(value) or isinstance(value, partial)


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


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, SCALARS) or _is_number(item) for item in items)


def _is_number(value: object) -> bool:
    return isinstance(value, Number) or (type(value) is Tensor and value.numel() == 1)


def _kind(chain: list[Any]) -> str:
    outer, *inner = (type(member).__name__ for member in chain)
    return f"{outer}({', '.join(inner)})" if inner else outer


def saved_settings(
    checkpoint: dict[str, Any], config: "OptimizerConfig", same_run: bool
) -> tuple[Settings, list[str]]:
    """The settings of the checkpoint's run, and a phrase for each value that is in doubt.

    Without a record, a saved `weight_decay` that differs may have been configured so, or set by a hook.
    A run that is continued (`same_run`) keeps it, and reports the doubt. One that starts from a named file
    takes the new value, unless it has a scheduler from outside torch, which might have set anything.
    """
    if SETTINGS_KEY in checkpoint:
        return checkpoint[SETTINGS_KEY], []
    states = checkpoint.get("lr_schedulers", [])
    schedulers = [_infer_scheduler(index, state, config) for index, state in enumerate(states)]
    optimizers, doubts = [], list[str]()
    for index, entry in enumerate(checkpoint["optimizer_states"]):
        optimizers.append(_infer_optimizer(index, entry, config, same_run, doubts))
    return {"optimizers": optimizers, "schedulers": schedulers}, list(dict.fromkeys(doubts))


def _infer_optimizer(
    index: int, entry: dict[str, Any], config: "OptimizerConfig", same_run: bool, doubts: list[str]
) -> OptimizerSettings:
    """This run's settings of an optimizer, with those saved options that the user must have changed."""
    optimizer, new = config.optimizers[index], config.settings["optimizers"][index]
    outer, *inner = new["options"]
    saved = saved_options(entry)[0]["groups"]
    if not saved or not outer["groups"]:
        return new
    sizes = [len(group["params"]) for group in entry["param_groups"]][: len(new["sizes"])]
    if (saved[0].keys() ^ outer["groups"][0].keys()) & _TELLS_OPTIMIZERS_APART and not inner:
        return {"kind": "another optimizer", "sizes": sizes, "options": saved_options(entry)}
    pairs = zip(config.schedulers, config.settings["schedulers"], strict=True)
    schedulers = [one.scheduler for one, settings in pairs if settings["optimizer"] == index]
    keeps_saved = same_run or any(not type(one).__module__.startswith("torch.") for one in schedulers)
    configurable = (set(getattr(optimizer, "defaults", ())) & _arguments_of(optimizer)) | {
        "lr",
        "weight_decay",
    }
    groups = []
    for before, now in zip(saved, outer["groups"], strict=False):
        group = {key: value for key, value in now.items() if key not in _SET_BY_SCHEDULERS}
        group |= {key: before[key] for key in before.keys() & _SET_BY_SCHEDULERS}
        for key, value in _unscheduled(before, now, schedulers).items():
            if key in now and key in configurable:
                if not keeps_saved:
                    group[key] = value
                elif not same(value, now[key]):
                    doubts.append(f"{key} is {value} in the file and {now[key]} in configure_optimizers")
        groups.append(group)
    return {"kind": new["kind"], "sizes": sizes, "options": [{**outer, "groups": groups}, *inner]}


def _unscheduled(saved: Options, new: Options, schedulers: list[Any]) -> Options:
    """The saved options, without those whose value a scheduler has set."""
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


def _infer_scheduler(index: int, saved: Any, config: "OptimizerConfig") -> SchedulerSettings:
    """This run's settings of a scheduler with the saved values, if it seems to be of the saved class."""
    optimizer = min(index, len(config.optimizers) - 1)
    if index < len(config.schedulers):
        new = config.settings["schedulers"][index]
        optimizer = new["optimizer"]
        if _could_be_same_class(saved, new["state"]):
            arguments = _arguments_of(config.schedulers[index].scheduler) - {"last_epoch", "optimizer"}
            return {**new, "state": _with_saved(new["state"], saved, SCHEDULER_SETTINGS | arguments)}
    return {"kind": "the saved one", "optimizer": optimizer, "timing": {}, "state": saved, "functions": []}


def _could_be_same_class(saved: Any, new: Any) -> bool:
    if not (isinstance(saved, dict) and isinstance(new, dict)):
        return True
    if (saved.keys() ^ new.keys()) & SCHEDULER_SETTINGS:
        return False
    old_members, members = saved.get("_schedulers", []), new.get("_schedulers", [])
    return len(old_members) == len(members) and all(map(_could_be_same_class, old_members, members))


def _with_saved(new: Any, saved: Any, names: set[str]) -> Any:
    """The new scheduler's first state, with the saved values of these settings."""
    if not (isinstance(saved, dict) and isinstance(new, dict)):
        return new
    state = dict(new)
    for key in (names & saved.keys() & new.keys()) - {"lr_lambdas"}:
        if key == "_schedulers":
            state[key] = [_with_saved(*pair, names) for pair in zip(new[key], saved[key], strict=True)]
        elif isinstance(new[key], list) and key.endswith(("lrs", "momentums")):
            state[key] = saved[key][: len(new[key])]  # Without the groups that training added.
        elif not isinstance(new[key], dict) or key == "milestones":
            state[key] = saved[key]
    return state


def _arguments_of(instance: object) -> set[str]:
    return set(inspect.signature(type(instance).__init__).parameters)
