"""The JSON files in a run's folder: the run's summary, and one record for each evaluation of its weights."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal, Self

from ..timing import TimeSpent
from ..utils import files

SUMMARY_FILE = "treadle-summary.json"
EVALUATION_FILE = "treadle-evaluation.json"
EVALUATIONS_FOLDER = "evaluations"

Status = Literal["running", "finished", "interrupted", "failed", "killed", "unknown"]
Metrics = dict[str, float]


def timestamp(seconds: float | None = None) -> str:
    """A time since the epoch, or else the present one, as ISO 8601 text in UTC. Such texts sort by time."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds")


def to_json(value: Any) -> str:
    """Standard JSON, which has no NaN or infinity. They become the strings "nan", "inf" and "-inf"."""
    return json.dumps(_with_finite_numbers(value), indent=1)


def _with_finite_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_finite_numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_with_finite_numbers(child) for child in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _numbers(values: dict[str, Any]) -> Metrics:
    return {name: float(value) for name, value in values.items()}


def _known_fields(kind: Any, path: str) -> dict[str, Any]:
    """A file's entries, without those that a later version has added."""
    entries = json.loads(files.read_bytes(path))
    return {one.name: entries[one.name] for one in fields(kind) if one.name in entries}


@dataclass
class Best:
    """The best value of the metric that the run's `ModelCheckpoint`, or else its `EarlyStopping`, watches."""

    monitor: str
    mode: str
    score: float | None = None
    checkpoint: str | None = None


@dataclass
class RunSummary:
    """One run, over all of its resumes. The fields' names are the keys in the file."""

    id: str
    status: Status
    """A file never says "killed". A reader concludes that if it says "running" and no process owns it."""
    started_at: str
    updated_at: str
    settings: dict[str, Any]
    parent_id: str | None = None
    parent_checkpoint: str | None = None
    stop_reason: str | None = None
    error: str | None = None
    """The class of the exception that ended the run."""
    epoch: int = 0
    global_step: int = 0
    best: Best | None = None
    last_metrics: Metrics = field(default_factory=dict)
    lowest_metrics: Metrics = field(default_factory=dict)
    highest_metrics: Metrics = field(default_factory=dict)
    time: TimeSpent = field(default_factory=TimeSpent)

    def to_bytes(self) -> bytes:
        """The file's content."""
        return to_json(asdict(self) | {"duration_seconds": self.time.total}).encode()

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a file. A malformed one raises `ValueError`."""
        try:
            entries = _known_fields(cls, path)
            for name in ("last_metrics", "lowest_metrics", "highest_metrics"):
                entries[name] = _numbers(entries[name])
            best = entries["best"] = Best(**entries["best"]) if entries["best"] else None
            if best is not None and best.score is not None:
                best.score = float(best.score)
            entries["settings"] = dict(entries["settings"])
            entries["time"] = TimeSpent(**entries["time"])
            return cls(**entries)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a run's summary ({error!r})") from error


@dataclass
class Evaluation:
    """One call of `validate` or `test` on the weights of a run."""

    run_id: str
    stage: str
    ended_at: str
    checkpoint: str | None
    """`None` for the weights in memory, after a fit."""
    global_step: int
    metrics: Metrics

    def to_bytes(self) -> bytes:
        """The file's content."""
        return to_json(asdict(self)).encode()

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a file. A malformed one raises `ValueError`."""
        try:
            entries = _known_fields(cls, path)
            entries["metrics"] = _numbers(entries["metrics"])
            return cls(**entries)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not the record of an evaluation ({error!r})") from error
