"""The batch that ran last, kept so that it costs nothing until a hook asks for it."""

from typing import Any

import torch

from ..data.fetching import as_sampled
from ..results import BatchResult, OutputStore
from ..results.store import Tags
from ..results.types import Steps
from ..utils import nested
from ..utils.messages import notice
from .epoch import Epoch


class LastBatch:
    """Where the latest batch's steps are."""

    def __init__(self) -> None:
        self.steps: tuple[Epoch, int, int] | None = None  # Its epoch, its first row, and the row after it.
        self.size = 0
        self._indices: Any = None
        self._held: dict[tuple[int, int], tuple[Tags, Any]] = {}  # By the epoch's `id` and the row.
        self._held_since: object = None
        self._has_told_of_budget = False

    def note(self, epoch: Epoch, first_row: int, size: int, indices: Any) -> None:
        """A batch has run, whose steps are the epoch's from this row on."""
        self.steps, self.size, self._indices = (epoch, first_row, epoch.outputs.count), size, indices

    @property
    def indices(self) -> Any:
        """The batch's indices in its dataset, as its sampler gives them."""
        return as_sampled(self._indices)

    def hold(self, epoch: Epoch, tags: Tags, output: Any) -> None:
        """The epoch has kept only this output's scalars, but `trainer.last_batch` is always whole."""
        if self._held_since is not self.steps:  # This is a new batch.
            self._held, self._held_since = {}, self.steps
        detached = nested.map_tensors(output, torch.Tensor.detach)
        self._held[id(epoch), epoch.outputs.count - 1] = tags, detached
        if epoch.outputs.outgrew_budget and not self._has_told_of_budget:
            self._has_told_of_budget = True
            notice(
                "An epoch's outputs passed output_memory and nothing reads them, so only their scalars are "
                "kept. Pass keep_outputs=True to keep them whole, on disk."
            )

    def result(self) -> BatchResult[Any]:
        """The latest batch's steps."""
        if self.steps is None:
            raise RuntimeError(
                "No batch has run yet, so there is no trainer.last_batch. Read it in a later hook."
            )
        epoch, first, end = self.steps
        steps = list(Steps[Any](epoch.outputs, epoch.outputs.rows(first)[: end - first], epoch.number))
        for row in range(first, end):
            if held := self._held.get((id(epoch), row)):
                store = OutputStore(2**62, True, torch.device("cpu"))
                store.add(held[0], nested.map_tensors(held[1], torch.Tensor.cpu))
                steps[row - first] = Steps[Any](store, store.rows(), epoch.number)[0]
        return BatchResult(tuple(steps))
