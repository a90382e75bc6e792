"""One call of `validate`, `test` or `predict`, from its set-up to its result."""

import os
from typing import Any

from .. import rng
from ..checkpoint.resume.state import ResumeState
from ..checkpoint.runs.finding import RunFinder
from ..checkpoint.runs.identity import RunRecord
from ..reports.recording import EvaluationRecorder
from ..results import EpochResult
from ..state import Stage
from ..utils import files
from ..utils.messages import notice, printable
from ..utils.tables import print_metrics
from .run import Run


class EvaluationRun(Run):
    """Runs one epoch of one stage. The Trainer calls `find_weights`, and then `evaluate`."""

    _recorder: EvaluationRecorder | None = None  # `None` if no known run has trained the weights.

    def find_weights(
        self,
        stage: Stage,
        ckpt_path: files.PathLike | None,
        weights_only: bool | None,
        own_run: RunRecord | None,
        is_trained_here: bool,
    ) -> ResumeState:
        """Check the step and the data, and read the checkpoint if there is one. Nothing is written yet.

        `own_run` is the run that this Trainer has trained, which `"best"` and `"last"` prefer.
        `is_trained_here` says that it trained this very module.
        """
        self._step_of(stage)
        self._loaders_of(stage.data_name)
        if ckpt_path is None:
            if own_run is not None and is_trained_here:
                self._recorder = EvaluationRecorder(self.context, stage, own_run.id, None)
            return ResumeState()
        path = os.fspath(ckpt_path)
        if ckpt_path in ("last", "best"):
            finder = RunFinder(self.context, self.experiment, own_run, weights_only is not False)
            find = finder.last if ckpt_path == "last" else finder.best
            strategy = self.context.strategy
            path = strategy.broadcast(find() if strategy.is_global_zero else "")
        checkpoint = self._read_checkpoint(path, weights_only)
        record = RunRecord.of_checkpoint(checkpoint, callbacks=())
        differences = "; ".join(record.differences(self.experiment.of_weights().without("seed")))
        changes = f" These differ: {differences}." if differences else ""
        notice(printable(f"Using the weights in {path}.{changes}"))
        self._recorder = EvaluationRecorder(self.context, stage, record.id, checkpoint)
        self._recorder.move_loggers()
        return ResumeState(checkpoint=checkpoint, path=path)

    def evaluate(
        self, stage: Stage, weights: ResumeState, is_new_module: bool, keep: bool | None, verbose: bool
    ) -> EpochResult[Any]:
        """Set up, run the epoch and tear down. Hyperparameters are logged only for a new module."""
        strategy = self.context.strategy
        self._open_logs()
        self._start_reporting()
        self._set_up_model(weights)
        weights.release()
        if is_new_module:
            self._log_hyperparameters()
        loop = self._make_evaluation_loop(stage)
        rng.seed_per_rank(strategy.communicator.data_parallel_rank)
        result = loop.run(keep=keep)
        if verbose and result.metrics and strategy.is_global_zero:
            print_metrics(result.metrics, f"{stage.hook_name.capitalize()} metric")
        if self._recorder is not None and result.complete:
            self._recorder.record(dict(result.metrics))
        self._tear_down()
        return result
