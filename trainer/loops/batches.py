"""One batch of any stage: fetch it, move it, and run its splits and their optimizers' turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from ..context import RunContext
from ..data.batches import leading_size
from ..data.limited import LimitedLoader
from ..data.resumable import Fetched
from ..metrics import stateful
from ..optimization.base import Updates
from ..state import Request, Stage, TrainerFn
from ..utils import rng
from .epoch import Epoch
from .last_batch import LastBatch
from .requests import Requests
from .steps import Arguments, Call
from .tbptt import Split, cut, size_across_time, take_hiddens
from .transfer import transfers_of

# What came of asking for the next batch. One is put back if its start hook asks to stop, and skipped if
# it is `None`.
Outcome = Literal["ran", "put back", "skipped", "no more"]
_STOPS = Request.TERMINATE | Request.END_EPOCH


class BatchRunner:
    """Runs the batches of one stage. Plain training is the case of one split and one turn."""

    def __init__(
        self,
        context: RunContext,
        requests: Requests,
        last: LastBatch,
        stage: Stage,
        call: Call,
        updates: Updates,
        takes_hiddens: bool,
    ) -> None:
        self._context, self._requests, self._last, self._stage = context, requests, last, stage
        self._call = replace(call, function=context.profiled("forward", call.function))
        self._updates, self._takes_hiddens = updates, takes_hiddens
        self._log_buffer, self._hooks = context.metric_tracker.buffer, context.hooks.of_stage(stage)
        self._is_training = stage is Stage.TRAINING
        self._may_put_back = bool(self._hooks.batch_start) and context.state.fn is TrainerFn.FITTING
        self._fetch: Callable[[LimitedLoader], Fetched | None] = context.profiled("data", LimitedLoader.next)
        self._transfers = transfers_of(context)
        self._size_of = size_across_time if context.module.tbptt_time_dim == 0 else leading_size
        self._ended: tuple[Any, ...] | None = None  # The arguments of the end hook that is still to come.
        self.random_before_batch: rng.RNGState | None = None
        """While a batch that may yet be put back is under way: the streams as they were before it."""

    def run(self, epoch: Epoch, feed: LimitedLoader, closes_window: bool = False) -> Outcome:
        """Run the feed's next batch, up to its end hook."""
        if self._may_put_back:
            self._bookmark(feed, True)
        if (fetched := self._fetch(feed)) is None:
            return self._without_batch(epoch, feed, closes_window)
        batch, size = fetched
        if batch is None:
            return self._skip(feed)
        for transfer in self._transfers:
            batch = transfer(batch, epoch.loader_idx)
        size = self._size_of(batch) if size is None else size
        indices = (feed.position, epoch.loader_idx) if epoch.has_several_loaders else (feed.position,)
        if not self._begin(epoch, batch, size, indices):
            return "put back"
        first_row = epoch.outputs.count
        output = self._run_steps(epoch, self._splits(epoch, batch), size, feed.position, closes_window)
        self._last.note(epoch, first_row, size or 1, feed.resumable.indices)
        if self._hooks.batch_end:
            self._ended = (_as_lightning_passes(output) if self._is_training else output, batch, *indices)
        return self._count(epoch, feed)

    def _run_steps(
        self, epoch: Epoch, splits: Sequence[Split], size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        """The nest: for each split, each optimizer's step, backward pass and, when it is due, update."""
        call, updates, loader_idx = self._call, self._updates, epoch.loader_idx
        updates_always = self._is_training and self._context.settings.updates.accumulate == 1
        for split_idx, (split, length, share) in enumerate(splits):
            updates_now = updates_always or (closes_window and split_idx == len(splits) - 1)
            if length:
                self._log_buffer.set_split(length)
            for optimizer_idx in updates.optimizer_indices((1 if size is None else size) * (length or 1)):
                arguments = (split, batch_idx, optimizer_idx, epoch.hiddens.get(optimizer_idx), loader_idx)
                kept = output = call.function(*arguments[: call.arity])  # `call(arguments)`, less a frame.
                if self._takes_hiddens:
                    kept, epoch.hiddens[optimizer_idx] = take_hiddens(output, self._stage, bool(length))
                weight = self._collect(epoch, kept, (batch_idx, split_idx, optimizer_idx), size, length)
                updates.backward(optimizer_idx, output, weight, share, updates_now)
                if updates_now:
                    updates.update(optimizer_idx, partial(self._run_again, arguments, weight))
            if updates_now:
                updates.end_split()
        if length:
            self._log_buffer.set_split(0)
        return output

    def _collect(
        self, epoch: Epoch, output: Any, place: tuple[int, int, int], size: int | None, length: int
    ) -> int | None:
        """Keep a step's output, and return its samples times time steps, if the loader or `log` told them."""
        size = self._log_buffer.known_size() if size is None else size
        weight = None if size is None else size * (length or 1)
        tags = (*place, epoch.loader_idx, size or 1, weight or length or 1)
        if not epoch.outputs.add(tags, output):
            self._last.hold(epoch, tags, output)
        return weight

    def announce_end(self) -> None:
        """Call the end hook of the batch that ran, once the loop has counted it."""
        if (arguments := self._ended) is not None:
            self._ended = None
            for listener in self._hooks.batch_end:
                listener(*arguments)
        if self._context.is_profiled:
            self._context.profiler.step()

    def _begin(self, epoch: Epoch, batch: Any, size: int | None, indices: tuple[int, ...]) -> bool:
        """Begin the batch, and return whether it is still wanted after its start hook."""
        self._begin_logging(epoch, size)
        if not self._hooks.batch_start:
            return True
        state = self._context.state
        with self._log_buffer.tentative(self._may_put_back), self._context.strategy.batch_hook(is_start=True):
            answer = self._hooks.batch_start(batch, *indices)
        if self._is_training and isinstance(answer, int) and answer == -1:
            state.pending_requests |= Request.END_EPOCH
        if not (state.pending_requests and state.pending_requests & _STOPS):
            return True
        agreed = self._requests.sync(everyone_asks=False, hold_signals=True)
        if agreed & Request.END_EPOCH:
            self.random_before_batch = None
        elif agreed & Request.TERMINATE:
            self._log_buffer.discard_batch()
            rng.restore(self.random_before_batch or {})
        return not agreed & _STOPS

    def _begin_logging(self, epoch: Epoch, size: int | None) -> None:
        step = self._context.progress.global_step if self._is_training else None
        self._log_buffer.begin_batch(epoch.loader_idx, step, size)

    def _splits(self, epoch: Epoch, batch: Any) -> Sequence[Split]:
        module = self._context.module
        if self._takes_hiddens and not module.tbptt_carry_hiddens:
            epoch.hiddens.clear()
        is_cut = (self._is_training or self._takes_hiddens) and module.truncated_bptt_steps
        return cut(module, batch) if is_cut else ((batch, 0, 1),)

    def _run_again(self, arguments: Arguments, weight: int | None) -> None:
        """Evaluate a step once more for a closure. It was collected and logged the first time."""
        _, _, optimizer_idx, *_ = arguments
        with self._log_buffer.muted(), stateful.preserved(self._context.module):
            self._updates.backward(optimizer_idx, self._call(arguments), weight, 1, True)

    def _count(self, epoch: Epoch, feed: LimitedLoader) -> Outcome:
        feed.position += 1
        epoch.batches_done += 1
        if self._may_put_back:
            self._bookmark(feed, False)
        return "ran"

    def _skip(self, feed: LimitedLoader) -> Outcome:
        """A `None` batch keeps its `batch_idx`, as in a loop over `enumerate(loader)`."""
        feed.position += 1
        feed.skipped += 1
        self._bookmark(feed, False)
        return "skipped"

    def _without_batch(self, epoch: Epoch, feed: LimitedLoader, closes_window: bool) -> Outcome:
        self._bookmark(feed, False)
        if feed.position in (0, feed.skipped):
            raise feed.empty_error(epoch.number)
        return "no more"

    def _bookmark(self, feed: LimitedLoader, on: bool) -> None:
        self.random_before_batch = rng.capture() if on else None
        feed.bookmark(on)


def _as_lightning_passes(output: Any) -> Any:
    """A training step's output, as the `outputs` of `on_train_batch_end`."""
    if output is None or isinstance(output, Tensor):
        return {} if output is None else {"loss": output.detach()}
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return {**output, "loss": loss.detach()}
    return output
