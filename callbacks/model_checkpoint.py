"""The callback that decides when checkpoints are written."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from treadle.checkpoint.storage.folder import CheckpointFolder, Ranking, RunStart
from treadle.core.callback import called_by_overrides
from treadle.core.hooks import overrides
from treadle.settings import check_flag
from treadle.state import StopReason, TrainerFn
from treadle.utils import files
from treadle.utils.errors import bad_input
from treadle.utils.messages import notice, printable, warn

from .checkpoint_files import CheckpointFiles
from .finite import FiniteCheck
from .monitoring import acts_at_epoch_end, alias_of

if TYPE_CHECKING:
    from treadle import Module, Trainer

_LIMITS = (StopReason.MAX_STEPS, StopReason.MAX_TIME, StopReason.EARLY_STOPPED)
_TRIGGER_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_SAVING_METHODS = ("_save_topk_checkpoint", "_save_last_checkpoint", "_save_checkpoint", "_remove_checkpoint")
_AGE_CHECKS_PER_INTERVAL = 100  # So that most updates pay for one comparison only.
_TRAINING_PER_STALL = 10  # Saves by the clock take at most a tenth of the time, however slow they are.


class ModelCheckpoint(CheckpointFiles):
    """Saves the run as it goes: the best files by a logged value, and `last.ckpt` to resume from.

    Args:
        dirpath: A folder or fsspec URL. By default `checkpoints` in the run's log folder.
        filename: A template over `epoch`, `step` and logged names, such as `"{epoch}-{val/loss:.2f}"`.
        monitor: The logged name that ranks the files. Without it, the newest is the best.
        verbose: Print a line for each decision.
        save_last: `last.ckpt` is written at every save and when `fit` stops, unless this is `False`.
            It is a hard link where it can be, so `"link"` means the same as `True`.
        save_top_k: How many named files to keep; -1 keeps all.
        save_on_exception: Write a named file when an exception ends `fit`.
        save_weights_only: Leave the training state out of the named files. `last.ckpt` stays whole.
        mode: Whether the monitor's `"min"` or `"max"` is best.
        auto_insert_metric_name: Turn `{epoch}` into `epoch=3`, not `3`.
        every_n_train_steps: Save whenever `global_step` is a multiple of this.
        train_time_interval: Save after the first update that ends this long after the last such save.
        every_n_epochs: Save in every n-th epoch. With no trigger given, it is 1.
        save_on_train_epoch_end: Save at the end of the training epoch (`True`) or of each validation
            (`False`). By default the latter, unless validation runs once in every epoch or never.
        enable_version_counter: Add `-v1`, `-v2` and so on to a name, rather than overwrite a file.
        save_last_interval: Also write `last.ckpt` before it is this much training old, whatever the
            trigger. `None` writes it only with the other saves and at a stop.
        save_frozen: `False` leaves the weights that never trained out of all files, as suits LoRA. A load
            then takes them from the module that you build, and checks that they are the same.

    Example:
        >>> best_three = ModelCheckpoint(monitor="val/loss", save_top_k=3)
    """

    _every_n_train_steps = alias_of("every_n_train_steps")
    _every_n_epochs = alias_of("every_n_epochs")
    _train_time_interval = alias_of("train_time_interval")
    _save_on_train_epoch_end = alias_of("save_on_train_epoch_end")

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: Literal["min", "max"] = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        save_last_interval: timedelta | None = timedelta(minutes=10),
        save_frozen: bool = True,
    ) -> None:
        # Without a monitor, a file's score is its step.
        super().__init__(Ranking(save_top_k, 1 if monitor and mode == "min" else -1))
        untriggered = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self.dirpath = None if dirpath is None else files.resolve(dirpath)
        self.filename = filename or "{epoch}" + self.CHECKPOINT_JOIN_CHAR + "{step}"
        self.monitor = monitor
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        self.mode = mode
        self.auto_insert_metric_name = auto_insert_metric_name
        self.every_n_train_steps = every_n_train_steps or 0
        self.train_time_interval = train_time_interval
        self.every_n_epochs = 1 if untriggered else every_n_epochs or 0
        self.save_on_train_epoch_end = save_on_train_epoch_end
        self.enable_version_counter = enable_version_counter
        self.save_last_interval = save_last_interval
        self.save_frozen = save_frozen
        self._check_arguments()

        self._given_dirpath = self._chosen_dirpath = self.dirpath
        self._last_global_step_saved = 0  # The step of the latest candidate for a named file.
        self._used_version: int | None = None  # Of the monitor's last value that was used up.
        self._due_epoch: int | None = None  # The epoch of a save that waits for the next save point.
        self._awaits_value = False  # A save fell due while the monitor had no fresh value.
        self._loaded_from: str | None = None  # The dirpath in a state that was just loaded.
        self._finite = FiniteCheck()
        self._is_batch_end_overridden = False
        self._timed_save_at = 0.0  # When `train_time_interval` last called for a save.
        self._updated_at: float | None = None  # When the latest update ended.
        self._next_age_check = 0.0

    @property
    def given_dirpath(self) -> str | None:
        """The folder that the user chose, as an argument or by assignment. `dirpath` is the one in use."""
        given = self._given_dirpath if self.dirpath == self._chosen_dirpath else self.dirpath
        return None if given is None else files.resolve(given)

    @property
    def state_key(self) -> str:
        """Lightning's key, which tells several of these callbacks apart."""
        names = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")
        return f"{type(self).__qualname__}{ {name: getattr(self, name) for name in names} }"

    def state_dict(self) -> dict[str, Any]:
        """The ranking, and any save that is due."""
        ranking = self._ranking
        return {
            "dirpath": None if self.dirpath is None else os.fspath(self.dirpath),
            "best_model_path": ranking.best,
            "best_model_score": ranking.scores.get(ranking.best) if self.monitor else None,
            "best_k_models": dict(ranking.scores),
            "retired": list(ranking.retired),
            "inherited": list(ranking.inherited),
            "ancestors": list(ranking.ancestors),
            "schedule": (
                self._last_global_step_saved,
                self._used_version,
                self._due_epoch,
                self._awaits_value,
            ),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict`, or Lightning's, returned."""
        scores = state_dict["best_k_models"] or {state_dict["best_model_path"]: 0.0}
        self._ranking.scores = {path: float(score) for path, score in scores.items() if path}
        self._ranking.retired = list(state_dict.get("retired", ()))
        self._ranking.inherited = list(state_dict.get("inherited", ()))
        self._ranking.ancestors = list(state_dict.get("ancestors", ()))
        self._loaded_from = state_dict["dirpath"]
        if "schedule" in state_dict:
            self._last_global_step_saved, self._used_version, self._due_epoch, self._awaits_value = (
                state_dict["schedule"]
            )

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Set `dirpath` to the folder that the run expects to use. `begin_fit` makes the final choice."""
        if stage != "fit" or trainer.fast_dev_run:
            return
        if self.save_on_exception and trainer.world_size > 1:
            raise bad_input(
                ValueError(
                    "save_on_exception needs a single process: the others cannot join a save that one "
                    "starts alone. Use every_n_train_steps or train_time_interval."
                )
            )
        default = files.resolve(os.path.join(trainer.log_dir, "checkpoints"))
        self._choose_dirpath(trainer.strategy.broadcast(self.given_dirpath or default))
        self._folder, self._finite = None, FiniteCheck()
        self._finite.excuse(pl_module, only_buffers=True)  # As built, before a checkpoint is loaded.

    def begin_fit(
        self, trainer: Trainer, pl_module: Module, folder: CheckpointFolder, start: RunStart
    ) -> None:
        """Called by the Trainer before `on_fit_start`, with the folder that it has locked for this run.

        On a resume, this adapts the loaded ranking to that folder and to whether the run is a fork.
        """
        self._folder = folder
        self._resumed = files.resolve(trainer.ckpt_path) if trainer.ckpt_path else None
        self._choose_dirpath(folder.path)
        if trainer.is_global_zero and self._resumed:
            self._ranking.update_for_resume(start, self._loaded_from or "", folder, self._resumed)
            if self.monitor and self._ranking.best in self._ranking.inherited:
                self._copy_inherited_best()
        self._ranking = trainer.strategy.broadcast(self._ranking)
        has_last = (
            start is RunStart.CONTINUED and self.save_last is not False and folder.has_file(folder.last_path)
        )
        self._last_path = trainer.strategy.broadcast(folder.last_path if has_last else "")
        self._is_batch_end_overridden = overrides(self, "on_train_batch_end")
        self._timed_save_at = self._next_age_check = time.monotonic()
        self._updated_at = None
        self._finite.excuse(pl_module)

    def adopt(self, folder: str | None, last_path: str) -> None:
        """Called in a notebook's process with the folder and last file of the ranks that it forked."""
        self._last_path = last_path
        if folder is not None:
            self._choose_dirpath(folder)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Make up for a save that was due when the run stopped."""
        self._timed_save_at = time.monotonic()
        if self._due_epoch is not None:
            trainer.request_save_point()

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Ask for a save if the step or the clock calls for one."""
        if self._folder is None:
            return
        now = time.monotonic()
        if self._updated_at is None:
            self._finite.excuse(pl_module, only_masks=True)  # A start hook or the first step may set a mask.
        elif (next_update_ends := 2 * now - self._updated_at) >= self._next_age_check:
            self._check_age_of_last(trainer, next_update_ends)
        self._updated_at = now
        if self._is_batch_end_overridden:
            return
        if self.every_n_train_steps and trainer.global_step % self.every_n_train_steps == 0:
            self._request(trainer)
        elif self.train_time_interval is not None and trainer.is_global_zero and self._time_is_up():
            trainer.request_save_point()

    @called_by_overrides
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Save if the step or the clock calls for it. Several processes do so after the batch."""
        step, every = trainer.global_step, self.every_n_train_steps
        is_timed = trainer.is_global_zero and self._time_is_up()
        if is_timed:
            self._timed_save_at = time.monotonic()
        if is_timed or (every and step % every == 0 and step != self._last_global_step_saved):
            self._request(trainer, at_once=trainer.world_size == 1)  # A rank with no batch skips this hook.

    def _on_final_metrics(self, trainer: Trainer, after_validation: bool, is_in_override: bool) -> None:
        """Ask for a save if this validation or epoch calls for one."""
        is_fresh = self.monitor is not None and self._fresh_score(trainer) is not None
        is_its_moment = after_validation != self._should_save_on_train_epoch_end(trainer)
        monitors_training = is_fresh and not after_validation and self.save_on_train_epoch_end is None
        if self._awaits_value and is_fresh:
            self._request(trainer, is_in_override)
        elif not self._is_saving_epoch(trainer):
            self._mark_score_used(trainer)
        elif is_its_moment or monitors_training:
            self._request(trainer, is_in_override)

    def on_save_point(self, trainer: Trainer, pl_module: Module) -> None:
        """Write the named file and `last.ckpt`, if either is due or the run is stopping."""
        if self._folder is None:
            return
        is_timed = trainer.is_global_zero and not self._is_batch_end_overridden and self._time_is_up()
        if is_timed or self._saves_at_limit(trainer):
            self._due_epoch = trainer.current_epoch
        # Only rank 0 looks at the clock, so the ranks pool what each of them finds due.
        by_rank = trainer.strategy.gather_objects((self._due_epoch, self._folder.is_last_due))
        epoch = next((epoch for epoch, _ in by_rank if epoch is not None), None)
        is_last_due = any(is_due for _, is_due in by_rank) or trainer.stop_reason is not None
        self._due_epoch, self._folder.is_last_due = None, False
        if is_timed:
            self._timed_save_at = time.monotonic()
        if epoch is not None or is_last_due:
            self._save(trainer, epoch)
            self._folder.last_written_at = time.monotonic()  # A save that was refused waits as long again.

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """With `save_on_exception`, write one more file. It is not ranked, and replaces no other."""
        if self._should_save_on_exception(trainer):
            path = self._free_name(trainer, trainer.callback_metrics | _counters(trainer), reusable=[])
            self._save_checkpoint(trainer, path)
            notice(f"Saved {printable(path)} after {type(exception).__name__}.")

    def _should_save_on_exception(self, trainer: Trainer) -> bool:
        has_news = self._folder is not None and trainer.global_step > self._last_global_step_saved
        return self.save_on_exception and has_news and not self._should_skip_saving_checkpoint(trainer)

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        return trainer.fast_dev_run or trainer.state.fn is not TrainerFn.FITTING or trainer.sanity_checking

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        return acts_at_epoch_end(trainer, self.save_on_train_epoch_end)

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Tensor]:
        """The values for the file's name. The monitor is among them only if it measured these weights."""
        values = trainer.callback_metrics
        if self.monitor is not None:
            values.pop(self.monitor, None)
            if (score := self._fresh_score(trainer)) is not None:
                values[self.monitor] = torch.tensor(score, dtype=_dtype_of(score), device="cpu")
        return values | _counters(trainer)

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """Rank the present weights, write their file if it is to be kept, and delete what that replaces."""
        if self._is_healthy(trainer) and (path := self._rank(trainer, monitor_candidates)):
            self._save_checkpoint(trainer, path)
            for old in self._ranking.retired:
                self._remove_checkpoint(trainer, old)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        """Write `last.ckpt`."""
        if self.save_last is not False and self._is_healthy(trainer):
            self._save_checkpoint(trainer, self._claimed_folder.last_path)

    def _request(self, trainer: Trainer, at_once: bool = False) -> None:
        """Have a named file saved: at the next save point, or now for an override that may then use it."""
        if not at_once:
            self._due_epoch = trainer.current_epoch
        elif not self._should_skip_saving_checkpoint(trainer):
            self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
            self._claimed_folder.is_last_due = True  # A resume is exact only from a save point.
            if trainer.stop_reason is not None:  # The run's last save point is over.
                self._save(trainer, None)
        trainer.request_save_point()

    def _save(self, trainer: Trainer, epoch: int | None) -> None:
        """Write `last.ckpt`, and a named file if one fell due in an `epoch`."""
        if self._should_skip_saving_checkpoint(trainer):
            return
        values = self._monitor_candidates(trainer)
        if epoch is not None:
            values["epoch"] = torch.tensor(epoch, device="cpu")  # A resume may have gone on to the next.
        if any(map(self._is_overridden, _SAVING_METHODS)):
            if epoch is not None:
                self._save_topk_checkpoint(trainer, values)
            self._save_last_checkpoint(trainer, values)
        elif self._is_healthy(trainer):
            self._write_in_background(trainer, None if epoch is None else self._rank(trainer, values))

    def _rank(self, trainer: Trainer, values: Mapping[str, Tensor]) -> str | None:
        """The path for the present weights, if they are new, have been scored and are to be kept."""
        if self.save_top_k == 0 or trainer.global_step == self._last_global_step_saved:
            return None
        score = values.get(self.monitor or "step")
        self._awaits_value = score is None and not self.every_n_epochs
        if score is None:
            trainer.monitor(str(self.monitor))  # An error, if that name can no longer be logged.
            return None
        self._mark_score_used(trainer)
        self._last_global_step_saved = trainer.global_step
        return self._add_to_ranking(trainer, torch.as_tensor(score), values)

    def _is_healthy(self, trainer: Trainer) -> bool:
        """Whether no process's weights are spoilt. It warns if some are."""
        found = trainer.strategy.gather_objects(self._finite.spoilt(trainer.module))
        spoilt = [name for names in found for name in names]
        if spoilt and trainer.is_global_zero:
            warn(
                f"No checkpoint was written at step {trainer.global_step}, since {spoilt[0]} was finite "
                "and no longer is. The earlier checkpoints stay."
            )
        return not spoilt

    def _check_age_of_last(self, trainer: Trainer, next_update_ends: float) -> None:
        """Ask for `last.ckpt` now, if a save after the next check would be too late for its interval."""
        folder = self._claimed_folder
        if self.save_last_interval is None or self.save_last is False or folder.writer is None:
            self._next_age_check = math.inf
            return
        interval = self.save_last_interval.total_seconds()
        self._next_age_check = next_update_ends + interval / _AGE_CHECKS_PER_INTERVAL
        age = self._next_age_check - folder.last_written_at
        is_stale = age + folder.writer.seconds_of_last_save >= interval
        is_affordable = age >= _TRAINING_PER_STALL * folder.stall_seconds
        if is_stale and is_affordable and not folder.is_being_written(folder.last_path):
            folder.is_last_due = True
            trainer.request_save_point()

    def _saves_at_limit(self, trainer: Trainer) -> bool:
        """A run that a limit stops within an epoch gets a named file too, unless a subclass decides that."""
        if trainer.stop_reason not in _LIMITS or self._due_epoch is not None or self.monitor is not None:
            return False
        return self._is_saving_epoch(trainer) and not any(overrides(self, name) for name in _TRIGGER_HOOKS)

    def _time_is_up(self) -> bool:
        seconds = math.inf if self.train_time_interval is None else self.train_time_interval.total_seconds()
        return time.monotonic() - self._timed_save_at >= seconds

    def _is_saving_epoch(self, trainer: Trainer) -> bool:
        return self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _fresh_score(self, trainer: Trainer) -> float | None:
        """The monitor's value, unless it was measured on earlier weights."""
        if self.monitor in (None, "step", "epoch"):
            return trainer.current_epoch if self.monitor == "epoch" else trainer.global_step
        # An override of `_monitor_candidates` may compute a monitor that is never logged.
        reading = trainer.monitor(self.monitor, strict=not self._is_overridden("_monitor_candidates"))
        return None if reading is None or reading.version == self._used_version else reading.value

    def _mark_score_used(self, trainer: Trainer) -> None:
        if self.monitor is not None and (reading := trainer.monitor(self.monitor, strict=False)):
            self._used_version = reading.version

    def _choose_dirpath(self, folder: str) -> None:
        self._given_dirpath = self.given_dirpath
        self.dirpath = self._chosen_dirpath = folder

    def _is_overridden(self, name: str) -> bool:
        """Whether a subclass, an assignment or a patch has replaced one of this class's methods."""
        method = getattr(self, name)
        return getattr(method, "__func__", method) is not _OWN_METHODS[name]

    def _check_arguments(self) -> None:
        triggers = [self.every_n_train_steps, self.every_n_epochs, self.train_time_interval is not None]
        check_flag("save_frozen", self.save_frozen)
        if self.mode not in ("min", "max"):
            raise ValueError(f"ModelCheckpoint's mode must be 'min' or 'max', not {self.mode!r}.")
        if self.save_last not in (None, True, False, "link"):
            raise ValueError(f"save_last must be True, False or 'link', not {self.save_last!r}.")
        for name, least in (("save_top_k", -1), ("every_n_train_steps", 0), ("every_n_epochs", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        for name in ("train_time_interval", "save_last_interval"):
            if not isinstance(value := getattr(self, name), timedelta | None):
                raise TypeError(f"{name} must be a timedelta, not {value!r}.")
        if sum(map(bool, triggers)) > 1:
            raise ValueError(
                "Give only one of every_n_train_steps, every_n_epochs and train_time_interval. "
                "For several triggers, use several ModelCheckpoints."
            )
        if self.monitor is None and self.save_top_k > 1:
            raise ValueError(
                f"save_top_k={self.save_top_k} needs a monitor to rank by. "
                "To keep the newest files, pass monitor='step', mode='max'."
            )
        try:
            is_last = os.path.basename(CheckpointFiles.format_checkpoint_name(self, {})) == self.last_name()
        except ValueError as error:
            raise ValueError(f"filename={self.filename!r} is not a valid template: {error}.") from error
        if is_last and self.save_last is not False:
            raise ValueError(
                f"{self.last_name()} is written anyway: choose another filename, or pass save_top_k=0."
            )
        if "{" in self.CHECKPOINT_NAME_LAST:
            raise ValueError(
                f"CHECKPOINT_NAME_LAST={self.CHECKPOINT_NAME_LAST!r} is a template, but a run has one such "
                "file, which each save replaces. Give it a fixed name."
            )


_OWN_METHODS = {name: getattr(ModelCheckpoint, name) for name in (*_SAVING_METHODS, "_monitor_candidates")}


def _counters(trainer: Trainer) -> dict[str, Tensor]:
    counts = {"epoch": trainer.current_epoch, "step": trainer.global_step}
    return {name: torch.tensor(count, device="cpu") for name, count in counts.items()}


def _dtype_of(number: float) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64
