"""What format 2 changes in the logged values and in the states of torchmetrics objects."""

from typing import Any

# Format 1 stored these as tuples, in this order.
_OPTIONS = (
    "name", "suffix", "on_step", "on_epoch", "reduce_fx", "window", "logger", "prog_bar", "rank_zero_only",
    "metric_path",
)  # fmt: skip
_REDUCTION = ("name", "count", "total", "weight", "latest", "values")


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for rank_state in checkpoint.get("loop") or ():
        for loop in filter(None, (rank_state, rank_state["validation"])):
            loop["metrics"] = {path: _metric_object(*saved) for path, saved in loop["metrics"].items()}
            stage_metrics = loop["ledger"]
            logged = stage_metrics.pop("series")
            stage_metrics["logged_metrics"] = {key: _logged_metric(saved) for key, saved in logged.items()}


def _logged_metric(saved: dict[str, Any]) -> dict[str, Any]:
    tick, step, is_unwritten = saved["place"]
    return {
        "options": dict(zip(_OPTIONS, saved["plan"], strict=True)),
        "reductions": [dict(zip(_REDUCTION, fields, strict=True)) for fields in saved["tallies"]],
        "tick": tick,
        "step": step,
        "is_unwritten": is_unwritten,
        "split_weight": "samples",  # The epoch's reductions so far are weighted that way.
    }


def _metric_object(registered: dict[str, Any], update_count: int) -> dict[str, Any]:
    """Format 1 kept a metric's registered states and its count of updates, and nothing else."""
    return {"attributes": registered | {"_update_count": update_count}, "on_device": [], "tracker_steps": 0}
