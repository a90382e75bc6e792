"""A fit's place, as one process holds it: saving it, and going back to it."""

import json
from dataclasses import asdict
from typing import Any

from .. import randomness
from ..metrics import stateful
from ..metrics.ledger import Ledger
from ..notices import notice
from ..parts import Parts
from ..state import Request, Stage, StopReason
from .control import Control
from .course import Action, Course
from .epoch import Epoch
from .fit import FitLoop

State = dict[str, Any]


class Place:
    """All that an exact resume needs, beyond weights, optimizers, schedulers and callbacks."""

    def __init__(self, parts: Parts, control: Control, loop: FitLoop) -> None:
        self._parts, self._control, self._loop = parts, control, loop
        self._owes_scheduler_step = False  # For an epoch that was given up.
        self._history: list[str] = []

    def state_dict(self) -> State:
        """The place as it is now. All processes must ask together."""
        parts, loop = self._parts, self._loop
        validation, action = loop.validation, loop.course.action
        book = parts.book.state_dict()  # First, since it folds what the ledgers have pending.
        epoch = None if action is Action.START_EPOCH else loop.epoch
        has_stopped_early = parts.state.stop_reason is StopReason.EARLY_STOPPED
        return {
            "progress": asdict(parts.progress),
            "course": vars(loop.course) | self._course_as_of_now(),
            "should_stop": parts.state.should_stop and not has_stopped_early,
            "ends_epoch": action is Action.START_EPOCH and bool(self._control.agreed & Request.END_EPOCH),
            "book": book,
            "ledger": loop.ledger.state_dict(),
            "metrics": stateful.capture(parts.module),
            "epoch": epoch and epoch.state_dict(),
            "optimization": loop.optimization.state_dict(),
            "training_side": loop.training_side.state_dict(),
            "train_data": loop.source.state_dict(),
            "val_data": validation and validation.source.state_dict(),
            "validation": validation.state_dict() if validation and action is Action.VALIDATE else None,
            "last_validation": self._last_validation() if action is Action.END_EPOCH else None,
        }

    def _course_as_of_now(self) -> State:
        course = self._loop.course
        # Each epoch is encoded once, or saving after each would take time quadratic in their number.
        self._history += map(json.dumps, course.history[len(self._history) :])
        return {
            "action": course.action.value,
            "seconds": self._loop.seconds,
            "history": f"[{','.join(self._history)}]",
            "validation_metrics": dict(course.validation_metrics),
        }

    def _last_validation(self) -> State | None:
        """Just before an epoch's end, since a fit that is resumed there may run no other."""
        loop = self._loop
        if loop.validation is None or loop.validation.epoch is None or loop.last_validation is None:
            return None
        return {"epoch": loop.validation.epoch.state_dict(), "metrics": dict(loop.last_validation.metrics)}

    def load_state_dict(self, state: State, world_size: int) -> State:
        """Go to a place that was saved by `world_size` processes, and return what `put_back` needs."""
        parts, loop, state = self._parts, self._loop, dict(state)
        loop.course = _course_from(state["course"])
        parts.state.should_stop |= state["should_stop"]
        self._control.agreed |= Request.END_EPOCH if state["ends_epoch"] else Request.NONE

        same_processes = world_size == parts.strategy.world_size
        changes = loop.source.load_state_dict(state["train_data"], same_processes)
        if not same_processes:
            changes.append(f"there were {world_size} processes and are {parts.strategy.world_size}")
            state |= {
                "training_side": self._with_own_streams(state["training_side"]),
                "last_validation": None,
            }
        if changes:
            state["train_data"] = None
        keeps_epoch = same_processes and not (changes and loop.course.has_batches_left)
        loop.optimization.load_state_dict(state["optimization"], with_gradients=keeps_epoch)
        if state["epoch"] is not None and not keeps_epoch:
            self._give_up_epoch(changes)
            state |= {"epoch": None, "validation": None, "metrics": {}, "ledger": loop.ledger.state_dict()}

        self._load_validation(state, same_processes)
        if state["epoch"] is not None:
            loop.epoch = loop.new_epoch()
            loop.epoch.load_state_dict(state["epoch"])
        self._load_values(state)
        loop.training_side.load_state_dict(state["training_side"])
        return state

    def put_back(self, state: State) -> None:
        """Undo what `on_train_start` and `on_train_epoch_start` did to the place, as they ran again."""
        loop, data, side = self._loop, state["train_data"], state["training_side"]
        self._parts.book.tape.settle()
        self._load_values(state)
        if self._owes_scheduler_step:  # No sooner, since the schedulers have only now been put back.
            loop.optimization.after_batches()
        if data is not None:
            loop.source.load_state_dict(data, same_processes=True)
        loop.training_side.load_state_dict(side | {"generators": {}})
        if loop.course.has_batches_left:
            loop.open_feed()
            if data["feeds"][0]["place"] is None:  # Saved before the loader was opened, so its draws count.
                return
        loop.training_side.load_state_dict(side)

    def _load_values(self, state: State) -> None:
        self._parts.book.load_state_dict(state["book"])
        self._loop.ledger.load_state_dict(state["ledger"])
        stateful.restore(self._parts.module, state["metrics"])

    def _load_validation(self, state: State, same_processes: bool) -> None:
        loop = self._loop
        if loop.validation is None:
            if loop.course.action is Action.VALIDATE:
                loop.course.action = Action.TRAIN if loop.course.has_batches_left else Action.END_EPOCH
            return
        if state["val_data"] is not None:
            goes_on = same_processes and bool(state["validation"])
            changes = loop.validation.source.load_state_dict(state["val_data"], goes_on)
            loop.validation.load_state_dict(state["validation"] if goes_on and not changes else None)
        if last := state["last_validation"]:
            epoch = loop.validation.epoch = Epoch(self._parts, Ledger(Stage.VALIDATING, self._parts.module))
            epoch.load_state_dict(last["epoch"])
            epoch.ledger.metrics |= last["metrics"]
            loop.last_validation = epoch.result()

    def _give_up_epoch(self, changes: list[str]) -> None:
        loop, course, progress = self._loop, self._loop.course, self._parts.progress
        notice(
            f"The place within epoch {progress.epoch} cannot be kept, since {' and '.join(changes)}. "
            f"Training goes on from the start of epoch {progress.epoch + 1}."
        )
        self._owes_scheduler_step = course.has_batches_left or course.action is Action.CLOSE_BATCHES
        course.action, course.has_batches_left = Action.NEXT_EPOCH, False
        progress.batches_in_window = 0
        for feed in loop.source.feeds:
            feed.close()

    def _with_own_streams(self, side: State) -> State:
        """With another number of processes, each needs streams that no other has."""
        randomness.restore(side["random"])
        randomness.diverge(self._parts.strategy.global_rank)
        return side | {"random": randomness.capture()}


def _course_from(saved: State) -> Course:
    course = Course(**saved)
    course.action, course.history = Action(saved["action"]), json.loads(saved["history"])
    course.validation_metrics = dict(course.validation_metrics)
    return course
