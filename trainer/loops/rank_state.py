"""The loop's stateful parts, which each rank saves for itself, and how a resume adapts them to a new run.

`treadle.checkpoint.manager.PARTS` lists these parts, and decides when each is saved and restored.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from .. import rng
from ..accelerator import initialized_gpus
from ..context import RunContext
from ..data.stage_loaders import StageLoaders, was_mid_epoch
from ..metrics import metric_objects
from ..metrics.stage_metrics import StageMetrics
from ..results import EpochResult
from ..state import Phase, Progress, Stage, StopReason
from ..utils.messages import notice
from .epoch import Epoch
from .evaluation import SavedEvaluation
from .fit import FitLoop
from .fit_state import BETWEEN_EPOCHS, SavedRNGAndFlags
from .resizing import has_other_ranks, layout, state_for_new_ranks, with_own_shards

State = dict[str, Any]


class _Part(NamedTuple):
    """A stateful object made of two functions."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


class RankState:
    """What an exact resume needs beyond the weights, optimizers, schedulers and callbacks.

    Each part is an attribute with `state_dict` and `load_state_dict`, and is stored under its own name. A
    state of `None` means that there is nothing to restore. Some parts use collectives, so all ranks go
    together. A resume calls `adapt`, loads the parts, reruns the start hooks, and calls `finish_resume`.

    Args:
        around_replay: Gives a context that undoes the side effects of iterating a loader up to its position.
    """

    def __init__(
        self,
        context: RunContext,
        loop: FitLoop,
        around_replay: Callable[[StageLoaders], AbstractContextManager[None]],
    ) -> None:
        self._context = context
        self._loop = loop
        self._around_replay = around_replay
        assert context.start_hooks is not None
        self._epoch_lists = context.start_hooks.epoch_lists
        self._validation_lists = context.start_hooks.validation_lists
        self._lists_of_validation: list[str] = []  # Their names. The validation is saved before the epoch.
        if loop.validation is not None:
            loop.validation.around_replay = around_replay

        module = context.module
        self.progress = _Part(partial(asdict, context.progress), self._load_progress)
        self.fit_state = _Part(self._save_fit_state, self._load_fit_state)
        self._threads = torch.get_num_threads()  # Before `autotune` changes it.
        self.conditions = _Part(self._save_conditions, self._compare_conditions)
        # Saving the tracker flushes the log buffer into the stages' metrics, so it must come before them.
        self.metric_tracker = _Part(context.metric_tracker.state_dict, self._load_metric_tracker)
        self.train_metrics = loop.train_metrics
        self.torchmetrics = _Part(
            partial(metric_objects.capture, module), partial(metric_objects.restore, module)
        )
        self.optimization = _Part(loop.optimization.state_dict, self._load_optimization)
        self.train_data = _Part(loop.train_loaders.state_dict, self._load_train_data)
        self.val_data = _Part(self._save_val_data, self._load_val_data)
        self.validation = _Part(self._save_validation, self._load_validation)
        self.epoch = _Part(self._save_epoch, self._load_epoch)
        self.last_validation = _Part(self._save_last_validation, self._load_last_validation)
        self.last_epoch = _Part(self._save_last_epoch, self._load_last_epoch)
        self.rng_and_flags = loop.rng_and_flags

        # What `adapt` decides.
        self._has_new_settings = False
        self._keeps_gradients = True
        self._keeps_val_position = False
        self._owes_scheduler_step = False
        self._shuffle_seed: int | None = None  # A fork's new seed, until the next epoch's order has taken it.

    @property
    def phase(self) -> Phase:
        """The phase that the loop runs next."""
        return self._loop.fit_state.phase

    def adapt(
        self, saved: State, of_all_ranks: Sequence[State], has_new_settings: bool, new_seed: int | None = None
    ) -> State:
        """Return a copy of a saved state without what does not fit this run, and tell the user what is lost.

        Args:
            saved: The parts' states, by name.
            of_all_ranks: The same for every rank of the run that saved them, if they come from a file.
            has_new_settings: Whether this run is a fork whose settings differ from its parent's.
            new_seed: The seed of a fork, if its parent had another.
        """
        saved = dict(saved)
        if of_all_ranks and has_other_ranks(self._context, of_all_ranks):
            saved = state_for_new_ranks(self._context, self._loop, of_all_ranks)
            for name in ("epoch", "validation"):  # Each old rank's lists are of its own samples.
                if saved[name] and saved[name].get("lists"):
                    saved[name] = saved[name] | {"lists": saved[name]["lists"] | {"values": {}}}
            self._say_not_exact(
                [f"there were {len(of_all_ranks)} ranks and are {self._context.strategy.world_size}"]
            )
        elif of_all_ranks:
            saved = with_own_shards(self._context, self._loop, of_all_ranks, saved)
        self._has_new_settings = has_new_settings
        if has_new_settings:
            saved["rng_and_flags"] = _without_start_flags(saved["rng_and_flags"])
        if new_seed is not None:
            saved |= _with_seed(saved, new_seed)

        changes = self._loop.train_loaders.changes_since(saved["train_data"])
        if changes:
            saved["train_data"] = None
        self._keeps_gradients = not (changes and saved["fit_state"]["has_batches_left"])
        if saved["epoch"] is not None and not self._keeps_gradients:
            saved |= self._without_epoch(saved, changes)
        else:
            self._say_not_exact(changes)
        return saved | self._adapt_validation(saved)

    def _without_epoch(self, saved: State, changes: list[str]) -> State:
        """The entries that skip the rest of the epoch. The last epoch restarts, or its data would be lost."""
        fit_state, epoch = saved["fit_state"], saved["progress"]["epoch"]
        is_last_epoch = epoch + 1 == self._context.settings.limits.max_epochs
        restarts = fit_state["has_batches_left"] and is_last_epoch
        notice(
            f"The position within epoch {epoch} cannot be kept, since {' and '.join(changes)}. "
            f"Training goes on from the start of epoch {epoch if restarts else epoch + 1}."
        )
        is_before_schedulers = fit_state["has_batches_left"] or fit_state["phase"] == Phase.CLOSE_BATCHES
        self._owes_scheduler_step = is_before_schedulers and not restarts
        phase = Phase.START_EPOCH if restarts else Phase.NEXT_EPOCH
        return {
            "progress": saved["progress"] | {"batches_in_window": 0},
            "fit_state": fit_state | {"phase": phase, "has_batches_left": False},
            "train_metrics": self.train_metrics.state_dict(),  # They are still empty.
            "torchmetrics": {},
            "validation": None,
            "epoch": None,
        }

    def _adapt_validation(self, saved: State) -> State:
        """The entries that change if this run has other validation data, or none."""
        fit_state, validation = saved["fit_state"], self._loop.validation
        if validation is None:
            if fit_state["phase"] == Phase.VALIDATE:
                phase = Phase.TRAIN if fit_state["has_batches_left"] else Phase.END_EPOCH
                fit_state = fit_state | {"phase": phase}
            return {"fit_state": fit_state, "val_data": None, "validation": None, "last_validation": None}
        self._keeps_val_position = saved["validation"] is not None
        changes = validation.loaders.changes_since(saved["val_data"]) if saved["val_data"] else []
        if changes and self._keeps_val_position:
            notice(f"The validation that was under way starts again, since {' and '.join(changes)}.")
        return {"val_data": None, "validation": None} if changes else {}

    def finish_resume(self, saved: State) -> None:
        """Reopen the training loader, and restore the RNG state last of all. `saved` is from `adapt`."""
        loop = self._loop
        metric_objects.warn_of_lost_states(self._context.module, saved["torchmetrics"])
        if self._owes_scheduler_step:  # Only now, since restoring after the start hooks would undo it.
            loop.step_schedulers_for_abandoned_epoch()
        if self._shuffle_seed is not None:
            self._context.hooks.call_first("on_train_epoch_start", self._reseed_shuffling)

        rng_and_flags = saved["rng_and_flags"]
        if self._has_new_settings:
            flags = rng_and_flags["flags"] | self.rng_and_flags.start_flags
            rng_and_flags = rng_and_flags | {"flags": flags}
        self.rng_and_flags.load_state_dict(rng_and_flags | {"generators": {}})  # The loader has set its own.
        if loop.fit_state.has_batches_left:
            if not was_mid_epoch(saved["train_data"]):
                loop.open_loader()  # The stopped run had yet to open it, so what it draws now counts.
                return
            with self._around_replay(loop.train_loaders):
                loop.open_loader()
        self.rng_and_flags.load_state_dict(rng_and_flags)

    def _reseed_shuffling(self) -> None:
        """The RNG by which the ranks shuffle alike takes a new seed only once the open epoch is over."""
        if self._shuffle_seed is not None:
            self._loop.train_loaders.reseed(self._shuffle_seed)
            self._shuffle_seed = None

    def _say_not_exact(self, causes: list[str]) -> None:
        if causes and self._context.strategy.is_global_zero:
            notice(f"The resume is not exact, since {' and '.join(causes)}.")

    # The parts' functions, in the order of the parts

    def _load_progress(self, state: State) -> None:
        self._context.progress.copy_from(Progress(**state))

    def _save_fit_state(self) -> State:
        state = self._context.state
        is_stop_pending = state.should_stop and state.stop_reason is not StopReason.EARLY_STOPPED
        pending = {"should_stop": is_stop_pending, "shuffle_seed": self._shuffle_seed}
        return self._loop.fit_state.state_dict() | pending

    def _load_fit_state(self, state: State) -> None:
        self._loop.fit_state.load_state_dict(state)
        self._context.state.should_stop |= state["should_stop"]
        self._shuffle_seed = state.get("shuffle_seed")

    def _save_conditions(self) -> State:
        """What cannot be restored, but decides whether a resume is exact."""
        epoch = self._started_epoch()
        return {
            "platform": self._platform(),
            "is_within_batch": epoch is not None and epoch.is_within_batch,
            **layout(self._context, self._loop),
        }

    def _compare_conditions(self, state: State) -> None:
        now = self._platform()
        platform = state["platform"].items()
        causes = [
            f"{name} was {old} and is {now[name]}" for name, old in platform if old != now.get(name, old)
        ]
        if state["is_within_batch"]:
            causes.append(
                "the file was saved in the middle of a batch, which now runs again. To save between "
                "batches, call trainer.request_save_point() and save in on_save_point"
            )
        self._say_not_exact(causes)

    def _platform(self) -> dict[str, str]:
        """What decides how the arithmetic rounds, keyed by the words that the message uses."""
        device_type = self._context.strategy.root_device.type
        return {
            "torch's version": torch.__version__.partition("+")[0],
            "the device": device_type,
            "the precision": self._context.precision.name,
        } | ({"the number of threads": str(self._threads)} if device_type == "cpu" else {})

    def _load_metric_tracker(self, state: State) -> None:
        metric_tracker = self._context.metric_tracker
        metric_tracker.buffer.flush()  # What the start hooks logged again must not arrive afterwards.
        metric_tracker.load_state_dict(state)

    def _load_optimization(self, state: State) -> None:
        self._loop.optimization.load_state_dict(state, with_gradients=self._keeps_gradients)

    def _load_train_data(self, state: State) -> None:
        loaders = self._loop.train_loaders
        with self._around_replay(loaders):
            loaders.load_state_dict(state, keep_positions=True)

    def _save_val_data(self) -> State | None:
        validation = self._loop.validation
        return None if validation is None else validation.loaders.state_dict()

    def _load_val_data(self, state: State) -> None:
        assert self._loop.validation is not None
        loaders = self._loop.validation.loaders
        with self._around_replay(loaders):
            loaders.load_state_dict(state, self._keeps_val_position)

    def _save_validation(self) -> State | None:
        validation, self._lists_of_validation = self._loop.validation, []
        state = validation.state_dict() if validation and self.phase is Phase.VALIDATE else None
        if state is None:
            return None
        lists = self._validation_lists.state_dict() if state["has_started"] else None
        self._lists_of_validation = list(lists["lengths"]) if lists else []
        return {**state, "lists": lists}

    def _load_validation(self, state: State) -> None:
        assert self._loop.validation is not None
        self._loop.validation.load_state_dict(cast(SavedEvaluation, state))
        self._validation_lists.load_state_dict(state.get("lists"))

    def _started_epoch(self) -> Epoch | None:
        """The training epoch under way. Before it starts, `loop.epoch` only takes `on_train_start`'s logs."""
        return None if self.phase is Phase.START_EPOCH else self._loop.epoch

    def _save_epoch(self) -> State | None:
        epoch = self._started_epoch()
        if epoch is None:
            return None
        # The validation's lists are saved with it, and so are dropped if it has to start again.
        return epoch.state_dict() | {"lists": self._epoch_lists.state_dict(without=self._lists_of_validation)}

    def _load_epoch(self, state: State) -> None:
        self._loop.epoch = self._loop.new_epoch()
        self._loop.epoch.load_state_dict(state)
        self._epoch_lists.load_state_dict(state.get("lists"))

    def _save_last_validation(self) -> State | None:
        """The latest validation's scalars, if a resumed fit might end without running another."""
        loop = self._loop
        has_stopped = self._context.state.stop_reason is not None
        if loop.validation is None or not (has_stopped or self.phase is Phase.END_EPOCH):
            return None
        return _summarize(loop.validation.epoch, loop.last_validation)

    def _load_last_validation(self, summary: State) -> None:
        loop = self._loop
        assert loop.validation is not None
        loop.validation.epoch = self._epoch_from(summary, Stage.VALIDATING)
        if loop.last_validation is None:  # An earlier call of `fit` leaves the whole result, which is better.
            loop.last_validation = loop.validation.epoch.result()

    def _save_last_epoch(self) -> State | None:
        """The latest training epoch's scalars, if the fit has stopped between two epochs."""
        if self._context.state.stop_reason is None or self.phase not in BETWEEN_EPOCHS:
            return None
        return _summarize(self._loop.ended_epoch, self._loop.last_epoch)

    def _load_last_epoch(self, summary: State) -> None:
        self._loop.ended_epoch = self._epoch_from(summary, Stage.TRAINING)
        self._loop.last_epoch = self._loop.ended_epoch.result()

    def _epoch_from(self, summary: State, stage: Stage) -> Epoch:
        epoch = Epoch(self._context, StageMetrics(stage, self._context.module))
        epoch.load_state_dict(summary["epoch"])
        epoch.metrics.epoch_values |= summary["metrics"]
        return epoch


def _summarize(epoch: Epoch | None, result: EpochResult[Any] | None) -> State | None:
    """An ended epoch's scalar outputs and its metrics."""
    if epoch is None or result is None:
        return None
    return {"epoch": epoch.state_dict(scalars_only=True) | {"hiddens": {}}, "metrics": dict(result.metrics)}


def _with_seed(saved: State, seed: int) -> State:
    """The entries that a new seed changes. It is mixed with the saved RNG state, so ranks still differ."""
    rng_and_flags = saved["rng_and_flags"]
    own_seed = rng.derive_seed(rng_and_flags["rng"]["torch"], seed)
    with rng.preserved():
        rng.seed_host(own_seed)
        for gpu in initialized_gpus():
            gpu.manual_seed(own_seed)
        return {
            "rng_and_flags": rng_and_flags | {"rng": rng.capture()},
            "fit_state": saved["fit_state"] | {"shuffle_seed": seed},
        }


def _without_start_flags(saved: SavedRNGAndFlags) -> State:
    """Leave out what the parent's `on_train_start` froze or thawed, so that a fork's own hook decides."""
    later_flags = saved["flags"].items() - saved["start_flags"].items()
    return {**saved, "flags": dict(later_flags), "start_flags": {}}
