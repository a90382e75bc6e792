"""Builds the Trainer's callbacks, loggers and profiler from its arguments, and checks a run's data."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, ProgressBar
from treadle.loggers import Logger, TensorBoardLogger

from .core.callback import Callback
from .core.datamodule import DataModule
from .porting import check_base_class, check_hooks, check_overrides
from .profilers import Profiler, PyTorchProfiler, SimpleProfiler
from .settings import check_flag
from .utils.messages import describe

_DEFAULTS: dict[str, type[Callback]] = {
    "enable_progress_bar": ProgressBar,
    "enable_model_summary": ModelSummary,
    "enable_checkpointing": ModelCheckpoint,
}
_PROFILERS: dict[object, type[Profiler]] = {
    None: Profiler,
    "simple": SimpleProfiler,
    "pytorch": PyTorchProfiler,
}


def with_default_callbacks(
    given: Sequence[Callback] | Callback | None, **enabled: bool | None
) -> list[Callback]:
    """The user's callbacks, and each default one that is enabled and whose class is not among them."""
    callbacks = merge_callbacks([], given)
    for argument, default in _DEFAULTS.items():
        check_flag(argument, enabled[argument], None)
        is_given = any(isinstance(callback, default) for callback in callbacks)
        if is_given and enabled[argument] is False and default is not ModelSummary:
            raise ValueError(
                f"{argument}=False, but callbacks has a {default.__name__}. Remove one of the two."
            )
        if not is_given and enabled[argument] is not False:
            callbacks.append(default())
    return merge_callbacks(callbacks, [])


def merge_callbacks(present: list[Callback], added: Sequence[Callback] | Callback | None) -> list[Callback]:
    """Each added callback replaces those of its type. Those that act on monitors come last."""
    if added is None:
        added = []
    new = list(added) if isinstance(added, Iterable) else [added]
    for callback in new:
        check_base_class(callback, Callback, "callbacks")
        check_hooks(callback)
    kept = [old for old in present if not any(isinstance(callback, type(old)) for callback in new)]
    return sorted(
        kept + new, key=lambda one: (isinstance(one, ModelCheckpoint), isinstance(one, EarlyStopping))
    )


def make_loggers(given: Logger | Iterable[Logger] | bool | None, root_dir: str) -> list[Logger]:
    """The loggers that the `logger` argument asks for."""
    if given is None or isinstance(given, bool):
        return [] if given is False else [TensorBoardLogger(root_dir)]
    loggers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for logger in loggers:
        check_base_class(logger, Logger, "logger")
        check_overrides(logger)
    return loggers


def make_profiler(given: Profiler | str | None) -> Profiler:
    """The profiler that the `profiler` argument asks for."""
    if isinstance(given, Profiler):
        return given
    if given not in _PROFILERS:
        raise ValueError(f"profiler expected 'simple', 'pytorch' or a Profiler, received {describe(given)}.")
    return _PROFILERS[given]()


def separate_datamodule(
    datamodule: Any, loaders: dict[str, Any], fn: str
) -> tuple[DataModule | None, dict[str, Any]]:
    """An entry point's DataModule, which may have been passed as the first loader, and its loaders."""
    first = next(iter(loaders))
    if datamodule is None and hasattr(loaders[first], f"{first}_dataloader"):
        datamodule = loaders[first]
        loaders = loaders | {first: None}
    if datamodule is not None:
        check_base_class(datamodule, DataModule, "datamodule")
        check_hooks(datamodule)
        if any(loader is not None for loader in loaders.values()):
            raise ValueError(f"Trainer.{fn} received both loaders and a DataModule. Pass one or the other.")
    return datamodule, loaders
