"""Translates Lightning's strategies and plugins to Treadle's, and refuses by name those that have none."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..context import RunContext
from ..distributed.communicator import Communicator
from ..distributed.strategy import Strategy
from ..optimization.manual import ManualOptimization
from .mixins import Mixin, extend, overridden

_REMEDY = "Run this program with Lightning's own Trainer."
_REFUSED_NAMES = {"deepspeed": "DeepSpeed", "tpu": "TPU (XLA)", "xla": "TPU (XLA)"}
# Treadle runs the backward pass and steps the optimizer, so a precision plugin's own way would go unused.
_PRECISION_METHODS = ("pre_backward", "backward", "post_backward", "optimizer_step")


def prepare_arguments(lightning: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse DeepSpeed and TPUs before Lightning asks the user to install them."""
    for name in ("strategy", "accelerator"):
        value = arguments.get(name)
        for word, title in _REFUSED_NAMES.items():
            if isinstance(value, str) and word in value.lower():
                raise NotImplementedError(f"Treadle does not support {title}: {name}={value!r}. {_REMEDY}")
    return arguments


def adapt(lightning: Any, strategy: Any) -> None:
    """Have a strategy hand its work to Treadle's. One that cannot stays as it is, for `check` to refuse."""
    if type(strategy) is lightning.strategies.SingleDeviceStrategy:
        extend(strategy, _OneDevice)


def check(lightning: Any, strategy: Any) -> None:
    """Raise, before a run begins, for a strategy or a plugin that Treadle would have to ignore."""
    if not isinstance(strategy, _OneDevice):
        raise NotImplementedError(
            f"Treadle does not support the strategy {type(strategy).__name__}. It translates Lightning's own "
            f"SingleDeviceStrategy, DDPStrategy and FSDPStrategy, but no custom strategy. {_REMEDY}"
        )
    plugin = strategy.precision_plugin
    built_in = next(
        cls for cls in type(plugin).__mro__ if cls.__module__.startswith(f"{lightning.__name__}.")
    )
    if names := [name for name in _PRECISION_METHODS if overridden(plugin, built_in, name)]:
        raise NotImplementedError(
            f"Treadle does not support the precision plugin {type(plugin).__name__}, since it overrides "
            f"{' and '.join(names)}. {_REMEDY}"
        )


def translate(trainer: Any) -> Strategy:
    """Treadle's strategy for the Trainer's."""
    strategy = Strategy()
    strategy.attach(trainer.strategy.root_device, Communicator(), sync_batchnorm=False)
    return strategy


def set_up(context: RunContext) -> None:
    """Hand the model to Treadle's strategy, at the start of a loop."""


class _OneDevice(Mixin):
    """Routes `manual_backward` and a `LightningOptimizer`'s `step` to the fit that is under way."""

    def _optimization(self) -> Any:
        run = getattr(getattr(self.lightning_module, "_trainer", None), "_treadle_run", None)
        return run and run.context.optimization

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimization = self._optimization()
        if not isinstance(optimization, ManualOptimization):
            return super().backward(loss, optimizer, *args, **kwargs)
        optimization.manual_backward(loss, *args, **kwargs)
        return loss.detach()

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        optimization = self._optimization()
        for fast_step in optimization.optimizer_steps if optimization else ():
            if fast_step.optimizer is not optimizer:
                continue
            if not isinstance(optimization, ManualOptimization):
                return fast_step.step(closure, **kwargs)
            is_needed = fast_step.wants_closure or getattr(closure, "__name__", "") != "do_nothing_closure"
            return optimization.step(fast_step, closure if is_needed else None, kwargs)
        return super().optimizer_step(optimizer, closure, model, **kwargs)
