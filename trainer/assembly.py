"""From the Trainer's arguments to its callbacks, loggers and profiler, and from `ckpt_path` to a file."""

import os
from collections.abc import Iterable, Sequence

from treadle.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, ProgressBar
from treadle.loggers import Logger, TensorBoardLogger

from .callback import Callback
from .notices import describe, notice
from .porting import check_base_class, check_hooks
from .profilers import Profiler, PyTorchProfiler, SimpleProfiler
from .run import Equipment
from .settings import check_flag
from .storage import files
from .storage.reading import LAST, find_last, read_checkpoint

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
    """The user's callbacks, and each default one that is enabled and has no stand-in among them."""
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
    new = list(added) if isinstance(added, Iterable) else [] if added is None else [added]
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
    return loggers


def make_profiler(given: Profiler | str | None) -> Profiler:
    """The profiler that the `profiler` argument asks for."""
    if isinstance(given, Profiler):
        return given
    if given not in _PROFILERS:
        raise ValueError(f"profiler expected 'simple', 'pytorch' or a Profiler, received {describe(given)}.")
    return _PROFILERS[given]()


def find_checkpoint(ckpt_path: files.PathLike, equipment: Equipment, is_fit: bool) -> str | None:
    """The file that `ckpt_path` means, or `None` if a fit is to start afresh."""
    if ckpt_path not in ("last", "best"):
        return os.fspath(ckpt_path)
    savers = [callback for callback in equipment.callbacks if isinstance(callback, ModelCheckpoint)]
    if ckpt_path == "best" and savers and savers[0].best_model_path:
        return savers[0].best_model_path
    folders = [saver.dirpath for saver in savers if saver.dirpath]
    folders = folders or [
        equipment.root_dir,
        *filter(None, (logger.root_dir for logger in equipment.loggers)),
    ]
    last = find_last(folders)
    if last is None and ckpt_path == "last" and is_fit:
        notice(f"There is no {LAST} under {folders[0]}, so training starts afresh.")
        return None
    found = _best_beside(last, savers) if last and ckpt_path == "best" else last
    if found is None:
        raise FileNotFoundError(
            f'ckpt_path="{ckpt_path}" found no checkpoint under {folders[0]}. Fit first, or give a path.'
        )
    return found


def _best_beside(last: str, savers: list[ModelCheckpoint]) -> str | None:
    """The best file of the run that wrote `last`, whose folder may have moved since."""
    states = read_checkpoint(last, map_location="meta").get("callbacks", {})
    keys = [saver.state_key for saver in savers[:1] if saver.state_key in states] or list(states)
    for state in (states[key] for key in keys if states[key].get("best_model_path")):
        moved = os.path.dirname(last) + state["best_model_path"].removeprefix(state["dirpath"])
        return next(filter(files.exists, (moved, state["best_model_path"])), None)
    return None
