"""The error for what `compile="static"` cannot do, and the user's line that it names."""

import linecache
import os
import re
import sysconfig

import numpy as np
import torch

from ..utils.messages import printable

TO_A_BUFFER = "Keep the value in a buffer, and fill that in a hook such as on_train_batch_start"
_TREADLE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(folder + os.sep for folder in (_TREADLE, *torch.__path__, *np.__path__))


class Refusal(RuntimeError):
    """The update cannot be replayed. This is raised before the step has changed anything."""


class Uncaptured(Refusal):
    """Dynamo cannot capture the step, through no mistake of the user's. The step then runs uncompiled."""

    def __init__(self, reason: str, stack: str = "") -> None:
        advice = "Training goes on uncompiled; compile=True can compile the step in parts"
        super().__init__(f'compile="static" is not used, since {reason}. {advice}.{_users_line(stack)}')


def refusal(problem: str, remedy: str, stack: str = "") -> Refusal:
    """The error to raise. It quotes the user's innermost line in `stack`, a formatted traceback."""
    message = f'compile="static" replays one recorded update, but {problem}. {remedy}, or use compile=True.'
    return Refusal(message + _users_line(stack))


def _users_line(stack: str) -> str:
    lines = re.findall(r'File "(.*?)", line (\d+)', stack)
    candidates = [(file, int(number)) for file, number in reversed(lines) if not file.startswith(_LIBRARIES)]
    if not candidates:
        return ""
    file, number = min(candidates, key=lambda line: is_installed(line[0]))
    return f'\n  File "{file}", line {number}\n    {printable(linecache.getline(file, number).strip())}'


def is_installed(file: str) -> bool:
    """Whether a source file belongs to Python, to Treadle or to an installed package."""
    return "-packages" in file or file.startswith((*_LIBRARIES, sysconfig.get_path("stdlib"), "<frozen"))
