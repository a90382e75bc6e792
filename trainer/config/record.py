"""Keeping a run's config in its log folder and its checkpoints."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from ..callback import Callback
from ..module import Module
from ..notices import printable
from ..state import Entry
from ..storage import files
from ..storage.atomic import publish
from ..trainer import Trainer
from .tree import ConfigError, dotted, scalars
from .yaml_io import read_yaml

CHECKPOINT_KEY = "treadle_config"

_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time")
_PRESENTATION = ("default_root_dir", "enable_progress_bar", "enable_model_summary")
_TRAINING = ("seed_everything", "model", "optimizer", "lr_scheduler")


class ConfigRecord(Callback):
    """Saves the config as `config.yaml` and in each checkpoint, and keeps `"last"` to the same experiment."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._replaces: str | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Add the config, so that the checkpoint is enough to evaluate it."""
        checkpoint[CHECKPOINT_KEY] = self._text_for(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Refuse to continue a run whose config differs in more than its limits."""
        if not trainer.continues_last or CHECKPOINT_KEY not in checkpoint:
            return
        fitting = trainer.state.fn is Entry.FITTING
        sections = (*_TRAINING, "data", "trainer") if fitting else _TRAINING  # Evaluation may use other data.
        then, now = _values(checkpoint[CHECKPOINT_KEY], sections), _values(self.text, sections)
        changes = [
            f"  {key}: {then.get(key, '(absent)')} in the checkpoint, {now.get(key, '(absent)')} now"
            for key in then | now
            if key not in then or key not in now or repr(then[key]) != repr(now[key])
        ]
        if changes:
            heading = f"The last checkpoint, {trainer.ckpt_path}, is of another experiment:"
            remedy = (
                "Give this one its own trainer.default_root_dir, or pass that file as ckpt_path to use it."
            )
            raise ConfigError("\n".join(map(printable, [heading, *changes, remedy])))
        self._replaces = checkpoint[CHECKPOINT_KEY] if fitting else None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Write the file, now that the run is sure to start and its folder is known."""
        if not trainer.is_global_zero or trainer.fast_dev_run:
            return
        content = self._text_for(trainer).encode()
        # The folder may hold the user's own config.yaml, or that of the run which is being evaluated.
        for path in numbered_paths(trainer.log_dir, "config.yaml"):
            found = _content(path)
            if found is None or (self._replaces and found == self._replaces.encode()):
                publish(lambda file: file.write(content), [path])
            elif found != content:
                continue
            return

    def _text_for(self, trainer: Trainer) -> str:
        """A fit's config must train again, and not find its own finished run."""
        fitting = trainer.state.fn is Entry.FITTING
        return self.text.replace("\nckpt_path: last\n", "\nckpt_path: null\n") if fitting else self.text

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """As `on_fit_start`."""
        self.on_fit_start(trainer, pl_module)

    on_predict_start = on_test_start

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """As `on_fit_start`, outside `fit`."""
        if trainer.state.fn is Entry.VALIDATING:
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


def _values(text: str, sections: tuple[str, ...]) -> dict[str, Any]:
    """The values that make a run the experiment that it is, by their dotted keys."""
    return {
        dotted(path): scalar.value
        for path, scalar in scalars(read_yaml(text, "the checkpoint's config"))
        if path[0] in sections and not (path[0] == "trainer" and path[1] in _LIMITS + _PRESENTATION)
    }
