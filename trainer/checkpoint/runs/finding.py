"""Finds the run that `ckpt_path="last"` or `"best"` means, among all the runs in a folder."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from treadle.callbacks import ModelCheckpoint
from treadle.loggers.folder import FolderLogger

from ...context import RunContext
from ...utils import files
from ...utils.errors import bad_input
from ...utils.lock import is_locked
from ...utils.messages import notice, printable
from ..storage.reading import CheckpointError, read_checkpoint
from .identity import ExperimentKey, RunRecord

_MOST_RUNS_LISTED = 3


class SavedRun(NamedTuple):
    """A run's `last.ckpt`, and the record that it holds."""

    path: str
    record: RunRecord


class RunFinder:
    """Searches the folders that a Trainer writes to for runs' `last.ckpt` files. Only rank 0 uses it.

    Args:
        context: The Trainer's callbacks, loggers and root folder.
        experiment: The experiment whose run is wanted.
        own_run: The run that this Trainer has trained, if any. It is preferred to the experiment's others.
        weights_only: Whether a file of an earlier format is read without running code.
    """

    def __init__(
        self, context: RunContext, experiment: ExperimentKey, own_run: RunRecord | None, weights_only: bool
    ) -> None:
        self._context = context
        self._experiment = experiment
        self._weights_only = weights_only
        self._checkpoint_callbacks = [one for one in context.callbacks if isinstance(one, ModelCheckpoint)]
        self._naming_callbacks = self._checkpoint_callbacks or [ModelCheckpoint()]
        first_logger = next(iter(context.loggers), None)
        self._folder_logger = first_logger if isinstance(first_logger, FolderLogger) else None
        self._own_run = own_run
        self._unreadable: list[CheckpointError] = []

    def run_to_continue(self) -> SavedRun | None:
        """The run that `fit(ckpt_path="last")` continues, or `None` if it starts afresh."""
        candidates = [run for run in self._runs if not self._has_other_version(run)]
        if newest := self._newest(candidates, self._experiment):
            return newest
        self._raise_if_unreadable()
        # Live runs raise no error, since the jobs of a sweep that start together find each other's.
        others = [run for run in self._runs if self._is_in_own_folder(run)]
        others = [run for run in others if not is_locked(os.path.dirname(run.path))]
        if others:
            raise self._other_experiments_error("last", others, self._experiment)
        notice(f"This experiment has no checkpoint under {self._folders[0]}, so training starts afresh.")
        return None

    def run_of_job(self, job: str) -> SavedRun | None:
        """The run that a SLURM job trained before it was requeued."""
        runs = [run for run in self._runs if run.record.job == job]
        # The job may choose its seed anew at each start, and is still the same job.
        experiment = self._experiment.without("seed")
        runs = [run for run in runs if not run.record.differences(experiment)]
        return max(runs, key=_saved_at, default=None)

    def last(self, alias: str = "last") -> str:
        """The `last.ckpt` to evaluate, whose run may have used other data. Errors quote `alias`."""
        wanted = self._experiment.of_weights()
        run = self._newest(self._runs, wanted, prefer=self._experiment)
        if run is not None:
            return run.path
        self._raise_if_unreadable()
        if self._runs:
            raise self._other_experiments_error(alias, self._runs, wanted)
        raise bad_input(
            FileNotFoundError(
                f'ckpt_path="{alias}" found no checkpoint under {self._folders[0]}. Give a path, or fit '
                "first, with a ModelCheckpoint that does not have save_last=False."
            )
        )

    def best(self) -> str:
        """The best checkpoint of the run that `last` finds."""
        callback = next(iter(self._checkpoint_callbacks), None)
        own_run = self._own_run if self._own_run_matches(self._experiment.of_weights()) else None
        if callback is not None and own_run and callback.serves_run(own_run.id) and callback.best_model_path:
            return callback.best_model_path
        last = self.last("best")
        states = read_checkpoint(last, "meta", self._weights_only).get("callbacks", {})
        candidates = list(states.values())
        if callback is not None and callback.state_key in states:
            candidates = [states[callback.state_key]]
        best = next(filter(None, (state.get("best_model_path") for state in candidates)), None)
        if best is None:
            problem = f'found the run of {last}, which has kept no other checkpoint. Use ckpt_path="last".'
        elif found := next(filter(files.exists, _possible_paths(best, last, states.values())), None):
            return found
        else:
            problem = f'means {best}, which is gone. Give a path, or use ckpt_path="last".'
        raise bad_input(FileNotFoundError(f'ckpt_path="best" {problem}'))

    def runs_in(self, folder: str) -> list[SavedRun]:
        """The runs whose `last.ckpt`, or `last-v1.ckpt` and so on, lies directly in `folder`."""
        paths = (os.path.join(folder, name) for name in files.list_names(folder))
        return list(self._read({path: 0.0 for path in paths if self._is_last_file(path)}))

    def _newest(
        self, candidates: list[SavedRun], wanted: ExperimentKey, prefer: ExperimentKey | None = None
    ) -> SavedRun | None:
        """The newest run that matches `wanted`. It is an error if runs of several experiments do."""
        own = [run for run in candidates if self._own_run and run.record.id == self._own_run.id]
        if own and self._own_run_matches(wanted):
            return max(own, key=_saved_at)
        runs = [run for run in candidates if not run.record.differences(wanted)]
        # Three preferences follow, each applied only if some run meets it: this Trainer's folder, the same
        # module class, and `prefer`. Folders count by run id, since a run may have changed its logger.
        own_ids = {run.record.id for run in runs if self._is_in_own_folder(run)}
        runs = [run for run in runs if run.record.id in own_ids] or runs
        runs = [run for run in runs if run.record.experiment.classes[:1] == wanted.classes[:1]] or runs
        runs = [run for run in runs if not run.record.differences(prefer or wanted)] or runs
        if not runs:
            return None
        newest = max(runs, key=lambda run: (run.record.saved_at, self._is_in_own_folder(run)))
        for other in runs:
            if lines := other.record.differences(newest.record.experiment):
                names = ", ".join(dict.fromkeys(line.partition(":")[0] for line in lines))
                raise CheckpointError(
                    newest.path,
                    f"it may not be the run that is meant. {other.path} fits this module too, and differs "
                    f"in {names}. Use the seed, data and config of the one that you mean, or give its path.",
                )
        for error in self._unreadable:
            notice(f"Passing over a file, which may be a newer run's. {error}")
        return newest

    def _own_run_matches(self, wanted: ExperimentKey) -> bool:
        """Whether this Trainer's run matches, ignoring the seed, which a script may set again for a test."""
        return self._own_run is not None and not self._own_run.differences(wanted.without("seed"))

    @cached_property
    def _runs(self) -> list[SavedRun]:
        patterns = {
            f"{callback.CHECKPOINT_NAME_LAST}*{callback.FILE_EXTENSION}"
            for callback in self._naming_callbacks
        }
        found = {
            path: modified
            for folder, pattern in itertools.product(dict.fromkeys(self._folders), patterns)
            for modified, path in files.find(folder, pattern)
            if self._is_last_file(path)
        }
        return list(self._read(found))

    def _is_last_file(self, path: str) -> bool:
        return any(callback.is_last_file(path) for callback in self._naming_callbacks)

    def _read(self, found: Mapping[str, float]) -> Iterator[SavedRun]:
        """Read these files' records. `found` has their modification times, for records that lack a time."""
        for path, modified in found.items():
            try:
                record = RunRecord.of_file(path, self._context.callbacks, self._weights_only)
            except CheckpointError as error:
                self._unreadable.append(error)
            except FileNotFoundError:  # Someone has deleted that run since it was listed.
                continue
            else:
                yield SavedRun(path, record if record.saved_at else replace(record, saved_at=modified))

    @cached_property
    def _folders(self) -> list[str]:
        """Where to look: in each `dirpath` that was given, and under the root if a callback has none."""
        context = self._context
        folders = self._given_dirpaths
        if self._uses_default_folder:
            folders = [*folders, context.root_dir, *(logger.root_dir or "" for logger in context.loggers)]
        return [files.resolve(folder) for folder in folders if folder]

    @property
    def _given_dirpaths(self) -> list[str]:
        return [callback.given_dirpath for callback in self._checkpoint_callbacks if callback.given_dirpath]

    @property
    def _uses_default_folder(self) -> bool:
        callbacks = [callback for callback in self._checkpoint_callbacks if callback.save_last is not False]
        return not self._given_dirpaths or any(callback.given_dirpath is None for callback in callbacks)

    def _is_in_own_folder(self, run: SavedRun) -> bool:
        """Whether the run is where this Trainer would write: in a `dirpath`, or under its logger's folder."""
        folders = self._given_dirpaths
        if self._uses_default_folder:
            logger = self._folder_logger
            if logger is None:
                default = self._context.root_dir
            else:
                default = logger.root_dir if logger.given_version is None else logger.version_dir
            folders.append(files.resolve(default))
        return any(files.is_inside(run.path, folder) for folder in folders)

    def _has_other_version(self, run: SavedRun) -> bool:
        """Whether the logger has an explicit version and the run is in another one, as another fold's is."""
        logger = self._folder_logger
        if logger is None or logger.given_version is None or self._is_in_own_folder(run):
            return False
        root = files.resolve(logger.root_dir)
        relative = run.path.removeprefix(os.path.join(root, ""))
        version, separator, _ = relative.partition(f"{os.sep}checkpoints{os.sep}")
        is_in_a_version = files.is_inside(run.path, root) and bool(separator)
        return is_in_a_version and not logger.may_take_version(version)

    def _raise_if_unreadable(self) -> None:
        """Raise if a file could not be read. It may be this experiment's, so starting afresh is unsafe."""
        if self._unreadable:
            raise self._unreadable[0]

    def _other_experiments_error(
        self, alias: str, others: list[SavedRun], wanted: ExperimentKey
    ) -> CheckpointError:
        nearest = sorted(others, key=lambda run: (len(run.record.differences(wanted)), -run.record.saved_at))
        lines = [f'ckpt_path="{alias}" found no run of this experiment under {self._folders[0]}.']
        for run in nearest[:_MOST_RUNS_LISTED]:
            lines.append(f"{run.path} belongs to another experiment:")
            lines += [f"  {difference}" for difference in run.record.differences(wanted)]
        if len(nearest) > _MOST_RUNS_LISTED:
            lines.append(f"{len(nearest) - _MOST_RUNS_LISTED} more runs differ as much or more.")
        lines.append(
            "To train this experiment afresh, leave ckpt_path out or give it its own default_root_dir. "
            "To use another experiment's checkpoint, pass its path as ckpt_path."
        )
        return bad_input(CheckpointError("\n".join(map(printable, lines))))


def _possible_paths(path: str, last: str, states: Iterable[Mapping[str, Any]]) -> list[str]:
    """The paths at which to look for a file that `last` names, since the run may have been moved or copied.

    Args:
        path: The file, as it was when `last` was written.
        last: The run's `last.ckpt`, which may be in the folder of another callback than the file.
        states: The callbacks' states in `last`.
    """
    now = os.path.dirname(last)
    dirpaths = [state["dirpath"] for state in states if state.get("dirpath")]
    same_name = [folder for folder in dirpaths if os.path.basename(folder) == os.path.basename(now)]
    if now in dirpaths:
        return [path]
    paths = []
    for before in same_name or dirpaths:
        # Assume that the folders were moved together, and climb to the one that holds both.
        after = now
        while not files.is_inside(path, before) and os.path.dirname(before) != before:
            before, after = os.path.dirname(before), os.path.dirname(after)
        paths.append(after + path.removeprefix(before))
    return [*paths, path]


def _saved_at(run: SavedRun) -> float:
    """The time stored in the record. Unlike a modification time, it survives copying the folder."""
    return run.record.saved_at
