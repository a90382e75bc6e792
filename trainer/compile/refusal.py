"""The error for what a static graph cannot do, and the user's line that it names."""

import linecache
import os
import sys
import sysconfig
import traceback
from functools import cache
from itertools import takewhile
from types import FrameType

import numpy as np
import torch

from ..utils.messages import printable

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


def users_line(frame: FrameType | None = None) -> Line | None:
    """The innermost running line of the user's. One in an installed package is the second choice."""
    # What lies beyond `Trainer.fit` only started the run.
    stack = takewhile(lambda f: f[0].f_code.co_name != "fit", traceback.walk_stack(frame or sys._getframe()))
    lines = [(f.f_code.co_filename, number) for f, number in stack if is_users(f.f_code.co_filename)]
    return min(lines, key=lambda line: "-packages" in line[0] or line[0] == "<string>", default=None)


def refusal(problem: str, remedy: str, line: Line | None = None) -> RuntimeError:
    """The error for something that `compile="static"` cannot do, with the user's line if that is known."""
    location = ""
    if line is not None:
        location = f'\n  File "{line[0]}", line {line[1]}\n    {printable(linecache.getline(*line).strip())}'
    message = f'compile="static" replays one recorded update, but {problem}. {remedy}, or use compile=True.'
    return RuntimeError(message + location)
