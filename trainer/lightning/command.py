"""`treadle run`, which runs an unchanged Lightning program on Treadle's loop.

The command replaces itself with `python script.py`, and changes only `PYTHONPATH`. So the script's arguments,
`__main__`, signals, tracebacks and exit status are Python's own.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from ..utils.errors import exit_with_error
from .install import install_in_child_processes

_HELP = """\
usage: treadle run SCRIPT [ARGUMENT]...
       treadle run -m MODULE [ARGUMENT]...
       treadle run PROGRAM [ARGUMENT]...

Run a Python script, a module or an installed program such as torchrun, with Treadle's loop under
Lightning's Trainer. That holds in every Python process that it starts."""


def main(words: Sequence[str]) -> None:
    """Run the program that follows the word `run`."""
    arguments = words[1:]
    if arguments and arguments[0] in ("-h", "--help"):
        print(_HELP)
        return
    command = _command_for(arguments)
    install_in_child_processes()
    if os.name == "nt":  # On Windows, `exec` would give the shell its prompt back at once.
        raise SystemExit(subprocess.call(command))
    os.execv(command[0], command)


def _command_for(arguments: Sequence[str]) -> list[str]:
    if not arguments or list(arguments) == ["-m"]:
        exit_with_error("Expected a script or -m MODULE, as in `treadle run train.py`.")
    target = arguments[0]
    if target == "-m" or os.path.exists(target):
        return [sys.executable, *_python_options(), *arguments]
    if target.startswith("-"):
        exit_with_error(
            f"treadle run has no option {target}. If it is Python's, write `python {target} -m treadle run`."
        )
    program = shutil.which(target)
    if program is None:
        exit_with_error(f"There is no script or program {target!r}.")
    return [program, *arguments[1:]]


def _python_options() -> list[str]:
    """The options that stand before `-m treadle` on this process's command line, such as `-u`."""
    before_module = sys.orig_argv[1 : -len(sys.argv)]
    if before_module[-1:] != ["-m"]:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        exit_with_error(
            "With -E, -I or -S, Python would not load Treadle at start-up. Leave that option out."
        )
    return before_module[:-1]
