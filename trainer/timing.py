"""Where a fit's time goes. Unlike a profiler, this is always on, and reads the clock twice for each batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Literal

Activity = Literal["setup", "data", "step", "validation", "checkpoints"]

_SLOW_SHARE = 1 / 3
# Below these, loader workers would cost about as much as they save.
_SLOW_SECONDS_PER_BATCH = 1e-3
_SLOW_SECONDS_IN_ALL = 0.25


@dataclass(frozen=True)
class TimeSpent:
    """The seconds that a fit spent on each activity, on this rank's host. They add up to `total`."""

    setup: float = 0
    """From the call of `fit` to the first epoch, and after the last."""
    data: float = 0
    """Starting the training loader, and waiting for its batches."""
    step: float = 0
    """The rest of training: forward and backward passes, optimizers, hooks and logging."""
    validation: float = 0
    """Validations and the sanity check, with their own data."""
    checkpoints: float = 0
    """The time for which training stood still to save. Writing in the background does not count."""

    @property
    def total(self) -> float:
        """The seconds in all."""
        return sum(asdict(self).values())

    def __add__(self, other: "TimeSpent") -> "TimeSpent":
        return TimeSpent(**{name: seconds + getattr(other, name) for name, seconds in asdict(self).items()})

    def __str__(self) -> str:
        total = self.total or 1
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in asdict(self).items())
        return f"{self.total:.1f} s: {shares}"

    def is_data_slow(self, batches: int) -> bool:
        """Whether waiting for this many batches took over a third of the time, and long enough to matter."""
        is_long = self.data > max(_SLOW_SECONDS_IN_ALL, batches * _SLOW_SECONDS_PER_BATCH)
        return is_long and self.data > _SLOW_SHARE * (self.total - self.setup)


class Stopwatch:
    """Assigns each second of a run to one activity. An activity within another interrupts the outer one."""

    def __init__(self) -> None:
        self._seconds = asdict(TimeSpent())
        self._activity: Activity = "setup"
        self._since = perf_counter()
        self.fetch_seconds = 0.0
        """Time in the training loader's `next`. The batch runner adds to it, which is cheaper than `on`."""

    @contextmanager
    def on(self, activity: Activity) -> Iterator[None]:
        """Count the time inside the block toward this activity."""
        outer = self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def read(self) -> TimeSpent:
        """The time so far."""
        self._switch_to(self._activity)
        return TimeSpent(**self._seconds)

    def _switch_to(self, activity: Activity) -> Activity:
        now, before = perf_counter(), self._activity
        fetching = self.fetch_seconds if before == "step" else 0  # A validation's data is part of it.
        self._seconds["data"] += fetching
        self._seconds[before] += now - self._since - fetching
        self._activity, self._since, self.fetch_seconds = activity, now, 0.0
        return before
