"""The RNG state of torch, numpy, `random` and the GPU: seeding, capturing and restoring it."""

import ctypes
import hashlib
import os
import random
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from .accelerator import initialized_gpus
from .utils.messages import notice

# The state of each global generator, as values that compare with == and fit in a checkpoint. A key is one
# of `HOST_RNGS`, or a GPU's device type.
RNGState = dict[str, Any]
HOST_RNGS = ("torch", "numpy", "random")
GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MERSENNE_TWISTER = struct.Struct("625I")  # The state of numpy's generator and of Python's.
_last_seed: int | None = None


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, numpy and `random`, and return the seed.

    Args:
        seed: From 0 to 2**32 - 1. By default `PL_GLOBAL_SEED` from the environment, or else 0.
        workers: Either way, each loader worker gets a seed of its own that follows from this one.
        verbose: Print the seed.
    """
    global _last_seed
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed_everything expected a seed from 0 to 2**32 - 1, received {seed}.")
    if verbose and os.environ.get("RANK", "0") == "0":
        notice(f"Seed set to {seed}")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _last_seed = seed
    return seed


def last_seed() -> int | None:
    """The seed that `seed_everything` was last given outside a run. It helps to identify an experiment."""
    return _last_seed


@contextmanager
def last_seed_kept() -> Iterator[None]:
    """Wraps a run, so that a hook that calls `seed_everything` does not change the next run's identity."""
    global _last_seed
    before = _last_seed
    try:
        yield
    finally:
        _last_seed = before


def derive_seed(*values: object) -> int:
    """A 63-bit seed that is a hash of `values`. It draws from no generator."""
    digest = hashlib.blake2b(digest_size=8)
    for value in values:
        if isinstance(value, torch.Tensor):
            value = value.tolist()  # A tensor's repr is abridged.
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return int.from_bytes(digest.digest()) >> 1


def seed_host(seed: int) -> None:
    """Seed torch's CPU generator, numpy and `random`."""
    for name in HOST_RNGS:
        seed_one(name, seed)


def seed_one(name: str, seed: int) -> None:
    """Seed one of `HOST_RNGS`."""
    _HOST_GENERATORS[name].seed(seed)


def seed_per_rank(rank: int) -> None:
    """Give every rank but rank 0 an RNG state of its own, derived from the present one."""
    if rank:
        seed = derive_seed(_get_torch(), rank)
        seed_host(seed)
        for gpu in initialized_gpus():
            gpu.manual_seed(seed)


def capture(names: Collection[str] | None = None) -> RNGState:
    """The state of the named generators; by default the host's, and the GPU's once it is in use."""
    state = {}
    for name in HOST_RNGS:
        if names is None or name in names:
            state[name] = _HOST_GENERATORS[name].get_state()
    if names is None or len(state) < len(names):  # Fetches ask for the host's alone, twice in each batch.
        for gpu in initialized_gpus():
            if names is None or gpu.device.type in names:
                state[gpu.device.type] = gpu.get_rng_state().numpy().tobytes()
    return state


def restore(state: RNGState) -> None:
    """Put back what `capture` returned. A GPU's state is left out if this process uses no such GPU."""
    for name, generator in _HOST_GENERATORS.items():
        if name in state:
            generator.set_state(state[name])
    for gpu in initialized_gpus():
        if gpu.device.type in state:
            gpu.set_rng_state(as_tensor(state[gpu.device.type]))


@contextmanager
def preserved() -> Iterator[None]:
    """Restore the RNG state at the end of the block, whatever was drawn inside."""
    before = capture()
    try:
        yield
    finally:
        restore(before)


def as_tensor(state: bytes) -> torch.Tensor:
    """A torch generator's state, from its bytes."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


class ForkedRNG:
    """A second RNG state of the host, which replaces the global one inside `with`. It may be nested.

    All ranks keep an equal one for their data, so that they shuffle alike while their dropout differs.
    """

    def __init__(self, state: RNGState) -> None:
        self.state = state
        self._global_state: RNGState = {}
        self._depth = 0

    def __enter__(self) -> None:
        if self._depth == 0:
            self._global_state = capture(HOST_RNGS)
            restore(self.state)
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.state = capture(HOST_RNGS)
            restore(self._global_state)

    def fork(self, salt: object) -> "ForkedRNG":
        """A `ForkedRNG` that is derived from this one and `salt`, and draws other numbers."""
        with ForkedRNG(self.state):
            seed_host(derive_seed(self.state["torch"], salt))
            return ForkedRNG(capture(HOST_RNGS))


# The host's three generators.


def _get_torch() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _set_torch(state: bytes) -> None:
    torch.set_rng_state(as_tensor(state))


def _get_numpy() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tobytes(), *rest


def _set_numpy(state: tuple[str, bytes, int, int, float]) -> None:
    np.random.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))


def _seed_numpy(seed: int) -> None:
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])  # Without the 1 it would draw what `random` does.


def _get_python() -> tuple[Any, ...]:
    version, words, spare_gaussian = random.getstate()
    return version, _MERSENNE_TWISTER.pack(*words), spare_gaussian


def _set_python(state: tuple[int, bytes, float | None]) -> None:
    random.setstate((state[0], _MERSENNE_TWISTER.unpack(state[1]), state[2]))


# The public `get_state` of numpy and of `random` is slow, and most runs never draw from them. So a state is
# read again only when the generator's memory has changed, where this interpreter and numpy let us see that.


@lru_cache(maxsize=8)
def _fields_of(generator: object) -> "ctypes.Array[ctypes.c_char]":
    """A view of the fields of an object that is written in C, without its reference count."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(generator).__basicsize__ - header)).from_address(id(generator) + header)


@lru_cache(maxsize=8)
def _words_of(bits: np.random.MT19937) -> "ctypes.Array[ctypes.c_char]":
    """A view of a bit generator's state. The cache keeps the generator alive for as long as its view."""
    return (ctypes.c_char * _MERSENNE_TWISTER.size).from_address(bits.ctypes.state_address)


def _numpy_memory(generator: Any) -> object:
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return object()  # It equals nothing, so the state is read each time.
    return _fields_of(generator).raw, _words_of(bits).raw


def _python_memory(generator: Any) -> object:
    return _fields_of(generator).raw, generator.gauss_next


def _shows_every_draw(read_memory: Callable[[Any], object], generator: Any, draws: Iterable[str]) -> bool:
    """Whether `read_memory` changes with each of these calls of a generator's methods."""
    for draw in draws:
        before = read_memory(generator)
        getattr(generator, draw)()
        if read_memory(generator) == before:
            return False
    return True


def _cached(
    get_state: Callable[[], object], read_memory: Callable[[Any], object], draw_gaussian: Any
) -> Callable[[], object]:
    """`get_state`, called again only after a change; or `get_state` itself if changes cannot be seen.

    `draw_gaussian` is a method of the global generator, such as `random.gauss`.
    """
    if sys.implementation.name != "cpython":  # Elsewhere an `id` is no address.
        return get_state
    try:
        generator = draw_gaussian.__self__
        # The second Gaussian is the first one's spare, and so takes no random bits.
        draws = ["random", "random", draw_gaussian.__name__, draw_gaussian.__name__]
        if not _shows_every_draw(read_memory, type(generator)(0), draws):
            return get_state
    except AttributeError:
        return get_state
    cache: tuple[object, object] = (None, None)  # One tuple, so that another thread never sees half of it.

    def get_cached_state() -> object:
        nonlocal cache
        memory = read_memory(generator)
        if memory != cache[0]:
            cache = memory, get_state()
        return cache[1]

    return get_cached_state


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]
    seed: Callable[[int], object]


_HOST_GENERATORS = {
    "torch": _Generator(_get_torch, _set_torch, torch.default_generator.manual_seed),
    "numpy": _Generator(_cached(_get_numpy, _numpy_memory, np.random.normal), _set_numpy, _seed_numpy),
    "random": _Generator(_cached(_get_python, _python_memory, random.gauss), _set_python, random.seed),
}
