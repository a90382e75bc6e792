"""What format 2 changes in the hyperparameters."""

from typing import Any

from ..placeholders import Unavailable


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Put a placeholder for each hyperparameter that format 1 could not store, and only listed by name."""
    for prefix in ("", "datamodule_"):
        for name in checkpoint.get(f"{prefix}hparams_left_out", ()):
            left_out = Unavailable("an object", "which was left out when the file was saved.")
            checkpoint[f"{prefix}hyper_parameters"].setdefault(name, left_out)
