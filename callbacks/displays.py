"""Drawing the progress bar in a pipe, a terminal or a notebook."""

from __future__ import annotations

import io
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.utils.messages import printable
from treadle.utils.tables import format_number, in_notebook, in_terminal

if TYPE_CHECKING:
    from rich.text import Text

ERASE_LINE = "\r\x1b[K"
SHORTEST_BAR, LONGEST_BAR = 10, 30
NOTEBOOK_WIDTH = 110


@dataclass
class Task:
    """The progress of one training or evaluation epoch."""

    label: str
    total: float
    done: int
    """Batches, those before a resume included."""
    seconds: float = 0.0
    run_seconds_left: float = math.inf
    """For a training epoch, the estimated time until the whole fit ends."""
    began_at: int = field(init=False)
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.began_at = self.done

    def advance(self, done: int) -> None:
        """Record the time, and how many batches are done."""
        self.done, self.seconds = done, time.monotonic() - self.began

    @property
    def has_total(self) -> bool:
        """Whether the end is known. An iterable's length is a hint, which may have been passed."""
        return self.done <= self.total < math.inf and self.total > 0

    @property
    def count(self) -> str:
        """The batches done and their total, such as `12/300`."""
        return f"{self.done:>{len(str(self.total))}}/{self.total}" if self.has_total else str(self.done)

    @property
    def pace(self) -> float:
        """The seconds that a batch takes, or 0 before the first."""
        return self.seconds / (self.done - self.began_at) if self.done > self.began_at else 0

    @property
    def clock(self) -> str:
        """The time gone, the time left and the time left in the fit, such as `0:04<0:06 ETA 2:46`."""
        left = (self.total - self.done) * self.pace if self.has_total else 0
        text = _clock(self.seconds) + (f"<{_clock(left)}" if left else "")
        if 0 < self.run_seconds_left < math.inf:
            text += f" ETA {_clock(self.run_seconds_left)}"
        return text

    @property
    def timing(self) -> str:
        """The clock and the rate, such as `0:04<0:06 512 it/s`."""
        if not self.pace:
            return self.clock
        rate, unit = (1 / self.pace, "it/s") if self.pace <= 1 else (self.pace, "s/it")
        return f"{self.clock} {format_number(rate, 3)} {unit}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def _values(metrics: Mapping[str, Any]) -> list[str]:
    return [
        printable(f"{name}={format_number(value, 4) if isinstance(value, float) else value}")
        for name, value in metrics.items()
    ]


def _bar_line(task: Task, metrics: Mapping[str, Any], width: int) -> Text:
    """One line. Where room is short the rate goes first, then the bar, the clock and the last values."""
    from rich.cells import cell_len
    from rich.text import Text

    values = "  ".join(_values(metrics))
    room = width - cell_len(f"{task.label}  {task.count}  {values}")
    # Fixed allowances keep the layout from flickering as the numbers change.
    for_eta = 9 if task.run_seconds_left < math.inf else 0
    for_clock = max(len(task.clock), 9 + for_eta) + 2
    for_timing = max(len(task.timing), 20 + for_eta) + 2
    if room >= for_timing + SHORTEST_BAR * task.has_total:
        timing, room = f"  {task.timing}", room - for_timing
    else:
        timing, room = f"  {task.clock}" * (room >= for_clock), room - for_clock
    length = min(room // SHORTEST_BAR * SHORTEST_BAR, LONGEST_BAR)
    line = Text.assemble((task.label, "bold"), " ", no_wrap=True, end="")
    if task.has_total and length >= SHORTEST_BAR:
        full = int(length * task.done / task.total)
        line.append("━" * full, "green" if full == length else "cyan").append(
            "─" * (length - full) + " ", "dim"
        )
    line.append(task.count).append(timing, "dim").append(f"  {values}".rstrip())
    line.truncate(width, overflow="ellipsis")
    return line


class Pipe:
    """Prints plain lines, for output that goes to a file or a pipe."""

    live = False
    interval = 60.0

    def show(self, task: Task, metrics: Mapping[str, Any]) -> None:
        """Print a line."""
        with suppress(OSError):  # A reader that has gone, as `tee` does on Ctrl-C, must not end the run.
            print(f"{task.label}: {task.count.strip()}", task.timing, *_values(metrics), sep="  ", flush=True)

    def close(self) -> None:
        """Do nothing, since each line is complete when it is printed."""


class Notebook:
    """Updates one output of the running notebook cell in place."""

    live = True
    interval = 0.5

    def __init__(self) -> None:
        self._output: Any = None

    def show(self, task: Task, metrics: Mapping[str, Any]) -> None:
        """Draw the bar."""
        line = _bar_line(task, metrics, NOTEBOOK_WIDTH)
        if self._output is None:
            self._output = sys.modules["IPython"].display.display(line, display_id=True)
        else:
            self._output.update(line)

    def close(self) -> None:
        """Leave the last bar on show."""


class Terminal:
    """A bar on the last line, which steps aside for whatever else is printed.

    It wraps the streams' `write`. Replacing `sys.stdout`, as rich's `Live` does, would miss logging
    handlers that hold the stream already, and would reflow what the user prints. The other
    processes of a job draw nothing, and erase rank 0's bar before they print.
    """

    live = True
    interval = 0.2

    def __init__(self, draws: bool) -> None:
        from rich.console import Console

        self._stdout, self._write = sys.stdout, sys.stdout.write
        # It only renders. Given a broken pipe of its own, rich would end the process.
        self._console = Console(file=io.StringIO(), force_terminal=True, force_jupyter=False)
        self._bar, self._drawn, self._mid_line = "", False, False
        self._lock, self._drawing_pid = threading.RLock(), os.getpid() if draws else None
        self._streams: dict[Any, Any] = {
            stream: vars(stream).get("write") for stream in (sys.stdout, sys.stderr) if stream.isatty()
        }
        for stream in self._streams:
            stream.write = partial(self._write_above, stream, stream.write)

    def show(self, task: Task, metrics: Mapping[str, Any]) -> None:
        """Draw the bar."""
        with self._lock:
            with self._console.capture() as capture:
                self._console.print(_bar_line(task, metrics, self._console.width - 1), end="")
            self._bar = capture.get()
            self._draw()

    def close(self) -> None:
        """Leave the last bar on a line of its own, and give the streams back."""
        with self._lock:
            for stream, earlier in self._streams.items():
                del stream.write
                if earlier:
                    stream.write = earlier
            if self._drawn:
                self._put("\n")
            self._bar, self._drawn = "", False

    def _draw(self) -> None:
        if self._bar and not self._mid_line:
            self._put(ERASE_LINE + self._bar)
            self._drawn = True

    def _put(self, text: str) -> None:
        with suppress(OSError):  # A terminal that has hung up must not end the run before it saves.
            self._write(text)
            self._stdout.flush()

    def _write_above(self, stream: Any, write: Any, text: str) -> Any:
        if os.getpid() != self._drawing_pid:  # Also a forked worker, whose copy of the lock may be held.
            erase, self._mid_line = not self._mid_line, not text.endswith("\n")
            return write(ERASE_LINE * erase + text)
        if not text:
            return write(text)
        with self._lock:
            if self._drawn:
                self._put(ERASE_LINE)
                self._drawn = False
            count = write(text)
            self._mid_line = not text.endswith("\n")
            if not self._mid_line and sys.gettrace() is None:  # A debugger's prompt needs the line.
                stream.flush()
                self._draw()
            return count


Display = Pipe | Notebook | Terminal


def open_display(draws: bool = True) -> Display:
    """The display that suits standard output."""
    if in_notebook():
        return Notebook()
    return Terminal(draws) if in_terminal() and os.environ.get("TERM") != "dumb" else Pipe()
