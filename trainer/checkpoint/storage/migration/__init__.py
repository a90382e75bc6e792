"""Converts a checkpoint of an earlier format to the current one. `read_checkpoint` calls it."""

from typing import Any

from ..placeholders import Unavailable
from . import data, loop, metrics, outputs


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change a decoded checkpoint of format 1, in place, into one of format 2."""
    _convert_hyperparameters(checkpoint)
    _convert_loggers(checkpoint)
    # The loop comes last, so that the others find their state where format 1 has it.
    for module in (data, metrics, outputs, loop):
        module.to_format_2(checkpoint)


def _convert_hyperparameters(checkpoint: dict[str, Any]) -> None:
    """Put a placeholder for each hyperparameter that format 1 could not store, and only listed by name."""
    for prefix in ("", "datamodule_"):
        for name in checkpoint.get(f"{prefix}hparams_left_out", ()):
            left_out = Unavailable("an object", "which was left out when the file was saved.")
            checkpoint[f"{prefix}hyper_parameters"].setdefault(name, left_out)


def _convert_loggers(checkpoint: dict[str, Any]) -> None:
    """Format 1 did not store a tracker's experiment name. `None` matches any experiment."""
    for _, state in checkpoint.get("loggers", ()):
        if {"version", "step", "unsent"} <= state.keys():  # The state of a W&B or MLflow logger.
            state.setdefault("name", None)
