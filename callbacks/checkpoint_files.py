"""The files of a `ModelCheckpoint`: their names, their ranking, and writing and deleting them."""

from __future__ import annotations

import itertools
import math
import os
import re
import string
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from treadle.checkpoint.storage.folder import CheckpointFolder, Ranking
from treadle.utils import files
from treadle.utils.messages import did_you_mean, notice, printable, warn

from .monitoring import MonitoringCallback, alias_of

if TYPE_CHECKING:
    from treadle import Trainer

_SECONDS_TO_WAIT_FOR_RANK_0 = 120


class CheckpointFiles(MonitoringCallback):
    """The base class of `ModelCheckpoint`: it names, ranks, writes and deletes the files.

    `ModelCheckpoint` adds when to save. The methods that have Lightning's names can be overridden as they are
    there.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ("_save_monitor_checkpoint", "_save_none_monitor_checkpoint", "_update_best_and_save"),
            "Override _save_topk_checkpoint, check_monitor_top_k or _save_checkpoint",
        ),
        **dict.fromkeys(
            ("_format_checkpoint_name", "_get_metric_interpolated_filepath_name"),
            "Override format_checkpoint_name",
        ),
        "_link_checkpoint": "last.ckpt is a hard link where it can be; override _save_last_checkpoint",
        "_find_last_checkpoints": "Pass the file's path as ckpt_path",
        **dict.fromkeys(
            ("_ModelCheckpoint__resolve_ckpt_dir", "_ModelCheckpoint__warn_if_dir_not_empty"),
            "Set or check self.dirpath in setup",
        ),
        **{
            f"_ModelCheckpoint__{name}": "Set or check the attributes in __init__"
            for name in ("init_ckpt_dir", "init_monitor_mode", "init_triggers", "validate_init_configuration")
        },
    }

    dirpath: str | None
    filename: str
    monitor: str | None
    verbose: bool
    save_last: bool | str | None
    save_top_k: int
    save_weights_only: bool
    save_frozen: bool
    auto_insert_metric_name: bool
    enable_version_counter: bool
    _enable_version_counter = alias_of("enable_version_counter")

    def __init__(self, ranking: Ranking) -> None:
        self.current_score: Tensor | None = None
        self._ranking = ranking
        self._folder: CheckpointFolder | None = None
        self._last_path = ""
        self._resumed: str | None = None  # The file that this fit started from, which is never deleted.
        self._unseen: set[str] = set()  # Files that rank 0 writes, and that this other rank has yet to see.

    @property
    def best_model_path(self) -> str:
        """The best named file, or the newest without a monitor; empty before the first.

        Reading this or any other path waits until that file has been written.
        """
        return self._once_written(self._ranking.best)

    @property
    def last_model_path(self) -> str:
        """This run's `last.ckpt`; empty before the first."""
        return self._once_written(self._last_path)

    @property
    def kth_best_model_path(self) -> str:
        """The file that the next better one will replace."""
        return self._once_written(self._ranking.worst)

    @property
    def best_k_models(self) -> dict[str, Tensor]:
        """The monitor's value for each file that is kept."""
        scores = self._ranking.scores if self.monitor else {}
        return {self._once_written(path): torch.tensor(score) for path, score in scores.items()}

    @property
    def best_model_score(self) -> Tensor | None:
        """The monitor's value for `best_model_path`."""
        best = self._ranking.best
        return torch.tensor(self._ranking.scores[best]) if self.monitor and best else None

    @property
    def kth_value(self) -> Tensor:
        """The monitor's value that a file must beat to be kept."""
        scores = [self._ranking.scores[path] for path in self._ranking.outgoing]
        return torch.tensor(scores[-1] if scores else self._ranking.sign * math.inf)

    def serves_run(self, run_id: str) -> bool:
        """Whether the paths above are that run's. One callback may be given to several Trainers in turn."""
        return self._folder is not None and self._folder.run_id == run_id

    def to_yaml(self, filepath: str | os.PathLike[str] | None = None) -> None:
        """Write `best_k_models` to a YAML file, by default `best_k_models.yaml` in `dirpath`."""
        import yaml

        scores = {path: score.item() for path, score in self.best_k_models.items()}
        path = files.resolve(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml"))
        with files.open_file(path, "wb") as file:
            yaml.safe_dump(scores, file, encoding="utf-8")

    # Names.

    def format_checkpoint_name(
        self,
        metrics: Mapping[str, Any],
        filename: str | None = None,
        ver: int | None = None,
        prefix: str | None = None,
    ) -> str:
        """The path that the template gives for these values. A name that is missing counts as 0."""
        text = ""
        for literal, name, spec, _ in string.Formatter().parse(filename or self.filename):
            text += literal
            if name is not None:
                label = name.replace("/", "_").replace("\\", "_") + self.CHECKPOINT_EQUALS_CHAR
                if self.auto_insert_metric_name:
                    text += label
                text += format(metrics.get(name, 0), spec or "")
        return os.path.join(self.dirpath or "", self._file_name(text, ver, prefix))

    def last_name(self, version: int | None = None) -> str:
        """`last.ckpt`, or with a version `last-v1.ckpt`, as this class's constants spell it."""
        return self._file_name(self.CHECKPOINT_NAME_LAST, version)

    def is_last_file(self, path: str) -> bool:
        """Whether a file has one of the names that `last_name` gives."""
        constants = (self.CHECKPOINT_NAME_LAST, self.CHECKPOINT_JOIN_CHAR, self.FILE_EXTENSION)
        stem, join, extension = map(re.escape, constants)
        return re.fullmatch(rf"{stem}({join}v\d+)?{extension}", os.path.basename(path)) is not None

    def file_exists(self, filepath: str, trainer: Trainer) -> bool:
        """Whether a name is taken, as rank 0 sees it. All processes must ask together."""
        is_taken = trainer.is_global_zero and self._claimed_folder.has_file(os.fspath(filepath))
        return trainer.strategy.broadcast(is_taken)

    def _file_name(self, stem: str, version: int | None, prefix: str | None = None) -> str:
        parts = [prefix, stem, None if version is None else f"v{version}"]
        return self.CHECKPOINT_JOIN_CHAR.join(filter(None, parts)) + self.FILE_EXTENSION

    def _free_name(self, trainer: Trainer, values: Mapping[str, Any], reusable: list[str]) -> str:
        """The path for a new file: the template's, with a version if a file that stays has that."""
        for _, name, *_ in string.Formatter().parse(self.filename):
            if name and name not in values and (hint := did_you_mean(name, values)):
                warn(
                    f"ModelCheckpoint's filename has {name!r}, which has not been logged "
                    f"and counts as 0.{hint}"
                )
        may_overwrite = not self.enable_version_counter and self._claimed_folder.may_overwrite
        for version in itertools.chain([None], itertools.count(self.STARTING_VERSION)):
            # Rank 0 decides, since the values in a name may differ between processes.
            path: str = trainer.strategy.broadcast(self.format_checkpoint_name(values, ver=version))
            if may_overwrite or path in reusable:
                break
            if path not in self._ranking.scores and not self.file_exists(path, trainer):
                break
        return path

    # Ranking.

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether a file with this value of the monitor would be kept."""
        return current is not None and self._ranking.would_keep(float(current))

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        """Only this run's own files are deleted, and never the one that it was resumed from."""
        return previous not in (current, self._resumed) and self._is_own(previous)

    def _is_own(self, path: str) -> bool:
        return path not in self._ranking.inherited and path.startswith(
            os.path.join(self._claimed_folder.path, "")
        )

    def _copy_inherited_best(self) -> None:
        """Keep the parent's best file in this run's folder, since the parent may go on and delete it."""
        best, folder = self._ranking.best, self._claimed_folder
        stem = os.path.basename(best).removesuffix(self.FILE_EXTENSION)
        versions = itertools.chain([None], itertools.count(self.STARTING_VERSION))
        paths = (os.path.join(folder.path, self._file_name(stem, version)) for version in versions)
        path = next(path for path in paths if not folder.has_file(path))
        folder.add_copy(best, path)
        self._ranking.rename(best, path)
        self._ranking.inherited.remove(best)

    def _add_to_ranking(self, trainer: Trainer, score: Tensor, values: Mapping[str, Any]) -> str | None:
        """Rank the present weights, and return their file's path if they are to be kept."""
        ranking = self._ranking
        if self.monitor and not self.check_monitor_top_k(trainer, score):
            self._say(trainer, f"{self.monitor} is {score:.5g}, not among the best {self.save_top_k}")
            return None
        outgoing = ranking.outgoing
        path = self._free_name(trainer, values, [*filter(self._is_own, outgoing), *ranking.retired])
        if self.monitor and path not in outgoing and ranking.holds_better(path, float(score)):
            self._say(trainer, f"{self.monitor} is {score:.5g}, and {path} holds a better model")
            return None
        ranking.add(path, float(score))
        ranking.retired = [old for old in outgoing if self._should_remove_checkpoint(trainer, old, path)]
        self.current_score = score if self.monitor else None
        self._say(trainer, f"saving {path}" + (f" ({self.monitor} is {score:.5g})" if self.monitor else ""))
        return path

    # Writing.

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        """Write one file, and return once it is there. `last.ckpt` is always whole."""
        is_last = filepath == self._claimed_folder.last_path
        self._saver(trainer)(filepath, self.save_weights_only and not is_last)
        self._after_write(trainer, [filepath], [])

    def _saver(self, trainer: Trainer) -> Callable[..., None]:
        return (
            trainer.save_checkpoint
            if self.save_frozen
            else partial(trainer.save_checkpoint, save_frozen=False)
        )

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        """Delete a file that has dropped out of the ranking."""
        if trainer.is_global_zero:
            self._claimed_folder.remove(filepath)

    def _write_in_background(self, trainer: Trainer, named: str | None) -> None:
        """Write the named file and `last.ckpt` from one copy of the state, then delete what they replace."""
        last = [] if self.save_last is False else [self._claimed_folder.last_path]
        paths = [named, *last] if named else last
        replaces = self._ranking.retired if named else []
        began, whole = time.monotonic(), paths
        if named and self.save_weights_only:
            self._saver(trainer)(named, True, replaces=[] if last else replaces, background=True)
            whole = last
        if whole:
            self._saver(trainer)(whole[0], copies=whole[1:], replaces=replaces, background=True)
        self._claimed_folder.stall_seconds = time.monotonic() - began
        self._unseen = set() if trainer.is_global_zero else self._unseen.difference(replaces).union(paths)
        self._after_write(trainer, paths, replaces)

    def _after_write(self, trainer: Trainer, written: list[str], removed: list[str]) -> None:
        folder = self._claimed_folder
        folder.record_write(written, removed)
        if folder.last_path in written:
            self._last_path = folder.last_path
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)

    def _once_written(self, path: str) -> str:
        """Return `path`, once a write to it that goes on in the background has ended."""
        if self._folder is not None:
            self._folder.wait_for(path)
        if path in self._unseen:
            self._unseen.remove(path)
            deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_RANK_0
            is_shared = files.exists(self._claimed_folder.path)  # Rank 0 may write to its own machine's disk.
            while is_shared and not files.exists(path) and time.monotonic() < deadline:
                time.sleep(0.05)
        return path

    def _say(self, trainer: Trainer, text: str) -> None:
        if self.verbose:
            notice(printable(f"Step {trainer.global_step}: {text}."))

    @property
    def _claimed_folder(self) -> CheckpointFolder:
        if self._folder is None:
            raise RuntimeError("ModelCheckpoint has no folder before on_fit_start. Save in a later hook.")
        return self._folder
