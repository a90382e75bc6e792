"""Decides whether a fit is a new run, continues an earlier run, or forks one."""

import itertools
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from treadle.callbacks import ModelCheckpoint

from ...context import RunContext
from ...core.module import Module
from ...distributed.environment import is_requeued, rank_info_from_env, slurm_job_id
from ...rng import last_seed
from ...utils import files
from ...utils.messages import notice, printable
from ..storage.folder import RunStart
from .finding import RunFinder
from .identity import ExperimentKey, RunRecord
from .ownership import LoggerStates, Ownership

_FITS_IN_THIS_PROCESS = itertools.count()


class Lineage:
    """Decides which run a fit is, and claims its folders. Every rank calls these methods, in this order.

    `find_checkpoint` resolves `ckpt_path`, and `compare_with` compares that checkpoint's experiment with
    this fit's. `finalize` completes the decision once the optimizers exist, since their settings count too.
    `claim_folders` then gives each `ModelCheckpoint` its folder. Only rank 0 looks at folders.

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
        self._context = context
        self._strategy = context.strategy
        self._earlier_run = earlier
        self._finder = RunFinder(context, experiment, earlier, weights_only)
        self._ownership = Ownership(context, self._finder, cleanup)
        self._owns_folders = self._strategy.is_global_zero and not context.fast_dev_run
        job = slurm_job_id()
        if job:  # One job may run several fits of one experiment, such as folds, so each gets a number.
            job = f"{job}#{next(_FITS_IN_THIS_PROCESS)}"
            task = rank_info_from_env()
            if task and task.rank and context.strategy.world_size == 1:  # So may each of the job's tasks.
                job = f"{job}@{task.rank}"
        self.record = RunRecord(experiment, job=job)
        self.start: RunStart | None = RunStart.FRESH
        """`None` until `finalize`, if only the optimizers' settings can tell a fork from a continued run."""
        self.was_found = False
        """Whether the checkpoint is the run's newest, found by `"last"` or for a requeued job."""
        self.new_seed: int | None = None
        """The seed from which a fork draws, if it is another than its parent's."""
        self._changes: list[str] = []  # How hyperparameters and config differ from the checkpoint's.
        self.logger_states: LoggerStates = []
        """The states from which the loggers continue. Empty for a new run or a fork."""
        self._checkpoint_path = ""
        self._parent = self.record

    def find_checkpoint(self, ckpt_path: files.PathLike | None, can_continue: bool) -> str | None:
        """The checkpoint file to start from, if any.

        `can_continue` says that this Trainer can continue its last fit from memory, which it does if there
        is no file.
        """
        found = self._find(ckpt_path) if self._strategy.is_global_zero else None
        path, self.was_found = self._strategy.broadcast(found or (None, False))
        if path is None and can_continue and self._earlier_run is not None:
            self.record = self._earlier_run
            self.start = RunStart.CONTINUED
        return path

    def _find(self, ckpt_path: files.PathLike | None) -> tuple[str | None, bool]:
        """The file that `ckpt_path` means, and whether it is the newest of a run that is to be continued."""
        job = self.record.job if is_requeued() else None
        run = self._finder.run_of_job(job) if job else None
        if run is None and ckpt_path == "last":
            run = self._finder.run_to_continue()
        if run is not None:
            if self._owns_folders:
                self._ownership.take_over(run)
            return run.path, True
        if ckpt_path in (None, "last"):
            return None, False
        path = self._finder.best() if ckpt_path == "best" else os.fspath(str(ckpt_path))
        return path, False

    def compare_with(self, path: str, checkpoint: dict[str, Any]) -> None:
        """Decide whether this fit continues the checkpoint's run, as far as can be told before `setup`."""
        self._checkpoint_path = files.resolve(path)
        self.logger_states = list(checkpoint.get("loggers", ()))
        parent = self._parent = RunRecord.of_checkpoint(checkpoint, self._context.callbacks)
        if self.was_found:
            self.logger_states = self._ownership.follow_moved_logs(self._checkpoint_path, checkpoint)
            self._continue()
            return
        experiment = self.record.experiment
        is_resumable = "optimizer_states" in checkpoint
        self._changes = parent.differences(experiment.without("seed"))
        has_new_seed = parent.differences(experiment.without_unset_seed()) != self._changes
        if has_new_seed and is_resumable:
            self._take_new_seed(parent)
        may_continue = False
        if self._owns_folders and is_resumable and not self._changes and not has_new_seed:
            may_continue = self._ownership.may_continue(self._checkpoint_path, checkpoint, parent)
        if self._strategy.broadcast(may_continue):
            self.start = None
        else:
            self._fork(is_changed=bool(self._changes) or self.new_seed is not None or not is_resumable)

    def _take_new_seed(self, parent: RunRecord) -> None:
        """Have the fork draw from this fit's seed, if the parent is known to have had another."""
        if "seed" in parent.experiment.without_unset_seed().settings:
            self.new_seed = last_seed()
            message = f"From here on, random numbers follow from the new seed, {self.new_seed}."
        else:
            message = "The checkpoint's run had no known seed, so this one goes on with its RNG state."
        if self._strategy.is_global_zero:
            notice(message)

    def finalize(self, has_new_optimizer_settings: bool) -> None:
        """Complete the decision, now that the optimizers' settings have been compared with the file's."""
        if has_new_optimizer_settings and self.start is RunStart.FORKED:
            self.start = RunStart.FORKED_WITH_CHANGES
        elif has_new_optimizer_settings and self.start is None:
            self._fork(is_changed=True)
        elif self.start is None:
            self._continue()

    def lock_log_folders(self) -> None:
        """Lock the log folders. Called before anything is written to them."""
        if self._owns_folders:
            self._ownership.lock_log_folders()

    def show_alive(self, folder: str) -> None:
        """Hold the lock of the run's folder, by which `treadle runs` tells a live run from a killed one."""
        self._ownership.lock(folder)

    @property
    def is_fork(self) -> bool:
        """Whether this fit begins a new run from another run's checkpoint."""
        return self.start in (RunStart.FORKED, RunStart.FORKED_WITH_CHANGES)

    def claim_folders(self, trainer: Any, module: Module, step: int) -> None:
        """Give each `ModelCheckpoint` its folder, for a fit that starts at this `global_step`."""
        assert self.start is not None
        self.record = self._strategy.broadcast(self.record)
        if self._context.fast_dev_run:
            return
        continues_in_memory = self.start is RunStart.CONTINUED and not self._checkpoint_path
        for callback in self._context.callbacks:
            if isinstance(callback, ModelCheckpoint):
                resumed = callback.last_model_path if continues_in_memory else self._checkpoint_path
                folder = None
                if self._owns_folders:
                    folder = self._ownership.claim(callback, self.record, step, resumed)
                # Rank 0 keeps its own object, since the broadcast copy has no writer.
                copy = self._strategy.broadcast(folder)
                assert copy is not None
                callback.begin_fit(trainer, module, folder or copy, self.start)

    def _continue(self) -> None:
        parent = self._parent
        # A file of format 1 has an incomplete key, without classes, so this fit's key replaces it.
        experiment = parent.experiment if parent.experiment.classes else self.record.experiment
        self.record = replace(parent, experiment=experiment, job=self.record.job)
        self.start = RunStart.CONTINUED

    def _fork(self, is_changed: bool) -> None:
        self.record = replace(self.record, parent_path=self._checkpoint_path, parent_id=self._parent.id)
        self.start = RunStart.FORKED_WITH_CHANGES if is_changed else RunStart.FORKED
        if self._owns_folders:
            self._ownership.move_loggers_for_fork(self._checkpoint_path, self.logger_states)
            changes = f" These differ: {'; '.join(self._changes)}." if self._changes else ""
            notice(printable(f"This is a new run, whose parent's files stay as they are.{changes}"))
        self.logger_states = []
