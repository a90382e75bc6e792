"""The sections of a config, and checking a whole one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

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
from .tree import Location, Scalar, Section, is_null, is_reference, is_spec, put, scalars, to_python
from .yaml_io import write_yaml

OptimizerCallable = Callable[[Iterable[Tensor]], Optimizer]
"""The hint for a constructor's argument that a config sets to an optimizer without its parameters."""
LRSchedulerCallable = Callable[[Optimizer], LRScheduler]
"""The same for a scheduler without its optimizer."""

OBJECTS: dict[str, Any] = {
    "model": Module,
    "data": DataModule,
    "optimizer": OptimizerCallable,
    "lr_scheduler": LRSchedulerCallable,
}


@dataclass(frozen=True)
class Options:
    """The run.

    Args:
        seed_everything: The seed, set before anything is built. `true` is 0, and `false` sets none.
        ckpt_path: A checkpoint to resume or evaluate, or `last`. With no --config, its own config is used.
        weights_only: `false` lets the checkpoint run code, so use it only for a file that you trust.
        verbose: Whether `validate` and `test` print their table.
        output: Where `predict` writes. By default, predictions.pt in the log folder.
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
    """A recipe for each of `OBJECTS` that is given."""
    scheduling: Scheduling
    trainer: ObjectSpec
    tree: Section
    text: str
    """The config in full as YAML, without the environment's values."""


def plan(config: Section, trainer_class: type[Trainer]) -> CheckedConfig:
    """Check `config`, which is changed in place: defaults are added and references resolved."""
    as_written = {}
    if any(is_reference(scalar) for _, scalar in scalars(config)):
        from .references import resolve_references  # OmegaConf takes a while to import.

        _check(config, trainer_class, Checker(references_pending=True))
        as_written = resolve_references(config)
    options, objects, scheduling, trainer = _check(config, trainer_class, Checker())
    order = ["seed_everything", *OBJECTS, "trainer", *Options.__dataclass_fields__]
    saved = to_python({key: config[key] for key in [*order, *config] if key in config})
    for path, reference in as_written.items():
        put(saved, tuple(getattr(key, "value", key) for key in path), reference)
    return CheckedConfig(options(), objects, scheduling(), trainer, config, write_yaml(saved))


def _check(
    config: Section, trainer_class: type[Trainer], checker: Checker
) -> tuple[ObjectSpec, dict[str, Any], ObjectSpec, ObjectSpec]:
    at = {key: Location() / key for key in config}
    for key in config:
        if key not in (valid := [*OBJECTS, "trainer", *Options.__dataclass_fields__]) and key[:2] != "x-":
            advice = (
                did_you_mean(key, [*valid, "config"])
                or " Start a key of your own, for anchors or references, with x-."
            )
            raise at[key].error(f"A config has no key {key!r}.{advice}")
    given = {key: value for key, value in config.items() if key in Options.__dataclass_fields__}
    options = checker.arguments(ObjectSpec(Options, Location()), given)
    config.update(given)

    timing = _take_scheduling(config, at.get("lr_scheduler", Location()))
    scheduling = checker.arguments(ObjectSpec(Scheduling, at.get("lr_scheduler", Location())), timing)
    objects = {
        name: checker.check(config, name, hint, at[name])
        for name, hint in OBJECTS.items()
        if not is_null(config.get(name))
    }
    if is_spec(scheduler := config.get("lr_scheduler")):
        scheduler.update(timing)
    if "lr_scheduler" in objects and "optimizer" not in objects:
        raise at["lr_scheduler"].error("A scheduler needs an optimizer section beside it.")
    is_plateau = getattr(objects.get("lr_scheduler"), "target", None) is ReduceLROnPlateau
    if is_plateau and is_null(timing["monitor"]):
        raise at["lr_scheduler"].error("ReduceLROnPlateau needs a monitor, such as 'monitor: val/loss'.")

    where = at.get("trainer", Location() / "trainer")
    arguments = config["trainer"] = as_section(config.get("trainer"), where)
    trainer = checker.arguments(ObjectSpec(trainer_class, where), arguments, extra=LEFT_OUT_ARGUMENTS)
    return options, objects, scheduling, trainer


def _take_scheduling(config: Section, where: Location) -> Section:
    """Remove from the scheduler's section the keys that are not for its constructor."""
    spec = config.get("lr_scheduler")
    if not is_spec(spec):
        return {}
    spec = config["lr_scheduler"] = with_init_args(spec, where)
    timing = {key: spec.pop(key) for key in list(spec) if key in SCHEDULING_KEYS}
    arguments = spec.get("init_args")
    is_plateau = str(spec["class_path"]).endswith(ReduceLROnPlateau.__name__)
    if is_plateau and isinstance(arguments, dict) and "monitor" in arguments:  # Where LightningCLI has it.
        timing = {Scalar("monitor"): arguments.pop("monitor")} | timing
    return timing
