"""The batch that ran last, kept so that it costs nothing until a hook asks for it."""

from typing import Any

import torch

from .. import nested
from ..results import BatchResult, OutputStore, StepResult
from ..results.store import Tags
from ..results.types import Steps
from .epoch import Epoch

Unkept = dict[int, tuple[Tags, Any]]  # By row: outputs that the epoch's store no longer keeps whole.


class LastBatch:
    """Where the latest batch's steps are."""

    def __init__(self) -> None:
        self.steps: tuple[Epoch, int, int, Unkept] | None = None  # Its epoch, and its first and last rows.
        self.size = 0
        self.indices: Any = None

    def result(self) -> BatchResult[Any]:
        """The latest batch's steps."""
        if self.steps is None:
            raise RuntimeError(
                "No batch has run yet, so there is no trainer.last_batch. Read it in a later hook."
            )
        epoch, first, end, unkept = self.steps
        steps: list[StepResult[Any]] = list(
            Steps(epoch.outputs, epoch.outputs.rows(first)[: end - first], epoch.number)
        )
        for row, (tags, output) in unkept.items():
            store = OutputStore(2**62, True, torch.device("cpu"))
            store.add(tags, nested.map_tensors(output, torch.Tensor.cpu))
            steps[row - first] = Steps[Any](store, store.rows(), epoch.number)[0]
        return BatchResult(tuple(steps))
