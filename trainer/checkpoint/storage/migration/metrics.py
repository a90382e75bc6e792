"""What format 2 changes in the logged values and metric states."""

from typing import Any


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for place in checkpoint.get("loop") or ():
        for part in filter(None, (place, place["validation"])):
            part["metrics"] = {path: _metric_state(*saved) for path, saved in part["metrics"].items()}
            for series in part["ledger"]["series"].values():
                series["plan"] = (*series["plan"], None)
                series["split_weight"] = "samples"  # The epoch's tallies so far are weighted that way.


def _metric_state(registered: dict[str, Any], update_count: int) -> dict[str, Any]:
    """Format 1 kept a metric's registered states and its count of updates, and nothing else."""
    return {"attributes": registered | {"_update_count": update_count}, "on_device": [], "tracker_steps": 0}
