"""Writes a fit's summary as it goes, and files an evaluation under the run whose weights it used."""

import itertools
import math
import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from treadle.callbacks import EarlyStopping, ModelCheckpoint
from treadle.loggers import files as log_files
from treadle.loggers.folder import FolderLogger

from ..checkpoint.resume.state import Checkpoint
from ..checkpoint.runs.identity import RunRecord
from ..context import RunContext
from ..state import Stage, StopReason
from ..utils import files
from ..utils.messages import notice, printable
from .run_settings import settings_of_fit
from .summary import (
    EVALUATION_FILE,
    EVALUATIONS_FOLDER,
    SUMMARY_FILE,
    Best,
    Evaluation,
    Metrics,
    RunSummary,
    timestamp,
)

_TRAINING_PER_WRITE = 200  # After a write, the next waits this many times as long as that one took.
_SECONDS_BETWEEN_UPLOADS = 60


def run_folder(context: RunContext) -> str | None:
    """The folder that holds this run alone. It is `None` without a logger, and on every rank but 0."""
    has_log_folder = any(logger.log_dir for logger in context.writing_loggers)
    savers = [callback for callback in context.callbacks if isinstance(callback, ModelCheckpoint)]
    saves_there = bool(context.writing_loggers) and any(saver.given_dirpath is None for saver in savers)
    return files.resolve(context.log_dir) if has_log_folder or saves_there else None


class SummaryWriter:
    """Keeps the summary in a run's folder current. A resume takes over the file that its run began.

    For a URL, all reading and writing is done in the background, so that an outage does not stop training.
    """

    def __init__(self, context: RunContext, record: RunRecord, folder: str) -> None:
        self._context = context
        self._writes = log_files.Writes()
        self._next_write_at = 0.0
        self._experiment = record.experiment
        self._folder = folder
        self._file: tuple[str, RunSummary | None] | None = None  # Its path, and what an earlier fit wrote.
        self._summary = RunSummary(
            id=record.id,
            status="running",
            started_at=timestamp(),
            updated_at=timestamp(),
            settings={},
            parent_id=record.parent_id,
            parent_checkpoint=record.parent_path,
        )
        self._to_store = self._summary

    def note_settings(self) -> None:
        """Read the settings, and write the file. Some are known only once the loaders have been made."""
        self._summary.settings = settings_of_fit(self._context, self._experiment)
        self._next_write_at = 0
        self.update()

    def update(self) -> None:
        """Write the present state, unless the last write is too recent for that to be cheap."""
        began = time.monotonic()
        if began < self._next_write_at:
            return
        self._write(self._context.metric_tracker.logged)  # Reading these waits for no device.
        pause = _SECONDS_BETWEEN_UPLOADS if files.is_url(self._folder) else 0
        self._next_write_at = began + max(pause, _TRAINING_PER_WRITE * (time.monotonic() - began))

    def finish(self, error: BaseException | None) -> None:
        """Write how the fit ended."""
        state, tracker, summary = self._context.state, self._context.metric_tracker, self._summary
        summary.stop_reason = state.stop_reason.value if state.stop_reason else None
        is_halted = state.stop_reason in (StopReason.SIGNAL, StopReason.TERMINATED)
        if error is not None and not (state.signal or isinstance(error, KeyboardInterrupt)):
            summary.status, summary.error = "failed", type(error).__name__
        else:
            summary.status = "interrupted" if is_halted or error is not None else "finished"
        self._write(tracker.logged if error else tracker.latest())
        self._writes.close("interrupted")  # One last try, since the loggers have waited out any outage.

    def _write(self, metrics: Metrics) -> None:
        context, summary = self._context, self._summary
        curves = {name: curve for name, curve in context.curves.items() if curve.lowest < math.inf}
        summary.updated_at = timestamp()
        summary.epoch, summary.global_step = context.progress.epoch, context.progress.global_step
        summary.last_metrics = dict(metrics)
        summary.lowest_metrics = {name: curve.lowest for name, curve in curves.items()}
        summary.highest_metrics = {name: curve.highest for name, curve in curves.items()}
        summary.best = _best(context)
        summary.time = context.stopwatch.read()
        self._to_store = replace(summary)
        try:
            self._writes.run(self._folder, self._store)
        except OSError as error:  # It must neither end the run, nor hide the error that does.
            notice(printable(f"The run's summary could not be written: {error}"))

    def _store(self) -> None:
        summary = self._to_store
        path, earlier = self._file = self._file or _own_summary(self._folder, summary.id)
        if earlier is not None:
            summary = replace(summary, started_at=earlier.started_at, time=earlier.time + summary.time)
        log_files.replace(path, summary.to_bytes())


def _own_summary(folder: str, run_id: str) -> tuple[str, RunSummary | None]:
    """This run's file and its content, or else a free name. An explicit version may hold several runs."""
    paths = files.numbered_paths(folder, SUMMARY_FILE)
    while files.exists(path := next(paths)):
        with suppress(ValueError):
            if (summary := RunSummary.read(path)).id == run_id:
                return path, summary
    return path, None


def _best(context: RunContext) -> Best | None:
    for callback in context.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.monitor is not None:
            state = ModelCheckpoint.state_dict(callback)  # Unlike `best_model_path`, it waits for no write.
            return Best(
                callback.monitor, callback.mode, state["best_model_score"], state["best_model_path"] or None
            )
    for callback in context.callbacks:
        if isinstance(callback, EarlyStopping):
            score = float(callback.best_score)
            return Best(callback.monitor, callback.mode, score if math.isfinite(score) else None)
    return None


class EvaluationRecorder:
    """Files an evaluation in `evaluations/` within the folder of the run that trained the weights.

    Args:
        context: The evaluation's objects.
        stage: What it runs.
        run_id: The run that trained the weights.
        checkpoint: The file that holds them, or `None` if they are in memory, after a fit.
    """

    def __init__(self, context: RunContext, stage: Stage, run_id: str, checkpoint: Checkpoint | None) -> None:
        self._context = context
        self._stage = stage
        self._run_id = run_id
        self._step = checkpoint.get("global_step", 0) if checkpoint else context.progress.global_step
        self._loggers = [logger for logger in context.writing_loggers if isinstance(logger, FolderLogger)]
        self._run_folder = self._folder_of(checkpoint) if checkpoint and context.writing_loggers else None
        self._name = f"{stage}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"

    def move_loggers(self) -> None:
        """Have loggers that would start a new version write to the evaluation's own folder instead."""
        if self._run_folder is not None:
            for logger in self._loggers:
                logger.borrow_folder(os.path.join(self._run_folder, EVALUATIONS_FOLDER, self._name))

    def record(self, metrics: Metrics) -> None:
        """Write the results. If the run's folder was not found, they go into this Trainer's log folder."""
        folder = self._run_folder or run_folder(self._context)
        if folder is None or not metrics:
            return
        evaluation = Evaluation(
            self._run_id, self._stage, timestamp(), self._context.ckpt_path, self._step, metrics
        )
        path = os.path.join(folder, EVALUATIONS_FOLDER, self._name, EVALUATION_FILE)
        writes = log_files.Writes()
        writes.run(path, partial(log_files.replace, path, evaluation.to_bytes()))
        writes.close("success")

    def _folder_of(self, checkpoint: Checkpoint) -> str | None:
        """The writable folder with the run's summary: above the checkpoint, or where its logger was."""
        above, separator, _ = files.resolve(str(self._context.ckpt_path)).rpartition(f"{os.sep}checkpoints")
        candidates = [above] if separator else []
        versions = [state["version"] for _, state in checkpoint.get("loggers", ()) if "version" in state]
        for logger, version in itertools.product(self._loggers, versions):
            candidates.append(files.resolve(logger.folder_of(version)))
        for folder in candidates:
            is_writable = files.is_url(folder) or os.access(folder, os.W_OK)
            if is_writable and _own_summary(folder, self._run_id)[1] is not None:
                return folder
        return None
