"""What a signal means for a run: what is saved, what the user is told, and whether SLURM requeues the job."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from treadle.callbacks import ModelCheckpoint

from ..distributed.environment import slurm_job_id
from ..notices import notice, printable, warn
from ..signals import STOP_SIGNALS, has_default_handler, raise_exit, signals_as_requests
from ..state import Entry, Request
from .run import Run

OTHER_RANKS_SECONDS = 10.0
"""How long after a signal a blocked rank waits for all ranks to be between two batches."""
_SCONTROL_SECONDS = 60


@contextmanager
def stopping_on_signals(run: Run) -> Iterator[None]:
    """Handle signals for the length of a run. Enter this before the run itself, so that it ends last."""
    state = run.equipment.state
    # An evaluation has nothing to save, so it has no reason to delay a handler of the user's.
    numbers = [n for n in STOP_SIGNALS if state.fn is Entry.FITTING or has_default_handler(n)]
    with signals_as_requests(state, _Interruption(run), numbers):
        yield


class _Interruption:
    """A run, as `signals.Interruptible` describes it."""

    def __init__(self, run: Run) -> None:
        self._run, self._control = run, run.control
        self._state, self._strategy = run.equipment.state, run.equipment.strategy
        self._can_all_save = False
        run.control.after_halt = self._after_halt

    @property
    def is_training(self) -> bool:
        return self._control.batches_at_start is not None

    @property
    def _is_waiting_for_data(self) -> bool:
        return any(feed.is_waiting for source in list(self._run.sources.values()) for feed in source.feeds)

    @property
    def _has_nothing_new(self) -> bool:
        """Whether the run has not trained, or was resumed and may still be replaying its loader."""
        at_start = self._control.batches_at_start
        return at_start is None or 0 < at_start == self._run.equipment.progress.total_batches

    def announce(self, number: int) -> None:
        text = f"{signal.Signals(number).name}: stopping…"
        if number == signal.SIGINT:
            text = (
                f"\nCtrl-C: stopping…{' Press Ctrl-C again to quit now, without saving.' * self.is_training}"
            )
        self._say(text)

    def is_blocked(self, seconds_since_signal: float) -> bool:
        if self._state.interrupted:  # An exception is ending the run already.
            return False
        if not self.is_training:
            return True
        is_waiting = self._is_waiting_for_data
        self._can_all_save = self._strategy.are_all_between_batches(is_waiting)
        is_overdue = seconds_since_signal > OTHER_RANKS_SECONDS
        return is_waiting and (self._can_all_save or self._has_nothing_new or is_overdue)

    def save_while_blocked(self) -> bool:
        if self.is_training and not self._is_waiting_for_data:  # The batch has come after all.
            return False
        if self._has_nothing_new:
            return True
        if not self._can_all_save:
            notice(
                f"Rank {self._strategy.global_rank} is blocked in its loader while another rank is in the "
                "middle of a step, so no checkpoint can be written. The earlier ones stay."
            )
            return True
        if self._strategy.root_device.type == "cuda":  # This may be the watchdog's thread.
            torch.cuda.set_device(self._strategy.root_device)
        self._state.requests |= Request.BLOCKED
        if not self._control.settle() & Request.HALT:
            self._state.requests &= ~Request.BLOCKED
            return False
        for source in self._run.sources.values():
            for feed in source.feeds:
                if feed.is_waiting:
                    feed.restore_rng_before_wait()
        self._control.carry_out()
        return True

    def _after_halt(self) -> None:
        """A rank that is blocked cannot join the collectives of the end hooks, so all ranks skip them."""
        if self._control.agreed & Request.BLOCKED:
            self._run.equipment.writer.wait()
            self._strategy.end_together()
            if not self._is_waiting_for_data:
                raise_exit(self._state.signal)

    def report(self) -> None:
        if self._state.fn is not Entry.FITTING:
            return
        savers = [one for one in self._run.equipment.callbacks if isinstance(one, ModelCheckpoint)]
        path = next(filter(None, (saver.last_model_path for saver in savers)), None)
        if not self.is_training:
            self._say("Stopped before training began. There was nothing new to save.")
        elif path is None:
            self._say("Stopped. This run has written no last.ckpt to resume from.")
        else:
            self._say(
                f"Stopped. The latest checkpoint is {printable(path)}\n"
                'To resume, pass ckpt_path="last" to fit, or --ckpt_path last on the command line.'
            )

    def requeue(self) -> None:
        job = slurm_job_id()
        if job is None or not self._state.signal & Request.SIGUSR1 or not self._strategy.is_global_zero:
            return
        notice(f"Requeueing SLURM job {printable(job)}.")
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=_SCONTROL_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            warn(f"The job could not be requeued, so submit it again to resume: {error}")

    def _say(self, text: str) -> None:
        if self._strategy.is_global_zero:
            notice(text)
