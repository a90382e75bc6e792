"""`treadle runs`: finds the runs in a folder, and compares them in one table."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..checkpoint.storage import CheckpointError
from ..utils import files
from ..utils.errors import bad_input
from ..utils.lock import is_locked
from ..utils.messages import did_you_mean, notice, printable
from .summary import EVALUATION_FILE, SUMMARY_FILE, Evaluation, Metrics, RunSummary, timestamp

_SILENT_SECONDS_OF_A_LIVE_RUN = 30 * 60

T = TypeVar("T")
Column = list[Any]  # One value for each run, and `None` where a run has none.


@dataclass
class FoundRun:
    """A run's summary, its folder relative to the one that was searched, and its evaluations' metrics."""

    name: str
    summary: RunSummary
    evaluated: Metrics = field(default_factory=dict)


def find_runs(folder: str) -> list[FoundRun]:
    """The runs beneath a folder, oldest first. One that has no summary is described from its checkpoint."""
    root = files.resolve(folder)
    if os.path.isfile(root):
        remedy = "Give the folder that holds the runs, or describe a checkpoint with `treadle inspect`."
        raise bad_input(NotADirectoryError(printable(f"{root} is a file. {remedy}")))
    if not files.exists(root):
        raise bad_input(FileNotFoundError(printable(f"There is no folder {root}.")))
    summaries: dict[str, list[RunSummary]] = defaultdict(list)
    evaluations: list[Evaluation] = []
    for _, path in files.find(root, "treadle-*.json"):
        parent, name = os.path.split(path)
        if name == EVALUATION_FILE:
            evaluations += _read(Evaluation.read, path)
        elif name.startswith(SUMMARY_FILE.removesuffix(".json")):
            summaries[parent] += _read(RunSummary.read, path)
    runs: list[FoundRun] = []
    for parent, found in summaries.items():
        _note_kills(parent, found)
        runs += [FoundRun(_relative(parent, root), summary) for summary in found]
    runs += _runs_without_summary(root, {parent for parent in summaries if summaries[parent]}, runs)

    evaluated: dict[str, Metrics] = defaultdict(dict)
    for evaluation in sorted(evaluations, key=lambda one: one.ended_at):
        values = {f"{evaluation.stage}:{name}": value for name, value in evaluation.metrics.items()}
        evaluated[evaluation.run_id] |= values
    for run in runs:
        run.evaluated = evaluated[run.summary.id]
    return sorted(runs, key=lambda run: (run.summary.started_at, run.name))


def _read(read: Callable[[str], T], path: str) -> list[T]:
    """What a file holds, or nothing if it cannot be read, since one bad file must not hide the others."""
    try:
        return [read(path)]
    except (OSError, ValueError, CheckpointError) as error:
        notice(printable(f"Passing over {path}: {error}"))
        return []


def _note_kills(folder: str, summaries: list[RunSummary]) -> None:
    """Correct the status of runs that never wrote their end. A folder's owner is its newest run."""
    running = sorted((one for one in summaries if one.status == "running"), key=lambda one: one.updated_at)
    for summary in running:
        if files.is_url(folder):
            is_alive = summary.updated_at > timestamp(time.time() - _SILENT_SECONDS_OF_A_LIVE_RUN)
        else:
            is_alive = summary is running[-1] and is_locked(folder)
        if not is_alive:
            summary.status = "killed"


def _runs_without_summary(root: str, summarized: set[str], known: list[FoundRun]) -> Iterator[FoundRun]:
    """Runs of an earlier version, of Lightning, or without a logger."""
    by_folder: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for modified, path in files.find(root, "*.ckpt"):
        if summarized.isdisjoint(_folders_above(path, root)):
            by_folder[os.path.dirname(path)].append((modified, path))
    ids = {run.summary.id for run in known}
    for folder, found in sorted(by_folder.items()):
        last_files = [one for one in found if os.path.basename(one[1]).startswith("last")]
        for modified, path in last_files or [max(found)]:
            for summary in _read(_summary_of_checkpoint, path):
                has_own_id = bool(summary.started_at)  # An older file's id is derived from its settings.
                if has_own_id and summary.id in ids:
                    continue
                ids.add(summary.id)
                summary.started_at = summary.started_at or timestamp(modified)
                summary.status = "running" if is_locked(folder) else "unknown"
                name = path if len(last_files) > 1 else folder.removesuffix(f"{os.sep}checkpoints")
                yield FoundRun(_relative(name, root), summary)


def _summary_of_checkpoint(path: str) -> RunSummary:
    # Imported late, since they need torch, and runs that have a summary do not.
    from ..checkpoint.storage.reading import skim_checkpoint
    from .inspection import summary_in

    return summary_in(skim_checkpoint(path))


def _folders_above(path: str, root: str) -> Iterator[str]:
    while len(path := os.path.dirname(path)) >= len(root) and path != os.path.dirname(path):
        yield path


def _relative(path: str, root: str) -> str:
    return path.removeprefix(os.path.join(root, "")) if len(path) > len(root) else os.path.basename(root)


@dataclass
class Comparison:
    """The columns of the table, by their headings, in three groups."""

    facts: dict[str, Column]
    settings: dict[str, Column]
    metrics: dict[str, Column]
    """The one that the rows are sorted by comes first."""

    @property
    def columns(self) -> dict[str, Column]:
        """All columns. A setting or metric that has the name of an earlier column gets its group's too."""
        columns = dict(self.facts)
        for group, named in (("setting", self.settings), ("metric", self.metrics)):
            for name, column in named.items():
                columns[f"{group} {name}" if name in columns else name] = column
        return columns


def compare(runs: list[FoundRun], sort: str | None, mode: str | None) -> Comparison:
    """Compare runs by the settings that differ, with the best first.

    Args:
        runs: What `find_runs` returned.
        sort: A metric. By default it is the one that most runs monitor. Without one, the oldest is first.
        mode: Whether "min" or "max" is best. The runs' monitors say that for their own metric. With a mode, a
            run counts by its best value. Without one it counts by its last, and the lowest comes first.
    """
    monitors = Counter((best.monitor, best.mode) for run in runs if (best := run.summary.best))
    modes: dict[str, str] = {}
    for (monitor, its_mode), _ in monitors.most_common():
        modes.setdefault(monitor, its_mode)
    sort = sort.removeprefix("best ") if sort else next(iter(modes), None)
    if mode is not None and sort is None:
        raise bad_input(ValueError("--mode needs a metric, and the runs monitor none. Name one with --sort."))
    if mode is not None and sort is not None:
        modes[sort] = mode
    values = [_best_values(run.summary, modes) | run.summary.last_metrics | run.evaluated for run in runs]
    names = list(dict.fromkeys(name for of_run in values for name in of_run))
    if sort is not None and (key := _sort_column(sort, names, is_required=sort not in modes or bool(mode))):
        logged_name = sort.removeprefix("test:").removeprefix("validate:")
        sign = -1 if modes.get(sort, modes.get(logged_name)) == "max" else 1
        order = sorted(range(len(runs)), key=lambda index: _badness(values[index].get(key), sign))
        runs, values = [runs[index] for index in order], [values[index] for index in order]
        names.sort(key=lambda name: name != key)
    metrics = {name: [of_run.get(name) for of_run in values] for name in names}
    return Comparison(_facts(runs), _differing_settings([run.summary for run in runs]), metrics)


def _best_values(summary: RunSummary, modes: dict[str, str]) -> Metrics:
    values = {}
    for name, mode in modes.items():
        best = summary.best
        value = (summary.lowest_metrics if mode == "min" else summary.highest_metrics).get(name)
        if best and (best.monitor, best.mode) == (name, mode) and best.score is not None:
            value = best.score  # That of the checkpoint that was kept.
        if value is None:
            value = summary.last_metrics.get(name)
        if value is not None:
            values[f"best {name}"] = value
    return values


def _sort_column(metric: str, names: list[str], is_required: bool) -> str | None:
    """The heading that stands for a metric: its best value, its last, or else an evaluation's."""
    spellings = (f"best {metric}", metric, f"test:{metric}", f"validate:{metric}")
    found = next((name for name in spellings if name in names), None)
    if found is None and is_required:
        problem = f"No run has the metric {metric!r}.{did_you_mean(metric, names)} They have {names}."
        raise bad_input(ValueError(printable(problem)))
    return found


def _badness(value: float | None, sign: int) -> float:
    return math.inf if value is None or math.isnan(value) else sign * value


def _facts(runs: list[FoundRun]) -> dict[str, Column]:
    names = {run.summary.id: run.name for run in runs}
    summaries = [run.summary for run in runs]
    facts: dict[str, Column] = {
        "run": [run.name for run in runs],
        "status": [one.status for one in summaries],
        "parent": [names.get(one.parent_id or "", one.parent_checkpoint) for one in summaries],
        "step": [one.global_step for one in summaries],
        "seconds": [round(one.time.total, 1) if one.time.total else None for one in summaries],
    }
    return {name: column for name, column in facts.items() if any(value is not None for value in column)}


def _differing_settings(summaries: list[RunSummary]) -> dict[str, Column]:
    """The settings that differ. Of `lr` and `optimizer.lr`, say, the second is left out if it is the same."""
    configured = [row for row, one in enumerate(summaries) if any(map(_is_config_key, one.settings))]
    names = dict.fromkeys(name for one in summaries for name in one.settings)
    kept: dict[str, Column] = {}
    for name in sorted(names, key=_is_config_key):
        # A run from a script has no config, and a checkpoint tells fewer settings than a summary.
        # What they cannot tell is no difference.
        rows = [
            row
            for row in (configured if _is_config_key(name) else range(len(summaries)))
            if summaries[row].status != "unknown" or name in summaries[row].settings
        ]
        column = [one.settings.get(name) for one in summaries]
        is_repeated = any(
            _leaf(name) == _leaf(other) and all(column[row] == earlier[row] for row in rows)
            for other, earlier in kept.items()
        )
        if not is_repeated and not _all_equal(column[row] for row in rows):
            kept[name] = column
    return kept


def _is_config_key(name: str) -> bool:
    return name.endswith(".class_path") or ".init_args." in name or ".dict_kwargs." in name


def _all_equal(values: Iterable[Any]) -> bool:
    return len(set(map(repr, values))) <= 1


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
