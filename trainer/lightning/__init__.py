"""Runs unchanged Lightning code on Treadle's loops. Start at `adapter.py`.

`Trainer` replaces one of Lightning's Trainers, and `install()` replaces them all. Importing this package
imports no Lightning package and patches nothing.
"""

import sys
from importlib.util import find_spec
from typing import Any

from .install import install

__all__ = ["Trainer", "install"]

Trainer: Any


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .adapter import PACKAGES, trainer_class

    imported = [package for package in PACKAGES if package in sys.modules]
    installed = [package for package in PACKAGES if find_spec(package.partition(".")[0])]
    if not installed:
        raise ImportError("treadle.lightning needs Lightning. Install lightning or pytorch-lightning.")
    return trainer_class((imported or installed)[0])
