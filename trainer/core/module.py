"""The base class for a project's model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, Final, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..accelerator import accelerator_for
from ..data.batches import split_batch
from ..metrics.options import Recorder, Reduce, refuse_outside_run
from .hyperparameters import Hyperparameters
from .module_hooks import DataHooks, EventHooks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from treadle.loggers import Logger

    from ..results import EpochResult
    from ..trainer import Trainer
    from .callback import Callback


class Module(Hyperparameters, DataHooks, EventHooks, nn.Module):
    """A `torch.nn.Module` that also defines its training step, evaluation steps and optimizers.

    Example:
        >>> class Regression(Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.line = nn.Linear(1, 1)
        ...
        ...     def training_step(self, batch):
        ...         x, y = batch
        ...         return nn.functional.mse_loss(self.line(x), y)
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
    """

    automatic_optimization: bool = True
    """Set to `False` to call `manual_backward` and step the optimizers yourself."""
    truncated_bptt_steps: int | None = None
    """For truncated backpropagation through time, cut each batch into splits of this many time steps."""
    tbptt_time_dim: int = 1
    """The dimension along which batches are cut."""
    tbptt_carry_hiddens: bool = False
    """Carry `hiddens` from each batch to the next, until the epoch ends."""
    strict_loading: bool = True
    """Whether a checkpoint's keys must match this module's exactly."""
    example_input_array: Any = None
    """An input for `forward`, from which the model summary reads each layer's shapes."""

    CHECKPOINT_HYPER_PARAMS_KEY: Final = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME: Final = "hparams_name"

    # The Trainer sets these, and `__getstate__` leaves them out of copies and pickles.
    _trainer: Trainer | None = None
    _record: Recorder = staticmethod(refuse_outside_run)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss of one batch. `fit` calls it, then runs the backward pass and the optimizer.

        It receives `batch`, then `batch_idx` if it takes a second argument, and `optimizer_idx` and
        `hiddens` if it names them. It returns the loss; a mapping, dataclass or named tuple with a
        `loss` field (and perhaps `hiddens` and `loss_weight`); or `None` to skip the update.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define training_step.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate one validation batch, in eval mode and without gradients. It may return anything.

        It receives `batch`, and may also take `batch_idx`, `dataloader_idx` and `hiddens`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define validation_step.")

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate one batch in `Trainer.test`. It takes the same arguments as `validation_step`."""
        raise NotImplementedError(f"{type(self).__name__} does not define test_step.")

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return the prediction for one batch in `Trainer.predict`. The default is `self(batch)`."""
        return self(args[0])

    def training_epoch_end(self, result: EpochResult[Any]) -> None:
        """Called after each training epoch with its steps' outputs. Overriding it keeps all of them."""

    def validation_epoch_end(self, result: EpochResult[Any]) -> None:
        """Called after each validation with its steps' outputs. Overriding it keeps all of them."""

    def test_epoch_end(self, result: EpochResult[Any]) -> None:
        """Called after the last test batch with the outputs of all test steps."""

    def configure_optimizers(self) -> Any:
        """Return the optimizers and schedulers. `fit` calls it once the model is on its device.

        Return an optimizer; a list of them; two lists, of optimizers and of schedulers; or one or
        several dicts with `"optimizer"` and perhaps `"lr_scheduler"` and `"frequency"`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define configure_optimizers.")

    def configure_model(self) -> None:
        """Build or shard layers. It is called after `setup` in every run, so it must be safe to repeat."""

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Return callbacks to add at the start of a run. Each replaces the Trainer's of the same type."""
        return []

    def tbptt_split_batch(self, batch: Any, split_size: int) -> list[Any]:
        """Return the splits of a batch. It is called for each batch if `truncated_bptt_steps` is set.

        By default, tensors of two or more dimensions are cut along `tbptt_time_dim`; the rest is repeated.
        """
        return split_batch(batch, split_size, self.tbptt_time_dim)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass of a loss. Override it to change how the Trainer calls `loss.backward`."""
        loss.backward(*args, **kwargs)

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        """Step the optimizer. It is called once per accumulation window, after the gradients are clipped."""
        optimizer.step(closure=optimizer_closure)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients. It is called before the first backward pass of each accumulation window."""
        optimizer.zero_grad()

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the gradients. It is called before each optimizer step, with the Trainer's settings."""
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def lr_scheduler_step(self, scheduler: Any, metric: Any | None) -> None:
        """Step a scheduler whose interval is over. `metric` is the value of its monitor, if it has one."""
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients before a validation in `fit`. It is skipped within an accumulation window."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Called before validation to enter eval mode. Override it to keep dropout on, for example."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Called after validation. Unless it is overridden, each submodule returns to its earlier mode."""

    def on_test_model_eval(self) -> None:
        """Called before testing to enter eval mode."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Called after testing. Unless it is overridden, each submodule returns to its earlier mode."""

    def on_predict_model_eval(self) -> None:
        """Called before prediction to enter eval mode."""
        self.eval()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Reduce = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: None = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
        tbptt_reduce_fx: Reduce = "mean",
        window: bool = False,
    ) -> None:
        """Log a metric from a step or hook, for loggers, the progress bar, monitors and the result.

        Args:
            name: The value's name.
            value: A number, a tensor of one element, or a torchmetrics metric. A metric that gives a
                dict is reported as `name_key` for each key.
            prog_bar: Show it in the progress bar.
            logger: Send it to the loggers (the default).
            on_step: Report it per step. The default within a training batch.
            on_epoch: Report it per epoch. The default everywhere else.
            reduce_fx: `"mean"` (per sample), `"sum"`, `"min"`, `"max"`, `"last"`, or a function of
                a tensor of the values.
            enable_graph: Must be false: a logged value holds no graph.
            sync_dist: Accepted for Lightning's sake. Values are always reduced across ranks, by name.
            sync_dist_group: Must be `None`: all ranks take part.
            add_dataloader_idx: With several loaders, add the loader's key or index to the name.
            batch_size: The value's weight in a mean, if that is not the batch's size.
            metric_attribute: Where the module holds the torchmetrics metric, if it holds it twice.
            rank_zero_only: Count only the values of rank 0.
            tbptt_reduce_fx: How to reduce the values of a batch's splits. `"mean"` weighs them by length.
            window: Send the loggers the reduction of all steps since their last value, not the latest step.
        """
        self._record(
            name,
            value,
            batch_size,
            (  # The fields of `LogArguments`: a bare tuple is several times cheaper to build.
                prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist_group,
                add_dataloader_idx, metric_attribute, rank_zero_only, tbptt_reduce_fx, window,
            ),
        )  # fmt: skip

    def log_dict(self, dictionary: Mapping[str, Any] | nn.ModuleDict, *args: Any, **kwargs: Any) -> None:
        """`log` each item of a mapping or a torchmetrics `MetricCollection`, with the same options."""
        if isinstance(dictionary, nn.ModuleDict) and hasattr(dictionary, "compute_groups"):
            items = dictionary.items(keep_base=False, copy_state=False)  # type: ignore[call-arg]
        else:
            items = dictionary.items()
        for name, value in items:
            self.log(name, value, *args, **kwargs)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list of several. With `use_pl_optimizer`, `step` applies the precision."""
        found = self.trainer.optimization.handles if use_pl_optimizer else self.trainer.optimizers
        return found[0] if len(found) == 1 else list(found)

    def lr_schedulers(self) -> Any:
        """The scheduler, a list of several, or `None`."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        if not found:
            return None
        return found[0] if len(found) == 1 else found

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Call this in place of `loss.backward()` in manual optimization, for loss scaling and DDP."""
        self.trainer.optimization.manual_backward(loss, *args, **kwargs)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the optimizer's gradients by `"norm"` or `"value"`. The defaults are the Trainer's."""
        self.trainer.optimization.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only other optimizers train, until `untoggle_optimizer`."""
        self.trainer.optimization.toggle(optimizer)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo `toggle_optimizer`."""
        self.trainer.optimization.untoggle(optimizer)

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        """`toggle_optimizer` for the length of a `with` block."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def freeze(self) -> Self:
        """Stop every parameter from training, and enter evaluation mode. Returns the module."""
        return self.requires_grad_(False).eval()

    def unfreeze(self) -> Self:
        """Let every parameter train, and enter training mode. Returns the module."""
        return self.requires_grad_(True).train()

    def to_onnx(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error: Treadle leaves out `to_onnx`, `to_torchscript` and `to_tensorrt`."""
        raise NotImplementedError(
            "Treadle leaves out Lightning's to_onnx, to_torchscript and to_tensorrt. Call torch.onnx.export "
            "or torch.export.export on the module, or torch.jit on its submodules."
        )

    to_torchscript = to_tensorrt = to_onnx

    def all_gather(self, data: Any, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        """Gather each tensor or number in `data` from all ranks, stacked along a new first dimension.

        A rank that runs a filler batch is left out. Parts whose first dimensions differ are concatenated,
        and the new dimension then has size 1, so that `flatten(0, 1)` always gives every row once.
        """
        return self.trainer.strategy.all_gather(data, group, sync_grads)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only, through the progress bar if there is one."""
        if self.global_rank == 0:
            bar: Any = self._trainer.progress_bar_callback if self._trainer else None
            print_function = bar.print if bar and bar.is_enabled else print
            print_function(*args, **kwargs)

    @property
    def trainer(self) -> Trainer:
        """The Trainer that runs, or last ran, this module."""
        if self._trainer is None:
            raise RuntimeError(f"{type(self).__name__} has no Trainer yet. Pass it to Trainer.fit first.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                module._trainer = trainer

    @property
    def device(self) -> torch.device:
        """The device of the first parameter or buffer; with neither, the running Trainer's."""
        for tensor in chain(self.parameters(), self.buffers()):
            return tensor.device
        return self._trainer.strategy.root_device if self._trainer else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The type of the first floating-point parameter or buffer."""
        floats = (t.dtype for t in chain(self.parameters(), self.buffers()) if t.is_floating_point())
        return next(floats, torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        """Whether the module is on a GPU."""
        return accelerator_for(self.device).is_gpu

    @property
    def device_mesh(self) -> DeviceMesh | None:
        """The ranks, arranged as the Trainer's `mesh` says. `None` without a mesh or FSDP, or a Trainer."""
        return self._trainer.strategy.device_mesh if self._trainer else None

    @property
    def current_epoch(self) -> int:
        """`trainer.current_epoch`, or 0 with no Trainer."""
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_step(self) -> int:
        """`trainer.global_step`, or 0 with no Trainer."""
        return self._trainer.global_step if self._trainer else 0

    @property
    def global_rank(self) -> int:
        """This process's rank among all processes, or 0 with no Trainer."""
        return self._trainer.global_rank if self._trainer else 0

    @property
    def local_rank(self) -> int:
        """This process's rank on its node, or 0 with no Trainer."""
        return self._trainer.local_rank if self._trainer else 0

    @property
    def logger(self) -> Logger | None:
        """The Trainer's first logger."""
        return self._trainer.logger if self._trainer else None

    @property
    def loggers(self) -> list[Logger]:
        """All of the Trainer's loggers."""
        return self._trainer.loggers if self._trainer else []

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_trainer", "_record")}
