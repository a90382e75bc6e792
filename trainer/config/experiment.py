"""Builds the model, the data and the Trainer that a config describes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from ..core.datamodule import DataModule
from ..core.module import Module
from ..results import EpochResult, FitResult
from ..rng import seed_everything
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils.messages import notice
from .layers import Defaults, gather_config, settings_from
from .object_spec import ObjectSpec, is_from_library
from .record import ConfigRecord
from .sections import CheckedConfig, Scheduling, check_config
from .tree import ConfigError, Location, to_python

ConfigPath = str | os.PathLike[str]


class Experiment:
    """A model, its data and a Trainer, built from a config. `load_config` returns one.

    `fit`, `validate`, `test` and `predict` call the Trainer's method with the model, the data and the
    config's `ckpt_path`. Their keyword arguments go to that method, and win over the config.
    """

    model: Module
    datamodule: DataModule | None
    trainer: Trainer
    config: dict[str, Any]
    """The config in full, with its references resolved."""

    def __init__(self, checked: CheckedConfig, defaults: Defaults) -> None:
        if "model" not in checked.objects:
            remedy = "Give --config FILE with 'model: {class_path: module.Class}'."
            if (alias := checked.options.ckpt_path) in ("last", "best"):
                remedy = (
                    f"The config says where {alias!r} is: give --config FILE too, or the checkpoint's path."
                )
            raise ConfigError(f"There is no model. {remedy}")
        self.config = to_python(checked.tree)
        self._checked = checked
        self._options = checked.options
        _seed(checked)
        self.model = _built(checked.objects["model"])
        self.datamodule = _built(checked.objects.get("data"))
        if "optimizer" in checked.objects:
            _set_optimizers(self.model, checked)
        self.trainer = _trainer(checked, defaults)

    def fit(self, **arguments: Any) -> FitResult:
        """Train the model."""
        _try_optimizer(self._checked)
        result = self.trainer.fit(self.model, **self._arguments(arguments))
        self._options = replace(self._options, ckpt_path=None)  # Later calls use the trained weights.
        return result

    def validate(self, **arguments: Any) -> EpochResult:
        """Evaluate the model on the validation data."""
        return self.trainer.validate(self.model, **self._arguments(arguments, "verbose"))

    def test(self, **arguments: Any) -> EpochResult:
        """Evaluate the model on the test data."""
        return self.trainer.test(self.model, **self._arguments(arguments, "verbose"))

    def predict(self, **arguments: Any) -> EpochResult:
        """Run the model on the prediction data."""
        return self.trainer.predict(self.model, **self._arguments(arguments, "return_predictions"))

    def _arguments(self, given: dict[str, Any], *more: str) -> dict[str, Any]:
        options = {name: getattr(self._options, name) for name in ("ckpt_path", "weights_only", *more)}
        if not any(name.endswith("dataloaders") for name in given):
            options["datamodule"] = self.datamodule
        return {name: value for name, value in options.items() if value is not None} | given


def load_config(
    path: ConfigPath | Sequence[ConfigPath],
    overrides: Mapping[str, Any] | None = None,
    *,
    trainer_defaults: Mapping[str, Any] | None = None,
) -> Experiment:
    """Set the seed and build what a YAML file describes.

    Args:
        path: A file, or several that are layered in order.
        overrides: Values by their dotted keys, as on the command line: `{"trainer.max_epochs": 3}`.
        trainer_defaults: Arguments of the Trainer that the config leaves unset. They may be objects,
            which the saved config then lacks. Callback objects are added to the config's.

    Raises:
        ConfigError: The config is wrong. The message names the file, the line and the key.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    defaults = Defaults(trainer=trainer_defaults or {})
    config = gather_config(TrainerFn.FITTING, paths, settings_from(overrides or {}, "overrides"), defaults)
    return Experiment(check_config(config, Trainer), defaults)


def _seed(checked: CheckedConfig) -> None:
    seed = checked.options.seed_everything
    if seed is not None and seed is not False:
        where = (Location() / "seed_everything").at(checked.tree["seed_everything"])
        ObjectSpec(seed_everything, where, [0 if seed is True else seed])()


def _built(value: Any) -> Any:
    return value() if isinstance(value, ObjectSpec) else value


def _trainer(checked: CheckedConfig, defaults: Defaults) -> Trainer:
    arguments = defaults.trainer_objects | checked.trainer.kwargs
    callbacks = [*_callbacks_in(checked.trainer.kwargs), *_callbacks_in(defaults.trainer_objects)]
    arguments["callbacks"] = [*callbacks, ConfigRecord(checked.text, checked.tree)]
    trainer: Trainer = replace(checked.trainer, kwargs=arguments)()
    return trainer


def _callbacks_in(arguments: Mapping[str, Any]) -> Sequence[Any]:
    callbacks = arguments.get("callbacks") or []
    return callbacks if isinstance(callbacks, list | tuple) else [callbacks]


def _set_optimizers(model: Module, checked: CheckedConfig) -> None:
    if type(model).configure_optimizers is not Module.configure_optimizers:
        notice(f"The config's optimizer replaces {type(model).__name__}.configure_optimizers.")
    # Unlike a closure, a partial follows its model through pickling and deep copies.
    vars(model)["configure_optimizers"] = partial(
        _configure_optimizers,
        model,
        checked.objects["optimizer"],
        checked.objects.get("lr_scheduler"),
        checked.scheduling,
    )


def _try_optimizer(checked: CheckedConfig) -> None:
    """Build the optimizer on a dummy parameter, so that a bad value fails before anything is written."""
    argument: Any = [torch.zeros(1, 1, requires_grad=True)]
    for spec in map(checked.objects.get, ("optimizer", "lr_scheduler")):
        if not isinstance(spec, ObjectSpec) or not is_from_library(spec.target):
            return
        argument = spec(argument)


def _configure_optimizers(
    model: Module, make: ObjectSpec, make_scheduler: ObjectSpec | None, scheduling: Scheduling
) -> Any:
    optimizer = make(model.parameters())
    if make_scheduler is None:
        return optimizer
    scheduler_config = {"scheduler": make_scheduler(optimizer), **asdict(scheduling)}
    return {"optimizer": optimizer, "lr_scheduler": scheduler_config}
