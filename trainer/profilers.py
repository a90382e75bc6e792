"""Profilers, which show where a run's time goes.

The Trainer wraps the hooks, the step and the optimizer with `Profiler.wrap` once, at set-up. Without a
profiler nothing is wrapped, so nothing is paid.
"""

import functools
import os
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch

from .accelerator import initialized_gpus
from .utils import files
from .utils.messages import notice, printable

P = ParamSpec("P")
R = TypeVar("R")

_LEAST_SHARE = 0.0005


class Profiler:
    """The base class, which measures nothing. Override `profile` and `summary`.

    Args:
        dirpath: The folder for files. The default is the run's log folder.
        filename: Write the summary to `<stage>-<filename>-<rank>.txt`, and do not print it.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename
        self.log_dir, self.stage, self.rank = ".", "", 0

    def profile(self, name: str) -> AbstractContextManager[object]:
        """Measure a `with` block under this name."""
        return nullcontext()

    def wrap(self, name: str, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, with each call measured under this name."""

        @functools.wraps(function)
        def measured(*args: P.args, **kwargs: P.kwargs) -> R:
            with self.profile(name):
                return function(*args, **kwargs)

        return measured

    def start(self, log_dir: str, stage: str, rank: int) -> None:
        """Called when `fit`, `validate`, `test` or `predict` begins."""
        self.log_dir, self.stage, self.rank = log_dir, stage, rank

    def step(self) -> None:
        """Called after each batch."""

    def stop(self) -> None:
        """Called when the run is over, however it ended. It writes or prints the summary."""
        summary = self.summary()
        if summary and self.filename:
            files.write_atomically(lambda file: file.write(f"{summary}\n".encode()), [self.path(".txt")])
        elif summary and self.rank == 0:
            notice(summary)

    def summary(self) -> str:
        """The report on the latest run."""
        return ""

    def path(self, suffix: str) -> str:
        """The path of this rank's file with that suffix."""
        name = f"{self.stage}-{self.filename or 'profile'}-{self.rank}{suffix}"
        return os.path.join(files.resolve(self.dirpath or self.log_dir), name)


class SimpleProfiler(Profiler):
    """A table of the time spent on data, forward, backward, the optimizer and each hook.

    A block that runs inside another is subtracted from it, so the rows add up to the whole. It waits for
    the GPU around each block, so GPU time is counted where it was caused, and the run is slower.

    Attributes:
        seconds: The time of each block, in the latest run.
        calls: How often each block ran.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        super().__init__(dirpath, filename)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._running = "(everything else)"
        self._since = time.perf_counter()

    def start(self, log_dir: str, stage: str, rank: int) -> None:
        """Begin a new table."""
        super().start(log_dir, stage, rank)
        self._add_elapsed_time()
        self.seconds.clear()
        self.calls.clear()

    @contextmanager
    def profile(self, name: str) -> Iterator[None]:
        """Measure a `with` block under this name."""
        self._add_elapsed_time()
        outer, self._running = self._running, name
        self.calls[name] += 1
        try:
            yield
        finally:
            self._add_elapsed_time()
            self._running = outer

    def stop(self) -> None:
        """Close the table and report it."""
        self._add_elapsed_time()
        super().stop()

    def summary(self) -> str:
        """One row for each name, the slowest first. A name whose share rounds to 0.0% has none."""
        total = sum(self.seconds.values())
        shown = {name: seconds for name, seconds in self.seconds.items() if seconds > total * _LEAST_SHARE}
        width = max((len(printable(name)) for name in shown), default=0)
        lines = [f"Profile of {self.stage}: {total:.3f} s"]
        lines.append(f"{'Part':<{width}}  {'Calls':>8}  {'Mean ms':>10}  {'Total s':>9}  {'Share':>6}")
        for name, seconds in sorted(shown.items(), key=lambda item: -item[1]):
            calls = self.calls[name]
            counted = f"{calls:>8}  {1000 * seconds / calls:>10.3f}" if calls else ""
            lines.append(
                f"{printable(name):<{width}}  {counted:<20}  {seconds:>9.3f}  {seconds / total:>6.1%}"
            )
        return "\n".join(lines)

    def _add_elapsed_time(self) -> None:
        """Add the time since the last call to the block that is running."""
        for gpu in initialized_gpus():
            gpu.synchronize()
        now = time.perf_counter()
        self.seconds[self._running] += now - self._since
        self._since = now


class PyTorchProfiler(Profiler):
    """Runs `torch.profiler` over a few batches, and writes a trace for Perfetto or `chrome://tracing`.

    Args:
        dirpath: The folder for the trace. The default is the run's log folder.
        filename: Part of the files' names. With it, the summary is written and not printed.
        group_by_input_shapes: Give an operator one row for each shape of input.
        export_to_chrome: Write the trace.
        row_limit: The number of rows in the summary, or -1 for all.
        sort_by_key: The column that orders the summary.
        profiler_kwargs: Arguments of `torch.profiler.profile`. The default `schedule` lets four
            batches pass, records five, and nothing more.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        self.group_by_input_shapes = group_by_input_shapes
        self.export_to_chrome = export_to_chrome
        self.row_limit = row_limit
        self.sort_by_key = sort_by_key
        self.profiler_kwargs = profiler_kwargs
        self.traces: list[str] = []
        self._profiler: torch.profiler.profile | None = None
        self._table = ""

    def start(self, log_dir: str, stage: str, rank: int) -> None:
        """Start torch's profiler."""
        super().start(log_dir, stage, rank)
        self.traces, self._table = [], ""
        arguments: dict[str, Any] = {
            "schedule": torch.profiler.schedule(wait=2, warmup=2, active=5, repeat=1),
            "record_shapes": self.group_by_input_shapes,
            **self.profiler_kwargs,
            "on_trace_ready": self._collect,
        }
        self._profiler = torch.profiler.profile(**arguments)
        self._profiler.start()

    def profile(self, name: str) -> AbstractContextManager[object]:
        """Mark a `with` block in the trace."""
        return torch.profiler.record_function(name)

    def step(self) -> None:
        """Advance the schedule."""
        if self._profiler is not None:
            self._profiler.step()

    def stop(self) -> None:
        """Write what has been recorded, and report."""
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()
            super().stop()

    def summary(self) -> str:
        """The costliest operators, and where the traces are."""
        if not self._table:
            return "The run ended before the profiler's schedule began to record. Run more batches."
        return "\n".join([self._table, *(f"Trace: {printable(path)}" for path in self.traces)])

    def _collect(self, profiler: torch.profiler.profile) -> None:
        key = self.sort_by_key or ("device_time_total" if initialized_gpus() else "cpu_time_total")
        averages = profiler.key_averages(group_by_input_shape=self.group_by_input_shapes)
        self._table = averages.table(sort_by=key, row_limit=self.row_limit)
        if handler := self.profiler_kwargs.get("on_trace_ready"):
            handler(profiler)  # A trace can be exported only once, so it is left to the handler.
        elif self.export_to_chrome:
            self._export(profiler, self.path(f"-step{profiler.step_num}.pt.trace.json"))

    def _export(self, profiler: torch.profiler.profile, path: str) -> None:
        with tempfile.TemporaryDirectory() as folder:  # Torch writes only to local files.
            local = os.path.join(folder, "trace.json")
            profiler.export_chrome_trace(local)
            with open(local, "rb") as trace:
                files.write_atomically(lambda file: shutil.copyfileobj(trace, file), [path])
        self.traces.append(path)
