"""The commands that run a config, and `CLI`, which gives a user's own script the same command line."""

import argparse
import io
import json
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NoReturn

from ..checkpoint.runs.ownership import FolderInUseError
from ..checkpoint.storage.reading import CheckpointError
from ..core.callback import Callback
from ..core.datamodule import DataModule
from ..core.module import Module
from ..metrics.tracker import MonitorError
from ..results import EpochResult, FitResult, export
from ..results.types import Steps
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils import files
from ..utils.errors import exit_with_error, is_bad_input
from ..utils.files import write_atomically
from ..utils.messages import did_you_mean, first_few, notice, printable
from .classes import add_import_paths, find_class
from .experiment import Experiment
from .hints import alternatives, hint_text
from .layers import Defaults, Setting, gather_config
from .sections import OBJECT_HINTS, CheckedConfig, Options, Scheduling, check_config
from .signatures import Kind, described_default, descriptions, parameters
from .tree import ConfigError, Location, Scalar, Section, Tree, as_tree, scalars, to_python
from .yaml_io import read_yaml

_SOURCE = "command line"
_DEFAULT_OUTPUT = "predictions.pt"
_USAGE = "%(prog)s {fit,validate,test,predict} [--config FILE]... [--KEY VALUE]... [--print_config]"
_DESCRIPTION = (
    "Train or evaluate the model that a YAML file describes. Files are layered in order, and then any "
    "key can be set by its dotted name, as in --trainer.max_epochs 3 or --model.width 64."
)
# The prefixes of LightningCLI's hooks, which `CLI` does not call.
_CLI_HOOKS = ("before_", "after_", "instantiate_", "add_arguments", "add_default", "configure_optimizers")


class CLI(Experiment):
    """Gives a script the command line of `treadle`, with its own classes filled in.

    Example:
        >>> if __name__ == "__main__":
        ...     CLI(Classifier, Digits)  # python train.py fit --model.width 64

    Args:
        model_class: The model's class, unless the config names another.
        datamodule_class: The DataModule's class, unless the config names another.
        args: The command line, without the program's name. `sys.argv` by default.
        run: `False` takes no command and only builds the objects.
        seed_everything_default: The seed, unless the config has one.
        trainer_class: A subclass of `Trainer`.
        trainer_defaults: As for `load_config`.
        subclass_mode_model: `model_class` is only a base, so the config must name a class.
        subclass_mode_data: `datamodule_class` is only a base, so the config must name a class.
    """

    result: FitResult | EpochResult | None = None
    """What the command returned."""

    def __init__(
        self,
        model_class: Callable[..., Module] | None = None,
        datamodule_class: Callable[..., DataModule] | None = None,
        *,
        args: Sequence[str] | None = None,
        run: bool = True,
        seed_everything_default: bool | int = True,
        trainer_class: type[Trainer] = Trainer,
        trainer_defaults: Mapping[str, Any] | None = None,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
    ) -> None:
        model = None if subclass_mode_model else model_class
        data = None if subclass_mode_data else datamodule_class
        defaults = Defaults(model, data, trainer_class, trainer_defaults or {}, seed_everything_default)
        config: Section = {}
        with _brief_errors(config):
            arguments = _parse(sys.argv[1:] if args is None else args)
            _exit_if_help_requested(arguments, defaults)
            if run != (arguments.command is not None):
                expected = "a command: fit, validate, test or predict" if run else "no command"
                raise ConfigError(f"Expected {expected}. --help lists the options.")
            config |= gather_config(
                arguments.command or TrainerFn.FITTING, arguments.paths, arguments.overrides, defaults
            )
            checked = check_config(config, trainer_class)
            if arguments.print_config:
                _print_and_exit(checked.text)
            super().__init__(checked, defaults)
            if arguments.command is not None:
                self.result = self._run(arguments.command, checked)

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if name.startswith(_CLI_HOOKS):
                raise TypeError(
                    f"{cls.__name__}.{name} is a hook of LightningCLI, and would never be called. Link "
                    "arguments with ${data.key} in the config, and put code around a run with run=False."
                )

    def _run(self, command: TrainerFn, checked: CheckedConfig) -> FitResult | EpochResult:
        options = checked.options
        writes = command is TrainerFn.PREDICTING and options.return_predictions is not False
        if command is not TrainerFn.FITTING and options.ckpt_path is None:
            notice("There is no --ckpt_path, so the model keeps the weights that it was built with.")
        if command is TrainerFn.PREDICTING and options.output is not None:
            where = (Location() / "output").at(checked.tree["output"])
            if not writes:
                raise where.error("With return_predictions: false there is nothing to write. Remove one.")
            _check_output(options.output, where)
        if writes:
            self.trainer.callbacks.append(_OutputTrial(options.output or _DEFAULT_OUTPUT))
        result: FitResult | EpochResult = getattr(self, command)()
        if writes and isinstance(result, EpochResult) and self.trainer.is_global_zero:
            _write_predictions(result, options.output, self.trainer)
        if isinstance(result, FitResult) and self.trainer.is_global_zero:
            notice(str(result))
        return result


def main(args: Sequence[str] | None = None) -> None:
    """The commands `treadle fit`, `validate`, `test` and `predict`."""
    CLI(args=args)


@dataclass
class _CommandLine:
    """What the command line asks for."""

    command: TrainerFn | None = None
    paths: list[str] = field(default_factory=list)
    overrides: list[Setting] = field(default_factory=list)
    print_config: bool = False
    help: bool = False
    version: bool = False
    help_on: Setting | None = None
    """A key and a class, from `--model.help CLASS`."""


def _parse(words: Sequence[str]) -> _CommandLine:
    """Parse a command line. Keys are checked later, since the files decide which ones exist."""
    arguments = _CommandLine()
    pending = deque(words)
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
                raise Location(_SOURCE).error(f"{word} needs a value.{nearest}")
            _add_option(arguments, Scalar(name, _SOURCE), value if has_value else pending.popleft())
        elif arguments.command is None and word in list(TrainerFn):
            arguments.command = TrainerFn(word)
        elif word.endswith((".yaml", ".yml")) or "=" in word:
            option = f"--{word}" if "=" in word else f"--config {word}"
            raise Location(_SOURCE).error(f"Write this as {option}.")
        else:
            expected = "an option such as --config" if arguments.command else ", ".join(TrainerFn)
            raise Location(_SOURCE).error(
                f"Expected {expected}, received {word!r}.{did_you_mean(word, map(str, TrainerFn))}"
            )
    return arguments


def _add_option(arguments: _CommandLine, name: Scalar, value: str) -> None:
    if name in ("c", "config"):
        arguments.paths.append(value)
    elif name == "print_config":
        raise ConfigError("--print_config takes no flags. It prints the whole config.")
    elif name.endswith(".help"):
        arguments.help_on = Scalar(name.removesuffix(".help"), _SOURCE), Scalar(value, _SOURCE)
    else:
        arguments.overrides.append((name, _parse_value(value)))


def _parse_value(text: str) -> Tree:
    """Parse a list, a mapping or quoted text as YAML. Anything else, even `{epoch}-{step}`, is a scalar."""
    if re.fullmatch(r"""\[.*\]|\{\s*\}|\{.*(:\s|":).*\}|'.*'|".*\"""", text, re.DOTALL):
        return read_yaml(text, _SOURCE, lines=False)
    return Scalar(text, _SOURCE, quoted=not text)


def _exit_if_help_requested(arguments: _CommandLine, defaults: Defaults) -> None:
    if arguments.version:
        _print_and_exit(f"treadle {version('treadle')}\n")
    if arguments.help_on:
        folders = [os.path.abspath(folder) for folder in [".", *map(os.path.dirname, arguments.paths)]]
        _print_and_exit(_class_help(*arguments.help_on, folders))
    if arguments.help:
        _print_and_exit(_help_text(os.path.basename(sys.argv[0]).replace("__main__.py", "treadle"), defaults))


def _help_text(program: str, defaults: Defaults) -> str:
    """The text of `--help`. argparse only formats it."""
    parser = argparse.ArgumentParser(program, _USAGE, _DESCRIPTION)
    parser.add_argument("-c", "--config", metavar="FILE", help="A YAML file.")
    parser.add_argument("--print_config", action="store_true", help="Print the config in full, and stop.")
    parser.add_argument("--version", action="store_true", help="Print Treadle's version, and stop.")
    _describe(parser, "", Options)
    for name in OBJECT_HINTS:
        group = parser.add_argument_group(name)
        text = f"Its class. --{name}.help CLASS lists the arguments, each set as --{name}.NAME VALUE."
        group.add_argument(f"--{name}", metavar="CLASS", help=text)
        target = Scheduling if name == "lr_scheduler" else getattr(defaults, name, None)
        if target is not None:
            _describe(group, f"{name}.", target)
    _describe(parser.add_argument_group("trainer"), "trainer.", defaults.trainer_class)
    return parser.format_help()


def _class_help(key: Scalar, name: Tree, folders: Sequence[str]) -> str:
    """The text of `--model.help CLASS`, which lists the class's arguments as options under `key`."""
    add_import_paths(folders)
    base = OBJECT_HINTS.get(key)
    path, target = find_class(str(name), [base] if isinstance(base, type) else [], Location() / key)
    if not callable(target):
        raise (Location() / key).error(f"Expected a class, received {path}.")
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
    given_by_treadle = 1 if key.endswith(("optimizer", "scheduler")) else 0
    _describe(parser.add_argument_group(path), f"{key}.", target, skip=given_by_treadle)
    return parser.format_help() or f"{path} takes no arguments.\n"


def _describe(group: Any, prefix: str, target: Callable[..., Any], skip: int = 0) -> None:
    """Add an option to an argparse group for each parameter of `target` after the first `skip`."""
    documented = descriptions(target)
    for parameter in parameters(target)[skip:]:
        if parameter.kind is Kind.VAR_KEYWORD:
            continue
        notes = [hint_text(alternatives(parameter.hint))]
        if parameter.required:
            notes.append("required")
        elif (default := as_tree(described_default(target, parameter))) is not None:
            notes.append(f"default: {json.dumps(to_python(default))}")
        text = f"{documented.get(parameter.name, '')} ({'; '.join(notes)})".replace("%", "%%")
        group.add_argument(f"--{prefix}{parameter.name}", metavar="VALUE", help=text)


def _check_output(name: str, where: Location) -> None:
    """Raise before predicting if the output file could not be written afterwards."""
    path = files.resolve(name)
    if os.path.isdir(path):
        raise where.error(f"Expected a file, but {path} is a folder.")
    try:
        export.check_format(name)
    except ValueError as error:
        raise where.error(str(error)) from None
    if not files.is_url(path):
        folder = os.path.dirname(path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise where.error(f"Cannot write into {folder}.")


class _OutputTrial(Callback):
    """Writes the first batch's output to memory, so that one which the file cannot hold fails early."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._tried_loaders: set[int] = set()

    def on_predict_batch_end(
        self, trainer: Trainer, _: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if outputs is not None and dataloader_idx not in self._tried_loaders:
            self._tried_loaders.add(dataloader_idx)
            steps = trainer._latest_run().last_batch.kept_steps()
            export.write_steps(steps, dataloader_idx + 1, self._path, io.BytesIO())


def _write_predictions(result: EpochResult, output: str | None, trainer: Trainer) -> None:
    unused = (
        path for path in files.numbered_paths(trainer.log_dir, _DEFAULT_OUTPUT) if not files.exists(path)
    )
    path = next(unused) if output is None else files.resolve(output)
    steps, num_loaders = Steps(result._store, result._rows, result.epoch), len(trainer.num_predict_batches)
    left_out: list[str] = []
    name = output or path  # `path` has followed any link, and so may have another suffix.
    write_atomically(lambda file: left_out.extend(export.write_steps(steps, num_loaders, name, file)), [path])
    if left_out:
        notice(f"Left out {printable(first_few(left_out))}, for lack of one value for each sample.")
    notice(f"Wrote the predictions to {printable(path)}")


def _print_and_exit(text: str) -> NoReturn:
    print(text, end="")
    raise SystemExit(0)


@contextmanager
def _brief_errors(config: Section) -> Iterator[None]:
    """Exit without a traceback on Ctrl-C or bad input. Any other error keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except MonitorError as error:
        for path, scalar in scalars(config):
            if path[-1] == "monitor" and scalar == error.name:
                exit_with_error(Location(scalar.source, path).error(str(error)))
        raise  # The config does not name this monitor, so the user's code does.
    except Exception as error:
        if isinstance(error, ConfigError | CheckpointError | FolderInUseError) or is_bad_input(error):
            exit_with_error(error)
        raise
