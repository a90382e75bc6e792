"""What format 2 changes in the fit loop's state."""

from typing import Any


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
