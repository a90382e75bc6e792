"""Treadle's entry in a checkpoint of Lightning's, which makes a resume from it exact."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import rng
from ..checkpoint.resume.state import ResumeState
from ..checkpoint.storage import FORMAT, serialize
from ..checkpoint.storage.placeholders import require
from ..state import Progress
from .mixins import Mixin

RESUME_KEY = "treadle"


@dataclass
class SavedState:
    """What a checkpoint of Lightning's lacks for an exact resume."""

    ranks: list[Any]
    """Each rank's state, in types that load without running code."""
    counters: list[int]
    """Lightning's counters. The state is left unused once a program or the Tuner has changed those."""
    format: int = FORMAT


def counters_of(trainer: Any) -> list[int]:
    """The counters that are saved with Treadle's state."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    return [trainer.current_epoch, trainer.global_step, batches.total.ready, batches.current.ready]


class Checkpoints(Mixin):
    """Has Lightning's checkpoint connector add the entry to what it saves, and keep it from what it loads."""

    state_at_stop: SavedState | None = None
    """Where the latest fit has stopped, for a checkpoint that is saved after it."""
    setup_rng_state: rng.RNGState | None = None
    """The RNG state with which the latest fit has called `setup`."""
    _path: Any = None
    _load_options: Mapping[str, Any] = {}  # `weights_only`, which Lightning 2.5 does not have.
    _is_read_ahead = False
    _resume: tuple[ResumeState, list[int]] | None = None
    _of_old_ranks: Sequence[Any] = ()

    def dump_checkpoint(self, weights_only: bool | None = False) -> dict[str, Any]:
        """Lightning's checkpoint, with the entry unless only weights are wanted. All ranks call it."""
        checkpoint: dict[str, Any] = super().dump_checkpoint(weights_only)
        if weights_only:
            return checkpoint
        run = self.trainer._treadle_run
        state = self.state_at_stop if run is None else run.saved_state()
        if state is None or state.counters != counters_of(self.trainer):
            return checkpoint
        return checkpoint | {RESUME_KEY: dict(vars(state))}

    def expect(self, path: Any, load_options: Mapping[str, Any]) -> None:
        """Called as an entry point begins, with the checkpoint that it will load."""
        self._path, self._load_options, self._resume, self._is_read_ahead = path, load_options, None, False

    def before_setup(self) -> None:
        """Give `setup` the RNG state that it first had, so that a random split comes out the same."""
        if self._path and not self.trainer.strategy.restore_checkpoint_after_setup:
            # `setup` may be what makes the file readable. If not, Lightning raises later.
            with suppress(Exception):
                super().resume_start(self._path, **self._load_options)
                self._is_read_ahead = True
        if self._is_read_ahead and (resume := self._resume_state()) and resume.rank_state:
            rng.restore(resume.rank_state["setup_random"])
        self.setup_rng_state = rng.capture()

    def resume_start(self, *args: Any, **kwargs: Any) -> None:
        """Read the checkpoint, unless `before_setup` has."""
        if not self._is_read_ahead:
            super().resume_start(*args, **kwargs)
        self._is_read_ahead = False

    def _restore_modules_and_callbacks(self, path: Any = None, *_: Any, **__: Any) -> None:
        super()._restore_modules_and_callbacks(path, **self._load_options)
        if self.trainer.training and (resume := self._resume_state()):
            self._resume = resume, self._loaded_checkpoint[RESUME_KEY]["counters"]

    def _resume_state(self) -> ResumeState | None:
        """This rank's state in the loaded checkpoint. With another number of ranks, it is rank 0's."""
        if RESUME_KEY not in self._loaded_checkpoint:
            return None
        entry, path = self._loaded_checkpoint[RESUME_KEY], str(self._path)
        if entry["format"] > FORMAT:
            raise ValueError(
                f"{path} was written by a newer version of Treadle. Upgrade Treadle to resume it."
            )
        ranks = entry["ranks"]
        is_resized = len(ranks) != self.trainer.world_size
        needed = ranks if is_resized else [ranks[self.trainer.global_rank]]
        states = serialize.decode(needed, trusted=self._load_options.get("weights_only") is False)
        require(states, f"checkpoint[{RESUME_KEY!r}]", path)
        state, self._of_old_ranks = states[0], states if is_resized else ()
        return ResumeState(progress=Progress(**state["progress"]), rank_state=state, world_size=len(ranks))

    def take_resume_state(self) -> ResumeState:
        """What the training loop that now begins starts from. Without Treadle's entry, it is empty."""
        loaded, self._resume, self.state_at_stop = self._resume, None, None
        return loaded[0] if loaded and loaded[1] == counters_of(self.trainer) else ResumeState()

    def take_states_of_old_ranks(self) -> Sequence[Any]:
        """Every rank's state in the checkpoint, if it was saved by another number of ranks."""
        states, self._of_old_ranks = self._of_old_ranks, ()
        return states
