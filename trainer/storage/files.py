"""The few operations on files that checkpoints need, alike for local paths and fsspec URLs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]


def is_url(path: str) -> bool:
    """Whether the path is fsspec's to handle."""
    return "://" in path


def filesystem(url: str) -> Any:
    """The fsspec file system of a URL."""
    import fsspec

    return fsspec.url_to_fs(url)[0]


def resolve(path: PathLike) -> str:
    """One spelling for each place: an absolute local path, or a URL."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    local = os.path.expanduser(text)
    if os.path.islink(local) and not os.path.isdir(local):  # A write replaces the link, not its target.
        return os.path.join(os.path.realpath(os.path.dirname(local)), os.path.basename(local))
    return os.path.realpath(local)


def is_inside(path: str, folder: str) -> bool:
    """Whether one resolved path lies beneath another."""
    return Path(folder) in Path(path).parents


def exists(path: str) -> bool:
    """Whether there is a file or folder at `path`."""
    return bool(filesystem(path).exists(path)) if is_url(path) else os.path.exists(path)


def open_file(path: str, mode: str) -> IO[bytes]:
    """Open a file in a binary mode."""
    opener = filesystem(path).open if is_url(path) else open
    return opener(path, mode)


def copy_remotely(source: str, target: str) -> None:
    """Copy one URL to another of the same file system, without fetching it."""
    filesystem(source).cp_file(_innermost(source), _innermost(target))


def _innermost(url: str) -> str:
    """A URL without the caches that are chained before it, as in `simplecache::s3://bucket`."""
    return url.rpartition("::")[2] if "::" in url.partition("://")[0] else url


def move(source: str, target: str) -> None:
    """Rename a file, over `target` if that exists."""
    if is_url(source):
        copy_remotely(source, target)  # `mv` would read the names as patterns.
        remove(source)
    else:
        os.replace(source, target)


def remove(path: str) -> None:
    """Delete a file, if it is there."""
    with suppress(FileNotFoundError):
        filesystem(path).rm_file(_innermost(path)) if is_url(path) else os.remove(path)


def find(folder: str, name: str) -> Iterator[tuple[float, str]]:
    """When each file of this name beneath `folder` was written, and its path."""
    if is_url(folder):
        import fsspec

        remote, root = fsspec.url_to_fs(folder)
        for path in remote.find(root):
            if os.path.basename(path) == name:
                yield remote.modified(path).timestamp(), folder + path.removeprefix(root)
        return
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith(".")]
        if name in names and os.path.exists(path := os.path.join(parent, name)):
            yield os.path.getmtime(path), path
