"""Turns the signals that end a job into requests to stop, and passes them on once the run is saved.

Usually the handler only sets a bit in `TrainerState`, and the loop stops between two batches. A run that
is blocked in a loader never gets there. So a watchdog thread has it saved where it waits, and then ends it.
"""

import mmap
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn, Protocol

from torch.utils.data import get_worker_info

from ..state import Request, TrainerState
from ..utils.signals import ForkAwareHandler
from ..utils.signals import ignore_stop_signals_in_worker as ignore_stop_signals_in_worker
from ..utils.torch_private import keep_sigterm_handler

STOP_SIGNALS: dict[int, Request] = {
    getattr(signal, name): Request[name]
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
}
GRACE_SECONDS = 2.0
"""After a signal, how long a run waits for a batch before it is saved without it."""
_POLL_SECONDS = 0.05
# The watchdog's way to make the main thread run a handler. Its default action is to do nothing.
_WAKE_UP: int | None = getattr(signal, "SIGURG", None)


class Interruptible(Protocol):
    """What the signal handling needs to know of a run. Both the main thread and the watchdog call it."""

    @property
    def is_training(self) -> bool:
        """Whether the run may have progress to save. If not, a signal ends it at once."""

    def announce(self, number: int) -> None:
        """Tell the user that a signal has arrived."""

    def is_blocked(self) -> bool:
        """Whether the run has to be ended where it is. The watchdog polls this after a signal."""

    def save_while_blocked(self) -> bool:
        """Save what can be saved, and return whether the run should end now."""

    def report(self) -> None:
        """Tell the user how the run has stopped."""

    def requeue(self) -> None:
        """Ask the scheduler to run the job again, if the signal calls for that."""


def has_default_handler(number: int) -> bool:
    """Whether the signal would end the process, or raise `KeyboardInterrupt`."""
    return signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)


def raise_exit(received: Request) -> NoReturn:
    """End as Python would for one of these signals, but with its clean-up."""
    number = next(number for number, request in STOP_SIGNALS.items() if request & received)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def signals_as_requests(state: TrainerState, run: Interruptible, numbers: list[int]) -> Iterator[None]:
    """Note these signals in `state`, and hand them to their earlier handlers on the way out."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    handler = _Handler(state, run, numbers)
    try:
        with handler.installed():
            yield
    except (SystemExit, KeyboardInterrupt):
        handler.pass_on()
        raise
    if received := handler.pass_on():
        raise_exit(received)


class _Handler(ForkAwareHandler):
    """The signal handler of one run. Forked processes inherit it, among them the workers of any loader."""

    def __init__(self, state: TrainerState, run: Interruptible, numbers: list[int]) -> None:
        self._state, self._run, self._pid = state, run, os.getpid()
        found = {number: signal.getsignal(number) for number in numbers}
        self.earlier = {number: was for number, was in found.items() if was not in (signal.SIG_IGN, None)}
        self._defaults = set(filter(has_default_handler, self.earlier))
        self._has_ended = mmap.mmap(-1, 1)  # One byte that forked processes share.
        self._watchdog = _Watchdog(self, state, run)
        self._interrupts = 0
        self._is_exiting = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals, and put the earlier handlers back afterwards."""
        with ExitStack() as undo:
            for number, earlier in self.earlier.items():
                undo.callback(signal.signal, number, earlier)
            undo.callback(self._has_ended.write_byte, 1)
            undo.enter_context(self._watchdog.running())
            undo.callback(setattr, self, "_is_exiting", True)  # No exception may cut this clean-up short.
            for number in self.earlier:
                signal.signal(number, self)
            yield

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        is_second_interrupt = number == signal.SIGINT and self._interrupts > 1
        if os.getpid() != self._pid:
            self._handle_in_child(number, is_second_interrupt)
        elif is_second_interrupt:
            self._call_earlier(number)
        else:
            _discard_broken_output(wait_seconds=0.1)
            self._state.signal |= STOP_SIGNALS[number]
            self._watchdog.notify(number)
            if number in self._defaults and not self._run.is_training:
                self.exit()

    def _handle_in_child(self, number: int, is_second_interrupt: bool) -> None:
        """A signal to the whole group must not end the processes that the run needs until it is saved."""
        if get_worker_info() is not None:
            if self._has_ended[0] and number == signal.SIGTERM:
                os._exit(0)
        elif is_second_interrupt or number == signal.SIGTERM or self._has_ended[0]:
            self._call_earlier(number)

    def _call_earlier(self, number: int) -> None:
        earlier = self.earlier[number]
        signal.signal(number, earlier)
        earlier(number, None) if callable(earlier) else signal.raise_signal(number)

    def exit(self) -> None:
        """Unwind the main thread from wherever it is. Only the first call raises."""
        if not self._is_exiting:
            self._is_exiting = True
            raise_exit(self._state.signal)

    def pass_on(self) -> Request:
        """Report the stop, run the user's own handlers, and return the signals that have none."""
        received = [number for number in self.earlier if self._state.signal & STOP_SIGNALS[number]]
        if not received or self._interrupts > 1:
            return Request.NONE
        self._run.report()
        for number in received:
            if number not in self._defaults:
                signal.raise_signal(number)
        if not any(isinstance(earlier, _Handler) for earlier in self.earlier.values()):  # An outer run's job.
            self._run.requeue()
        return Request(sum(STOP_SIGNALS[number] for number in received if number in self._defaults))


class _Watchdog:
    """A thread that sleeps until a signal arrives, and then makes sure that the run ends.

    Python runs handlers only on the main thread, and only when that is not stuck in a call into C. The
    watchdog hears of signals through `signal.set_wakeup_fd`, which has no such limits.
    """

    def __init__(self, handler: _Handler, state: TrainerState, run: Interruptible) -> None:
        self._handler, self._state, self._run = handler, state, run
        self._has_ended, self._main_has_answered = threading.Event(), threading.Event()
        self._saving = threading.Lock()
        self._is_saved = self._is_calling_main = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """The thread runs for as long as this context lasts."""
        with ExitStack() as undo:
            self._inbox, self._outbox = map(undo.enter_context, socket.socketpair())
            self._outbox.setblocking(False)
            self._earlier_fd = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, self._earlier_fd)
            if _WAKE_UP is not None:
                undo.callback(
                    signal.signal, _WAKE_UP, signal.signal(_WAKE_UP, self._answer) or signal.SIG_DFL
                )
            thread = threading.Thread(target=self._watch, name="treadle-signals", daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(self.notify, 0)
            undo.callback(self._has_ended.set)
            yield

    def notify(self, number: int) -> None:
        """Wake the thread with a signal's number, or with 0 to end it."""
        with suppress(OSError):
            self._outbox.send(bytes([number]))

    def _watch(self) -> None:
        if not (number := self._wait_for_signal()):
            return
        _discard_broken_output(wait_seconds=0.1)
        self._run.announce(number)
        while _WAKE_UP is not None and not self._has_ended.wait(_POLL_SECONDS):
            _discard_broken_output()
            if not self._run.is_blocked():
                continue
            self._state.signal |= STOP_SIGNALS[number]
            if self._is_saved:  # The exception cannot be raised, or the user's code has swallowed it.
                self._kill_process(number)
            if not self._call_main(_WAKE_UP):
                self._save_in_this_thread()
            elif self._is_saved:
                self._has_ended.wait(GRACE_SECONDS)

    def _wait_for_signal(self) -> int:
        while number := self._inbox.recv(1)[0]:
            # The launcher, or the user's code, may have taken the signal over.
            if number in self._handler.earlier and signal.getsignal(number) is self._handler:
                return number
            if self._earlier_fd != -1:  # That of an event loop, which waits for signals of its own.
                with suppress(OSError):
                    os.write(self._earlier_fd, bytes([number]))
        return 0

    def _call_main(self, wake_up: int) -> bool:
        """Have the main thread run `_answer`, and return whether it has."""
        self._main_has_answered.clear()
        self._is_calling_main = True
        signal.pthread_kill(threading.main_thread().ident or 0, wake_up)
        has_answered = self._main_has_answered.wait(GRACE_SECONDS / 2)
        with self._saving:
            return has_answered or self._main_has_answered.is_set()

    def _answer(self, number: int, frame: FrameType | None) -> None:
        """Save and end the run on the main thread, inside the call that blocks.

        If the watchdog has begun the save itself, this keeps the main thread from running on meanwhile.
        """
        if not self._is_calling_main:
            return
        self._is_calling_main = False
        with self._saving:
            self._main_has_answered.set()
            self._is_saved = self._is_saved or self._run.save_while_blocked()
        if self._is_saved:
            self._handler.exit()

    def _save_in_this_thread(self) -> None:
        with self._saving:
            try:
                self._is_saved = self._is_saved or self._run.save_while_blocked()
            except Exception:  # Nobody can catch it here, and the process must still end.
                traceback.print_exc()
                os._exit(1)

    def _kill_process(self, number: int) -> None:
        """The last resort, for a signal that would have killed the process without Treadle too."""
        if self._handler.earlier[number] is not signal.SIG_DFL:
            return
        self._run.report()
        self._run.requeue()
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()
        os._exit(128 + number)


def _discard_broken_output(wait_seconds: float = 0) -> None:
    """Point stdout and stderr at /dev/null if their terminal or pipe is gone, so that printing cannot fail.

    The reader of a pipe, such as `tee`, may be about to die of the same signal, hence the short wait.
    """
    if sys.platform != "linux":  # Elsewhere `poll` is missing, or does not work on terminals.
        return
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)  # Errors and hang-ups are always reported.
    for descriptor, events in poll.poll(1000 * wait_seconds):
        if not events & select.POLLNVAL:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _after_fork() -> None:
    if any(isinstance(signal.getsignal(number), _Handler) for number in STOP_SIGNALS):
        signal.set_wakeup_fd(-1)  # Or the parent's watchdog would take this process's signals for its own.
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        keep_sigterm_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
