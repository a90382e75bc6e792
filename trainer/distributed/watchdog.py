"""Noticing that another process has failed, died or stalled, and ending this one with its name."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import NamedTuple, Self

import torch.distributed as dist

from ..utils.messages import printable
from .environment import RankInfo

BYSTANDER_STATUS = 75
"""The exit status of a process that ends because of another."""
GRACE_SECONDS = 3
"""How long a process has to end by itself, once the job has failed."""
_TICK_SECONDS = 0.25
_DEADLOCK_SECONDS = 60
_WAITING_MODULES = (
    ".distributed_c10d",
    *(f"treadle.distributed.{name}" for name in ("step_sync", "gradients", "groups")),
)
_STORE_IS_GONE = "The job's store does not answer: rank 0, its machine or the launcher is gone."


def stall_seconds() -> float:
    """How long a process waits for another."""
    text = os.environ.get("TREADLE_STALL_SECONDS", "1800")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"TREADLE_STALL_SECONDS expected a number of seconds above 0, received {text!r}.")
    return float(text)


def name_ranks(ranks: Iterable[int]) -> str:
    """The subject of a sentence about these processes."""
    return " and ".join(f"rank {rank}" for rank in ranks).capitalize()


class _Report(NamedTuple):
    """What a process is doing. Of two that have stopped, the one that holds the other up sorts first."""

    is_waiting: bool
    progress: int
    place: str
    idle_seconds: float


class Watchdog:
    """A thread that keeps an eye on the job inside `with`. Processes talk through the store alone.

    Args:
        store: A part of the store that belongs to this run.
        seat: This process.
        tick: Called a few times a second. Returns a count that grows while the run moves on.
    """

    def __init__(self, store: dist.Store, rank_info: RankInfo, tick: Callable[[], int]) -> None:
        self._store, self._rank_info, self._tick = store, rank_info, tick
        self._limit, self._watched = stall_seconds(), threading.get_ident()
        self._patience = min(self._limit / 4, _DEADLOCK_SECONDS)  # When all wait, in different places.
        self._doing: object = None
        self._still_since = time.monotonic()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="treadle-watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def stop(self) -> None:
        """End the thread early. From now on an exception is not reported to the other ranks."""
        self._has_ended.set()
        self._thread.join(GRACE_SECONDS)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._has_ended.is_set():
            return
        frames = [frame for frame, _ in traceback.walk_tb(trace)]
        is_cut_off = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        is_cut_off |= isinstance(error, dist.DistError) and _is_collective(frames[-1])
        try:
            verdict = self._find_cause() if is_cut_off else None
            if error is not None and verdict is None:
                error.add_note(f"This happened on rank {self._rank_info.rank}.")
                self._declare(
                    f"Rank {self._rank_info.rank} raised {type(error).__name__}: {str(error)[:500]}"
                )
        finally:
            self.stop()
        if verdict is not None:
            self._say(verdict)
            raise SystemExit(BYSTANDER_STATUS)

    def _run(self) -> None:
        try:
            verdict = self._watch()
        except dist.DistError:
            verdict = _STORE_IS_GONE
        if verdict and not self._has_ended.wait(GRACE_SECONDS):  # Nothing else gets it out of a collective.
            self._say(verdict)
            os._exit(BYSTANDER_STATUS)

    def _watch(self) -> str | None:
        asked_at = time.monotonic()
        while not self._has_ended.wait(_TICK_SECONDS):
            self._report()
            if self._store.check(["verdict"]):
                return self._store.get("verdict").decode()
            if time.monotonic() - max(self._still_since, asked_at) > self._patience / 2:
                verdict, asked_at = self._judge(self._reports(self._report)), time.monotonic()
                if verdict and not self._has_ended.is_set():
                    return self._declare(verdict)
        return None

    def _report(self) -> None:
        is_waiting, place = _describe(sys._current_frames()[self._watched])
        now, doing = time.monotonic(), (is_waiting, self._tick(), place)
        self._doing, self._still_since = doing, self._still_since if doing == self._doing else now
        self._store.set(f"report/{self._rank_info.rank}", json.dumps([now, *doing, now - self._still_since]))

    def _judge(self, reports: list[_Report | None]) -> str | None:
        """Why this process has stopped moving, if that is another's fault and has gone on too long."""
        own = reports[self._rank_info.rank]
        assert own is not None
        if all(r and r.is_waiting and r.idle_seconds > self._patience for r in reports):
            places = {report.place: rank for rank, report in enumerate(reports) if report}
            if len(places) > 1 or own.idle_seconds > self._limit:
                where = "; ".join(f"rank {rank} at {place}" for place, rank in places.items())
                return f"The processes wait for each other: {where}. All must make the same collective calls."
        if own.idle_seconds <= self._limit:
            return None
        if silent := self._silent(reports):
            return silent if own.is_waiting else None
        last, rank = min((report, rank) for rank, report in enumerate(reports) if report)
        if last[:2] < own[:2]:
            return (
                f"Rank {rank} has stalled at {last.place}, and rank {self._rank_info.rank} has waited "
                f"{own.idle_seconds:.0f} s for it. If it needs that long, raise TREADLE_STALL_SECONDS."
            )
        return None

    def _reports(self, meanwhile: Callable[[], None] = lambda: None) -> list[_Report | None]:
        """Each process's latest report, or `None` if it has written none in a while."""
        keys = [f"report/{rank}" for rank in range(self._rank_info.size)]

        def read() -> list[bytes | None]:
            return [self._store.get(key) if self._store.check([key]) else None for key in keys]

        before = read()
        for _ in range(5):
            self._has_ended.wait(_TICK_SECONDS)
            meanwhile()
        pairs = zip(before, read(), strict=True)
        return [_Report(*json.loads(new)[1:]) if new and new != old else None for old, new in pairs]

    def _silent(self, reports: list[_Report | None]) -> str | None:
        ranks = [rank for rank, report in enumerate(reports) if not report and rank != self._rank_info.rank]
        cause = "it was killed, is frozen, or has not called the same method of the Trainer"
        return f"{name_ranks(ranks)} does not answer: {cause}." if ranks else None

    def _find_cause(self) -> str | None:
        """Who broke the connection, if another process did."""
        try:
            silent = None if self._store.check(["verdict"]) else self._silent(self._reports())
            if self._store.check(["verdict"]):
                return self._store.get("verdict").decode()
        except dist.DistError:
            return _STORE_IS_GONE
        return silent and self._declare(silent)

    def _declare(self, verdict: str) -> str:
        """Tell the others why the job has failed, and return the first reason that anyone gave."""
        try:
            return self._store.compare_set("verdict", "", printable(verdict)).decode()
        except dist.DistError:
            return verdict

    def _say(self, verdict: str) -> None:
        with suppress(OSError):  # The terminal may be gone.
            sys.stderr.write(f"[rank {self._rank_info.rank}] Stopping. {verdict}\n")
            sys.stderr.flush()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_collective(frame: FrameType) -> bool:
    return _package(frame).endswith(_WAITING_MODULES)


def _describe(innermost: FrameType) -> tuple[bool, str]:
    """Whether a thread is in a collective, and its innermost line that is not torch's or this package's."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    plumbing = ("torch.", "treadle.distributed.", "contextlib")
    frame = next((frame for frame in frames if not _package(frame).startswith(plumbing)), innermost)
    return _is_collective(innermost), f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
