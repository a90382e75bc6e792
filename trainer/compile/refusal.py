"""The error for what a static graph cannot do, and the user's line that it names."""

import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from types import FrameType

import numpy as np
import torch

from ..notices import printable

Line = tuple[str, int]

_HERE = os.path.dirname(__file__)
_LIBRARIES = tuple(folder + os.sep for folder in (os.path.dirname(_HERE), *torch.__path__, *np.__path__))


@cache
def is_users(filename: str) -> bool:
    """Whether a file is none of Treadle's, torch's, numpy's or Python's own."""
    is_pythons = (
        filename.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in filename
    )
    return not is_pythons and not filename.startswith(_LIBRARIES)


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> Line | None:
    """The first line among these frames that is the user's; by default, the innermost one that is running."""
    lines = ((frame.f_code.co_filename, n) for frame, n in frames or traceback.walk_stack(sys._getframe()))
    return next((line for line in lines if is_users(line[0])), None)


def refusal(problem: str, remedy: str, line: Line | None = None) -> RuntimeError:
    """The error to raise."""
    place = ""
    if line is not None:
        place = f'\n  File "{line[0]}", line {line[1]}\n    {printable(linecache.getline(*line).strip())}'
    return RuntimeError(
        f'compile="static" replays one recorded update, but {problem}. {remedy}, or use compile=True.{place}'
    )
