"""A temporary file for data that waits to be written somewhere else."""

import io
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import IO

from ...utils.atomic import Write

_CHUNK = 2**22


class Spool:
    """Holds any number of records with one file descriptor.

    The file has no name, so its space is given back once no record is in use, or the process is killed.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="treadle-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, write: Write) -> "Record":
        """Keep what `write` writes."""
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            write(self._file)
            self._file.flush()
            return Record(self, start, self._file.tell())

    def read(self, start: int, stop: int) -> bytes:
        """The bytes between two positions. Any thread may call this."""
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)


@dataclass(frozen=True)
class Record:
    """What one call of `Spool.add` kept."""

    spool: Spool
    start: int
    stop: int

    def read(self) -> bytes:
        """The whole record."""
        return self.spool.read(self.start, self.stop)

    def write_to(self, file: IO[bytes]) -> None:
        """Copy the record, a few megabytes at a time."""
        for start in range(self.start, self.stop, _CHUNK):
            file.write(self.spool.read(start, min(start + _CHUNK, self.stop)))
