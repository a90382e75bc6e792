"""Finding the settings that differ from those of a checkpoint's run, and applying them to its state.

Applying is a three-way merge. The base is what the old settings alone lead to, and the saved state and the
new settings are two edits of it. So a value that training changed is kept unless the user changed it too.
Most schedulers compute their rate from their settings and step count. For those, both the old and the new
schedule are first replayed up to the saved step.
"""

import inspect
import math
import reprlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, MultiplicativeLR, MultiStepLR, StepLR

from ..config import OptimizerConfig, SchedulerConfig
from .options import OptimizerOptions, Options, is_sequence, read_options, same, write_options
from .schedulers import REFERENCE, SCALARS, same_sequence
from .settings import SETTINGS_KEY, Settings, bound_values, is_function, saved_settings

# The keys of a scheduler's state that record progress, and so never count as a changed setting.
_NOT_SETTINGS = {
    "last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step", "T_cur", "T_i",
    "best", "mode_worse", "default_min_lr", "rng", REFERENCE,
}  # fmt: skip
# These multiply the present rate. A new factor applies from now on, and past decays stay.
_DECAYS = (StepLR, MultiStepLR, ExponentialLR, MultiplicativeLR)


class Values(NamedTuple):
    """One optimizer's options, and the states of its schedulers by their index in this run."""

    options: list[OptimizerOptions]
    schedulers: dict[int, Any]


def changed_settings(
    checkpoint: dict[str, Any], config: OptimizerConfig, same_run: bool = False
) -> list[str]:
    """A phrase, such as "lr 0.1 -> 0.01", for each setting that differs from the checkpoint's run."""
    if "optimizer_states" not in checkpoint:
        return []
    count = len(checkpoint["optimizer_states"])
    if count != len(config.optimizers):
        return [f"optimizers {count} -> {len(config.optimizers)}"]
    old, _ = saved_settings(checkpoint, config, same_run)
    return [phrase for index in range(count) for phrase in Changes(index, old, checkpoint, config).phrases]


class Changes:
    """How one optimizer and its schedulers differ from a checkpoint's, whose run had the settings `old`."""

    def __init__(
        self, index: int, old: Settings, checkpoint: dict[str, Any], config: OptimizerConfig
    ) -> None:
        self._config = config
        self._optimizer = config.optimizers[index]
        self._old, self._new = old["optimizers"][index], config.settings["optimizers"][index]
        self._old_schedulers, self._new_schedulers = (
            {i: one for i, one in enumerate(settings["schedulers"]) if one["optimizer"] == index}
            for settings in (old, config.settings)
        )
        self._is_recorded = SETTINGS_KEY in checkpoint
        self._has_same_schedulers = self._has_same_functions = True
        self._affects_schedule = False
        self.has_same_class = self._old["kind"] == self._new["kind"]
        self.has_same_groups = self._old["sizes"] == self._new["sizes"]
        self.saved_indices: dict[int, int] = {}  # From a scheduler's index to that of the one it continues.
        self.phrases: list[str] = []
        names = checkpoint.get("parameter_names")
        self._compare_optimizers([len(group) for group in names[index]] if names else [])
        self._compare_schedulers(checkpoint.get("lr_schedulers", []))
        if len(config.optimizers) > 1:
            self.phrases = [f"optimizer {index}: {phrase}" for phrase in self.phrases]

    def _compare_optimizers(self, saved_sizes: list[int]) -> None:
        old, new = self._old, self._new
        if not self.has_same_class:
            self.phrases.append(f"{old['kind']} -> {new['kind']}, whose state starts afresh")
            self._affects_schedule = True
            return
        # It is no change if the module now configures at once the groups that training had added.
        if not self.has_same_groups and saved_sizes[: len(new["sizes"])] != new["sizes"]:
            self.phrases.append(f"parameters per group {old['sizes']} -> {new['sizes']}")
            self._affects_schedule = True
        for before, now in zip(old["options"], new["options"], strict=False):
            self.phrases += _differences(before["attributes"], now["attributes"])
            by_group = list(map(_group_differences, before["groups"], now["groups"]))
            for phrase in dict.fromkeys(phrase for phrases in by_group for phrase in phrases):
                groups = [str(index) for index, phrases in enumerate(by_group) if phrase in phrases]
                where = f" in group {' and '.join(groups)}" if len(groups) < len(by_group) else ""
                self.phrases.append(phrase + where)
                self._affects_schedule |= phrase.split()[0].endswith(("lr", "_momentum"))

    def _compare_schedulers(self, saved_states: list[Any]) -> None:
        """Match each scheduler with the first saved one of its class, and compare their settings."""
        unmatched = dict(self._old_schedulers)
        added, phrases = [], []
        # Rates that a scheduler copied from the optimizer have been reported already.
        skipped = {"base_lrs", "base_values"} if self._affects_schedule else set()
        for index, new in self._new_schedulers.items():
            saved_index = next((i for i, old in unmatched.items() if old["kind"] == new["kind"]), None)
            if saved_index is None:
                added.append(new["kind"])
                continue
            self.saved_indices[index] = saved_index
            old = unmatched.pop(saved_index)
            values = list(_differences(old["timing"], new["timing"]))
            values += _differences(old["state"], new["state"], "", skipped, not self.has_same_groups)
            functions = list(_differences(old["functions"], new["functions"], "function", (), True))
            scheduler = self._config.schedulers[index].scheduler
            if not (values or functions) and _gives_other_rates(scheduler, saved_states[saved_index]):
                functions.append("lr_lambda")
            self._has_same_functions &= not functions
            class_name = new["kind"].partition("(")[0]
            phrases += [f"{class_name} {phrase}" for phrase in dict.fromkeys(values + functions)]
        if unmatched or added:
            removed = " and ".join(old["kind"] for old in unmatched.values()) or "none"
            start = f"{' and '.join(added)}, from its beginning" if added else "none"
            phrases.append(f"scheduler {removed} -> {start}")
            self._has_same_schedulers = False
        self.phrases += phrases
        self._affects_schedule |= bool(phrases)

    def apply(self, saved: Values, saved_groups: list[int | None]) -> Values:
        """Merge the changes into the checkpoint's values, and return what to load.

        `saved_groups` has, for each parameter group, the index of the saved group that it continues.
        Replaying steps the live schedulers, so they and the optimizer must be loaded afterwards.
        """
        continued = {i: self._old_schedulers[saved_index] for i, saved_index in self.saved_indices.items()}
        base = Values(self._old["options"], {i: old["state"] for i, old in continued.items()})
        new = Values(self._new["options"], {i: one["state"] for i, one in self._new_schedulers.items()})

        replayed = [i for i in continued if self._needs_replay(self._config.schedulers[i])]
        # The old schedule can be replayed only if this run's objects, given the old settings, compute it.
        has_same_code = self.has_same_class and self._has_same_schedulers and self._has_same_functions
        knows_old_schedule = has_same_code and self.has_same_groups and self._is_recorded
        if replayed:
            if knows_old_schedule:
                base = self._replay(replayed, base, saved)
            new = self._replay(replayed, new, saved)

        states = dict(new.schedulers)
        for i, old in continued.items():
            if knows_old_schedule or i not in replayed:
                states[i] = _merge(base.schedulers[i], saved.schedulers[i], new.schedulers[i])
            has_other_monitor = old["timing"].get("monitor") != self._new_schedulers[i]["timing"]["monitor"]
            if has_other_monitor and "best" in states[i]:
                states[i] = states[i] | {"best": new.schedulers[i]["best"], "num_bad_epochs": 0}

        takes_new_rate = not self._has_same_schedulers or bool(replayed and not knows_old_schedule)
        options = self._merge_options(base, saved, new, saved_groups, takes_new_rate, bool(replayed))
        _align_rates(options[0]["groups"], states, new.options[0]["groups"])
        return Values(options, states)

    def _needs_replay(self, config: SchedulerConfig) -> bool:
        if not self._affects_schedule or config.reduce_on_plateau:
            return False
        if type(config.scheduler) in _DECAYS:
            return not self._has_same_schedulers
        arguments = inspect.signature(config.scheduler.step).parameters.values()
        needs_arguments = any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
        return not needs_arguments and bool(_step_counts(config.state.capture()))

    def _replay(self, indices: list[int], start: Values, saved: Values) -> Values:
        """Step these schedulers from `start` as often as the saved ones had been, and return the result."""
        write_options(self._optimizer, start.options)
        states = dict(start.schedulers)
        for index in indices:
            config = self._config.schedulers[index]
            config.state.restore(states[index])
            goal, counts = _step_counts(saved.schedulers[index]), _step_counts(states[index])
            to_go = [goal[path] - counts[path] for path in goal.keys() & counts.keys()]
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped.
                for _ in range(max(to_go, default=0)):
                    config.scheduler.step()
                # A warm-up may stop counting once it has handed over to the scheduler that it wraps.
                for _ in range(sum(to_go) - max(to_go, default=0)):
                    if sum(_step_counts(config.state.capture()).values()) >= sum(goal.values()):
                        break
                    config.scheduler.step()
            states[index] = config.state.capture()
        options = read_options(self._optimizer)
        for member, configured in zip(options, start.options, strict=True):
            member["attributes"] = configured["attributes"]
        return Values(options, states)

    def _merge_options(
        self,
        base: Values,
        saved: Values,
        new: Values,
        saved_groups: list[int | None],
        takes_new_rate: bool,
        is_replayed: bool,
    ) -> list[OptimizerOptions]:
        """Merge the options of the optimizer and of each that it wraps, group by group."""

        def merge_group(before: Options, trained: Options, now: Options) -> Options:
            group = dict(_merge(before, trained, now) if self.has_same_class else now)
            if takes_new_rate:
                cycled = ("momentum", "betas") if "max_momentum" in before | now else ()
                group |= {key: now[key] for key in ("lr", *cycled) if key in now}
            elif self._new_schedulers:
                group["lr"] = _scaled_rate(before, trained, now, is_replayed)
            return group

        merged = list(new.options)
        for depth, member in enumerate(new.options):
            if depth >= len(saved.options) or (depth > 0 and not self.has_same_class):
                break
            old, trained = base.options[depth], saved.options[depth]
            groups = []
            for now, index in zip(member["groups"], saved_groups, strict=False):
                if index is None or index >= len(trained["groups"]):
                    groups.append(now)
                else:
                    before = old["groups"][index] if index < len(old["groups"]) else now
                    groups.append(merge_group(before, trained["groups"][index], now))
            attributes = member["attributes"]
            if self.has_same_class:
                attributes = _merge(old["attributes"], trained["attributes"], attributes)
                if self.has_same_groups:
                    groups += trained["groups"][len(groups) :]  # The groups that training added.
            merged[depth] = {"groups": groups, "attributes": attributes}
        return merged


def _differences(
    old: Any, new: Any, name: str = "", skipped: Collection[str] = (), lengths_may_differ: bool = False
) -> Iterator[str]:
    """A phrase for each nested value that differs. A key on only one side comes from another torch."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and all(isinstance(key, str) for key in new):
        for key in new:
            if key in old and key not in _NOT_SETTINGS and key not in skipped:
                label = name if key == "state" else key.lstrip("_")
                yield from _differences(old[key], new[key], label, skipped, lengths_may_differ)
    elif is_sequence(old) and is_sequence(new) and any(isinstance(item, Mapping) for item in new):
        for before, now in zip(old, new, strict=False):
            yield from _differences(before, now, name, skipped, lengths_may_differ)
    elif lengths_may_differ and isinstance(old, list) and isinstance(new, list) and len(old) != len(new):
        return  # The list has a value for each parameter group, and their number has changed.
    elif not same(old, new):
        yield f"{name} {_shown(old)} -> {_shown(new)}"


def _group_differences(old: Options, new: Options) -> list[str]:
    """Compare two parameter groups. A scheduler has moved the `lr` that the user wrote to `initial_lr`."""
    old, new = (group | {"lr": group.get("initial_lr", group.get("lr"))} for group in (old, new))
    derived = ["initial_lr"]
    if "max_lr" in old and "max_lr" in new and not same(old["max_lr"], new["max_lr"]):
        derived += ["lr", "min_lr"]  # OneCycleLR computes these from `max_lr`.
    return list(_differences({key: value for key, value in old.items() if key not in derived}, new))


def _shown(value: Any) -> str:
    if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
        return f"{float(value):.7g}"
    return reprlib.repr(list(value) if isinstance(value, Mapping) else value)


def _gives_other_rates(scheduler: Any, saved: Any) -> bool:
    """Whether a `LambdaLR`'s function, which cannot be stored, gives another rate at the saved step."""
    if not isinstance(saved, dict):
        return False
    if "_schedulers" in saved:
        return any(map(_gives_other_rates, getattr(scheduler, "_schedulers", ()), saved["_schedulers"]))
    step = saved.get("last_epoch", -1)
    if not isinstance(scheduler, LambdaLR) or type(scheduler).get_lr is not LambdaLR.get_lr or step < 0:
        return False
    for function, base, rate in zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=False):
        if is_function(function):  # Calling an object could change it, and its attributes have been compared.
            factor = function(step)
            if not math.isclose(base * factor, rate, rel_tol=1e-6) and not _ignores_step(function, factor):
                return True
    return False


def _ignores_step(function: Any, factor: float) -> bool:
    """Whether the function seems to read its value from an object, as from `self.global_step`."""
    holds_objects = not all(isinstance(value, SCALARS) for value in bound_values(function).values())
    return holds_objects and function(0) == factor


def _merge(base: Any, saved: Any, new: Any) -> Any:
    """`saved`, with the changes that lead from `base` to `new`. Where both changed, `new` wins."""
    if same(base, new):
        return saved
    if all(isinstance(one, dict) for one in (base, saved, new)) and not same(base, saved):
        merged = {key: value for key, value in saved.items() if key in new or key not in base}
        for key, value in new.items():
            if key in base and key in saved:
                merged[key] = saved[key] if key == "rng" else _merge(base[key], saved[key], value)
            elif key not in saved or key.endswith(("_lr", "_momentum")):
                merged[key] = value
        return merged
    is_list = all(isinstance(one, list | tuple) for one in (base, saved, new))
    if is_list and len(base) == len(new) <= len(saved):
        return same_sequence(new, [*map(_merge, base, saved, new), *saved[len(new) :]])
    return new


def _step_counts(state: Any, path: str = "") -> dict[str, int]:
    """The `last_epoch` of a scheduler and of each that it wraps, by their paths in its state."""
    counts = {}
    if isinstance(state, dict | list):
        for key, child in state.items() if isinstance(state, dict) else enumerate(state):
            if key == "last_epoch" and isinstance(child, int | float):
                counts[path] = int(child)
            else:
                counts |= _step_counts(child, f"{path}/{key}")
    return counts


def _scaled_rate(base: Options, saved: Options, new: Options, is_replayed: bool) -> Any:
    """The new rate, times whatever factor training had put on the old one."""
    key = "initial_lr" if not is_replayed and "initial_lr" in base and "initial_lr" in new else "lr"
    if same(base[key], new[key]):
        return saved["lr"]
    if not base[key] or math.isclose(saved["lr"], base[key], rel_tol=1e-9):
        return new[key]
    return float(new[key]) * (float(saved["lr"]) / float(base[key]))


def _align_rates(groups: list[Options], states: dict[int, Any], configured: list[Options]) -> None:
    """Keep a scaled rate above a plateau scheduler's `min_lr`, and make `get_last_lr` give the new rates."""
    for index, state in states.items():
        if not isinstance(state, dict):
            continue
        for group, floor, start in zip(groups, state.get("min_lrs", ()), configured, strict=False):
            group["lr"] = max(group["lr"], min(floor, start["lr"]))
        if "_last_lr" in state:
            states[index] = state | {"_last_lr": [group["lr"] for group in groups]}
