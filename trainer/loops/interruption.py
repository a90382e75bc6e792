"""Turns SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request to stop, and exits once the run is saved.

Usually `_Handler` only sets a bit in `TrainerState`, and the loop saves and stops between two batches. A
run that is blocked in a loader never gets there. So after a signal `_SignalThread` polls the run, and
has it saved where it waits. `_Interruption` knows the run: whether it is blocked, how to save it there,
what to tell the user, and whether SLURM should requeue the job.
"""

import mmap
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn

from torch.utils.data import get_worker_info

from treadle.callbacks import ModelCheckpoint
from treadle.loggers.sender import SIGNALLED

from ..accelerator import accelerator_for
from ..data.limited import LimitedLoader
from ..distributed.communicator import Activity
from ..distributed.environment import rank_info_from_env, slurm_job_id
from ..distributed.watchdog import name_ranks
from ..state import Request, TrainerFn, TrainerState
from ..utils.messages import notice, printable, warn
from ..utils.signals import STOP_SIGNALS, ForkAwareHandler
from ..utils.torch_private import keep_sigterm_handler
from .run import Run

GRACE_SECONDS = 2.0
"""After a signal, how long a run waits for a batch before it is saved without it."""
OTHER_RANKS_SECONDS = 10.0
"""After a signal, how long a blocked rank waits for the others to finish their steps."""
_SECONDS_FOR_OTHERS_TO_NOTICE = 1.0
_POLL_SECONDS = 0.05
_SCONTROL_SECONDS = 60
_REQUESTS: dict[int, Request] = {number: Request[number.name] for number in STOP_SIGNALS}
# The signal with which `_SignalThread` makes the main thread run a handler. By default it does nothing.
_WAKE_UP: int | None = getattr(signal, "SIGURG", None)


@contextmanager
def stopping_on_signals(run: Run, resume_advice: Callable[[], str | None] | None = None) -> Iterator[None]:
    """Handle signals for the length of a run. Enter this before the run itself, so that it ends last.

    Args:
        resume_advice: Says how to resume, for a caller that saves checkpoints without a `ModelCheckpoint`.
    """
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can set handlers.
        yield
        return
    handler = _Handler(run.context.state, _Interruption(run, resume_advice))
    try:
        with handler.installed():
            yield
    except (SystemExit, KeyboardInterrupt):
        handler.finish()
        raise
    if fatal_signals := handler.finish():
        _raise_exit(fatal_signals)


def _raise_exit(received: Request) -> NoReturn:
    """End as Python would for one of these signals, but by an exception, so that clean-up runs."""
    number = next(number for number, request in _REQUESTS.items() if request & received)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class _Interruption:
    """What a signal means for one run. Both the main thread and `_SignalThread` call it."""

    def __init__(self, run: Run, resume_advice: Callable[[], str | None] | None) -> None:
        self._resume_advice = resume_advice
        self._run, self._requests, self._state = run, run.requests, run.context.state
        self._communicator = run.context.strategy.communicator
        self._waiting_for: object = None
        self._waiting_since = 0.0
        self._stuck_ranks: list[int] = []  # Blocked while another rank is in a step, so no save is possible.
        run.requests.after_halt = self._after_halt

    @property
    def is_training(self) -> bool:
        """Whether the run may have progress to save. If not, a signal ends it at once."""
        return self._requests.batches_at_start is not None

    @property
    def _has_nothing_new(self) -> bool:
        """Whether the run has not trained, or was resumed and may still be replaying its loader."""
        at_start = self._requests.batches_at_start
        return at_start is None or 0 < at_start == self._run.context.progress.total_batches

    def _waiting_loader(self) -> LimitedLoader | None:
        # A copy, since the main thread may add a stage.
        stages = list(self._run.context.stage_loaders.values())
        return next((loader for stage in stages for loader in stage.loaders if loader.is_waiting), None)

    def announce(self, number: int) -> None:
        """Tell the user that a signal has arrived."""
        if number != signal.SIGINT:
            notice(f"{signal.Signals(number).name}: stopping…")
        elif self.is_training:
            notice("\nCtrl-C: stopping… Press Ctrl-C again to quit now, without saving.")
        else:
            notice("\nCtrl-C: stopping…")

    def is_blocked(self) -> bool:
        """Whether the run has to be ended where it is. `_SignalThread` polls this after a signal."""
        if self._state.interrupted:  # An exception is already ending the run.
            return False
        waited = self._seconds_waited()
        if self._has_nothing_new and waited > GRACE_SECONDS:
            return True
        if not self.is_training:
            return False
        own = Activity.BLOCKED if waited > GRACE_SECONDS else Activity.WORKING
        shared = Activity.BLOCKED_FOR_LONG if waited > OTHER_RANKS_SECONDS else own
        activities = self._communicator.share_activity(shared)
        is_any_working = Activity.WORKING in activities
        if is_any_working and not self._stuck_ranks:
            self._stuck_ranks = [
                rank for rank, one in enumerate(activities) if one is Activity.BLOCKED_FOR_LONG
            ]
            if self._stuck_ranks:  # Once this rank has exited, the others could no longer find the cause.
                time.sleep(_SECONDS_FOR_OTHERS_TO_NOTICE)
        return bool(self._stuck_ranks) or (own is Activity.BLOCKED and not is_any_working)

    def _seconds_waited(self) -> float:
        """How long, since the signal, the run has been in its set-up or has waited for the same batch."""
        waiting_for: object = None
        if not self.is_training:
            waiting_for = "the set-up"
        elif (loader := self._waiting_loader()) is not None:
            waiting_for = (loader, loader.position)
        now = time.monotonic()
        if waiting_for is None or waiting_for != self._waiting_for:
            self._waiting_for = waiting_for
            self._waiting_since = now
        return now - self._waiting_since

    def save_while_blocked(self) -> bool:
        """Save what can be saved, and return whether the run should end now."""
        if self._stuck_ranks or not self.is_training:
            return True
        if (loader := self._waiting_loader()) is None:  # The batch has come after all.
            return False
        if self._has_nothing_new:
            return True
        accelerator_for(self._run.context.strategy.root_device).set_up()  # This may not be the main thread.
        self._state.pending_requests |= Request.BLOCKED
        if not self._requests.sync() & Request.HALT:
            self._state.pending_requests &= ~Request.BLOCKED
            return False
        loader.restore_rng_before_wait()
        self._requests.apply()
        return True

    def _after_halt(self) -> None:
        """A rank that is blocked cannot join the collectives of the end hooks, so all ranks skip them."""
        if self._requests.agreed & Request.BLOCKED:
            self._run.context.writer.wait()
            self._communicator.end_together()
            if self._waiting_loader() is None:
                _raise_exit(self._state.signal)

    def report(self) -> None:
        """Tell the user how a fit has stopped, and how to resume it."""
        if self._state.fn is not TrainerFn.FITTING:
            return
        if self._stuck_ranks:
            notice(
                f"{name_ranks(self._stuck_ranks)} got no batch from the loader while another rank was in a "
                "step, so the latest steps could not be saved."
            )
        callbacks = self._run.context.callbacks
        paths = [
            one.last_model_path
            for one in callbacks
            if isinstance(one, ModelCheckpoint) and one.last_model_path
        ]
        if not self.is_training:
            notice("Stopped before training began. There was nothing new to save.")
        elif self._resume_advice and (advice := self._resume_advice()):
            notice(f"Stopped. {advice}")
        elif not paths:
            notice("Stopped. This run has written no last.ckpt to resume from.")
        else:
            notice(
                f"Stopped. The latest checkpoint is {printable(paths[0])}\n"
                'To resume, pass ckpt_path="last" to fit, or --ckpt_path last on the command line.'
            )

    def requeue(self) -> None:
        """After SIGUSR1, have rank 0 ask SLURM to run the job again."""
        job = slurm_job_id()
        task = rank_info_from_env()  # Only task 0 asks, even if each task trains by itself.
        if job is None or not self._state.signal & Request.SIGUSR1 or (task is not None and task.rank > 0):
            return
        notice(f"Requeueing SLURM job {printable(job)}.")
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=_SCONTROL_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            warn(f"The job could not be requeued, so submit it again to resume: {error}")


class _Handler(ForkAwareHandler):
    """The signal handler of one run. Forked processes inherit it, among them the workers of any loader."""

    def __init__(self, state: TrainerState, interruption: _Interruption) -> None:
        self._state, self._interruption = state, interruption
        self._pid = os.getpid()
        found = {number: signal.getsignal(number) for number in _REQUESTS}
        self._fatal = {n for n, was in found.items() if was in (signal.SIG_DFL, signal.default_int_handler)}
        # An evaluation has nothing to save, so it has no reason to delay a handler of the user's.
        handled = found if state.fn is TrainerFn.FITTING else self._fatal
        self.previous = {
            n: was for n, was in found.items() if n in handled and was not in (signal.SIG_IGN, None)
        }
        """The handlers that this one replaces, by signal."""
        self._has_ended = mmap.mmap(-1, 1)  # One byte that forked processes share.
        self._thread = _SignalThread(self, state, interruption)
        self._ctrl_c_count = 0
        self._is_exiting = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals, and put the previous handlers back afterwards."""
        with ExitStack() as undo:
            for number, previous in self.previous.items():
                undo.callback(signal.signal, number, previous)
            undo.callback(self._has_ended.write_byte, 1)
            undo.enter_context(self._thread.running())
            undo.callback(setattr, self, "_is_exiting", True)  # No exception may cut this clean-up short.
            for number in self.previous:
                signal.signal(number, self)
            yield

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._ctrl_c_count += 1
        is_second_ctrl_c = number == signal.SIGINT and self._ctrl_c_count > 1
        if os.getpid() != self._pid:
            self._handle_in_child(number, is_second_ctrl_c)
        elif is_second_ctrl_c:
            self._call_previous(number)
        else:
            _discard_broken_output(wait_seconds=0.1)
            self._state.signal |= _REQUESTS[number]
            self._thread.notify(number)
            if number in self._fatal and not self._interruption.is_training:
                self.exit()

    def _handle_in_child(self, number: int, is_second_ctrl_c: bool) -> None:
        """A signal to the whole process group must not end a child that the run needs until it is saved."""
        if get_worker_info() is not None:
            if self._has_ended[0] and number == signal.SIGTERM:
                os._exit(0)
        elif is_second_ctrl_c or number == signal.SIGTERM or self._has_ended[0]:
            self._call_previous(number)

    def _call_previous(self, number: int) -> None:
        previous = self.previous[number]
        signal.signal(number, previous)
        if callable(previous):
            previous(number, None)
        else:
            signal.raise_signal(number)

    def exit(self) -> None:
        """Unwind the main thread from wherever it is. Only the first call raises."""
        if not self._is_exiting:
            self._is_exiting = True
            _raise_exit(self._state.signal)

    def finish(self) -> Request:
        """Report the stop, run the user's own handlers, and return the received signals that have none."""
        received = [number for number in self.previous if self._state.signal & _REQUESTS[number]]
        if not received or self._ctrl_c_count > 1:
            return Request.NONE
        self._interruption.report()
        for number in received:
            if number not in self._fatal:
                signal.raise_signal(number)
        is_nested_run = any(isinstance(previous, _Handler) for previous in self.previous.values())
        if not is_nested_run:  # Otherwise the outer run requeues, once it has saved.
            self._interruption.requeue()
        return Request(sum(_REQUESTS[number] for number in received if number in self._fatal))


class _SignalThread:
    """A thread that sleeps until a signal arrives, and then makes sure that the run ends.

    Python runs handlers only on the main thread, and only when that is not stuck in a call into C. This
    thread learns of signals through `signal.set_wakeup_fd`, which has no such limits. For a blocked run it
    tries three things in order: to save on the main thread, to save on this one, and to kill the process.
    """

    def __init__(self, handler: _Handler, state: TrainerState, interruption: _Interruption) -> None:
        self._handler, self._state, self._interruption = handler, state, interruption
        self._has_ended = threading.Event()
        self._main_has_answered = threading.Event()
        self._save_lock = threading.Lock()
        self._is_saved = self._is_calling_main = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread for as long as this context lasts."""
        with ExitStack() as undo:
            self._inbox, self._outbox = map(undo.enter_context, socket.socketpair())
            self._outbox.setblocking(False)
            self._previous_fd = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, self._previous_fd)
            if _WAKE_UP is not None:
                previous = signal.signal(_WAKE_UP, self._save_on_main_thread)
                undo.callback(signal.signal, _WAKE_UP, previous or signal.SIG_DFL)
            thread = threading.Thread(target=self._watch, name="treadle-signals", daemon=True)
            thread.start()
            undo.callback(SIGNALLED.clear)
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
        SIGNALLED.set()
        _discard_broken_output(wait_seconds=0.1)
        self._interruption.announce(number)
        while _WAKE_UP is not None and not self._has_ended.wait(_POLL_SECONDS):
            _discard_broken_output()
            if not self._interruption.is_blocked():
                continue
            self._state.signal |= _REQUESTS[number]
            if self._is_saved:  # The main thread could not raise, or the user's code caught the exception.
                self._kill_process(number)
            if not self._call_main_thread(_WAKE_UP):
                self._save_on_this_thread()
            elif self._is_saved:
                self._has_ended.wait(GRACE_SECONDS)

    def _wait_for_signal(self) -> int:
        while number := self._inbox.recv(1)[0]:
            # The launcher or the user's code may have installed another handler since.
            if number in self._handler.previous and signal.getsignal(number) is self._handler:
                return number
            if self._previous_fd != -1:  # An event loop was listening for signals of its own.
                with suppress(OSError):
                    os.write(self._previous_fd, bytes([number]))
        return 0

    def _call_main_thread(self, wake_up: int) -> bool:
        """Have the main thread run `_save_on_main_thread`, and return whether it did."""
        self._main_has_answered.clear()
        self._is_calling_main = True
        signal.pthread_kill(threading.main_thread().ident or 0, wake_up)
        has_answered = self._main_has_answered.wait(GRACE_SECONDS / 2)
        with self._save_lock:
            return has_answered or self._main_has_answered.is_set()

    def _save_on_main_thread(self, number: int, frame: FrameType | None) -> None:
        """The handler of `_WAKE_UP`, which saves and ends the run from inside the call that blocks.

        If the other thread has begun the save itself, the lock keeps the main thread from running meanwhile.
        """
        if not self._is_calling_main:
            return
        self._is_calling_main = False
        with self._save_lock:
            self._main_has_answered.set()
            self._is_saved = self._is_saved or self._interruption.save_while_blocked()
        if self._is_saved:
            self._handler.exit()

    def _save_on_this_thread(self) -> None:
        with self._save_lock:
            try:
                self._is_saved = self._is_saved or self._interruption.save_while_blocked()
            except Exception:  # No caller can catch it here, and the process must still end.
                traceback.print_exc()
                os._exit(1)

    def _kill_process(self, number: int) -> None:
        """Exit without clean-up, if the signal would have killed the process without Treadle too."""
        if self._handler.previous[number] is not signal.SIG_DFL:
            return
        self._interruption.report()
        self._interruption.requeue()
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
            with open(os.devnull, "w") as devnull:
                os.dup2(devnull.fileno(), descriptor)


def _after_fork() -> None:
    if any(isinstance(signal.getsignal(number), _Handler) for number in STOP_SIGNALS):
        signal.set_wakeup_fd(-1)  # Otherwise the parent's thread would take this child's signals for its own.
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        keep_sigterm_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
