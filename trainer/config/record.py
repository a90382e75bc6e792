"""Saves a run's config in its log folder and checkpoints, and derives the experiment's identity from it."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..checkpoint.runs.identity import LOADER_OPTIONS, TRAINER_OPTIONS, ExperimentSettings
from ..core.callback import Callback
from ..core.module import Module
from ..rng import derive_seed
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils import files
from ..utils.files import write_atomically
from .tree import KeyPath, Tree, dotted, scalars
from .yaml_io import read_yaml

CHECKPOINT_KEY = "treadle_config"

_GROUP_OF_SECTION = {
    **dict.fromkeys(("model", "optimizer", "lr_scheduler"), "model config"),
    **dict.fromkeys(("data", "trainer"), "other config"),
}
# Built-in callbacks that only report, save or stop. Adding or changing one leaves the weights as they are.
_PASSIVE_CALLBACKS = (
    *("ModelCheckpoint", "EarlyStopping", "Timer", "TerminateOnNaN", "ProgressBar", "ModelSummary"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "PredictionWriter"),
)
_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}


class ConfigRecord(Callback):
    """Saves the config as `config.yaml` and in each checkpoint, and tells which experiment it describes.

    Args:
        text: The config as it is saved, with references to the environment left as they were written.
        resolved: The config with all references resolved.
    """

    def __init__(self, text: str, resolved: Tree) -> None:
        self.text = text
        self._settings = experiment_settings(text, resolved)
        self._replaces: str | None = None

    def experiment_settings(self, checkpoint: Mapping[str, Any] | None = None) -> ExperimentSettings:
        """The settings by which `ckpt_path="last"` finds a run: this config's, or a checkpoint's."""
        if checkpoint is None:
            return self._settings
        if CHECKPOINT_KEY not in checkpoint:
            return {}
        stored = experiment_settings(checkpoint[CHECKPOINT_KEY], None)
        # The text does not say what the environment held, so those values are assumed to be unchanged.
        for group, values in stored.items():
            values |= {key: self._settings[group].get(key, "") for key in values if "${" in values[key]}
        return stored

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Add the config, so that the checkpoint is enough to evaluate it."""
        checkpoint[CHECKPOINT_KEY] = self._text_for(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Remember the checkpoint's config. A fit that continues that run may overwrite its file."""
        self._replaces = checkpoint.get(CHECKPOINT_KEY)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Write the file, now that the run is sure to start and its folder is known."""
        if not trainer.is_global_zero or trainer.fast_dev_run:
            return
        content = self._text_for(trainer).encode()
        # The folder may hold the user's own config.yaml, or that of the run which is being evaluated.
        for path in files.numbered_paths(trainer.log_dir, "config.yaml"):
            found = _content(path)
            if found == content:
                return
            is_this_runs = trainer.continues_last and self._replaces and found == self._replaces.encode()
            if found is None or is_this_runs:
                write_atomically(lambda file: file.write(content), [path])
                return

    on_test_start = on_predict_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Write the file in `Trainer.validate`. During a fit it has been written already."""
        if trainer.state.fn is TrainerFn.VALIDATING:
            self.on_fit_start(trainer, pl_module)

    def _text_for(self, trainer: Trainer) -> str:
        """The text to save. A fit drops `ckpt_path: last`, so that running its config trains anew."""
        fitting = trainer.state.fn is TrainerFn.FITTING
        return self.text.replace("\nckpt_path: last\n", "\nckpt_path: null\n") if fitting else self.text


def _content(path: str) -> bytes | None:
    if not files.exists(path):
        return None
    with files.open_file(path, "rb") as file:
        return file.read()


def experiment_settings(text: str, resolved: Tree | None) -> ExperimentSettings:
    """The values in a saved config that identify its experiment, by group and dotted key.

    A number that `text` takes from the environment is looked up in `resolved`, since a sweep may set it
    there. Only its digest is kept. A string from the environment is ignored, as it is a path or a secret.
    """
    written = {path: scalar.value for path, scalar in scalars(read_yaml(text, "the saved config"))}
    resolved_values = {dotted(path): scalar.value for path, scalar in scalars(resolved or {})}
    callbacks = _active_callbacks(written)
    settings: ExperimentSettings = {group: {} for group in _GROUP_OF_SECTION.values()}
    for path, value in written.items():
        if path[0] not in _GROUP_OF_SECTION or _cannot_change_result(path, value):
            continue
        shown = repr(value)
        resolved_value = resolved_values.get(dotted(path))
        if isinstance(value, str) and isinstance(resolved_value, int | float):
            shown += f" (digest {derive_seed(resolved_value) % 2**32:08x})"
        if path[:2] == ("trainer", "callbacks"):
            if (callback := _callback_of(path)) not in callbacks:
                continue
            # Count active callbacks only, so that adding a passive one changes no key.
            path = (*path[:2], callbacks.index(callback), *path[len(callback) :])
        settings[_GROUP_OF_SECTION[str(path[0])]][dotted(path)] = shown
    return settings


def _cannot_change_result(path: KeyPath, value: object) -> bool:
    """Whether a key has no effect on the trained weights.

    Trainer arguments at their defaults are left out too, so that a later version can add arguments.
    """
    if path[0] == "trainer" and len(path) > 1:
        return path[1] in TRAINER_OPTIONS or (len(path) == 2 and value == _DEFAULTS.get(str(path[1])))
    return path[-1] in LOADER_OPTIONS


def _active_callbacks(written: Mapping[KeyPath, object]) -> list[KeyPath]:
    """The key of each callback that may change the result."""
    return [
        _callback_of(path)
        for path, value in written.items()
        if path[:2] == ("trainer", "callbacks")
        and path == (*_callback_of(path), "class_path")
        and not (str(value).startswith("treadle.") and str(value).endswith(_PASSIVE_CALLBACKS))
    ]


def _callback_of(path: KeyPath) -> KeyPath:
    """The start of a key that names one callback: a list item, or the section if it is not a list."""
    return path[:3] if len(path) > 2 and isinstance(path[2], int) else path[:2]
