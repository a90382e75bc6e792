"""Reading the command line, and the help that describes it."""

import argparse
import inspect
import json
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..notices import did_you_mean
from ..state import Entry
from .classes import Parameter, find, parameters, search_in
from .files import read_yaml
from .hints import alternatives, hint_text
from .sections import OBJECTS, Options, Scheduling
from .sources import Defaults, Setting
from .tree import ConfigError, Scalar, Tree, Where, as_tree, to_python

_PLACE = "command line"
_USAGE = "%(prog)s {fit,validate,test,predict} [--config FILE]... [--KEY VALUE]... [--print_config]"
_DESCRIPTION = (
    "Train or evaluate the model that a YAML file describes. Files are layered in order, and then any "
    "key can be set by its dotted name, as in --trainer.max_epochs 3 or --model.width 64."
)


@dataclass
class Arguments:
    """What the command line asks for."""

    command: Entry | None = None
    paths: list[str] = field(default_factory=list)
    overrides: list[Setting] = field(default_factory=list)
    print_config: bool = False
    help: bool = False
    help_on: Setting | None = None
    """A key and a class, from `--model.help CLASS`."""


def parse(words: Sequence[str]) -> Arguments:
    """Read the words of a command line. Which keys exist is known only once the files are read."""
    arguments, pending = Arguments(), deque(words)
    while pending:
        word = pending.popleft()
        if word in ("-h", "--help"):
            arguments.help = True
        elif word == "--print_config":
            arguments.print_config = True
        elif word.startswith("-"):
            name, has_value, value = word.lstrip("-").partition("=")
            if not has_value and (not pending or pending[0].startswith("--")):
                nearest = did_you_mean(word, ["--print_config", "--help"])
                raise Where(_PLACE).error(f"{word} needs a value.{nearest}")
            _add_option(arguments, Scalar(name, _PLACE), value if has_value else pending.popleft())
        elif arguments.command is None and word in list(Entry):
            arguments.command = Entry(word)
        elif word.endswith((".yaml", ".yml")) or "=" in word:
            raise Where(_PLACE).error(f"Write this as {'--' if '=' in word else '--config '}{word}.")
        else:
            expected = "an option such as --config" if arguments.command else ", ".join(Entry)
            raise Where(_PLACE).error(
                f"Expected {expected}, received {word!r}.{did_you_mean(word, map(str, Entry))}"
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


def help_text(program: str, defaults: Defaults) -> str:
    """The options, from the classes' type hints and docstrings."""
    parser = argparse.ArgumentParser(program, _USAGE, _DESCRIPTION)
    parser.add_argument("-c", "--config", metavar="FILE", help="A YAML file.")
    parser.add_argument("--print_config", action="store_true", help="Print the config in full, and stop.")
    _describe(parser, "", parameters(Options))
    for name in OBJECTS:
        group = parser.add_argument_group(name)
        text = f"Its class. --{name}.help CLASS lists the arguments, each set as --{name}.NAME VALUE."
        group.add_argument(f"--{name}", metavar="CLASS", help=text)
        if target := Scheduling if name == "lr_scheduler" else getattr(defaults, name, None):
            _describe(group, f"{name}.", parameters(target))
    trainer_class: Any = defaults.trainer_class
    _describe(parser.add_argument_group("trainer"), "trainer.", parameters(trainer_class))
    return parser.format_help()


def class_help(key: Scalar, name: Tree, folders: Sequence[str]) -> str:
    """The arguments of one class, as options under `key`."""
    search_in(folders)
    base = OBJECTS.get(key)
    path, target = find(str(name), [base] if isinstance(base, type) else [], Where() / key)
    if not callable(target):
        raise (Where() / key).error(f"Expected a class, received {path}.")
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
    given_by_treadle = 1 if key.endswith(("optimizer", "scheduler")) else 0
    _describe(parser.add_argument_group(path), f"{key}.", parameters(target)[given_by_treadle:])
    return parser.format_help() or f"{path} takes no arguments.\n"


def _describe(group: Any, prefix: str, described: Sequence[Parameter]) -> None:
    for parameter in described:
        if parameter.kind is not inspect.Parameter.VAR_KEYWORD:
            default = as_tree(parameter.described_default)
            notes = [hint_text(alternatives(parameter.hint))]
            if parameter.required or default is not None:
                notes.append("required" if default is None else f"default: {json.dumps(to_python(default))}")
            text = f"{parameter.doc or ''} ({'; '.join(notes)})".replace("%", "%%")
            group.add_argument(f"--{prefix}{parameter.name}", metavar="VALUE", help=text)
