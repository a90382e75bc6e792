"""The command's help, from the classes' type hints and docstrings."""

import argparse
import inspect
import json
from collections.abc import Sequence
from typing import Any

from .classes import Parameter, find, parameters, search_in
from .hints import alternatives, hint_text
from .sections import OBJECTS, Options, Scheduling
from .sources import Defaults
from .tree import Location, Scalar, Tree, as_tree, to_python

_USAGE = "%(prog)s {fit,validate,test,predict} [--config FILE]... [--KEY VALUE]... [--print_config]"
_DESCRIPTION = (
    "Train or evaluate the model that a YAML file describes. Files are layered in order, and then any "
    "key can be set by its dotted name, as in --trainer.max_epochs 3 or --model.width 64."
)


def help_text(program: str, defaults: Defaults) -> str:
    """Every option of the command."""
    parser = argparse.ArgumentParser(program, _USAGE, _DESCRIPTION)
    parser.add_argument("-c", "--config", metavar="FILE", help="A YAML file.")
    parser.add_argument("--print_config", action="store_true", help="Print the config in full, and stop.")
    parser.add_argument("--version", action="store_true", help="Print Treadle's version, and stop.")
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
    path, target = find(str(name), [base] if isinstance(base, type) else [], Location() / key)
    if not callable(target):
        raise (Location() / key).error(f"Expected a class, received {path}.")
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
