"""Running averages of the weights: SWA and EMA."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, takewhile
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from treadle.checkpoint.storage.placeholders import call_load_hook
from treadle.checkpoint.storage.training_weights import TRAINING_KEY, training_weights
from treadle.core.callback import Callback
from treadle.state import TrainerFn
from treadle.utils.copying import deep_copy
from treadle.utils.errors import bad_input

if TYPE_CHECKING:
    from treadle import Module, Trainer


class WeightAveraging(Callback):
    """Keeps an average of the weights: by default the plain mean over all updates (SWA).

    Validation runs on the average, a checkpoint's `state_dict` holds it, and so does the module after
    `fit`. Training always goes on from the weights that the optimizer left, which a checkpoint holds
    as `current_model_state`. Until the first average is taken, those serve for everything.

    A subclass that overrides `on_train_batch_end`, `on_train_epoch_end`, `on_validation_epoch_start` or
    `on_train_end` takes over what Lightning's class does there: it happens when the override calls `super()`.

    Args:
        device: Where the average is kept. The default is beside each weight.
        use_buffers: Average buffers too, such as batch norm's statistics. Otherwise they are copied,
            as buffers that hold integers or infinities always are.
        avg_fn: `(average, current, number averaged) -> average`, as for torch's `AveragedModel`.
        multi_avg_fn: The same for lists of tensors, in place, such as `get_ema_multi_avg_fn(0.99)`.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "_swap_models": "Override on_validation_epoch_start and on_validation_epoch_end",
        "_average_model": "Pass avg_fn or multi_avg_fn, or override should_update",
        "_kwargs": "Set avg_fn or multi_avg_fn",
        "_device": "Set device",
        "_use_buffers": "Set use_buffers",
    }

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
    ) -> None:
        if avg_fn and multi_avg_fn:
            raise ValueError("WeightAveraging received both avg_fn and multi_avg_fn. Give one of them.")
        self.device = device
        self.use_buffers = use_buffers
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.n_averaged = 0
        self._average: dict[str, Tensor] = {}
        self._copied: set[str] = set()
        self._training_weights_backup: dict[str, Tensor] = {}  # Filled while the module holds the average.
        self._seen: set[str] = set()  # The module's tensors when the average was last matched to them.
        self._is_matched = True  # False from a load until the module has its loaded shapes and device.
        self._first_step = self._latest_update_step = 0
        self._latest_update_epoch = -1
        self._module: nn.Module | None = None
        self._twin: _AverageModel | None = None

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to add the current weights to the average.

        It is called after each update with `step_idx`, and after each epoch with `epoch_idx`.
        """
        return step_idx is not None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """A new run begins a new average. A further `fit` returns to the training weights."""
        if stage != TrainerFn.FITTING:
            return
        self._module, self._twin = pl_module, None
        self._first_step = self._latest_update_step = trainer.global_step
        if trainer.global_step == 0:
            self._forget()
        self._forget_if_replaced(pl_module)
        self._use_training_weights(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Refuse sharded weights before any training."""
        _refuse_shards(pl_module)

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Update the average if `should_update` says so, before any callback can save a checkpoint."""
        if not self._overrides("on_train_batch_end"):
            self._after_step(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """The same for a subclass that overrides this hook and calls `super()`."""
        self._after_step(trainer, pl_module)

    on_train_batch_end.is_called_by_overrides = True  # type: ignore[attr-defined]

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Update the average after a whole epoch, if `should_update` says so."""
        if not trainer.validating and not self._overrides("on_train_epoch_end"):
            self._after_epoch(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """The same for a subclass that overrides this hook and calls `super()`."""
        self._after_epoch(trainer, pl_module)

    on_train_epoch_end.is_called_by_overrides = True  # type: ignore[attr-defined]

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Validate the average, from the first hook of the validation on."""
        if trainer.state.fn is TrainerFn.FITTING and not self._overrides("on_validation_epoch_start"):
            self._use_average(pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """The same for a subclass that overrides this hook or `on_validation_start`."""
        if trainer.state.fn is TrainerFn.FITTING:
            self._use_average(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """As `on_validation_end`, for a subclass that overrides either hook."""
        is_overridden = self._overrides("on_validation_epoch_end") or self._overrides("on_validation_end")
        if trainer.state.fn is TrainerFn.FITTING and is_overridden:
            self._use_training_weights(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Return to the training weights."""
        if trainer.state.fn is TrainerFn.FITTING:
            self._use_training_weights(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the average in the module."""
        self._copy_average_to_current(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """The same after a resume with nothing left to do, which has no `on_train_end`."""
        if trainer.global_step == self._first_step and self._average and not self._training_weights_backup:
            self.on_train_end(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Make the average the checkpoint's `state_dict`, and add the training weights."""
        self._forget_if_replaced(pl_module)
        if not self._average:
            return
        state = checkpoint["state_dict"]
        if "optimizer_states" in checkpoint:
            training = checkpoint[TRAINING_KEY] = copy.copy(state)  # With its `_metadata`.
            training.update(_for_each_alias(self._training_weights_backup, pl_module, state))
            checkpoint["averaging_state"] = {"n_averaged": self.n_averaged, "copied": sorted(self._copied)}
        state.update(_for_each_alias(self._average, pl_module, state))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Take both sets of weights. The module receives the training weights in a fit, else the average."""
        self._forget()
        self._first_step = self._latest_update_step = checkpoint.get("global_step", 0)
        if "averaging_state" not in checkpoint:
            return
        training = training_weights(checkpoint, partial(self._run_earlier_hooks, trainer, pl_module))
        self._average = _clones(checkpoint["state_dict"])
        self.n_averaged = int(checkpoint["averaging_state"]["n_averaged"])
        self._copied = set(checkpoint["averaging_state"].get("copied", ()))
        self._is_matched = False
        if trainer.state.fn is TrainerFn.FITTING:
            checkpoint["state_dict"] = training
        else:
            self._training_weights_backup = _clones(training)

    def _run_earlier_hooks(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Run each `on_load_checkpoint` that comes before this callback's."""
        hooks: list[Any] = [
            owner.on_load_checkpoint for owner in (trainer.datamodule, pl_module) if owner is not None
        ]
        for callback in takewhile(lambda other: other is not self, trainer.callbacks):
            hooks.append(partial(callback.on_load_checkpoint, trainer, pl_module))
        for hook in hooks:
            call_load_hook(hook, checkpoint, trainer.ckpt_path)

    @property
    def _average_model(self) -> _AverageModel | None:
        """For subclasses: a copy of the module that holds the average, or `None` before the first `fit`."""
        if self._module is None:
            return None
        self._match(self._module)
        weights = _tensors(self._module)
        if self._twin is None or _tensors(self._twin.module).keys() != weights.keys():
            self._twin = _AverageModel(deep_copy(self._module), self._update)
        for name, tensor in _tensors(self._twin.module).items():
            if not nn.parameter.is_lazy(tensor):
                tensor.data = (
                    self._average.get(name, weights[name])
                    .detach()
                    .to(weights[name], copy=name not in self._average)
                )
        self._twin.n_averaged = torch.tensor(self.n_averaged)
        return self._twin

    @property
    def _swap_models(self) -> Callable[[nn.Module], None]:
        """For subclasses to call, not to override: exchanges the module's weights and the average."""
        return self._use_training_weights if self._training_weights_backup else self._use_average

    def _copy_average_to_current(self, pl_module: Module) -> None:
        self._use_average(pl_module)

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(WeightAveraging, hook)

    def _after_step(self, trainer: Trainer, module: nn.Module) -> None:
        if trainer.global_step != self._latest_update_step and self.should_update(
            step_idx=trainer.global_step - 1
        ):
            self._update(module)
            self._latest_update_step = trainer.global_step

    def _after_epoch(self, trainer: Trainer, module: nn.Module) -> None:
        if trainer.current_epoch > self._latest_update_epoch and self.should_update(
            epoch_idx=trainer.current_epoch
        ):
            self._update(module)
            self._latest_update_epoch = trainer.current_epoch

    def _is_averaged(self, tensor: Tensor) -> bool:
        return (tensor.is_floating_point() or tensor.is_complex()) and (
            isinstance(tensor, nn.Parameter) or (self.use_buffers and bool(tensor.isfinite().all()))
        )

    def _forget(self) -> None:
        self.n_averaged, self._latest_update_epoch = 0, -1
        self._average, self._training_weights_backup, self._copied, self._seen = {}, {}, set(), set()

    def _match(self, module: nn.Module) -> None:
        """Drop the parts of a loaded average that the module lacks.

        This runs after the weights are loaded, since only then do lazy layers have their shapes.
        """
        if self._is_matched:
            return
        self._is_matched, tensors = True, _tensors(module)
        loaded, self._average = self._average, {}
        for name, tensor in tensors.items():
            if name in loaded and not nn.parameter.is_lazy(tensor) and loaded[name].shape == tensor.shape:
                self._add(name, tensor, loaded[name])
        self._training_weights_backup = {
            name: one for name, one in self._training_weights_backup.items() if name in self._average
        }

    def _forget_if_replaced(self, module: nn.Module) -> None:
        """Start the average anew if the user has replaced the averaged weights in the module."""
        self._match(module)
        for name, tensor in _tensors(module).items():
            if name in self._training_weights_backup and isinstance(tensor, nn.Parameter):
                average = self._average[name].to(tensor)
                if not torch.allclose(tensor, average, rtol=0, atol=0, equal_nan=True):
                    self._forget()

    def _add_new(self, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Begin the average of each tensor that has none: all at first, later a new or lazy layer's."""
        _refuse_shards(module)
        saved = {_plain(name) for name in module.state_dict()}  # A buffer that is not saved is a cache.
        self._seen = {name for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
        for name, tensor in tensors.items():
            if name in self._seen and name in saved and name not in self._average:
                self._add(name, tensor, tensor)

    def _add(self, name: str, tensor: Tensor, value: Tensor) -> None:
        """Make a copy of `value` the average of the module's `tensor`."""
        if name not in self._copied and self._is_averaged(tensor):
            # In 16 bits, the small steps of an average would be rounded away.
            dtype = torch.promote_types(tensor.dtype, torch.float32)
        else:
            dtype = tensor.dtype
            self._copied.add(name)
        self._average[name] = value.to(self._device_for(tensor), dtype, copy=True)

    def _device_for(self, tensor: Tensor) -> torch.device:
        return tensor.device if self.device is None else torch.device(self.device)

    @torch.no_grad()
    def _update(self, module: nn.Module) -> None:
        self._match(module)
        tensors = _tensors(module)
        for averages, currents in self._pairs(tensors):
            count = torch.tensor(self.n_averaged)  # On the host, so that reading it stalls nothing.
            if self.avg_fn is None:
                (self.multi_avg_fn or swa_utils.get_swa_multi_avg_fn())(averages, currents, count)
            else:
                for average, current in zip(averages, currents, strict=True):
                    average.copy_(self.avg_fn(average, current, count))
        if tensors.keys() != self._seen:
            self._add_new(module, tensors)
        self.n_averaged += 1

    def _pairs(self, tensors: dict[str, Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Copy what is not averaged, and list the rest by device and type, as torch's kernels need."""
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for name, average in self._average.items():
            if self.device is None and average.device != tensors[name].device:  # The module has moved.
                average = self._average[name] = average.to(tensors[name].device)
            if name in self._copied:
                average.copy_(tensors[name])
            else:
                averages, currents = groups[average.device, average.dtype]
                averages.append(average)
                currents.append(tensors[name].to(average))
        return list(groups.values())

    @torch.no_grad()
    def _use_average(self, module: nn.Module) -> None:
        self._match(module)
        if not self._training_weights_backup:
            tensors = _tensors(module)
            self._training_weights_backup = {
                name: tensors[name].to("cpu", copy=True) for name in self._average
            }
            for name, average in self._average.items():
                tensors[name].copy_(average)

    @torch.no_grad()
    def _use_training_weights(self, module: nn.Module) -> None:
        tensors = _tensors(module)
        for name, weights in self._training_weights_backup.items():
            tensors[name].copy_(weights)
        self._training_weights_backup = {}


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average of the weights.

    Args:
        device: Where the average is kept. The default is beside each weight.
        use_buffers: Average buffers too.
        decay: The share of the old average in the new.
        update_every_n_steps: Take in the weights after every so many updates; 0 for never.
        update_starting_at_step: The index of the first update to take in.
        update_starting_at_epoch: From this epoch on, take in the weights after each epoch as well.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMAWeightAveraging expected a decay from 0 to 1, received {decay!r}.")
        super().__init__(device, use_buffers, multi_avg_fn=self._decay)
        self.decay = decay
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Follow the constructor's schedule."""
        if step_idx is not None:
            every = self.update_every_n_steps
            return every > 0 and step_idx % every == 0 and step_idx >= (self.update_starting_at_step or 0)
        first = self.update_starting_at_epoch
        return epoch_idx is not None and first is not None and epoch_idx >= first

    def _decay(self, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
        """Apply the moving average. It is a method because torch's own closure cannot be pickled."""
        swa_utils.get_ema_multi_avg_fn(self.decay)(averages, currents, count)


class _AverageModel(nn.Module):
    """What a subclass finds in `_average_model`: the part of torch's `AveragedModel` that subclasses use."""

    def __init__(self, module: nn.Module, update: Callable[[nn.Module], None]) -> None:
        super().__init__()
        self.module = module
        self.update_parameters = update
        self.n_averaged = torch.tensor(0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _refuse_shards(module: nn.Module) -> None:
    if any(hasattr(parameter, "device_mesh") for parameter in module.parameters()):
        raise bad_input(ValueError("WeightAveraging cannot average sharded weights. Use strategy='ddp'."))


def _clones(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return {name: value.clone() for name, value in tensors.items() if not nn.parameter.is_lazy(value)}


def _plain(name: str) -> str:
    """The name as a checkpoint has it, without the prefix of `torch.compile`."""
    return name.replace("_orig_mod.", "")


def _tensors(module: nn.Module, *, aliases: bool = False) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=not aliases)
    buffers = module.named_buffers(remove_duplicate=not aliases)
    return {_plain(name): tensor for name, tensor in chain(parameters, buffers)}


def _for_each_alias(values: dict[str, Tensor], module: nn.Module, state: dict[str, Any]) -> dict[str, Tensor]:
    """Key `values` by the names in `state`, where a tied weight has several names."""
    tensors = _tensors(module, aliases=True)
    by_tensor = {id(tensors[name]): value for name, value in values.items()}
    return {name: by_tensor[id(t)] for name, t in tensors.items() if id(t) in by_tensor and name in state}
