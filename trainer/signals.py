"""SIGTERM and SIGINT as requests to stop, passed on once the run is safe."""

import mmap
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch.utils.data import get_worker_info

from .state import Request, TrainerState
from .torch_private import keep_sigterm_handler

_REQUESTS: dict[int, Request] = {signal.SIGTERM: Request.SIGTERM, signal.SIGINT: Request.SIGINT}


@contextmanager
def signals_as_requests(state: TrainerState) -> Iterator[None]:
    """Note a signal in `state`, and hand it to its earlier handler on the way out."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    handler = _Handler(state)
    for number in handler.earlier:
        signal.signal(number, handler)
    try:
        yield
    finally:
        handler.has_ended[0] = True
        for number, earlier in handler.earlier.items():
            signal.signal(number, earlier)
    for number, earlier in handler.earlier.items():
        if state.signal & _REQUESTS[number]:
            if earlier is signal.SIG_DFL:  # The same status as dying of it, with Python's own clean-up.
                raise SystemExit(128 + number)
            signal.raise_signal(number)


class _Handler:
    """Forked processes inherit it, among them the workers of loaders that are hidden from Treadle."""

    def __init__(self, state: TrainerState) -> None:
        self._state, self._owner = state, os.getpid()
        found = {number: signal.getsignal(number) for number in _REQUESTS}
        self.earlier = {number: was for number, was in found.items() if was not in (signal.SIG_IGN, None)}
        self.has_ended = mmap.mmap(-1, 1)  # One byte that forked processes share.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_child = os.getpid() != self._owner
        if is_child and get_worker_info() is not None:
            if self.has_ended[0] and number == signal.SIGTERM:  # Until then the run needs this worker.
                os._exit(0)
            return
        is_second_interrupt = number == signal.SIGINT and self._state.signal & Request.SIGINT
        if is_second_interrupt or (is_child and (number == signal.SIGTERM or self.has_ended[0])):
            signal.signal(number, self.earlier[number])
            signal.raise_signal(number)
        self._state.signal |= _REQUESTS[number]


def _after_fork() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        keep_sigterm_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
