"""The `treadle` command, and the same command line for a user's own script."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from ..core.datamodule import DataModule
from ..core.module import Module
from ..metrics.tracker import MonitorError
from ..results import EpochResult, FitResult
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils.messages import notice
from .arguments import Arguments, parse
from .experiment import Experiment
from .help import class_help, help_text
from .object_spec import is_refusal
from .predictions import check_output, write_predictions
from .sections import CheckedConfig, plan
from .sources import Defaults, gather
from .tree import ConfigError, Location, Section, scalars

# How the names of LightningCLI's hooks begin.
_CLI_HOOKS = ("before_", "after_", "instantiate_", "add_arguments", "add_default", "configure_optimizers")


class CLI(Experiment):
    """Gives a script the command line of `treadle`, with its own classes filled in.

    Example:
        >>> if __name__ == "__main__":
        ...     CLI(Classifier, Digits)  # python train.py fit --model.width 64

    Args:
        model_class: The model's class, unless the config names another.
        datamodule_class: The same for the data.
        args: The command line, without the program's name. `sys.argv` by default.
        run: `False` takes no command and only builds the objects.
        seed_everything_default: The seed, unless the config has one.
        trainer_class: A subclass of `Trainer`.
        trainer_defaults: As for `load_config`.
        subclass_mode_model: `model_class` is only a base, so the config must name a class.
        subclass_mode_data: The same for the data.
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
            arguments = parse(sys.argv[1:] if args is None else args)
            _offer_help(arguments, defaults)
            if run != (arguments.command is not None):
                expected = "a command: fit, validate, test or predict" if run else "no command"
                raise ConfigError(f"Expected {expected}. --help lists the options.")
            config |= gather(
                arguments.command or TrainerFn.FITTING, arguments.paths, arguments.overrides, defaults
            )
            checked = plan(config, trainer_class)
            if arguments.print_config:
                _finish(checked.text)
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
        if writes and options.output is not None:
            check_output(options.output, (Location() / "output").at(checked.tree["output"]))
        result: FitResult | EpochResult = getattr(self, command)()
        if writes and isinstance(result, EpochResult) and self.trainer.is_global_zero:
            write_predictions(result, options.output, self.trainer)
        return result


def main(args: Sequence[str] | None = None) -> None:
    """The `treadle` command."""
    CLI(args=args)


def _offer_help(arguments: Arguments, defaults: Defaults) -> None:
    if arguments.version:
        _finish(f"treadle {version('treadle')}\n")
    if arguments.help_on:
        folders = [os.path.abspath(folder) for folder in [".", *map(os.path.dirname, arguments.paths)]]
        _finish(class_help(*arguments.help_on, folders))
    if arguments.help:
        _finish(help_text(os.path.basename(sys.argv[0]).replace("__main__.py", "treadle"), defaults))


def _finish(text: str) -> None:
    print(text, end="")
    raise SystemExit(0)


@contextmanager
def _brief_errors(config: Section) -> Iterator[None]:
    """End without a traceback on Ctrl-C or on bad input. An error in the user's code keeps its own."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except ConfigError as error:
        _fail(str(error))
    except Exception as error:
        if isinstance(error, MonitorError):
            for path, scalar in scalars(config):
                if path[-1] == "monitor" and scalar == error.name:
                    _fail(str(Location(scalar.source, path).error(str(error))))
        if not is_refusal(error, by=("treadle",)):
            raise
        _fail(str(error))


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    raise SystemExit(2)
