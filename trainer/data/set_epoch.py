"""Calls `set_epoch` on a loader's samplers and datasets, without undoing a call that the user made.

A call of the user's shows as a change in the object's `epoch` attribute that Treadle did not make.
"""

import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict


class EpochState(TypedDict):
    """One object's epoch number and its `_Record`, as stored in a checkpoint."""

    epoch: int | None
    last_seen: int | None
    set_by_user_in: int | None


@dataclass
class _Record:
    """An object's epoch number as Treadle last saw it, and the epoch for which the user set it, if any."""

    last_seen: int | None = 0
    set_by_user_in: int | None = None


# By the object's id. The records outlive a run, since a sampler may serve another loader or another fit.
_records: dict[int, _Record] = {}


def epoch_of(target: Any) -> int | None:
    """The epoch number that a sampler or dataset shows in one of the usual attributes, if it does."""
    values = (getattr(target, name, None) for name in ("epoch", "_epoch", "current_epoch"))
    return next((value for value in values if isinstance(value, int)), None)


def _record_of(target: Any) -> _Record:
    if id(target) not in _records:
        with suppress(TypeError):  # Without a weak reference, a later object might inherit the record.
            weakref.finalize(target, _records.pop, id(target), None)
            _records[id(target)] = _Record()
    return _records.get(id(target)) or _Record(epoch_of(target))


def note_users_calls(targets: dict[str, Any], epoch: int) -> None:
    """Record that the user has chosen this epoch's number for each target whose number has changed."""
    for target in targets.values():
        value, record = epoch_of(target), _record_of(target)
        if value is not None and value >= 0 and value != record.last_seen:
            record.last_seen = value
            record.set_by_user_in = epoch


def call_set_epoch(targets: dict[str, Any], epoch: int) -> None:
    """Call `set_epoch` on each target, unless the user has set this epoch's number on it or within it."""
    note_users_calls(targets, epoch)
    users = [f"{path}." for path, target in targets.items() if _record_of(target).set_by_user_in == epoch]
    for path, target in reversed(targets.items()):  # A wrapper comes last, as it may pass another number on.
        if not any(users_path.startswith(f"{path}.") for users_path in users):
            target.set_epoch(epoch)
    for target in targets.values():
        _record_of(target).last_seen = epoch_of(target)


def epoch_states(targets: dict[str, Any]) -> dict[str, EpochState]:
    """Each target's epoch number and record, by path."""
    states = {}
    for path, target in targets.items():
        record = _record_of(target)
        states[path] = EpochState(
            epoch=epoch_of(target), last_seen=record.last_seen, set_by_user_in=record.set_by_user_in
        )
    return states


def load_epoch_states(targets: dict[str, Any], states: dict[str, EpochState]) -> None:
    """Load what `epoch_states` returned."""
    for path, target in targets.items():
        state = states.get(path) or EpochState(epoch=None, last_seen=epoch_of(target), set_by_user_in=None)
        if state["epoch"] not in (None, epoch_of(target)):
            target.set_epoch(state["epoch"])
        record = _record_of(target)
        record.last_seen = state["last_seen"]
        record.set_by_user_in = state["set_by_user_in"]
