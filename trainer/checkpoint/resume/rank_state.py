"""A fit's place, as one process holds it: saving it, and going back to it."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import torch

from ...context import RunContext
from ...data.stage_loaders import StageLoaders
from ...loops.epoch import Epoch
from ...loops.fit import FitLoop
from ...loops.fit_state import BETWEEN_EPOCHS, FitState, Phase
from ...metrics import stateful
from ...metrics.stage_metrics import StageMetrics
from ...state import Stage, StopReason
from ...utils import rng
from ...utils.messages import notice

State = dict[str, Any]


class RankState:
    """All that an exact resume needs, beyond weights, optimizers, schedulers and callbacks.

    Args:
        around_replay: Entered while a source's loaders run again up to their positions.
    """

    def __init__(
        self,
        context: RunContext,
        loop: FitLoop,
        around_replay: Callable[[StageLoaders], AbstractContextManager[None]],
    ) -> None:
        self._context, self._loop, self._around_replay = context, loop, around_replay
        self._owes_scheduler_step = False  # For an epoch that was given up.
        self._history: list[str] = []

    def state_dict(self) -> State:
        """The place as it is now. All processes must ask together."""
        context, loop = self._context, self._loop
        validation, action = loop.validation, loop.fit_state.phase
        metric_tracker = (
            context.metric_tracker.state_dict()
        )  # First, since it folds what the ledgers have pending.
        epoch = None if action is Phase.START_EPOCH else loop.epoch
        has_stopped = context.state.stop_reason is not None
        has_stopped_early = context.state.stop_reason is StopReason.EARLY_STOPPED
        return {
            "progress": asdict(context.progress),
            "course": vars(loop.fit_state) | self._course_as_of_now(),
            "should_stop": context.state.should_stop and not has_stopped_early,
            "platform": self._platform(),
            "is_within_batch": epoch is not None and epoch.is_within_batch,
            "book": metric_tracker,
            "ledger": loop.train_metrics.state_dict(),
            "metrics": stateful.capture(context.module),
            "epoch": epoch and epoch.state_dict(),
            "optimization": loop.optimization.state_dict(),
            "training_side": loop.training_side.state_dict(),
            "start_flags": dict(loop.training_side.start_flags),
            "train_data": loop.train_loaders.state_dict(),
            "val_data": validation and validation.loaders.state_dict(),
            "validation": validation.state_dict() if validation and action is Phase.VALIDATE else None,
            "last_validation": self._last_validation() if action is Phase.END_EPOCH or has_stopped else None,
            "last_epoch": self._last_epoch() if action in BETWEEN_EPOCHS and has_stopped else None,
        }

    def _platform(self) -> dict[str, str]:
        """What decides how the arithmetic rounds."""
        return {
            "torch's version": torch.__version__.partition("+")[0],
            "the device": self._context.strategy.root_device.type,
            "the precision": self._context.precision.name,
        }

    def _course_as_of_now(self) -> State:
        fit_state = self._loop.fit_state
        # Each epoch is encoded once, or saving after each would take time quadratic in their number.
        self._history += map(json.dumps, fit_state.history[len(self._history) :])
        return {
            "phase": fit_state.phase.value,
            "seconds": self._loop.seconds,
            "history": f"[{','.join(self._history)}]",
            "validation_metrics": dict(fit_state.validation_metrics),
        }

    def _last_validation(self) -> State | None:
        """The latest validation's scalars, for the result of a resumed fit that runs no other."""
        loop = self._loop
        if loop.validation is None or loop.validation.epoch is None or loop.last_validation is None:
            return None
        return _summary(loop.validation.epoch, loop.last_validation.metrics)

    def _last_epoch(self) -> State | None:
        """The same for the latest training epoch."""
        loop = self._loop
        if loop.finished_epoch is None or loop.last_epoch is None:
            return None
        return _summary(loop.finished_epoch, loop.last_epoch.metrics)

    def _epoch_from(self, summary: State, stage: Stage) -> Epoch:
        epoch = Epoch(self._context, StageMetrics(stage, self._context.module))
        epoch.load_state_dict(summary["epoch"])
        epoch.metrics.metrics |= summary["metrics"]
        return epoch

    def load_state_dict(self, state: State, world_size: int, has_new_settings: bool) -> State:
        """Go to a place that was saved by `world_size` processes, and return what `put_back` needs.

        A fork that `has_new_settings` leaves it to its own `on_train_start` what is frozen at the start.
        """
        context, loop, state = self._context, self._loop, dict(state)
        loop.fit_state = _course_from(state["course"])
        context.state.should_stop |= state["should_stop"]
        self._point_out_differences(state)
        state["has_new_settings"] = has_new_settings
        if has_new_settings:
            later = state["training_side"]["flags"].items() - state["start_flags"].items()
            state["training_side"] = state["training_side"] | {"flags": dict(later)}
        else:
            loop.training_side.start_flags = dict(state["start_flags"])

        same_processes = world_size == context.strategy.world_size
        changes = self._load_data(loop.train_loaders, state["train_data"], same_processes)
        if not same_processes:
            changes.append(f"there were {world_size} processes and are {context.strategy.world_size}")
            state["training_side"] = self._with_own_streams(state["training_side"])
            state["last_validation"] = state["last_epoch"] = None
        if changes:
            state["train_data"] = None
        keeps_epoch = same_processes and not (changes and loop.fit_state.has_batches_left)
        loop.optimization.load_state_dict(state["optimization"], with_gradients=keeps_epoch)
        if not keeps_epoch:
            state["optimization"] = None
        if state["epoch"] is not None and not keeps_epoch:
            self._give_up_epoch(changes)
            state |= {
                "epoch": None,
                "validation": None,
                "metrics": {},
                "ledger": loop.train_metrics.state_dict(),
            }
        elif changes and context.strategy.is_global_zero:
            notice(f"The resume is not exact, since {' and '.join(changes)}.")

        self._load_validation(state, same_processes)
        if state["epoch"] is not None:
            loop.epoch = loop.new_epoch()
            loop.epoch.load_state_dict(state["epoch"])
        if state["last_epoch"] is not None:
            loop.finished_epoch = self._epoch_from(state["last_epoch"], Stage.TRAINING)
            loop.last_epoch = loop.finished_epoch.result()
        self._load_values(state)
        loop.training_side.load_state_dict(state["training_side"])
        return state

    def _point_out_differences(self, state: State) -> None:
        now = self._platform()
        platform = state["platform"].items()
        causes = [f"{name} was {then} and is {now[name]}" for name, then in platform if then != now[name]]
        if state["is_within_batch"]:
            causes.append(
                "the file was saved in the middle of a batch, which now runs again. To save between "
                "batches, call trainer.request_save_point() and save in on_save_point"
            )
        if causes and self._context.strategy.is_global_zero:
            notice(f"The resume is not exact, since {' and '.join(causes)}.")

    def _load_data(self, source: StageLoaders, state: State, same_processes: bool) -> list[str]:
        if state["feeds"]:
            source.load()
        with self._around_replay(source):
            return source.load_state_dict(state, same_processes)

    def put_back(self, state: State) -> None:
        """Undo what `on_train_start` and `on_train_epoch_start` did to the place, as they ran again."""
        loop, data, side = self._loop, state["train_data"], state["training_side"]
        if state["has_new_settings"]:
            side = side | {"flags": side["flags"] | loop.training_side.start_flags}
        self._context.metric_tracker.buffer.flush()
        self._load_values(state)
        stateful.warn_of_lost_states(self._context.module, state["metrics"])
        if self._owes_scheduler_step:  # No sooner, since the schedulers have only now been put back.
            self._context.progress.epoch -= 1  # The epoch that was given up has been counted already.
            loop.optimization.after_batches()
            self._context.progress.epoch += 1
        if state["optimization"] is not None:  # A hook may have cleared the pending gradients.
            loop.optimization.load_state_dict(state["optimization"], with_gradients=True)
        if data is not None:
            self._load_data(loop.train_loaders, data, same_processes=True)
        loop.training_side.load_state_dict(side | {"generators": {}})
        if loop.fit_state.has_batches_left:
            was_open = data["feeds"][0]["place"] is not None
            with self._around_replay(loop.train_loaders) if was_open else nullcontext():
                loop.open_loader()
            if not was_open:  # Then the loader's draws count.
                return
        loop.training_side.load_state_dict(side)

    def _load_values(self, state: State) -> None:
        self._context.metric_tracker.load_state_dict(state["book"])
        self._loop.train_metrics.load_state_dict(state["ledger"])
        stateful.restore(self._context.module, state["metrics"])

    def _load_validation(self, state: State, same_processes: bool) -> None:
        loop = self._loop
        if loop.validation is None:
            if loop.fit_state.phase is Phase.VALIDATE:
                loop.fit_state.phase = Phase.TRAIN if loop.fit_state.has_batches_left else Phase.END_EPOCH
            return
        if state["val_data"] is not None:
            goes_on = same_processes and bool(state["validation"])
            changes = self._load_data(loop.validation.loaders, state["val_data"], goes_on)
            if changes and state["validation"]:
                notice(f"The validation that was under way starts again, since {' and '.join(changes)}.")
            loop.validation.load_state_dict(state["validation"] if goes_on and not changes else None)
        if last := state["last_validation"]:
            loop.validation.epoch = self._epoch_from(last, Stage.VALIDATING)
            if loop.last_validation is None:  # An earlier call of `fit` leaves the whole result.
                loop.last_validation = loop.validation.epoch.result()

    def _give_up_epoch(self, changes: list[str]) -> None:
        """Go on with the next epoch. The last one starts again, or the fit would end without its data."""
        loop, fit_state, epoch = self._loop, self._loop.fit_state, self._context.progress.epoch
        restarts = fit_state.has_batches_left and epoch + 1 == self._context.settings.limits.max_epochs
        notice(
            f"The place within epoch {epoch} cannot be kept, since {' and '.join(changes)}. "
            f"Training goes on from the start of epoch {epoch if restarts else epoch + 1}."
        )
        is_unscheduled = fit_state.has_batches_left or fit_state.phase is Phase.CLOSE_BATCHES
        self._owes_scheduler_step = is_unscheduled and not restarts
        fit_state.phase, fit_state.has_batches_left = (
            Phase.START_EPOCH if restarts else Phase.NEXT_EPOCH,
            False,
        )
        self._context.progress.batches_in_window = 0
        for feed in loop.train_loaders.loaders:
            feed.close()

    def _with_own_streams(self, side: State) -> State:
        """With another number of processes, each needs streams that no other has."""
        rng.restore(side["random"])
        rng.seed_per_rank(self._context.strategy.global_rank)
        return side | {"random": rng.capture()}


def _summary(epoch: Epoch, metrics: Mapping[str, float]) -> State:
    return {"epoch": epoch.state_dict(scalars_only=True) | {"hiddens": {}}, "metrics": dict(metrics)}


def _course_from(saved: State) -> FitState:
    fit_state = FitState(**saved)
    fit_state.phase, fit_state.history = Phase(saved["phase"]), json.loads(saved["history"])
    fit_state.validation_metrics = dict(fit_state.validation_metrics)
    return fit_state
