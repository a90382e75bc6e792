"""A queue and a background thread that send to a remote service, so that training never waits."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import Any, TypeVar

from treadle.utils.messages import notice, printable

Item = TypeVar("Item")

CAPACITY = 1_000_000
"""The most points that wait in memory: about 0.5 GB, or three hours at 100 points a second."""
BATCH = 200
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 5.0
SHORT_WAIT_SECONDS = 10.0
"""The seconds for which `save()`, and the last try at the end of a run, wait for a service."""
LONG_OUTAGE, SHORT_OUTAGE = 300.0, 45.0
"""The seconds for which the end of a run waits for a service to come back: see `Sender.wait_out_outage`."""
THREAD_NAME = "treadle-sender"
SIGNALLED = threading.Event()
"""Set from when a signal to stop arrives until the run has ended."""


class Sender:
    """A bounded queue, and a thread that hands its items to `send` in order, while there are any.

    Args:
        service: Names the other end in notices.
        send: Takes a kind, such as `"point"`, and some consecutive items of that kind.
        is_transient: Whether an error of `send` is worth another try. If not, those items are given up.
        batch: The most items for one call of `send`.

    Attributes:
        has_answered: Whether the service is known to have worked, so that its address is right.
    """

    def __init__(
        self,
        service: str,
        send: Callable[[str, list[Any]], None],
        is_transient: Callable[[Exception], bool],
        batch: int = BATCH,
    ) -> None:
        self._service, self._send, self._is_transient, self._batch = service, send, is_transient, batch
        self._queue: deque[tuple[str, Any]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._lost: Counter[str] = Counter()
        self._failing = self._closed = self._retry_now = self.has_answered = False
        self._progress_at = 0.0  # When an item last left the queue, or joined an empty one.
        self._cause = ""

    def submit(self, kind: str, item: Any = None) -> None:
        """Queue an item, and return at once."""
        with self._changed:
            if kind == "point" and len(self._queue) >= CAPACITY:
                if not self._lost[kind]:
                    notice(f"{self._service} is {CAPACITY:,} points behind. Newer ones are not sent.")
                self._lost[kind] += 1
                return
            if not self._queue:
                self._progress_at = time.monotonic()
            self._queue.append((kind, item))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
                self._thread.start()

    def backlog(self, kind: str) -> list[Any]:
        """The items of this kind that have not arrived yet."""
        with self._changed:
            return [item for its_kind, item in self._queue if its_kind == kind]

    def wait(self, seconds: float | None) -> None:
        """Wait until all is sent, a try has failed, or the time is up.

        The time counts from when the queue last moved, so a service that hangs is waited for only once.
        """
        with self._changed:
            left = None if seconds is None else self._progress_at + seconds - time.monotonic()
            self._changed.wait_for(lambda: not self._queue or self._failing, left)

    def wait_out_outage(self, status: str) -> None:
        """At the end of a run, wait until all is sent, or until nothing has arrived for too long.

        A run that a signal stopped does not wait: it has to end soon, and its checkpoint holds the queue.
        A signal that comes during the wait ends it.
        The wait is shorter after an error, and for a service that never answered, whose address may be wrong.
        """
        if status == "interrupted":
            return
        began, has_said = time.monotonic(), False
        with self._changed:
            self._retry_now = True
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: not self._queue, FIRST_PAUSE):
                limit = LONG_OUTAGE if self.has_answered and status == "success" else SHORT_OUTAGE
                stuck_for = time.monotonic() - max(began, self._progress_at)
                if stuck_for >= limit or SIGNALLED.is_set():
                    return
                if not has_said and (self._failing or stuck_for >= SHORT_WAIT_SECONDS):
                    has_said = True
                    notice(f"Waiting up to {limit:.0f} s for {self._service}, to send the rest of the log.")

    def close(self, seconds: float) -> list[tuple[str, Any]]:
        """Make a last try for at most this long, and say what was not sent. Returns what was still queued."""
        with self._changed:
            thread, self._closed, self._retry_now = self._thread, True, True
            self._changed.notify_all()
        if thread:
            thread.join(seconds)
        with self._changed:
            left = list(self._queue)
            self._lost.update(kind for kind, _ in left)
            self._queue.clear()
        if self._lost:
            lost = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in self._lost.items())
            notice(f"Not sent to {self._service}: {lost} ({self._cause or 'it was too slow'}).")
        return left

    def _work(self) -> None:
        """The thread's loop: send each batch, and retry with growing pauses while the service is down."""
        pause = FIRST_PAUSE
        while batch := self._next_batch():
            last_try = self._closed
            error = self._try(batch)
            with self._changed:
                self.has_answered |= error is None
                self._failing = error is not None and self._is_transient(error)
                if not self._failing and self._queue:  # `close` may have emptied it.
                    given = [self._queue.popleft()[0] for _ in batch]
                    self._lost.update(given if error else ())
                    self._progress_at = time.monotonic()
                self._changed.notify_all()
                if self._failing and last_try:
                    return
                if self._failing:
                    self._changed.wait_for(lambda: self._retry_now, pause)
                    self._retry_now = False
            pause = min(2 * pause, LONGEST_PAUSE) if self._failing else FIRST_PAUSE

    def _next_batch(self) -> list[tuple[str, Any]]:
        """The leading items of one kind. With an empty queue, it marks the thread as ended."""
        with self._changed:
            if not self._queue:
                self._thread = None
                return []
            kind = self._queue[0][0]
            return list(takewhile(lambda entry: entry[0] == kind, islice(self._queue, self._batch)))

    def _try(self, batch: list[tuple[str, Any]]) -> Exception | None:
        try:
            self._send(batch[0][0], [item for _, item in batch])
        except Exception as error:
            first, self._cause = not self._cause, cause_of(error)
            if first and self._queue:  # Otherwise `close` has given up, and said so.
                notice(f"Sending to {self._service} failed, and the run goes on ({self._cause}).")
            return error
        return None


def cause_of(error: Exception) -> str:
    """A service's error as part of a one-line notice."""
    return printable(f"{type(error).__name__}: {error}")[:300]


def send_accepted(
    try_to_send: Callable[[Sequence[Item]], Exception | None], items: Sequence[Item]
) -> list[tuple[Item, Exception]]:
    """Send all the items that a service accepts, by halving each group that it refuses.

    `try_to_send` returns the service's refusal, or `None`. The result is the items that were refused alone.
    """
    refusal = try_to_send(items) if items else None
    if refusal is None:
        return []
    if len(items) == 1:
        return [(items[0], refusal)]
    half = len(items) // 2
    return send_accepted(try_to_send, items[:half]) + send_accepted(try_to_send, items[half:])
