"""Log files that grow, on a local disk or behind an fsspec URL."""

import io
import os
from collections.abc import Callable
from typing import IO

from treadle.storage.files import exists, filesystem, is_url, open_file, remove

from . import sender


def read(url: str) -> bytes:
    """A file's content; nothing if it is missing."""
    if not exists(url):
        return b""
    with open_file(url, "rb") as file:
        return file.read()


def replace(url: str, content: bytes) -> None:
    """Give a file this content. A reader, or a kill, finds the old content or the new."""
    if is_url(url):  # An upload appears whole.
        filesystem(url).pipe_file(url, content)
        return
    temporary = os.path.join(os.path.dirname(url), f".{os.path.basename(url)}.tmp")
    with open_file(temporary, "wb") as file:
        file.write(content)
    os.replace(temporary, url)


def shorten(url: str, size: int) -> None:
    """Cut a file to this many bytes; to none, remove it."""
    if size == 0:
        remove(url)
    elif is_url(url):
        replace(url, read(url)[:size])
    else:
        os.truncate(url, size)


class Writes:
    """Runs one logger's operations on its files, in order.

    On a disk each runs at once. For a URL they run in the background and are tried until they succeed,
    so training goes on while the store is down. An operation must therefore be safe to repeat.
    """

    def __init__(self) -> None:
        self._sender: sender.Sender | None = None

    def run(self, url: str, operation: Callable[[], None]) -> None:
        """Run or queue an operation on the file or folder at `url`."""
        if not is_url(url):
            operation()
            return
        if self._sender is None:
            store = "/".join(url.split("/")[:3])
            self._sender = sender.Sender(store, _run_first, may_pass=lambda error: True, batch=1)
            self._sender.has_answered = True  # The run's folder was claimed there.
        self._sender.submit("log upload", operation)

    def wait(self) -> None:
        """Wait a little for the queued operations."""
        if self._sender:
            self._sender.wait(sender.PATIENCE)

    def close(self, status: str) -> None:
        """A run has ended with this status: finish the queued operations, or say that they failed."""
        if self._sender:
            self._sender.outlast_outage(status)
            self._sender.close(sender.PATIENCE)
            self._sender = None

    def __getstate__(self) -> dict[str, None]:
        return {"_sender": None}


def _run_first(kind: str, operations: list[Callable[[], None]]) -> None:
    operations[0]()


class LogFile:
    """A file that begins with `content` and grows.

    On a disk, each write goes to the operating system at once, where readers see it and a kill spares
    it. Object stores cannot append, so there it is kept in memory and uploaded whole, in the background.
    """

    def __init__(self, url: str, content: bytes) -> None:
        self.url = url
        self._uploads = sender.Sender(url, self._upload, may_pass=lambda error: True) if is_url(url) else None
        self._file: IO[bytes] = io.BytesIO()
        self._held = bytearray()
        self.rewrite(content)

    def append(self, data: bytes) -> None:
        """Add to the end."""
        self.size += len(data)
        if self._uploads:
            self._held += data
        else:
            self._file.write(data)
            self._file.flush()

    def content(self) -> bytes:
        """All that was written."""
        return bytes(self._held) if self._uploads else read(self.url)

    def rewrite(self, content: bytes) -> None:
        """Begin again with this content."""
        self.size = len(content)
        if self._uploads:
            self._held = bytearray(content)
        else:
            self._file.close()
            replace(self.url, content)
            self._file = open_file(self.url, "ab")

    def publish(self, wait: bool = False) -> None:
        """Upload what there is. One upload may be under way, and one more is enough behind it."""
        if self._uploads and len(self._uploads.backlog("upload")) < 2:
            self._uploads.submit("upload")
        if self._uploads and wait:
            self._uploads.wait(sender.PATIENCE)

    def close(self) -> None:
        """Release the descriptor, or upload for the last time."""
        self._file.close()
        if self._uploads:
            self._uploads.submit("upload")
            self._uploads.close(sender.PATIENCE)

    def _upload(self, kind: str, requests: list[None]) -> None:
        replace(self.url, self.content())
