"""The one small collective per batch that keeps the processes in step.

Between two batches each process casts one vote: that it has a batch, that it has none, or that it
has stopped to settle requests. One that has a batch does not wait for the count. So a request that
all make acts at once, and one that a single process makes reaches the others a batch later.
"""

import functools
import math
import threading
import time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..state import Request

_BITS = list(Request)
_PATIENCE_WITH_HOOK = 5.0
_PATIENCE_WITH_STEP = 0.25


class Votes(NamedTuple):
    """One process's vote, or the sum of all."""

    settling: int = 0
    with_batch: int = 0
    calling: int = 0  # It was cast early, since a start hook calls a collective.
    loaded: int = 0
    requests: Request = Request.NONE


_HEAD = len(Votes._fields) - 1 + len(_BITS)


class StepSync:
    """Casts and counts the votes, on a group that is used for nothing else.

    Each process sends its vote to every other, which takes one hop where an all-reduce takes several.
    A small model's gradients travel with the vote, which is held back for them. If that takes long, the
    process may be in a collective with another that waits for the vote, so `cast_if_overdue` casts it.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._size = group, group.size()
        self._lock = threading.RLock()
        self._due = math.inf  # When the vote that is held back must be cast.
        self._work: dist.Work | None = None
        self._count: Votes | None = None
        self.last = Votes(with_batch=self._size)
        """The count for the batch that ended last."""
        self.make_room(0)

    def make_room(self, room: int) -> None:
        """Have every vote from now on carry this many numbers. All processes call it together."""
        self.room = room
        self._boxes = torch.zeros(2, self._size, _HEAD + room, dtype=torch.float32, device="cpu").unbind()
        self._inbox, self._outbox = (box.numpy() for box in self._boxes)

    @property
    def is_open(self) -> bool:
        """Whether this process has voted on the present batch."""
        return self._work is not None

    def _cast(self, vote: Votes, load: Tensor | None = None) -> bool:
        """Vote, and return true, unless this process has done so already."""
        with self._lock:
            if self._work is not None:
                return False
            self._outbox[:, :4] = vote[:4]
            self._outbox[:, 4:_HEAD] = [bit in vote.requests for bit in _BITS] if vote.requests else 0
            if load is not None:
                self._outbox[:, _HEAD : _HEAD + len(load)] = load.numpy()
            inbox, outbox = self._boxes
            self._due, self._work = math.inf, self._group.alltoall_base(inbox, outbox, [], [])
            return True

    def count(self) -> Votes:
        """Wait for all votes on the present batch."""
        if self._count is None:
            assert self._work is not None
            self._work.wait()
            settling, with_batch, calling, loaded, *bits = map(int, self._inbox[:, :_HEAD].sum(0).tolist())
            requests = Request(sum(bit for bit, votes in zip(_BITS, bits, strict=True) if votes))
            self._count = Votes(settling, with_batch, calling, loaded, requests)
        return self._count

    def _close(self) -> Votes:
        count, self._count, self._work = self.count(), None, None
        return count

    def sync_requests(self, requests: Request) -> Request:
        """Everyone's requests if everyone has stopped to settle, and otherwise none."""
        if self._cast(Votes(settling=1, requests=requests)) and self.count().settling == self._size:
            return self._close().requests
        return Request.NONE

    def expect_batch(self) -> None:
        """This process has a batch, which its start hook may still put back."""
        self._close_if_undecided()
        self._hold(_PATIENCE_WITH_HOOK)

    def begin_batch(self) -> None:
        """This process runs its batch."""
        if self._count is not None:  # It stopped to settle again, from its start hook.
            self._close_if_undecided()
        if self.room and self.last.with_batch == self._size:
            self._hold(_PATIENCE_WITH_STEP)
        else:
            self._cast(Votes(with_batch=1))

    def does_anyone_have_a_batch(self) -> bool:
        """This process has none."""
        self._cast(Votes())
        while self._close_if_undecided():
            self._cast(Votes())
        return self.count().with_batch > 0

    def _close_if_undecided(self) -> bool:
        """All vote again if only those that stopped to settle could have a batch."""
        is_undecided = self.is_open and self.count().settling > 0 and not self.count().with_batch
        if is_undecided:
            self._close()
        return is_undecided

    def _hold(self, seconds: float) -> None:
        with self._lock:
            self._due = math.inf if self.is_open else time.monotonic() + seconds

    def cast_held(self, calling: bool = False) -> None:
        """Cast the vote that is held back, if there is one."""
        if self._due != math.inf:
            self._cast(Votes(with_batch=1, calling=calling))

    def cast_if_overdue(self) -> None:
        """For another thread to call now and then."""
        with self._lock:
            if time.monotonic() > self._due:
                self.cast_held()

    def add_up(self, load: Tensor) -> None:
        """Sum `load` over the processes, in place: with their votes, if none has been cast without it."""
        is_loaded = self._due != math.inf and self._cast(Votes(with_batch=1, loaded=1), load)
        if is_loaded and self.count().loaded == self._size:
            loads = self._inbox[:, _HEAD : _HEAD + len(load)]
        else:
            received = load.new_empty(self._size, len(load))
            dist.all_gather(list(received), load)
            loads = received.numpy()
        with np.errstate(all="ignore"):  # A loss scale makes gradients overflow on purpose.
            np.copyto(load.numpy(), functools.reduce(np.add, loads))  # In one order, however they came.

    def end_batch(self) -> Request:
        """The requests of the processes that stopped to settle before this batch."""
        self.cast_held()
        self.last = self._close()
        return self.last.requests
