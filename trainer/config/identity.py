"""The values of a config that make it one experiment and not another."""

import inspect
from collections.abc import Mapping

from ..checkpoint.identity import LOADER_OPTIONS, TRAINER_OPTIONS, Settings
from ..trainer import Trainer
from ..utils.rng import derive_seed
from .tree import KeyPath, Tree, dotted, scalars
from .yaml_io import read_yaml

_PART_OF_SECTION = {
    **dict.fromkeys(("model", "optimizer", "lr_scheduler"), "model config"),
    **dict.fromkeys(("data", "trainer"), "other config"),
}
# Built-in callbacks that only report, save or stop. Adding or changing one leaves the weights as they are.
_PASSIVE_CALLBACKS = (
    *("ModelCheckpoint", "EarlyStopping", "Timer", "TerminateOnNaN", "ProgressBar", "ModelSummary"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "PredictionWriter"),
)
_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}


def experiment_settings(text: str, resolved: Tree | None) -> Settings:
    """The settings in a saved config, by part and dotted key.

    A number that `text` takes from the environment is looked up in `resolved`, since a sweep may set it
    there. Only its digest is kept. A string from there is passed over: it is a path or a secret.
    """
    written = {path: scalar.value for path, scalar in scalars(read_yaml(text, "the saved config"))}
    now = {} if resolved is None else {dotted(path): scalar.value for path, scalar in scalars(resolved)}
    callbacks = _active_callbacks(written)
    settings: Settings = {part: {} for part in _PART_OF_SECTION.values()}
    for path, value in written.items():
        if path[0] not in _PART_OF_SECTION or _cannot_change_result(path, value):
            continue
        shown, actual = repr(value), now.get(dotted(path))
        if isinstance(value, str) and isinstance(actual, int | float):
            shown += f" (digest {derive_seed(actual) % 2**32:08x})"
        if path[:2] == ("trainer", "callbacks"):
            if (callback := _callback_of(path)) not in callbacks:
                continue
            path = (*path[:2], callbacks.index(callback), *path[len(callback) :])
        settings[_PART_OF_SECTION[str(path[0])]][dotted(path)] = shown
    return settings


def _cannot_change_result(path: KeyPath, value: object) -> bool:
    """An argument of the Trainer at its default does not count, so that a later version may add one."""
    if path[0] == "trainer" and len(path) > 1:
        return path[1] in TRAINER_OPTIONS or (len(path) == 2 and value == _DEFAULTS.get(str(path[1])))
    return path[-1] in LOADER_OPTIONS


def _active_callbacks(written: Mapping[KeyPath, object]) -> list[KeyPath]:
    """The key of each callback that may change the result."""
    return [
        _callback_of(path)
        for path, value in written.items()
        if path[:2] == ("trainer", "callbacks")
        and path == (*_callback_of(path), "class_path")
        and not (str(value).startswith("treadle.") and str(value).endswith(_PASSIVE_CALLBACKS))
    ]


def _callback_of(path: KeyPath) -> KeyPath:
    """The part of a key that names one callback: the list's item, or the section if it is not a list."""
    return path[:3] if len(path) > 2 and isinstance(path[2], int) else path[:2]
