"""Log files that grow, on a local disk or behind an fsspec URL."""

import io
import os
from collections.abc import Callable
from typing import IO

from treadle.utils.files import filesystem, is_transient, is_url, make_folder, open_file, read_bytes

from . import sender


def read(url: str) -> bytes:
    """A file's content; nothing if it is missing."""
    try:
        return read_bytes(url)
    except FileNotFoundError:
        return b""


def replace(url: str, content: bytes) -> None:
    """Give a file this content. A reader, or a kill, finds the old content or the new."""
    make_folder(os.path.dirname(url))
    if is_url(url):  # An upload appears whole.
        filesystem(url).pipe_file(url, content)
        return
    temporary = os.path.join(os.path.dirname(url), f".{os.path.basename(url)}.tmp")
    with open_file(temporary, "wb") as file:
        file.write(content)
    os.replace(temporary, url)


class Writes:
    """Runs one logger's operations on its files, in order.

    On a disk each runs at once. For a URL they run in the background and are tried until they succeed,
    so training goes on while the store is down. An operation must therefore be safe to repeat.
    """

    def __init__(self) -> None:
        self._sender: sender.Sender | None = None

    def run(self, url: str, operation: Callable[[], None]) -> None:
        """Run or queue an operation on the file or folder at `url`.

        An operation that is queued twice already, of which one may be under way, is not queued again.
        """
        if not is_url(url):
            operation()
            return
        if self._sender is None:
            store = "/".join(url.split("/")[:3])
            self._sender = sender.Sender(store, _run_first, is_transient=is_transient, batch=1)
            self._sender.has_answered = True  # The run's folder was claimed there.
        if self._sender.backlog("log upload").count(operation) < 2:
            self._sender.submit("log upload", operation)

    def wait(self) -> None:
        """Wait a little for the queued operations."""
        if self._sender:
            self._sender.wait(sender.SHORT_WAIT_SECONDS)

    def close(self, status: str) -> None:
        """A run has ended with this status: finish the queued operations, or say that they failed."""
        if self._sender:
            self._sender.wait_out_outage(status)
            self._sender.close(sender.SHORT_WAIT_SECONDS)
            self._sender = None

    def __getstate__(self) -> dict[str, None]:
        return {"_sender": None}


def _run_first(kind: str, operations: list[Callable[[], None]]) -> None:
    operations[0]()


class LogFile:
    """A file that begins with `content` and grows.

    On a disk, each write goes to the operating system at once, where readers see it and a kill spares
    it. Object stores cannot append, so there it is kept in memory until `upload` sends it whole.

    Attributes:
        size: The bytes that it has been given.
    """

    def __init__(self, url: str, content: bytes) -> None:
        self.url, self._is_remote = url, is_url(url)
        self._file: IO[bytes] = io.BytesIO()
        self._held = bytearray()
        self.rewrite(content)

    def append(self, data: bytes) -> None:
        """Add to the end."""
        if self._is_remote:
            self._held += data
        else:
            self._file.write(data)
            self._file.flush()
        self.size += len(data)

    def content(self) -> bytes:
        """All that was written."""
        return bytes(self._held) if self._is_remote else read(self.url)

    def rewrite(self, content: bytes) -> None:
        """Begin again with this content."""
        self.size, self._uploaded = len(content), 0
        if self._is_remote:
            self._held = bytearray(content)
        else:
            self._file.close()
            replace(self.url, content)
            self._file = open_file(self.url, "ab")

    def unsent(self) -> bytes:
        """The end of the file, as far as it has not been uploaded."""
        return bytes(self._held[self._uploaded :])

    def upload(self) -> None:
        """Upload the file, if it has changed. Another thread may append meanwhile."""
        if self._uploaded < len(self._held):
            content = self.content()
            replace(self.url, content)
            self._uploaded = len(content)

    def close(self) -> None:
        """Release the descriptor, or upload for the last time and release the memory."""
        self._file.close()
        self.upload()
        self._held = bytearray()
