"""The default logger."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

from treadle.utils.files import resolve
from treadle.utils.messages import did_you_mean, warn

from .example import example_forward, has_lazy_layers
from .folder import FolderLogger
from .logger import NoOpExperiment, Params
from .values import flat_params, prefixed

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from treadle.core.module import Module

    from .events import EventFile, Position
    from .summary_writer import RunWriter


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
        max_queue: As for `SummaryWriter`. It bears only on what `experiment` writes after the run has ended.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "experiment": "Override log_metrics or log_hyperparams",
        "_get_next_version": "Pass version=, or override the property version",
        "_sanitize_params": "Override log_hyperparams",
        "NAME_HPARAMS_FILE": "Write a file of that name in log_hyperparams",
    }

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
        self._sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._flush_secs, self._filename_suffix, self._max_queue = flush_secs, filename_suffix, max_queue
        self._events: dict[str, EventFile] = {}  # By subfolder: `add_scalars` has one for each curve.
        self._earlier_files: dict[str, Position] = {}  # Closed ones, and those from before a resume.
        self._writer: RunWriter | None = None

    @property
    def sub_dir(self) -> str | None:
        """The folder within the run's that holds the event files, if any."""
        return self._sub_dir

    @property
    def log_dir(self) -> str:
        """This run's folder, or `sub_dir` within it."""
        return os.path.join(super().log_dir, self.sub_dir) if self.sub_dir else super().log_dir

    @property
    def experiment(self) -> SummaryWriter:
        """A `SummaryWriter`, for images, histograms and the like."""
        if not self._should_write:
            return cast("SummaryWriter", NoOpExperiment())
        if self._writer is None:
            from .summary_writer import RunWriter

            self._writer = RunWriter(
                self._open_events, self.log_dir, self._max_queue, self._flush_secs, self._filename_suffix
            )
        return self._writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write one point. A value that is a dict becomes one chart with a curve for each key."""
        if not self._should_write:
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
        if not self._should_write or (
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
        if not (self._log_graph and self._should_write) or self._resume_position is not None:
            return
        example = model.example_input_array if input_array is None else input_array
        if example is None or isinstance(example, Mapping) or has_lazy_layers(model):
            warn(
                "log_graph=True records no graph here. It needs a module with no lazy layers, and an"
                " `example_input_array` that is a tensor or a tuple of forward's arguments."
            )
            return
        with example_forward(model, example) as inputs:
            self.experiment.add_graph(model, inputs)

    def save(self) -> None:
        """Make sure that readers can see all that was logged."""
        for events in self._events.values():
            events.publish()
        self._file_writes.wait()

    def _open_events(self, subfolder: str = "") -> EventFile:
        if subfolder not in self._events:
            from .events import EventFile

            self._start_writing()
            folder, suffix = self._path(subfolder).rstrip("/"), f".{self._run_tag}{self._filename_suffix}"
            self._events[subfolder] = EventFile(folder, suffix, self._flush_secs, self._file_writes)
        return self._events[subfolder]

    def _log_position(self) -> dict[str, Position]:
        written = {name: at for name, at in self._earlier_files.items() if f".{self._run_tag}" in name}
        for subfolder, events in self._events.items():
            written |= {os.path.join(subfolder, name): at for name, at in events.positions().items()}
        return written

    def _roll_back(self, written: dict[str, Position] | None) -> None:
        from .events import new_file_name
        from .purge import PURGE_SUFFIX, roll_back

        self._earlier_files = dict(written or {})
        folder, purge_name = resolve(self.log_dir), new_file_name(PURGE_SUFFIX)
        self._file_writes.run(
            folder, partial(roll_back, folder, self._run_tag, self._earlier_files, purge_name)
        )

    def _close(self) -> None:
        if self._writer:
            self._writer.detach()
        for events in self._events.values():
            events.close()
        if self._events:
            self._earlier_files = self._log_position()
        self._writer, self._events = None, {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_events": {}, "_writer": None, "_earlier_files": self._log_position()}
