"""The random streams of torch, numpy and `random`: seeding, capturing and restoring them."""

import ctypes
import hashlib
import os
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .messages import notice

# Each stream's state by the stream's name, as values that compare with == and fit in a checkpoint.
RNGState = dict[str, Any]
HOST_RNGS = ("torch", "numpy", "random")
_TWISTER = struct.Struct("625I")
_last_seed: int | None = None


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, numpy and `random`, and return the seed.

    Args:
        seed: From 0 to 2**32 - 1. By default `PL_GLOBAL_SEED` from the environment, or else 0.
        workers: Either way, loader workers get streams of their own that follow from the seed.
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
    """The seed that `seed_everything` was last given outside a run. It is part of an experiment."""
    return _last_seed


@contextmanager
def last_seed_kept() -> Iterator[None]:
    """A run goes on inside. A hook that seeds each epoch must not change the next run's identity."""
    global _last_seed
    before = _last_seed
    try:
        yield
    finally:
        _last_seed = before


def derive_seed(*sources: object) -> int:
    """A 63-bit seed that follows from `sources`, without drawing from any stream."""
    digest = hashlib.blake2b(digest_size=8)
    for source in sources:
        source = source.tolist() if isinstance(source, torch.Tensor) else source  # Its repr is abridged.
        digest.update(source if isinstance(source, bytes) else repr(source).encode())
    return int.from_bytes(digest.digest()) >> 1


def seed_host(seed: int) -> None:
    """Seed the host's streams, each differently: numpy and `random` would otherwise draw alike."""
    for name in HOST_RNGS:
        seed_one(name, seed)


def seed_one(name: str, seed: int) -> None:
    """Seed one of the host's streams."""
    if name == "numpy":
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    else:
        (random.seed if name == "random" else torch.default_generator.manual_seed)(seed)


def seed_per_rank(rank: int) -> None:
    """Give each process but the first streams of its own, which follow from the present ones."""
    if rank:
        seed = derive_seed(_get_torch(), rank)
        seed_host(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


def _get_torch() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _get_cuda() -> bytes:
    return torch.cuda.get_rng_state().numpy().tobytes()


def _set_cuda(state: bytes) -> None:
    if state != _get_cuda():  # Setting it makes cuDNN draw a new seed for its recurrent layers' dropout.
        torch.cuda.set_rng_state(as_tensor(state))


def _get_numpy() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tobytes(), *rest


def _set_numpy(state: tuple[str, bytes, int, int, float]) -> None:
    np.random.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))


def _get_python() -> tuple[Any, ...]:
    version, words, gauss = random.getstate()
    return version, _TWISTER.pack(*words), gauss


def _set_python(state: tuple[int, bytes, float | None]) -> None:
    random.setstate((state[0], _TWISTER.unpack(state[1]), state[2]))


def _cached(read: Callable[[], object], look: Callable[[], object]) -> Callable[[], object]:
    """`read`, called anew only if `look` shows a change. Looking at a generator is far quicker."""
    known: tuple[object, object] = (None, None)

    def get() -> object:
        nonlocal known
        if (seen := look()) != known[0]:
            known = seen, read()
        return known[1]

    return get


def _look_at_numpy() -> object:
    library: Any = np.random
    generator, bits = library.get_state.__self__, library.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return object()
    return _memory_of(generator), ctypes.string_at(bits.ctypes.state_address, _TWISTER.size)


def _look_at_python() -> object:
    generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
    return _memory_of(generator), generator.gauss_next


def _memory_of(generator: object) -> bytes:
    """The fields of an object that is written in C, without its reference count."""
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)


def as_tensor(state: bytes) -> torch.Tensor:
    """A torch generator's state, from its bytes."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


_STREAMS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "torch": (_get_torch, lambda state: torch.set_rng_state(as_tensor(state))),
    "cuda": (_get_cuda, _set_cuda),
    "numpy": (_cached(_get_numpy, _look_at_numpy), _set_numpy),
    "random": (_cached(_get_python, _look_at_python), _set_python),
}


def capture(names: Iterable[str] | None = None) -> RNGState:
    """The state of the named streams; by default the host's, and the GPU's once it is in use."""
    if names is None:
        names = _STREAMS if torch.cuda.is_initialized() else HOST_RNGS
    return {name: _STREAMS[name][0]() for name in names}


def restore(state: RNGState) -> None:
    """Put captured streams back."""
    for name, value in state.items():
        if name != "cuda" or torch.cuda.is_initialized():
            _STREAMS[name][1](value)


@contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside leaves the streams as they were."""
    before = capture()
    try:
        yield
    finally:
        restore(before)


class ForkedRNG:
    """A second set of the host's streams, which stands in for the global ones inside `with`.

    Processes keep one in common, so that they shuffle alike while their dropout differs.
    """

    def __init__(self, state: RNGState) -> None:
        self.state = state
        self._outside: list[RNGState | None] = []

    def __enter__(self) -> None:
        self._outside.append(None if self._outside else capture(HOST_RNGS))
        if len(self._outside) == 1:
            restore(self.state)

    def __exit__(self, *exception: object) -> None:
        if (outside := self._outside.pop()) is not None:
            self.state = capture(HOST_RNGS)
            restore(outside)

    def fork(self, salt: object) -> "ForkedRNG":
        """Streams that follow from these, and draw other numbers."""
        with ForkedRNG(self.state):
            seed_host(derive_seed(self.state["torch"], salt))
            return ForkedRNG(capture(HOST_RNGS))
