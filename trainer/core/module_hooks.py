"""The hooks that a Module or a DataModule may override."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..accelerator import move_to


class DataHooks:
    """Where the data comes from and how it reaches the device, for Module and DataModule alike."""

    prepare_data_per_node: bool = True
    """Whether `prepare_data` runs once on each machine, or once in all."""

    def prepare_data(self) -> None:
        """Download or convert data. One process runs it, so set no attributes here."""

    def setup(self, stage: str) -> None:
        """`fit`, `validate`, `test` or `predict` begins, on every process."""

    def teardown(self, stage: str) -> None:
        """`fit`, `validate`, `test` or `predict` ends without an error."""

    def train_dataloader(self) -> Iterable[Any]:
        """The training batches: any iterable, or a list or mapping of loaders."""
        raise NotImplementedError(f"{type(self).__name__} does not define train_dataloader.")

    def val_dataloader(self) -> Iterable[Any]:
        """The validation batches: any iterable, or a list or mapping of loaders."""
        raise NotImplementedError(f"{type(self).__name__} does not define val_dataloader.")

    def test_dataloader(self) -> Iterable[Any]:
        """The test batches: any iterable, or a list or mapping of loaders."""
        raise NotImplementedError(f"{type(self).__name__} does not define test_dataloader.")

    def predict_dataloader(self) -> Iterable[Any]:
        """The prediction batches: any iterable, or a list or mapping of loaders."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict_dataloader.")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed before it moves to the device."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch on `device`. By default, whatever in it has a `to` method is moved."""
        return move_to(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Return the batch, changed after it has moved to the device."""
        return batch

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be written; add to it here."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint has been read; take back what `on_save_checkpoint` added."""


class EventHooks:
    """The moments of a run that a Module hears of, each after the callbacks have."""

    def on_fit_start(self) -> None:
        """`fit` begins: the model is on its device and the optimizers exist."""

    def on_fit_end(self) -> None:
        """`fit` ends."""

    def on_train_start(self) -> None:
        """Training begins, or is resumed."""

    def on_train_epoch_start(self) -> None:
        """A training epoch begins, or is resumed."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """A training batch is about to run. Returning -1 skips it and the rest of the epoch."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """The gradients of the previous update are about to be cleared."""

    def on_before_backward(self, loss: Tensor) -> None:
        """The backward pass is about to run."""

    def on_after_backward(self) -> None:
        """The backward pass has run."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The gradients are whole and unscaled, and not yet clipped."""

    def on_after_update(self) -> None:
        """`global_step` has advanced. Unlike the batch hooks, this runs equally often on every process."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A training batch has run. `trainer.last_batch` holds all of its steps."""

    def on_train_epoch_end(self) -> None:
        """A training epoch ends."""

    def on_train_end(self) -> None:
        """Training ends."""

    def on_validation_start(self) -> None:
        """Validation begins."""

    def on_validation_epoch_start(self) -> None:
        """A validation epoch begins."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A validation batch is on the device, and its step has not begun."""

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """A validation batch has run."""

    def on_validation_epoch_end(self) -> None:
        """A validation epoch ends."""

    def on_validation_end(self) -> None:
        """Validation ends."""

    def on_test_start(self) -> None:
        """Testing begins."""

    def on_test_epoch_start(self) -> None:
        """A test epoch begins."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A test batch is on the device, and its step has not begun."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A test batch has run."""

    def on_test_epoch_end(self) -> None:
        """A test epoch ends."""

    def on_test_end(self) -> None:
        """Testing ends."""

    def on_predict_start(self) -> None:
        """Prediction begins."""

    def on_predict_epoch_start(self) -> None:
        """A prediction epoch begins."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A prediction batch is on the device, and its step has not begun."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """A prediction batch has run."""

    def on_predict_epoch_end(self) -> None:
        """A prediction epoch ends."""

    def on_predict_end(self) -> None:
        """Prediction ends."""

    def on_terminate(self) -> None:
        """`terminate()` or a signal is ending the run."""

    def on_terminate_epoch(self) -> None:
        """`terminate_epoch()` has cut the running epoch short."""
