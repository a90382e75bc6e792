"""Keeping a run's config in its log folder and its checkpoints."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoint.identity import Settings
from ..core.callback import Callback
from ..core.module import Module
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils import files
from ..utils.atomic import publish
from .identity import experiment_settings
from .tree import Tree

CHECKPOINT_KEY = "treadle_config"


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

    def experiment_settings(self, checkpoint: Mapping[str, Any] | None = None) -> Settings:
        """See `ConfigSource`."""
        if checkpoint is None:
            return self._settings
        if CHECKPOINT_KEY not in checkpoint:
            return {}
        stored = experiment_settings(checkpoint[CHECKPOINT_KEY], None)
        for part, values in stored.items():  # Such a file does not tell what the environment held.
            values |= {key: self._settings[part].get(key, "") for key in values if "${" in values[key]}
        return stored

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Add the config, so that the checkpoint is enough to evaluate it."""
        checkpoint[CHECKPOINT_KEY] = self._text_for(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Note the config that the checkpoint's run saved. A fit that continues that run replaces it."""
        self._replaces = checkpoint.get(CHECKPOINT_KEY)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Write the file, now that the run is sure to start and its folder is known."""
        if not trainer.is_global_zero or trainer.fast_dev_run:
            return
        content = self._text_for(trainer).encode()
        # The folder may hold the user's own config.yaml, or that of the run which is being evaluated.
        for path in numbered_paths(trainer.log_dir, "config.yaml"):
            found = _content(path)
            if found is None or (
                trainer.continues_last and self._replaces and found == self._replaces.encode()
            ):
                publish(lambda file: file.write(content), [path])
            elif found != content:
                continue
            return

    def _text_for(self, trainer: Trainer) -> str:
        """A fit's config must train again, and not find its own finished run."""
        fitting = trainer.state.fn is TrainerFn.FITTING
        return self.text.replace("\nckpt_path: last\n", "\nckpt_path: null\n") if fitting else self.text

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """As `on_fit_start`."""
        self.on_fit_start(trainer, pl_module)

    on_predict_start = on_test_start

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """As `on_fit_start`, outside `fit`."""
        if trainer.state.fn is TrainerFn.VALIDATING:
            self.on_fit_start(trainer, pl_module)


def numbered_paths(folder: str, name: str) -> Iterator[str]:
    """`folder/name.ext`, then `folder/name-1.ext` and so on."""
    stem, extension = os.path.splitext(os.path.join(files.resolve(folder), name))
    return (f"{stem}{f'-{number}' if number else ''}{extension}" for number in itertools.count())


def _content(path: str) -> bytes | None:
    if not files.exists(path):
        return None
    with files.open_file(path, "rb") as file:
        return file.read()
