"""One run's checkpoint files, for `ModelCheckpoint`: the folder that holds them, and their ranking."""

import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ...utils import files
from . import SHARDS_FOLDER, SHARDS_KEY, CheckpointError, attachments
from .reading import peek_run_record, read_checkpoint
from .writer import CheckpointWriter


@dataclass
class CheckpointFolder:
    """A checkpoint folder that a fit has locked. It may also hold the files of earlier runs.

    Callbacks that save to the same folder share one instance, and so share one `last.ckpt`.
    """

    path: str
    run_id: str
    last_path: str
    """This run's `last.ckpt`. It is `last-v1.ckpt` and so on if other runs have the names before it."""
    may_overwrite: bool
    """False if the parent run's files are here, which not even `enable_version_counter=False` replaces."""
    writer: CheckpointWriter | None
    """Only rank 0 has a writer."""
    last_written_at: float = field(default_factory=time.monotonic)
    stall_seconds: float = 0
    """How long training waited for the latest save."""
    is_last_due: bool = False

    def __post_init__(self) -> None:
        # An object store is listed once, so that choosing a name never waits for one that is down.
        names = files.list_names(self.path, recursive=True) if files.is_url(self.path) else ()
        self._known_paths = {f"{self.path}/{name}" for name in names}

    def has_file(self, path: str) -> bool:
        """Whether there is a file at `path`, or one is being written there."""
        return path in self._known_paths or (not files.is_url(path) and files.exists(path))

    def is_own_file(self, path: str) -> bool:
        """Whether the checkpoint is in this folder, and this run wrote it."""
        author = _author_of(path)
        return author is not None and author.run_id == self.run_id and files.is_inside(path, self.path)

    def record_write(self, written: Iterable[str], removed: Iterable[str]) -> None:
        """Record that a save has begun, which writes the first files and then removes the second."""
        self._known_paths = self._known_paths.difference(removed).union(written)
        if self.last_path in written:
            self.last_written_at = time.monotonic()
            self.is_last_due = False

    def add_copy(self, source: str, path: str) -> None:
        """Give this run its own copy of a checkpoint, with the shards and outputs that the file names."""
        for root, relative in _companion_files(source):
            target = os.path.join(self.path, relative)
            if not files.exists(target):
                _link_or_copy(os.path.join(root, relative), target)
        _link_or_copy(source, path)
        self._known_paths.add(path)

    def remove(self, path: str) -> None:
        """Delete a file now."""
        files.remove(path)
        self._known_paths.discard(path)

    def is_being_written(self, path: str) -> bool:
        """Whether a write to `path` is in progress or queued."""
        return self.writer is not None and self.writer.is_pending(path)

    def wait_for(self, path: str) -> None:
        """Return once `path` is no longer being written."""
        if self.writer is not None and path and self.writer.is_pending(path):
            self.writer.wait()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the writer out of a copy, such as one for another rank or in a pickled callback."""
        return vars(self) | {"writer": None}


class RunStart(Enum):
    """How a fit relates to the runs before it."""

    FRESH = auto()
    """A new run that starts from no checkpoint."""
    CONTINUED = auto()
    """The same run as the checkpoint's, which owns that run's files."""
    FORKED = auto()
    """A new run from another run's checkpoint, with the same settings. The parent's scores still count."""
    FORKED_WITH_CHANGES = auto()
    """A fork with other settings, so that none of the parent's files can be this run's best."""


@dataclass
class Ranking:
    """The best files of one `ModelCheckpoint`, with their scores. The callback writes and deletes them.

    Args:
        size: How many files to keep; -1 for any number.
        sign: 1 if low scores are best, and -1 if high ones are.
    """

    size: int
    sign: int
    scores: dict[str, float] = field(default_factory=dict)  # By path, oldest first. That order breaks ties.
    retired: list[str] = field(default_factory=list)  # The files that the latest save deletes.
    inherited: list[str] = field(default_factory=list)  # The parent run's files, which are never deleted.
    ancestors: list[str] = field(default_factory=list)  # The ids of the runs that this one descends from.

    @property
    def best(self) -> str:
        """The best file, or the empty string."""
        return min(self.scores, key=lambda path: self._badness(self.scores[path]), default="")

    @property
    def worst(self) -> str:
        """The worst file, or the empty string."""
        return max(self.scores, key=lambda path: self._badness(self.scores[path]), default="")

    @property
    def outgoing(self) -> list[str]:
        """The files that a new one would push out: the worst, or several if `size` has been lowered."""
        worst_first = sorted(self.scores, key=lambda path: self._badness(self.scores[path]), reverse=True)
        return worst_first[: max(0, len(worst_first) + 1 - self.size)] if self.size > 0 else []

    def would_keep(self, score: float) -> bool:
        """Whether a file of this score would be kept."""
        return all(self._badness(score) < self._badness(self.scores[path]) for path in self.outgoing)

    def holds_better(self, path: str, score: float) -> bool:
        """Whether a ranked file has this path and a better score, and so must not be overwritten."""
        return path in self.scores and self._badness(self.scores[path]) < self._badness(score)

    def add(self, path: str, score: float) -> None:
        """Add a file, and drop the `outgoing` ones."""
        for old in (*self.outgoing, path):
            self.scores.pop(old, None)
        self.scores[path] = score

    def rename(self, old: str, new: str) -> None:
        """Rank the file at `new` in place of the one at `old`."""
        self.scores = {new if path == old else path: score for path, score in self.scores.items()}

    def update_for_resume(self, start: RunStart, before: str, folder: CheckpointFolder, resumed: str) -> None:
        """Update a ranking that was loaded from a checkpoint: follow moved files, and drop missing ones.

        Args:
            start: How this run relates to the one that made the ranking.
            before: That run's folder, which may since have been moved or copied.
            folder: This run's folder.
            resumed: The checkpoint that held the ranking.
        """
        is_continued = start is RunStart.CONTINUED
        saved = _author_of(resumed)
        new_folders = [before, os.path.dirname(resumed)]
        if is_continued or files.is_inside(resumed, folder.path):
            new_folders.insert(0, folder.path)

        def is_same_file(path: str) -> bool:
            """Whether the file is the one that was ranked, and not a later save that reused its name."""
            author = _author_of(path)
            if author is None or (is_continued and author.run_id == folder.run_id):
                return True
            if saved is None or author.run_id not in (saved.run_id, *self.ancestors):
                return False
            return author.global_step <= saved.global_step

        def locate(path: str) -> str | None:
            """Where the ranked file is now, or `None` if it is gone."""
            candidates = [path]
            if files.is_inside(path, before):
                candidates = [new_folder + path.removeprefix(before) for new_folder in new_folders]
            return next((one for one in candidates if files.exists(one) and is_same_file(one)), None)

        scores = {} if start is RunStart.FORKED_WITH_CHANGES else self.scores
        new_paths = {path: found for path in scores if (found := locate(path))}
        if is_continued and len(new_paths) == len(scores):
            # A killed save may have left the files that it was to delete, or only some that it was to write.
            leftovers = [*filter(None, map(locate, self.retired)), *files.partly_written(folder.path)]
            for path in leftovers:
                if folder.is_own_file(path) and path not in (*new_paths.values(), resumed):
                    folder.remove(path)
        self.inherited = [new for old, new in new_paths.items() if not is_continued or old in self.inherited]
        self.scores = {new: scores[old] for old, new in new_paths.items()}
        self.retired = []
        if saved is not None and not is_continued:
            self.ancestors = [*self.ancestors, saved.run_id]

    def _badness(self, score: float) -> float:
        return math.inf if math.isnan(score) else self.sign * score


class _Author(NamedTuple):
    run_id: str
    global_step: int


def _author_of(path: str) -> _Author | None:
    """The run that wrote a checkpoint, and its step. `None` for format 1, Lightning's files and folders."""
    with suppress(IsADirectoryError, FileNotFoundError):
        if (text := peek_run_record(path)) is not None:
            record = json.loads(text)
            return _Author(record["id"], record["global_step"])
    return None


def _companion_files(path: str) -> Iterator[tuple[str, str]]:
    """The attachments and shards that a checkpoint names, each as a folder and a path within it."""
    folder = os.path.dirname(path)
    for root in (folder, os.path.dirname(folder)):  # A `filename` may name a subfolder.
        if not any(files.exists(os.path.join(root, name)) for name in (SHARDS_FOLDER, attachments.FOLDER)):
            continue
        checkpoint = {}
        with suppress(CheckpointError):  # Lightning's files may not load safely, and have no such files.
            checkpoint = read_checkpoint(path, "meta")
        relative_paths = [
            os.path.join(attachments.FOLDER, name) for name in checkpoint.get(attachments.KEY, ())
        ]
        if SHARDS_KEY in checkpoint:
            shards = os.path.join(SHARDS_FOLDER, checkpoint[SHARDS_KEY])
            relative_paths += [
                os.path.join(shards, name) for name in files.list_names(os.path.join(root, shards))
            ]
        yield from (
            (root, relative) for relative in relative_paths if files.exists(os.path.join(root, relative))
        )


def _link_or_copy(source: str, target: str) -> None:
    files.make_folder(os.path.dirname(target))
    if files.is_object_store(target) and source.partition("://")[0] == target.partition("://")[0]:
        files.copy_remotely(source, target)
        return
    if not files.is_url(source) and not files.is_url(target):
        with suppress(OSError):  # Another file system, or one without links.
            os.link(source, target)
            return
    with files.open_file(source, "rb") as original:
        files.write_atomically(lambda file: shutil.copyfileobj(original, file), [target])
