"""Finds, captures and restores the generators within a loader: those of torch, numpy and `random`."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import rng
from .components import find_components

_GLOBAL_GENERATORS = (torch.default_generator, random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


def find_generators(root: Any) -> dict[str, Any]:
    """The generators that `root` holds at any depth, other than the global ones, by path."""
    return generators_among(find_components(root))


def generators_among(components: dict[str, Any]) -> dict[str, Any]:
    """The components that are generators, other than the global ones."""
    return {
        path: item
        for path, item in components.items()
        if isinstance(item, rng.GENERATOR_TYPES) and item not in _GLOBAL_GENERATORS
    }


def generator_states(generators: dict[str, Any]) -> dict[str, Any]:
    """Each generator's state, by path."""
    states: dict[str, Any] = {}
    for path, generator in generators.items():
        if isinstance(generator, np.random.Generator):
            states[path] = generator.bit_generator.state
        elif isinstance(generator, random.Random):
            states[path] = generator.getstate()
        else:
            states[path] = generator.get_state()
    return states


def restore_generators(generators: dict[str, Any], states: dict[str, Any]) -> None:
    """Restore what `generator_states` returned, in the generators that exist."""
    for path in generators.keys() & states.keys():
        generator, state = generators[path], states[path]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of any kind."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def new_generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if isinstance(state, Tensor):
        return torch.Generator()
    if isinstance(state, dict):
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return np.random.RandomState() if isinstance(state[0], str) else random.Random()
