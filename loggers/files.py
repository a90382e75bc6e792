"""Log files that grow, on a local disk or behind an fsspec URL."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from . import sender


def locate(url: str) -> tuple[Any, str]:
    """The file system of a path or URL, and the path within it."""
    from fsspec.core import url_to_fs

    return url_to_fs(url)  # type: ignore[no-any-return]


def is_local(url: str) -> bool:
    """Whether this is a path on a disk."""
    return "file" in locate(url)[0].protocol


def read(url: str) -> bytes:
    """A file's content; nothing if it is missing."""
    fs, path = locate(url)
    return fs.cat_file(path) if fs.exists(path) else b""


def replace(url: str, content: bytes) -> None:
    """Give a file this content. A reader, or a kill, finds the old content or the new."""
    fs, path = locate(url)
    if not is_local(url):  # An upload appears whole.
        fs.pipe_file(path, content)
        return
    temporary = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.tmp")
    fs.pipe_file(temporary, content)
    os.replace(temporary, path)


def shorten(url: str, size: int) -> None:
    """Cut a file to this many bytes; to none, remove it."""
    fs, path = locate(url)
    if size == 0:
        fs.rm_file(path)
    elif is_local(url):
        os.truncate(path, size)
    else:
        fs.pipe_file(path, fs.cat_file(path, end=size))


@contextmanager
def local_copy(url: str) -> Iterator[str]:
    """A path on a disk that has this file's name and content."""
    fs, path = locate(url)
    if is_local(url):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        fs.get_file(path, copy := os.path.join(scratch, os.path.basename(path)))
        yield copy


class LocalFile:
    """Hands each write to the operating system at once, where readers see it and a kill spares it."""

    def __init__(self, url: str, content: bytes) -> None:
        self.url = url
        self._file: IO[bytes] = io.BytesIO()
        self.size = 0
        self.rewrite(content)

    def append(self, data: bytes) -> None:
        """Add to the end."""
        self.size += self._file.write(data)
        self._file.flush()

    def content(self) -> bytes:
        """All that was written."""
        return read(self.url)

    def rewrite(self, content: bytes) -> None:
        """Begin again with this content."""
        self.close()
        replace(self.url, content)
        self._file = open(locate(self.url)[1], "ab")  # noqa: SIM115
        self.size = len(content)

    def publish(self, wait: bool = False) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """Release the descriptor."""
        self._file.close()


class RemoteFile:
    """Kept in memory and uploaded whole, in the background, since object stores cannot append."""

    def __init__(self, url: str, content: bytes) -> None:
        self.url = url
        self._content = bytearray(content)
        self._sender = sender.Sender(url, self._upload, may_pass=lambda error: True)

    @property
    def size(self) -> int:
        """How many bytes were written."""
        return len(self._content)

    def append(self, data: bytes) -> None:
        """Add to the end."""
        self._content += data

    def content(self) -> bytes:
        """All that was written."""
        return bytes(self._content)

    def rewrite(self, content: bytes) -> None:
        """Begin again with this content."""
        self._content = bytearray(content)

    def publish(self, wait: bool = False) -> None:
        """Upload what there is. One upload may be under way, and one more is enough behind it."""
        if len(self._sender.backlog("upload")) < 2:
            self._sender.submit("upload")
        if wait:
            self._sender.wait(sender.PATIENCE)

    def close(self) -> None:
        """Upload for the last time."""
        self._sender.submit("upload")
        self._sender.close(sender.PATIENCE)

    def _upload(self, kind: str, requests: list[None]) -> None:
        replace(self.url, self.content())


def create(url: str, content: bytes) -> LocalFile | RemoteFile:
    """A growing file that begins with this content."""
    return (LocalFile if is_local(url) else RemoteFile)(url, content)
