"""SIGTERM and SIGINT as requests to stop, passed on once the run is safe."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .state import Request, TrainerState

_REQUESTS = {signal.SIGTERM: Request.SIGTERM, signal.SIGINT: Request.SIGINT}


@contextmanager
def signals_as_requests(state: TrainerState) -> Iterator[None]:
    """Note a signal in `state`, and hand it to its earlier handler on the way out."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    earlier = {number: signal.getsignal(number) for number in _REQUESTS}
    earlier = {
        number: handler for number, handler in earlier.items() if handler not in (signal.SIG_IGN, None)
    }
    owner = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        request = _REQUESTS[signal.Signals(number)]
        is_second_interrupt = request is Request.SIGINT and state.signal & request
        if is_second_interrupt or (os.getpid() != owner and request is Request.SIGTERM):
            signal.signal(number, earlier[signal.Signals(number)])
            signal.raise_signal(number)
        state.signal |= request

    for number in earlier:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    for number, handler in earlier.items():
        if state.signal & _REQUESTS[number]:
            if handler is signal.SIG_DFL:  # The same status as dying of it, with Python's own clean-up.
                raise SystemExit(128 + number)
            signal.raise_signal(number)
