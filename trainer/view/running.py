"""Where a run is, what it has logged, and what can be asked of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..metrics.logbook import Reading
from ..results import BatchResult
from ..runs.identity import RunRecord
from ..state import Entry, Request, Stage, StopReason, TrainerState
from .base import Base


class RunView(Base):
    """The Trainer's requests, and all that changes as it runs."""

    # Requests. Each takes effect at the next place between batches, on all processes.

    def terminate(self) -> None:
        """End the run: no further step, validation or epoch-end hook. A fit can be resumed exactly."""
        self.state.requests |= Request.TERMINATE

    def terminate_epoch(self) -> None:
        """Skip the rest of the running stage's epoch, which then ends as usual, with `complete=False`."""
        self.state.requests |= Request.END_EPOCH

    def time_is_up(self) -> None:
        """Stop the fit as `max_time` would."""
        self.state.time_is_up = True

    def request_save_point(self) -> None:
        """Have `Callback.on_save_point` run."""
        self.state.requests |= Request.SAVE

    @property
    def should_stop(self) -> bool:
        """Set this to stop the fit early, once `min_epochs` and `min_steps` are met."""
        return self.state.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.state.should_stop = bool(value)

    # Where the run is.

    @property
    def state(self) -> TrainerState:
        """The entry point (`fn`) and the `stage` that are running."""
        return self._equipment.state

    @property
    def current_epoch(self) -> int:
        """The epoch that is running, counted from 0; after a fit, the number of epochs that it finished."""
        return self._equipment.progress.epoch

    @property
    def global_step(self) -> int:
        """The accumulation windows that have finished, whatever the number of optimizers or splits."""
        return self._equipment.progress.global_step

    @property
    def batches_done(self) -> int:
        """The batches that the running stage has finished in this epoch, over all of its loaders."""
        epoch = self._run and self._run.running_epoch
        return epoch.batches_done if epoch else 0

    @property
    def is_last_batch(self) -> bool:
        """Whether the training batch that is running is known to be its epoch's last."""
        feeds = self._feeds("train")
        return bool(feeds) and self._equipment.progress.batch_idx == feeds[0].last_position

    @property
    def _stage(self) -> Stage | None:
        """The running stage. Before and after its epochs, a run is in that of its entry point."""
        if self.state.stage is not None or not self._is_running:
            return self.state.stage
        return Stage.TRAINING if self.state.fn is Entry.FITTING else Stage(str(self.state.fn))

    @property
    def training(self) -> bool:
        """Whether training is the running stage, or a fit is being set up."""
        return self._stage is Stage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        """Whether the sanity check is the running stage."""
        return self.state.stage is Stage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        """Whether validation is the running stage."""
        return self._stage is Stage.VALIDATING

    @property
    def testing(self) -> bool:
        """Whether testing is the running stage."""
        return self._stage is Stage.TESTING

    @property
    def predicting(self) -> bool:
        """Whether prediction is the running stage."""
        return self._stage is Stage.PREDICTING

    @property
    def evaluating(self) -> bool:
        """Whether validation or testing is the running stage."""
        return self.validating or self.testing

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the run is stopping or has stopped; `None` until then."""
        return self.state.stop_reason

    @property
    def interrupted(self) -> bool:
        """Whether an exception or a signal ended the latest run."""
        return self.state.interrupted or bool(self.state.signal)

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest run loaded."""
        return self._run.ckpt_path if self._run else None

    @property
    def continues_last(self) -> bool:
        """Whether a fit goes on with the run that wrote that file, as opposed to forking it."""
        return self._run is not None and self._run.continues_last

    @property
    def run_record(self) -> RunRecord | None:
        """The latest fit's identity: its `id`, and for a fork its `parent_path` and `parent_id`."""
        return self._fit.lineage.record if self._fit else None

    # What has been logged and collected.

    @property
    def last_batch(self) -> BatchResult[Any]:
        """The steps of the batch that ran last, in any stage."""
        return self._started().last_batch.result()

    @property
    def last_batch_size(self) -> int:
        """The number of samples in that batch."""
        return self._started().last_batch.size

    @property
    def last_batch_indices(self) -> Any:
        """That batch's indices in the dataset, if it came from a map-style DataLoader."""
        return self._started().last_batch.indices

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest value of everything that has been logged."""
        return _as_tensors(self._run.book.latest() if self._run else {})

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """A copy of the latest values that the loggers were given."""
        return _as_tensors(self._run.book.logged if self._run else {})

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values logged with `prog_bar=True` that have reached the host."""
        return self._run.book.for_bar() if self._run else {}

    def monitor(self, name: str, strict: bool = True) -> Reading | None:
        """The latest value of `name` that is fit to act on, or `None` while it may yet come.

        Once it cannot, `strict` raises an error that lists the names that were logged.
        """
        return self._started().book.monitor(name, strict)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Write a point straight to the loggers, at `global_step`."""
        self._equipment.write(metrics, self.global_step)


def _as_tensors(values: Mapping[str, float]) -> dict[str, Tensor]:
    return {
        name: torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu"
        )
        for name, value in values.items()
    }
