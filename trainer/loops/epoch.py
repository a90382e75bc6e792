"""One epoch of one stage: what it has collected, and the order of events at its end."""

from typing import Any, NamedTuple

from ..context import RunContext
from ..core.hooks import Hook
from ..metrics.stage_metrics import Scope, StageMetrics
from ..results import EpochResult, OutputStore
from ..results.types import FrozenMetrics
from ..state import Stage, TrainerFn
from ..utils import nested
from .requests import Requests


class _Ending(NamedTuple):
    """One of the hooks at an epoch's end, and the scope of what it logs."""

    hook: Hook
    scope: Scope
    takes_result: bool


class Epoch:
    """The outputs, logged values and carried `hiddens` of an epoch."""

    def __init__(self, context: RunContext, stage_metrics: StageMetrics, keep: bool | None = None) -> None:
        self._context, self.metrics, self.stage, self.number = (
            context,
            stage_metrics,
            stage_metrics.stage,
            context.progress.epoch,
        )
        hooks, settings = context.hooks.of_stage(self.stage), context.settings.outputs
        self._endings = (
            _Ending(hooks.reader, "result", takes_result=True),
            _Ending(hooks.epoch_end, "epoch", takes_result=False),
            _Ending(context.hooks.on_epoch_result, "epoch", takes_result=True),
            _Ending(
                context.hooks.last_of_epoch_end() if self.stage is Stage.TRAINING else Hook(), "epoch", False
            ),
        )
        has_reader = (
            hooks.reader or context.hooks.on_epoch_result or context.state.fn is not TrainerFn.FITTING
        )
        keep = settings.keep if keep is None else keep
        self.outputs = OutputStore(
            settings.memory, True if has_reader and keep is None else keep, context.strategy.root_device
        )
        self.hiddens: dict[int, Any] = {}
        self.batches_done = 0
        self.loader_idx = 0
        self.has_several_loaders = len(stage_metrics.loader_names) > 1
        self.is_complete = True
        self.batch_start: tuple[int, int] | None = None
        """While a fit's batch is under way: the log's tick and the number of outputs before it."""
        self._endings_begun = self._listeners_left = 0
        self._is_in_listener = False
        self._all_outputs: OutputStore | None = None

    def open(self) -> None:
        """Have what is logged from now on count toward this epoch."""
        self._context.metric_tracker.buffer.open_stages.append(self.metrics)
        self.resume_logging()

    def resume_logging(self) -> None:
        """Return to this epoch, after a batch or after a validation within it."""
        self._context.state.stage = self.stage
        self._context.metric_tracker.buffer.enter(self.metrics, "epoch")

    def end(self, requests: Requests, feeds_monitors: bool) -> bool:
        """Run the epoch-end hooks that have not yet run, and return whether all of them did."""
        metric_tracker = self._context.metric_tracker
        metric_tracker.reduce(self.metrics, feeds_monitors)
        self._finish_ending(feeds_monitors)
        for number, ending in enumerate(self._endings, 1):
            if ending.hook and number > self._endings_begun:
                if not requests.should_continue():
                    return False
                self._endings_begun, self._listeners_left = number, len(ending.hook)
                self._finish_ending(feeds_monitors)
        metric_tracker.buffer.enter(self.metrics, "closed")
        return requests.should_continue()

    def _finish_ending(self, feeds_monitors: bool) -> None:
        """Call the listeners that the latest hook has left. One of them may save, and a resume gets here."""
        if not self._listeners_left:
            return
        hook, scope, takes_result = self._endings[self._endings_begun - 1]
        self._context.metric_tracker.buffer.enter(self.metrics, scope)
        arguments = (self.result(),) if takes_result else ()
        self._listeners_left = min(self._listeners_left, len(hook))
        while self._listeners_left:
            self._listeners_left, self._is_in_listener = self._listeners_left - 1, True
            hook[-1 - self._listeners_left](*arguments)
            self._is_in_listener = False
        self._context.metric_tracker.reduce(self.metrics, feeds_monitors)

    @property
    def is_within_batch(self) -> bool:
        """Whether a batch's hooks or steps have begun, and it has not been counted."""
        log_buffer = self._context.metric_tracker.buffer
        return (
            self.batch_start is not None
            and log_buffer.tick > self.batch_start[0]
            and not log_buffer.is_tentative
        )

    def undo_failure(self) -> bool:
        """After an exception, have the failed batch or end hook come again.

        Returns whether one of the batch's steps had returned, so that its backward pass may have begun.
        """
        self._listeners_left += self._is_in_listener
        if self.batch_start is None:
            return False
        (tick, count), self.batch_start = self.batch_start, None
        has_stepped = self.outputs.count > count
        if self._context.metric_tracker.buffer.tick > tick:
            self._context.metric_tracker.buffer.discard_batch()
        self.outputs.truncate(count)
        return has_stepped

    def close(self) -> EpochResult[Any]:
        """Write what is still unwritten, however the epoch ended, and return its result."""
        metric_tracker = self._context.metric_tracker
        if self.stage is not Stage.TRAINING:
            metric_tracker.write_points(self.metrics)
        metric_tracker.write_epoch(self.metrics)
        metric_tracker.reduce(
            self.metrics, monitor=False
        )  # Finds something only if the epoch was broken off.
        metric_tracker.buffer.open_stages.remove(self.metrics)
        metric_tracker.buffer.enter(self.metrics, "closed")
        self.metrics.reset_metric_objects()
        return self.result()

    def result(self) -> EpochResult[Any]:
        """The steps of all processes, and the metrics so far."""
        strategy = self._context.strategy
        if strategy.world_size > 1 and self._all_outputs is None:
            self._all_outputs = self.outputs.joined(
                strategy.global_rank, strategy.world_size, strategy.broadcast
            )
        outputs = self.outputs if self._all_outputs is None else self._all_outputs
        metrics = FrozenMetrics(self.metrics.metrics)
        return EpochResult(self.stage, self.number, self.is_complete, metrics, outputs, outputs.final_rows())

    def state_dict(self, scalars_only: bool = False) -> dict[str, Any]:
        """All that the epoch holds, apart from its ledger."""
        return {
            "place": (self.number, self.batches_done, self.loader_idx, self.is_complete, self._endings_begun),
            "listeners_left": self._listeners_left,
            "outputs": self.outputs.state_dict(scalars_only),
            "hiddens": dict(self.hiddens),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        place = state["place"]
        self.number, self.batches_done, self.loader_idx, self.is_complete, self._endings_begun = place
        self._listeners_left = state["listeners_left"]
        if len(self.outputs) == 0:
            self.outputs.load_state_dict(state["outputs"])
        self.hiddens = nested.map_tensors(
            state["hiddens"], lambda t: t.to(self._context.strategy.root_device)
        )
