"""Notices that another rank has failed, died or stalled, and ends this rank with a message that names it."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch.distributed as dist

from ..utils.errors import bad_input
from ..utils.messages import printable
from .environment import RankInfo

BYSTANDER_STATUS = 75
"""The exit status of a rank that ends because another has failed."""
GRACE_SECONDS = 3
"""How long a rank has to end by itself, once the job has failed."""
_TICK_SECONDS = 0.25
_DEADLOCK_SECONDS = 60
_FAILURE_KEY = "failure"
_STORE_IS_GONE = "The job's store does not answer: rank 0, its machine or the launcher is gone."


def stall_seconds() -> float:
    """Return how long a rank waits for another before it ends the job."""
    text = os.environ.get("TREADLE_STALL_SECONDS", "1800")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        message = f"TREADLE_STALL_SECONDS expected a number of seconds above 0, received {text!r}."
        raise bad_input(ValueError(message))
    return float(text)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return, say, "Rank 1 and rank 3", to begin a sentence with."""
    return " and ".join(f"rank {rank}" for rank in ranks).capitalize()


@dataclass(slots=True)
class RankStatus:
    """What this rank is doing. The communicator writes it, and the watchdog reads it."""

    progress: int = 0
    """Counts the events that all ranks go through, so that the ranks' counts can be compared."""
    collective: str | None = None
    """The collective in which the rank waits. A direct call of `torch.distributed` does not set it."""

    @contextmanager
    def waiting_in(self, collective: str) -> Iterator[None]:
        """Mark the rank as waiting for the others. When calls nest, the outermost name stays."""
        outer = self.collective
        self.collective = outer or collective
        try:
            yield
        finally:
            self.collective = outer


class _Report(NamedTuple):
    """A rank's status, as its watchdog publishes it a few times a second."""

    written_at: float  # It makes every report differ from the one before.
    progress: int
    collective: str | None
    idle_seconds: float  # How long `progress` and `collective` have stayed the same.
    line: str  # Only for messages.

    def order(self) -> tuple[bool, int]:
        """A sort key by which, of two idle ranks, the one that holds the other up comes first."""
        return self.collective is not None, self.progress


class Watchdog:
    """A thread that watches the job inside `with`. The ranks' watchdogs talk through the store alone.

    The first to find a failure writes its cause to the store. Every other rank prints that, and exits.

    Args:
        store: A part of the job's store that belongs to this run.
        rank_info: This rank.
        status: What this rank is doing.
        on_tick: Called from the thread a few times a second.
    """

    def __init__(
        self, store: dist.Store, rank_info: RankInfo, status: RankStatus, on_tick: Callable[[], None]
    ) -> None:
        self._store, self._status, self._on_tick = store, status, on_tick
        self._rank, self._world_size = rank_info.rank, rank_info.world_size
        self._stall_seconds = stall_seconds()
        self._deadlock_seconds = min(self._stall_seconds / 4, _DEADLOCK_SECONDS)
        self._watched_thread = threading.get_ident()
        self._last_status: tuple[int, str | None] | None = None
        self._idle_since = time.monotonic()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="treadle-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def stop(self) -> None:
        """End the thread early. From now on an exception is not reported to the other ranks."""
        self._has_ended.set()
        self._thread.join(GRACE_SECONDS)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Tell the other ranks of an exception, or exit without a traceback if another rank caused it."""
        if self._has_ended.is_set():
            return
        is_gloo_error = isinstance(error, RuntimeError) and "gloo" in str(error).lower()  # It has no class.
        try:
            cause = (
                self._explain_broken_collective()
                if is_gloo_error or isinstance(error, dist.DistError)
                else None
            )
            if error is not None and cause is None:
                error.add_note(f"This happened on rank {self._rank}.")
                self._publish_failure(f"Rank {self._rank} raised {type(error).__name__}: {str(error)[:500]}")
        finally:
            self.stop()
        if cause is not None:
            self._print(cause)
            raise SystemExit(BYSTANDER_STATUS)

    def _run(self) -> None:
        try:
            cause = self._watch()
        except dist.DistError:
            cause = _STORE_IS_GONE
        if cause and not self._has_ended.wait(GRACE_SECONDS):
            self._print(cause)
            os._exit(BYSTANDER_STATUS)  # Nothing else gets the main thread out of a collective.

    def _watch(self) -> str | None:
        """Return the cause of the job's failure, or `None` once the run has ended."""
        checked_at = time.monotonic()
        while not self._has_ended.wait(_TICK_SECONDS):
            self._tick()
            if cause := self._read(_FAILURE_KEY):
                return cause
            if time.monotonic() - max(self._idle_since, checked_at) > self._deadlock_seconds / 2:
                cause = self._find_stall(self._read_reports(meanwhile=self._tick))
                checked_at = time.monotonic()
                if cause and not self._has_ended.is_set():
                    return self._publish_failure(cause)
        return None

    def _tick(self) -> None:
        """Publish this rank's report."""
        self._on_tick()
        now = time.monotonic()
        status = (self._status.progress, self._status.collective)
        if status != self._last_status:
            self._last_status = status
            self._idle_since = now
        report = _Report(now, *status, now - self._idle_since, _current_line(self._watched_thread))
        self._store.set(f"report/{self._rank}", json.dumps(report))

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _read_reports(self, meanwhile: Callable[[], None] = lambda: None) -> dict[int, _Report]:
        """Return the report of each rank that publishes a new one within the next few ticks."""
        ranks = range(self._world_size)
        before = [self._read(f"report/{rank}") for rank in ranks]
        for _ in range(5):
            self._has_ended.wait(_TICK_SECONDS)
            meanwhile()
        after = [self._read(f"report/{rank}") for rank in ranks]
        return {
            rank: _Report(*json.loads(new)) for rank, new in enumerate(after) if new and new != before[rank]
        }

    def _find_stall(self, reports: dict[int, _Report]) -> str | None:
        """Say why this rank is idle, if another rank is the cause and it has gone on for too long."""
        own = reports[self._rank]
        has_waited_too_long = own.idle_seconds > self._stall_seconds
        waiting = [r for r in reports.values() if r.collective and r.idle_seconds > self._deadlock_seconds]
        if len(waiting) == self._world_size:
            is_one_collective = len({(report.progress, report.collective) for report in waiting}) == 1
            if has_waited_too_long or not is_one_collective:
                rank_by_line = {report.line: rank for rank, report in reports.items()}
                where = "; ".join(f"rank {rank} at {line}" for line, rank in rank_by_line.items())
                return f"The ranks wait for each other: {where}. All must make the same collective calls."
        if not has_waited_too_long:
            return None
        if silence := self._find_silent_ranks(reports):
            return silence if own.collective else None
        slowest = min(reports, key=lambda rank: reports[rank].order())
        if reports[slowest].order() < own.order():
            return (
                f"Rank {slowest} has stalled at {reports[slowest].line}, and rank {self._rank} has waited "
                f"{own.idle_seconds:.0f} s for it. If that line calls a collective, all ranks must call it. "
                "If it needs that long, raise TREADLE_STALL_SECONDS."
            )
        return None

    def _find_silent_ranks(self, reports: dict[int, _Report]) -> str | None:
        silent = [rank for rank in range(self._world_size) if rank not in reports and rank != self._rank]
        reasons = "it was killed, is frozen, or has not called the same method of the Trainer"
        return f"{name_ranks(silent)} does not answer: {reasons}." if silent else None

    def _explain_broken_collective(self) -> str | None:
        """Say which other rank made a collective of this rank fail or time out, if one did."""
        try:
            if cause := self._read(_FAILURE_KEY):
                return cause
            reports = self._read_reports()
            cause = self._read(_FAILURE_KEY) or self._find_silent_ranks(reports)
        except dist.DistError:
            return _STORE_IS_GONE
        if cause is None and self._rank in reports:
            # The error shows that this rank was waiting, even if the collective was FSDP's or the user's.
            reports[self._rank] = reports[self._rank]._replace(collective="a collective that failed")
            cause = self._find_stall(reports)
        return None if cause is None else self._publish_failure(cause)

    def _publish_failure(self, cause: str) -> str:
        """Tell the others why the job has failed, and return the first cause that any rank gave."""
        try:
            return self._store.compare_set(_FAILURE_KEY, "", printable(cause)).decode()
        except dist.DistError:
            return cause

    def _print(self, cause: str) -> None:
        with suppress(OSError):  # The terminal may be gone.
            print(f"[rank {self._rank}] Stopping. {cause}\n", end="", file=sys.stderr, flush=True)


def _current_line(thread: int) -> str:
    """Describe, for a message, the innermost line of a thread that is not torch's or this package's."""
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.", "treadle.distributed.", "contextlib")):
            return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return "an unknown line"
