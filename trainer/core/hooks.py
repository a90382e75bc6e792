"""The hooks that a run's module and callbacks override, found once and bound."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..profilers import Profiler
from ..state import Stage
from .callback import Callback
from .datamodule import DataModule
from .module import Module


class Hook(tuple[Callable[..., Any], ...]):
    """A hook's listeners. It is false if there are none, so that a loop can skip preparing arguments."""

    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        """Call every listener, and return what the last one did."""
        answer = None
        for listener in self:
            answer = listener(*args)
        return answer


class StageHooks(NamedTuple):
    """The hooks of one stage, in the order in which they are called."""

    model_eval: Hook
    start: Hook
    epoch_start: Hook
    batch_start: Hook
    batch_end: Hook
    reader: Hook
    """The module's `*_epoch_end(result)`."""
    epoch_end: Hook
    end: Hook
    model_train: Hook


def overrides(owner: object, name: str) -> bool:
    """Whether a Module, DataModule or Callback has its own version of a method of its base class."""
    base = next((cls for cls in (Module, DataModule, Callback) if isinstance(owner, cls)), None)
    if base is None or not hasattr(base, name):
        return False
    method = getattr(owner, name)
    if getattr(method, "is_called_by_overrides", False):  # A built-in's hook that exists only for `super()`.
        return False
    return method is not None and getattr(method, "__func__", method) is not getattr(base, name)


class Hooks:
    """Each attribute is a `Hook`, whose listeners are the callbacks and then the module.

    `setup` and `teardown` reach the DataModule first, and `on_load_checkpoint` the module.
    """

    def __init__(
        self,
        trainer: object,
        module: Module,
        datamodule: DataModule | None,
        callbacks: Sequence[Callback],
        profiler: Profiler | None,
    ) -> None:
        self._trainer, self._module, self._datamodule = trainer, module, datamodule
        self._callbacks, self._profiler = callbacks, profiler

    def __getattr__(self, name: str) -> Hook:
        """Bind a hook when it is first used. From then on it is a plain attribute."""
        if name.startswith("_") or not (hasattr(Callback, name) or hasattr(Module, name)):
            raise AttributeError(name)
        hook = Hook(self._bind(owner, name) for owner in self.owners_of(name))
        setattr(self, name, hook)
        return hook

    def owners_of(self, name: str) -> list[object]:
        """The objects that listen to a hook, in the order in which they are called."""
        owners: list[object] = [*self._callbacks, self._module]
        if name == "on_load_checkpoint":
            owners = [self._module, *self._callbacks]
        if name == "on_train_epoch_end":
            owners = [owner for owner in owners if not _hears_epoch_end_last(owner)]
        if name in ("setup", "teardown", "on_exception", "on_save_checkpoint", "on_load_checkpoint"):
            owners.insert(0, self._datamodule)
        return [owner for owner in owners if overrides(owner, name)]

    def of_stage(self, stage: Stage) -> StageHooks:
        """A stage's hooks. One that the stage does not have, such as training's `model_eval`, is empty."""
        names = {event: f"on_{stage.hook_name}_{event}" for event in StageHooks._fields}
        names["reader"] = stage.step_name.replace("step", "epoch_end")
        return StageHooks(**{event: getattr(self, name, Hook()) for event, name in names.items()})

    def last_of_epoch_end(self) -> Hook:
        """`on_train_epoch_end` of the callbacks that act on a monitor, which the module's hook may log."""
        name = "on_train_epoch_end"
        owners = [one for one in self._callbacks if _hears_epoch_end_last(one) and overrides(one, name)]
        return Hook(self._bind(owner, name) for owner in owners)

    def of_data(self, name: str) -> Hook:
        """A data hook: the DataModule's if it has one, or else the module's."""
        owners = [owner for owner in (self._datamodule, self._module) if overrides(owner, name)]
        return Hook(self._bind(owner, name) for owner in owners[:1])

    def _bind(self, owner: object, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(owner, name)
        if isinstance(owner, Callback):
            method = partial(method, self._trainer, self._module)
        return self._profiler.wrap(f"{type(owner).__name__}.{name}", method) if self._profiler else method


def _hears_epoch_end_last(owner: object) -> bool:
    return getattr(owner, "_hears_epoch_end_last", False)
