"""Writes checkpoints while training goes on, even through an outage of remote storage.

`CheckpointWriter.write` copies the checkpoint into a `Snapshot` and queues it as a `_Save`. A background
thread then writes its attachments, writes the file atomically, and deletes the files that it replaces.
"""

import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

# `torch.save` imports this lazily. A loader worker forked during an import on another thread can hang.
import torch.utils.serialization
from torch import Tensor

from ...utils import files
from ...utils.files import Spool, SpoolRecord
from ...utils.messages import notice, printable
from ...utils.outage import Outage
from . import attachments
from .attachments import Attachment, AttachmentFolders, Relay
from .serialize import CheckpointEncoder

if TYPE_CHECKING:
    from .shards import PendingShards

LONGEST_LAG = 5 * 60.0  # In seconds. Training waits for remote storage that works but is this far behind.
_HUGE_PAGES_FROM = 4 * 2**20  # In bytes.

Buffers = dict[Hashable, list[Tensor]]  # Host tensors by dtype, shape and strides.


class Snapshot:
    """An encoded checkpoint with its tensors copied to the host, which training can no longer change.

    Fresh memory costs a page fault every 4 KB, so tensors are copied into the `spare` buffers of an earlier
    snapshot where those fit, which is several times as fast. `spare` is left empty.
    """

    def __init__(self, checkpoint: dict[str, Any], encoder: CheckpointEncoder, spare: Buffers) -> None:
        self.buffers: Buffers = defaultdict(list)
        copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

        def reserve(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if tensor.is_meta:
                return tensor
            if not _is_strided(tensor):
                return tensor.to("cpu", copy=True)
            layout = (tensor.dtype, tensor.shape, tensor.stride())
            identity = (tensor.device, tensor.data_ptr(), tensor.is_conj(), layout)  # Equal for tied weights.
            if identity not in copies:
                # Strides are kept, since fused optimizers need their state laid out as the parameter is.
                buffer = spare[layout].pop() if spare.get(layout) else _empty_like(tensor)
                self.buffers[layout].append(buffer)
                copies[identity] = (buffer, tensor)
            return copies[identity][0]

        with torch.inference_mode(False):
            self._encoded = encoder.encode(checkpoint, reserve)
            spare.clear()  # Free the unused ones before filling the new, so that memory holds one copy.
            for buffer, tensor in copies.values():
                buffer.copy_(tensor)

    @property
    def nbytes(self) -> int:
        """The size of the copied tensors."""
        return sum(buffer.nbytes for buffers in self.buffers.values() for buffer in buffers)

    def write_to(self, file: IO[bytes]) -> None:
        """Write the checkpoint in the format of `torch.save`."""
        try:
            torch.save(self._encoded, file)
        except RuntimeError as error:  # torch wraps the OSError of a failed write in an error of its own.
            raise (error.__context__ or error) from None


def _is_strided(tensor: Tensor) -> bool:
    wraps_others = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or wraps_others)


def _empty_like(tensor: Tensor) -> Tensor:
    plain = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    if plain.nbytes < _HUGE_PAGES_FROM:
        return torch.empty_like(plain, device="cpu")
    # Unlike torch, numpy asks for huge pages, which makes the first copy several times as fast.
    strides = torch.empty_like(plain, device="meta").stride()
    memory = torch.from_numpy(np.empty(plain.nbytes, np.uint8))
    return memory.view(plain.dtype).as_strided(plain.shape, strides)


@dataclass(eq=False)
class _Save:
    """A checkpoint that is to be written to `paths`, after which `replaces` are deleted."""

    paths: list[str]
    replaces: list[str]
    attachments: dict[str, Attachment]  # By file name.
    prefix: str  # How the file names of this run's attachments begin.
    shards: "PendingShards | None"
    content: Snapshot | SpoolRecord | None = None
    stall_seconds: float = 0.0  # How long `write` kept training waiting.
    started_at: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        """The file by which messages name the save: a remote one, if there is any."""
        paths = self.paths or self.replaces or ["the storage"]
        return next(filter(files.is_url, paths), paths[0])

    def hand_over_to(self, newer: "_Save") -> None:
        """Drop the files of this save that `newer` will overwrite or delete anyway.

        The files that this save would have deleted must then stay until `newer` is written, so `newer` takes
        over deleting them.
        """
        self.replaces = [path for path in self.replaces if path not in newer.paths]
        needed = [path for path in self.paths if path not in newer.paths and path not in newer.replaces]
        if needed != self.paths or not needed:
            newer.replaces = list(dict.fromkeys(self.replaces + newer.replaces))
            self.paths = needed
            self.replaces = []


class CheckpointWriter:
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
        self._attachment_folders = AttachmentFolders()
        self._encoder = CheckpointEncoder()
        self._changed = threading.Condition()  # Guards the queue, and is notified after every attempt.
        self._queue: list[_Save] = []  # The thread writes the first save, and ends when the queue is empty.
        self._thread: threading.Thread | None = None
        self._outage: Outage | None = None  # Set while the first save has failed and is being retried.
        self._spare_buffers: Buffers = {}
        self._failure: Exception | None = None
        self._is_interrupted = False
        self._cleaned_folders: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CheckpointWriter, ()  # A copy for another process starts with nothing queued.

    def write(
        self,
        checkpoint: dict[str, Any],
        paths: Sequence[files.PathLike],
        replaces: Sequence[files.PathLike] = (),
        background: bool = False,
        shards: "PendingShards | None" = None,
    ) -> None:
        """Write `checkpoint` to each of `paths`, then delete `replaces`. Only rank 0 calls this.

        With `background`, it returns as soon as the state is copied, and the caller may change it again.
        The files of a sharded checkpoint are written once its `shards` are.
        """
        resolved = files.resolve_files([*paths, *replaces])
        targets = list(dict.fromkeys(resolved[: len(paths)]))
        outdated = [path for path in resolved[len(paths) :] if path not in targets]
        checkpoint = dict(checkpoint)
        prefix = attachments.file_prefix(checkpoint)
        attached = {f"{prefix}{one.name}.pt": one for one in checkpoint.pop(attachments.KEY, ())}
        if attached:
            checkpoint[attachments.KEY] = list(attached)
        with self._changed:
            if self._must_wait_for_queue():
                self._changed.wait_for(self._is_idle_or_failing)
            self.raise_if_failed()
            save = _Save(targets, outdated, attached, prefix, shards)
            self._make_room_for(save)
            save.content = Snapshot(checkpoint, self._encoder, self._spare_buffers)
            save.stall_seconds = time.monotonic() - save.started_at
            self._enqueue(save)
        if not background:
            self.wait()

    def is_pending(self, path: files.PathLike) -> bool:
        """Whether a save has yet to write this file. It never touches remote storage."""
        with self._changed:
            pending = [queued for save in self._queue for queued in save.paths]
        return bool(pending) and files.resolve(path) in pending

    def raise_if_failed(self) -> None:
        """Raise the error of a background write that has failed. Each error is raised once."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        """Return once every save has been written, or raise the failure of one."""
        with self._changed:
            self._drain()
        if self._thread is not None:
            self._thread.join()
        self.raise_if_failed()

    def close(self) -> None:
        """Wait for all saves, then free the host buffers. The writer can be used again."""
        try:
            self.wait()
        finally:
            self._spare_buffers = {}
            self.relay = Relay()
            self._attachment_folders = AttachmentFolders()

    # These methods run on the training thread, with the lock held.

    def _is_idle_or_failing(self) -> bool:
        return not self._queue or self._outage is not None

    def _must_wait_for_queue(self) -> bool:
        """Whether a new save waits for the earlier ones: always on a disk, and on a URL if they lag."""
        if not self._queue:
            return False
        first = self._queue[0]
        return not files.is_url(first.name) or time.monotonic() - first.started_at > LONGEST_LAG

    def _make_room_for(self, save: _Save) -> None:
        """Drop the queued saves that `save` replaces, and move the others out of memory."""
        for queued in self._queue[1:]:
            queued.hand_over_to(save)
            if not queued.paths:
                self._remove(queued)
        snapshot = self._queue[-1].content if len(self._queue) > 1 else None
        if isinstance(snapshot, Snapshot):
            try:
                self._queue[-1].content = self._move_to_disk(snapshot)
                self._spare_buffers = snapshot.buffers
            except OSError as error:
                notice(f"Training waits for the checkpoints that are not written yet, since {error}.")
                self._drain()
                self.raise_if_failed()

    def _move_to_disk(self, snapshot: Snapshot) -> SpoolRecord:
        folder = tempfile.gettempdir()
        if shutil.disk_usage(folder).free < 2 * snapshot.nbytes:
            raise OSError(f"{folder} has no room for them")
        in_use = (save.content.spool for save in self._queue if isinstance(save.content, SpoolRecord))
        spool = next(in_use, None) or Spool()
        return spool.add(snapshot.write_to)

    def _enqueue(self, save: _Save) -> None:
        self._queue.append(save)
        self._is_interrupted = False
        if len(self._queue) == 1:
            self._thread = threading.Thread(target=self._write_queue, name="treadle-writer")
            self._thread.start()

    def _drain(self) -> None:
        """Wait until the queue is empty, and tell the user if an outage is the reason for the wait."""
        try:
            self._changed.notify_all()  # Cuts a pause between attempts short.
            self._changed.wait_for(self._is_idle_or_failing)
            if self._queue and not self._is_interrupted:
                name = printable(self._queue[-1].name)
                notice(f"Waiting until {name} can be written. To give it up, press Ctrl-C twice.")
            self._changed.wait_for(lambda: not self._queue)
        except BaseException:  # Ctrl-C: stop the retries, which would keep the process alive.
            self._is_interrupted = True
            self._changed.notify_all()
            raise

    # These methods run on the writing thread.

    def _write_queue(self) -> None:
        is_done = False
        while not is_done:
            with self._changed:
                save = self._next_save()
            error = self._attempt(save)
            with self._changed:
                self._finish_attempt(save, error)
                is_done = not self._queue

    def _next_save(self) -> _Save:
        """Drop the saves at the head of the queue that later ones replace, and return the first one left."""
        while len(self._queue) > 1:
            first, *later = self._queue
            for newer in later:
                first.hand_over_to(newer)
            if first.paths:
                break
            self._remove(first)
        return self._queue[0]

    def _attempt(self, save: _Save) -> Exception | None:
        """Try once to write a save and delete what it replaces. Returns the error, if there is one."""
        try:
            with save.shards.around_write(save.paths + save.replaces) if save.shards else nullcontext():
                if save.paths:
                    self._write_files(save)
                _remove_all(save.replaces)
        except Exception as error:
            return error
        with self._changed:
            wanted = {name for queued in self._queue for name in queued.attachments}
        with suppress(Exception):  # The checkpoint is safe, and the next save sweeps again.
            self._attachment_folders.sweep(wanted)
        return None

    def _write_files(self, save: _Save) -> None:
        assert save.content is not None
        started_at = time.monotonic()
        for folder in {os.path.dirname(path) for path in save.paths} - self._cleaned_folders:
            files.remove_abandoned(folder)
            self._cleaned_folders.add(folder)
        self._attachment_folders.write(save.attachments, save.prefix, save.paths)
        files.write_once(save.content.write_to, save.paths)
        self._attachment_folders.record(save.paths, save.attachments)
        self.seconds_of_last_save = save.stall_seconds + time.monotonic() - started_at
        with self._changed:
            self._end_outage(save)
            save.paths = []

    def _finish_attempt(self, save: _Save, error: Exception | None) -> None:
        """Take a finished save off the queue. After an error, pause before the next attempt, or give up."""
        self._changed.notify_all()
        if error is None:
            self._end_outage(save)
            self._remove(save)
            return
        if not self._is_interrupted:
            self._outage = self._outage or Outage()
            pause = self._outage.pause_after(error, save.name)
            if pause is not None:
                self._changed.wait(pause)
                return
            self._failure = self._failure or _describe_failure(error, save)
        self._outage = None
        self._queue = []  # Later saves are dropped too: they would delete files that this one was to replace.

    def _end_outage(self, save: _Save) -> None:
        if self._outage is not None:
            self._outage.end(save.name)
            self._outage = None

    def _remove(self, save: _Save) -> None:
        self._queue.remove(save)
        if isinstance(save.content, Snapshot):
            self._spare_buffers = save.content.buffers
        save.content = None


def _remove_all(paths: list[str]) -> None:
    if len(paths) > 2:  # After an outage, most were never written, and one listing saves a request for each.
        listings = {folder: set(files.list_names(folder)) for folder in set(map(os.path.dirname, paths))}
        paths = [path for path in paths if os.path.basename(path) in listings[os.path.dirname(path)]]
    for path in paths:
        files.remove(path)


def _describe_failure(error: Exception, save: _Save) -> OSError:
    action = f"write the checkpoint {save.paths[0]}" if save.paths else f"delete {save.replaces[0]}"
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    failure = OSError(f"Could not {action}: {error}.{notes} Earlier files are intact.")
    failure.errno = getattr(error, "errno", None)
    failure.__cause__ = error
    return failure
