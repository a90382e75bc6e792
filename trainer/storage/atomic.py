"""Files that appear whole or not at all, whenever the process is killed."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO

from . import files

_PREFIX, _SUFFIX = ".treadle-", ".tmp"


def publish(write: Callable[[IO[bytes]], object], paths: Sequence[str]) -> None:
    """Put what `write` writes at each of `paths`, and return once it would outlast a power cut."""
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
    folder = files.resolve(folder)
    try:
        with ExitStack() as cleanup:
            probe = _temporary_beside(os.path.join(folder, "probe"), cleanup)
            with files.open_file(probe, "wb") as file:
                file.write(b"probe")
    except OSError as error:
        raise OSError(
            f"Checkpoints cannot be written to {folder}: {error}. Choose another folder with "
            "ModelCheckpoint(dirpath=...) or Trainer(default_root_dir=...)."
        ) from error


def remove_abandoned(folder: str) -> None:
    """Delete the temporary files that killed writers left in `folder`."""
    if not files.exists(folder):
        return
    remote = files.is_url(folder)
    for entry in files.filesystem(folder).ls(folder, detail=False) if remote else os.listdir(folder):
        name = os.path.basename(entry)
        if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
            path = os.path.join(folder, name)
            with suppress(OSError):  # A live writer holds its file's lock.
                if not remote:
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
    (files.filesystem(path) if files.is_url(path) else os).makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, _PREFIX + secrets.token_hex(8) + _SUFFIX)
    cleanup.callback(files.remove, temporary)
    return temporary


def _fill(temporary: str, write: Callable[[IO[bytes]], object], cleanup: ExitStack) -> None:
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
