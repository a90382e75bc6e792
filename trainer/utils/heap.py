"""Keeps the memory that a CPU step frees, so that the next step need not get it from the kernel again.

glibc gives large tensors back to the kernel as they are freed, and faulting their pages in again can take
a third of a step. But it serves any request from a free stretch of its heap if one is long enough, and
shrinks the heap only from its end. So `HeapKeeper` adds a long free stretch, the reserve, and holds one
block after it. That changes no setting of glibc's, whereas a call of `mallopt` could never be undone.
"""

import os
import threading
import time

from . import glibc

_FAULTS_PER_BATCH = 256  # With fewer there is nothing to gain.
_MOST_BATCHES_BETWEEN_REVIEWS = 128
_RESERVE_PER_PEAK = 8  # The reserve is only address space. What does not fit in it is allocated as usual.
_ALLOWED_RATIO, _ALLOWED_EXTRA_BYTES = 1.15, 2**26  # Memory may pass its usual peak by this much.
# Huge pages make it ten times quicker to fault memory in again, but in a virtual machine their first use
# can be that much slower. So they are only for a run that is trimmed again and again.
_TRIMS_BEFORE_HUGE_PAGES = 8
_POLL_SECONDS = 0.005

# During a run, the block after the reserve. Between runs, those that fill its gaps. They are never touched.
_held_blocks: list[int] = []
_keepers: list["HeapKeeper"] = []  # The one that is at work, if any. A process has only one heap.


class HeapKeeper:
    """Watches a run's page faults, and keeps the heap's pages if there are many. `close` gives them back.

    The first batches run without a reserve, which shows how much memory the run needs without one.
    """

    def __init__(self) -> None:
        self._faults = glibc.page_faults() if glibc.is_in_charge() else None  # At the last review.
        self._interval = 1  # The batches from that review to the next.
        self._limiter: _MemoryLimiter | None = None

    def review(self) -> int:
        """Called after the first batch. Returns after how many more to call it again, or 0 for never."""
        if self._faults is None or _keepers not in ([], [self]):
            return 0
        earlier, self._faults = self._faults, glibc.page_faults()
        if self._faults - earlier < _FAULTS_PER_BATCH * self._interval:
            self.close()
            self._interval = min(2 * self._interval, _MOST_BATCHES_BETWEEN_REVIEWS)
        elif self._limiter is None:
            _keepers.append(self)
            self._limiter = _MemoryLimiter()
        else:
            self._add_reserve(self._limiter)
            return 0
        return self._interval

    def _add_reserve(self, limiter: "_MemoryLimiter") -> None:
        limiter.stop()
        # Linux refuses to fork a process with one mapping larger than the RAM, and the heap is one mapping.
        room = (glibc.installed_bytes() - limiter.resident_peak) // 2
        size = min(_RESERVE_PER_PEAK * limiter.resident_peak, room)
        _free_held_blocks()
        blocks = sorted(glibc.take_blocks(max(1, size // glibc.BLOCK_BYTES)))
        if not blocks:
            self.close()
            return
        _held_blocks.append(blocks.pop())
        glibc.free(blocks)
        limiter.enforce()

    def close(self) -> None:
        """Give the free pages back, and have glibc allocate as it did before."""
        limiter, self._limiter = self._limiter, None
        if limiter is None:
            return
        _keepers.clear()
        limiter.close()
        if limiter.is_enforcing:
            _free_held_blocks()
            glibc.trim()
            # Objects that outlive the run keep part of the reserve in the heap, so its gaps are filled.
            _held_blocks.extend(glibc.take_blocks(None))


class _MemoryLimiter:
    """A thread that trims the heap when the process takes much more memory than it would without a reserve.

    The reserve fragments, above all if shapes vary, and a single step can then double the memory. So this
    cannot wait for a step's end. Until `enforce` is called, it only measures the peaks.
    """

    def __init__(self) -> None:
        self.is_enforcing = False
        self._trims = 0
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self.resident_peak = glibc.resident_bytes(self._statm)  # Without a reserve.
        self._allocated_peak = _allocated_bytes()
        self._outside_heap = 0  # Such as Python's small objects.
        self._usual_waste = 0  # What fragmentation costs without a reserve.
        self._start()

    def enforce(self) -> None:
        """Go on after `stop`, with a limit that follows from the peaks so far."""
        self._trim()
        self._usual_waste = max(0, self.resident_peak - self._allocated_peak - self._outside_heap)
        self.is_enforcing = True
        self._start()

    def _start(self) -> None:
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="treadle-heap", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread. In a forked process it has ended already."""
        if self._thread.is_alive():
            self._is_stopped.set()
            self._thread.join()

    def close(self) -> None:
        """Stop for good."""
        self.stop()
        os.close(self._statm)
        if self._trims >= _TRIMS_BEFORE_HUGE_PAGES:
            glibc.use_huge_pages(False)

    def _poll(self) -> None:
        resident, pause = 0, _POLL_SECONDS
        while not self._is_stopped.wait(pause):
            began = time.thread_time()
            earlier, resident = resident, glibc.resident_bytes(self._statm)
            if resident > earlier:
                self._allocated_peak = max(self._allocated_peak, _allocated_bytes())
            pause = max(_POLL_SECONDS, 20 * (time.thread_time() - began))  # A huge heap is slow to measure.
            usual_peak = self._allocated_peak + self._outside_heap + self._usual_waste
            if not self.is_enforcing:
                self.resident_peak = max(self.resident_peak, resident)
            elif resident > _ALLOWED_RATIO * usual_peak + _ALLOWED_EXTRA_BYTES:
                self._trim()

    def _trim(self) -> None:
        allocated = _allocated_bytes()  # Read on both sides, since the step goes on meanwhile.
        glibc.trim()
        outside = glibc.resident_bytes(self._statm) - max(allocated, _allocated_bytes())
        # It seems smaller while a new tensor is still being filled, which is when most trims happen.
        self._outside_heap = max(self._outside_heap, outside) if self._trims else outside
        self._trims += 1
        if self._trims == _TRIMS_BEFORE_HUGE_PAGES:
            glibc.use_huge_pages(True)


def _allocated_bytes() -> int:
    return glibc.allocated_bytes() - len(_held_blocks) * glibc.BLOCK_BYTES


def _free_held_blocks() -> None:
    while _held_blocks:
        glibc.free([_held_blocks.pop()])


def _trim_before_fork() -> None:
    """A loader's workers would otherwise hold on to the kept pages, and the next step would copy each."""
    if _keepers:
        glibc.trim()


def _close_after_fork() -> None:
    """A forked process has no thread to limit its memory, so it goes without the reserve."""
    for keeper in _keepers[:]:
        keeper.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_trim_before_fork, after_in_child=_close_after_fork)
