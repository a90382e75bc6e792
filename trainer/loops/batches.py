"""One batch of any stage: fetch it, move it, and run its splits and their optimizers' turns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor

from .. import randomness
from ..data.batches import leading_size
from ..data.feed import Feed
from ..optimization.base import Updates
from ..parts import Parts
from ..state import Entry, Request, Stage
from .control import Control
from .epoch import HOOK_NAMES, Epoch
from .filler import Filler
from .last_batch import LastBatch
from .steps import Arguments, Step
from .tbptt import Split, cut, size_across_time, take_hiddens
from .transfer import transfers_of

# What came of asking for the next batch. One is put back if its start hook asks to stop.
Outcome = Literal["ran", "put back", "no more"]


class BatchRunner:
    """Runs the batches of one stage. Plain training is the case of one split and one turn."""

    def __init__(
        self, parts: Parts, control: Control, last: LastBatch, stage: Stage, step: Step, updates: Updates
    ) -> None:
        self._parts, self._control, self._last, self._step = parts, control, last, step
        self._module, self._tape, self._strategy = parts.module, parts.book.tape, parts.strategy
        self._is_training = stage is Stage.TRAINING
        self._is_shared = parts.strategy.world_size > 1
        self._takes_hiddens = "hiddens" in step.names
        self._is_time_first = parts.module.tbptt_time_dim == 0
        self._on_start = getattr(parts.hooks, f"on_{HOOK_NAMES[stage]}_batch_start")
        self._on_end = getattr(parts.hooks, f"on_{HOOK_NAMES[stage]}_batch_end")
        self._may_put_back = bool(self._on_start) and parts.state.fn is Entry.FITTING
        self._fetch = parts.profiled("data", Feed.next)
        self._transfers = transfers_of(parts)
        self.updates = updates
        self.call: Callable[[Arguments], Any] = lambda arguments: None
        self.random_before_batch: randomness.RandomState | None = None
        """While a batch that may yet be put back is under way: the streams as they were before it."""
        self._ended: tuple[Any, Any, tuple[int, ...]] | None = None
        self._filler = Filler(parts)

    def use(self, call: Callable[[Arguments], Any]) -> None:
        """Run each step through this function."""
        cache_casts = self._module.automatic_optimization
        self.call = self._parts.profiled("forward", self._parts.precision.wrap(call, cache_casts))

    def run(self, epoch: Epoch, feed: Feed, closes_window: bool = False) -> Outcome:
        """Run the feed's next batch, up to its end hook."""
        if self._may_put_back:
            self._bookmark(feed, True)
        fetched = self._fetch(feed)
        if self._is_shared:
            self._filler.note(feed, fetched)
        if fetched is None:
            return self._stand_in(epoch, feed, closes_window)
        batch, size = fetched
        for transfer in self._transfers:
            batch = transfer(batch, epoch.loader_idx)
        if size is None:
            size = size_across_time(batch) if self._is_time_first else leading_size(batch)
        indices = (feed.position, epoch.loader_idx) if epoch.has_several_loaders else (feed.position,)
        self._tape.begin_batch(
            epoch.loader_idx, self._parts.progress.global_step if self._is_training else None, size
        )
        if self._on_start and not self._may_begin(batch, indices):
            return "put back"
        if self._is_shared:
            self._strategy.begin_batch(True)
        first_row = epoch.outputs.count
        output = self._run_batch(epoch, batch, size, feed.position, closes_window)
        self._last.steps = (epoch, first_row, epoch.outputs.count)
        self._last.size, self._last.indices = size or 1, feed.stream.indices
        self._ended = (output, batch, indices) if self._on_end else None
        return self._count(epoch, feed)

    def announce_end(self) -> None:
        """Call the end hook of the batch that ran, once the loop has counted it."""
        if self._on_end and self._is_shared:
            with self._strategy.batch_hook(is_start=False):
                self._call_end_hook()
        elif self._on_end:
            self._call_end_hook()
        if self._parts.profiler:
            self._parts.profiler.step()

    def _call_end_hook(self) -> None:
        if self._ended is not None:  # A filler has none.
            (output, batch, indices), self._ended = self._ended, None
            output = _as_lightning_passes(output) if self._is_training else output
            for listener in self._on_end:
                listener(output, batch, *indices)

    def _run_batch(
        self, epoch: Epoch, batch: Any, size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        module = self._module
        if self._takes_hiddens and not module.tbptt_carry_hiddens:
            epoch.hiddens.clear()
        if not module.truncated_bptt_steps or not (self._is_training or self._takes_hiddens):
            return self._run_steps(epoch, ((batch, 0, 1),), size, batch_idx, closes_window)
        splits = cut(module, batch)
        missing = max(self._strategy.gather_objects(len(splits))) - len(splits)
        output = self._run_steps(epoch, splits, size, batch_idx, closes_window and not missing)
        if missing:  # Another process's batch is longer.
            with self._filler.running(epoch) as scratch:
                self._run_steps(scratch, splits[-1:] * missing, 0, batch_idx, closes_window)
        self._tape.set_split(0)
        return output

    def _run_steps(
        self, epoch: Epoch, splits: Sequence[Split], size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        """The nest: for each split, each optimizer's step, backward pass and, when it is due, update."""
        updates, loader_idx = self.updates, epoch.loader_idx
        updates_always = self._is_training and self._parts.settings.updates.accumulate == 1
        for split_idx, (split, length, share) in enumerate(splits):
            is_final = updates_always or (closes_window and split_idx == len(splits) - 1)
            if length:
                self._tape.set_split(length)
            for optimizer_idx in updates.turns():
                arguments = (split, batch_idx, optimizer_idx, epoch.hiddens.get(optimizer_idx), loader_idx)
                updates.before_step((1 if size is None else size) * (length or 1))
                kept = output = self.call(arguments)
                if self._takes_hiddens:
                    kept, epoch.hiddens[optimizer_idx] = take_hiddens(output, self._step.name, bool(length))
                known = self._tape.known_size() if size is None else size
                weight = None if known is None else known * (length or 1)
                tags = (batch_idx, split_idx, optimizer_idx, loader_idx, known or 1, weight or length or 1)
                if not epoch.outputs.add(tags, kept):
                    self._last.hold(epoch, tags, kept)
                updates.backward(optimizer_idx, output, weight, share, is_final)
                if is_final:
                    updates.update(optimizer_idx, partial(self._run_again, arguments, weight))
            if is_final:
                updates.end_split()
        return output

    def _run_again(self, arguments: Arguments, weight: int | None) -> None:
        """Evaluate a step once more for a closure. It was collected and logged the first time."""
        _, _, optimizer_idx, *_ = arguments
        with self._tape.muted():
            self.updates.backward(optimizer_idx, self.call(arguments), weight, 1, True)

    def _may_begin(self, batch: Any, indices: tuple[int, ...]) -> bool:
        """Call the start hook, and return whether the batch is still wanted."""
        with self._strategy.batch_hook(is_start=True):
            state, answer = self._parts.state, self._on_start(batch, *indices)
        if self._is_training and isinstance(answer, int) and answer == -1:
            state.requests |= Request.END_EPOCH
        if not (state.requests and state.requests & (Request.TERMINATE | Request.END_EPOCH)):
            return True
        agreed = self._control.settle(everyone_asks=False, hold_signals=True)
        if agreed & Request.END_EPOCH:
            self.random_before_batch = None
        elif agreed & Request.TERMINATE:
            self._tape.forget_batch()
            randomness.restore(self.random_before_batch or {})
        return not agreed & (Request.TERMINATE | Request.END_EPOCH)

    def _bookmark(self, feed: Feed, on: bool) -> None:
        self.random_before_batch = randomness.capture() if on else None
        feed.bookmark(on)

    def _count(self, epoch: Epoch, feed: Feed) -> Outcome:
        feed.position += 1
        epoch.batches_done += 1
        if self._may_put_back:
            self._bookmark(feed, False)
        if self._is_shared and (others := self._strategy.end_batch()):
            self._parts.state.requests |= others
        return "ran"

    def _stand_in(self, epoch: Epoch, feed: Feed, closes_window: bool) -> Outcome:
        """This process has no batch. While others have one, it keeps their collectives going."""
        if not self._strategy.begin_batch(False):
            self._bookmark(feed, False)
            self._parts.state.requests |= self._strategy.end_batch() or Request.NONE
            if feed.position == 0:
                raise feed.empty_error(epoch.number)
            return "no more"
        batch = self._filler.batch
        self._tape.begin_batch(
            epoch.loader_idx, self._parts.progress.global_step if self._is_training else None, 0
        )
        with self._filler.running(epoch) as scratch:
            for transfer in self._transfers:
                batch = transfer(batch, epoch.loader_idx)
            self._run_batch(scratch, batch, 0, feed.position, closes_window)
        return self._count(epoch, feed)


def _as_lightning_passes(output: Any) -> Any:
    """A training step's output, as the `outputs` of `on_train_batch_end`."""
    if output is None or isinstance(output, Tensor):
        return {} if output is None else {"loss": output.detach()}
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return {**output, "loss": loss.detach()}
    return output
