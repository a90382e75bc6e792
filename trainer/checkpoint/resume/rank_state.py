"""The table of the parts that each rank saves for itself, and the two passes that restore them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...context import RunContext
from ...data.stage_loaders import StageLoaders
from ...loops import rank_state
from ...loops.fit import FitLoop

State = dict[str, Any]

# Each part's name, and whether it is restored again after the start hooks.
_PARTS = {
    "progress": False,
    "fit_state": False,
    "conditions": False,
    "metric_tracker": True,
    "train_metrics": True,
    "torchmetrics": True,
    "optimization": True,
    "train_data": True,
    "val_data": False,
    "validation": False,
    "epoch": False,
    "last_validation": False,
    "last_epoch": False,
    "rng_and_flags": False,
}


class RankState:
    """Saves and restores the parts in the order of the table."""

    def __init__(
        self,
        context: RunContext,
        loop: FitLoop,
        around_replay: Callable[[StageLoaders], AbstractContextManager[None]],
    ) -> None:
        self._parts = rank_state.RankState(context, loop, around_replay)

    def state_dict(self) -> State:
        """Every part's state. All ranks must call it together."""
        return {name: getattr(self._parts, name).state_dict() for name in _PARTS}

    def load_state_dict(self, state: State, world_size: int, has_new_settings: bool) -> State:
        """Restore every part, and return what `put_back` needs."""
        state = self._parts.adapt(state, world_size, has_new_settings)
        for name in _PARTS:
            if state[name] is not None:
                getattr(self._parts, name).load_state_dict(state[name])
        return state

    def put_back(self, state: State) -> None:
        """Undo what the start hooks did to the parts, as they ran again."""
        for name, is_restored_again in _PARTS.items():
            if is_restored_again and state[name] is not None:
                getattr(self._parts, name).load_state_dict(state[name])
        self._parts.finish_resume(state)
