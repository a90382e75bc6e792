"""The `SummaryWriter` that `TensorBoardLogger.experiment` returns."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from .events import EventFile


class RunWriter(SummaryWriter):
    """Writes to the logger's own event files until `detach`, and as any `SummaryWriter` afterwards.

    A live reader follows only a folder's newest file, and a resume must know all that the run wrote.

    Args:
        open_events: Gives the logger's event file in a subfolder, or in the run's folder for `""`.
    """

    def __init__(
        self,
        open_events: Callable[[str], EventFile],
        log_dir: str,
        max_queue: int,
        flush_secs: int,
        filename_suffix: str,
    ) -> None:
        with tempfile.TemporaryDirectory() as scratch:  # The constructor always opens a file.
            super().__init__(
                scratch, max_queue=max_queue, flush_secs=flush_secs, filename_suffix=filename_suffix
            )
            outlet: Any = self.file_writer
            outlet.close()
        outlet.event_writer, self.log_dir = open_events(""), log_dir
        self._open_events: Callable[[str], EventFile] | None = open_events

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Add a point to each curve of one chart. TensorBoard needs a subfolder for each curve."""
        if self._open_events is None:
            super().add_scalars(main_tag, tag_scalar_dict, global_step, walltime)
            return
        for curve, value in tag_scalar_dict.items():
            events = self._open_events(f"{main_tag.replace('/', '_')}_{curve}")
            events.add_scalars({main_tag: value}, global_step, walltime)

    def close(self) -> None:
        """While the run goes on its files stay open, and this only flushes."""
        if self._open_events is None:
            super().close()
        else:
            self.flush()

    def detach(self) -> None:
        """The logger is closing its files. Further calls write to new ones."""
        self._open_events = self.file_writer = self.all_writers = None
