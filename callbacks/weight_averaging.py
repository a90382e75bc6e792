"""Running averages of the weights: SWA and EMA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from treadle.callback import Callback
from treadle.state import Entry

if TYPE_CHECKING:
    from treadle import Module, Trainer


class WeightAveraging(Callback):
    """Keeps an average of the weights: by default the plain mean over all updates (SWA).

    Validation runs on the average, a checkpoint's `state_dict` holds it, and so does the module after
    `fit`. Training always goes on from the weights that the optimizer left, which a checkpoint holds
    as `current_model_state`. Until the first average is taken, those serve for everything.

    Args:
        device: Where the average is kept. The default is beside each weight.
        use_buffers: Average buffers too, such as batch norm's statistics. Otherwise they are copied,
            as buffers that hold integers or infinities always are.
        avg_fn: `(average, current, number averaged) -> average`, as for torch's `AveragedModel`.
        multi_avg_fn: The same for lists of tensors, in place, such as `get_ema_multi_avg_fn(0.99)`.
    """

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
        self._set_aside: dict[str, Tensor] = {}  # The training weights, while the module holds the average.

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to take in the weights now. Asked after each update and each epoch, with its index."""
        return step_idx is not None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """A new run begins a new average."""
        if stage == Entry.FITTING and trainer.global_step == 0:
            self._forget()

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Return to the training weights, after a resume or an earlier `fit`."""
        if any(hasattr(parameter, "device_mesh") for parameter in pl_module.parameters()):
            raise ValueError("WeightAveraging cannot average sharded weights. Use strategy='ddp'.")
        self._forget_if_replaced(pl_module)
        self._use_training_weights(pl_module)

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Take in the weights, if `should_update` says so."""
        if self.should_update(step_idx=trainer.global_step - 1):
            self._update(pl_module)

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Take in the weights after a whole epoch, if `should_update` says so."""
        if not trainer.validating and self.should_update(epoch_idx=trainer.current_epoch):
            self._update(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Validate the average."""
        if trainer.state.fn is Entry.FITTING:
            self._use_average(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Return to the training weights."""
        if trainer.state.fn is Entry.FITTING:
            self._use_training_weights(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the average in the module."""
        self._use_average(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """The same after a resume with nothing left to do, which has no `on_train_end`."""
        self._use_average(pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Make the average the checkpoint's `state_dict`, and add the training weights."""
        self._forget_if_replaced(pl_module)
        if not self._average:
            return
        state = checkpoint["state_dict"]
        if "optimizer_states" in checkpoint:
            checkpoint["current_model_state"] = state | _for_each_alias(self._set_aside, pl_module, state)
            checkpoint["averaging_state"] = {"n_averaged": self.n_averaged, "copied": sorted(self._copied)}
        state.update(_for_each_alias(self._average, pl_module, state))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Take both sets of weights. The module itself receives the average, as its `state_dict`."""
        self._forget()
        if "averaging_state" in checkpoint:
            names = [name for name in _tensors(pl_module) if name in checkpoint["state_dict"]]
            self._average = {name: checkpoint["state_dict"][name].clone() for name in names}
            self._set_aside = {name: checkpoint["current_model_state"][name].clone() for name in names}
            self.n_averaged = int(checkpoint["averaging_state"]["n_averaged"])
            self._copied = set(checkpoint["averaging_state"].get("copied", self._uncounted(pl_module, names)))

    def _uncounted(self, module: nn.Module, names: list[str]) -> list[str]:
        """What is copied and not averaged, which Lightning's files do not list."""
        tensors = _tensors(module)
        return [name for name in names if not self._is_averaged(tensors[name])]

    def _is_averaged(self, tensor: Tensor) -> bool:
        return (tensor.is_floating_point() or tensor.is_complex()) and (
            isinstance(tensor, nn.Parameter) or (self.use_buffers and bool(tensor.isfinite().all()))
        )

    def _forget(self) -> None:
        self.n_averaged, self._average, self._copied, self._set_aside = 0, {}, set(), {}

    def _forget_if_replaced(self, module: nn.Module) -> None:
        """Weights that the user has put in place of the average stand, and the average starts anew."""
        for name, tensor in _tensors(module).items():
            if name in self._set_aside and isinstance(tensor, nn.Parameter):
                average = self._average[name].to(tensor)
                if not torch.allclose(tensor, average, rtol=0, atol=0, equal_nan=True):
                    self._forget()

    def _begin(self, module: nn.Module) -> None:
        saved = {_plain(name) for name in module.state_dict()}  # A buffer that is not saved is a cache.
        for name, tensor in _tensors(module).items():
            if name not in saved:
                continue
            if self._is_averaged(tensor):
                # In 16 bits, the small steps of an average would be rounded away.
                dtype = torch.promote_types(tensor.dtype, torch.float32)
            else:
                dtype = tensor.dtype
                self._copied.add(name)
            self._average[name] = tensor.to(self._place(tensor), dtype, copy=True)

    def _place(self, tensor: Tensor) -> torch.device:
        return tensor.device if self.device is None else torch.device(self.device)

    @torch.no_grad()
    def _update(self, module: nn.Module) -> None:
        if not self._average:
            self._begin(module)
        else:
            for averages, currents in self._pairs(_tensors(module)):
                count = torch.tensor(self.n_averaged)  # On the host, so that reading it stalls nothing.
                if self.avg_fn is None:
                    (self.multi_avg_fn or swa_utils.get_swa_multi_avg_fn())(averages, currents, count)
                else:
                    for average, current in zip(averages, currents, strict=True):
                        average.copy_(self.avg_fn(average, current, count))
        self.n_averaged += 1

    def _pairs(self, tensors: dict[str, Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Copy what is not averaged, and list the rest by device and type, as torch's kernels need."""
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for name, average in self._average.items():
            if name in self._copied:
                average.copy_(tensors[name])
            else:
                averages, currents = groups[average.device, average.dtype]
                averages.append(average)
                currents.append(tensors[name].to(average))
        return list(groups.values())

    @torch.no_grad()
    def _use_average(self, module: nn.Module) -> None:
        if not self._set_aside:
            tensors = _tensors(module)
            self._set_aside = {name: tensors[name].to("cpu", copy=True) for name in self._average}
            for name, average in self._average.items():
                tensors[name].copy_(average)

    @torch.no_grad()
    def _use_training_weights(self, module: nn.Module) -> None:
        tensors = _tensors(module)
        for name, weights in self._set_aside.items():
            tensors[name].copy_(weights)
            self._average[name] = self._average[name].to(self._place(tensors[name]))  # After a resume.
        self._set_aside = {}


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
        """A method, since torch's own closure cannot be pickled for other processes."""
        swa_utils.get_ema_multi_avg_fn(self.decay)(averages, currents, count)


def _plain(name: str) -> str:
    """The name as a checkpoint has it, without the prefix of `torch.compile`."""
    return name.replace("_orig_mod.", "")


def _tensors(module: nn.Module, *, aliases: bool = False) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=not aliases)
    buffers = module.named_buffers(remove_duplicate=not aliases)
    return {_plain(name): tensor for name, tensor in chain(parameters, buffers)}


def _for_each_alias(values: dict[str, Tensor], module: nn.Module, state: dict[str, Any]) -> dict[str, Tensor]:
    """`values` under the names of `state`, where a tied weight has several."""
    tensors = _tensors(module, aliases=True)
    by_tensor = {id(tensors[name]): value for name, value in values.items()}
    return {name: by_tensor[id(t)] for name, t in tensors.items() if id(t) in by_tensor and name in state}
