"""Calling `set_epoch` on a loader's samplers and datasets, without undoing a call that the user made."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from .search import find_parts, is_data
from .workers import _dataset_generators

UNCHANGED = -1


@dataclass
class _Noted:
    """An object's `epoch` as Treadle last saw it, and the epoch for which the user set it, if any."""

    value: int | None = 0
    set_by_user_for: int | None = None


# By the object's id. It outlives a run, since the same sampler may serve another loader or another fit.
_noted: dict[int, _Noted] = {}
_set_in_this_worker: list[int] = []


def epoch_targets(parts: dict[str, Any]) -> dict[str, Any]:
    """The loaders, samplers and datasets among a loader's parts that have `set_epoch`, outermost first."""
    return {path: part for path, part in parts.items() if is_data(part) and hasattr(type(part), "set_epoch")}


def _epoch_of(target: Any) -> int | None:
    values = (getattr(target, name, None) for name in ("epoch", "_epoch", "current_epoch"))
    return next((value for value in values if isinstance(value, int)), None)


def _note_of(target: Any) -> _Noted:
    if id(target) not in _noted:
        with suppress(TypeError):  # It cannot be referred to weakly, and so cannot be told from a later one.
            weakref.finalize(target, _noted.pop, id(target), None)
            _noted[id(target)] = _Noted()
    return _noted.get(id(target)) or _Noted(_epoch_of(target))


def _has_changed(target: Any) -> bool:
    value = _epoch_of(target)
    return value is not None and value >= 0 and value != _note_of(target).value


def note_users_calls(targets: dict[str, Any], epoch: int) -> None:
    """Take each `epoch` attribute that has changed since it was last seen for the user's choice."""
    for target in filter(_has_changed, targets.values()):
        note = _note_of(target)
        note.value, note.set_by_user_for = _epoch_of(target), epoch


def set_epoch(targets: dict[str, Any], epoch: int) -> None:
    """Call `set_epoch`, except where the user has set this epoch's number, on the object or within it."""
    note_users_calls(targets, epoch)
    users = [f"{path}." for path, target in targets.items() if _note_of(target).set_by_user_for == epoch]
    for path, target in reversed(targets.items()):  # A wrapper comes last, as it may pass another number on.
        if not any(kept.startswith(f"{path}.") for kept in users):
            target.set_epoch(epoch)
    for target in targets.values():
        _note_of(target).value = _epoch_of(target)


def epoch_states(targets: dict[str, Any]) -> dict[str, Any]:
    """Each target's number, and what was noted of it."""
    return {
        path: (_epoch_of(target), _note_of(target).value, _note_of(target).set_by_user_for)
        for path, target in targets.items()
    }


def load_epoch_states(targets: dict[str, Any], states: dict[str, Any]) -> None:
    """Take back what `epoch_states` returned."""
    for path, target in targets.items():
        value, noted, set_by_user_for = states.get(path) or (None, _epoch_of(target), None)
        if value is not None and value != _epoch_of(target):
            target.set_epoch(value)
        note = _note_of(target)
        note.value, note.set_by_user_for = noted, set_by_user_for


def epochs_for_workers(dataset: Any, epoch: int) -> list[int]:
    """The numbers that persistent workers must give to `set_epoch` in their copies of the dataset."""
    values = map(_epoch_of, epoch_targets(find_parts(dataset)).values())
    return [epoch if value is None else value for value in values]


def set_epochs_in_worker(dataset: Any, epochs: Sequence[int]) -> None:
    """Apply what `epochs_for_workers` returned, if this worker has not done so yet."""
    if epochs == _set_in_this_worker or UNCHANGED in epochs:
        return
    _set_in_this_worker[:] = epochs
    targets = epoch_targets(find_parts(dataset)).values()
    for target, epoch in reversed(list(zip(targets, epochs, strict=False))):
        if _epoch_of(target) != epoch:
            target.set_epoch(epoch)
    _dataset_generators.cache_clear()  # `set_epoch` often makes a new generator.


@dataclass
class InEpoch:
    """Indices that call `set_epoch` in the worker which unpickles them, and arrive as the plain indices."""

    epochs: list[int]
    indices: Any

    def __reduce__(self) -> tuple[Callable[[list[int], Any], Any], tuple[list[int], Any]]:
        return _set_epochs_and_return, (self.epochs, self.indices)


def _set_epochs_and_return(epochs: list[int], indices: Any) -> Any:
    if info := get_worker_info():
        set_epochs_in_worker(info.dataset, epochs)
    return indices
