"""Translates Lightning's strategies and plugins to Treadle's, and refuses by name those that have none.

Lightning's strategy object stays, to start the ranks and to answer the program's questions. A mixin hands
its work on the model and the gradients to Treadle's.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from ..distributed.communicator import Communicator, DistributedCommunicator
from ..distributed.ddp import DDPStrategy
from ..distributed.environment import RankInfo
from ..distributed.strategy import Strategy
from ..optimization.manual import ManualOptimization
from ..utils.torch_private import is_step_plain
from .mixins import Mixin, extend, overridden

_REFUSED_NAMES = {"deepspeed": "DeepSpeed", "tpu": "TPUs (XLA)", "xla": "TPUs (XLA)"}
# Treadle runs the backward pass and steps the optimizer, so a precision plugin's own way would go unused.
_PRECISION_METHODS = ("pre_backward", "backward", "post_backward", "optimizer_step")


def refuse(what: str) -> NoReturn:
    """Raise the error for something of Lightning's that Treadle would otherwise have to ignore."""
    raise NotImplementedError(
        f"Treadle does not support {what}. Leave it out, or use Lightning's own Trainer."
    )


def prepare_arguments(lightning: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse DeepSpeed and TPUs before Lightning asks to install them, and let FSDP run on the CPU too."""
    for name in ("strategy", "accelerator"):
        for word, title in _REFUSED_NAMES.items():
            if isinstance(arguments.get(name), str) and word in arguments[name].lower():
                refuse(f"{title}, which {name}={arguments[name]!r} asks for")
    strategy, built_in = arguments.get("strategy"), lightning.strategies
    if strategy in built_in.FSDPStrategy.get_registered_strategies():
        strategy = built_in.StrategyRegistry.get(strategy)
    if type(strategy) is not built_in.FSDPStrategy:
        return arguments
    from .fsdp import Sharded  # torch's FSDP is slow to import.

    extend(strategy, Sharded)
    return arguments | {"strategy": strategy}


def adapt(lightning: Any, strategy: Any) -> None:
    """Have a strategy hand its work to Treadle's. One that cannot stays as it is, for `check` to refuse."""
    if type(strategy) is lightning.strategies.SingleDeviceStrategy:
        extend(strategy, OneDevice)
    elif type(strategy) is lightning.strategies.DDPStrategy:
        extend(strategy, Replicated)


def check(lightning: Any, strategy: Any) -> None:
    """Raise, before any rank starts, for a strategy, an option or a plugin that cannot be translated."""
    if not isinstance(strategy, OneDevice):
        refuse(
            f"the strategy {type(strategy).__name__}, only SingleDeviceStrategy, DDPStrategy and FSDPStrategy"
        )
    if options := strategy.unsupported_options():
        refuse(f"{type(strategy).__name__}'s {' and '.join(options)}")
    plugin = strategy.precision_plugin
    built_in = next(
        cls for cls in type(plugin).__mro__ if cls.__module__.startswith(f"{lightning.__name__}.")
    )
    if names := [name for name in _PRECISION_METHODS if overridden(plugin, built_in, name)]:
        refuse(f"the precision plugin {type(plugin).__name__}, since it overrides {' and '.join(names)}")


class OneDevice(Mixin):
    """Routes `manual_backward` and a `LightningOptimizer`'s `step` to the fit that is under way."""

    def unsupported_options(self) -> list[str]:
        """The names of the options that were given, and that Treadle's strategy lacks."""
        return []

    def translate(self) -> Strategy:
        """Treadle's strategy for one loop."""
        strategy = Strategy()
        strategy.attach(self.root_device, Communicator(), sync_batchnorm=False)
        return strategy

    @property
    def _context(self) -> Any:
        """The context of the loop that is under way, if there is one."""
        run = getattr(getattr(self.lightning_module, "_trainer", None), "_treadle_run", None)
        return run and run.context

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """What `manual_backward` calls."""
        optimization = self._context and self._context.optimization
        if not isinstance(optimization, ManualOptimization):
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        optimization.manual_backward(closure_loss, *args, **kwargs)
        return closure_loss.detach()

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        """What `LightningOptimizer.step` calls, with a closure that does nothing if it was given none."""
        optimization = self._context and self._context.optimization
        steps = optimization.optimizer_steps if optimization else ()
        fast_step = next((one for one in steps if one.optimizer is optimizer), None)
        if fast_step is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        if not isinstance(optimization, ManualOptimization):
            return fast_step.step(closure, **kwargs)
        # A patched `step` gets what Lightning passes.
        fast_step.wants_closure |= not is_step_plain(optimizer)
        is_needed = fast_step.wants_closure or getattr(closure, "__name__", "") != "do_nothing_closure"
        return optimization.step(fast_step, closure if is_needed else None, kwargs)


class SeveralRanks(OneDevice):
    """Within a loop the collectives are Treadle's, which also work while a rank has run out of data."""

    def _attach(self, strategy: Strategy, mesh: Any = None) -> Strategy:
        """Attach a strategy to the process group that Lightning has made."""
        rank_info = RankInfo(self.global_rank, self.world_size, self.local_rank, self.num_processes)
        communicator = DistributedCommunicator(rank_info, self.root_device, dist.get_backend(), mesh)
        # Lightning converts the batch norm layers itself.
        strategy.attach(self.root_device, communicator, sync_batchnorm=False)
        return strategy

    @property
    def _collectives(self) -> Any:
        context = self._context
        return context.strategy if context and self.world_size > 1 else super()

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks."""
        self._collectives.barrier(name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return the object that rank `src` passed."""
        return self._collectives.broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack a tensor over the ranks."""
        return self._collectives.all_gather(tensor, None if group is dist.group.WORLD else group, sync_grads)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduce a tensor over the ranks."""
        return self._collectives.reduce(tensor, None if group is dist.group.WORLD else group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> Any:
        """Whether all ranks decide so, or with `all=False` any. Ranks that have no batch do not count."""
        if not self._context:
            return super().reduce_boolean_decision(decision, all)
        decisions = self._context.strategy.gather_objects(bool(decision))
        return False not in decisions if all else True in decisions


class Replicated(SeveralRanks):
    """Lightning's `DDPStrategy`."""

    def unsupported_options(self) -> list[str]:
        """See `OneDevice`."""
        unknown = self._ddp_kwargs.keys() - {option.name for option in fields(DDPStrategy)}
        return sorted(unknown) + ["model_averaging_period"] * (self._model_averaging_period is not None)

    def translate(self) -> Strategy:
        """See `OneDevice`."""
        if self.world_size == 1:
            return super().translate()
        hooks = {
            f"ddp_comm_{name}": getattr(self, f"_ddp_comm_{name}") for name in ("hook", "state", "wrapper")
        }
        options = {name: value for name, value in self._ddp_kwargs.items() if value is not None}
        return self._attach(DDPStrategy(**hooks, **options))

    def configure_ddp(self) -> None:
        """Leave the module unwrapped, since Treadle's strategy averages the gradients."""
