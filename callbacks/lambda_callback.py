"""A callback made of plain functions."""

from collections.abc import Callable
from typing import Any

from treadle.core.callback import Callback
from treadle.utils.messages import describe, did_you_mean

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]


class LambdaCallback(Callback):
    """Takes hooks as keyword arguments. Each function receives what the hook does, without `self`.

    Example:
        >>> greet = LambdaCallback(on_train_start=lambda trainer, module: print("Training"))
    """

    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, function in hooks.items():
            if name not in _HOOKS:
                raise TypeError(
                    f"LambdaCallback received {name!r}, which is no hook.{did_you_mean(name, _HOOKS)}"
                )
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise TypeError(
                    f"LambdaCallback expected a function for {name}, received {describe(function)}."
                )
