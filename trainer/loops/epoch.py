"""What the loops collect: one epoch of one stage, with the hooks at its end, and the latest batch in it."""

from typing import Any, NamedTuple

import torch

from ..context import RunContext
from ..core.hooks import Hook
from ..data.epoch_indices import as_sampled
from ..metrics.stage_metrics import Scope, StageMetrics
from ..results import BatchResult, EpochResult, OutputStore
from ..results.store import Tags
from ..results.types import FrozenMetrics, Steps
from ..state import Stage, TrainerFn
from ..utils import nested
from ..utils.messages import notice
from .requests import Requests

_UNLIMITED_BYTES = 2**62


class _EndHook(NamedTuple):
    """One of the hooks at an epoch's end, with the scope in which `self.log` works inside it."""

    listeners: Hook
    scope: Scope
    takes_result: bool


class Epoch:
    """An epoch's step outputs, logged values and carried `hiddens`, and how far it has got.

    A loop calls `open`, runs the batches, and then calls `call_end_hooks` and `close`.
    """

    def __init__(self, context: RunContext, stage_metrics: StageMetrics, keep: bool | None = None) -> None:
        self._context = context
        self.metrics = stage_metrics
        self.stage = stage_metrics.stage
        self.number = context.progress.epoch
        self.hiddens: dict[int, Any] = {}
        """What each optimizer's step carries to the next split in truncated backpropagation."""
        self.batches_done = 0
        self.loader_idx = 0
        self.has_several_loaders = len(stage_metrics.loader_names) > 1
        self.is_complete = True
        """False once the epoch has been cut short."""
        self.before_batch: tuple[int, int] | None = None
        """While a batch is under way, the log buffer's tick and the number of outputs from before it."""

        hooks = context.hooks.for_stage(self.stage)
        monitoring_callbacks = (
            context.hooks.late_train_epoch_end() if self.stage is Stage.TRAINING else Hook()
        )
        self._end_hooks = (
            _EndHook(hooks.reader, "result", takes_result=True),
            _EndHook(hooks.epoch_end, "epoch", takes_result=False),
            _EndHook(context.hooks.on_epoch_result, "epoch", takes_result=True),
            _EndHook(monitoring_callbacks, "epoch", takes_result=False),
        )
        # A listener may save or fail. With these, a resume calls exactly the listeners that are left.
        self._end_hooks_begun = 0
        self._listeners_left = 0
        self._is_in_listener = False

        settings = context.settings.outputs
        if keep is None and settings.keep_outputs is not None:
            keep = bool(settings.keep_outputs)
        is_read = hooks.reader or context.hooks.on_epoch_result or context.state.fn is not TrainerFn.FITTING
        if keep is None and is_read:
            keep = True
        fields = context.kept_fields
        if fields is not None and context.state.fn is TrainerFn.PREDICTING:
            fields = fields.for_predictions()
        self.outputs = OutputStore(settings.output_memory, keep, context.strategy.root_device, fields)
        self.indices: Any = None
        """The present batch's indices in its dataset, as `OutputStore.add` takes them."""
        self.has_fields_to_check = fields is not None
        self._outputs_of_all_ranks: OutputStore | None = None

    def open(self) -> None:
        """Have what is logged from now on count toward this epoch."""
        self._context.metric_tracker.buffer.open_stages.append(self.metrics)
        self.resume_logging()

    def resume_logging(self) -> None:
        """Make this the current epoch again, after a batch or after a validation within it."""
        self._context.state.stage = self.stage
        self._context.metric_tracker.buffer.enter(self.metrics, "epoch")

    def check_kept_fields(self) -> None:
        """Once every loader has given an output, raise if `keep_outputs` names a field that no stage has."""
        context = self._context
        if context.kept_fields is not None and self.loader_idx + 1 >= len(self.metrics.loader_names):
            self.has_fields_to_check = False
            stages = [self.stage]
            if context.state.fn is TrainerFn.FITTING:
                validation = context.stage_loaders.get("val")
                stages = [Stage.TRAINING, *([Stage.VALIDATING] if validation and validation.loaders else [])]
            context.kept_fields.check(self.stage, stages)

    def call_end_hooks(self, requests: Requests, updates_monitors: bool) -> bool:
        """Call the epoch-end hooks that have not yet run. Returns False if the run halts meanwhile.

        Args:
            requests: Handled before each hook, and after the last.
            updates_monitors: Whether callbacks and schedulers that monitor a metric see this epoch's value.
        """
        metric_tracker = self._context.metric_tracker
        metric_tracker.reduce(self.metrics, updates_monitors)
        self._call_listeners_left(updates_monitors)  # A resume may go on in the middle of a hook.
        for number, hook in enumerate(self._end_hooks, 1):
            if hook.listeners and number > self._end_hooks_begun:
                if not requests.should_continue():
                    return False
                self._end_hooks_begun = number
                self._listeners_left = len(hook.listeners)
                self._call_listeners_left(updates_monitors)
        metric_tracker.buffer.enter(self.metrics, "closed")
        return requests.should_continue()

    def _call_listeners_left(self, updates_monitors: bool) -> None:
        """Call the remaining listeners of the hook that began last, and reduce what they log."""
        if not self._listeners_left:
            return
        listeners, scope, takes_result = self._end_hooks[self._end_hooks_begun - 1]
        self._context.metric_tracker.buffer.enter(self.metrics, scope)
        arguments = (self.result(),) if takes_result else ()
        self._listeners_left = min(self._listeners_left, len(listeners))  # A resumed run may have fewer.
        while self._listeners_left:
            listener = listeners[-self._listeners_left]
            self._listeners_left -= 1  # Already, so that a checkpoint which it saves counts it as called.
            self._is_in_listener = True
            listener(*arguments)
            self._is_in_listener = False
        self._context.metric_tracker.reduce(self.metrics, updates_monitors)

    @property
    def is_within_batch(self) -> bool:
        """Whether a batch's steps have begun and it has not been counted, so a resume would repeat it."""
        if self.before_batch is None:
            return False
        tick_before, _ = self.before_batch
        log_buffer = self._context.metric_tracker.buffer
        return log_buffer.tick > tick_before and not log_buffer.is_tentative

    def undo_failure(self) -> bool:
        """After an exception, forget the failed batch or listener, so that it runs again.

        Returns whether one of the batch's steps had returned, so that its backward pass may have begun.
        """
        if self._is_in_listener:
            self._listeners_left += 1
        if self.before_batch is None:
            return False
        tick_before, outputs_before = self.before_batch
        self.before_batch = None
        has_step_returned = self.outputs.count > outputs_before
        log_buffer = self._context.metric_tracker.buffer
        if log_buffer.tick > tick_before:
            log_buffer.discard_batch()
        self.outputs.truncate(outputs_before)
        return has_step_returned

    def close(self) -> EpochResult[Any]:
        """Give the loggers what is still unwritten, however the epoch ended, and return its result."""
        metric_tracker = self._context.metric_tracker
        if self.stage is not Stage.TRAINING:
            metric_tracker.write_points(self.metrics)
        metric_tracker.write_epoch(self.metrics)
        metric_tracker.reduce(self.metrics, monitor=False)  # For an epoch whose end hooks did not run.
        metric_tracker.buffer.open_stages.remove(self.metrics)
        metric_tracker.buffer.enter(self.metrics, "closed")
        self.metrics.reset_metric_objects()
        return self.result()

    def result(self) -> EpochResult[Any]:
        """The steps of all ranks, and the metrics so far. The first call is a collective."""
        strategy, outputs = self._context.strategy, self.outputs
        if strategy.world_size > 1:
            if self._outputs_of_all_ranks is None:
                ranks = strategy.communicator  # Of those that share their data, the first sends its outputs.
                self._outputs_of_all_ranks = outputs.joined(
                    ranks.data_parallel_rank,
                    ranks.data_parallel_size,
                    lambda value, sender: ranks.broadcast(value, sender * ranks.tensor_size),
                )
            outputs = self._outputs_of_all_ranks
        metrics = FrozenMetrics(self.metrics.epoch_values)
        return EpochResult(self.stage, self.number, self.is_complete, metrics, outputs, outputs.final_rows())

    def state_dict(self, scalars_only: bool = False) -> dict[str, Any]:
        """All that the epoch holds apart from `metrics`, which its loop saves."""
        return {
            "number": self.number,
            "batches_done": self.batches_done,
            "loader_idx": self.loader_idx,
            "is_complete": self.is_complete,
            "end_hooks_begun": self._end_hooks_begun,
            "listeners_left": self._listeners_left,
            "outputs": self.outputs.state_dict(scalars_only),
            "hiddens": dict(self.hiddens),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.number = state["number"]
        self.batches_done = state["batches_done"]
        self.loader_idx = state["loader_idx"]
        self.is_complete = state["is_complete"]
        self._end_hooks_begun = state["end_hooks_begun"]
        self._listeners_left = state["listeners_left"]
        self.outputs.load_state_dict(state["outputs"])
        device = self._context.strategy.root_device
        self.hiddens = nested.map_tensors(state["hiddens"], lambda tensor: tensor.to(device))


class LastBatch:
    """Remembers where the latest batch's steps are, and builds `trainer.last_batch` only when it is read."""

    def __init__(self) -> None:
        self.size = 0
        self._rows: tuple[Epoch, int, int] | None = None  # The epoch, and the start and end of its rows.
        self._indices: Any = None
        self._whole_outputs: dict[tuple[int, int], tuple[Tags, Any]] = {}  # By the epoch's `id` and the row.
        self._rows_at_last_hold: object = None
        self._has_told_of_budget = False

    def note(self, epoch: Epoch, first_row: int, size: int, indices: Any) -> None:
        """Record a batch that has run. Its steps are the epoch's outputs from `first_row` on."""
        self._rows = (epoch, first_row, epoch.outputs.count)
        self.size = size
        self._indices = indices

    @property
    def indices(self) -> Any:
        """The batch's indices in its dataset, as its sampler gives them."""
        return as_sampled(self._indices)

    def hold(self, epoch: Epoch, tags: Tags, output: Any) -> None:
        """Keep an output of which the epoch kept only a part, since `trainer.last_batch` is whole."""
        is_new_batch = self._rows_at_last_hold is not self._rows
        if is_new_batch:
            self._whole_outputs = {}
            self._rows_at_last_hold = self._rows
        detached = nested.map_tensors(output, torch.Tensor.detach)
        self._whole_outputs[id(epoch), epoch.outputs.count - 1] = tags, detached
        if epoch.outputs.outgrew_budget and not self._has_told_of_budget:
            self._has_told_of_budget = True
            notice(
                "An epoch's outputs passed output_memory and nothing reads them, so only their scalars are "
                "kept. Pass keep_outputs=True to keep them whole, on disk."
            )

    def kept_steps(self) -> Steps[Any]:
        """The latest batch's steps, with only what the epoch has kept of their outputs."""
        assert self._rows is not None
        epoch, start, end = self._rows
        return Steps(epoch.outputs, epoch.outputs.rows(start)[: end - start], epoch.number)

    def result(self) -> BatchResult[Any]:
        """The latest batch's steps."""
        if self._rows is None:
            raise RuntimeError(
                "No batch has run yet, so there is no trainer.last_batch. Read it in a later hook."
            )
        epoch, start, end = self._rows
        steps = list(self.kept_steps())
        for row in range(start, end):
            if (id(epoch), row) in self._whole_outputs:
                tags, output = self._whole_outputs[id(epoch), row]
                store = OutputStore(_UNLIMITED_BYTES, True, torch.device("cpu"))
                store.add(tags, nested.map_tensors(output, torch.Tensor.cpu))
                steps[row - start] = Steps[Any](store, store.rows(), epoch.number)[0]
        return BatchResult(tuple(steps))
