"""The top-level sections of a config, and `check_config`, which checks a whole config."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..core.datamodule import DataModule
from ..core.module import Module
from ..porting import LEFT_OUT_ARGUMENTS
from ..trainer import Trainer
from ..utils.messages import did_you_mean
from .checker import Checker
from .layers import SCHEDULING_KEYS, as_section, with_init_args
from .object_spec import ObjectSpec
from .tree import Location, Scalar, Section, has_class_path, is_null, is_reference, put, scalars, to_python
from .yaml_io import write_yaml

OptimizerCallable = Callable[[Iterable[Tensor]], Optimizer]
"""The hint for a constructor's argument that a config sets to an optimizer without its parameters."""
LRSchedulerCallable = Callable[[Optimizer], LRScheduler]
"""The hint for an argument that a config sets to a scheduler without its optimizer."""

OBJECT_HINTS: dict[str, Any] = {
    "model": Module,
    "data": DataModule,
    "optimizer": OptimizerCallable,
    "lr_scheduler": LRSchedulerCallable,
}


@dataclass(frozen=True)
class Options:
    """The top-level keys of a config that hold plain values.

    Args:
        seed_everything: The seed, set before anything is built. `true` is 0, and `false` sets none.
        ckpt_path: A checkpoint to resume or evaluate, or `last`. With no --config, its own config is used.
        weights_only: `false` lets the checkpoint run code, so use it only for a file that you trust.
        verbose: Whether `validate` and `test` print their table.
        output: The .csv, .jsonl, .parquet or .pt file that `predict` writes. By default, predictions.pt
            in the log folder.
        return_predictions: `false` makes `predict` keep and write nothing, for use with a writer callback.
        import_paths: Folders in which to look for modules, after the current one and the config's.
    """

    seed_everything: bool | int | None = True
    ckpt_path: str | None = None
    weights_only: bool | None = None
    verbose: bool = True
    output: str | None = None
    return_predictions: bool | None = None
    import_paths: list[str] = field(default_factory=list)


# In the order in which a saved config lists them.
_TOP_LEVEL_KEYS = ["seed_everything", *OBJECT_HINTS, "trainer", *Options.__dataclass_fields__]


@dataclass(frozen=True)
class Scheduling:
    """When the scheduler steps. These keys stand beside its class_path.

    Args:
        interval: Step after each epoch or each update.
        frequency: Step after this many of them.
        monitor: The logged value that ReduceLROnPlateau follows.
        strict: Whether a monitor that is never logged is an error.
        name: The name under which LearningRateMonitor logs the rate.
    """

    interval: Literal["epoch", "step"] = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    name: str | None = None


@dataclass(frozen=True)
class CheckedConfig:
    """A checked config, of which nothing has been built yet."""

    options: Options
    objects: dict[str, Any]
    """An `ObjectSpec` for each of the sections in `OBJECT_HINTS` that the config has."""
    scheduling: Scheduling
    trainer: ObjectSpec
    tree: Section
    text: str
    """The config in full as YAML, without the environment's values."""


class _Specs(NamedTuple):
    options: ObjectSpec
    objects: dict[str, Any]
    scheduling: ObjectSpec
    trainer: ObjectSpec


def check_config(config: Section, trainer_class: type[Trainer]) -> CheckedConfig:
    """Check `config`, which is changed in place: defaults are added and references resolved."""
    as_written = {}
    if any(is_reference(scalar) for _, scalar in scalars(config)):
        from .references import resolve_references  # OmegaConf takes a while to import.

        _check(config, trainer_class, Checker(references_pending=True))
        as_written = resolve_references(config)
    specs = _check(config, trainer_class, Checker())
    saved = to_python({key: config[key] for key in [*_TOP_LEVEL_KEYS, *config] if key in config})
    for path, reference in as_written.items():
        put(saved, tuple(getattr(key, "value", key) for key in path), reference)
    text = write_yaml(saved)
    return CheckedConfig(specs.options(), specs.objects, specs.scheduling(), specs.trainer, config, text)


def _check(config: Section, trainer_class: type[Trainer], checker: Checker) -> _Specs:
    at = {key: Location() / key for key in config}
    for key in config:
        if key not in _TOP_LEVEL_KEYS and not key.startswith("x-"):
            advice = (
                did_you_mean(key, [*_TOP_LEVEL_KEYS, "config"])
                or " Start a key of your own, for anchors or references, with x-."
            )
            raise at[key].error(f"A config has no key {key!r}.{advice}")
    given = {key: value for key, value in config.items() if key in Options.__dataclass_fields__}
    options = checker.arguments(ObjectSpec(Options, Location()), given)
    config.update(given)

    at_scheduler = at.get("lr_scheduler", Location())
    scheduling_keys = _take_scheduling(config, at_scheduler)
    scheduling = checker.arguments(ObjectSpec(Scheduling, at_scheduler), scheduling_keys)
    objects = {
        name: checker.check(config, name, hint, at[name])
        for name, hint in OBJECT_HINTS.items()
        if not is_null(config.get(name))
    }
    if has_class_path(scheduler := config.get("lr_scheduler")):
        scheduler.update(scheduling_keys)
    if "lr_scheduler" in objects and "optimizer" not in objects:
        raise at_scheduler.error("A scheduler needs an optimizer section beside it.")
    is_plateau = getattr(objects.get("lr_scheduler"), "target", None) is ReduceLROnPlateau
    if is_plateau and is_null(scheduling_keys["monitor"]):
        raise at_scheduler.error("ReduceLROnPlateau needs a monitor, such as 'monitor: val/loss'.")

    where = at.get("trainer", Location() / "trainer")
    arguments = config["trainer"] = as_section(config.get("trainer"), where)
    trainer = checker.arguments(ObjectSpec(trainer_class, where), arguments, extra=LEFT_OUT_ARGUMENTS)
    return _Specs(options, objects, scheduling, trainer)


def _take_scheduling(config: Section, where: Location) -> Section:
    """Remove from the scheduler's section the keys that are not for its constructor."""
    section = config.get("lr_scheduler")
    if not has_class_path(section):
        return {}
    section = config["lr_scheduler"] = with_init_args(section, where)
    scheduling_keys = {key: section.pop(key) for key in list(section) if key in SCHEDULING_KEYS}
    arguments = section.get("init_args")
    is_plateau = str(section["class_path"]).endswith(ReduceLROnPlateau.__name__)
    if is_plateau and isinstance(arguments, dict) and "monitor" in arguments:  # Where LightningCLI has it.
        scheduling_keys = {Scalar("monitor"): arguments.pop("monitor")} | scheduling_keys
    return scheduling_keys
