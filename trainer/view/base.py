"""What all parts of the view read from."""

from typing import Any

from ..data.feed import Feed
from ..data.source import Source
from ..runs.equipment import Equipment
from ..runs.fit import FitRun
from ..runs.run import Run


class Base:
    """The Trainer's equipment and its latest runs."""

    _equipment: Equipment
    _run: Run | None = None  # The latest, which may still be under way.
    _fit: FitRun | None = None
    _is_running = False

    def _started(self) -> Run:
        if self._run is None:
            raise RuntimeError("This Trainer has not run yet. Call fit, validate, test or predict first.")
        return self._run

    def _source(self, name: str) -> Source | None:
        return next(
            (run.sources[name] for run in (self._run, self._fit) if run and name in run.sources), None
        )

    def _feeds(self, name: str) -> list[Feed]:
        return source.feeds if (source := self._source(name)) else []

    def _loaders(self, name: str) -> Any:
        return source.loaders if (source := self._source(name)) else None
