"""The few operations on files that checkpoints need, alike for local paths and fsspec URLs."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from .outage import is_transient as is_transient
from .outage import with_retries

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")

_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs"})


def is_url(path: str) -> bool:
    """Whether the path is fsspec's to handle."""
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

    botocore draws each pause from Python's global RNG, so an outage would change the course of training.
    """
    import fsspec

    protocol = without_caches(url).partition("://")[0]
    if protocol not in ("s3", "s3a") or "AWS_MAX_ATTEMPTS" in os.environ:
        return {}
    configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
    config = {"retries": {"total_max_attempts": 1}} | configured.get("config_kwargs", {})
    return {protocol: {"config_kwargs": config}}


def _retried(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Have an operation on a URL wait out a short outage.

    Only on the main thread: the threads that write checkpoints and logs have their own rules for retrying.
    """

    @functools.wraps(operation)
    def retried(path: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if is_url(path) and threading.current_thread() is threading.main_thread():
            return with_retries(lambda: operation(path, *args, **kwargs), path, briefly=True)
        return operation(path, *args, **kwargs)

    return retried


def resolve(path: PathLike) -> str:
    """One spelling for each place: an absolute local path, or a URL."""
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
    """A file's present content, past any chained cache. A missing file raises `FileNotFoundError`."""
    if not is_url(path):
        return Path(path).read_bytes()
    url = without_caches(path)
    return bytes(filesystem(url).cat_file(url))


def make_folder(folder: str) -> None:
    """Create a folder and its parents. An object store needs none, and s3fs would create the bucket."""
    if not is_object_store(folder):
        (filesystem(folder) if is_url(folder) else os).makedirs(folder, exist_ok=True)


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
    """The path by which a URL's file system knows it."""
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
        filesystem(path).rm_file(without_caches(path)) if is_url(path) else os.remove(path)


def find(folder: str, pattern: str) -> Iterator[tuple[float, str]]:
    """When each file beneath `folder` whose name matches an fnmatch pattern was written, and its path."""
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
