"""The callback that decides when checkpoints are written, and which are kept."""

from __future__ import annotations

import itertools
import math
import os
import string
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from treadle.callback import Callback
from treadle.device import own_part
from treadle.notices import did_you_mean, notice, printable, warn
from treadle.state import StopReason
from treadle.storage import files
from treadle.storage.atomic import ensure_writable
from treadle.storage.ranking import Ranking
from treadle.storage.reading import LAST, is_later

from .cadence import is_turn

if TYPE_CHECKING:
    from treadle import Module, Trainer

_LIMITS = (StopReason.MAX_STEPS, StopReason.MAX_TIME, StopReason.EARLY_STOPPED)


class ModelCheckpoint(Callback):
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

    Example:
        >>> best_three = ModelCheckpoint(monitor="val/loss", save_top_k=3)
    """

    CHECKPOINT_EQUALS_CHAR = "="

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
    ) -> None:
        untriggered = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self.dirpath = None if dirpath is None else files.resolve(dirpath)
        self.filename = filename or "{epoch}-{step}"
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
        self._check_arguments()

        self.last_model_path = ""
        # Without a monitor, a file's score is its step.
        self._ranking = Ranking(save_top_k, 1 if monitor and mode == "min" else -1)
        self._last_step = math.inf  # The step at which this object last wrote `last.ckpt`.
        self._named_step = 0  # The step of the latest candidate for a named file.
        self._stamp: int | None = None  # The monitor's latest value that belongs to earlier weights.
        self._due: int | None = None  # The epoch of a save that waits for the next save point.
        self._awaits_value = False  # A save fell due while the monitor had no fresh value.
        self._loaded_from: str | None = None  # The dirpath in a state that was just loaded.
        self._clock = 0.0

    @property
    def best_model_path(self) -> str:
        """The best named file, or the newest without a monitor; empty before the first."""
        return self._ranking.best

    @property
    def best_k_models(self) -> dict[str, Tensor]:
        """The monitor's value for each file that is kept."""
        scores = self._ranking.scores if self.monitor else {}
        return {path: torch.tensor(score) for path, score in scores.items()}

    @property
    def best_model_score(self) -> Tensor | None:
        """The monitor's value for `best_model_path`."""
        return self.best_k_models.get(self.best_model_path)

    @property
    def kth_best_model_path(self) -> str:
        """The file that the next better one will replace."""
        return self._ranking.worst

    @property
    def state_key(self) -> str:
        """Lightning's key, which tells several of these callbacks apart."""
        names = ("monitor", "mode", "every_n_train_steps", "every_n_epochs", "train_time_interval")
        return f"{type(self).__qualname__}{ {name: getattr(self, name) for name in names} }"

    def state_dict(self) -> dict[str, Any]:
        """The ranking, and any save that is due."""
        return {
            "dirpath": self.dirpath,
            "best_model_path": self.best_model_path,
            "best_model_score": self._ranking.scores.get(self.best_model_path) if self.monitor else None,
            "best_k_models": dict(self._ranking.scores),
            "retired": self._ranking.retired,
            "schedule": (self._named_step, self._stamp, self._due, self._awaits_value),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict`, or Lightning's, returned."""
        scores = state_dict["best_k_models"] or {state_dict["best_model_path"]: 0.0}
        self._ranking.scores = {path: float(score) for path, score in scores.items() if path}
        self._ranking.retired = state_dict.get("retired", [])
        self._loaded_from = state_dict["dirpath"]
        if "schedule" in state_dict:
            self._named_step, self._stamp, self._due, self._awaits_value = state_dict["schedule"]

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None
    ) -> str:
        """The path that the template gives for these values. A name that is missing counts as 0."""
        text = ""
        for literal, name, spec, _ in string.Formatter().parse(filename or self.filename):
            text += literal
            if name is not None:
                label = name.replace("/", "_").replace("\\", "_") + self.CHECKPOINT_EQUALS_CHAR
                text += label * self.auto_insert_metric_name + format(metrics.get(name, 0), spec or "")
        return os.path.join(self.dirpath or "", f"{text}{'' if ver is None else f'-v{ver}'}.ckpt")

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Settle on the folder, and make sure that it can be written."""
        if stage != "fit" or trainer.fast_dev_run:
            return
        if self.save_on_exception and trainer.world_size > 1:
            raise ValueError(
                "save_on_exception needs a single process: the others cannot join a save that one "
                "starts alone. Use every_n_train_steps or train_time_interval."
            )
        folder = self.dirpath or files.resolve(os.path.join(trainer.log_dir, "checkpoints"))
        self.dirpath = trainer.strategy.broadcast(folder)
        if trainer.is_global_zero:
            ensure_writable(folder)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Take over the folder from the run that is resumed, or from another."""
        if trainer.fast_dev_run:
            return
        if trainer.is_global_zero:
            if self._loaded_from is not None and trainer.ckpt_path is not None:
                resumed = files.resolve(trainer.ckpt_path)
                self._ranking.follow(self._loaded_from, self._folder, resumed, trainer.continues_last)
            self._claim_last(trainer)
        self._ranking = trainer.strategy.broadcast(self._ranking)
        self._loaded_from, self._clock = None, time.monotonic()
        if trainer.global_step == 0:  # It may have served an earlier Trainer.
            self._named_step, self._stamp = 0, None
        if self._due is not None:
            trainer.request_save_point()

    def on_after_update(self, trainer: Trainer, pl_module: Module) -> None:
        """Ask for a save if the step or the clock calls for one."""
        if self.every_n_train_steps and trainer.global_step % self.every_n_train_steps == 0:
            self._request(trainer)
        elif self.train_time_interval is not None and trainer.is_global_zero and self._time_is_up():
            trainer.request_save_point()

    def on_monitor(self, trainer: Trainer, pl_module: Module) -> None:
        """Ask for a save if this validation or epoch calls for one."""
        fresh = self.monitor is not None and self._fresh_score(trainer) is not None
        if self._awaits_value and fresh:
            self._request(trainer)
        elif not self._is_saving_epoch(trainer):
            self._use_up_score(trainer)
        elif is_turn(trainer, self.save_on_train_epoch_end):
            self._request(trainer)
        elif fresh and not trainer.validating and self.save_on_train_epoch_end is None:
            self._request(trainer)  # The monitor is one of training's own values.

    def on_save_point(self, trainer: Trainer, pl_module: Module) -> None:
        """Write what is due."""
        if self.train_time_interval is not None and trainer.strategy.broadcast(self._time_is_up()):
            self._due, self._clock = trainer.current_epoch, time.monotonic()
        at_limit = trainer.stop_reason in _LIMITS
        if at_limit and self._due is None and self.monitor is None and self._is_saving_epoch(trainer):
            self._due = trainer.current_epoch
        epoch, self._due = self._due, None
        if trainer.fast_dev_run or (epoch is None and trainer.stop_reason is None):
            return
        if _has_finite_parameters(trainer, pl_module):
            self._write(trainer, None if epoch is None else self._admit(trainer, epoch))

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """Write the state as the exception found it, beside the good files and in place of none."""
        began = self._clock and trainer.state.fn == "fit" and trainer.global_step > self._named_step
        if self.save_on_exception and began:
            path = self._free_name(trainer, trainer.current_epoch, reusable=[])
            trainer.save_checkpoint(path, self.save_weights_only)
            notice(f"Saved {printable(path)} after {type(exception).__name__}.")

    def _check_arguments(self) -> None:
        triggers = [self.every_n_train_steps, self.every_n_epochs, self.train_time_interval is not None]
        if self.mode not in ("min", "max"):
            raise ValueError(f"ModelCheckpoint's mode must be 'min' or 'max', not {self.mode!r}.")
        if self.save_last not in (None, True, False, "link"):
            raise ValueError(f"save_last must be True, False or 'link', not {self.save_last!r}.")
        for name, least in (("save_top_k", -1), ("every_n_train_steps", 0), ("every_n_epochs", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if not isinstance(self.train_time_interval, timedelta | None):
            raise TypeError(f"train_time_interval must be a timedelta, not {self.train_time_interval!r}.")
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
            is_last = os.path.basename(self.format_checkpoint_name({})) == LAST
        except ValueError as error:
            raise ValueError(f"filename={self.filename!r} is not a valid template: {error}.") from error
        if is_last and self.save_last is not False:
            raise ValueError(f"{LAST} is written anyway: choose another filename, or pass save_top_k=0.")

    def _request(self, trainer: Trainer) -> None:
        self._due = trainer.current_epoch  # At an epoch's end, the save point lies in the next one.
        trainer.request_save_point()

    def _time_is_up(self) -> bool:
        interval = self.train_time_interval
        return interval is not None and time.monotonic() - self._clock >= interval.total_seconds()

    def _is_saving_epoch(self, trainer: Trainer) -> bool:
        return self.every_n_epochs > 0 and (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _fresh_score(self, trainer: Trainer, epoch: int = 0) -> float | None:
        """The monitor's value, unless it was measured on earlier weights."""
        if self.monitor in (None, "step", "epoch"):
            return epoch if self.monitor == "epoch" else trainer.global_step
        reading = trainer.monitor(self.monitor)
        return None if reading is None or reading.stamp == self._stamp else reading.value

    def _use_up_score(self, trainer: Trainer) -> None:
        if self.monitor is not None and (reading := trainer.monitor(self.monitor, strict=False)):
            self._stamp = reading.stamp

    def _admit(self, trainer: Trainer, epoch: int) -> str | None:
        """Rank the present weights, and return their file's path if they are to be kept."""
        if self.save_top_k == 0 or trainer.global_step == self._named_step:
            return None
        score = self._fresh_score(trainer, epoch)
        self._awaits_value = score is None and not self.every_n_epochs
        if score is None:
            return None
        self._use_up_score(trainer)
        self._named_step = trainer.global_step
        ranking = self._ranking
        if self.monitor and not ranking.admits(score):
            self._say(trainer, f"{self.monitor} is {score:.5g}, not among the best {self.save_top_k}")
            return None
        own = [path for path in ranking.outgoing if files.is_inside(path, self._folder)]
        path: str = trainer.strategy.broadcast(self._free_name(trainer, epoch, own + ranking.retired))
        resumed = trainer.ckpt_path and files.resolve(trainer.ckpt_path)
        ranking.add(path, score)
        ranking.retired = [old for old in own if old not in (path, resumed)]
        self._say(trainer, f"saving {path}" + (f" ({self.monitor} is {score:.5g})" if self.monitor else ""))
        return path

    def _free_name(self, trainer: Trainer, epoch: int, reusable: list[str]) -> str:
        values = {**trainer.callback_metrics, "epoch": epoch, "step": trainer.global_step}
        for _, name, *_ in string.Formatter().parse(self.filename):
            if name and name not in values and (hint := did_you_mean(name, values)):
                warn(
                    f"ModelCheckpoint's filename has {name!r}, which has not been logged "
                    f"and counts as 0.{hint}"
                )
        versions = itertools.chain([None], itertools.count(1))
        paths = (self.format_checkpoint_name(values, ver=version) for version in versions)
        if not self.enable_version_counter:
            return next(paths)
        kept = self._ranking.scores  # The newest of them may not be on disk yet.
        return next(path for path in paths if path in reusable or not (path in kept or files.exists(path)))

    def _write(self, trainer: Trainer, named: str | None) -> None:
        last = [] if self.save_last is False else [os.path.join(self._folder, LAST)]
        self.last_model_path, self._last_step = "".join(last), trainer.global_step
        paths = [named, *last] if named else last
        replaces = self._ranking.retired if named else []
        if named and self.save_weights_only:
            trainer.save_checkpoint(paths.pop(0), True, replaces=[] if last else replaces, background=True)
        if paths:
            trainer.save_checkpoint(paths[0], copies=paths[1:], replaces=replaces, background=True)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)

    def _claim_last(self, trainer: Trainer) -> None:
        """Set aside a `last.ckpt` that this run does not continue, rather than overwrite it."""
        last = os.path.join(self._folder, LAST)
        if self.save_last is False or not files.exists(last):
            return
        resumes_last = os.path.basename(trainer.ckpt_path or "") == LAST and (
            files.resolve(trainer.ckpt_path or "") == last
            or (self._loaded_from == self._folder and not is_later(last, trainer.global_step))
        )
        if resumes_last or (not trainer.ckpt_path and trainer.global_step >= self._last_step):
            self.last_model_path, self._last_step = last, trainer.global_step
        elif self.enable_version_counter:
            names = (self.format_checkpoint_name({}, "last", version) for version in itertools.count(1))
            aside = next(name for name in names if not files.exists(name))
            files.move(last, aside)
            notice(printable(f"This run does not continue {last}, which is now {os.path.basename(aside)}."))

    def _say(self, trainer: Trainer, text: str) -> None:
        if self.verbose:
            notice(printable(f"Step {trainer.global_step}: {text}."))

    @property
    def _folder(self) -> str:
        assert self.dirpath is not None, "setup settles it"
        return self.dirpath


@torch.no_grad()
def _has_finite_parameters(trainer: Trainer, module: Module) -> bool:
    """Whether every process's trainable parameters are finite. It warns if they are not."""
    shards = {
        name: own_part(parameter)
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
    }
    # A sum is the quickest pass over a tensor, but it can overflow, so it only picks the suspects.
    sums = [shard.sum() for shard in shards.values()]
    suspects = [
        name for name, total in zip(shards, sums, strict=True) if not math.isfinite(abs(total.item()))
    ]
    mine = [name for name in suspects if not shards[name].isfinite().all()]
    broken = [name for names in trainer.strategy.gather_objects(mine) for name in names]
    if broken and trainer.is_global_zero:
        warn(
            f"No checkpoint was written at step {trainer.global_step}, since the parameter {broken[0]} "
            "is not finite. The earlier checkpoints stay."
        )
    return not broken
