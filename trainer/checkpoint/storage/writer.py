"""Writing checkpoints while training goes on, also through an outage of remote storage."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...utils import files
from ...utils.atomic import publish_once, remove_abandoned
from ...utils.messages import notice, printable
from ...utils.outage import Outage
from . import attachments
from .attachments import Attachment, AttachmentFolders, Relay
from .encoder import CheckpointEncoder
from .snapshot import Buffers, Snapshot
from .spool import Record, Spool

LONGEST_LAG = 5 * 60.0  # Training waits for storage that works but has fallen this far behind.


@dataclass(eq=False)
class _Save:
    """A checkpoint that is to be written to `paths`, after which `replaces` are deleted."""

    paths: list[str]
    replaces: list[str]
    attachments: dict[str, Attachment]  # By the names of their files, which begin with `prefix`.
    prefix: str
    content: Snapshot | Record | None = None
    stall: float = 0.0
    began: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        """The file by which messages name the save: a remote one, if there is any."""
        paths = self.paths or self.replaces or ["the storage"]
        return next(filter(files.is_url, paths), paths[0])

    def give_way_to(self, newer: "_Save") -> None:
        """Leave out the files that `newer` overwrites or deletes anyway.

        What this save would have deleted must then stay until `newer` is safe, so `newer` takes that over.
        """
        self.replaces = [path for path in self.replaces if path not in newer.paths]
        needed = [path for path in self.paths if path not in newer.paths and path not in newer.replaces]
        if needed != self.paths or not needed:
            newer.replaces = list(dict.fromkeys(self.replaces + newer.replaces))
            self.paths, self.replaces = needed, []


class Writer:
    """Writes checkpoints in order on a background thread, each from a snapshot of the state.

    A save to a local disk waits for the one before it. Saves to a URL queue up instead, so that an outage
    costs no training time: a newer save drops the queued ones that it replaces, and those that are still
    needed move to a temporary file. So at most two snapshots are in memory, the first and the last.

    Attributes:
        seconds_of_last_save: How long the latest finished save stalled training and then took to write,
            not counting failed attempts. 0 before the first.
        relay: Gathers the ranks' attachments, which `write` expects under `attachments.KEY`.
    """

    def __init__(self) -> None:
        self.seconds_of_last_save = 0.0
        self.relay = Relay()
        self._folders = AttachmentFolders()
        self._encoder = CheckpointEncoder()
        self._changed = threading.Condition()  # Guards the queue, and is notified after every attempt.
        self._queue: list[_Save] = []  # The thread owns the first, and runs as long as there is one.
        self._thread: threading.Thread | None = None
        self._outage = Outage()
        self._spare: Buffers = {}
        self._failure: Exception | None = None
        self._is_abandoned = False
        self._swept: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Writer, ()

    def write(
        self,
        checkpoint: dict[str, Any],
        paths: Sequence[files.PathLike],
        replaces: Sequence[files.PathLike] = (),
        background: bool = False,
    ) -> None:
        """Write `checkpoint` to each of `paths`, then delete `replaces`. The state may change on return."""
        resolved = files.resolve_files([*paths, *replaces])
        targets = list(dict.fromkeys(resolved[: len(paths)]))
        outdated = [path for path in resolved[len(paths) :] if path not in targets]
        checkpoint, prefix = dict(checkpoint), attachments.file_prefix(checkpoint)
        attached = attachments.by_file_name(checkpoint.pop(attachments.KEY, ()), prefix)
        if attached:
            checkpoint[attachments.KEY] = list(attached)
        with self._changed:
            if self._must_catch_up():
                self._changed.wait_for(lambda: not self._queue or self._outage.is_ongoing)
            self.check()
            save = _Save(targets, outdated, attached, prefix)
            self._make_room_for(save)
            save.content = Snapshot(checkpoint, self._encoder, self._spare)
            save.stall = time.monotonic() - save.began
            self._enqueue(save)
        if not background:
            self.wait()

    def is_pending(self, path: files.PathLike) -> bool:
        """Whether a save has yet to write this file. It never touches remote storage."""
        resolved = files.resolve(path)
        with self._changed:
            return any(resolved in save.paths for save in self._queue)

    def check(self) -> None:
        """Raise the failure of a write that has ended, once."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        """Return once every save has been written, or raise the failure of one."""
        with self._changed:
            self._drain()
        if self._thread is not None:
            self._thread.join()
        self.check()

    def close(self) -> None:
        """Wait, and free the buffers. The writer can be used again."""
        try:
            self.wait()
        finally:
            self._spare, self.relay, self._folders = {}, Relay(), AttachmentFolders()

    # The training thread's side. All of it runs under the lock.

    def _must_catch_up(self) -> bool:
        if not self._queue:
            return False
        first = self._queue[0]
        return not files.is_url(first.name) or time.monotonic() - first.began > LONGEST_LAG

    def _make_room_for(self, save: _Save) -> None:
        """Drop the queued saves that `save` replaces, and move the others out of memory."""
        for queued in self._queue[1:]:
            queued.give_way_to(save)
            if not queued.paths:
                self._remove(queued)
        newest = self._queue[-1] if len(self._queue) > 1 else None
        if newest is not None and isinstance(snapshot := newest.content, Snapshot):
            try:
                newest.content, self._spare = self._spooled(snapshot), snapshot.buffers
            except OSError as error:
                notice(f"Training waits for the checkpoints that are not written yet, since {error}.")
                self._drain()
                self.check()

    def _spooled(self, snapshot: Snapshot) -> Record:
        folder = tempfile.gettempdir()
        if shutil.disk_usage(folder).free < 2 * snapshot.nbytes:
            raise OSError(f"{folder} has no room for them")
        in_use = (save.content.spool for save in self._queue if isinstance(save.content, Record))
        return (next(in_use, None) or Spool()).add(snapshot.write_to)

    def _enqueue(self, save: _Save) -> None:
        self._queue.append(save)
        self._is_abandoned = False
        if len(self._queue) == 1:
            self._thread = threading.Thread(target=self._work, name="treadle-writer")
            self._thread.start()

    def _drain(self) -> None:
        try:
            self._changed.notify_all()  # Cuts a pause between attempts short.
            self._changed.wait_for(lambda: not self._queue or self._outage.is_ongoing)
            if self._queue and not self._is_abandoned:
                name = printable(self._queue[-1].name)
                notice(f"Waiting until {name} can be written. To give it up, press Ctrl-C twice.")
            self._changed.wait_for(lambda: not self._queue)
        except BaseException:  # Ctrl-C. Or the thread would keep the process alive with its retries.
            self._is_abandoned = True
            self._changed.notify_all()
            raise

    # The writing thread's side.

    def _work(self) -> None:
        is_done = False
        while not is_done:
            with self._changed:
                save = self._next_save()
            error = self._attempt(save)
            with self._changed:
                self._conclude(save, error)
                is_done = not self._queue

    def _next_save(self) -> _Save:
        """The first save that later ones have not made needless."""
        while len(self._queue) > 1:
            first, *later = self._queue
            for newer in later:
                first.give_way_to(newer)
            if first.paths:
                break
            self._remove(first)
        return self._queue[0]

    def _attempt(self, save: _Save) -> Exception | None:
        try:
            if save.paths:
                self._publish(save)
            _remove_all(save.replaces)
        except Exception as error:
            return error
        with self._changed:
            wanted = {name for queued in self._queue for name in queued.attachments}
        with suppress(Exception):  # The checkpoint is safe, and the next save sweeps again.
            self._folders.sweep(wanted)
        return None

    def _publish(self, save: _Save) -> None:
        assert save.content is not None
        began = time.monotonic()
        for folder in {os.path.dirname(path) for path in save.paths} - self._swept:
            remove_abandoned(folder)
            self._swept.add(folder)
        self._folders.write(save.attachments, save.prefix, save.paths)
        publish_once(save.content.write_to, save.paths)
        self._folders.note(save.paths, save.attachments)
        self.seconds_of_last_save = save.stall + time.monotonic() - began
        with self._changed:
            self._outage.end(save.name)
            save.paths = []

    def _conclude(self, save: _Save, error: Exception | None) -> None:
        """Take a save off the queue, or pause before its next attempt."""
        self._changed.notify_all()
        if error is None:
            self._outage.end(save.name)
            self._remove(save)
        elif self._is_abandoned:
            self._queue, self._outage = [], Outage()
        elif (pause := self._outage.pause_after(error, save.name)) is not None:
            self._changed.wait(pause)
        else:
            self._failure = self._failure or _explained(error, save)
            self._queue = []  # Later saves would delete files on the strength of this one.

    def _remove(self, save: _Save) -> None:
        self._queue.remove(save)
        if isinstance(save.content, Snapshot):
            self._spare = save.content.buffers
        save.content = None


def _remove_all(paths: list[str]) -> None:
    if len(paths) > 2:  # After an outage, most were never written, and one listing saves a request for each.
        listings = {folder: set(files.list_names(folder)) for folder in set(map(os.path.dirname, paths))}
        paths = [path for path in paths if os.path.basename(path) in listings[os.path.dirname(path)]]
    for path in paths:
        files.remove(path)


def _explained(error: Exception, save: _Save) -> OSError:
    action = f"write the checkpoint {save.paths[0]}" if save.paths else f"delete {save.replaces[0]}"
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    failure = OSError(f"Could not {action}: {error}.{notes} Earlier files are intact.")
    failure.errno, failure.__cause__ = getattr(error, "errno", None), error
    return failure
