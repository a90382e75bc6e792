"""Defines what makes two runs the same experiment, and the record by which a checkpoint names its run."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

from ...core.datamodule import DataModule
from ...core.hyperparameters import identifying_values, identifying_values_of_format_1
from ...core.module import Module
from ...rng import derive_seed, last_seed
from ...utils.fingerprint import fingerprints
from ..storage import RUN_KEY
from ..storage.reading import peek_run_record, read_checkpoint

# Fingerprints by section and then by dotted name. The sections are "seed", "model", "data" and, for a run
# with a config, "model config" and "other config". An absent section is unknown, and is not compared.
ExperimentSettings = dict[str, dict[str, str]]

_ABSENT = "(absent)"
_SECTIONS_OF_THE_WEIGHTS = ("seed", "model", "model config")
LOADER_OPTIONS = (
    "num_workers",
    "n_workers",
    "workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
)
"""Names of settings that only change how fast the data is loaded."""
TRAINER_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "fast_dev_run"),
    *("limit_test_batches", "limit_predict_batches", "num_sanity_val_steps", "val_at_start"),
    *("inference_mode", "autotune"),
    *("logger", "log_every_n_steps", "enable_autolog_hparams", "profiler", "detect_anomaly"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "default_root_dir"),
    *("accelerator", "strategy", "devices", "num_nodes", "mesh", "output_memory", "keep_outputs"),
)
"""The Trainer's arguments that are not part of an experiment: limits, reporting and hardware."""


@runtime_checkable
class ConfigSource(Protocol):
    """The callback that holds a run's config. A protocol, since this package may not import `config`."""

    def experiment_settings(self, checkpoint: Mapping[str, Any] | None = None) -> ExperimentSettings:
        """The sections for this run's config or, given a checkpoint of format 1, for the config in it."""


@dataclass(frozen=True)
class ExperimentKey:
    """All that tells one experiment from another: hyperparameters, config and seed."""

    settings: ExperimentSettings
    classes: list[str] = field(default_factory=list)
    """The module's class and those of its bases that the user wrote."""
    ignored: list[str] = field(default_factory=list)
    """Hyperparameters that are not compared, such as one that only repeats `max_epochs`."""

    @classmethod
    def of_run(
        cls,
        module: Module,
        datamodule: DataModule | None,
        callbacks: Iterable[object],
        arguments: Mapping[str, Any],
    ) -> Self:
        """The key of a run with these objects, and a Trainer that was given these `arguments`."""
        settings = {"seed": {"seed": str(last_seed())}, "model": identifying_values(module)}
        if datamodule is not None:
            settings["data"] = identifying_values(datamodule)
        ignored = [
            name
            for name, text in (settings["model"] | settings.get("data", {})).items()
            if _is_ignored(name, text, arguments)
        ]
        settings |= _config_settings(callbacks)
        own_classes = [base for base in type(module).__mro__ if base not in Module.__mro__]
        return cls(settings, [base.__name__ for base in own_classes], ignored)

    def without(self, *sections: str) -> Self:
        """A copy of this key in which those sections are unknown."""
        return replace(
            self, settings={section: self.settings[section] for section in self.settings.keys() - sections}
        )

    def without_unset_seed(self) -> Self:
        """A copy of this key in which the seed is unknown if `seed_everything` was never called."""
        return self.without("seed") if self.settings.get("seed") == {"seed": "None"} else self

    def of_weights(self) -> Self:
        """The key that an evaluation must match. It may use other data, and need not set a seed."""
        return self.without(*self.settings.keys() - _SECTIONS_OF_THE_WEIGHTS).without_unset_seed()


@dataclass(frozen=True)
class RunRecord:
    """A run's identity. Every checkpoint of the run holds it, and a resume inherits it."""

    experiment: ExperimentKey
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    parent_path: str | None = None
    """The checkpoint that this run was forked from."""
    parent_id: str | None = None
    job: str | None = None
    """The id of the SLURM job, and the index of this fit among that job's fits."""
    global_step: int = 0
    saved_at: float = 0
    hyperparameters_at_save: ExperimentSettings = field(default_factory=dict)
    """Hyperparameters that changed during the run, as a module loaded from the file will have them."""

    def differences(self, now: ExperimentKey) -> list[str]:
        """A line for each setting in which `now` differs from this run's experiment. Empty if they match."""
        saved = self.experiment
        lines = []
        if saved.classes and now.classes and set(saved.classes).isdisjoint(now.classes):
            lines.append(f"the module's class: {saved.classes[0]} in the checkpoint, {now.classes[0]} now")
        ignored = {*saved.ignored, *now.ignored}
        for section in sorted(saved.settings.keys() & now.settings.keys()):
            before, after = saved.settings[section], now.settings[section]
            at_save = self.hyperparameters_at_save.get(section, {})
            for name in before | after:
                old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
                if new not in (old, at_save.get(name)) and not _is_within(name, ignored):
                    lines.append(f"{name}: {old} in the checkpoint, {new} now")
        return [line for line in lines if not _repeats_a_hyperparameter(line, lines)]

    def to_json(self, global_step: int, module: Module, datamodule: DataModule | None) -> str:
        """The record for a checkpoint that is being saved now."""
        changed = {
            section: dict(
                identifying_values(owner).items() - self.experiment.settings.get(section, {}).items()
            )
            for section, owner in (("model", module), ("data", datamodule))
            if owner is not None
        }
        now = {"global_step": global_step, "saved_at": time.time(), "hyperparameters_at_save": changed}
        return json.dumps(vars(self) | now, default=vars)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Undo `to_json`."""
        values = json.loads(text)
        return cls(**values | {"experiment": ExperimentKey(**values["experiment"])})

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any], callbacks: Iterable[object]) -> Self:
        """A checkpoint's record. For format 1 or Lightning's, it is inferred from what the file holds."""
        if RUN_KEY in checkpoint:
            return cls.from_json(checkpoint[RUN_KEY])
        settings: ExperimentSettings = {}
        at_save: ExperimentSettings = {}
        ignored: list[str] = []
        for section, prefix in (("model", ""), ("data", "datamodule_")):
            if (stored := checkpoint.get(f"{prefix}hyper_parameters")) is not None:
                with_initial = {f"{prefix}hparams_initial": stored, **checkpoint}
                settings[section], left_out = identifying_values_of_format_1(with_initial, prefix)
                at_save[section] = fingerprints(stored)
                ignored += left_out
        settings |= _config_settings(callbacks, checkpoint)
        logs = [(state.get("version"), state.get("mark")) for _, state in checkpoint.get("loggers", ())]
        # Such a file has no id, so derive one that is the same for all of its run's files.
        run_id = f"{derive_seed(settings.get('model'), settings.get('data'), logs):016x}"
        step = checkpoint.get("global_step", 0)
        return cls(
            ExperimentKey(settings, [], ignored), run_id, global_step=step, hyperparameters_at_save=at_save
        )

    @classmethod
    def of_file(cls, path: str, callbacks: Iterable[object], weights_only: bool) -> Self:
        """A file's record. Of a file in the present format, only the first few bytes are read."""
        if (text := peek_run_record(path)) is not None:
            return cls.from_json(text)
        return cls.of_checkpoint(read_checkpoint(path, "meta", weights_only), callbacks)


def _is_ignored(name: str, fingerprint: str, trainer_arguments: Mapping[str, Any]) -> bool:
    """Whether a hyperparameter cannot change the result, or only repeats such an argument of the Trainer."""
    leaf = name.rpartition(".")[2]
    if leaf in TRAINER_OPTIONS:
        return fingerprints({leaf: trainer_arguments.get(leaf)}).get(leaf) == fingerprint
    return leaf in LOADER_OPTIONS or leaf == "ckpt_path"


def _config_settings(
    callbacks: Iterable[object], checkpoint: Mapping[str, Any] | None = None
) -> ExperimentSettings:
    settings: ExperimentSettings = {}
    for callback in callbacks:
        if isinstance(callback, ConfigSource):
            settings |= callback.experiment_settings(checkpoint)
    return settings


def _repeats_a_hyperparameter(line: str, lines: list[str]) -> bool:
    """Whether a difference in the config is also listed as one in the hyperparameter that it sets."""
    section, _, rest = line.partition(".init_args.")
    return section in ("model", "data") and rest in lines


def _is_within(name: str, prefixes: set[str]) -> bool:
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)
