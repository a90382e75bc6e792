"""What format 2 changes in the loaders' state."""

from typing import Any


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for rank_state in filter(None, checkpoint.get("loop") or ()):
        for source in filter(None, (rank_state["train_data"], rank_state["val_data"])):
            for feed in source["feeds"]:
                if feed["place"]:
                    _convert_position(feed["place"]["stream"])


def _convert_position(position: dict[str, Any]) -> None:
    if "places" in position:  # Combined loaders.
        for part in position["places"].values():
            _convert_position(part)
    elif "has_ended" in position:  # A loader with its own state_dict.
        position["skip"] = 0
