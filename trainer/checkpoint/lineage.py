"""Which run a fit is: a new one, one that is continued, or a fork of another."""

import itertools
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from treadle.callbacks import ModelCheckpoint

from ..context import RunContext
from ..core.module import Module
from ..distributed.environment import is_requeued, slurm_job_id
from ..utils import files
from ..utils.messages import notice, printable
from .finding import RunFinder
from .identity import ExperimentKey, RunRecord
from .ownership import Ownership
from .storage.ranking import Start

_FITS_IN_THIS_PROCESS = itertools.count()


class Lineage:
    """Settles a fit's identity, in three steps that every process takes together.

    `locate` finds the checkpoint, `start_from` compares it with this fit, and `settle` has the last word
    once the optimizers exist, since their settings count too. Rank 0 looks at the folders and decides.

    Args:
        context: The Trainer's callbacks, loggers and strategy.
        experiment: What this fit trains.
        earlier: The run that this Trainer trained last, if any.
        weights_only: Whether files are read without running code.
        cleanup: Releases the folders when the fit ends.
    """

    def __init__(
        self,
        context: RunContext,
        experiment: ExperimentKey,
        earlier: RunRecord | None,
        weights_only: bool,
        cleanup: ExitStack,
    ) -> None:
        self._context, self._strategy, self._earlier = context, context.strategy, earlier
        self._finder = RunFinder(context, experiment, earlier, weights_only)
        self._ownership = Ownership(context, self._finder, cleanup)
        self._writes = self._strategy.is_global_zero and not context.fast_dev_run
        job = slurm_job_id()  # One job may hold several fits of one experiment, such as folds.
        self.record = RunRecord(experiment, job=job and f"{job}#{next(_FITS_IN_THIS_PROCESS)}")
        self.start: Start | None = Start.FRESH
        """`None` while it depends on the optimizers' settings."""
        self.was_found = False
        """Whether the checkpoint is the run's newest, found by `"last"` or for a requeued job."""
        self.changes: list[str] = []
        """How this fit's hyperparameters and config differ from those of the checkpoint's run."""
        self.logs: list[tuple[str, dict[str, Any]]] = []
        """Where the loggers stood in the checkpoint."""
        self._path = ""
        self._parent = self.record

    def locate(self, ckpt_path: files.PathLike | None, goes_on: bool) -> str | None:
        """The file to start from. `goes_on` says that this Trainer could continue its last fit in memory."""
        found = self._find(ckpt_path) if self._strategy.is_global_zero else None
        path, self.was_found = self._strategy.broadcast(found or (None, False))
        if path is None and goes_on and self._earlier is not None:
            self.record, self.start = self._earlier, Start.CONTINUED
        return path

    def _find(self, ckpt_path: files.PathLike | None) -> tuple[str | None, bool]:
        job = self.record.job if is_requeued() else None
        run = self._finder.run_of_job(job) if job else None
        if run is None and ckpt_path == "last":
            run = self._finder.run_to_continue()
        if run is not None:
            if self._writes:
                self._ownership.take_over(run)
            return run.path, True
        if ckpt_path in (None, "last"):
            return None, False
        return self._finder.best() if ckpt_path == "best" else os.fspath(str(ckpt_path)), False

    def start_from(self, path: str, checkpoint: dict[str, Any]) -> None:
        """Decide whether this fit continues the checkpoint's run, as far as can be told before `setup`."""
        self._path, self.logs = files.resolve(path), list(checkpoint.get("loggers", ()))
        parent = self._parent = RunRecord.of_checkpoint(checkpoint, self._context.callbacks)
        if self.was_found:
            self.logs = self._ownership.follow_moved_logs(self._path, checkpoint)
            self._continue()
            return
        experiment, is_resumable = self.record.experiment, "optimizer_states" in checkpoint
        self.changes = parent.differences(experiment.without("seed"))
        has_new_seed = parent.differences(experiment.without_unset_seed()) != self.changes
        if has_new_seed and is_resumable:
            notice("The RNG state comes from the checkpoint, so the new seed does not change training.")
        may_continue = self._writes and is_resumable and not self.changes and not has_new_seed
        if self._strategy.broadcast(
            may_continue and self._ownership.is_named_again(self._path, checkpoint, parent)
        ):
            self.start = None
        else:
            self._fork(is_changed=bool(self.changes) or not is_resumable)

    def settle(self, has_new_optimizer_settings: bool) -> None:
        """Make the decision final."""
        if has_new_optimizer_settings and self.start is Start.FORKED:
            self.start = Start.FORKED_WITH_CHANGES
        elif has_new_optimizer_settings and self.start is None:
            self._fork(is_changed=True)
        elif self.start is None:
            self._continue()

    def lock_logs(self) -> None:
        """Own the log folders, before anything is written to them."""
        if self._writes:
            self._ownership.lock_named_logs()

    def claim_folders(self, trainer: Any, module: Module, step: int) -> None:
        """Give each `ModelCheckpoint` its folder, for a fit that starts at this `global_step`."""
        assert self.start is not None
        self.record = self._strategy.broadcast(self.record)
        for saver in () if self._context.fast_dev_run else self._context.callbacks:
            if isinstance(saver, ModelCheckpoint):
                goes_on_in_memory = not self._path and self.start is Start.CONTINUED
                resumed = saver.last_model_path if goes_on_in_memory else self._path
                own = self._ownership.claim(saver, self.record, step, resumed) if self._writes else None
                shared = self._strategy.broadcast(own)
                assert shared is not None
                saver.begin_fit(trainer, module, own or shared, self.start)

    def _continue(self) -> None:
        parent, now = self._parent, self.record
        # A file of format 1 knows only some parts of its experiment.
        experiment = parent.experiment if parent.experiment.classes else now.experiment
        self.record, self.start = replace(parent, experiment=experiment, job=now.job), Start.CONTINUED

    def _fork(self, is_changed: bool) -> None:
        self.record = replace(self.record, parent_path=self._path, parent_id=self._parent.id)
        self.start = Start.FORKED_WITH_CHANGES if is_changed else Start.FORKED
        if self._writes:
            self._ownership.leave_parents_logs(self._path, self.logs)
            changes = f" These differ: {'; '.join(self.changes)}." if self.changes else ""
            notice(printable(f"This is a new run, whose parent's files stay as they are.{changes}"))
        self.logs = []
