"""The `treadle` command. It imports only the module of the subcommand that was asked for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

from .utils.errors import exit_with_error
from .utils.messages import did_you_mean


@dataclass(frozen=True)
class Command:
    """A subcommand. The `main` of its module receives the command line, starting with this name."""

    module: str
    summary: str


_CONFIG = "treadle.config.cli"
COMMANDS = {
    "run": Command("treadle.lightning.command", "Run an unchanged Lightning script on Treadle's loop."),
    "fit": Command(_CONFIG, "Train the model that a YAML file describes."),
    "validate": Command(_CONFIG, "Evaluate a checkpoint on the validation data."),
    "test": Command(_CONFIG, "Evaluate a checkpoint on the test data."),
    "predict": Command(_CONFIG, "Write a checkpoint's predictions to a file."),
    "runs": Command("treadle.reports.commands", "Compare the runs in a folder."),
    "inspect": Command("treadle.reports.commands", "Describe a checkpoint."),
}


def main(args: Sequence[str] | None = None) -> None:
    """Run the subcommand that `args` names. By default, `args` is this process's command line."""
    words = list(sys.argv[1:] if args is None else args)
    first = words[0] if words else ""
    if first in COMMANDS:
        import_module(COMMANDS[first].module).main(words)
    elif words in (["-h"], ["--help"]):
        print(_help_text())
    elif first.startswith("-") or first.endswith((".yaml", ".yml")):
        import_module(_CONFIG).main(words)  # Its options may come before the subcommand, or without one.
    else:
        advice = f" Write `treadle run {first}`." if first.endswith(".py") else did_you_mean(first, COMMANDS)
        received = f", received {first!r}" if first else ""
        exit_with_error(f"Expected a command ({', '.join(COMMANDS)}){received}.{advice}")


def _help_text() -> str:
    rows = "".join(f"  {name:<10}{command.summary}\n" for name, command in COMMANDS.items())
    return f"usage: treadle COMMAND ...\n\n{rows}\n`treadle COMMAND --help` lists a command's options."


if __name__ == "__main__":
    main()
