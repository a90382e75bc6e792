"""The progress bar."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING, Any

from treadle.callback import Callback
from treadle.settings import check_count
from treadle.state import Entry

from .displays import Display, Task, open_display

if TYPE_CHECKING:
    from treadle import Module, Trainer


class ProgressBar(Callback):
    """Shows how far the run is, with the values that were logged with `prog_bar=True`.

    A terminal or a notebook gets a live bar. A pipe or a file gets a plain line for each epoch, and
    one every `lines_every_n_steps` steps, or sooner if a minute has passed.
    """

    def __init__(self, lines_every_n_steps: int = 1000) -> None:
        check_count("lines_every_n_steps", lines_every_n_steps, 1)
        self.lines_every_n_steps = lines_every_n_steps
        self.is_enabled = True
        self._display: Display | None = None
        self._epoch: Task | None = None
        self._evaluation: Task | None = None
        self._epoch_ended = False
        self._due = math.inf

    def enable(self) -> None:
        """Show progress again."""
        self.is_enabled = True

    def disable(self) -> None:
        """Show nothing, until `enable`."""
        self.is_enabled = False

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """The values to show. Override it to add or hide some."""
        return dict(sorted(trainer.progress_bar_metrics.items()))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._report_epoch(trainer)
        self._epoch_ended = False
        last = f"/{trainer.max_epochs - 1}" if trainer.max_epochs and trainer.max_epochs > 0 else ""
        self._epoch = Task(
            f"Epoch {trainer.current_epoch}{last}", _epoch_length(trainer), trainer.batches_done
        )
        self._begin(trainer, self._epoch)

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Show the epoch's progress, if it is time."""
        if trainer.global_step % self.lines_every_n_steps == 0 or monotonic() >= self._due:
            self._advance(trainer, self._epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the epoch's clock. Its line waits for the values that later hooks log."""
        if self._epoch:
            self._epoch.advance(trainer.batches_done)
            self._epoch_ended = True

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Print the line of an epoch that has ended."""
        self._report_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the last state on show."""
        self._finish(trainer, self._epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        if trainer.sanity_checking:
            self._begin_evaluation(trainer, "Sanity check", trainer.num_sanity_val_batches)
        else:
            label = f"{self._epoch.label} validation" if self._epoch else "Validation"
            self._begin_evaluation(trainer, label, trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._begin_evaluation(trainer, "Test", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._begin_evaluation(trainer, "Prediction", trainer.num_predict_batches)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Show the evaluation's progress, if it is time."""
        if trainer.batches_done % self.lines_every_n_steps == 0 or monotonic() >= self._due:
            self._advance(trainer, self._evaluation)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Outside `fit`, leave the last state on show."""
        if trainer.state.fn != Entry.FITTING and self._evaluation:
            self._evaluation.advance(trainer.batches_done)
            self._finish(trainer, self._evaluation)

    on_test_end = on_predict_end = on_validation_end

    def on_terminate(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the place of the stop on show."""
        task = self._epoch if trainer.training else self._evaluation
        if task and trainer.batches_done:
            task.advance(trainer.batches_done)
        self._finish(trainer, task)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Make way for the traceback."""
        self._close()

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Close a bar that a stop left open."""
        self._close()

    def _begin_evaluation(self, trainer: Trainer, label: str, totals: list[Any]) -> None:
        self._evaluation = Task(label, sum(totals), trainer.batches_done)
        self._begin(trainer, self._evaluation)

    def _begin(self, trainer: Trainer, task: Task) -> None:
        if self._display is None and self.is_enabled:
            self._display = open_display(draws=trainer.is_global_zero)
            self._due = 0 if self._display.live else monotonic() + self._display.interval
        if self._display and self._display.live and monotonic() >= self._due:
            self._show(trainer, task)

    def _advance(self, trainer: Trainer, task: Task | None) -> None:
        if task and self._display and (not self._display.live or monotonic() >= self._due):
            task.advance(trainer.batches_done)
            if self._display.live or task.done != task.total:  # The end has a line of its own.
                self._show(trainer, task)

    def _report_epoch(self, trainer: Trainer) -> None:
        if self._epoch_ended and self._epoch and self._display and not self._display.live:
            self._show(trainer, self._epoch)
            self._epoch, self._epoch_ended = None, False

    def _show(self, trainer: Trainer, task: Task) -> None:
        if self._display:
            if self.is_enabled and trainer.is_global_zero:
                self._display.show(task, self.get_metrics(trainer, trainer.module))
            self._due = monotonic() + self._display.interval

    def _finish(self, trainer: Trainer, task: Task | None) -> None:
        if task:
            self._show(trainer, task)
        self._close()

    def _close(self) -> None:
        if self._display:
            self._display.close()
        self._display = self._epoch = self._evaluation = None
        self._due, self._epoch_ended = math.inf, False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_display": None}


def _epoch_length(trainer: Trainer) -> float:
    """The number of batches after which the epoch ends, or `max_steps` ends it."""
    if trainer.max_steps < 0:
        return trainer.num_training_batches
    window = trainer.accumulate_grad_batches
    updates = trainer.batches_done // window + trainer.max_steps - trainer.global_step
    return min(trainer.num_training_batches, updates * window)
