"""A run's settings as one flat dict of plain values, by which `treadle runs` compares it with others."""

import ast
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..checkpoint.runs.identity import ExperimentKey
from ..context import RunContext
from ..optimization.checkpointing.settings import SCHEDULER_SETTINGS, Settings
from ..utils.fingerprint import fingerprints

_PREFIX_OF_SECTION = {"data": "data."}  # A config's keys have their prefixes already.
_SHOWN_ARGUMENTS = (bool, int, float, str, dict)
_REPORTING_ARGUMENTS = ("default_root_dir", "logger", "enable_")
_NOT_SETTINGS = ("initial_lr", "param_names", "base_lrs", "lr_lambdas")


def settings_of_fit(context: RunContext, experiment: ExperimentKey) -> dict[str, Any]:
    """The experiment's settings, the optimizers', and the Trainer's arguments that are not the defaults."""
    trainer = context.trainer
    defaults = {name: one.default for name, one in inspect.signature(type(trainer)).parameters.items()}
    given = {
        f"trainer.{name}": value
        for name, value in trainer.arguments.items()
        if isinstance(value, _SHOWN_ARGUMENTS)
        and value != defaults.get(name)
        and not name.startswith(_REPORTING_ARGUMENTS)
    }
    if isinstance(batch_size := getattr(trainer.train_dataloader, "batch_size", None), int):
        given["loader.batch_size"] = batch_size
    return (
        experiment_settings(experiment)
        | optimizer_settings(context.optimizer_config.settings)
        | _plain(given)
    )


def experiment_settings(experiment: ExperimentKey) -> dict[str, Any]:
    """The module's class, the hyperparameters, the config and the seed."""
    flat: dict[str, Any] = {"class": experiment.classes[0]} if experiment.classes else {}
    for section, texts in experiment.settings.items():
        prefix = _PREFIX_OF_SECTION.get(section, "")
        flat |= {prefix + name: _value_of(text) for name, text in texts.items()}
    return flat


def optimizer_settings(settings: Settings) -> dict[str, Any]:
    """The optimizers and schedulers as they were configured. Any after the first have their index added."""
    flat: dict[str, Any] = {}
    for index, optimizer in enumerate(settings["optimizers"]):
        name = f"optimizer_{index}" if index else "optimizer"
        flat[name] = optimizer["kind"]
        groups = [group for member in optimizer["options"] for group in member["groups"]]
        for key in dict.fromkeys(key for group in groups for key in group if key not in _NOT_SETTINGS):
            values = [_before_schedule(group, key) for group in groups]
            flat[f"{name}.{key}"] = values[0] if len(set(map(repr, values))) == 1 else values
    for index, scheduler in enumerate(settings["schedulers"]):
        name = f"scheduler_{index}" if index else "scheduler"
        flat[name] = scheduler["kind"]
        state = scheduler["state"] if isinstance(scheduler["state"], dict) else {}
        chosen = {key: state[key] for key in sorted(SCHEDULER_SETTINGS & state.keys())}
        for options in (scheduler["timing"], chosen, *scheduler["functions"]):
            for key, value in options.items():
                if key not in _NOT_SETTINGS and not key.startswith("_"):
                    flat[f"{name}.{key}"] = value
    return _plain(flat)


def _before_schedule(group: Mapping[str, Any], key: str) -> Any:
    """A parameter group's option. A scheduler changes `lr` as soon as it is built, and keeps the first."""
    return group.get("initial_lr", group.get(key)) if key == "lr" else group.get(key)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _value_of(text) for name, text in fingerprints(values).items()}


def _value_of(fingerprint: str) -> Any:
    """The number, flag, string or `None` that a fingerprint spells, or else the fingerprint itself."""
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(fingerprint)
        if value is None or isinstance(value, int | float | str):
            return value
    return fingerprint
