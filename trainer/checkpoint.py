"""A checkpoint's content: gathering it from a run's parts, and giving it back to them."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from treadle.loggers import Logger

from .callback import Callback
from .datamodule import DataModule
from .hyperparameters import checkpoint_entries, differences
from .notices import notice
from .optimization.configuration import Configuration
from .optimization.loading import load_optimizers
from .optimization.saving import optimizer_entries
from .parts import Parts
from .storage import portable
from .storage.reading import FORMAT, FORMAT_KEY, LAST, CheckpointError

Checkpoint = dict[str, Any]


class Checkpointing:
    """Saves and loads the parts that all processes share. Each process's place comes and goes as a dict."""

    def __init__(
        self,
        parts: Parts,
        datamodule: DataModule | None,
        callbacks: Sequence[Callback],
        loggers: Sequence[Logger],
    ) -> None:
        self._parts, self._module, self._strategy = parts, parts.module, parts.strategy
        self._datamodule, self._loggers = datamodule, loggers
        self._callbacks: dict[str, Callback] = {}
        for callback in callbacks:
            twins = sum(key.partition("#")[0] == callback.state_key for key in self._callbacks)
            self._callbacks[callback.state_key + (f"#{twins}" if twins else "")] = callback

    def gather(self, configuration: Configuration | None, place: dict[str, Any] | None) -> Checkpoint:
        """The checkpoint, whole on the first process. Without a `configuration` it holds only weights."""
        progress, strategy = self._parts.progress, self._strategy
        checkpoint = {
            FORMAT_KEY: FORMAT,
            "epoch": progress.epoch,
            "global_step": progress.global_step,
            "state_dict": strategy.model_state(self._module),
            **checkpoint_entries(self._module),
            **(checkpoint_entries(self._datamodule, "datamodule_") if self._datamodule else {}),
        }
        if configuration is not None and place is not None:
            checkpoint |= optimizer_entries(self._parts, configuration) | self._run_entries(place)
        self._parts.hooks.on_save_checkpoint(checkpoint)
        return checkpoint

    def _run_entries(self, place: dict[str, Any]) -> Checkpoint:
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        places = [place]
        if self._strategy.world_size > 1:
            on_host = portable.encode(place, tensor=lambda tensor: tensor.detach().to("cpu", copy=True))
            places = portable.decode(self._strategy.gather_objects(on_host))
        return {
            "callbacks": {key: state for key, state in states.items() if state},
            "datamodule": self._datamodule.state_dict() if self._datamodule else {},
            "loggers": self.logger_states(),
            "loop": places,
        }

    def logger_states(self) -> list[tuple[str, dict[str, Any]]]:
        """Where each log stands."""
        is_first = self._strategy.is_global_zero
        return [(type(logger).__qualname__, logger.state_dict()) for logger in self._loggers if is_first]

    def continue_logs(self, states: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Have each logger go on from where its kind stood."""
        left = list(states) if self._strategy.is_global_zero else []
        for logger in self._loggers:
            if found := next((entry for entry in left if entry[0] == type(logger).__qualname__), None):
                left.remove(found)
                logger.load_state_dict(found[1])

    def check_same_experiment(self, checkpoint: Checkpoint, path: str) -> None:
        """Refuse a `last.ckpt` that was found, not named, and belongs to other hyperparameters."""
        lines = differences(self._module, checkpoint)
        lines += differences(self._datamodule, checkpoint, "datamodule_") if self._datamodule else []
        if lines:
            raise CheckpointError(
                path,
                f"it is the newest {LAST} but belongs to another experiment ({'; '.join(lines)}). "
                "Use another default_root_dir, leave ckpt_path out to start afresh, "
                "or name the file to resume it anyway.",
            )

    def load_model(self, checkpoint: Checkpoint, path: str, is_fit: bool) -> None:
        """Load the weights and the DataModule; in a fit, also the callbacks."""
        used = [key for key in checkpoint if "hyper_parameters" not in key and "hparams" not in key]
        _require_classes(checkpoint, path, used if is_fit else ["state_dict", "datamodule"])
        if self._datamodule is not None:
            state = checkpoint.get("datamodule", checkpoint.get(type(self._datamodule).__qualname__))
            if state:
                self._datamodule.load_state_dict(state)
        self._parts.hooks.on_load_checkpoint(checkpoint)
        try:
            self._strategy.load_model_state(
                self._module, checkpoint["state_dict"], self._module.strict_loading
            )
        except RuntimeError as error:
            error.add_note(
                f"While loading {path}. To allow missing or extra keys, set module.strict_loading = False."
            )
            raise
        if is_fit:
            self._load_callbacks(checkpoint.get("callbacks", {}))

    def _load_callbacks(self, states: dict[str, Any]) -> None:
        for key, state in states.items():
            if key in self._callbacks:
                self._callbacks[key].load_state_dict(state)
            else:
                notice(f"This run has no callback {key}, so its state in the checkpoint is not used.")

    def load_optimizers(
        self, checkpoint: Checkpoint, path: str, configuration: Configuration, again: bool
    ) -> None:
        """See `optimization.loading.load_optimizers`."""
        load_optimizers(self._parts, checkpoint, path, configuration, again)


def is_last_file(path: str) -> bool:
    """Whether this is a run's newest state, so that nothing in its log comes after it but a lost stretch."""
    return os.path.basename(path) == LAST


def announce_resume(checkpoint: Checkpoint, path: str) -> None:
    """Say what a fit takes from the file."""
    if "optimizer_states" in checkpoint:
        place = f"epoch {checkpoint.get('epoch')} and step {checkpoint.get('global_step')}"
        notice(f"Resuming from {path}, at {place}.")
    else:
        notice(f"{path} holds only weights, so training starts from them at step 0.")


def _require_classes(checkpoint: Checkpoint, path: str, keys: Iterable[str]) -> None:
    if missing := sorted({name for key in keys for name in portable.unavailable(checkpoint.get(key))}):
        raise CheckpointError(
            path, f"it holds values of {', '.join(missing)}, which is not defined here. Import that first."
        )
