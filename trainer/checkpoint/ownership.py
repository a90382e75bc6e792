"""Whether a fit continues a run or starts a new one, and the folders that it then owns."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from treadle.callbacks import ModelCheckpoint
from treadle.loggers.folder import FolderLogger

from ..context import RunContext
from ..utils import files
from ..utils.atomic import ensure_writable
from ..utils.lock import is_locked, try_lock
from ..utils.messages import notice, printable
from .finding import RunFinder, SavedRun
from .identity import RunRecord
from .storage.folder import CheckpointFolder

LoggerStates = Iterable[tuple[str, dict[str, Any]]]


class FolderInUseError(RuntimeError):
    """A live process owns the folder that this fit would write to."""


class Ownership:
    """Locks a fit's folders, and chooses places in them that are no other run's. Only rank 0 uses it.

    Args:
        context: The Trainer's callbacks and loggers.
        finder: Tells which runs a folder holds.
        cleanup: Releases the locks when the fit ends.
    """

    def __init__(self, context: RunContext, finder: RunFinder, cleanup: ExitStack) -> None:
        self._context, self._finder = context, finder
        self._releases = cleanup.enter_context(ExitStack())  # Entered first, so it is left last.
        self._locked: set[str] = set()
        self._claimed: dict[tuple[str, str], CheckpointFolder] = {}
        self._savers = [one for one in context.callbacks if isinstance(one, ModelCheckpoint)]
        self._loggers = [one for one in context.writing_loggers if isinstance(one, FolderLogger)]

    def take_over(self, run: SavedRun) -> None:
        """Become the owner of a run that was found, before its checkpoint is read."""
        if not self._lock(os.path.dirname(run.path)):
            raise FolderInUseError(
                printable(
                    f"This experiment's run is {run.path}, but another process is training in that folder. "
                    "Let that process end first, or leave ckpt_path out to start another run beside it."
                )
            )

    def is_named_again(self, path: str, checkpoint: dict[str, Any], record: RunRecord) -> bool:
        """Whether a checkpoint that was given by its path is of the run which this Trainer names.

        A Trainer names a run by an explicit `dirpath` or logger version. The run must not be live, and
        must not have gone on past the checkpoint, or continuing it would throw its newer state away.
        """
        named = [saver.given_dirpath for saver in self._savers if saver.given_dirpath]
        versions = [logger for logger in self._loggers if logger.given_version is not None]
        named += [files.resolve(os.path.join(logger.log_dir, "checkpoints")) for logger in versions]
        saved_in = [state.get("dirpath") for state in checkpoint.get("callbacks", {}).values()]
        folders = dict.fromkeys(filter(None, [*named, *saved_in, os.path.dirname(path)])) if named else {}
        lasts = [
            run for folder in folders for run in self._finder.runs_in(folder) if run.record.id == record.id
        ]
        homes = {os.path.dirname(file) for file in (path, *(run.path for run in lasts))}
        is_named = bool(homes & set(named)) or any(
            _logged_by(logger, checkpoint.get("loggers", ())) for logger in versions
        )
        is_newest = all(run.record.global_step <= record.global_step for run in lasts)
        return is_named and is_newest and not any(map(is_locked, homes))

    def leave_parents_logs(self, path: str, logs: LoggerStates) -> None:
        """Move each logger that would write into the parent's log folder to a new one."""
        for logger in self._loggers:
            before = files.resolve(logger.version_dir)
            if files.is_inside(path, before) or _logged_by(logger, logs):
                logger.move_to_new_folder()
                if logger.given_version is not None:
                    notice(
                        printable(f"{before} is the parent's folder, so this run logs to {logger.log_dir}.")
                    )

    def follow_moved_logs(self, path: str, checkpoint: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
        """The loggers' states for a run that is continued from `path`, with its log folder's present name.

        The folder may have been renamed, or lie under another root, and its old name be another run's now.
        """
        logs = list(checkpoint.get("loggers", ()))
        dirpaths = [str(state.get("dirpath")) for state in checkpoint.get("callbacks", {}).values()]
        for logger in self._loggers[:1]:  # Only the first one's folder holds checkpoints.
            for index, (kind, state) in enumerate(logs):
                if kind != type(logger).__qualname__ or state.get("name") != logger.name:
                    continue
                version = state["version"]
                old_name = version if isinstance(version, str) else f"version_{version}"
                root = files.resolve(logger.root_dir)
                was_in_logs = any(f"{os.sep}{old_name}{os.sep}checkpoints" in one for one in dirpaths)
                if not was_in_logs or files.is_inside(path, os.path.join(root, old_name)):
                    break
                home = os.path.dirname(os.path.dirname(path))
                if os.path.dirname(home) == root and not any(saver.given_dirpath for saver in self._savers):
                    name = os.path.basename(home)
                    number = re.fullmatch(r"version_([1-9]\d*|0)", name)
                    logs[index] = (kind, state | {"version": int(number[1]) if number else name})
                elif self._holds_another_run(os.path.join(root, old_name), checkpoint):
                    del logs[index]
                break
        return logs

    def _holds_another_run(self, log_dir: str, checkpoint: dict[str, Any]) -> bool:
        own = RunRecord.of_checkpoint(checkpoint, self._context.callbacks).id
        ids = {run.record.id for run in self._finder.runs_in(os.path.join(log_dir, "checkpoints"))}
        return bool(ids) and own not in ids

    def lock_named_logs(self) -> None:
        """Lock each log folder that an explicit version names. An automatic version is unique anyway."""
        for logger in self._loggers:
            if logger.given_version is not None and not self._lock(folder := files.resolve(logger.log_dir)):
                raise _log_folder_in_use(folder)

    def claim(
        self, saver: ModelCheckpoint, record: RunRecord, global_step: int, resumed: str | None
    ) -> CheckpointFolder:
        """The folder in which `saver` writes, with a name for `last.ckpt` that no other run has.

        Args:
            saver: The callback.
            record: This run.
            global_step: The step at which this fit starts.
            resumed: The checkpoint that it starts from.
        """
        preferred = saver.given_dirpath or files.resolve(os.path.join(self._context.log_dir, "checkpoints"))
        key = (preferred, saver.last_name())
        if key not in self._claimed:  # Callbacks that share a folder share its `last.ckpt`.
            folder = self._free_folder(saver, preferred, record, resumed)
            ensure_writable(folder)
            last_path = self._last_path(saver, folder, record, global_step, resumed)
            holds_parent = files.is_inside(record.parent_path or "", folder)
            writer = self._context.writer
            self._claimed[key] = CheckpointFolder(folder, record.id, last_path, not holds_parent, writer)
        return self._claimed[key]

    def _free_folder(
        self, saver: ModelCheckpoint, preferred: str, record: RunRecord, resumed: str | None
    ) -> str:
        """`preferred`, or a folder near it if a live run has that one."""
        is_given = saver.given_dirpath is not None
        stem = os.path.join(preferred, "version_") if is_given else f"{preferred}-v"
        home = os.path.dirname(resumed or "")
        if home.removeprefix(stem).isdigit() and resumed != record.parent_path and self._lock(home):
            return home  # The run was sent there when it began.
        is_parents = not is_given and resumed is not None and resumed == record.parent_path
        if not (is_parents and files.is_inside(str(resumed), preferred)):
            if self._lock(preferred):
                return preferred
            if not is_given and self._loggers:
                raise _log_folder_in_use(os.path.dirname(preferred))
        folder = next(one for one in _numbered(stem) if not files.exists(one) and self._lock(one))
        notice(printable(f"{preferred} belongs to another run, so this one saves to {folder}."))
        return folder

    def _last_path(
        self, saver: ModelCheckpoint, folder: str, record: RunRecord, global_step: int, resumed: str | None
    ) -> str:
        """This run's own `last.ckpt` in the folder, or else the first name that is free."""
        first = os.path.join(folder, saver.last_name())
        if saver.save_last is False:
            return first
        own = [
            run.path
            for run in self._finder.runs_in(folder)
            if run.record.id == record.id and run.record.global_step <= global_step
        ]
        if own := [path for path in own if saver.is_last_file(path)]:
            return resumed if resumed in own else own[0]
        if not files.exists(first) or not (saver.enable_version_counter or record.parent_path):
            return first
        names = (saver.last_name(version) for version in itertools.count(saver.STARTING_VERSION))
        path = next(path for name in names if not files.exists(path := os.path.join(folder, name)))
        notice(printable(f"{first} belongs to another run, so this run's is {os.path.basename(path)}."))
        return path

    def _lock(self, folder: str) -> bool:
        if folder not in self._locked:
            try:
                lock = try_lock(folder)
            except OSError:
                ensure_writable(folder)  # It words the usual cause better.
                raise
            if lock is None:
                return False
            self._releases.callback(lock.release)
            self._locked.add(folder)
        return True


def _numbered(stem: str) -> Iterator[str]:
    return (f"{stem}{number}" for number in itertools.count(1))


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
