"""Files that appear whole or not at all, whenever the process is killed."""

import os
import secrets
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Any

from . import files
from .outage import with_retries

Write = Callable[[IO[bytes]], object]

_IN_MEMORY = 2**26
_PREFIX, _SUFFIX = ".treadle-", ".tmp"


def publish(write: Write, paths: Sequence[str]) -> None:
    """Put what `write` writes at each of `paths`, and return once it would outlast a power cut.

    It waits out an outage of remote storage. `write` is called only once.
    """
    if not any(map(files.is_url, paths)):
        publish_once(write, paths)
        return
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as content:
        write(content)

        def copy(file: IO[bytes]) -> None:
            content.seek(0)
            shutil.copyfileobj(content, file)

        with_retries(lambda: publish_once(copy, paths), paths[0])


def publish_once(write: Write, paths: Sequence[str]) -> None:
    """One attempt at `publish`. It calls `write` again for each further kind of storage among `paths`."""
    by_storage: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_storage[path.partition("://")[0] if files.is_object_store(path) else ""].append(path)
    for storage, (first, *others) in by_storage.items():
        if storage:
            _upload(write, first)
            for other in others:
                files.copy_remotely(first, other)
        else:
            _write_and_rename(write, [first, *others])


def _upload(write: Write, url: str) -> None:
    """Write straight to an object's name. It appears when the file is closed, so a failure must not close."""
    file = files.open_file(files.without_caches(url), "wb")
    try:
        write(file)
        file.close()
    except BaseException:
        _discard(file)
        raise


def _discard(upload: Any) -> None:
    upload.closed = True  # Or fsspec would complete the upload when the object is freed.
    with suppress(Exception):  # The server may be away. Parts that stay behind never become an object.
        upload.discard()


def _write_and_rename(write: Write, paths: Sequence[str]) -> None:
    with ExitStack() as cleanup:
        first = _temporary_beside(paths[0], cleanup)
        _fill(first, write, cleanup)
        staged = [first] + [_duplicate(first, path, cleanup) for path in paths[1:]]
        for temporary, path in zip(staged, paths, strict=True):
            files.move(temporary, path)
    for folder in {os.path.dirname(path) for path in paths if not files.is_url(path)}:
        with suppress(OSError):  # Not every file system can sync a folder.
            _sync_folder(folder)


def ensure_writable(folder: files.PathLike) -> None:
    """Create `folder` and try a write in it, so that a run fails now and not at its first save."""
    resolved = files.resolve(folder)
    try:
        with_retries(lambda: _probe(resolved), resolved, briefly=True)
    except OSError as error:
        raise OSError(
            f"Checkpoints cannot be written to {resolved}: {error}. Choose another folder with "
            "ModelCheckpoint(dirpath=...) or Trainer(default_root_dir=...)."
        ) from error


def _probe(folder: str) -> None:
    path = os.path.join(folder, "probe")
    if not files.is_object_store(folder):
        with ExitStack() as cleanup, files.open_file(_temporary_beside(path, cleanup), "wb") as file:
            file.write(b"probe")
        return
    # An upload that is never completed, since a versioned bucket keeps a trace of a deleted object.
    url = files.without_caches(path)
    upload = files.filesystem(url).open(url, "wb", autocommit=False)
    try:
        upload.write(b"probe")
        upload.close()
    finally:
        _discard(upload)


def remove_abandoned(folder: str) -> None:
    """Delete the temporary files that killed writers left in `folder`. An object store has none."""
    for name in () if files.is_object_store(folder) else files.list_names(folder):
        if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
            path = os.path.join(folder, name)
            with suppress(OSError):  # A live writer holds its file's lock.
                if not files.is_url(path):
                    with open(path, "r+b") as file:
                        _lock(file)
                files.remove(path)


def half_published(folder: str) -> list[str]:
    """The checkpoints that a killed `publish` had put in place before their twin in `folder`."""
    if files.is_url(folder):
        return []
    found: list[str] = []
    for twin in Path(folder).glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # A live writer has renamed it since.
            if twin.stat().st_nlink > 1:
                found += [str(path) for path in Path(folder).rglob("*.ckpt") if path.samefile(twin)]
    return found


def _temporary_beside(path: str, cleanup: ExitStack) -> str:
    folder = os.path.dirname(path)
    files.make_folder(folder)
    temporary = os.path.join(folder, _PREFIX + secrets.token_hex(8) + _SUFFIX)
    cleanup.callback(files.remove, temporary)
    return temporary


def _fill(temporary: str, write: Write, cleanup: ExitStack) -> None:
    file = cleanup.enter_context(closing(files.open_file(temporary, "wb")))
    local = not files.is_url(temporary)
    if local:
        with suppress(OSError):  # Not every file system has locks.
            _lock(file)
    write(file)
    if local:
        file.flush()
        os.fsync(file.fileno())
    if not local or sys.platform == "win32":  # Elsewhere the lock is held until the rename.
        file.close()


def _duplicate(source: str, path: str, cleanup: ExitStack) -> str:
    """A temporary file beside `path` with the content of `source`; a hard link, where that is possible."""
    temporary = _temporary_beside(path, cleanup)
    if not files.is_url(source) and not files.is_url(path):
        with suppress(OSError):
            os.link(source, temporary)
            return temporary
    elif os.path.dirname(source) == os.path.dirname(path):
        files.copy_remotely(source, temporary)
        return temporary
    with files.open_file(source, "rb") as original:
        _fill(temporary, lambda file: shutil.copyfileobj(original, file), cleanup)
    return temporary


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":  # There, a file that is open cannot be deleted anyway.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
