"""What format 2 changes in the loaders' state."""

from typing import Any

State = dict[str, Any]

_KINDS = {"IterableStream": "ReplayedLoader", "StatefulStream": "StatefulLoader"}


def to_format_2(checkpoint: State) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for rank_state in filter(None, checkpoint.get("loop") or ()):
        for source in filter(None, (rank_state["train_data"], rank_state["val_data"])):
            for feed in source["feeds"]:
                _convert_feed(feed)


def _convert_feed(feed: State) -> None:
    signature, place = feed.pop("signature"), feed["place"]
    feed["kind"] = _convert_state(feed["memory"], signature, "", is_mid_epoch=place is not None)
    if place:
        _convert_position(place["stream"], signature, "", place["position"])


def _convert_state(state: State, signature: State, suffix: str, is_mid_epoch: bool) -> Any:
    """Convert a stream's state and return its kind. Its entries in `signature` end with `suffix`."""
    if "carried" not in state:  # Combined loaders.
        return {
            key: _convert_state(part, signature, f" of loader {key!r}{suffix}", is_mid_epoch)
            for key, part in state.items()
        }
    names = ("batch size", "dataset length", "length")
    reading = {name: signature[name + suffix] for name in names if name + suffix in signature}
    state["signature"] = {"latest": reading, "first": reading, "set_by_hooks": [], "unstable": []}
    state["memory"] |= {"states": {}, "scalars": {}}
    state["datasets"] = {}
    # Format 1 never called a dataset's `set_epoch`, and an epoch that is under way must keep its order.
    state["epochs"] = None if is_mid_epoch else {}
    if state["carried"] is None:
        return "SequenceLoader"
    if "dataset length" in reading:
        return "MapStyleLoader"
    _, left_off = state["carried"]
    if left_off and "marks" in left_off:  # A generator that spans epochs.
        _convert_replay(left_off)
    return None if suffix else _KINDS[signature["loader's kind"]]  # Not saved for one of several loaders.


def _convert_position(position: State, signature: State, suffix: str, batches_run: int) -> None:
    if "places" in position:  # Combined loaders.
        _convert_state(position["states"], signature, suffix, is_mid_epoch=True)
        for key, part in position["places"].items():
            _convert_position(part, signature, f" of loader {key!r}{suffix}", batches_run)
        return
    position["memory"] = None
    if "has_ended" in position:  # A loader with its own state_dict.
        position |= {"skip": 0, "done": 0 if suffix else batches_run}
    elif "unused" in position:  # A map-style DataLoader.
        consumed = min(position["count"] - len(position["unused"]), batches_run)
        position |= {"consumed": consumed, "batches_before": 0, "earlier_sizes": []}
        position |= {"latest": None, "excluded": None, "used": None}
    elif "marks" in position:
        _convert_replay(position)


def _convert_replay(position: State) -> None:
    # Whether the data had ended is not known, and saying so only leaves out a check.
    position |= {"put_back": False, "has_ended": True, "digests": {}, "items": None, "earlier_sizes": []}
