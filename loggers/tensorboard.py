"""The default logger."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from treadle.notices import did_you_mean, warn
from treadle.storage.files import resolve

from . import files
from .example import has_lazy_layers, rehearsal
from .folder import FolderLogger
from .logger import Params, Silent
from .values import flat_params, prefixed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from treadle.module import Module

    from .events import EventFile


class TensorBoardLogger(FolderLogger):
    """Writes TensorBoard's event files to `save_dir/name/version_N`.

    Args:
        save_dir: A path or an fsspec URL.
        name: The experiment's folder; `None` or `""` for none.
        version: A number N for `version_N`, or a folder's name. By default, the next free number.
        log_graph: Record the model's graph, traced on its `example_input_array`.
        default_hp_metric: With hyperparameters that come without metrics, log `hp_metric` as -1.
            If false, they reach the HParams tab only when they come with metrics.
        prefix: Goes before each metric's name, with a hyphen.
        sub_dir: A folder within the run's, for the event files.
        flush_secs: Paces uploads to a URL. A local file gets each point at once.
        filename_suffix: Ends the names of the event files.
        max_queue: As for `SummaryWriter`. It bears only on the charts of `add_scalars`.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "treadle_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        *,
        flush_secs: int = 30,
        filename_suffix: str = "",
        max_queue: int = 10,
        **others: Any,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        for key in others:  # Lightning passes on any of `SummaryWriter`'s, such as `purge_step`.
            nearest = did_you_mean(key, inspect.signature(TensorBoardLogger).parameters)
            advice = nearest or " Of SummaryWriter's it takes flush_secs, filename_suffix and max_queue."
            raise TypeError(f"TensorBoardLogger has no argument {key!r}.{advice}")
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._flush_secs, self._filename_suffix, self._max_queue = flush_secs, filename_suffix, max_queue
        self._events: EventFile | None = None
        self._writer: SummaryWriter | None = None

    @property
    def log_dir(self) -> str:
        """This run's folder, or `sub_dir` within it."""
        return os.path.join(super().log_dir, self.sub_dir) if self.sub_dir else super().log_dir

    @property
    def experiment(self) -> SummaryWriter:
        """A `SummaryWriter`, for images, histograms and the like."""
        if not self._writes:
            return cast("SummaryWriter", Silent())
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A live reader follows only a folder's newest file, so the writer gets ours for its own.
            events = self._open_events()
            with tempfile.TemporaryDirectory() as scratch:
                writer = SummaryWriter(
                    scratch,
                    max_queue=self._max_queue,
                    flush_secs=self._flush_secs,
                    filename_suffix=self._suffix,
                )
                outlet: Any = writer.file_writer
                outlet.close()
            outlet.event_writer, writer.log_dir = events, self.log_dir
            self._writer = writer
        return self._writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write one point. A value that is a dict becomes one chart with a curve for each key."""
        if not self._writes:
            return
        metrics = prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR)
        if dict in map(type, metrics.values()):
            metrics = dict(metrics)
            for name in [name for name, value in metrics.items() if type(value) is dict]:
                self.experiment.add_scalars(name, metrics.pop(name), step)
        self._open_events().add_scalars(metrics, step)

    def log_hyperparams(
        self, params: Params, metrics: Mapping[str, float] | float | None = None, step: int | None = None
    ) -> None:
        """Add to `hparams.yaml`. The HParams tab keeps a run's first set, with `metrics` as its columns."""
        known = repr(self.hparams)  # Text, since NaN differs from itself.
        super().log_hyperparams(params)
        if not self._writes or (
            metrics is None and (repr(self.hparams) == known or not self._default_hp_metric)
        ):
            return
        values = (
            metrics if isinstance(metrics, Mapping) else {"hp_metric": -1 if metrics is None else metrics}
        )
        columns = [] if metrics is None else list(prefixed(values, self._prefix, self.LOGGER_JOIN_CHAR))
        self._open_events().add_hparams(flat_params(self.hparams), columns)
        self.log_metrics(values, step)

    def log_graph(self, model: Module, input_array: Any = None) -> None:
        """With `log_graph=True`, trace the model on `input_array` or its `example_input_array`."""
        if not (self._log_graph and self._writes) or self._resumed_at is not None:
            return
        example = model.example_input_array if input_array is None else input_array
        if example is None or isinstance(example, Mapping) or has_lazy_layers(model):
            warn(
                "log_graph=True records no graph here. It needs a module with no lazy layers, and an"
                " `example_input_array` that is a tensor or a tuple of forward's arguments."
            )
            return
        with rehearsal(model, example) as inputs:
            self.experiment.add_graph(model, inputs)

    def save(self) -> None:
        """Make sure that readers can see all that was logged."""
        for part in (self._writer, self._events):
            if part:
                part.flush()

    @property
    def _suffix(self) -> str:
        return f".{self._mark}{self._filename_suffix}"

    def _open_events(self) -> EventFile:
        if self._events is None:
            from .events import EventFile

            self._start_writing()
            self._events = EventFile(resolve(self.log_dir), self._suffix, self._flush_secs)
        return self._events

    def _written(self) -> dict[str, int]:
        from fsspec import url_to_fs

        fs, folder = url_to_fs(resolve(self.log_dir))
        fs.invalidate_cache(folder)
        found = fs.find(folder, maxdepth=2, detail=True)  # `add_scalars` writes one folder down.
        sizes = {
            os.path.relpath(p, folder): info["size"] for p, info in found.items() if f".{self._mark}" in p
        }
        if self._events and (file := self._events.file):  # Its upload may be late.
            sizes[os.path.basename(file.url)] = file.size
        return sizes

    def _take_back(self, written: dict[str, int] | None) -> None:
        for name, size in self._written().items():
            if size > (kept := (written or {}).get(name, 0)):
                files.shorten(self._path(name), kept)

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer.filename_suffix = self._filename_suffix  # The user may write on.
        if self._events:
            self._events.close()
        self._writer = self._events = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_events": None, "_writer": None}
