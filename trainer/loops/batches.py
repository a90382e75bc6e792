"""Runs one batch of any stage: fetches it, moves it, and runs a step for each split and optimizer.

This is the loop's hot path, where every function call shows in the time of a small model's step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Literal

from torch import Tensor

from .. import rng
from ..context import RunContext
from ..data.batches import leading_size
from ..data.limited import LimitedLoader
from ..data.resumable import Fetched
from ..metrics import metric_objects
from ..optimization.base import Updates
from ..results.store import STREAM
from ..state import Request, Stage, TrainerFn
from .epoch import Epoch, LastBatch
from .requests import Requests
from .steps import Arguments, Call, transfers_of
from .tbptt import Split, cut, size_across_time, take_hiddens

# What became of the next batch. It is put back if its start hook asks to stop, and skipped if it is `None`.
BatchOutcome = Literal["ran", "put back", "skipped", "no more"]
_STOPS = Request.TERMINATE | Request.END_EPOCH


class BatchRunner:
    """Runs the batches of one stage. A loop calls `run`, updates its counters, and calls `call_end_hook`.

    Truncated BPTT cuts a batch into splits, and each optimizer has its own step on each split. Plain
    training is the case of one split and one optimizer, and evaluation's `updates` do nothing.
    """

    def __init__(
        self,
        context: RunContext,
        requests: Requests,
        last_batch: LastBatch,
        stage: Stage,
        call: Call,
        updates: Updates,
        takes_hiddens: bool,
    ) -> None:
        self._context, self._requests, self._last_batch, self._stage = context, requests, last_batch, stage
        self._updates, self._takes_hiddens = updates, takes_hiddens
        self._call = replace(call, function=context.profiled("forward", call.function))
        self._fetch: Callable[[LimitedLoader], Fetched | None] = context.profiled("data", LimitedLoader.next)
        self._stopwatch = context.stopwatch
        self.transfers = transfers_of(context)
        """The functions that each batch passes through before its step. `autotune` adds to them."""
        self._log_buffer = context.metric_tracker.buffer
        self._hooks = context.hooks.for_stage(stage)
        self._has_start_hook = bool(self._hooks.batch_start)
        self._has_end_hook = bool(self._hooks.batch_end)
        self._is_training = stage is Stage.TRAINING
        self._may_put_back = self._has_start_hook and context.state.fn is TrainerFn.FITTING
        self._size_of = size_across_time if context.module.tbptt_time_dim == 0 else leading_size
        # In a fit, only training tells how much memory a step needs.
        is_main_stage = self._is_training or context.state.fn is not TrainerFn.FITTING
        self._batches_to_heap_review = int(is_main_stage and context.strategy.root_device.type == "cpu")
        self._end_hook_arguments: tuple[Any, ...] | None = None
        self.rng_before_batch: rng.RNGState | None = None
        """The RNG state from before the present batch was fetched, if a start hook may put it back."""

    def run(self, epoch: Epoch, loader: LimitedLoader, closes_window: bool = False) -> BatchOutcome:
        """Run the loader's next batch, but not its end hook. It may close an accumulation window."""
        if self._may_put_back:
            self._bookmark(loader, True)
        before_fetch = perf_counter()
        fetched = self._fetch(loader)
        self._stopwatch.fetch_seconds += perf_counter() - before_fetch
        if fetched is None:
            return self._run_without_batch(epoch, loader, closes_window)
        batch, size = fetched
        if batch is None:  # It keeps its `batch_idx`, as in a loop over `enumerate(loader)`.
            loader.position += 1
            loader.skipped += 1
            self._bookmark(loader, False)
            return "skipped"
        for transfer in self.transfers:
            batch = transfer(batch, epoch.loader_idx)
        if size is None:
            size = self._size_of(batch)
        batch_idx = loader.position
        hook_indices = (batch_idx, epoch.loader_idx) if epoch.has_several_loaders else (batch_idx,)
        global_step = self._context.progress.global_step if self._is_training else None
        self._log_buffer.begin_batch(epoch.loader_idx, global_step, size)
        if self._has_start_hook and not self._start_hook_accepts(batch, hook_indices):
            return "put back"
        first_row, resumable = epoch.outputs.count, loader.resumable
        epoch.indices = (
            STREAM if resumable.is_stream else None if resumable.is_reordered else resumable.indices
        )
        output = self._run_steps(epoch, self._splits(epoch, batch), size, batch_idx, closes_window)
        self._last_batch.note(epoch, first_row, size or 1, resumable.indices)
        if epoch.has_fields_to_check and output is not None:
            epoch.check_kept_fields()
        if self._has_end_hook:
            outputs = _as_hook_outputs(output) if self._is_training else output
            self._end_hook_arguments = (outputs, batch, *hook_indices)
        return self._count_batch(epoch, loader)

    def _run_steps(
        self, epoch: Epoch, splits: Sequence[Split], size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        """Run the step, backward pass and update of each split and optimizer. Return the last output."""
        call, updates, loader_idx = self._call, self._updates, epoch.loader_idx
        updates_every_split = self._is_training and self._context.settings.updates.accumulate == 1
        for split_idx, (split, length, share) in enumerate(splits):  # `length` is 0 for a whole batch.
            updates_now = updates_every_split or (closes_window and split_idx == len(splits) - 1)
            time_steps = length or 1
            if length:
                self._log_buffer.set_split(length)
            for optimizer_idx in updates.optimizer_indices(time_steps if size is None else size * time_steps):
                arguments = (split, batch_idx, optimizer_idx, epoch.hiddens.get(optimizer_idx), loader_idx)
                kept = output = call.function(*arguments[: call.arity])  # `call(arguments)`, inlined.
                if self._takes_hiddens:
                    kept, epoch.hiddens[optimizer_idx] = take_hiddens(output, self._stage, bool(length))
                # A size that the loader did not know may have been given to `self.log`.
                samples = self._log_buffer.known_size() if size is None else size
                weight = None if samples is None else samples * time_steps
                tags = (batch_idx, split_idx, optimizer_idx, loader_idx, samples or 0, weight or time_steps)
                if not epoch.outputs.add(tags, kept, epoch.indices):
                    self._last_batch.hold(epoch, tags, kept)
                updates.backward(optimizer_idx, output, weight, share, updates_now)
                if updates_now:
                    updates.update(optimizer_idx, partial(self._run_closure, arguments, weight))
            if updates_now:
                updates.end_split()
        if length:
            self._log_buffer.set_split(0)
        return output

    def call_end_hook(self) -> None:
        """Call the end hook of the batch that ran last. The loop calls this once it has counted the batch."""
        if (arguments := self._end_hook_arguments) is not None:
            self._end_hook_arguments = None
            for listener in self._hooks.batch_end:
                listener(*arguments)
        if self._context.is_profiled:
            self._context.profiler.step()

    def _start_hook_accepts(self, batch: Any, hook_indices: tuple[int, ...]) -> bool:
        """Call the start hook, and return whether the batch runs. It does not if the hook asks to stop."""
        state = self._context.state
        returned = self._call_start_hook(batch, hook_indices)
        if self._is_training and isinstance(returned, int) and returned == -1:  # As in Lightning.
            state.pending_requests |= Request.END_EPOCH
        if not (state.pending_requests and state.pending_requests & _STOPS):
            return True
        agreed = self._requests.sync(everyone_asks=False, hold_signals=True)
        if agreed & Request.END_EPOCH:
            self.rng_before_batch = None
        elif agreed & Request.TERMINATE:  # The batch comes again on resume, so undo what it has done.
            self._log_buffer.discard_batch()
            rng.restore(self.rng_before_batch or {})
        return not agreed & _STOPS

    def _call_start_hook(self, batch: Any, hook_indices: tuple[int, ...]) -> object:
        with self._log_buffer.tentative(self._may_put_back):
            return self._hooks.batch_start(batch, *hook_indices)

    def _splits(self, epoch: Epoch, batch: Any) -> Sequence[Split]:
        module = self._context.module
        if self._takes_hiddens and not module.tbptt_carry_hiddens:
            epoch.hiddens.clear()
        is_cut = (self._is_training or self._takes_hiddens) and module.truncated_bptt_steps
        return cut(module, batch) if is_cut else ((batch, 0, 1),)

    def _run_closure(self, arguments: Arguments, weight: int | None) -> None:
        """Run a step again for an optimizer such as LBFGS. Only its first run is collected and logged."""
        _, _, optimizer_idx, *_ = arguments
        with self._log_buffer.muted(), metric_objects.preserved(self._context.module):
            self._updates.backward(optimizer_idx, self._call(arguments), weight, 1, True)

    def _count_batch(self, epoch: Epoch, loader: LimitedLoader) -> BatchOutcome:
        loader.position += 1
        epoch.batches_done += 1
        if self._batches_to_heap_review:
            self._batches_to_heap_review -= 1
            if not self._batches_to_heap_review:
                self._batches_to_heap_review = self._context.heap.review()
        if self._may_put_back:
            self._bookmark(loader, False)
        return "ran"

    def _run_without_batch(self, epoch: Epoch, loader: LimitedLoader, closes_window: bool) -> BatchOutcome:
        self._bookmark(loader, False)
        if loader.position in (0, loader.skipped):
            raise loader.empty_error(epoch.number)
        return "no more"

    def _bookmark(self, loader: LimitedLoader, on: bool) -> None:
        """While this is on, a checkpoint holds the RNG state and the position from before the fetch."""
        self.rng_before_batch = rng.capture() if on else None
        loader.bookmark(on)


def _as_hook_outputs(output: Any) -> Any:
    """Convert a training step's output to the `outputs` that Lightning passes to `on_train_batch_end`."""
    if output is None:
        return {}
    if isinstance(output, Tensor):
        return {"loss": output.detach()}
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return {**output, "loss": loss.detach()}
    return output
