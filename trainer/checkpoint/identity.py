"""Which experiment a run belongs to, and the record by which a checkpoint names its run."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

from ..core.datamodule import DataModule
from ..core.hyperparameters import identifying_values, identifying_values_of_format_1
from ..core.module import Module
from ..utils.rng import derive_seed, last_seed
from .storage.fingerprint import fingerprints
from .storage.peeking import peek_run_record
from .storage.reading import RUN_KEY, read_checkpoint

# Settings by part, then by dotted name, each as text. The parts are "seed", "model", "data" and, for a
# configured run, "model config" and "other config". A part that is absent is unknown, and is not compared.
Settings = dict[str, dict[str, str]]

_ABSENT = "(absent)"
_PARTS_OF_THE_WEIGHTS = ("seed", "model", "model config")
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
    *("limit_test_batches", "limit_predict_batches", "num_sanity_val_steps", "inference_mode"),
    *("logger", "log_every_n_steps", "enable_autolog_hparams", "profiler", "detect_anomaly"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "default_root_dir"),
    *("accelerator", "strategy", "devices", "num_nodes", "output_memory", "keep_outputs"),
)
"""The Trainer's arguments that are no part of an experiment: limits, reporting and hardware."""


@runtime_checkable
class ConfigSource(Protocol):
    """The callback that holds a run's config. A protocol, since this package may not import `config`."""

    def experiment_settings(self, checkpoint: Mapping[str, Any] | None = None) -> Settings:
        """The parts that this run's config gives, or the config in a checkpoint of format 1."""


@dataclass(frozen=True)
class ExperimentKey:
    """All that tells one experiment from another: hyperparameters, config and seed."""

    settings: Settings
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
        repeats = fingerprints({name: arguments.get(name) for name in TRAINER_OPTIONS})
        ignored = [
            name
            for name, text in (settings["model"] | settings.get("data", {})).items()
            if (leaf := name.rpartition(".")[2]) in (*LOADER_OPTIONS, "ckpt_path")
            or repeats.get(leaf) == text
        ]
        for source in callbacks:
            settings |= source.experiment_settings() if isinstance(source, ConfigSource) else {}
        own_classes = [base for base in type(module).__mro__ if base not in Module.__mro__]
        return cls(settings, [base.__name__ for base in own_classes], ignored)

    def without(self, *parts: str) -> Self:
        """This key, with those parts unknown."""
        return replace(self, settings={part: self.settings[part] for part in self.settings.keys() - parts})

    def without_unset_seed(self) -> Self:
        """This key, with the seed unknown if `seed_everything` was never called."""
        return self.without("seed") if self.settings.get("seed") == {"seed": "None"} else self

    def of_weights(self) -> Self:
        """The parts that must match for an evaluation, which may use other data and need not set a seed."""
        return self.without(*self.settings.keys() - _PARTS_OF_THE_WEIGHTS).without_unset_seed()


@dataclass(frozen=True)
class RunRecord:
    """A run's identity. Every checkpoint of the run holds it, and a resume inherits it."""

    experiment: ExperimentKey
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    parent_path: str | None = None
    """The checkpoint that this run was forked from."""
    parent_id: str | None = None
    job: str | None = None
    """The SLURM job, and which of that job's fits this is."""
    global_step: int = 0
    saved_at: float = 0
    hyperparameters_at_save: Settings = field(default_factory=dict)
    """Those that have changed since the run began. A module that was loaded from the file has them."""

    def differences(self, now: ExperimentKey) -> list[str]:
        """A line for each setting in which `now` is another experiment than this run's."""
        then, lines = self.experiment, []
        if then.classes and now.classes and set(then.classes).isdisjoint(now.classes):
            lines.append(f"the module's class: {then.classes[0]} in the checkpoint, {now.classes[0]} now")
        ignored = {*then.ignored, *now.ignored}
        for part in sorted(then.settings.keys() & now.settings.keys()):
            before, after = then.settings[part], now.settings[part]
            at_save = self.hyperparameters_at_save.get(part, {})
            for name in before | after:
                old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
                if new not in (old, at_save.get(name)) and not _is_within(name, ignored):
                    lines.append(f"{name}: {old} in the checkpoint, {new} now")
        return lines

    def to_json(self, global_step: int, module: Module, datamodule: DataModule | None) -> str:
        """The record for a checkpoint that is being saved now."""
        changed = {
            part: dict(identifying_values(owner).items() - self.experiment.settings.get(part, {}).items())
            for part, owner in (("model", module), ("data", datamodule))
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
        """A checkpoint's record. For one of format 1 or of Lightning, as much of it as the file tells."""
        if RUN_KEY in checkpoint:
            return cls.from_json(checkpoint[RUN_KEY])
        settings: Settings = {}
        at_save: Settings = {}
        ignored: list[str] = []
        for part, prefix in (("model", ""), ("data", "datamodule_")):
            if (stored := checkpoint.get(f"{prefix}hyper_parameters")) is not None:
                with_initial = {f"{prefix}hparams_initial": stored, **checkpoint}
                settings[part], left_out = identifying_values_of_format_1(with_initial, prefix)
                at_save[part] = fingerprints(stored)
                ignored += left_out
        for source in callbacks:
            settings |= source.experiment_settings(checkpoint) if isinstance(source, ConfigSource) else {}
        logs = [(state.get("version"), state.get("mark")) for _, state in checkpoint.get("loggers", ())]
        # The id must come out alike for all of the run's files.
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


def _is_within(name: str, prefixes: set[str]) -> bool:
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)
