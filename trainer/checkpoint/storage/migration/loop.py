"""What format 2 changes in the fit loop's state."""

from typing import Any


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for state in checkpoint.get("loop", ()):
        state.pop("ends_epoch", None)  # A `terminate_epoch()` before the first epoch, which is now an error.
        state["course"]["phase"] = state["course"].pop("action")
        state["course"] |= {"has_started": True, "epoch_length": 0}
        state |= {"platform": {}, "is_within_batch": False, "last_epoch": None, "start_flags": {}}
        state["start_hooks"] = _start_hooks(state)
        if state["validation"]:
            state["validation"]["has_started"] = True
        holders = (state, state["validation"], state["last_validation"])
        for epoch in (holder["epoch"] for holder in holders if holder and holder["epoch"]):
            epoch.setdefault("listeners_left", 0)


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
