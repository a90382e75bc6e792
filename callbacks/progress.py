"""The progress bar: what it shows and when. `displays.py` draws it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.core.callback import Callback, called_by_overrides
from treadle.core.hooks import overrides
from treadle.settings import check_count
from treadle.state import TrainerFn

from .displays import Display, Task, open_display

if TYPE_CHECKING:
    from treadle import Module, Trainer

_CUSTOMIZE = "Override get_metrics or train_description, or draw a bar of your own in the hooks"


class ProgressBar(Callback):
    """Shows how far the run is, with the values that were logged with `prog_bar=True`.

    A terminal or a notebook gets a live bar. A pipe or a file gets a plain line for each epoch, and
    one every `lines_every_n_steps` steps, or sooner if a minute has passed.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            (f"init_{stage}_tqdm" for stage in ("sanity", "train", "validation", "test", "predict")),
            _CUSTOMIZE,
        ),
        "BAR_FORMAT": _CUSTOMIZE,
        "configure_columns": _CUSTOMIZE,
    }

    # On the class, since Lightning's base class works without a call of its constructor.
    lines_every_n_steps = 1000
    _enabled = True
    _makes_way = False  # On another rank than 0: erase rank 0's bar before printing.
    _trainer: Trainer | None = None
    _current_eval_dataloader_idx: int | None = None
    _display: Display | None = None
    _epoch: Task | None = None
    _evaluation: Task | None = None
    _epoch_ended = False
    _due = math.inf
    _seen_step = 0

    def __init__(self, lines_every_n_steps: int = 1000) -> None:
        check_count("lines_every_n_steps", lines_every_n_steps, 1)
        self.lines_every_n_steps = lines_every_n_steps

    @property
    def is_enabled(self) -> bool:
        """Whether progress is shown. It is only on rank 0."""
        return self._enabled

    @is_enabled.setter
    def is_enabled(self, value: bool) -> None:
        self._enabled = value

    def enable(self) -> None:
        """Show progress again."""
        self._enabled = True

    def disable(self) -> None:
        """Show nothing, until `enable`."""
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        """What `Module.print` calls. The text appears above a live bar."""
        print(*args, **kwargs)

    @property
    def trainer(self) -> Trainer:
        """The Trainer that is running."""
        if self._trainer is None:
            raise RuntimeError(f"{type(self).__name__}.trainer is set only during a run. Read it in a hook.")
        return self._trainer

    @property
    def train_description(self) -> str:
        """The label of a training epoch. It counts from 1, unlike `trainer.current_epoch`."""
        max_epochs = self.trainer.max_epochs
        total = f"/{max_epochs}" if max_epochs and max_epochs > 0 else ""
        return f"Epoch {self.trainer.current_epoch + 1}{total}"

    @property
    def validation_description(self) -> str:
        """The label of a validation."""
        return f"{self._epoch.label} validation" if self._epoch else "Validation"

    sanity_check_description = "Sanity check"
    test_description = "Test"
    predict_description = "Prediction"

    @property
    def total_train_batches(self) -> float:
        """The number of batches after which the epoch ends, or `max_steps` ends it; `inf` if unknown."""
        trainer = self.trainer
        if trainer.max_steps < 0:
            return trainer.num_training_batches
        window = trainer.accumulate_grad_batches
        updates = trainer.batches_done // window + trainer.max_steps - trainer.global_step
        return min(trainer.num_training_batches, max(updates * window, trainer.batches_done))

    @property
    def total_val_batches(self) -> float:
        """The batches of all validation loaders."""
        return self._sum_over_loaders(self._val_batches, lambda: self.total_val_batches_current_dataloader)

    @property
    def total_val_batches_current_dataloader(self) -> float:
        """The batches of the validation loader that was last given to `has_dataloader_changed`."""
        return self._val_batches[self._current_eval_dataloader_idx or 0]

    @property
    def total_test_batches_current_dataloader(self) -> float:
        """The batches of the current test loader."""
        return self.trainer.num_test_batches[self._current_eval_dataloader_idx or 0]

    @property
    def total_predict_batches_current_dataloader(self) -> float:
        """The batches of the current prediction loader."""
        return self.trainer.num_predict_batches[self._current_eval_dataloader_idx or 0]

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """For a subclass with a bar for each loader: note this one, and say whether it is another."""
        before, self._current_eval_dataloader_idx = self._current_eval_dataloader_idx, dataloader_idx
        return before != dataloader_idx

    def reset_dataloader_idx_tracker(self) -> None:
        """Have the next call of `has_dataloader_changed` return true."""
        self._current_eval_dataloader_idx = None

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """The values to show. Override it to add or hide some."""
        return dict(sorted(trainer.progress_bar_metrics.items()))

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Disable the bar on every rank but 0."""
        self._trainer = trainer
        if not trainer.is_global_zero:
            self._makes_way |= bool(self.is_enabled)
            self.disable()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._report_epoch(trainer)
        self._trainer, self._epoch_ended = trainer, False
        self._epoch = Task(self.train_description, self.total_train_batches, trainer.batches_done)
        self._begin(trainer, self._epoch)

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Show the epoch's progress, if it is time."""
        is_due = trainer.global_step % self.lines_every_n_steps == 0 or monotonic() >= self._due
        if is_due and not overrides(self, "on_train_batch_end"):
            self._advance(trainer, self._epoch)

    @called_by_overrides
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Show the epoch's progress if it is time, in place of `on_after_update`."""
        step = trainer.global_step
        if (step % self.lines_every_n_steps == 0 and step != self._seen_step) or monotonic() >= self._due:
            self._advance(trainer, self._epoch)
        self._seen_step = step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Stop the epoch's clock. Its line waits for the values that later hooks log."""
        if self._epoch:
            self._update(trainer, self._epoch)
            self._epoch_ended = True

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Print the line of an epoch that has ended."""
        self._report_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the last state on show."""
        self._finish(trainer, self._epoch)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        label = self.sanity_check_description if trainer.sanity_checking else self.validation_description
        self._begin_evaluation(trainer, label)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._begin_evaluation(trainer, self.test_description)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Begin a bar."""
        self._begin_evaluation(trainer, self.predict_description)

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
        if trainer.state.fn != TrainerFn.FITTING and self._evaluation:
            self._update(trainer, self._evaluation)
            self._finish(trainer, self._evaluation)

    on_test_end = on_predict_end = on_validation_end

    def on_terminate(self, trainer: Trainer, pl_module: Module) -> None:
        """Leave the bar on show as it was when the run stopped."""
        task = self._epoch if trainer.training else self._evaluation
        if task and trainer.batches_done:
            task.advance(trainer.batches_done)
        self._finish(trainer, task)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Close the bar, so that the traceback starts on a line of its own."""
        self._close()

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Close a bar that a stop left open."""
        self._close()
        self._trainer = None

    def _begin_evaluation(self, trainer: Trainer, label: str) -> None:
        self._trainer = trainer
        self._evaluation = Task(label, self._evaluation_total(trainer), trainer.batches_done)
        self._begin(trainer, self._evaluation)

    @property
    def _val_batches(self) -> Sequence[float]:
        trainer = self.trainer
        return trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches

    def _evaluation_total(self, trainer: Trainer) -> float:
        if trainer.testing:
            return self._sum_over_loaders(
                trainer.num_test_batches, lambda: self.total_test_batches_current_dataloader
            )
        if trainer.predicting:
            return self._sum_over_loaders(
                trainer.num_predict_batches, lambda: self.total_predict_batches_current_dataloader
            )
        return self.total_val_batches

    def _sum_over_loaders(self, loaders: Sequence[float], of_current: Callable[[], float]) -> float:
        """One bar covers all loaders, whose totals a subclass may override one by one."""
        before, totals = self._current_eval_dataloader_idx, []
        for index in range(len(loaders)):
            self._current_eval_dataloader_idx = index
            totals.append(of_current())
        self._current_eval_dataloader_idx = before
        return sum(totals)

    def _update(self, trainer: Trainer, task: Task) -> None:
        """Refresh the bar. Its total is read again, since a later start hook may have changed the data."""
        task.total = self.total_train_batches if task is self._epoch else self._evaluation_total(trainer)
        task.advance(trainer.batches_done)
        if task is self._epoch:
            task.run_seconds_left = trainer.estimated_seconds_left

    def _begin(self, trainer: Trainer, task: Task) -> None:
        if self._display is None and (self.is_enabled or self._makes_way):
            self._display = open_display(draws=trainer.is_global_zero)
            self._due = 0 if self._display.live else monotonic() + self._display.interval
        if self._display and self._display.live and monotonic() >= self._due:
            self._show(trainer, task)

    def _advance(self, trainer: Trainer, task: Task | None) -> None:
        if task and self._display and (not self._display.live or monotonic() >= self._due):
            self._update(trainer, task)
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
        return super().__getstate__() | {"_display": None, "_trainer": None}
