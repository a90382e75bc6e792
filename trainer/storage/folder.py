"""The place in which one run keeps its checkpoints."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import files
from .writer import Writer


@dataclass
class CheckpointFolder:
    """A folder that a fit has locked. Earlier runs' files may lie in it too.

    Callbacks that save to the same folder share one of these, and so share one `last.ckpt`.
    """

    path: str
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
        listed = files.find(self.path, "*") if files.is_url(self.path) else ()
        self._known_paths = {path for _, path in listed}

    def holds(self, path: str) -> bool:
        """Whether there is a file at `path`, or one is being written there."""
        return path in self._known_paths or (not files.is_url(path) and files.exists(path))

    def note_write(self, written: Iterable[str], removed: Iterable[str]) -> None:
        """A save has begun, which writes and then removes these files."""
        self._known_paths = self._known_paths.difference(removed).union(written)
        if self.last_path in written:
            self.last_written_at, self.is_last_due = time.monotonic(), False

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
