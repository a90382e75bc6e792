"""One call of `validate`, `test` or `predict`."""

from typing import Any

from treadle.callbacks.tables import print_metrics

from .. import randomness
from ..notices import notice
from ..results import EpochResult
from ..state import Stage
from ..storage import files
from .run import Run


class EvaluationRun(Run):
    """One epoch of one stage."""

    def prepare(self, stage: Stage, ckpt_path: files.PathLike | None, weights_only: bool | None) -> None:
        """Check the step and the data before anything is written, then set up and load the weights."""
        self.step(stage)
        self.source(stage.data_name)
        checkpoint = self.read(ckpt_path, weights_only)
        if checkpoint is not None:
            notice(f"Using the weights in {self.ckpt_path}.")
        self.open_logs()
        self.set_up(checkpoint)

    def evaluate(self, stage: Stage, keep: bool | None, verbose: bool) -> EpochResult[Any]:
        """Run the epoch, up to and including `teardown`."""
        loop = self.evaluation(stage)
        randomness.diverge(self.parts.strategy.global_rank)
        result = loop.run(keep=keep)
        if verbose and result.metrics and self.parts.strategy.is_global_zero:
            print_metrics(result.metrics, f"{stage.hook_name.capitalize()} metric")
        self.tear_down()
        return result
