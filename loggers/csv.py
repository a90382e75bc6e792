"""The logger that writes a CSV file."""

import csv
import io
import json
import os
import threading
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, ClassVar, Self, cast

from treadle.settings import check_count
from treadle.utils.files import is_url
from treadle.utils.messages import spreadsheet_text

from . import files
from .folder import FolderLogger
from .logger import NoOpExperiment
from .values import number, prefixed

METRICS_FILE = "metrics.csv"
MARKS_FILE = ".metrics.marks"
"""Which run wrote which rows: a list of marks, each with the index of its first row."""

Row = Mapping[str, Any]
Position = int | tuple[int, list[Row]]
"""How many rows a run has written; or, if an upload is late, how many are stored and the rows to follow."""


def _cell(name: str, value: Any) -> Any:
    if type(value) in (float, int):
        return value
    return spreadsheet_text(value) if isinstance(value, str) else number(name, value)


def _encode(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()


def _decode(content: bytes) -> list[Row]:
    whole_lines = content[: content.rfind(b"\n") + 1]  # A full disk may have torn the last.
    table = csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
    return [{name: cell for name, cell in row.items() if cell} for row in table]


class _Table:
    """`metrics.csv` as one run writes it. `add` only queues a row, and `store` may run in another thread.

    Args:
        kept_rows: How many of the rows that have this mark stay; `None` for all.
    """

    def __init__(self, folder: str, mark: str | None, kept_rows: int | None) -> None:
        self.folder, self._run_tag, self._kept_rows = folder, mark, kept_rows
        self._file: files.LogFile | None = None
        self._columns: dict[str, None] = {}
        self._marks_url, self._new_marks = os.path.join(folder, MARKS_FILE), b""
        self._lock = threading.Lock()  # For the next two, which change together.
        self._stored_rows = kept_rows or 0
        self._queued: list[Row] = []
        self._appended = 0  # Queued rows that are in `_file`, whose upload has failed.

    def count(self) -> int:
        with self._lock:
            return self._stored_rows + len(self._queued)

    def add(self, *rows: Row) -> None:
        with self._lock:
            self._queued += rows

    def position(self) -> Position:
        with self._lock:
            return (self._stored_rows, list(self._queued)) if self._queued else self._stored_rows

    def store(self) -> None:
        """Write the queued rows, with a column for each new name."""
        file = self._file or self._take_over()
        if self._new_marks:  # They describe the table as it was taken over, so no row may come first.
            file.upload()
            files.replace(self._marks_url, self._new_marks)
            self._new_marks = b""
        rows = self._queued[self._appended :]
        if all(row.keys() <= self._columns.keys() for row in rows):
            file.append(_encode(map(row.get, self._columns) for row in rows))
        else:
            file.rewrite(self._lay_out([*_decode(file.content()), *rows]))
        self._appended += len(rows)
        file.upload()
        with self._lock:
            del self._queued[: self._appended]
            self._stored_rows, self._appended = self._stored_rows + self._appended, 0

    def close(self) -> None:
        self.store()
        if self._file:
            self._file.close()

    def _lay_out(self, rows: list[Row]) -> bytes:
        self._columns = dict.fromkeys(sorted({"step"}.union(*rows)))
        return _encode([self._columns, *(map(row.get, self._columns) for row in rows)])

    def _take_over(self) -> files.LogFile:
        """Rewrite an existing file: other runs' rows stay, and this run's up to the resume position."""
        path = os.path.join(self.folder, METRICS_FILE)
        starts = {start: mark for mark, start in json.loads(files.read(self._marks_url) or b"[]")}
        rows, marks, mark, own_rows = [], [], None, 0
        for index, row in enumerate(_decode(files.read(path))):
            mark = starts.get(index, mark)
            if mark != self._run_tag or own_rows != self._kept_rows:
                rows.append(row)
                marks.append(mark)
                own_rows += mark == self._run_tag
        runs = groupby(enumerate([*marks, self._run_tag]), key=lambda pair: pair[1])
        self._new_marks = json.dumps([(mark, next(run)[0]) for mark, run in runs]).encode()
        self._file, self._stored_rows = files.LogFile(path, self._lay_out(rows)), own_rows
        return self._file


class CSVLogger(FolderLogger):
    """Writes a row for each point to `save_dir/name/version_N/metrics.csv`.

    Args:
        save_dir: A path or an fsspec URL.
        name: The experiment's folder; `None` or `""` for none.
        version: A number N for `version_N`, or a folder's name. By default, the next free number.
        prefix: Goes before each metric's name, with a hyphen.
        flush_logs_every_n_steps: Paces uploads to a URL. A local file gets each row at once.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "experiment": "Override log_metrics or log_hyperparams",
        "_get_next_version": "Pass version=, or override the property version",
    }

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "treadle_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        check_count("flush_logs_every_n_steps", flush_logs_every_n_steps, 1)
        self._flush_every = flush_logs_every_n_steps
        self._table: _Table | None = None
        self._published_step = 0

    @property
    def metrics_file_path(self) -> str:
        """Where the table is."""
        return os.path.join(self.log_dir, METRICS_FILE)

    @property
    def experiment(self) -> Self:
        """The logger itself, which is its own writer."""
        return self if self._should_write else cast(Self, NoOpExperiment())

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row, and a column for each new name."""
        if not self._should_write:
            return
        row = {
            spreadsheet_text(name): _cell(name, value)
            for name, value in prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR).items()
        }
        if self._table is None:
            self._start_writing()
        table = self._table = self._table or _Table(self._path(), self._run_tag, None)
        row["step"] = step = table.count() if step is None else int(step)
        table.add(row)
        if not is_url(table.folder) or abs(step - self._published_step) >= self._flush_every:
            self._published_step = step
            self._file_writes.run(table.folder, table.store)

    def save(self) -> None:
        """Make sure that readers can see every row, unless the store is down."""
        if self._table:
            self._file_writes.run(self._table.folder, self._table.store)
            self._file_writes.wait()

    def _log_position(self) -> Position:
        return self._table.position() if self._table else 0

    def _roll_back(self, written: Position | None) -> None:
        stored, unsent = (written or 0, []) if written is None or isinstance(written, int) else written
        self._table = _Table(self._path(), self._run_tag, stored)
        self._table.add(*unsent)
        self._file_writes.run(self._table.folder, self._table.store)

    def _close(self) -> None:
        if self._table:
            self._file_writes.run(self._table.folder, self._table.close)
        self._table = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}
