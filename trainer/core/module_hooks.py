"""The hooks that a Module or a DataModule may override."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..accelerator import move_to


class DataHooks:
    """The hooks that supply batches and move them to the device, shared by Module and DataModule."""

    prepare_data_per_node: bool = True
    """Whether `prepare_data` runs on local rank 0 of every node, or only on global rank 0."""

    def prepare_data(self) -> None:
        """Called before `setup`, to download or convert data. Only one rank runs it, so set no attributes."""

    def setup(self, stage: str) -> None:
        """Called on every rank at the start of `fit`, `validate`, `test` or `predict`, named by `stage`."""

    def teardown(self, stage: str) -> None:
        """Called on every rank when `fit`, `validate`, `test` or `predict` ends without an error."""

    def train_dataloader(self) -> Iterable[Any]:
        """Return the loader for `fit`: any iterable of batches, or a list or mapping of loaders."""
        raise NotImplementedError(f"{type(self).__name__} does not define train_dataloader.")

    def val_dataloader(self) -> Iterable[Any]:
        """Return the loader, or a list or mapping of loaders, for `validate` and validation in `fit`."""
        raise NotImplementedError(f"{type(self).__name__} does not define val_dataloader.")

    def test_dataloader(self) -> Iterable[Any]:
        """Return the loader, or a list or mapping of loaders, for `Trainer.test`."""
        raise NotImplementedError(f"{type(self).__name__} does not define test_dataloader.")

    def predict_dataloader(self) -> Iterable[Any]:
        """Return the loader, or a list or mapping of loaders, for `Trainer.predict`."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict_dataloader.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Called with each batch before it moves to the device. Return the batch to use."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch moved to `device`. By default, everything in it with a `to` method is moved."""
        return move_to(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Called with each batch on the device, for example to augment it. Return the batch to use."""
        return batch

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called before a checkpoint is written. Add your own entries to `checkpoint` here."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called after a checkpoint is read. Restore what `on_save_checkpoint` added here."""


class EventHooks:
    """The hooks that a Module shares with Callback. The module's runs after the callbacks'."""

    def on_fit_start(self) -> None:
        """Called at the start of `fit`, once the model is on its device and the optimizers exist."""

    def on_fit_end(self) -> None:
        """Called at the end of `fit`, after `on_train_end` and before `teardown`."""

    def on_train_start(self) -> None:
        """Called before the first training epoch, after the sanity check. It also runs on a resume."""

    def on_train_epoch_start(self) -> None:
        """Called at the start of each training epoch, and again when a run resumes within one."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Called before `training_step`. Return -1 to skip this batch and the rest of the epoch."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """Called before the gradients of the previous optimizer step are cleared."""

    def on_before_backward(self, loss: Tensor) -> None:
        """Called before each backward pass, with its loss."""

    def on_after_backward(self) -> None:
        """Called after each backward pass. Gradients may still be loss-scaled or partly accumulated."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called once gradients are accumulated and unscaled, before clipping. Log gradient norms here."""

    def on_after_update(self) -> None:
        """Called after `global_step` advances. Unlike the batch hooks, it runs equally often on all ranks."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after each training batch. `trainer.last_batch` has the output of each of its steps."""

    def on_train_epoch_end(self) -> None:
        """Called at the end of each training epoch, after that epoch's validation."""

    def on_train_end(self) -> None:
        """Called once when training ends, also after an early stop."""

    def on_validation_start(self) -> None:
        """Called at the start of each validation, including the sanity check, in eval mode."""

    def on_validation_epoch_start(self) -> None:
        """Called after `on_validation_start`, once before the batches of all validation loaders."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `validation_step`, with the batch already on the device."""

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called after `validation_step`, with what it returned as `outputs`."""

    def on_validation_epoch_end(self) -> None:
        """Called once after the batches of all validation loaders. Log epoch-level metrics here."""

    def on_validation_end(self) -> None:
        """Called after `on_validation_epoch_end`, when the epoch's metrics are final."""

    def on_test_start(self) -> None:
        """Called at the start of `Trainer.test`, in eval mode."""

    def on_test_epoch_start(self) -> None:
        """Called after `on_test_start`, once before the batches of all test loaders."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `test_step`, with the batch already on the device."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after `test_step`, with what it returned as `outputs`."""

    def on_test_epoch_end(self) -> None:
        """Called once after the batches of all test loaders. Log epoch-level metrics here."""

    def on_test_end(self) -> None:
        """Called after `on_test_epoch_end`, when the epoch's metrics are final."""

    def on_predict_start(self) -> None:
        """Called at the start of `Trainer.predict`, in eval mode."""

    def on_predict_epoch_start(self) -> None:
        """Called after `on_predict_start`, once before the batches of all prediction loaders."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `predict_step`, with the batch already on the device."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called after `predict_step`, with what it returned as `outputs`."""

    def on_predict_epoch_end(self) -> None:
        """Called once after the batches of all prediction loaders."""

    def on_predict_end(self) -> None:
        """Called after `on_predict_epoch_end`, as the last hook of prediction."""

    def on_terminate(self) -> None:
        """Called when `trainer.terminate()` or a signal stops the run. See `trainer.stop_reason`."""

    def on_terminate_epoch(self) -> None:
        """Called when `trainer.terminate_epoch()` has ended the current epoch early."""
