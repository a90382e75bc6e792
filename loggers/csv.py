"""A logger that writes one table."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Self, cast

from treadle.settings import check_count

from . import files
from .folder import FolderLogger
from .logger import Silent
from .values import number, prefixed

METRICS_FILE = "metrics.csv"
MARKS_FILE = ".metrics.marks"
"""Which run wrote which rows: a list of marks, each with the index of its first row."""

Row = Mapping[str, Any]


def _text(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _cell(name: str, value: Any) -> Any:
    if type(value) in (float, int):
        return value
    return _text(value) if isinstance(value, str) else number(name, value)


def _encode(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()


def _decode(content: bytes) -> list[Row]:
    whole_lines = content[: content.rfind(b"\n") + 1]  # A full disk may have torn the last.
    table = csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
    return [{name: cell for name, cell in row.items() if cell} for row in table]


class CSVLogger(FolderLogger):
    """Writes a row for each point to `save_dir/name/version_N/metrics.csv`.

    Args:
        save_dir: A path or an fsspec URL.
        name: The experiment's folder; `None` or `""` for none.
        version: A number N for `version_N`, or a folder's name. By default, the next free number.
        prefix: Goes before each metric's name, with a hyphen.
        flush_logs_every_n_steps: Paces uploads to a URL. A local file gets each row at once.
    """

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
        self._file: files.LogFile | None = None
        self._columns: dict[str, None] = {}
        self._own_rows = self._published_step = 0

    @property
    def metrics_file_path(self) -> str:
        """Where the table is."""
        return os.path.join(self.log_dir, METRICS_FILE)

    @property
    def experiment(self) -> Self:
        """The logger itself, which is its own writer."""
        return self if self._writes else cast(Self, Silent())

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row, and a column for each new name."""
        if not self._writes:
            return
        row = {
            _text(name): _cell(name, value)
            for name, value in prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR).items()
        }
        if self._file is None:
            self._start_writing()
        file = self._file or self._begin()
        row["step"] = step = self._own_rows if step is None else int(step)
        if row.keys() <= self._columns.keys():
            file.append(_encode([map(row.get, self._columns)]))
        else:
            file.rewrite(self._lay_out([*_decode(file.content()), row]))
        self._own_rows += 1
        if abs(step - self._published_step) >= self._flush_every:
            self._published_step = step
            file.publish()

    def save(self) -> None:
        """Make sure that readers can see every row."""
        if self._file:
            self._file.publish(wait=True)

    def _lay_out(self, rows: list[Row]) -> bytes:
        self._columns = dict.fromkeys(sorted({"step"}.union(*rows)))
        return _encode([self._columns, *(map(row.get, self._columns) for row in rows)])

    def _begin(self, own_rows: int | None = None) -> files.LogFile:
        """Take the table over, with all rows of other runs and the first `own_rows` of this one."""
        path, marks_url = self._path(METRICS_FILE), self._path(MARKS_FILE)
        starts = {start: mark for mark, start in json.loads(files.read(marks_url) or b"[]")}
        rows, marks, mark, self._own_rows = [], [], None, 0
        for index, row in enumerate(_decode(files.read(path))):
            mark = starts.get(index, mark)
            if mark != self._mark or self._own_rows != own_rows:
                rows.append(row)
                marks.append(mark)
                self._own_rows += mark == self._mark
        runs = groupby(enumerate([*marks, self._mark]), key=lambda pair: pair[1])
        self._file = files.LogFile(path, self._lay_out(rows))
        self._file.publish(wait=True)
        files.replace(marks_url, json.dumps([(mark, next(run)[0]) for mark, run in runs]).encode())
        return self._file

    def _written(self) -> int:
        return self._own_rows

    def _take_back(self, written: int | None) -> None:
        self._begin(written or 0)

    def _close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._own_rows = None, 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}
