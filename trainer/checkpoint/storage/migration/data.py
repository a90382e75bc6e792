"""Converts the loaders' state from format 1 to format 2. The keys that are read here are format 1's."""

from typing import Any

State = dict[str, Any]

_KINDS = {"IterableStream": "replayed", "StatefulStream": "stateful"}


def to_format_2(checkpoint: State) -> None:
    """Convert the loaders' state in a decoded checkpoint, in place."""
    for rank_state in filter(None, checkpoint.get("loop") or ()):
        for stage in filter(None, (rank_state["train_data"], rank_state["val_data"])):
            creation = stage.pop("origin")
            stage["creation"] = {"epoch": creation[0], "rng": creation[1]} if creation else None
            stage["loaders"] = [_convert_loader(loader) for loader in stage.pop("feeds")]


def _convert_loader(old: State) -> State:
    signature, position = old["signature"], old["place"]
    if position is not None:
        batches_run = position["position"]
        within = _convert_position(position["stream"], signature, "", batches_run)
        position = {"batches_run": batches_run, "loader": within}
    state = _convert_state(old["memory"], signature, "", is_mid_epoch=position is not None)
    return {"kind": _kind_of(old["memory"], signature, ""), "loader": state, "position": position}


def _kind_of(old: State, signature: State, suffix: str) -> Any:
    """One loader's `kind`. Combined loaders shared a signature, in which this one's keys end in `suffix`."""
    if "carried" not in old:  # Combined loaders.
        return {key: _kind_of(child, signature, f" of loader {key!r}{suffix}") for key, child in old.items()}
    if old["carried"] is None:
        return "sequence"
    if f"dataset length{suffix}" in signature:
        return "map_style"
    return None if suffix else _KINDS[signature["loader's kind"]]  # Not saved for one of several loaders.


def _convert_state(old: State, signature: State, suffix: str, is_mid_epoch: bool) -> State:
    if "carried" not in old:  # Combined loaders.
        return {
            key: _convert_state(child, signature, f" of loader {key!r}{suffix}", is_mid_epoch)
            for key, child in old.items()
        }
    names = ("batch size", "dataset length", "length")
    sizes = {name: signature[name + suffix] for name in names if name + suffix in signature}
    carried = old["carried"]
    if isinstance(carried, tuple | list):  # A loader that is iterated.
        workers, left_off = carried
        if left_off and "marks" in left_off:  # A generator that spans epochs.
            left_off = _convert_replayed(left_off)
        workers = {"num_iterations": workers["count"], "first_generator_state": workers["origin"]}
        carried = {"workers": workers, "left_off": left_off}
    return {
        "snapshot": old["memory"] | {"states": {}, "scalars": {}},
        # Format 1 never called a dataset's `set_epoch`, and an epoch that is under way must keep its order.
        "epochs": None if is_mid_epoch else {},
        "shared_rng": old["streams"],
        "carried": carried,
        "datasets": {},
        "signature": {"latest": sizes, "first": sizes, "set_by_hooks": [], "unstable": []},
    }


def _convert_position(old: State, signature: State, suffix: str, batches_run: int) -> State:
    if "places" in old:  # Combined loaders.
        progress = {
            "consumed": old["consumed"],
            "ended": old["ended"],
            "states": _convert_state(old["states"], signature, suffix, is_mid_epoch=True),
            "positions": {
                key: _convert_position(child, signature, f" of loader {key!r}{suffix}", batches_run)
                for key, child in old["places"].items()
            },
        }
    elif "has_ended" in old:  # A loader with its own `state_dict`.
        progress = {"loader": old["loader"], "has_ended": old["has_ended"], "rng_at_start": old["streams"]}
        progress |= {"skip": 0, "done": 0 if suffix else batches_run}
    elif "unused" in old:  # A map-style DataLoader.
        progress = _convert_replay_position(old) | {
            "rng_at_each_iter": old["starts"],
            "unused": old["unused"],
            "consumed": min(old["count"] - len(old["unused"]), batches_run),
            "seed": old["seed"],
        }
        progress |= {"batches_before_restart": 0, "earlier_sizes": []}
        progress |= {"latest_digest": None, "excluded": None, "used": None}
    elif "marks" in old:
        progress = _convert_replayed(old)
    else:  # A list of batches.
        progress = old["consumed"]
    return {"progress": progress, "generators": old.get("generators", {}), "snapshot": None}


def _convert_replayed(old: State) -> State:
    progress = _convert_replay_position(old) | {"first_generator_state": old["origin"], "put_back": False}
    # Whether the data had ended is not known, and saying that it had only leaves out a check.
    return progress | {"has_ended": True, "digests": {}, "num_items": None, "earlier_sizes": []}


def _convert_replay_position(old: State) -> State:
    return {"count": old["count"], "rng_at_iter": old["start"], "rng_before_item": old["marks"]}
