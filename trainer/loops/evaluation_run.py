"""One call of `validate`, `test` or `predict`."""

import os
from typing import Any

from treadle.callbacks.tables import print_metrics

from ..checkpoint.finding import RunFinder
from ..checkpoint.identity import RunRecord
from ..results import EpochResult
from ..state import Stage
from ..utils import files, rng
from ..utils.messages import notice
from .run import Run


class EvaluationRun(Run):
    """One epoch of one stage."""

    def prepare(
        self,
        stage: Stage,
        ckpt_path: files.PathLike | None,
        weights_only: bool | None,
        own_run: RunRecord | None,
    ) -> None:
        """Check the step and the data before anything is written, then set up and load the weights.

        `own_run` is the run that this Trainer has trained, which `"best"` and `"last"` prefer.
        """
        self.step(stage)
        self.loaders_of(stage.data_name)
        checkpoint = self.read(self._locate(ckpt_path, weights_only, own_run), weights_only)
        if checkpoint is not None:
            notice(f"Using the weights in {self.ckpt_path}.")
        self.open_logs()
        self.start_reporting()
        self.set_up(checkpoint)

    def _locate(
        self, ckpt_path: files.PathLike | None, weights_only: bool | None, own_run: RunRecord | None
    ) -> str | None:
        if ckpt_path not in ("last", "best"):
            return None if ckpt_path is None else os.fspath(ckpt_path)
        finder = RunFinder(self.context, self.experiment, own_run, weights_only is not False)
        find, strategy = finder.last if ckpt_path == "last" else finder.best, self.context.strategy
        return strategy.broadcast(find() if strategy.is_global_zero else None)

    def evaluate(self, stage: Stage, keep: bool | None, verbose: bool) -> EpochResult[Any]:
        """Run the epoch, up to and including `teardown`."""
        loop = self.evaluation(stage)
        rng.seed_per_rank(self.context.strategy.global_rank)
        result = loop.run(keep=keep)
        if verbose and result.metrics and self.context.strategy.is_global_zero:
            print_metrics(result.metrics, f"{stage.hook_name.capitalize()} metric")
        self.tear_down()
        return result
