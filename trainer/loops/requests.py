"""The boundary between two actions of a loop, where requests are settled and carried out."""

from collections.abc import Callable

from ..context import RunContext
from ..state import Request, StopReason


class Requests:
    """Turns each process's requests into decisions that all processes share.

    Args:
        save_point: Runs for a request to save, and when the run stops.
    """

    def __init__(self, context: RunContext, save_point: Callable[[], None]) -> None:
        self._state, self._strategy, self._hooks = context.state, context.strategy, context.hooks
        self._metric_tracker, self._progress, self._save_point = (
            context.metric_tracker,
            context.progress,
            save_point,
        )
        self.agreed = Request.NONE
        """What has been settled and not yet carried out."""
        self.halted = False
        self.after_halt: Callable[[], None] = lambda: None
        """Runs once a halt has been saved and `on_terminate` has been called."""
        self.batches_at_start: int | None = None
        """The fit's count of batches when `start` was called."""

    def start(self) -> None:
        """Training begins. Until now there was nothing to save, so a signal ended the run at once."""
        self.batches_at_start = self._progress.total_batches

    def sync(self, everyone_asks: bool = True, hold_signals: bool = False) -> Request:
        """The requests to carry out now. See `Strategy.sync_requests`."""
        state = self._state
        if everyone_asks or state.pending_requests or state.signal:
            asked = (state.pending_requests | state.signal) & ~self.agreed
            asked &= ~Request.SIGNAL if hold_signals else asked
            is_decided = self.agreed & (Request.HALT | Request.END_EPOCH)
            if everyone_asks or (asked and not is_decided):
                self.agreed |= self._strategy.sync_requests(asked, everyone_asks)
            state.pending_requests &= ~self.agreed
        return self.agreed

    def take(self, request: Request) -> bool:
        """Whether `request` was agreed on. The caller carries it out."""
        was_agreed = bool(self.agreed & request)
        self.agreed &= ~request
        return was_agreed

    def apply(self) -> bool:
        """Save or halt if that was agreed on, and return whether the run goes on."""
        while not self.halted and self.agreed & (Request.HALT | Request.SAVE):
            if self.agreed & Request.HALT:
                self._halt()
            elif self.take(Request.SAVE) and self._state.stop_reason is None:
                self._save_point()
                self.sync()
        return not self.halted

    def should_continue(self) -> bool:
        """A boundary at which all processes stop to ask."""
        if not self.halted:
            self.sync()
        return self.apply()

    def stop(self, reason: StopReason) -> None:
        """The run stops here. This is the place from which it can be resumed, whatever hooks follow."""
        if self._state.stop_reason is None:
            self._state.stop_reason = reason
            self._save_point()

    def _halt(self) -> None:
        self._state.signal |= self.agreed & Request.SIGNAL
        self.stop(StopReason.SIGNAL if self._state.signal else StopReason.TERMINATED)
        self.halted = True
        with self._metric_tracker.as_one_point():  # A stop may come anywhere, also where no epoch is open.
            self._hooks.on_terminate()
        self.after_halt()
