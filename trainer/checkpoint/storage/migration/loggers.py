"""What format 2 changes in the loggers' state."""

from typing import Any


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for _, state in checkpoint.get("loggers", ()):
        if {"version", "step", "unsent"} <= state.keys():  # W&B or MLflow. `None` matches any experiment.
            state.setdefault("name", None)
