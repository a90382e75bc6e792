"""Where a fit stands or has stopped, kept for a checkpoint and for another call of `fit`."""

from dataclasses import replace
from typing import Any

from ...context import RunContext
from ...data.stage_loaders import StageLoaders
from ...loops.fit import FitLoop
from ...optimization.options_snapshot import OptionsSnapshot
from ...state import Phase, Progress
from ...utils.messages import notice
from ...utils.rng import RNGState
from .origin import ResumeState, trainable_names
from .rank_state import RankState
from .start_hooks import Leftovers, StartHooks


class Continuation:
    """All that is needed to go on with a fit that has got under way.

    Args:
        setup_random: The random streams that `setup` found, and must find again on a resume.
    """

    def __init__(
        self,
        context: RunContext,
        loop: FitLoop,
        place: RankState,
        start_hooks: StartHooks,
        setup_random: RNGState,
    ) -> None:
        self._context, self.loop, self._place, self._setup_random = context, loop, place, setup_random
        self._start_hooks, self.optimizer_config = start_hooks, loop.optimization.config
        self._stopped_at: ResumeState | None = None
        self._leftovers = Leftovers()
        self._after_failure = ""  # What another call of `fit` tells the user.
        self._note_settings()

    def rank_state(self) -> dict[str, Any] | None:
        """This process's place: where the fit stopped, or else where it is."""
        if self._stopped_at is not None:
            return self._stopped_at.rank_state
        start_hooks = self._start_hooks.state_dict(self.loop.fit_state.phase is Phase.VALIDATE)
        return self._place.state_dict() | {"setup_random": self._setup_random, "start_hooks": start_hooks}

    def note_stop(self) -> ResumeState:
        """The fit stops here. Whatever the hooks that follow do, it goes on from this place."""
        self.optimizer_config.modes.stop()
        progress, size = replace(self._context.progress), self._context.strategy.world_size
        self._stopped_at = ResumeState(
            progress, self.rank_state(), size, optimizer_options=OptionsSnapshot(self.optimizer_config)
        )
        return self._stopped_at

    def note_failure(self, began_from: ResumeState) -> ResumeState | None:
        """An exception ends the fit. Keep the state from before the failed batch or hook, and return it.

        Several ranks cannot: each is at a batch of its own, and taking the state needs them all.
        """
        loop, progress = self.loop, self._context.progress
        if self._stopped_at is not None:
            return None
        if not loop.is_running:  # Nothing has been trained, so the next call starts where this one did.
            self._stopped_at = replace(
                began_from, checkpoint=None, optimizer_options=OptionsSnapshot(self.optimizer_config)
            )
            return None
        if self._context.strategy.world_size > 1:
            return None
        has_lost_gradients = loop.undo_failure()
        stop = self.note_stop()
        self.optimizer_config.modes.finish()
        self._after_failure = (
            f"The last fit ended in an exception in epoch {progress.epoch}, at step {progress.global_step}. "
            "Training goes on from the batch or hook that failed. It is exact unless that had already drawn "
            "random numbers, or changed weights, buffers or metrics."
        )
        if has_lost_gradients:
            self._after_failure += (
                f" The gradients of the {progress.batches_in_window} accumulated batches before it are lost, "
                "since its backward pass had begun."
            )
        return stop

    def note_end(self) -> None:
        """Note what the user may change before calling `fit` again."""
        self._note_settings()
        if self._stopped_at is not None:
            self._leftovers = self._start_hooks.note_end()

    def _note_settings(self) -> None:
        self._trainable, self._rates_at_end = (
            trainable_names(self._context.module),
            OptionsSnapshot(self.optimizer_config),
        )

    def origin(self, sources: dict[str, StageLoaders]) -> ResumeState:
        """Where the next call starts. If an exception left no state, its epoch starts again."""
        progress, origin = self._context.progress, self._stopped_at
        if origin is None:
            origin = ResumeState(
                Progress(progress.epoch, progress.global_step), history=self.loop.fit_state.history
            )
            notice(f"The last fit ended in an exception, so epoch {progress.epoch} starts again.")
        elif self._after_failure:
            notice(self._after_failure)
        is_untouched = origin.optimizer_options is not None and self._rates_at_end.is_current()
        return replace(
            origin,
            rank_state=origin.rank_state
            and origin.rank_state | {"last_epoch": None},  # The caller has had that result.
            optimizer_config=self.optimizer_config,
            optimizer_options=origin.optimizer_options
            if is_untouched
            else OptionsSnapshot(self.optimizer_config),
            last_validation=self.loop.last_validation,
            trainable=self._trainable,
            sources=dict(sources),
            leftovers=self._leftovers,
        )
