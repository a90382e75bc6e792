"""File operations that work alike on local paths and fsspec URLs.

The first half resolves, lists, reads and deletes. The second half, from `write_atomically` on, writes files
that appear whole or not at all, whenever the process is killed.
"""

import functools
import io
import itertools
import os
import secrets
import shutil
import sys
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from .errors import bad_input
from .outage import is_transient as is_transient
from .outage import with_retries

PathLike = str | os.PathLike[str]
Write = Callable[[IO[bytes]], object]  # A function that fills an open file.
P = ParamSpec("P")
T = TypeVar("T")

_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs"})
_TEMPORARY_PREFIX, _TEMPORARY_SUFFIX = ".treadle-", ".tmp"
_IN_MEMORY_BYTES = 2**26
_COPY_CHUNK_BYTES = 2**22


def is_url(path: str) -> bool:
    """Whether the path is an fsspec URL rather than a local path."""
    return "://" in path


def is_object_store(path: str) -> bool:
    """Whether `path` is on storage that has no real folders, and where an upload appears whole or never."""
    return is_url(path) and without_caches(path).partition("://")[0] in _OBJECT_STORES


def filesystem(url: str) -> Any:
    """The fsspec file system of a URL.

    fsspec caches listings forever, which would hide files that another process adds. So this drops
    those of `url` and its parents. Call it for each operation, and do not keep the result.
    """
    import fsspec

    remote, path = fsspec.url_to_fs(url, **_options(url))
    remote.invalidate_cache(path)
    return remote


def _options(url: str) -> dict[str, Any]:
    """Turn botocore's retries off, unless the user has set them, since Treadle retries by itself.

    botocore draws each pause from Python's global RNG, so an outage would change a seeded run's results.
    """
    import fsspec

    protocol = without_caches(url).partition("://")[0]
    if protocol not in ("s3", "s3a") or "AWS_MAX_ATTEMPTS" in os.environ:
        return {}
    configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
    config = {"retries": {"total_max_attempts": 1}} | configured.get("config_kwargs", {})
    return {protocol: {"config_kwargs": config}}


def _retried(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Make an operation on a URL retry through a short outage.

    This applies only on the main thread. The threads that write checkpoints and logs retry by their own
    rules.
    """

    @functools.wraps(operation)
    def retried(path: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if is_url(path) and threading.current_thread() is threading.main_thread():
            return with_retries(lambda: operation(path, *args, **kwargs), path, briefly=True)
        return operation(path, *args, **kwargs)

    return retried


def resolve(path: PathLike) -> str:
    """The canonical form of a path, by which paths can be compared: an absolute local path, or a URL."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    local = os.path.expanduser(text)
    if os.path.islink(local) and not os.path.isdir(local):  # A write replaces the link, not its target.
        return os.path.join(os.path.realpath(os.path.dirname(local)), os.path.basename(local))
    return os.path.realpath(local)


def resolve_files(paths: Sequence[PathLike]) -> list[str]:
    """`resolve` for paths of files. It asks the file system once for each folder, not for each file."""
    split = [os.path.split(os.fspath(path)) for path in paths]
    folders = {folder: resolve(folder) for folder in {folder for folder, _ in split}}
    return [
        resolve(path) if is_url(os.fspath(path)) else os.path.join(folders[folder], name)
        for path, (folder, name) in zip(paths, split, strict=True)
    ]


def numbered_paths(folder: str, name: str) -> Iterator[str]:
    """`folder/name.ext`, then `folder/name-1.ext` and so on."""
    stem, extension = os.path.splitext(os.path.join(resolve(folder), name))
    yield stem + extension
    for number in itertools.count(1):
        yield f"{stem}-{number}{extension}"


def is_inside(path: str, folder: str) -> bool:
    """Whether one resolved path lies beneath another."""
    return Path(folder) in Path(path).parents


@_retried
def exists(path: str) -> bool:
    """Whether there is a file or folder at `path`."""
    return bool(filesystem(path).exists(path)) if is_url(path) else os.path.exists(path)


@_retried
def open_file(path: str, mode: str) -> IO[bytes]:
    """Open a file in a binary mode."""
    opener = filesystem(path).open if is_url(path) else open
    return opener(path, mode)


@_retried
def read_bytes(path: str) -> bytes:
    """A file's current content, bypassing any fsspec cache. A missing file raises `FileNotFoundError`."""
    if not is_url(path):
        return Path(path).read_bytes()
    url = without_caches(path)
    return bytes(filesystem(url).cat_file(url))


def make_folder(folder: str) -> None:
    """Create a folder and its parents. An object store needs none, and s3fs would create the bucket."""
    if not is_object_store(folder):
        makedirs = filesystem(folder).makedirs if is_url(folder) else os.makedirs
        makedirs(folder, exist_ok=True)


@_retried
def list_names(folder: str, recursive: bool = False) -> list[str]:
    """The sorted names of a folder's files and subfolders; none if there is no such folder.

    With `recursive`, the paths of all files beneath it instead, relative to it.
    """
    if is_url(folder):
        return sorted(_list_remotely(folder, recursive))
    if recursive:
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        return sorted(os.path.relpath(path, folder) for path in paths)
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _list_remotely(folder: str, recursive: bool) -> set[str]:
    remote, root = filesystem(folder), _path_within(folder)
    try:
        paths = remote.find(root) if recursive else remote.ls(root, detail=False)
    except FileNotFoundError:
        return set()
    return {path.removeprefix(root).strip("/") for path in paths} - {""}


def _path_within(url: str) -> str:
    """The URL's path as its file system spells it, without the protocol."""
    import fsspec

    return str(fsspec.url_to_fs(url, **_options(url))[1])


@_retried
def copy_remotely(source: str, target: str) -> None:
    """Copy one URL to another of the same file system, without fetching it."""
    filesystem(source).cp_file(without_caches(source), without_caches(target))


def without_caches(url: str) -> str:
    """A URL without the caches that are chained before it, as in `simplecache::s3://bucket`."""
    return url.rpartition("::")[2] if "::" in url.partition("://")[0] else url


def move(source: str, target: str) -> None:
    """Rename a file, over `target` if that exists."""
    if is_url(source):
        copy_remotely(source, target)  # `mv` would read the names as patterns.
        remove(source)
    else:
        os.replace(source, target)


@_retried
def remove(path: str) -> None:
    """Delete a file, if it is there."""
    with suppress(FileNotFoundError):
        if is_url(path):
            filesystem(path).rm_file(without_caches(path))
        else:
            os.remove(path)


def find(folder: str, pattern: str) -> Iterator[tuple[float, str]]:
    """Yield the modification time and path of each file beneath `folder` whose name matches `pattern`."""
    if is_url(folder):
        for relative in list_names(folder, recursive=True):
            if fnmatchcase(os.path.basename(relative), pattern):
                path = f"{folder}/{relative}"
                with suppress(FileNotFoundError):  # Another process has deleted it since.
                    yield _modified(path), path
        return
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith(".")]
        for path in (os.path.join(parent, name) for name in names if fnmatchcase(name, pattern)):
            with suppress(FileNotFoundError):
                yield os.path.getmtime(path), path


@_retried
def _modified(url: str) -> float:
    return float(filesystem(url).modified(_path_within(url)).timestamp())


# Atomic writes.


def write_atomically(write: Write, paths: Sequence[str]) -> None:
    """Have `write` fill a file at each of `paths`. Each appears whole or not at all, even after a kill.

    It returns once the files would survive a power cut, and retries through an outage of remote storage.
    `write` is called only once.
    """
    if not any(map(is_url, paths)):
        write_once(write, paths)
        return
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as content:
        write(content)

        def copy(file: IO[bytes]) -> None:
            content.seek(0)
            shutil.copyfileobj(content, file)

        with_retries(lambda: write_once(copy, paths), paths[0])


def write_once(write: Write, paths: Sequence[str]) -> None:
    """`write_atomically` without retries. It calls `write` once for each kind of storage among `paths`."""
    by_storage: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_storage[path.partition("://")[0] if is_object_store(path) else ""].append(path)
    for storage, (first, *others) in by_storage.items():
        if storage:
            _upload(write, first)
            for other in others:
                copy_remotely(first, other)
        else:
            _write_and_rename(write, [first, *others])


def _upload(write: Write, url: str) -> None:
    """Upload straight to the URL. The object appears when the file is closed, so errors skip the close."""
    file = open_file(without_caches(url), "wb")
    try:
        write(file)
        file.close()
    except BaseException:
        _discard(file)
        raise


def _discard(upload: Any) -> None:
    upload.closed = True  # Otherwise fsspec would complete the upload when the object is freed.
    with suppress(Exception):  # The server may be down. An upload that is left open never becomes an object.
        upload.discard()


def _write_and_rename(write: Write, paths: Sequence[str]) -> None:
    """Write a temporary file beside each path, and rename them only when all are complete."""
    with ExitStack() as cleanup:
        first = _temporary_beside(paths[0], cleanup)
        _write_temporary(first, write, cleanup)
        staged = [first] + [_duplicate(first, path, cleanup) for path in paths[1:]]
        for temporary, path in zip(staged, paths, strict=True):
            move(temporary, path)
    for folder in {os.path.dirname(path) for path in paths if not is_url(path)}:
        with suppress(OSError), ExitStack() as cleanup:  # Not every file system can sync a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            os.fsync(descriptor)


def ensure_writable(folder: PathLike) -> None:
    """Create `folder` and try a write in it, so that a run fails now and not at its first save."""
    resolved = resolve(folder)
    try:
        with_retries(lambda: _probe(resolved), resolved, briefly=True)
    except OSError as error:
        raise bad_input(
            OSError(
                f"Checkpoints cannot be written to {resolved}: {error}. Choose another folder with "
                "ModelCheckpoint(dirpath=...) or Trainer(default_root_dir=...)."
            )
        ) from error


def _probe(folder: str) -> None:
    path = os.path.join(folder, "probe")
    if not is_object_store(folder):
        with ExitStack() as cleanup, open_file(_temporary_beside(path, cleanup), "wb") as file:
            file.write(b"probe")
        return
    # Start an upload and cancel it, since a versioned bucket would keep a trace of a deleted object.
    url = without_caches(path)
    upload = filesystem(url).open(url, "wb", autocommit=False)
    try:
        upload.write(b"probe")
        upload.close()
    finally:
        _discard(upload)


def remove_abandoned(folder: str) -> None:
    """Delete the temporary files that killed writers left in `folder`. An object store has none."""
    if is_object_store(folder):
        return
    for name in list_names(folder):
        if name.startswith(_TEMPORARY_PREFIX) and name.endswith(_TEMPORARY_SUFFIX):
            path = os.path.join(folder, name)
            with suppress(OSError):  # The lock fails if a live process is still writing the file.
                if not is_url(path):
                    with open(path, "r+b") as file:
                        lock_descriptor(file.fileno())
                remove(path)


def partly_written(folder: str) -> list[str]:
    """The checkpoints of a save to several paths that was killed between its renames.

    They are recognized as hard links to a temporary file that is still in `folder`.
    """
    if is_url(folder):
        return []
    found: list[str] = []
    for temporary in Path(folder).glob(f"{_TEMPORARY_PREFIX}*{_TEMPORARY_SUFFIX}"):
        with suppress(FileNotFoundError):  # A live writer has renamed it since.
            if temporary.stat().st_nlink > 1:
                found += [str(path) for path in Path(folder).rglob("*.ckpt") if path.samefile(temporary)]
    return found


def _temporary_beside(path: str, cleanup: ExitStack) -> str:
    folder = os.path.dirname(path)
    make_folder(folder)
    temporary = os.path.join(folder, _TEMPORARY_PREFIX + secrets.token_hex(8) + _TEMPORARY_SUFFIX)
    cleanup.callback(remove, temporary)
    return temporary


def _write_temporary(temporary: str, write: Write, cleanup: ExitStack) -> None:
    file = cleanup.enter_context(closing(open_file(temporary, "wb")))
    local = not is_url(temporary)
    if local and sys.platform != "win32":  # Windows needs no lock, since it cannot delete an open file.
        with suppress(OSError):  # Not every file system has locks.
            lock_descriptor(file.fileno())
    write(file)
    if local:
        file.flush()
        os.fsync(file.fileno())
    if not local or sys.platform == "win32":  # Otherwise it stays open, and locked, until the rename.
        file.close()


def _duplicate(source: str, path: str, cleanup: ExitStack) -> str:
    """A temporary file beside `path` with the content of `source`; a hard link, where that is possible."""
    temporary = _temporary_beside(path, cleanup)
    if not is_url(source) and not is_url(path):
        with suppress(OSError):
            os.link(source, temporary)
            return temporary
    elif os.path.dirname(source) == os.path.dirname(path):
        copy_remotely(source, temporary)
        return temporary
    with open_file(source, "rb") as original:
        _write_temporary(temporary, lambda file: shutil.copyfileobj(original, file), cleanup)
    return temporary


def lock_descriptor(descriptor: int) -> None:
    """Lock an open file until it is closed. Raises `OSError` at once if another process holds the lock."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Spool:
    """A temporary file that holds any number of records until they can be written somewhere else.

    The file has no name, so its space is freed once no record is in use, or when the process is killed.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="treadle-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, write: Write) -> "SpoolRecord":
        """Append what `write` writes, as a new record."""
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            write(self._file)
            self._file.flush()
            return SpoolRecord(self, start, self._file.tell())

    def read(self, start: int, stop: int) -> bytes:
        """The bytes between two positions. Any thread may call this."""
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)


@dataclass(frozen=True)
class SpoolRecord:
    """The range of a spool's bytes that one call of `Spool.add` wrote."""

    spool: Spool
    start: int
    stop: int

    def read(self) -> bytes:
        """The whole record."""
        return self.spool.read(self.start, self.stop)

    def write_to(self, file: IO[bytes]) -> None:
        """Copy the record, a few megabytes at a time."""
        for start in range(self.start, self.stop, _COPY_CHUNK_BYTES):
            file.write(self.spool.read(start, min(start + _COPY_CHUNK_BYTES, self.stop)))
