"""What a fit reports about itself as it goes: its summary file, and advice if it waits for its data."""

import time
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..checkpoint.runs.lineage import Lineage
from ..context import RunContext
from ..utils import files
from ..utils.messages import notice
from .recording import SummaryWriter, run_folder

_SECONDS_BETWEEN_CHECKS = 30  # Any sooner, starting the loader's workers may outweigh all else.


class FitReport:
    """Follows one fit. Its methods need no other rank, so the loop may call them at any time."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._summary: SummaryWriter | None = None
        self._batches_at_start = 0
        self._may_advise = False
        self._next_advice_at = 0.0

    def begin(self, lineage: Lineage) -> None:
        """Write the summary of the run that the fit has turned out to be, if it has a folder."""
        if self._summary is None and (folder := run_folder(self._context)):
            if not files.is_url(folder):  # There, the age of the summary tells whether the run is alive.
                lineage.show_alive(folder)
            self._summary = SummaryWriter(self._context, lineage.record, folder)
        if self._summary is not None:
            self._summary.note_settings()

    def begin_training(self, lineage: Lineage) -> None:
        """Called when the set-up is over, and there is something to train."""
        self.begin(lineage)
        self._batches_at_start = self._context.progress.total_batches
        self._next_advice_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        self._may_advise = self._context.strategy.is_global_zero and not self._context.fast_dev_run

    def update(self) -> None:
        """Bring the summary up to date, and give the advice if it is due."""
        if self._summary is not None:
            self._summary.update()
        if self._may_advise and time.monotonic() > self._next_advice_at:
            self._next_advice_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            self._advise()

    def finish(self, error: BaseException | None) -> None:
        """Called however the fit ends, once its checkpoints and logs have been written."""
        if self._summary is not None:
            self._summary.finish(error)
        if self._may_advise and error is None:
            self._advise()

    def _advise(self) -> None:
        spent = self._context.stopwatch.read()
        if spent.is_data_slow(self._context.progress.total_batches - self._batches_at_start):
            self._may_advise = False
            share = spent.data / (spent.total - spent.setup)
            remedy = _remedy(self._context.trainer.train_dataloader)
            notice(f"Waiting for data took {share:.0%} of the training time. {remedy}")


def _remedy(user_loaders: Any) -> str:
    """What would most likely make the training loaders faster."""
    if isinstance(user_loaders, Mapping):
        user_loaders = list(user_loaders.values())
    several = user_loaders if isinstance(user_loaders, list | tuple) else [user_loaders]
    loaders = [one for one in several if isinstance(one, DataLoader)]
    if not loaders:
        return "Read it through a DataLoader with num_workers, or prepare it ahead of training."
    if not all(loader.num_workers for loader in loaders):
        return "Give the DataLoader num_workers, or pass autotune=True to the Trainer."
    if not all(loader.persistent_workers for loader in loaders):
        return "Give the DataLoader persistent_workers=True or more num_workers, or pass autotune=True."
    return "Raise the DataLoader's num_workers if there are idle cores, or make each sample cheaper to load."
