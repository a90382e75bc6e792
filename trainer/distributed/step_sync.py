"""The one small collective per batch that keeps the ranks in step.

Between two batches, each rank sends one message to all others: that it has a batch, that it has none, or
that it has stopped to sync requests. One such exchange is a *round*. A rank that has a batch runs it
without waiting for the round to finish. So a request that all ranks make acts at once, and one that a
single rank makes reaches the others a batch later.
"""

from __future__ import annotations

import math
import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..state import Request
from .watchdog import RankStatus

_REQUEST_BITS = list(Request)
_MAX_DELAY_FOR_START_HOOK = 5.0  # Seconds.


class StepMessage(NamedTuple):
    """One rank's message, in which each count is 0 or 1, or the sum of all ranks' messages."""

    syncing_requests: int = 0
    with_batch: int = 0
    from_hook: int = 0  # It was sent early, because a start hook is calling a collective.
    requests: Request = Request.NONE


_NUM_COUNTS = len(StepMessage._fields) - 1


class StepSync:
    """Sends and sums the step messages, on a process group that is used for nothing else.

    Each rank sends its message straight to every other, which takes one hop where an all-reduce takes
    several. A message is *deferred* while a start hook may still put the batch back.

    On the CPU a message costs a tenth of a small step, so after an uneventful batch it is *withheld*. If the
    gradient exchange then completes, no rank can be waiting for it, and all skip the round. A rank that does
    wait says so in the store, and the others' watchdog threads send what they have deferred or withheld.
    """

    def __init__(self, group: dist.ProcessGroup, status: RankStatus, store: dist.Store) -> None:
        self._group, self._status, self._store = group, status, store
        self._world_size = group.size()
        self._lock = threading.RLock()
        self._deadline = math.inf  # When the deferred message must be sent. Infinite if there is none.
        self._round = 0
        self._may_withhold = self._is_withheld = self._have_all_met = False
        self._work: dist.Work | None = None  # Set from sending a message until its round is closed.
        self._total: StepMessage | None = None
        self._uneventful = StepMessage(with_batch=self._world_size)
        self._previous_total = self._uneventful  # Of the batch that ended last.
        shape = (2, self._world_size, _NUM_COUNTS + len(_REQUEST_BITS))
        self._buffers = torch.zeros(shape, dtype=torch.float32, device="cpu").unbind()
        self._inbox, self._outbox = (buffer.numpy() for buffer in self._buffers)

    # What the loop tells the other ranks.

    def sync_requests(self, requests: Request) -> Request:
        """Return all ranks' requests if every rank has stopped to sync them, and otherwise none."""
        is_sent = self._send(StepMessage(syncing_requests=1, requests=requests))
        if is_sent and self._wait().syncing_requests == self._world_size:
            return self._close_round().requests
        return Request.NONE

    def expect_batch(self) -> None:
        """Note that this rank has fetched a batch, which its start hook may still put back."""
        self._close_round_if_undecided()
        with self._lock:
            self._deadline = time.monotonic() + _MAX_DELAY_FOR_START_HOOK if self._work is None else math.inf

    def begin_batch(self) -> None:
        """Tell the others that this rank runs its batch."""
        self._status.progress += 1
        if self._total is not None:  # Its start hook made it sync requests again.
            self._close_round_if_undecided()
        with self._lock:
            self._have_all_met = False
            if self._may_withhold and self._work is None:
                self._is_withheld, self._deadline = True, math.inf
            else:
                self._send(StepMessage(with_batch=1))

    def note_meeting(self) -> None:
        """Note that a blocking collective of all ranks has completed during this batch."""
        self._have_all_met = True

    def does_any_rank_have_a_batch(self) -> bool:
        """Tell the others that this rank has no batch, and wait for their messages."""
        self._status.progress += 1
        self._send(StepMessage())
        while self._close_round_if_undecided():
            self._send(StepMessage())
        return self._wait().with_batch > 0

    def end_batch(self) -> Request:
        """Close the batch's round, and return the requests that other ranks sent in it."""
        self._status.progress += 1
        with self._lock:
            if self._is_withheld and self._have_all_met:
                self._is_withheld, self._total = False, self._uneventful
            else:
                self._send(StepMessage(with_batch=1))
        self._may_withhold = False  # Every rank has sent its message by the end of its batch, or none has.
        self._previous_total = self._close_round()
        self._may_withhold = self._have_all_met and self._previous_total == self._uneventful
        return self._previous_total.requests

    def are_ranks_standing_by(self) -> bool:
        """Whether ranks without a batch stand by for the collectives of the present batch hook."""
        if self._work is None:  # The round is closed, so this is an end hook.
            return self._previous_total.with_batch < self._world_size
        total = self._wait()
        return total.from_hook > 0 and total.with_batch < self._world_size

    # Sending and receiving.

    def send_deferred(self, from_hook: bool = False) -> None:
        """Send the deferred message, if there is one."""
        if self._deadline != math.inf:
            self._send(StepMessage(with_batch=1, from_hook=from_hook))

    def send_if_overdue(self) -> None:
        """Send a withheld or overdue message if a rank waits for it. The watchdog's thread calls this."""
        with self._lock:
            is_due = self._is_withheld or time.monotonic() > self._deadline
            if is_due and (not self._may_withhold or self._store.check([f"awaited/{self._round}"])):
                self._send(StepMessage(with_batch=1))

    def _send(self, message: StepMessage) -> bool:
        """Send the message and return true, unless this rank has already sent one in this round."""
        with self._lock:
            if self._work is not None:
                return False
            bits = [bit in message.requests for bit in _REQUEST_BITS] if message.requests else 0
            self._outbox[:, :_NUM_COUNTS] = message[:_NUM_COUNTS]
            self._outbox[:, _NUM_COUNTS:] = bits
            inbox, outbox = self._buffers
            self._work = self._group.alltoall_base(inbox, outbox, [], [])
            self._is_withheld, self._deadline = False, math.inf
            return True

    def _wait(self) -> StepMessage:
        """Wait for all ranks' messages of this round, and return their sum."""
        if self._total is None:
            assert self._work is not None
            if self._may_withhold:
                self._store.set(f"awaited/{self._round}", "")
            with self._status.waiting_in("the step sync"):
                self._work.wait()
            header = map(int, self._inbox.sum(0).tolist())
            syncing_requests, with_batch, from_hook, *bit_counts = header
            requests = sum(bit for bit, count in zip(_REQUEST_BITS, bit_counts, strict=True) if count)
            self._total = StepMessage(syncing_requests, with_batch, from_hook, Request(requests))
        return self._total

    def _close_round(self) -> StepMessage:
        total = self._wait()
        self._total = self._work = None
        self._round += 1
        return total

    def _close_round_if_undecided(self) -> bool:
        """Ranks that stopped to sync requests may yet have a batch. If no other has one, all send again."""
        is_undecided = (
            self._work is not None and self._wait().syncing_requests > 0 and not self._wait().with_batch
        )
        if is_undecided:
            self._close_round()
        return is_undecided
