"""The base class of callbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from ..results import EpochResult
    from ..trainer import Trainer
    from .module import Module

HookMethod = TypeVar("HookMethod", bound=Callable[..., Any])


def called_by_overrides(hook: HookMethod) -> HookMethod:
    """Mark a built-in callback's hook that the Trainer calls only if a subclass overrides it.

    Some built-in callbacks work in a cheaper hook than Lightning's do. If a subclass overrides
    Lightning's hook, they leave the work to the marked method, which the override reaches with `super()`.
    """
    hook.is_called_by_overrides = True  # type: ignore[attr-defined]
    return hook


class Callback:
    """Code that the Trainer calls at fixed points of a run, apart from the model.

    Override the hooks that you need; the others are never called. Callbacks run in the order of
    `Trainer.callbacks`, and for most hooks before the module's hook of the same name.

    Example:
        >>> class StopWhenFit(Callback):
        ...     def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        ...         if trainer.last_batch.loss < 0.01:
        ...             trainer.terminate()
    """

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. Override it to use several of one class."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        """A `state_key` that tells this callback from others of its class, by these settings."""
        return f"{type(self).__qualname__}{settings!r}"

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in checkpoints. It is called at every save."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is called when a checkpoint is loaded."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Log a metric from a hook. During a run, the Trainer replaces this by the module's `log`."""
        raise RuntimeError("Callback.log was called outside a run. Call it from one of the callback's hooks.")

    def log_dict(self, *args: Any, **kwargs: Any) -> None:
        """Log several metrics from a hook. During a run, this is the module's `log_dict`."""
        self.log()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Called on every rank at the start of `fit`, `validate`, `test` or `predict`, named by `stage`."""

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Called on every rank when `fit`, `validate`, `test` or `predict` ends without an error."""

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the start of `fit`, once the model is on its device and the optimizers exist."""

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the end of `fit`, after `on_train_end` and before `teardown`."""

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called before the few validation batches that run ahead of training."""

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after the sanity check's validation batches."""

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called before the first training epoch, after the sanity check. It also runs on a resume."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the start of each training epoch, and again when a run resumes within one."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        """Called before `training_step`, with the batch already on the device."""

    def on_before_zero_grad(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """Called before the gradients of the previous optimizer step are cleared."""

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Called before each backward pass, with its loss."""

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after each backward pass. Gradients may still be loss-scaled or partly accumulated."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """Called once gradients are accumulated and unscaled, before clipping. Log gradient norms here."""

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `global_step` advances. Unlike the batch hooks, it runs equally often on all ranks."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called after each training batch. `trainer.last_batch` has the output of each of its steps."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the end of each training epoch, after that epoch's validation."""

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called once when training ends, also after an early stop."""

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the start of each validation, including the sanity check, in eval mode."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_validation_start`, once before the batches of all validation loaders."""

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `validation_step`, with the batch already on the device."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called after `validation_step`, with what it returned as `outputs`."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called once after the batches of all validation loaders. Log epoch-level metrics here."""

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_validation_epoch_end`, when the epoch's metrics are final."""

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the start of `Trainer.test`, in eval mode."""

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_test_start`, once before the batches of all test loaders."""

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `test_step`, with the batch already on the device."""

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called after `test_step`, with what it returned as `outputs`."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called once after the batches of all test loaders. Log epoch-level metrics here."""

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_test_epoch_end`, when the epoch's metrics are final."""

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called at the start of `Trainer.predict`, in eval mode."""

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_predict_start`, once before the batches of all prediction loaders."""

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `predict_step`, with the batch already on the device."""

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called after `predict_step`, with what it returned as `outputs`."""

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called once after the batches of all prediction loaders."""

    def on_predict_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after `on_predict_epoch_end`, as the last hook of prediction."""

    def on_terminate(self, trainer: Trainer, pl_module: Module) -> None:
        """Called when `trainer.terminate()` or a signal stops the run. See `trainer.stop_reason`."""

    def on_terminate_epoch(self, trainer: Trainer, pl_module: Module) -> None:
        """Called when `trainer.terminate_epoch()` has ended the current epoch early."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Called before a checkpoint is written. Add your own entries to `checkpoint` here."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Called after a checkpoint is read. Restore what `on_save_checkpoint` added here."""

    def on_epoch_result(self, trainer: Trainer, pl_module: Module, result: EpochResult[Any]) -> None:
        """Called with the result of each epoch of any stage. Overriding it keeps all step outputs."""

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Called in `fit` when the metrics of a validation or a training epoch are final.

        Read them with `trainer.monitor` here, to stop early or to rank checkpoints. `trainer.validating`
        tells which of the two has ended. It is not called after the sanity check, a validation that was
        cut short or an epoch that a limit broke off.
        """

    def on_save_point(self, trainer: Trainer, pl_module: Module) -> None:
        """Called when every rank is between batches, so that a checkpoint saved here resumes exactly.

        It runs after `trainer.request_save_point()`, and once when `fit` stops without an error;
        `trainer.stop_reason` is set only then.
        """

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Called when an exception ends the run, before it reaches the Trainer's caller."""
