"""A simulated GPU inside a CPU-only torch, on which unchanged code sees `cuda`, `xpu` or `mps` tensors.

`run.py` builds it and starts Python with it. `backend/` is the device itself, in C++; the other modules add
what torch has in Python. docs/testing.md says what it checks.
This module is what tests use. Importing it changes nothing.
"""

import contextlib
from collections.abc import Iterator

from . import library


def is_active() -> bool:
    """Whether this process was started with the simulated GPU."""
    return library.path() is not None


def wait_count() -> int:
    """How many times the host has had to wait for the device so far."""
    return library.load().wait_count()


@contextlib.contextmanager
def sharing_host_rng() -> Iterator[None]:
    """Make the device draw from the CPU's generator, so that dropout is that of a loop on the CPU."""
    library.load().share_host_rng(True)
    try:
        yield
    finally:
        library.load().share_host_rng(False)
