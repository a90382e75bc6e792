"""Bringing a checkpoint of an earlier format up to the present one, after it has been read and decoded."""

from typing import Any

from . import data, hyperparameters, loggers, loop, metrics, outputs


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change a decoded checkpoint of format 1, in place, into one of format 2."""
    # The loop comes last, so that the others find their parts where format 1 has them.
    for part in (hyperparameters, data, metrics, outputs, loggers, loop):
        part.to_format_2(checkpoint)
