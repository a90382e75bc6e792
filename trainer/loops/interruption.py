"""What a signal means for a run: what is saved, what the user is told, and whether SLURM requeues the job."""

import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.callbacks import ModelCheckpoint

from ..data.limited import LimitedLoader
from ..distributed.environment import is_rank_zero, slurm_job_id
from ..distributed.watchdog import name_ranks
from ..state import Activity, Request, TrainerFn
from ..utils.messages import notice, printable, warn
from .run import Run
from .signals import GRACE_SECONDS, STOP_SIGNALS, has_default_handler, raise_exit, signals_as_requests

OTHER_RANKS_SECONDS = 10.0
"""After a signal, how long a blocked rank waits for the others to get between two batches."""
_SCONTROL_SECONDS = 60


@contextmanager
def stopping_on_signals(run: Run) -> Iterator[None]:
    """Handle signals for the length of a run. Enter this before the run itself, so that it ends last."""
    state = run.context.state
    # An evaluation has nothing to save, so it has no reason to delay a handler of the user's.
    numbers = [n for n in STOP_SIGNALS if state.fn is TrainerFn.FITTING or has_default_handler(n)]
    with signals_as_requests(state, _Interruption(run), numbers):
        yield


class _Interruption:
    """A run, as `signals.Interruptible` describes it."""

    def __init__(self, run: Run) -> None:
        self._run, self._requests = run, run.requests
        self._state, self._strategy = run.context.state, run.context.strategy
        self._waits_for: object = None
        self._waiting_since = 0.0
        self._lost_ranks: list[int] = []  # Blocked while another rank is within a step.
        run.requests.after_halt = self._after_halt

    @property
    def is_training(self) -> bool:
        return self._requests.batches_at_start is not None

    def _waiting_feed(self) -> LimitedLoader | None:
        feeds = [feed for source in list(self._run.stage_loaders.values()) for feed in source.loaders]
        return next((feed for feed in feeds if feed.is_waiting), None)

    @property
    def _has_nothing_new(self) -> bool:
        """Whether the run has not trained, or was resumed and may still be replaying its loader."""
        at_start = self._requests.batches_at_start
        return at_start is None or 0 < at_start == self._run.context.progress.total_batches

    def announce(self, number: int) -> None:
        text = f"{signal.Signals(number).name}: stopping…"
        if number == signal.SIGINT:
            text = (
                f"\nCtrl-C: stopping…{' Press Ctrl-C again to quit now, without saving.' * self.is_training}"
            )
        notice(text)

    def is_blocked(self) -> bool:
        if self._state.interrupted:  # An exception is ending the run already.
            return False
        waited = self._seconds_waited()
        if self._has_nothing_new and waited > GRACE_SECONDS:
            return True
        if not self.is_training:
            return False
        own = Activity.BLOCKED if waited > GRACE_SECONDS else Activity.WORKING
        ranks = self._strategy.share_activity(
            Activity.BLOCKED_FOR_LONG if waited > OTHER_RANKS_SECONDS else own
        )
        if Activity.WORKING in ranks:
            self._lost_ranks = self._lost_ranks or [
                rank for rank, activity in enumerate(ranks) if activity is Activity.BLOCKED_FOR_LONG
            ]
        return bool(self._lost_ranks) or (own is Activity.BLOCKED and Activity.WORKING not in ranks)

    def _seconds_waited(self) -> float:
        """How long, since the signal, the run has been in its set-up or has waited for the same batch."""
        feed, now = self._waiting_feed(), time.monotonic()
        waits_for = (feed and (feed, feed.position)) if self.is_training else "the set-up"
        if waits_for is None or waits_for != self._waits_for:
            self._waits_for, self._waiting_since = waits_for, now
        return now - self._waiting_since

    def save_while_blocked(self) -> bool:
        if self._lost_ranks or not self.is_training:
            return True
        if (feed := self._waiting_feed()) is None:  # The batch has come after all.
            return False
        if self._has_nothing_new:
            return True
        if self._strategy.root_device.type == "cuda":  # This may be the watchdog's thread.
            torch.cuda.set_device(self._strategy.root_device)
        self._state.pending_requests |= Request.BLOCKED
        if not self._requests.sync() & Request.HALT:
            self._state.pending_requests &= ~Request.BLOCKED
            return False
        feed.restore_rng_before_wait()
        self._requests.apply()
        return True

    def _after_halt(self) -> None:
        """A rank that is blocked cannot join the collectives of the end hooks, so all ranks skip them."""
        if self._requests.agreed & Request.BLOCKED:
            self._run.context.writer.wait()
            self._strategy.end_together()
            if self._waiting_feed() is None:
                raise_exit(self._state.signal)

    def report(self) -> None:
        if self._state.fn is not TrainerFn.FITTING:
            return
        savers = [one for one in self._run.context.callbacks if isinstance(one, ModelCheckpoint)]
        path = next(filter(None, (saver.last_model_path for saver in savers)), None)
        if self._lost_ranks:
            notice(
                f"{name_ranks(self._lost_ranks)} got no batch from the loader while another rank was in a "
                "step, so the latest steps could not be saved."
            )
        if not self.is_training:
            notice("Stopped before training began. There was nothing new to save.")
        elif path is None:
            notice("Stopped. This run has written no last.ckpt to resume from.")
        else:
            notice(
                f"Stopped. The latest checkpoint is {printable(path)}\n"
                'To resume, pass ckpt_path="last" to fit, or --ckpt_path last on the command line.'
            )

    def requeue(self) -> None:
        job = slurm_job_id()
        if job is None or not self._state.signal & Request.SIGUSR1 or not is_rank_zero():
            return
        notice(f"Requeueing SLURM job {printable(job)}.")
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=_SCONTROL_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            warn(f"The job could not be requeued, so submit it again to resume: {error}")
