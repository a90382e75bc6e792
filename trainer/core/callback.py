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
    """Code that runs at given moments of a run. Override the hooks that you need; the rest cost nothing.

    Example:
        >>> class StopWhenFit(Callback):
        ...     def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        ...         if trainer.last_batch.loss < 0.01:
        ...             trainer.terminate()
    """

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        """A `state_key` that tells this callback from others of its class, by these settings."""
        return f"{type(self).__qualname__}{settings!r}"

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs of this callback."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        """`Module.log` of the module that is running."""
        raise RuntimeError("Callback.log was called outside a run. Call it from one of the callback's hooks.")

    def log_dict(self, *args: Any, **kwargs: Any) -> None:
        """`Module.log_dict` of the module that is running."""
        self.log()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """`fit`, `validate`, `test` or `predict` begins, on every process."""

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """`fit`, `validate`, `test` or `predict` ends without an error."""

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """`fit` begins: the model is on its device and the optimizers exist."""

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """`fit` ends."""

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None:
        """The sanity check begins."""

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Module) -> None:
        """The sanity check ends."""

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Training begins, or is resumed."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A training epoch begins, or is resumed."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        """A training batch is on the device, and its step has not begun."""

    def on_before_zero_grad(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """The gradients of the previous update are about to be cleared."""

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """The backward pass is about to run."""

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        """The backward pass has run."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """The gradients are whole and unscaled, and not yet clipped."""

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """`global_step` has advanced. Unlike the batch hooks, this runs equally often on every process."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """A training batch has run. `trainer.last_batch` holds all of its steps."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A training epoch ends."""

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Training ends."""

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Validation begins."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A validation epoch begins."""

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A validation batch is on the device, and its step has not begun."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """A validation batch has run."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A validation epoch ends."""

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Validation ends."""

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Testing begins."""

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A test epoch begins."""

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A test batch is on the device, and its step has not begun."""

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """A test batch has run."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A test epoch ends."""

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Testing ends."""

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Prediction begins."""

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A prediction epoch begins."""

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A prediction batch is on the device, and its step has not begun."""

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """A prediction batch has run."""

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A prediction epoch ends."""

    def on_predict_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Prediction ends."""

    def on_terminate(self, trainer: Trainer, pl_module: Module) -> None:
        """`terminate()` or a signal is ending the run."""

    def on_terminate_epoch(self, trainer: Trainer, pl_module: Module) -> None:
        """`terminate_epoch()` has cut the running epoch short."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be written; add to it here."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """A checkpoint has been read; take back what `on_save_checkpoint` added."""

    def on_epoch_result(self, trainer: Trainer, pl_module: Module, result: EpochResult[Any]) -> None:
        """An epoch of any stage has ended with this result. Overriding it keeps the outputs whole."""

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """The values of a whole validation or training epoch are final: act on `trainer.monitor` here.

        `trainer.validating` tells which of the two it was. The hook runs only in `fit`, and not after
        the sanity check, a validation that was cut short or an epoch that a limit broke off.
        """

    def on_save_point(self, trainer: Trainer, pl_module: Module) -> None:
        """The run is between batches on every process, so `trainer.save_checkpoint` is exact here.

        It runs after `trainer.request_save_point()`, and once when `fit` stops without an error;
        `trainer.stop_reason` is set only then.
        """

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """An exception is on its way to the Trainer's caller."""
