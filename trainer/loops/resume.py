"""A fit's place, as one process holds it: saving it, and going back to it."""

from dataclasses import asdict
from typing import Any

from .. import randomness
from ..metrics import stateful
from ..notices import notice
from ..parts import Parts
from ..state import Request, StopReason
from .control import Control
from .fit import Action, Course, FitLoop


class Place:
    """All that an exact resume needs, beyond weights, optimizers, schedulers and callbacks."""

    def __init__(self, parts: Parts, control: Control, loop: FitLoop) -> None:
        self._parts, self._control, self._loop = parts, control, loop

    def state_dict(self) -> dict[str, Any]:
        """The place as it is now. All processes must ask together."""
        parts, loop = self._parts, self._loop
        validation = loop.validation
        book = parts.book.state_dict()  # First, since it folds what the ledgers have pending.
        has_begun = loop.epoch is not None and loop.course.action is not Action.START_EPOCH
        return {
            "progress": asdict(parts.progress),
            "course": asdict(loop.course) | {"action": loop.course.action.value, "seconds": loop.seconds},
            "should_stop": parts.state.should_stop
            and parts.state.stop_reason is not StopReason.EARLY_STOPPED,
            "ends_epoch": bool(self._control.agreed & Request.END_EPOCH)
            and loop.course.action is Action.START_EPOCH,
            "book": book,
            "ledger": loop.ledger.state_dict(),
            "metrics": stateful.capture(parts.module),
            "epoch": loop.epoch.state_dict() if loop.epoch is not None and has_begun else None,
            "optimization": loop.optimization.state_dict(),
            "training_side": loop.training_side.state_dict(),
            "train_data": loop.source.state_dict(),
            "val_data": validation and validation.source.state_dict(),
            "validation": validation and loop.course.action is Action.VALIDATE and validation.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], world_size: int) -> dict[str, Any]:
        """Go to a place that was saved by `world_size` processes, and return what `put_back` needs."""
        parts, loop = self._parts, self._loop
        loop.course = Course(**state["course"] | {"action": Action(state["course"]["action"])})
        loop.course.history, loop.course.validation_metrics = (
            list(loop.course.history),
            dict(loop.course.validation_metrics),
        )
        parts.state.should_stop |= state["should_stop"]
        self._control.agreed |= Request.END_EPOCH if state["ends_epoch"] else Request.NONE
        same_processes = world_size == parts.strategy.world_size
        changes = loop.source.load_state_dict(state["train_data"], same_processes)
        changes += (
            []
            if same_processes
            else [f"there were {world_size} processes and are {parts.strategy.world_size}"]
        )
        skips_rest = (
            bool(changes)
            and state["epoch"] is not None
            and (loop.course.has_batches_left or not same_processes)
        )
        loop.optimization.load_state_dict(
            state["optimization"], with_gradients=same_processes and not skips_rest
        )
        if skips_rest:
            state = self._without_epoch(state, changes)
        state = state | {"train_data": None} if changes else state
        self._load_validation(state, same_processes)
        if state["epoch"] is not None:
            loop.epoch = loop.new_epoch()
            loop.epoch.load_state_dict(state["epoch"])
        if not same_processes:
            state = state | {"training_side": self._with_own_streams(state["training_side"])}
        self._load_volatile(state)
        return state

    def put_back(self, state: dict[str, Any]) -> None:
        """Undo what `on_train_start` and `on_train_epoch_start` did to the place, as they ran again."""
        loop = self._loop
        self._parts.book.tape.settle()
        if state["train_data"] is not None:
            loop.source.load_state_dict(state["train_data"], same_processes=True)
        if loop.course.has_batches_left:
            randomness.restore(state["training_side"]["random"])
            is_unopened = (
                state["train_data"]["feeds"][0]["place"] is None
            )  # Saved from `on_train_epoch_start`.
            loop.source.feeds[0].open(self._parts.progress.epoch)
            state = (
                state
                | {
                    "training_side": loop.training_side.state_dict()
                    | {"flags": state["training_side"]["flags"]}
                }
                if is_unopened
                else state
            )
        self._load_volatile(state)

    def _load_volatile(self, state: dict[str, Any]) -> None:
        self._parts.book.load_state_dict(state["book"])
        self._loop.ledger.load_state_dict(state["ledger"])
        stateful.restore(self._parts.module, state["metrics"])
        self._loop.training_side.load_state_dict(state["training_side"])

    def _load_validation(self, state: dict[str, Any], same_processes: bool) -> None:
        validation, course = self._loop.validation, self._loop.course
        if validation is None:
            if course.action is Action.VALIDATE:
                course.action = Action.TRAIN if course.has_batches_left else Action.END_EPOCH
        elif state["val_data"] is not None:
            is_kept = same_processes and bool(state["validation"])
            changes = validation.source.load_state_dict(state["val_data"], is_kept)
            validation.load_state_dict(state["validation"] if is_kept and not changes else None)

    def _without_epoch(self, state: dict[str, Any], changes: list[str]) -> dict[str, Any]:
        """Give up the rest of the saved epoch."""
        loop, progress = self._loop, self._parts.progress
        if self._parts.strategy.global_rank == 0:
            notice(
                f"The place within epoch {progress.epoch} cannot be kept, since {' and '.join(changes)}. "
                f"Training goes on from the start of epoch {progress.epoch + 1}."
            )
        if loop.course.has_batches_left or loop.course.action is Action.CLOSE_BATCHES:
            loop.optimization.after_batches()
        loop.course.action, loop.course.has_batches_left, progress.batches_in_window = (
            Action.NEXT_EPOCH,
            False,
            0,
        )
        for feed in loop.source.feeds:
            feed.close()
        return state | {"epoch": None, "validation": None, "metrics": {}, "ledger": loop.ledger.state_dict()}

    def _with_own_streams(self, side: dict[str, Any]) -> dict[str, Any]:
        """With another number of processes, each needs streams that no other has."""
        randomness.restore(side["random"])
        randomness.diverge(self._parts.strategy.global_rank)
        return side | {"random": randomness.capture()}
