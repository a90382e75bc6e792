"""What format 2 changes in the fit loop's state. It runs last, since it renames the other parts' keys."""

from typing import Any

State = dict[str, Any]

_EPOCH_COUNTERS = ("number", "batches_done", "loader_idx", "is_complete", "end_hooks_begun")


def to_format_2(checkpoint: State) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for state in checkpoint.get("loop", ()):
        state.pop("ends_epoch", None)  # A `terminate_epoch()` before the first epoch, which is now an error.
        _rename(state, course="fit_state", book="metric_tracker", training_side="rng_and_flags")
        _rename(state, ledger="train_metrics", metrics="torchmetrics")
        state["conditions"] = {"platform": {}, "is_within_batch": False}
        state["last_epoch"] = None
        state["start_hooks"] = _start_hooks(state)

        fit_state = state["fit_state"]
        _rename(fit_state, action="phase", seconds="earlier_seconds")
        _rename(fit_state, validated_at="validated_at_batch", validated_second="validated_at_seconds")
        fit_state |= {"has_started": True, "epoch_length": 0, "should_stop": state.pop("should_stop")}

        _rename(state["rng_and_flags"], random="rng")
        state["rng_and_flags"]["start_flags"] = {}

        if state["validation"]:
            _rename(state["validation"], ledger="stage_metrics", metrics="torchmetrics", random="rng")
            state["validation"]["has_started"] = True

        for holder in (state, state["validation"], state["last_validation"]):
            if holder and holder["epoch"]:
                epoch = holder["epoch"]
                epoch.update(zip(_EPOCH_COUNTERS, epoch.pop("place"), strict=True))
                epoch.setdefault("listeners_left", 0)


def _rename(state: State, **new_names: str) -> None:
    for old, new in new_names.items():
        state[new] = state.pop(old)


def _start_hooks(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no record of the start hooks' calls, but it tells which of them had run."""
    epoch = state["progress"]["epoch"]
    validation = (epoch, state["progress"]["total_batches"]) if state["validation"] else None
    unrecorded: list[tuple[int, ...]] = [(), (epoch,)] if state["epoch"] else [()]
    return {
        "calls": {},
        "unrecorded": [*unrecorded, validation] if validation else unrecorded,
        "digests": {},
        "validation": validation,
        "before_validation": ((), {}),
        "groups": None,
        "attributes": {},
        "generators": {},
    }
