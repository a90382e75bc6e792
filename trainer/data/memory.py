"""What a loader's parts remember between epochs: their own generators, counters and orders."""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LONGEST_SEARCHED = 32  # A list of transforms or datasets, as opposed to one of samples.
_LONGEST_ORDER = 2**22  # Anything longer is taken for data, which is not worth copying in each epoch.


def find_generators(root: Any, path: str = "", depth: int = 5) -> dict[str, Any]:
    """The random generators that `root` holds, directly or through a few attributes, by their paths."""
    cls: type = type(root)
    kind = _kind_of(cls)
    if kind == "generator":
        return {} if root is torch.default_generator else {path: root}
    if depth == 0:
        return {}
    children: Iterable[tuple[Any, Any]] = ()
    if kind == "sequence":
        children = enumerate(root) if len(root) <= _LONGEST_SEARCHED else ()
    elif kind == "object" or (kind == "module" and next(root.parameters(), None) is None):  # A transform.
        children = getattr(root, "__dict__", {}).items()
    found: dict[str, Any] = {}
    for name, child in children:
        child_type: type = type(child)
        if _kind_of(child_type) != "other" and name not in ("trainer", "_iterator"):
            found |= find_generators(child, f"{path}.{name}", depth - 1)
    return found


@lru_cache(maxsize=1024)
def _kind_of(cls: type) -> Literal["generator", "sequence", "module", "object", "other"]:
    if issubclass(cls, _GENERATORS):
        return "other" if issubclass(cls, random.SystemRandom) else "generator"
    if issubclass(cls, list | tuple):
        return "sequence"
    if issubclass(cls, Tensor | type | ModuleType) or cls.__module__ == "builtins":
        return "other"
    return "module" if issubclass(cls, nn.Module) else "object"


def generator_states(generators: dict[str, Any]) -> dict[str, Any]:
    """Each generator's state."""
    return {path: _state_of(generator) for path, generator in generators.items()}


def restore_generators(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Put back what `generator_states` returned, in the generators that exist."""
    for path in generators.keys() & states.keys():
        generator, state = generators[path], states[path]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of any kind."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


class Memory:
    """The generators within a loader, and the plain attributes of the objects that set its order."""

    def __init__(self, loader: object, orderers: Sequence[object]) -> None:
        self._loader, self._orderers = loader, orderers
        self._first_seen = self._attributes()

    def generators(self) -> dict[str, Any]:
        """The generators that the loader holds now."""
        return find_generators(self._loader)

    def capture(self) -> dict[str, Any]:
        """A copy of everything, as it is now."""
        return {"generators": generator_states(self.generators()), "attributes": self._attributes()}

    def without_constants(self, captured: dict[str, Any]) -> dict[str, Any]:
        """A capture, less the attributes that have never changed: those are the user's settings and data."""
        now = dict(self._live_attributes())
        changed = {
            key: value
            for key, value in captured["attributes"].items()
            if not (is_same(value, self._first_seen.get(key)) and is_same(value, now.get(key)))
        }
        return captured | {"attributes": changed}

    def restore(self, captured: dict[str, Any]) -> None:
        """Put a capture back."""
        restore_generators(self.generators(), captured["generators"])
        for (index, name), value in captured["attributes"].items():
            if index < len(self._orderers):
                vars(self._orderers[index])[name] = _copy(value)

    def _attributes(self) -> dict[tuple[int, str], Any]:
        return {key: _copy(value) for key, value in self._live_attributes()}

    def _live_attributes(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for index, orderer in enumerate(self._orderers):
            for name, value in getattr(orderer, "__dict__", {}).items():
                if _is_counter_or_order(value):
                    yield (index, name), value


def _is_counter_or_order(value: Any, most: int = _LONGEST_ORDER) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and len(value) <= most
    if isinstance(value, Tensor):
        return value.ndim == 1 and value.dtype is torch.int64 and len(value) <= most
    if type(value) is list and 0 < len(value) <= most:
        return isinstance(value[0], str) or _is_counter_or_order(value[0], most // len(value))
    return isinstance(value, int | float)


def _copy(value: Any) -> Any:
    if _is_list_of_lists(value):
        return list(map(_copy, value))
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int | float | str)


def is_same(a: Any, b: Any) -> bool:
    """Whether two states are equal. They may hold tensors and arrays, for which `==` gives no one answer."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.device == b.device and torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_same(value, b[key]) for key, value in a.items())
    if isinstance(a, list | tuple) and not {int, float, str, bytes}.issuperset(map(type, a)):
        return len(a) == len(b) and all(map(is_same, a, b))
    return bool(a == b)
