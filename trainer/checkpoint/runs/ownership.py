"""Gives each run folders and file names of its own, so that no run changes another's files."""

import itertools
import os
import re
from contextlib import ExitStack
from typing import Any

from treadle.callbacks import ModelCheckpoint
from treadle.loggers.folder import FolderLogger

from ...context import RunContext
from ...utils import files
from ...utils.lock import is_locked, try_lock
from ...utils.messages import notice, printable
from ..storage.folder import CheckpointFolder
from .finding import RunFinder, SavedRun
from .identity import RunRecord

LoggerStates = list[tuple[str, dict[str, Any]]]  # Each logger's class name and `state_dict`.


class FolderInUseError(RuntimeError):
    """A live process owns the folder that this fit would write to."""


class Ownership:
    """Locks a fit's folders, and chooses paths that belong to no other run. Only rank 0 uses it.

    Args:
        context: The Trainer's callbacks and loggers.
        finder: Tells which runs a folder holds.
        cleanup: Releases the locks when the fit ends.
    """

    def __init__(self, context: RunContext, finder: RunFinder, cleanup: ExitStack) -> None:
        self._context = context
        self._finder = finder
        self._unlocking = cleanup.enter_context(ExitStack())  # Entered early, so it runs after other cleanup.
        self._locked: set[str] = set()
        self._claimed: dict[tuple[str, str], CheckpointFolder] = {}
        self._checkpoint_callbacks = [one for one in context.callbacks if isinstance(one, ModelCheckpoint)]
        self._loggers = [one for one in context.writing_loggers if isinstance(one, FolderLogger)]

    def take_over(self, run: SavedRun) -> None:
        """Lock the folder of a run that `"last"` or a requeue has found, before its checkpoint is read."""
        if not self.lock(os.path.dirname(run.path)):
            raise FolderInUseError(
                printable(
                    f"This experiment's run is {run.path}, but another process is training in that folder. "
                    "Let that process end first, or leave ckpt_path out to start another run beside it."
                )
            )

    def may_continue(self, path: str, checkpoint: dict[str, Any], record: RunRecord) -> bool:
        """Whether a fit that was given this checkpoint by its path may continue its run, rather than fork it.

        The Trainer must name that run, by an explicit `dirpath` or logger version. The run must not be live,
        and must not have trained past the checkpoint, since continuing would discard its newer state.
        """
        named = [callback.given_dirpath for callback in self._checkpoint_callbacks if callback.given_dirpath]
        versions = [logger for logger in self._loggers if logger.given_version is not None]
        named += [files.resolve(os.path.join(logger.log_dir, "checkpoints")) for logger in versions]
        if not named:
            return False
        saved_in = [state.get("dirpath") for state in checkpoint.get("callbacks", {}).values()]
        folders = dict.fromkeys(filter(None, [*named, *saved_in, os.path.dirname(path)]))
        last_files = [
            run for folder in folders for run in self._finder.runs_in(folder) if run.record.id == record.id
        ]
        run_folders = {os.path.dirname(file) for file in (path, *(run.path for run in last_files))}
        has_same_logs = any(_logged_by(logger, checkpoint.get("loggers", ())) for logger in versions)
        is_named = has_same_logs or not run_folders.isdisjoint(named)
        is_newest = all(run.record.global_step <= record.global_step for run in last_files)
        return is_named and is_newest and not any(map(is_locked, run_folders))

    def move_loggers_for_fork(self, path: str, logs: LoggerStates) -> None:
        """Move each logger that would write into the parent's log folder to a new one."""
        for logger in self._loggers:
            before = files.resolve(logger.version_dir)
            if files.is_inside(path, before) or _logged_by(logger, logs):
                logger.move_to_new_folder()
                if logger.given_version is not None:
                    notice(
                        printable(f"{before} is the parent's folder, so this run logs to {logger.log_dir}.")
                    )

    def follow_moved_logs(self, path: str, checkpoint: dict[str, Any]) -> LoggerStates:
        """The loggers' states for a run that is continued from `path`, corrected if its log folder has moved.

        The folder may have been renamed or put under another root, and another run may have its old name.
        """
        logs = list(checkpoint.get("loggers", ()))
        if not self._loggers:
            return logs
        logger = self._loggers[0]  # Only the first logger's folder holds checkpoints.
        kind = type(logger).__qualname__
        names = [(saved_kind, state.get("name")) for saved_kind, state in logs]
        if (kind, logger.name) not in names:
            return logs
        index = names.index((kind, logger.name))
        state = logs[index][1]
        version = state["version"]
        old_name = version if isinstance(version, str) else f"version_{version}"
        root = files.resolve(logger.root_dir)
        dirpaths = [str(saved.get("dirpath")) for saved in checkpoint.get("callbacks", {}).values()]
        was_in_logs = any(f"{os.sep}{old_name}{os.sep}checkpoints" in dirpath for dirpath in dirpaths)
        if not was_in_logs or files.is_inside(path, os.path.join(root, old_name)):
            return logs
        new_root, new_name = os.path.split(os.path.dirname(os.path.dirname(path)))
        if new_root == root and not any(callback.given_dirpath for callback in self._checkpoint_callbacks):
            number = re.fullmatch(r"version_([1-9]\d*|0)", new_name)
            logs[index] = (kind, state | {"version": int(number[1]) if number else new_name})
        elif self._holds_another_run(os.path.join(root, old_name), checkpoint):
            del logs[index]  # Without its state, the logger starts a new folder.
        return logs

    def _holds_another_run(self, log_dir: str, checkpoint: dict[str, Any]) -> bool:
        own = RunRecord.of_checkpoint(checkpoint, self._context.callbacks).id
        ids = {run.record.id for run in self._finder.runs_in(os.path.join(log_dir, "checkpoints"))}
        return bool(ids) and own not in ids

    def lock_log_folders(self) -> None:
        """Lock each log folder that an explicit version names. An automatic version is unique anyway."""
        for logger in self._loggers:
            if logger.given_version is not None:
                folder = files.resolve(logger.log_dir)
                if not self.lock(folder):
                    raise _log_folder_in_use(folder)

    def claim(
        self, callback: ModelCheckpoint, record: RunRecord, global_step: int, resumed: str | None
    ) -> CheckpointFolder:
        """The folder in which `callback` writes, with a name for `last.ckpt` that no other run has.

        Args:
            callback: The callback.
            record: This run.
            global_step: The step at which this fit starts.
            resumed: The checkpoint that it starts from.
        """
        preferred = callback.given_dirpath or files.resolve(
            os.path.join(self._context.log_dir, "checkpoints")
        )
        key = (preferred, callback.last_name())
        if key not in self._claimed:  # Callbacks that share a folder share its `last.ckpt`.
            folder = self._free_folder(callback, preferred, record, resumed)
            files.ensure_writable(folder)
            last_path = self._last_path(callback, folder, record, global_step, resumed)
            holds_parent = files.is_inside(record.parent_path or "", folder)
            writer = self._context.writer
            self._claimed[key] = CheckpointFolder(folder, record.id, last_path, not holds_parent, writer)
        return self._claimed[key]

    def _free_folder(
        self, callback: ModelCheckpoint, preferred: str, record: RunRecord, resumed: str | None
    ) -> str:
        """Lock and return `preferred`, or a numbered folder near it if that one is another run's."""
        is_given = callback.given_dirpath is not None
        stem = os.path.join(preferred, "version_") if is_given else f"{preferred}-v"
        run_folder = os.path.dirname(resumed or "")
        if (
            run_folder.removeprefix(stem).isdigit()
            and resumed != record.parent_path
            and self.lock(run_folder)
        ):
            return run_folder  # The run has used this numbered folder since it began.
        is_fork = resumed is not None and resumed == record.parent_path
        is_parents_default = is_fork and not is_given and files.is_inside(str(resumed), preferred)
        if not is_parents_default:
            if self.lock(preferred):
                return preferred
            if not is_given and self._loggers:
                raise _log_folder_in_use(os.path.dirname(preferred))
        numbered = (f"{stem}{number}" for number in itertools.count(1))
        folder = next(one for one in numbered if not files.exists(one) and self.lock(one))
        notice(printable(f"{preferred} belongs to another run, so this one saves to {folder}."))
        return folder

    def _last_path(
        self, callback: ModelCheckpoint, folder: str, record: RunRecord, global_step: int, resumed: str | None
    ) -> str:
        """This run's own `last.ckpt` in the folder, or else the first name that is free."""
        first = os.path.join(folder, callback.last_name())
        if callback.save_last is False:
            return first
        own = [
            run.path
            for run in self._finder.runs_in(folder)
            if run.record.id == record.id
            and run.record.global_step <= global_step
            and callback.is_last_file(run.path)
        ]
        if own:
            return resumed if resumed in own else own[0]
        if not files.exists(first) or not (callback.enable_version_counter or record.parent_path):
            return first
        names = (callback.last_name(version) for version in itertools.count(callback.STARTING_VERSION))
        paths = (os.path.join(folder, name) for name in names)
        path = next(itertools.filterfalse(files.exists, paths))
        notice(printable(f"{first} belongs to another run, so this run's is {os.path.basename(path)}."))
        return path

    def lock(self, folder: str) -> bool:
        """Lock a folder until the fit ends. Returns False if another process has it."""
        if folder not in self._locked:
            try:
                lock = try_lock(folder)
            except OSError:
                files.ensure_writable(folder)  # Raises a clearer error for the usual cause.
                raise
            if lock is None:
                return False
            self._unlocking.callback(lock.release)
            self._locked.add(folder)
        return True


def _logged_by(logger: FolderLogger, logs: LoggerStates) -> bool:
    """Whether the logger's folder is the one that the checkpoint's run logged to."""
    return any(logger.has_folder_of(state) for _, state in logs)


def _log_folder_in_use(folder: str) -> FolderInUseError:
    return FolderInUseError(
        printable(
            f"{folder} belongs to a run that another process is training. Give this run's logger another "
            "version, or none."
        )
    )
