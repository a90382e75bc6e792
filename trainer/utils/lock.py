"""Locks that give a run's folder one owner, and that are released even when the owner is killed.

On a disk, the operating system holds the lock. An object store has no locks, so there the owner holds a
lease: a small object that it keeps rewriting, and that expires when it is not rewritten in time.
"""

import hashlib
import json
import os
import socket
import tempfile
import threading
import time
from contextlib import suppress
from typing import TypedDict

from . import files
from .messages import notice, printable

LOCK_FILE = ".treadle-lock"
RENEW_SECONDS = 30.0
EXPIRY_SECONDS = 90.0

_held_descriptors: set[int] = set()


def try_lock(folder: str) -> "_FileLock | _RemoteLock | None":
    """Create `folder` and lock it, until the result's `release()`. `None` if a live process has the lock."""
    path = files.without_caches(os.path.join(folder, LOCK_FILE))
    if files.is_url(folder):
        return _RemoteLock.acquire(path)
    os.makedirs(folder, exist_ok=True)
    return _FileLock.acquire(path)


def is_locked(folder: str) -> bool:
    """Whether a live process has `folder` locked. It changes nothing there, and does not wait."""
    path = files.without_caches(os.path.join(folder, LOCK_FILE))
    if files.is_url(folder):
        lease = _read_lease(path)
        if lease is not None and lease["host"] == socket.gethostname():
            return _FileLock.is_held(_local_lock_path(path))
        return lease is not None and _seconds_left(lease) > 0
    return _FileLock.is_held(path)


class _FileLock:
    """An exclusive `flock` on a file. NFS and Lustre pass it on to their servers."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        _held_descriptors.add(descriptor)

    @classmethod
    def acquire(cls, path: str) -> "_FileLock | None":
        refusals = 0
        while refusals < 3:  # `is_held` takes the lock for an instant, so one refusal proves nothing.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            if not _try_flock(descriptor):
                refusals += 1
                time.sleep(0.02)
            elif _is_file_at(descriptor, path):  # False if the last owner has just deleted the file.
                return cls(path, descriptor)
            os.close(descriptor)
        return None

    @staticmethod
    def is_held(path: str) -> bool:
        with suppress(OSError), open(path, "r+b") as file:
            return not _try_flock(file.fileno())
        return False

    def release(self) -> None:
        if self._descriptor in _held_descriptors:  # In a forked child, it is closed already.
            _held_descriptors.remove(self._descriptor)
            with suppress(OSError):
                os.remove(self._path)
            os.close(self._descriptor)


def _try_flock(descriptor: int) -> bool:
    """Lock an open file without waiting. Returns `False` if another process holds its lock."""
    try:
        files.lock_descriptor(descriptor)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:  # Some cluster file systems are mounted without locks.
        notice(f"This file system has no locks ({error}), so take care that no other job uses this folder.")
    return True


def _is_file_at(descriptor: int, path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


def _close_inherited_locks() -> None:
    """Close the locks in a forked child. A loader worker would otherwise hold them after its parent died."""
    while _held_descriptors:
        os.close(_held_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)


class _Lease(TypedDict):
    host: str
    renewed_at: float


class _RemoteLock:
    """A lease on a URL: an object that names its owner's host, and that a thread renews.

    The owner also locks a file on its own machine. So another process there knows at once whether the owner
    is alive, and only one on another machine has to wait for the lease to be renewed or to expire.
    """

    def __init__(self, url: str, local_lock: _FileLock) -> None:
        self._url = url
        self._local_lock = local_lock
        self._is_released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="treadle-lock", daemon=True)
        self._renewer.start()

    @classmethod
    def acquire(cls, url: str) -> "_RemoteLock | None":
        local_lock = _FileLock.acquire(_local_lock_path(url))
        if local_lock is None:
            return None
        has_lease = False
        try:
            has_lease = _take_lease(url)
        finally:
            if not has_lease:
                local_lock.release()
        return cls(url, local_lock) if has_lease else None

    def _renew(self) -> None:
        while not self._is_released.wait(RENEW_SECONDS):
            with suppress(Exception):  # In an outage nobody else can take the lease either.
                _write_lease(self._url, "wb")

    def release(self) -> None:
        self._is_released.set()
        self._renewer.join()
        with suppress(Exception):  # A lease that cannot be deleted expires by itself.
            files.remove(self._url)
        self._local_lock.release()


def _take_lease(url: str) -> bool:
    files.make_folder(os.path.dirname(url))
    lease = _read_lease(url)
    if lease is not None:
        if lease["host"] != socket.gethostname() and not _wait_for_expiry(url, lease):
            return False
        files.remove(url)
    with suppress(FileExistsError):
        _write_lease(url, "xb")
        return True
    return False


def _wait_for_expiry(url: str, lease: _Lease) -> bool:
    """Wait until the lease expires or is released (`True`), or its owner renews it (`False`)."""
    deadline = time.monotonic() + _seconds_left(lease)
    if _seconds_left(lease) > 0:
        folder = os.path.dirname(url)
        notice(printable(f"Waiting to see whether the job on {lease['host']} that owns {folder} is alive."))
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 10)
        if (now := _read_lease(url)) != lease:
            return now is None
    return True


def _seconds_left(lease: _Lease) -> float:
    age = max(0.0, time.time() - lease["renewed_at"])  # The owner's clock may be ahead.
    return EXPIRY_SECONDS - age


def _read_lease(url: str) -> _Lease | None:
    with suppress(FileNotFoundError):
        lease: _Lease = json.loads(files.read_bytes(url))
        return lease
    return None


def _write_lease(url: str, mode: str) -> None:
    with files.open_file(url, mode) as file:
        file.write(json.dumps(_Lease(host=socket.gethostname(), renewed_at=time.time())).encode())


def _local_lock_path(url: str) -> str:
    """The file on this machine whose lock shows that the URL's owner is alive."""
    digest = hashlib.sha256(url.encode()).hexdigest()[:32]
    return os.path.join(tempfile.gettempdir(), f"treadle-{digest}.lock")
