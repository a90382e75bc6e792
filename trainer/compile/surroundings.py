"""The Python state around a step, and a quick way to tell whether it has changed."""

from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import chain, repeat
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from ..trainer import Trainer
from .refusal import is_users

_PLAIN = (bool, int, float, str, type(None), np.generic)
_LONG = 1000  # Of a longer container only the length is watched, and of a larger array nothing.
_SET_BY_TRAINER = ("_trainer", "_record")


class Surroundings:
    """Remembers what attributes and containers hold now. Tensors and the Trainer count by identity.

    Args:
        names: Follow only the attributes with these names. By default, all.
    """

    def __init__(self, names: Container[str] | None = None) -> None:
        self._names = names
        self.reached: dict[int, tuple[str, Any]] = {}
        """Each object that was met, with the name of the attribute that led to it."""
        self._homes: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._views: list[Iterable[Any]] = []
        self._items: list[Any] = []
        self._item_names: list[str] = []
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._looked_up: list[Any] = []
        self._labels: list[str] = []
        self._arrays: list[tuple[str, np.ndarray[Any, Any], bytes]] = []

    def add_entry(self, home: dict[str, Any], key: str, follow: bool = True) -> None:
        """Watch one entry of a dict, which may be missing."""
        self._homes.append(home)
        self._keys.append(key)
        self._values.append(home.get(key))
        if follow:
            self.add(home.get(key), key)

    def add(self, value: Any, name: str) -> None:
        """Watch all that can be reached from a value."""
        if isinstance(value, (*_PLAIN, Tensor, Trainer)) or id(value) in self.reached:
            return
        self.reached[id(value)] = (name, value)
        if isinstance(value, dict | list | set | deque):
            self._add_container(value, name)
        elif isinstance(value, np.ndarray):
            self._arrays += [(name, value, value.tobytes())] if value.size <= _LONG else []
        elif isinstance(value, tuple):
            for item in value:
                self.add(item, name)
        elif isinstance(value, MethodType):
            self.add((value.__self__, value.__func__), name)
        elif isinstance(value, FunctionType):
            if is_users(value.__code__.co_filename):
                for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    if cell != CellType():
                        self._add_lookup(cell, "cell_contents", variable)
        elif not isinstance(value, ModuleType) or (
            self._names and is_users(vars(value).get("__file__") or __file__)
        ):
            self._add_attributes(value)

    def _add_container(self, container: Collection[Any], name: str) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))
        if 0 < len(container) <= _LONG:
            self._views.append(view := container.values() if isinstance(container, dict) else container)
            self._items += view
            self._item_names += [name] * len(container)
            self.add(tuple(view), name)

    def _add_lookup(self, owner: object, attribute: str, name: str) -> None:
        self._owners.append(owner)
        self._attributes.append(attribute)
        self._looked_up.append(value := getattr(owner, attribute))
        self._labels.append(name)
        self.add(value, name)

    def _add_attributes(self, owner: Any) -> None:
        home = getattr(owner, "__dict__", None)
        if not isinstance(home, dict):  # A class, or an object with slots.
            for key in filter(self._follows, getattr(owner, "__slots__", ()) if home is None else home):
                if isinstance(getattr(owner, key, None), (*_PLAIN, list, dict)) and key[:2] != "__":
                    self._add_lookup(owner, key, key)
            return
        if self._names is None:
            self._containers.append(home)
            self._lengths.append(len(home))
            self.reached[id(home)] = ("an attribute", home)
        # An attribute of the class can be changed there, or hidden by a new one of the instance.
        shared = [key for cls in type(owner).__mro__ for key, v in vars(cls).items() if isinstance(v, _PLAIN)]
        for key in filter(self._follows, dict.fromkeys([*home, *shared])):
            if key in home:
                self.add_entry(home, key)
            elif not key.startswith("__"):
                self._add_lookup(owner, key, key)

    def _follows(self, key: str) -> bool:
        return key not in _SET_BY_TRAINER and (self._names is None or key in self._names)

    def change(self) -> str | None:
        """The name of something that is no longer as it was, or `None`."""
        if list(map(len, self._containers)) != self._lengths:
            pairs = zip(self._containers, self._lengths, strict=True)
            grown, length = next(pair for pair in pairs if len(pair[0]) != pair[1])
            name = self.reached[id(grown)][0]
            return str(list(grown)[-1]) if name == "an attribute" and len(grown) > length else name
        if not all(map(is_, self._now(), chain(self._values, self._items, self._looked_up))):
            names = [*self._keys, *self._item_names, *self._labels]
            before = chain(self._values, self._items, self._looked_up)
            for name, now, then in zip(names, self._now(), before, strict=True):
                if now is not then and not (
                    type(now) is type(then) and isinstance(now, _PLAIN) and now == then
                ):
                    return name
        for name, array, content in self._arrays:
            if array.tobytes() != content:
                return name
        return None

    def _now(self) -> Iterator[Any]:
        looked_up = map(getattr, self._owners, self._attributes, repeat(None))
        return chain(map(dict.get, self._homes, self._keys), *self._views, looked_up)
