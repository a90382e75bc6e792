"""Finds the hooks that a run's module and callbacks override, and binds them once for the loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..profilers import Profiler
from ..state import Stage
from .callback import Callback
from .datamodule import DataModule
from .module import Module


class Hook(tuple[Callable[..., Any], ...]):
    """The bound overrides of one hook. An empty one is false, so a loop can skip preparing arguments."""

    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        """Call every override in order, and return the last one's result."""
        result = None
        for listener in self:
            result = listener(*args)
        return result


class StageHooks(NamedTuple):
    """The hooks of one stage, in the order in which they are called."""

    model_eval: Hook
    start: Hook
    epoch_start: Hook
    batch_start: Hook
    batch_end: Hook
    reader: Hook
    """The module's hook that reads the epoch's outputs, such as `validation_epoch_end(result)`."""
    epoch_end: Hook
    end: Hook
    model_train: Hook


def base_class_of(owner: object) -> type | None:
    """Which of Module, DataModule and Callback `owner` is an instance of, if any."""
    for base in (Module, DataModule, Callback):
        if isinstance(owner, base):
            return base
    return None


def overrides(owner: object, name: str) -> bool:
    """Whether a Module, DataModule or Callback has its own version of a method of its base class."""
    base = base_class_of(owner)
    if base is None or not hasattr(base, name):
        return False
    method = getattr(owner, name)
    if getattr(method, "is_called_by_overrides", False):  # See `callback.called_by_overrides`.
        return False
    return method is not None and getattr(method, "__func__", method) is not getattr(base, name)


class Hooks:
    """A run's hooks. Each attribute, such as `hooks.on_fit_start`, is the `Hook` of that name.

    A hook calls the callbacks and then the module. The exceptions to that order are in `owners_of`.
    """

    def __init__(
        self,
        trainer: object,
        module: Module,
        datamodule: DataModule | None,
        callbacks: Sequence[Callback],
        profiler: Profiler | None,
    ) -> None:
        self._trainer = trainer
        self._module = module
        self._datamodule = datamodule
        self._callbacks = callbacks
        self._profiler = profiler

    def __getattr__(self, name: str) -> Hook:
        """Bind a hook when it is first used. From then on it is a plain attribute."""
        if name.startswith("_") or not (hasattr(Callback, name) or hasattr(Module, name)):
            raise AttributeError(name)
        hook = Hook(self._bind(owner, name) for owner in self.owners_of(name))
        setattr(self, name, hook)
        return hook

    def call_first(self, name: str, listener: Callable[..., Any]) -> None:
        """Add one of Treadle's own functions to a hook, ahead of the user's overrides."""
        setattr(self, name, Hook([listener, *getattr(self, name)]))

    def owners_of(self, name: str) -> list[object]:
        """The objects that override a hook, in the order in which they are called."""
        owners: list[object] = [*self._callbacks, self._module]
        if name == "on_load_checkpoint":
            owners = [self._module, *self._callbacks]
        if name == "on_train_epoch_end":
            owners = [owner for owner in owners if not _runs_after_module(owner)]
        if name in ("setup", "teardown", "on_exception", "on_save_checkpoint", "on_load_checkpoint"):
            owners.insert(0, self._datamodule)
        return [owner for owner in owners if overrides(owner, name)]

    def for_stage(self, stage: Stage) -> StageHooks:
        """A stage's hooks. One that the stage does not have, such as training's `model_eval`, is empty."""
        names = {event: f"on_{stage.hook_name}_{event}" for event in StageHooks._fields}
        names["reader"] = stage.step_name.replace("step", "epoch_end")
        return StageHooks(**{event: getattr(self, name, Hook()) for event, name in names.items()})

    def late_train_epoch_end(self) -> Hook:
        """The `on_train_epoch_end` of callbacks that monitor a metric, such as `EarlyStopping`.

        They run after the module's hook, because that may log the metric.
        """
        name = "on_train_epoch_end"
        owners = [one for one in self._callbacks if _runs_after_module(one) and overrides(one, name)]
        return Hook(self._bind(owner, name) for owner in owners)

    def data_hook(self, name: str) -> Hook:
        """A loader or batch transfer hook: the DataModule's if it overrides it, or else the module's."""
        owners = [owner for owner in (self._datamodule, self._module) if overrides(owner, name)]
        return Hook(self._bind(owner, name) for owner in owners[:1])

    def _bind(self, owner: object, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(owner, name)
        if isinstance(owner, Callback):
            method = partial(method, self._trainer, self._module)
        return self._profiler.wrap(f"{type(owner).__name__}.{name}", method) if self._profiler else method


def _runs_after_module(owner: object) -> bool:
    return getattr(owner, "_epoch_end_runs_last", False)
