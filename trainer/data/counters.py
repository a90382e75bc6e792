"""Names the counters within a loader that a resume cannot restore.

A `collate_fn` may count its batches, for example, to change the image size at every tenth. Such a number
is not restored: it might just as well say which shard a dataset has cached, and then restoring it without the
cache would give wrong samples. The user is told instead.
"""

from ..utils.messages import first_few, notice

Counters = dict[str, int]
"""Integer attributes by their paths from the loader, such as "collate_fn.calls"."""


class CounterTracker:
    """Learns which counters change while an epoch runs, and compares those after a resume."""

    def __init__(self) -> None:
        self._at_open: Counters = {}
        self._changed: set[str] = set()
        self._saved: Counters = {}  # The stopped run's, until the next epoch opens.

    def note_open(self, counters: Counters, reports: bool) -> None:
        """Record the counters as an epoch opens. If `reports`, name those that a resume has lost."""
        lost = [
            f"`{name}` was {then} and is {counters[name]}"
            for name, then in self._saved.items()
            if counters.get(name, then) != then
        ]
        if lost and reports:
            notice(
                f"No checkpoint holds a loader's counters: {first_few(lost)}. If the batches "
                "depend on them, the resume is not exact: keep them in a dataset that has a state_dict."
            )
        self._at_open = counters
        self._saved = {}

    def note_progress(self, counters: Counters) -> None:
        """Record which counters the open epoch has changed so far."""
        if counters != self._at_open:
            self._changed |= {name for name, now in counters.items() if self._at_open.get(name, now) != now}

    def state_dict(self, counters: Counters) -> Counters:
        """The present values of the counters that have changed in any epoch."""
        return self._saved or {name: now for name, now in counters.items() if name in self._changed}

    def load_state_dict(self, saved: Counters) -> None:
        """Load what `state_dict` returned."""
        self._saved = saved or self._saved
        self._changed |= saved.keys()
