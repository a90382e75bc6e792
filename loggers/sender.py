"""Sends to a remote service in the background, so that training never waits for it."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from treadle.notices import notice, printable

CAPACITY = 10_000
BATCH = 200
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
PATIENCE = 10.0
"""The seconds for which the end of a run waits for a remote service."""


class Sender:
    """A bounded queue, and a thread that hands its items to `send` in order, while there are any.

    Args:
        service: Names the other end in notices.
        send: Takes a kind, such as `"point"`, and some consecutive items of that kind.
        may_pass: Whether an error of `send` is worth another try. If not, those items are given up.
    """

    def __init__(
        self, service: str, send: Callable[[str, list[Any]], None], may_pass: Callable[[Exception], bool]
    ) -> None:
        self._service, self._send, self._may_pass = service, send, may_pass
        self._queue: deque[tuple[str, Any]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._lost: Counter[str] = Counter()
        self._failing = self._closed = False
        self._cause = ""

    def submit(self, kind: str, item: Any = None) -> None:
        """Queue an item, and return at once."""
        with self._changed:
            if kind == "point" and len(self._queue) >= CAPACITY:
                if not self._lost[kind]:
                    notice(f"{self._service} is {CAPACITY:,} points behind. Newer ones are not sent.")
                self._lost[kind] += 1
                return
            self._queue.append((kind, item))
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="treadle-sender", daemon=True)
                self._thread.start()

    def backlog(self, kind: str) -> list[Any]:
        """The items of this kind that have not arrived yet."""
        with self._changed:
            return [item for its_kind, item in self._queue if its_kind == kind]

    def wait(self, seconds: float | None) -> None:
        """Wait until all is sent, a try has failed, or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue or self._failing, seconds)

    def close(self, seconds: float) -> None:
        """Make a last try for at most this long, and say what was not sent."""
        with self._changed:
            thread, self._closed = self._thread, True
            self._changed.notify_all()
        if thread:
            thread.join(seconds)
        with self._changed:
            self._lost.update(kind for kind, _ in self._queue)
            self._queue.clear()
        if self._lost:
            lost = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in self._lost.items())
            notice(f"Not sent to {self._service}: {lost} ({self._cause or 'it was too slow'}).")

    def _work(self) -> None:
        pause = FIRST_PAUSE
        while batch := self._next_batch():
            last_try = self._closed
            error = self._try(batch)
            with self._changed:
                self._failing = error is not None and self._may_pass(error)
                if not self._failing and self._queue:  # `close` may have emptied it.
                    given = [self._queue.popleft()[0] for _ in batch]
                    self._lost.update(given if error else ())
                self._changed.notify_all()
                if self._failing and last_try:
                    return
                if self._failing:
                    self._changed.wait_for(lambda: self._closed, pause)
            pause = min(2 * pause, LONGEST_PAUSE) if self._failing else FIRST_PAUSE

    def _next_batch(self) -> list[tuple[str, Any]]:
        with self._changed:
            if not self._queue:
                self._thread = None
                return []
            kind = self._queue[0][0]
            return list(takewhile(lambda entry: entry[0] == kind, islice(self._queue, BATCH)))

    def _try(self, batch: list[tuple[str, Any]]) -> Exception | None:
        try:
            self._send(batch[0][0], [item for _, item in batch])
        except Exception as error:
            first, self._cause = not self._cause, printable(f"{type(error).__name__}: {error}")[:300]
            if first and self._queue:  # Otherwise `close` has given up, and said so.
                notice(f"Sending to {self._service} failed, and the run goes on ({self._cause}).")
            return error
        return None
