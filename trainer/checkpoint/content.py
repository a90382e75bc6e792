"""A checkpoint's content: gathering it from a run's parts, and giving it back to them."""

from collections.abc import Sequence
from typing import Any

from treadle.loggers import Logger

from ..context import RunContext
from ..core.callback import Callback
from ..core.datamodule import DataModule
from ..core.hyperparameters import checkpoint_entries
from ..optimization.configuration import OptimizerConfig
from ..optimization.saving import optimizer_entries
from ..utils.messages import notice
from .storage import serialize
from .storage.placeholders import call_load_hook, require, restore
from .storage.reading import FORMAT, FORMAT_KEY, RUN_KEY
from .storage.training_weights import keeping_weights_as_read

Checkpoint = dict[str, Any]


class Checkpointing:
    """Saves and loads the parts that all processes share. Each process's place comes and goes as a dict."""

    def __init__(
        self,
        context: RunContext,
        datamodule: DataModule | None,
        callbacks: Sequence[Callback],
        loggers: Sequence[Logger],
    ) -> None:
        self._context, self._module, self._strategy = context, context.module, context.strategy
        self._datamodule, self._loggers = datamodule, loggers
        self._callbacks: dict[str, Callback] = {}
        for callback in callbacks:
            twins = sum(key.partition("#")[0] == callback.state_key for key in self._callbacks)
            self._callbacks[callback.state_key + (f"#{twins}" if twins else "")] = callback

    def gather(
        self, configuration: OptimizerConfig | None, place: dict[str, Any] | None, run_record: str | None
    ) -> Checkpoint:
        """The checkpoint, whole on the first process. Without a `configuration` it holds only weights."""
        progress, strategy = self._context.progress, self._strategy
        checkpoint = {
            FORMAT_KEY: FORMAT,
            **({RUN_KEY: run_record} if run_record else {}),  # Near the start, where it is quick to read.
            "epoch": progress.epoch,
            "global_step": progress.global_step,
            "state_dict": strategy.model_state(self._module),
            **checkpoint_entries(self._module),
            **(checkpoint_entries(self._datamodule, "datamodule_") if self._datamodule else {}),
        }
        if configuration is not None and place is not None:
            checkpoint |= optimizer_entries(self._context, configuration) | self._run_entries(place)
        self._context.hooks.on_save_checkpoint(checkpoint)
        return checkpoint

    def _run_entries(self, place: dict[str, Any]) -> Checkpoint:
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        places = [place]
        if self._strategy.world_size > 1:
            on_host = serialize.encode(place, tensor=lambda tensor: tensor.detach().to("cpu", copy=True))
            places = serialize.decode(self._strategy.gather_objects(on_host))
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

    def load_model(self, checkpoint: Checkpoint, path: str, is_fit: bool) -> None:
        """Load the weights and the DataModule; in a fit, also the callbacks."""
        if is_fit:
            require(checkpoint.get("loop"), "checkpoint['loop']", path)
        if (datamodule := self._datamodule) is not None:
            state = checkpoint.get("datamodule", checkpoint.get(type(datamodule).__qualname__))
            if state:
                datamodule.load_state_dict(
                    restore(state, datamodule.state_dict, "checkpoint['datamodule']", path)
                )
        with keeping_weights_as_read(checkpoint):
            call_load_hook(self._context.hooks.on_load_checkpoint, checkpoint, path)
        weights = restore(checkpoint["state_dict"], self._module.state_dict, "checkpoint['state_dict']", path)
        try:
            self._strategy.load_model_state(self._module, weights, self._module.strict_loading)
        except RuntimeError as error:
            error.add_note(
                f"While loading {path}. To allow missing or extra keys, set module.strict_loading = False."
            )
            raise
        if is_fit:
            self._load_callbacks(checkpoint.get("callbacks", {}), path)

    def _load_callbacks(self, states: dict[str, Any], path: str) -> None:
        for key, state in states.items():
            if key in self._callbacks:
                callback, name = self._callbacks[key], f"checkpoint['callbacks'][{key!r}]"
                callback.load_state_dict(restore(state, callback.state_dict, name, path))
            else:
                notice(f"This run has no callback {key}, so its state in the checkpoint is not used.")


def announce_resume(checkpoint: Checkpoint, path: str) -> None:
    """Say what a fit takes from the file."""
    if "optimizer_states" in checkpoint:
        place = f"epoch {checkpoint.get('epoch')} and step {checkpoint.get('global_step')}"
        notice(f"Resuming from {path}, at {place}.")
    else:
        notice(f"{path} holds only weights, so training starts from them at step 0.")
