"""One batch of any stage: fetch it, move it, and run its splits and their optimizers' turns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import Tensor

from .. import nested, randomness
from ..data.batches import leading_size, time_lengths
from ..data.feed import Feed
from ..data.streams import Fetched
from ..device import move_to
from ..metrics import stateful
from ..notices import warn
from ..optimization.base import Updates
from ..parts import Parts
from ..settings import check_count
from ..state import Entry, Request, Stage
from .control import Control
from .epoch import HOOK_NAMES, Epoch
from .last_batch import LastBatch, Unkept
from .steps import Arguments, Step


class Outcome(Enum):
    """What came of asking for the next batch."""

    RAN = auto()
    PUT_BACK = auto()  # A request came from its start hook.
    NO_MORE = auto()


class BatchRunner:
    """Runs the batches of one stage. Plain training is the case of one split and one turn."""

    def __init__(
        self, parts: Parts, control: Control, last: LastBatch, stage: Stage, step: Step, updates: Updates
    ) -> None:
        self._parts, self._control, self._last, self._step = parts, control, last, step
        self._module, self._tape, self._strategy = parts.module, parts.book.tape, parts.strategy
        self._is_training = stage is Stage.TRAINING
        self._takes_hiddens = "hiddens" in step.names
        self._on_start = getattr(parts.hooks, f"on_{HOOK_NAMES[stage]}_batch_start")
        self._on_end = getattr(parts.hooks, f"on_{HOOK_NAMES[stage]}_batch_end")
        self._fetch = parts.profiled("data", Feed.next)
        self._transfers = [parts.profiled("transfer", transfer) for transfer in _transfers(parts)]
        self.updates = updates
        self.call: Callable[[Arguments], Any] = lambda arguments: None
        self.random_before_batch: randomness.RandomState | None = None
        """While a batch that may yet be put back is under way: the streams as they were before it."""
        self._ended: tuple[Any, Any, tuple[int, ...]] | None = None
        self._spare: Fetched | None = None
        self._unkept: Unkept = {}

    def use(self, call: Callable[[Arguments], Any]) -> None:
        """Run each step through this function."""
        cache_casts = self._module.automatic_optimization
        self.call = self._parts.profiled("forward", self._parts.precision.wrap(call, cache_casts))

    def run(self, epoch: Epoch, feed: Feed, closes_window: bool = False) -> Outcome:
        """Run the feed's next batch, up to its end hook."""
        if self._on_start and self._parts.state.fn is Entry.FITTING:
            self._bookmark(feed, True)
        fetched = self._fetch(feed)
        if self._strategy.world_size > 1:
            self._keep_spare(feed, fetched)
        if fetched is None:
            return self._stand_in(epoch, feed, closes_window)
        batch, size = fetched
        batch = self._transfer(batch, epoch.loader_idx) if self._transfers else batch
        size = leading_size(batch) if size is None else size
        indices = (feed.position,) if self._is_training else (feed.position, epoch.loader_idx)
        self._tape.begin_batch(
            epoch.loader_idx, self._parts.progress.global_step if self._is_training else None, size
        )
        if self._on_start and not self._may_begin(batch, indices):
            return Outcome.PUT_BACK
        self._strategy.begin_batch(True)
        first_row, self._unkept = len(epoch.outputs), {}
        output = self._run_splits(epoch, batch, size, feed.position, closes_window)
        last = self._last
        last.steps, last.size = (epoch, first_row, len(epoch.outputs), self._unkept), size or 1
        last.indices = feed.stream.indices
        self._ended = (output, batch, indices) if self._on_end else None
        return self._count(epoch, feed)

    def announce_end(self) -> None:
        """Call the end hook of the batch that ran, once the loop has counted it."""
        if self._ended is not None:
            (output, batch, indices), self._ended = self._ended, None
            self._on_end(_as_lightning_passes(output) if self._is_training else output, batch, *indices)
        if self._parts.profiler:
            self._parts.profiler.step()

    def _run_splits(
        self, epoch: Epoch, batch: Any, size: int | None, batch_idx: int, closes_window: bool
    ) -> Any:
        if self._takes_hiddens and not self._module.tbptt_carry_hiddens:
            epoch.hiddens.clear()
        steps_always = self._is_training and self._parts.settings.updates.accumulate == 1
        splits, count, whole_length = self._split(batch)
        for split_idx, (split, length) in enumerate(splits):
            is_final = steps_always or (closes_window and split_idx == count - 1)
            if length:
                self._tape.set_split(length)
            output = self._run_turns(
                epoch, split, size, length or 1, whole_length, batch_idx, split_idx, is_final
            )
        for split_idx in range(len(splits), count):  # Other processes' batches are longer.
            with self._filling(epoch) as scratch:
                is_final = steps_always or (closes_window and split_idx == count - 1)
                self._run_turns(scratch, split, 0, 1, 1, batch_idx, split_idx, is_final)
        if length:
            self._tape.set_split(0)
        return output

    def _run_turns(
        self, epoch: Epoch, split: Any, size: int | None, length: int, whole_length: int,
        batch_idx: int, split_idx: int, is_final: bool,
    ) -> Any:  # fmt: skip
        updates = self.updates
        for optimizer_idx in updates.turns():
            arguments = (split, batch_idx, optimizer_idx, epoch.hiddens.get(optimizer_idx), epoch.loader_idx)
            updates.before_step(length if size is None else size * length)
            collected = output = self.call(arguments)
            if self._takes_hiddens:
                collected = self._carry_hiddens(epoch, optimizer_idx, output)
            known = self._tape.known_size() if size is None else size
            tags = (batch_idx, split_idx, optimizer_idx, epoch.loader_idx, known or 1, (known or 1) * length)
            if not epoch.outputs.add(tags, collected):
                self._unkept[len(epoch.outputs) - 1] = (tags, nested.map_tensors(collected, Tensor.detach))
            updates.backward(
                optimizer_idx,
                output,
                None if known is None else known * length,
                whole_length / length,
                is_final,
            )
            if is_final:
                updates.update(
                    optimizer_idx, partial(self._run_again, arguments, tags[-1] if size != 0 else 0)
                )
        if is_final:
            updates.end_split()
        return output

    def _run_again(self, arguments: Arguments, weight: int) -> None:
        """Evaluate a step once more for a closure. It was collected and logged the first time."""
        with self._tape.muted():
            self.updates.backward(arguments[2], self.call(arguments), weight, 1, True)

    def _split(self, batch: Any) -> tuple[list[tuple[Any, int]], int, int]:
        """Each split with its length (0 if the batch is whole), the most splits of any process, and the length."""
        module = self._module
        steps = module.truncated_bptt_steps
        if not steps or not (self._is_training or self._takes_hiddens):
            return [(batch, 0)], 1, 1
        check_count("truncated_bptt_steps", steps, 1)
        parts = module.tbptt_split_batch(batch, steps)
        splits = [(part, next(iter(time_lengths(part, module.tbptt_time_dim)), steps) or 1) for part in parts]
        if not splits:
            raise ValueError(
                "tbptt_split_batch returned no splits. A batch must have at least one time step."
            )
        return splits, max(self._strategy.gather_objects(len(splits))), sum(length for _, length in splits)

    def _carry_hiddens(self, epoch: Epoch, optimizer_idx: int, output: Any) -> Any:
        """Keep the output's `hiddens` for the next split, and return the rest of it."""
        hiddens = nested.field(output, "hiddens")
        epoch.hiddens[optimizer_idx] = nested.map_tensors(hiddens, Tensor.detach)
        if type(output) is dict and "hiddens" in output:
            return {key: value for key, value in output.items() if key != "hiddens"}
        if hiddens is not None:
            return nested.replace(output, {"hiddens": None})
        if (
            output is not None
            and self._module.truncated_bptt_steps
            and "hiddens" not in dict(nested.items(output))
        ):
            warn(
                f'{self._step.name} takes hiddens but returned no "hiddens" field, so every split starts from None.'
            )
        return output

    def _transfer(self, batch: Any, loader_idx: int) -> Any:
        for transfer in self._transfers:
            batch = transfer(batch, loader_idx)
        return batch

    def _may_begin(self, batch: Any, indices: tuple[int, ...]) -> bool:
        """Call the start hook, and return whether the batch is still wanted."""
        state = self._parts.state
        if self._on_start(batch, *indices) == -1 and self._is_training:
            state.requests |= Request.END_EPOCH
        if not (state.requests and state.requests & (Request.TERMINATE | Request.END_EPOCH)):
            return True
        agreed = self._control.settle(everyone_asks=False, hold_signals=True)
        if agreed & Request.TERMINATE and not agreed & Request.END_EPOCH:
            self._tape.forget_batch()
            randomness.restore(self.random_before_batch or {})
        elif agreed & Request.END_EPOCH:
            self.random_before_batch = None
        return not agreed & (Request.TERMINATE | Request.END_EPOCH)

    def _bookmark(self, feed: Feed, on: bool) -> None:
        self.random_before_batch = randomness.capture() if on else None
        feed.bookmark(on)

    def _count(self, epoch: Epoch, feed: Feed) -> Outcome:
        feed.position += 1
        epoch.batches_done += 1
        if self.random_before_batch is not None:
            self._bookmark(feed, False)
        if (others := self._strategy.end_batch()) is not None:
            self._parts.state.requests |= others
        return Outcome.RAN

    def _keep_spare(self, feed: Feed, fetched: Fetched | None) -> None:
        """Hold a batch to fill in with. A process that starts with none is given another's."""
        self._spare = fetched or self._spare
        if feed.is_fresh:
            feed.is_fresh = False
            has_batch = self._strategy.gather_objects(fetched is not None)
            if any(has_batch) and not all(has_batch):
                self._spare = self._strategy.broadcast(fetched, has_batch.index(True))

    def _stand_in(self, epoch: Epoch, feed: Feed, closes_window: bool) -> Outcome:
        """This process has no batch. While others have one, it keeps their collectives going."""
        if not self._strategy.begin_batch(False):
            self._bookmark(feed, False)
            self._parts.state.requests |= self._strategy.end_batch() or Request.NONE
            if feed.position == 0:
                raise feed.empty_error(epoch.number)
            return Outcome.NO_MORE
        assert self._spare is not None
        self._tape.begin_batch(
            epoch.loader_idx, self._parts.progress.global_step if self._is_training else None, 0
        )
        with self._filling(epoch) as scratch:
            self._run_splits(
                scratch, self._transfer(self._spare[0], epoch.loader_idx), 0, feed.position, closes_window
            )
        return self._count(epoch, feed)

    @contextmanager
    def _filling(self, epoch: Epoch) -> Iterator[Epoch]:
        """Steps that run inside, in the epoch that this gives, count nowhere."""
        scratch, unkept = Epoch(self._parts, epoch.ledger, keep=False), self._unkept
        scratch.loader_idx, self._unkept = epoch.loader_idx, {}
        with self._tape.muted(), randomness.preserved(), stateful.preserved(self._module):
            with self._strategy.filling(self._module):
                yield scratch
        self._unkept = unkept


def _transfers(parts: Parts) -> list[Callable[[Any, int], Any]]:
    """What is done to a batch on its way to the step. On the CPU, by default, that is nothing."""
    device, precision = parts.strategy.root_device, parts.precision
    before, move, after = map(
        parts.hooks.of_data,
        ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    )
    candidates: list[tuple[object, Callable[[Any, int], Any]]] = [
        (precision.stored_type, lambda batch, _: precision.convert_batch(batch)),
        (before, before),
        (move, lambda batch, loader_idx: move(batch, device, loader_idx)),
        (not move and device.type != "cpu", lambda batch, _: move_to(batch, device)),
        (after, after),
    ]
    return [transfer for is_needed, transfer in candidates if is_needed]


def _as_lightning_passes(output: Any) -> Any:
    """A training step's output, as the `outputs` of `on_train_batch_end`."""
    if output is None or isinstance(output, Tensor):
        return {} if output is None else {"loss": output.detach()}
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return {**output, "loss": loss.detach()}
    return output
