"""What training and evaluation share: calling a Lightning program's steps and hooks from Treadle's loops."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..core.module import Module
from ..state import Stage
from .data import Loaders, NoneBatch
from .mixins import overridden

if TYPE_CHECKING:
    from .runs import LightningRun

Listener = Callable[..., Any]
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_BAR_SECONDS = 0.1
_UNTHROTTLED_BAR_UPDATES = 32


class Holder(Module):
    """The module that Treadle runs. It holds the LightningModule, and gets its hooks from `StageHooks`."""

    def hold(self, held: Any) -> None:
        """Called once the run has begun, since that would put hooks on the module's torchmetrics objects.

        Libraries keep such objects among their hyperparameters, and so would pickle those into checkpoints.
        """
        self.held = held
        self.automatic_optimization = held.automatic_optimization
        self.training = held.training

    def on_validation_model_zero_grad(self) -> None:
        """`EvaluationHooks` calls the LightningModule's, which Lightning does in manual mode too."""


class StageHooks:
    """The hooks that Treadle calls in one stage, which in turn call those of the Lightning program.

    Hooks that run once in an epoch go through Lightning's own functions. Those that run for each batch are
    bound ahead, and skipped where nothing overrides them.
    """

    def __init__(self, run: "LightningRun", stage: Stage, loaders: Loaders) -> None:
        self._run, self._stage, self._loaders = run, stage, loaders
        self._context = run.context
        self._trainer = trainer = run.trainer
        self._module = trainer.lightning_module
        self._lightning = trainer._lightning
        self._calls = self._lightning.trainer.call
        self._attributes = vars(self._module)  # Going through `nn.Module.__setattr__` takes microseconds.
        self._is_profiled = run.context.is_profiled
        self._has_plain_precision = type(trainer.precision_plugin) is self._lightning.plugins.Precision
        self._step_name = stage.step_name
        has_parameter = self._lightning.utilities.signature_utils.is_param_in_hook_signature
        self._takes_batch_idx = has_parameter(getattr(self._module, self._step_name), "batch_idx", min_args=2)
        self._has_batch_start = False  # Whether Treadle calls `_on_batch_start`. If not, the step does.
        self._has_run_out = False  # Whether a step that fetches its own batches has found none.
        self._bar_updates, self._bar_is_due_at = 0, 0.0
        self._bind_batch_hooks()

    def _provide(self, name: str, hook: Listener) -> None:
        """Give the holder a step or a hook, for Treadle to call."""
        vars(self._context.module)[name] = hook

    def _provide_batch_hooks(self, step: Listener, start: Listener, end: Listener) -> None:
        """A start hook costs a copy of the RNG state for each batch, so Treadle gets one only if needed."""
        prefix = f"on_{self._stage.hook_name}_batch"
        self._provide(self._step_name, step)
        self._provide(f"{prefix}_end", end)
        has_fillers = self._context.strategy.world_size > 1 and self._stage is not Stage.TRAINING
        self._has_batch_start = has_fillers or self._batch_start is not None
        if self._has_batch_start:
            self._provide(f"{prefix}_start", start)

    def _bind_batch_hooks(self) -> None:
        """Bind anew for each epoch, since a program may change `trainer.callbacks`."""
        prefix, bar = f"on_{self._stage.hook_name}_batch", self._trainer.progress_bar_callback
        built_in = self._lightning.callbacks
        is_plain = type(bar) is built_in.RichProgressBar or (
            type(bar) is built_in.TQDMProgressBar and bar.refresh_rate == 1
        )
        self._bar = bar if is_plain and not self._is_profiled else None
        self._batch_start = self._bind(f"{prefix}_start", without=self._bar)
        self._batch_end = self._bind(f"{prefix}_end", without=self._bar)

    def _bind(self, name: str, without: object = None) -> Listener | None:
        """A function that calls the overrides of a hook and returns the module's result, if there are any."""
        trainer, module, attributes = self._trainer, self._module, self._attributes
        if self._is_profiled:
            return partial(self._call, name)
        callbacks = [
            partial(getattr(callback, name), trainer, module)
            for callback in trainer.callbacks
            if hasattr(self._lightning.Callback, name)
            and callback is not without
            and overridden(callback, self._lightning.Callback, name)
        ]
        own = getattr(module, name) if overridden(module, self._lightning.LightningModule, name) else None
        if own is None and not callbacks:
            return None

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
            for callback in callbacks:
                callback(*args)
            result = None if own is None else own(*args, **kwargs)
            attributes["_current_fx_name"] = outer
            return result

        return call

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a hook of the callbacks and then of the module."""
        if hasattr(self._lightning.Callback, name):
            self._calls._call_callback_hooks(self._trainer, name, *args)
        return self._calls._call_lightning_module_hook(self._trainer, name, *args, **kwargs)

    def _call_step(self, *args: Any) -> Any:
        if self._is_profiled or not self._has_plain_precision:
            return self._calls._call_strategy_hook(self._trainer, self._step_name, *args)
        attributes = self._attributes
        outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], self._step_name
        output = getattr(self._module, self._step_name)(*args)
        attributes["_current_fx_name"] = outer
        return output

    def _call_fetching_step(self, iterator: Any) -> Any:
        """Call a step that takes `dataloader_iter`. It may let the end of that iterator end it, too."""
        self._has_run_out = False
        try:
            return self._call_step(iterator)
        except StopIteration:
            self._loaders.fetcher.done = self._has_run_out = True
            self._attributes["_current_fx_name"] = None
            return None

    def _update_bar(self, is_last: bool, *args: Any) -> None:
        """Update a built-in progress bar for the first batches, and then only ten times a second."""
        now = time.perf_counter()
        if is_last or now >= self._bar_is_due_at or self._bar_updates < _UNTHROTTLED_BAR_UPDATES:
            self._bar_updates += 1
            self._bar_is_due_at = now + _BAR_SECONDS
            getattr(self._bar, f"on_{self._stage.hook_name}_batch_end")(self._trainer, self._module, *args)

    def needs_transfer(self) -> bool:
        """Whether Lightning would do more to a batch than Treadle does, which moves it to the device."""
        base = self._lightning.core.hooks.DataHooks
        owners = (self._module, self._trainer.datamodule)
        has_hook = any(overridden(owner, base, name) for owner in owners for name in _TRANSFER_HOOKS)
        return has_hook or self._is_profiled or not self._has_plain_precision

    def transfer(self, batch: Any, loader_idx: int, as_lightning: bool) -> Any:
        """Prepare a batch for the step. With `as_lightning` that includes its way to the device."""
        if batch is NoneBatch:
            batch = None
        elif self._loaders.is_zipped:
            batch = self._loaders.nest(batch)
        if not as_lightning or self._loaders.fetcher is not None:
            return batch
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=loader_idx)
        return self._calls._call_strategy_hook(
            self._trainer, "batch_to_device", batch, dataloader_idx=loader_idx
        )

    def provide_transfer(self) -> None:
        """Make this stage's `transfer` the holder's hook, for the batch runner that is built next."""
        as_lightning = self.needs_transfer()
        hooks = {"on_before_batch_transfer": partial(self.transfer, as_lightning=as_lightning)}
        vars(self._context.module).update(hooks)
        if as_lightning:
            self._provide("transfer_batch_to_device", lambda batch, device, loader_idx: batch)
