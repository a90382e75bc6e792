"""Syncs the requests to save or stop across the ranks, and applies them between two phases of a loop."""

from collections.abc import Callable

from ..context import RunContext
from ..state import Request, StopReason

# Operators on an IntFlag run in Python and take about a microsecond, so the usual case avoids them.
_HALT_OR_SAVE = Request.HALT | Request.SAVE


class Requests:
    """Turns each rank's requests into decisions that all ranks share.

    Hooks, steps and signal handlers only set bits in `TrainerState`. The loops call `sync` to move those
    bits to `agreed`, and then `apply` or `take` to act on them.

    Args:
        context: The run's objects.
        save_point: Called for a request to save, and when the run stops.
    """

    def __init__(self, context: RunContext, save_point: Callable[[], None]) -> None:
        self._context, self._state, self._save_point = context, context.state, save_point
        self._communicator = context.strategy.communicator
        self.agreed = Request.NONE
        """The requests that were synced and not yet applied."""
        self.halted = False
        """Whether `terminate()` or a signal has stopped the run."""
        self.after_halt: Callable[[], None] = lambda: None
        """Called once a halted run has been saved and `on_terminate` has run."""
        self.batches_at_start: int | None = None
        """The fit's number of batches when training began, or `None` before that."""

    def start(self) -> None:
        """Note that training begins. Before this a signal ends the run at once, with nothing to save."""
        self.batches_at_start = self._context.progress.total_batches

    def sync(self, everyone_asks: bool = True, hold_signals: bool = False) -> Request:
        """Sync this rank's requests with the others', and return all that are agreed and not yet applied.

        Args:
            everyone_asks: Whether all ranks stop here to sync. Between two batches only a rank that has
                requests does, so that the others need not wait.
            hold_signals: Leave signals pending, because an update is not finished.
        """
        state = self._state
        if not (state.pending_requests or state.signal):
            if everyone_asks and (others := self._communicator.sync_requests(Request.NONE, True)):
                self.agreed |= others
            return self.agreed
        own = (state.pending_requests | state.signal) & ~self.agreed
        if hold_signals:
            own &= ~Request.SIGNAL
        is_stopping = self.agreed & (Request.HALT | Request.END_EPOCH)
        if everyone_asks or (own and not is_stopping):
            self.agreed |= self._communicator.sync_requests(own, everyone_asks)
        state.pending_requests &= ~self.agreed
        return self.agreed

    def take(self, request: Request) -> bool:
        """Remove `request` from the agreed ones, and return whether it was there. The caller applies it."""
        if not (self.agreed and self.agreed & request):
            return False
        self.agreed &= ~request
        return True

    def apply(self) -> bool:
        """Save or halt if that was agreed, and return whether the run continues."""
        while self.agreed and self.agreed & _HALT_OR_SAVE and not self.halted:
            if self.agreed & Request.HALT:
                self._halt()
            elif self.take(Request.SAVE) and self._state.stop_reason is None:
                self._save_point()
                self.sync()  # The save's hooks may have made new requests.
        return not self.halted

    def should_continue(self) -> bool:
        """Sync and apply the requests, and return whether the run continues. All ranks must call it."""
        if not self.halted:
            self.sync()
        return self.apply()

    def stop(self, reason: StopReason) -> None:
        """Record why the run stops, and save. A resume starts from here, whichever hooks still follow."""
        if self._state.stop_reason is None:
            self._state.stop_reason = reason
            self._save_point()

    def _halt(self) -> None:
        self._state.signal |= self.agreed & Request.SIGNAL
        self.stop(StopReason.SIGNAL if self._state.signal else StopReason.TERMINATED)
        self.halted = True
        with self._context.metric_tracker.as_one_point():  # The hook may log while no epoch is open.
            self._context.hooks.on_terminate()
        self.after_halt()
