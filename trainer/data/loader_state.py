"""The state inside a loader: its generators, and its samplers' and datasets' own state."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from ..utils.copying import deep_copy
from .attributes import copied, is_same, is_scalar, plain_attributes, restore_attribute
from .huggingface import is_hf_stream
from .search import GENERATORS, find_parts, has_state, is_data

_GLOBAL_GENERATORS = (torch.default_generator, random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


def find_generators(root: Any) -> dict[str, Any]:
    """The random generators that `root` holds at any depth, other than the global ones, by their paths."""
    return _generators_among(find_parts(root))


def _generators_among(parts: dict[str, Any]) -> dict[str, Any]:
    return {
        path: part
        for path, part in parts.items()
        if isinstance(part, GENERATORS) and part not in _GLOBAL_GENERATORS
    }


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


def _generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if isinstance(state, Tensor):
        return torch.Generator()
    if isinstance(state, dict):
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return np.random.RandomState() if isinstance(state[0], str) else random.Random()


class LoaderState:
    """Captures and restores the state of a loader's parts.

    The parts that set the order (samplers, iterable datasets, subsets) are asked for their `state_dict`,
    and their plain attributes are kept too. A map-style dataset is only asked.

    Args:
        orderers: Parts that are known to set the order. Others are found by searching the loader.
    """

    def __init__(self, loader: object, orderers: Sequence[object]) -> None:
        self._loader, self.known_orderers = loader, orderers
        self.search()
        self._first_seen = self._attributes()
        self.has_outlasted_length = False  # So that the user is told once.

    def search(self) -> None:
        """Find the loader's parts again, since hooks and the loader itself may have replaced some."""
        self.parts = find_parts(self._loader)
        self.generators = _generators_among(self.parts)
        known = {id(self._loader), *map(id, self.known_orderers)}
        data = {path: part for path, part in self.parts.items() if is_data(part) and id(part) not in known}
        orderers: dict[int | str, Any] = dict(enumerate(self.known_orderers))
        orderers.update({path: part for path, part in data.items() if _sets_order(part)})
        self._orderers = {key: part for key, part in orderers.items() if not is_hf_stream(part)}
        # What has a state of its own also saves and loads that of its parts.
        owners = tuple(f"{path}." for path, part in self.parts.items() if is_data(part) and has_state(part))
        asked = {id(part) for path, part in data.items() if not path.startswith(owners)}
        if "." in owners:  # But a stateful loader keeps its samplers' state only within an epoch.
            known = {id(part) for part in self.known_orderers if not isinstance(part, Dataset)} - {
                id(self._loader)
            }
        asked.update(known)
        self._stateful = {
            key: part for key, part in self._orderers.items() if id(part) in asked and has_state(part)
        }
        self._datasets = {
            path: part
            for path, part in data.items()
            if path not in orderers and id(part) in asked and has_state(part)
        }

    def capture(self) -> dict[str, Any]:
        """A copy of the generators' and orderers' state, as it is now."""
        return {
            "generators": generator_states(self.generators),
            "attributes": self._attributes(),
            "states": self.sampler_states(),
        }

    def without_constants(self, captured: dict[str, Any]) -> dict[str, Any]:
        """A capture, less the attributes that have never changed: those are the user's settings and data."""
        now = dict(self._live_attributes())
        changed = {
            key: value
            for key, value in captured["attributes"].items()
            if not (is_same(value, self._first_seen.get(key)) and is_same(value, now.get(key)))
        }
        scalars = {
            key: value
            for key, value in captured["attributes"].items()
            if key[0] in self._stateful and is_scalar(value)
        }
        return captured | {"attributes": changed, "scalars": scalars}

    def restore(self, captured: dict[str, Any], only_scalars: bool = False) -> None:
        """Put a capture back. With `only_scalars`, lists of indices stay, since the data has changed."""
        for key in self._stateful.keys() & captured["states"].keys():
            if not _has_this_state(self._stateful[key], captured["states"][key]):
                self._load_state(key, captured)
        for (key, name), value in captured["attributes"].items():
            if key in self._orderers and (is_scalar(value) or not only_scalars):
                restore_attribute(self._orderers[key], name, value)
        self.restore_generators(captured["generators"])

    def _load_state(self, key: int | str, captured: dict[str, Any]) -> None:
        """Leave a part as it was at the capture, which `load_state_dict` alone may not.

        Many samplers' `load_state_dict` also sets an attribute that makes the next pass skip ahead. After
        an epoch's end that would skip the whole next one, so such attributes are set back.
        """
        part, state = self._stateful[key], captured["states"][key]
        before = dict(getattr(part, "__dict__", {}))
        part.load_state_dict(deep_copy(state))
        for (owner, name), value in (captured.get("scalars", {}) | captured["attributes"]).items():
            is_set_by_loading = owner == key and vars(part).get(name) is not before.get(name)
            if is_set_by_loading or (owner == key and (owner, name) in captured["attributes"]):
                restore_attribute(part, name, value)
        if not _has_this_state(part, state):
            part.load_state_dict(deep_copy(state))

    def restore_generators(self, states: dict[str, Any]) -> None:
        """Restore the generators. One that its owner makes on first use, and has not made yet, is made."""
        self.search()
        for path in states.keys() - self.generators.keys():
            owner, _, name = path.rpartition(".")
            attributes = getattr(self.parts.get(owner), "__dict__", None)
            if owner and attributes is not None and getattr(self.parts[owner], name, False) is None:
                attributes[name] = self.generators[path] = _generator_for(states[path])
        restore_generators(self.generators, states)

    def sampler_states(self) -> dict[Any, Any]:
        """The `state_dict` of each part that sets the order and has one."""
        return _states_of(self._stateful)

    def dataset_states(self) -> dict[str, Any]:
        """The `state_dict` of each map-style dataset that has one."""
        return _states_of(self._datasets)

    def load_dataset_states(self, states: dict[str, Any]) -> None:
        """Take back what `dataset_states` returned."""
        for path in self._datasets.keys() & states.keys():
            self._datasets[path].load_state_dict(deep_copy(states[path]))

    def _attributes(self) -> dict[tuple[int | str, str], Any]:
        return {key: copied(value) for key, value in self._live_attributes()}

    def _live_attributes(self) -> Iterator[tuple[tuple[int | str, str], Any]]:
        for key, orderer in self._orderers.items():
            for name, value in plain_attributes(orderer, not isinstance(orderer, Dataset)).items():
                yield (key, name), value


def _states_of(parts: dict[Any, Any]) -> dict[Any, Any]:
    """Each part's `state_dict`. Some need arguments, or work only within a pass, and those are left out."""
    states = {}
    for key, part in parts.items():
        with suppress(AttributeError, TypeError, NotImplementedError, RuntimeError):
            states[key] = deep_copy(part.state_dict())
    return states


def _has_this_state(part: object, state: Any) -> bool:
    return is_same(_states_of({"": part}), {"": state})


def _sets_order(part: object) -> bool:
    """Whether a part is a sampler, an iterable dataset, a subset, or a wrapper around one of those."""
    cls = type(part)
    if cls is DataLoader or cls.__module__.startswith("datasets."):
        return False
    return isinstance(part, IterableDataset | Subset) or not hasattr(cls, "__getitem__")
