"""Reading the command line."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..state import TrainerFn
from ..utils.messages import did_you_mean
from .sources import Setting
from .tree import ConfigError, Location, Scalar, Tree
from .yaml_io import read_yaml

_PLACE = "command line"


@dataclass
class Arguments:
    """What the command line asks for."""

    command: TrainerFn | None = None
    paths: list[str] = field(default_factory=list)
    overrides: list[Setting] = field(default_factory=list)
    print_config: bool = False
    help: bool = False
    version: bool = False
    help_on: Setting | None = None
    """A key and a class, from `--model.help CLASS`."""


def parse(words: Sequence[str]) -> Arguments:
    """Read the words of a command line. Which keys exist is known only once the files are read."""
    arguments, pending = Arguments(), deque(words)
    while pending:
        word = pending.popleft()
        if word in ("-h", "--help"):
            arguments.help = True
        elif word == "--version":
            arguments.version = True
        elif word == "--print_config":
            arguments.print_config = True
        elif word.startswith("-"):
            name, has_value, value = word.lstrip("-").partition("=")
            if not has_value and (not pending or pending[0].startswith("--")):
                nearest = did_you_mean(word, ["--print_config", "--help", "--version"])
                raise Location(_PLACE).error(f"{word} needs a value.{nearest}")
            _add_option(arguments, Scalar(name, _PLACE), value if has_value else pending.popleft())
        elif arguments.command is None and word in list(TrainerFn):
            arguments.command = TrainerFn(word)
        elif word.endswith((".yaml", ".yml")) or "=" in word:
            raise Location(_PLACE).error(f"Write this as {'--' if '=' in word else '--config '}{word}.")
        else:
            expected = "an option such as --config" if arguments.command else ", ".join(TrainerFn)
            raise Location(_PLACE).error(
                f"Expected {expected}, received {word!r}.{did_you_mean(word, map(str, TrainerFn))}"
            )
    return arguments


def _add_option(arguments: Arguments, name: Scalar, value: str) -> None:
    if name in ("c", "config"):
        arguments.paths.append(value)
    elif name == "print_config":
        raise ConfigError("--print_config takes no flags. It prints the whole config.")
    elif name.endswith(".help"):
        arguments.help_on = Scalar(name.removesuffix(".help"), _PLACE), Scalar(value, _PLACE)
    else:
        arguments.overrides.append((name, _value(value)))


def _value(text: str) -> Tree:
    """A list, a mapping or quoted text is YAML. All else is one value, `{epoch}-{loss:.2f}` too."""
    if re.fullmatch(r"""\[.*\]|\{\s*\}|\{.*(:\s|":).*\}|'.*'|".*\"""", text, re.DOTALL):
        return read_yaml(text, _PLACE, lines=False)
    return Scalar(text, _PLACE, quoted=not text)
