"""The place in which one run keeps its checkpoints."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...utils import files
from ...utils.atomic import publish
from . import attachments
from .reading import SHARDS_KEY, CheckpointError, read_checkpoint
from .writer import Writer


@dataclass
class CheckpointFolder:
    """A folder that a fit has locked. Earlier runs' files may lie in it too.

    Callbacks that save to the same folder share one of these, and so share one `last.ckpt`.
    """

    path: str
    run_id: str
    last_path: str
    """This run's `last.ckpt`. It is `last-v1.ckpt` and so on if other runs have the names before it."""
    may_overwrite: bool
    """False where the parent's files lie, so that not even `enable_version_counter=False` replaces them."""
    writer: Writer | None
    """What writes in the background. Only rank 0 has one."""
    last_written_at: float = field(default_factory=time.monotonic)
    stall_seconds: float = 0
    """How long training waited for the latest save."""
    is_last_due: bool = False

    def __post_init__(self) -> None:
        # An object store is listed once, so that choosing a name never waits for one that is down.
        names = files.list_names(self.path, recursive=True) if files.is_url(self.path) else ()
        self._known_paths = {f"{self.path}/{name}" for name in names}

    def holds(self, path: str) -> bool:
        """Whether there is a file at `path`, or one is being written there."""
        return path in self._known_paths or (not files.is_url(path) and files.exists(path))

    def note_write(self, written: Iterable[str], removed: Iterable[str]) -> None:
        """A save has begun, which writes and then removes these files."""
        self._known_paths = self._known_paths.difference(removed).union(written)
        if self.last_path in written:
            self.last_written_at, self.is_last_due = time.monotonic(), False

    def add_copy(self, source: str, path: str) -> None:
        """Give this run its own copy of a checkpoint, with the shards and outputs that the file names."""
        for home, relative in _parts_beside(source):
            if not files.exists(target := os.path.join(self.path, relative)):
                _link_or_copy(os.path.join(home, relative), target)
        _link_or_copy(source, path)
        self._known_paths.add(path)

    def remove(self, path: str) -> None:
        """Delete a file now."""
        files.remove(path)
        self._known_paths.discard(path)

    def is_being_written(self, path: str) -> bool:
        """Whether a write to `path` is under way, or waits its turn."""
        return self.writer is not None and self.writer.is_pending(path)

    def wait_for(self, path: str) -> None:
        """Return once `path` is no longer being written."""
        if self.writer is not None and path and self.writer.is_pending(path):
            self.writer.wait()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, for another rank or in a pickled callback, has no writer."""
        return vars(self) | {"writer": None}


def _parts_beside(path: str) -> Iterator[tuple[str, str]]:
    """The files that belong to a checkpoint, each as a folder and a path within it."""
    folder = os.path.dirname(path)
    for home in (folder, os.path.dirname(folder)):  # A `filename` may name a subfolder.
        if not any(files.exists(os.path.join(home, name)) for name in ("shards", attachments.FOLDER)):
            continue
        checkpoint = {}
        with suppress(CheckpointError):  # Lightning's files may not load safely, and have no such parts.
            checkpoint = read_checkpoint(path, "meta")
        parts = [os.path.join(attachments.FOLDER, name) for name in checkpoint.get(attachments.KEY, ())]
        if SHARDS_KEY in checkpoint:
            shards = os.path.join("shards", checkpoint[SHARDS_KEY])
            parts += [os.path.join(shards, name) for name in files.list_names(os.path.join(home, shards))]
        yield from ((home, part) for part in parts if files.exists(os.path.join(home, part)))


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
        publish(lambda file: shutil.copyfileobj(original, file), [target])
