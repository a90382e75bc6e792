"""The objects that a config describes, built and ready to run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from ..core.datamodule import DataModule
from ..core.module import Module
from ..results import EpochResult, FitResult
from ..state import TrainerFn
from ..trainer import Trainer
from ..utils.messages import notice
from ..utils.rng import seed_everything
from .object_spec import ObjectSpec, is_library
from .record import ConfigRecord
from .sections import CheckedConfig, Scheduling, plan
from .sources import Defaults, gather, settings_from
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

    def __init__(self, plan: CheckedConfig, defaults: Defaults) -> None:
        if "model" not in plan.objects:
            remedy = "Give --config FILE with 'model: {class_path: module.Class}'."
            if (alias := plan.options.ckpt_path) in ("last", "best"):
                remedy = (
                    f"The config says where {alias!r} is: give --config FILE too, or the checkpoint's path."
                )
            raise ConfigError(f"There is no model. {remedy}")
        self.config = to_python(plan.tree)
        self._plan, self._options = plan, plan.options
        _seed(plan)
        self.model = _built(plan.objects["model"])
        self.datamodule = _built(plan.objects.get("data"))
        if "optimizer" in plan.objects:
            _set_optimizers(self.model, plan)
        self.trainer = _trainer(plan, defaults)

    def fit(self, **arguments: Any) -> FitResult:
        """Train the model."""
        _try_optimizer(self._plan)
        result = self.trainer.fit(self.model, **self._arguments(arguments))
        self._options = replace(self._options, ckpt_path=None)  # What follows is about the trained model.
        return result

    def validate(self, **arguments: Any) -> EpochResult:
        """Run the validation data."""
        return self.trainer.validate(self.model, **self._arguments(arguments, "verbose"))

    def test(self, **arguments: Any) -> EpochResult:
        """Run the test data."""
        return self.trainer.test(self.model, **self._arguments(arguments, "verbose"))

    def predict(self, **arguments: Any) -> EpochResult:
        """Run the prediction data."""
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
    config = gather(TrainerFn.FITTING, paths, settings_from(overrides or {}, "overrides"), defaults)
    return Experiment(plan(config, Trainer), defaults)


def _seed(plan: CheckedConfig) -> None:
    seed = plan.options.seed_everything
    if seed is not None and seed is not False:
        where = (Location() / "seed_everything").at(plan.tree["seed_everything"])
        ObjectSpec(seed_everything, where, [0 if seed is True else seed])()


def _built(value: Any) -> Any:
    return value() if isinstance(value, ObjectSpec) else value


def _trainer(plan: CheckedConfig, defaults: Defaults) -> Trainer:
    arguments = defaults.trainer_objects | plan.trainer.kwargs
    groups = [plan.trainer.kwargs.get("callbacks") or [], defaults.trainer_objects.get("callbacks") or []]
    arguments["callbacks"] = [*chain(*map(_listed, groups)), ConfigRecord(plan.text, plan.tree)]
    trainer: Trainer = replace(plan.trainer, kwargs=arguments)()
    return trainer


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _set_optimizers(model: Module, plan: CheckedConfig) -> None:
    if type(model).configure_optimizers is not Module.configure_optimizers:
        notice(f"The config's optimizer replaces {type(model).__name__}.configure_optimizers.")
    # Unlike a closure, a partial follows its model through pickling and deep copies.
    vars(model)["configure_optimizers"] = partial(
        _configure_optimizers,
        model,
        plan.objects["optimizer"],
        plan.objects.get("lr_scheduler"),
        plan.scheduling,
    )


def _try_optimizer(plan: CheckedConfig) -> None:
    """Let torch refuse a value, such as a negative rate, before the run writes anything."""
    made: Any = [torch.zeros(1, 1, requires_grad=True)]
    for recipe in map(plan.objects.get, ("optimizer", "lr_scheduler")):
        if not isinstance(recipe, ObjectSpec) or not is_library(recipe.target.__module__):
            return
        made = recipe(made)


def _configure_optimizers(
    model: Module, make: ObjectSpec, make_scheduler: ObjectSpec | None, when: Scheduling
) -> Any:
    optimizer = make(model.parameters())
    if make_scheduler is None:
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make_scheduler(optimizer), **asdict(when)}}
