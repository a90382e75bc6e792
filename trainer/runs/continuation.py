"""Where a fit stands or has stopped, kept for a checkpoint and for another call of `fit`."""

from dataclasses import replace
from typing import Any

from ..data.source import Source
from ..loops.fit import FitLoop
from ..loops.resume import Place
from ..notices import notice
from ..optimization.rates import Rates
from ..parts import Parts
from ..randomness import RandomState
from ..state import Progress
from .origin import Origin, trainable_names


class Continuation:
    """All that is needed to go on with a fit that has got under way.

    Args:
        setup_random: The random streams that `setup` found, and must find again on a resume.
    """

    def __init__(self, parts: Parts, loop: FitLoop, place: Place, setup_random: RandomState) -> None:
        self._parts, self.loop, self._place, self._setup_random = parts, loop, place, setup_random
        self.configuration = loop.optimization.configuration
        self._stopped_at: Origin | None = None
        self.note_end()

    def place(self) -> dict[str, Any] | None:
        """This process's place: where the fit stopped, or else where it is."""
        if self._stopped_at is not None:
            return self._stopped_at.place
        return self._place.state_dict() | {"setup_random": self._setup_random}

    def note_stop(self) -> Origin:
        """The fit stops here. Whatever the hooks that follow do, it goes on from this place."""
        progress, size = replace(self._parts.progress), self._parts.strategy.world_size
        self._stopped_at = Origin(progress, self.place(), size, rates=Rates(self.configuration))
        return self._stopped_at

    def note_end(self) -> None:
        """Note what the user may change before calling `fit` again."""
        self._trainable, self._rates_at_end = trainable_names(self._parts.module), Rates(self.configuration)

    def origin(self, sources: dict[str, Source]) -> Origin:
        """Where the next call starts. After an exception, the epoch that the fit was in starts again."""
        progress, origin = self._parts.progress, self._stopped_at
        if origin is None:
            origin = Origin(Progress(progress.epoch, progress.global_step), history=self.loop.course.history)
            notice(f"The last fit ended in an exception, so epoch {progress.epoch} starts again.")
        is_untouched = origin.rates is not None and self._rates_at_end.is_current()
        return replace(
            origin,
            configuration=self.configuration,
            rates=origin.rates if is_untouched else Rates(self.configuration),
            last_validation=self.loop.last_validation,
            trainable=self._trainable,
            sources=dict(sources),
        )
