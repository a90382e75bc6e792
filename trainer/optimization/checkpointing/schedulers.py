"""Saving and loading a scheduler's state as plain data, whatever objects the scheduler holds.

A `state_dict` may hold inner schedulers, functions or the optimizer itself. Unpickled copies of those would
no longer drive this run's optimizer. `configure_optimizers` builds them again in every run, so each is
stored as a reference with its own state beside it, and that state is loaded into the new object.
"""

import copy
import inspect
import random
from collections import deque
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from ...utils import nested
from ..wrappers import is_optimizer

REFERENCE = "treadle_reference"
"""Marks a dict that stands for an object. Its value is the object's path in the scheduler's first state."""

SCALARS = (type(None), bool, int, float, complex, str)
_DATA = (bytes, set, frozenset, range, deque, Enum, PurePath, np.generic, np.ndarray, torch.dtype)
# The only dicts and lists that are treated as objects are the optimizer's parameter groups.
_SAVED_ELSEWHERE = (nn.Module, nn.Parameter, DataLoader, Dataset, dict, list)
_PACKAGES_WITHOUT_STATE = {"treadle", "logging", "omegaconf", "threading", "io", "_io"}
_MAX_DEPTH = 3  # How far to follow objects without a `state_dict`, whose attributes might lead anywhere.
_ABSENT = object()


class SchedulerState:
    """Captures and restores one scheduler. It must be made before the scheduler's first step."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._objects: dict[str, Any] = {"": scheduler}
        groups = scheduler.optimizer.param_groups  # A scheduler may hold these, and must not get copies.
        self._objects |= {"groups": groups} | {f"group {index}": one for index, one in enumerate(groups)}
        self._paths = {id(value): path for path, value in self._objects.items()}
        self._is_registering = True  # The first capture notes the path of every object that it meets.
        self.capture()
        self._is_registering = False

    def capture(self) -> Any:
        """A copy of the state as it is now. For torch's own schedulers it equals `state_dict()`."""
        return self._encode(_state_of(self.scheduler), "", {id(self.scheduler)}, 0)

    def restore(self, state: Any) -> None:
        """Load what `capture` returned, in this process or an earlier one, or a plain `state_dict()`."""
        self._load_into(self.scheduler, state)

    def _encode(self, value: Any, path: str, seen: set[int], depth: int) -> Any:
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, _DATA):
            return copy.deepcopy(value)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.detach().clone()
        if id(value) in self._paths or _comes_from_stateless_package(value):
            return self._encode_object(value, path, seen, depth)
        if isinstance(value, dict):
            encoded = copy.copy(value)
            for key, child in value.items():
                encoded[key] = self._encode(child, f"{path}/{key}", seen, depth)
            return encoded
        if isinstance(value, list | tuple):
            items = [self._encode(child, f"{path}/{i}", seen, depth) for i, child in enumerate(value)]
            return same_sequence(value, items)
        return self._encode_object(value, path, seen, depth)

    def _encode_object(self, value: Any, path: str, seen: set[int], depth: int) -> Any:
        if self._is_registering and id(value) not in self._paths:
            self._objects[path], self._paths[id(value)] = value, path
        reference = {REFERENCE: self._paths.get(id(value)), "class": type(value).__name__}
        if id(value) in seen or depth > _MAX_DEPTH or _is_only_referred_to(value):
            return reference
        if reference[REFERENCE] is None and not isinstance(value, LRScheduler):
            return value  # It was made during training, so a later run has no object to load it into.
        seen.add(id(value))
        if not _has_state_dict(value):
            depth += 1
        return reference | {"state": self._encode(_state_of(value), path, seen, depth)}

    def _load_into(self, target: Any, state: Any) -> None:
        _set_state(target, self._decode(state, _state_of(target)))

    def _decode(self, saved: Any, live: Any) -> Any:
        """The value to load for `saved`, given the value `live` that the scheduler now has there."""
        if isinstance(saved, dict) and REFERENCE in saved:
            return self._decode_object(saved, live)
        if isinstance(saved, dict):
            decoded = copy.copy(saved)
            for key, child in saved.items():
                decoded[key] = self._decode(child, live.get(key, _ABSENT) if isinstance(live, dict) else None)
                if decoded[key] is _ABSENT:
                    del decoded[key]
            return decoded
        if isinstance(saved, list | tuple):
            present = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            return same_sequence(saved, [self._decode(one, present.get(i)) for i, one in enumerate(saved)])
        if isinstance(saved, Tensor):
            return saved.to(live.device if isinstance(live, Tensor) else saved.device, copy=True)
        if saved is not live and type(saved) is type(live) and _has_state_dict(saved):
            if not _is_only_referred_to(live):  # Lightning's checkpoints hold the pickled object.
                self._load_into(live, saved.state_dict())
            return live
        return copy.deepcopy(saved) if isinstance(saved, _DATA) else saved

    def _decode_object(self, saved: dict[str, Any], live: Any) -> Any:
        target = self._objects.get(saved[REFERENCE], live)
        if "state" not in saved:
            return target
        if type(target).__name__ == saved["class"]:
            self._load_into(target, saved["state"])
        elif (cls := _scheduler_class(saved["class"])) is not None:  # Made in training, as after a warm-up.
            target = object.__new__(cls)
            target.optimizer = self.scheduler.optimizer
            target.load_state_dict(self._decode(saved["state"], {}))
        return target


def same_sequence(like: Any, items: list[Any]) -> Any:
    """`items` as a list, tuple or named tuple, whichever `like` is."""
    if hasattr(like, "_make"):
        return like._make(items)
    return tuple(items) if isinstance(like, tuple) else items


def _has_state_dict(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def _is_only_referred_to(value: object) -> bool:
    """Whether no state is stored for this: it is code, has no state, or is saved elsewhere."""
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | partial):
        return True
    if isinstance(value, _SAVED_ELSEWHERE) or _comes_from_stateless_package(value):
        return True
    return is_optimizer(value) and not hasattr(value, "get_last_lr") and hasattr(value, "zero_grad")


def _comes_from_stateless_package(value: object) -> bool:
    return any(cls.__module__.partition(".")[0] in _PACKAGES_WITHOUT_STATE for cls in type(value).__mro__)


def _state_of(value: Any) -> Any:
    match value:
        case torch.Generator():
            return {"rng": value.get_state()}
        case random.Random():
            return {"rng": value.getstate()}
        case np.random.Generator():
            return {"rng": value.bit_generator.state}
        case np.random.RandomState():
            return {"rng": value.get_state(legacy=False)}
    return value.state_dict() if _has_state_dict(value) else nested.attributes(value)


def _set_state(value: Any, state: Any) -> None:
    match value:
        case torch.Generator():
            value.set_state(state["rng"])
        case random.Random():
            value.setstate(state["rng"])
        case np.random.Generator():
            value.bit_generator.state = state["rng"]
        case np.random.RandomState():
            value.set_state(state["rng"])
        case _ if _has_state_dict(value):
            value.load_state_dict(state)
        case _:
            for name, attribute in state.items():
                object.__setattr__(value, name, attribute)  # Frozen dataclasses too.


def _scheduler_class(name: str) -> Any:
    """The most derived subclass of `LRScheduler` with this name, or `None`."""
    classes: list[type] = [LRScheduler]
    for cls in classes:
        classes += cls.__subclasses__()
    return next((cls for cls in reversed(classes) if cls.__name__ == name), None)
