"""The signals that stop a run, and how loader workers are kept from acting on them.

A signal is often sent to a whole process group. The workers must outlive it, because the main process
still needs their batches to finish its update and save.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1") if hasattr(signal, name)
)
_CAN_BLOCK_SIGNALS = hasattr(signal, "pthread_sigmask")  # Windows cannot.


class ForkAwareHandler:
    """Marks a signal handler that checks whether it runs in a forked worker, so that workers keep it."""


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Workers started inside receive no stop signal until they call `ignore_stop_signals_in_worker`."""
    if not _CAN_BLOCK_SIGNALS:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def ignore_stop_signals_in_worker() -> None:
    """Leave stopping to the main process. Each loader worker calls this when it starts."""
    for number in STOP_SIGNALS:
        if not isinstance(signal.getsignal(number), ForkAwareHandler):
            signal.signal(number, lambda *_: None)  # Not SIG_IGN, which the worker's children would inherit.
    if _CAN_BLOCK_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
