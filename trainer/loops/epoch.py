"""One epoch of one stage: what it has collected, and the order of events at its end."""

from typing import Any, NamedTuple

from .. import nested
from ..hooks import Hook
from ..metrics.ledger import Ledger, Scope
from ..parts import Parts
from ..results import EpochResult, OutputStore
from ..results.types import FrozenMetrics
from ..state import Entry, Stage
from .control import Control


class _Ending(NamedTuple):
    """One of the hooks at an epoch's end, and the scope of what it logs."""

    hook: Hook
    scope: Scope
    takes_result: bool


class Epoch:
    """The outputs, logged values and carried `hiddens` of an epoch."""

    def __init__(self, parts: Parts, ledger: Ledger, keep: bool | None = None) -> None:
        self._parts, self.ledger, self.stage, self.number = parts, ledger, ledger.stage, parts.progress.epoch
        hooks, settings = parts.hooks.of_stage(self.stage), parts.settings.outputs
        self._endings = (
            _Ending(hooks.reader, "result", takes_result=True),
            _Ending(hooks.epoch_end, "epoch", takes_result=False),
            _Ending(parts.hooks.on_epoch_result, "epoch", takes_result=True),
            _Ending(
                parts.hooks.last_of_epoch_end() if self.stage is Stage.TRAINING else Hook(), "epoch", False
            ),
        )
        has_reader = hooks.reader or parts.hooks.on_epoch_result or parts.state.fn is not Entry.FITTING
        keep = settings.keep if keep is None else keep
        self.outputs = OutputStore(
            settings.memory, True if has_reader and keep is None else keep, parts.strategy.root_device
        )
        self.hiddens: dict[int, Any] = {}
        self.batches_done = 0
        self.loader_idx = 0
        self.has_several_loaders = len(ledger.loader_names) > 1
        self.is_complete = True
        self.batch_start: tuple[int, int] | None = None
        """While a fit's batch is under way: the log's tick and the number of outputs before it."""
        self._endings_begun = self._listeners_left = 0
        self._is_in_listener = False
        self._all_outputs: OutputStore | None = None

    def open(self) -> None:
        """Have what is logged from now on count toward this epoch."""
        self._parts.book.tape.ledgers.append(self.ledger)
        self.resume_logging()

    def resume_logging(self) -> None:
        """Return to this epoch, after a batch or after a validation within it."""
        self._parts.state.stage = self.stage
        self._parts.book.tape.enter(self.ledger, "epoch")

    def end(self, control: Control, feeds_monitors: bool) -> bool:
        """Run the epoch-end hooks that have not yet run, and return whether all of them did."""
        book = self._parts.book
        book.reduce(self.ledger, feeds_monitors)
        self._finish_ending(feeds_monitors)
        for number, ending in enumerate(self._endings, 1):
            if ending.hook and number > self._endings_begun:
                if not control.goes_on():
                    return False
                self._endings_begun, self._listeners_left = number, len(ending.hook)
                self._finish_ending(feeds_monitors)
        book.tape.enter(self.ledger, "closed")
        return control.goes_on()

    def _finish_ending(self, feeds_monitors: bool) -> None:
        """Call the listeners that the latest hook has left. One of them may save, and a resume gets here."""
        if not self._listeners_left:
            return
        hook, scope, takes_result = self._endings[self._endings_begun - 1]
        self._parts.book.tape.enter(self.ledger, scope)
        arguments = (self.result(),) if takes_result else ()
        self._listeners_left = min(self._listeners_left, len(hook))
        while self._listeners_left:
            self._listeners_left, self._is_in_listener = self._listeners_left - 1, True
            hook[-1 - self._listeners_left](*arguments)
            self._is_in_listener = False
        self._parts.book.reduce(self.ledger, feeds_monitors)

    @property
    def is_within_batch(self) -> bool:
        """Whether a batch's hooks or steps have begun, and it has not been counted."""
        tape = self._parts.book.tape
        return self.batch_start is not None and tape.tick > self.batch_start[0] and not tape.is_tentative

    def undo_failure(self) -> bool:
        """After an exception, have the failed batch or end hook come again.

        Returns whether one of the batch's steps had returned, so that its backward pass may have begun.
        """
        self._listeners_left += self._is_in_listener
        if self.batch_start is None:
            return False
        (tick, count), self.batch_start = self.batch_start, None
        has_stepped = self.outputs.count > count
        if self._parts.book.tape.tick > tick:
            self._parts.book.tape.forget_batch()
        self.outputs.truncate(count)
        return has_stepped

    def close(self) -> EpochResult[Any]:
        """Write what is still unwritten, however the epoch ended, and return its result."""
        book = self._parts.book
        if self.stage is not Stage.TRAINING:
            book.write_points(self.ledger)
        book.write_epoch(self.ledger)
        book.reduce(self.ledger, monitor=False)  # Finds something only if the epoch was broken off.
        book.tape.ledgers.remove(self.ledger)
        book.tape.enter(self.ledger, "closed")
        self.ledger.reset_metric_objects()
        return self.result()

    def result(self) -> EpochResult[Any]:
        """The steps of all processes, and the metrics so far."""
        strategy = self._parts.strategy
        if strategy.world_size > 1 and self._all_outputs is None:
            self._all_outputs = self.outputs.joined(
                strategy.global_rank, strategy.world_size, strategy.broadcast
            )
        outputs = self.outputs if self._all_outputs is None else self._all_outputs
        metrics = FrozenMetrics(self.ledger.metrics)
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
        self.hiddens = nested.map_tensors(state["hiddens"], lambda t: t.to(self._parts.strategy.root_device))
