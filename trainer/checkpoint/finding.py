"""Finding this experiment's run among those in a folder, for `ckpt_path="last"` and `"best"`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from treadle.callbacks import ModelCheckpoint
from treadle.loggers.folder import FolderLogger

from ..context import RunContext
from ..utils import files
from ..utils.lock import is_locked
from ..utils.messages import notice, printable
from .identity import ExperimentKey, RunRecord
from .storage.reading import CheckpointError, read_checkpoint

_MOST_RUNS_LISTED = 3


class SavedRun(NamedTuple):
    """A run's `last.ckpt`, and the record that it holds."""

    path: str
    record: RunRecord


class RunFinder:
    """Looks through the folders that a Trainer writes to. Only rank 0 uses it.

    Args:
        context: The Trainer's callbacks, loggers and root folder.
        experiment: The experiment whose run is wanted.
        own_run: The run that this Trainer has trained, if any. It comes before others of its experiment.
        weights_only: Whether a file of an earlier format is read without running code.
    """

    def __init__(
        self, context: RunContext, experiment: ExperimentKey, own_run: RunRecord | None, weights_only: bool
    ) -> None:
        self._context, self._experiment, self._weights_only = context, experiment, weights_only
        self._savers = [one for one in context.callbacks if isinstance(one, ModelCheckpoint)]
        self._namers = self._savers or [ModelCheckpoint()]
        self._own_run = own_run
        self._unreadable: list[CheckpointError] = []

    def run_to_continue(self) -> SavedRun | None:
        """The run that `fit(ckpt_path="last")` continues, or `None` if it starts afresh."""
        if run := self._newest(
            [run for run in self._runs if not self._has_other_version(run)], self._experiment
        ):
            return run
        self._raise_if_unreadable()
        # Jobs of a sweep that start together find each other's runs, which is no sign of a mistake.
        others = [run for run in self._runs if self._is_in_own_folder(run) and not _is_live(run)]
        if others:
            raise self._other_experiments_error("last", others, self._experiment)
        notice(f"This experiment has no checkpoint under {self._folders[0]}, so training starts afresh.")
        return None

    def run_of_job(self, job: str) -> SavedRun | None:
        """The run that a SLURM job trained before it was requeued."""
        runs = [run for run in self._runs if run.record.job == job]
        # The job may choose its seed anew at each start, and is still the same job.
        experiment = self._experiment.without("seed")
        return max(
            (run for run in runs if not run.record.differences(experiment)), key=_saved_at, default=None
        )

    def last(self, alias: str = "last") -> str:
        """The `last.ckpt` that holds this experiment's weights. Its data may be other than the run's."""
        wanted = self._experiment.of_weights()
        run = self._newest(self._runs, wanted, prefer=self._experiment)
        if run is not None:
            return run.path
        self._raise_if_unreadable()
        if self._runs:
            raise self._other_experiments_error(alias, self._runs, wanted)
        raise FileNotFoundError(
            f'ckpt_path="{alias}" found no checkpoint under {self._folders[0]}. Give a path, or fit first, '
            "with a ModelCheckpoint that does not have save_last=False."
        )

    def best(self) -> str:
        """The best checkpoint of the run that `last` finds."""
        own_run = self._own_run if self._own_run_matches(self._experiment.of_weights()) else None
        for saver in self._savers[:1]:
            if own_run is not None and saver.serves_run(own_run.id) and saver.best_model_path:
                return saver.best_model_path
        last = self.last("best")
        states = read_checkpoint(last, "meta", self._weights_only).get("callbacks", {})
        keys = [saver.state_key for saver in self._savers[:1] if saver.state_key in states] or list(states)
        for state in (states[key] for key in keys if states[key].get("best_model_path")):
            best = state["best_model_path"]
            if found := next(filter(files.exists, _places_of(best, last, states.values())), None):
                return found
            raise FileNotFoundError(
                f'ckpt_path="best" means {best}, which is gone. Give a path, or use ckpt_path="last".'
            )
        raise FileNotFoundError(
            f'ckpt_path="best" found the run of {last}, which has kept no other checkpoint. '
            'Use ckpt_path="last".'
        )

    def runs_in(self, folder: str) -> list[SavedRun]:
        """The runs whose `last.ckpt`, or `last-v1.ckpt` and so on, lies directly in `folder`."""
        paths = (os.path.join(folder, name) for name in files.list_names(folder))
        return list(self._read({path: 0.0 for path in paths if self._is_last_file(path)}))

    def _newest(
        self, among: list[SavedRun], wanted: ExperimentKey, prefer: ExperimentKey | None = None
    ) -> SavedRun | None:
        """The newest run that matches `wanted`. It is an error if runs of several experiments do."""
        own = [run for run in among if self._own_run and run.record.id == self._own_run.id]
        if own and self._own_run_matches(wanted):
            return max(own, key=_saved_at)
        runs = [run for run in among if not run.record.differences(wanted)]
        # By id, since a run that went on with another logger has its newest file somewhere else.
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
        """A script may well set another seed between its fit and its test."""
        return self._own_run is not None and not self._own_run.differences(wanted.without("seed"))

    @cached_property
    def _runs(self) -> list[SavedRun]:
        patterns = {f"{namer.CHECKPOINT_NAME_LAST}*{namer.FILE_EXTENSION}" for namer in self._namers}
        found = {
            path: modified
            for folder, pattern in itertools.product(dict.fromkeys(self._folders), patterns)
            for modified, path in files.find(folder, pattern)
            if self._is_last_file(path)
        }
        return list(self._read(found))

    def _is_last_file(self, path: str) -> bool:
        return any(namer.is_last_file(path) for namer in self._namers)

    def _read(self, found: Mapping[str, float]) -> Iterator[SavedRun]:
        """The runs of these files. Each comes with its date, which counts if the file holds none."""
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
        context, folders = self._context, self._given_dirpaths
        if self._uses_default_folder:
            folders = [*folders, context.root_dir, *(logger.root_dir or "" for logger in context.loggers)]
        return [files.resolve(folder) for folder in folders if folder]

    @property
    def _given_dirpaths(self) -> list[str]:
        return [saver.given_dirpath for saver in self._savers if saver.given_dirpath]

    @property
    def _uses_default_folder(self) -> bool:
        savers = [saver for saver in self._savers if saver.save_last is not False]
        return not self._given_dirpaths or any(saver.given_dirpath is None for saver in savers)

    def _is_in_own_folder(self, run: SavedRun) -> bool:
        """Whether the run lies where this Trainer's would: under its logger's name, or in its version."""
        folders, default = self._given_dirpaths, self._context.root_dir
        if self._uses_default_folder:
            for logger in self._context.loggers[:1]:
                if isinstance(logger, FolderLogger):
                    default = logger.root_dir if logger.given_version is None else logger.version_dir
            folders = [*folders, files.resolve(default)]
        return any(files.is_inside(run.path, folder) for folder in folders)

    def _has_other_version(self, run: SavedRun) -> bool:
        """Whether the logger was given a version, and the run lies in another, as folds of one model do."""
        logger = next(iter(self._context.loggers), None)
        if not isinstance(logger, FolderLogger) or logger.given_version is None:
            return False
        root = files.resolve(logger.root_dir)
        folder = run.path.removeprefix(os.path.join(root, "")).partition(f"{os.sep}checkpoints{os.sep}")
        is_in_a_version = files.is_inside(run.path, root) and bool(folder[1])
        return is_in_a_version and not self._is_in_own_folder(run) and not logger.may_take_version(folder[0])

    def _raise_if_unreadable(self) -> None:
        """A file that cannot be read may be this experiment's, so it must not be taken for none."""
        if self._unreadable:
            raise self._unreadable[0]

    def _other_experiments_error(
        self, alias: str, others: list[SavedRun], wanted: ExperimentKey
    ) -> CheckpointError:
        nearest = sorted(others, key=lambda run: (len(run.record.differences(wanted)), -run.record.saved_at))
        lines = [f'ckpt_path="{alias}" found no run of this experiment under {self._folders[0]}.']
        for run in nearest[:_MOST_RUNS_LISTED]:
            lines += [f"{run.path} belongs to another experiment:"]
            lines += [f"  {difference}" for difference in run.record.differences(wanted)]
        if len(nearest) > _MOST_RUNS_LISTED:
            lines += [f"{len(nearest) - _MOST_RUNS_LISTED} more runs differ as much or more."]
        lines += [
            "To train this experiment afresh, leave ckpt_path out or give it its own default_root_dir. "
            "To use another experiment's checkpoint, pass its path as ckpt_path."
        ]
        return CheckpointError("\n".join(map(printable, lines)))


def _places_of(path: str, last: str, states: Iterable[Mapping[str, Any]]) -> list[str]:
    """Where a file that `last` names may be now, if the run has been moved or copied, and where it was.

    Args:
        path: The file, as it was when `last` was written.
        last: The run's `last.ckpt`, which may be in the folder of another callback than the file.
        states: The callbacks' states in `last`.
    """
    now = os.path.dirname(last)
    dirpaths = [state["dirpath"] for state in states if state.get("dirpath")]
    namesakes = [folder for folder in dirpaths if os.path.basename(folder) == os.path.basename(now)]
    if now in dirpaths:
        return [path]
    places = []
    for before in namesakes or dirpaths:
        # Folders that were moved together keep their places relative to each other.
        after = now
        while not files.is_inside(path, before) and os.path.dirname(before) != before:
            before, after = os.path.dirname(before), os.path.dirname(after)
        places.append(after + path.removeprefix(before))
    return [*places, path]


def _saved_at(run: SavedRun) -> float:
    """By the time in the file, which copying a folder does not change."""
    return run.record.saved_at


def _is_live(run: SavedRun) -> bool:
    return is_locked(os.path.dirname(run.path))
