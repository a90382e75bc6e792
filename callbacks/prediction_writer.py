"""Write predictions as they come."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch

from treadle.core.callback import Callback
from treadle.results.export import on_host, plain_data
from treadle.state import TrainerFn
from treadle.utils import files, nested
from treadle.utils.errors import bad_input

if TYPE_CHECKING:
    from treadle import Module, Trainer

_FILE_NAME = re.compile(r"loader(\d+)-batch(\d+)-rank(\d+)\.pt")


class WriteInterval(StrEnum):
    """When a prediction writer writes."""

    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        """Whether `write_on_batch_end` is called."""
        return self is not WriteInterval.EPOCH

    @property
    def on_epoch(self) -> bool:
        """Whether `write_on_epoch_end` is called."""
        return self is not WriteInterval.BATCH


class BasePredictionWriter(Callback):
    """The base class of prediction writers. Each process receives its own predictions.

    Args:
        write_interval: Call `write_on_batch_end` (`"batch"`), `write_on_epoch_end` (`"epoch"`, which
            holds all predictions in memory until then), or both.
    """

    def __init__(self, write_interval: Literal["batch", "epoch", "batch_and_epoch"] = "batch") -> None:
        if write_interval not in ("batch", "epoch", "batch_and_epoch"):
            raise ValueError(
                f"{type(self).__name__} expected write_interval='batch', 'epoch' or 'batch_and_epoch', "
                f"received {write_interval!r}."
            )
        self.interval = WriteInterval(write_interval)
        self._has_skipped = self._is_in_batch = False
        self._kept: defaultdict[int, list[tuple[Any, Sequence[int] | None]]] = defaultdict(list)

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Write what `predict_step` returned. `batch_indices` are its samples' indices in the dataset."""
        raise NotImplementedError(f"{type(self).__name__} does not define write_on_batch_end.")

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: Module, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Write all batches. `batch_indices` has a list per loader, as `predictions` does for several."""
        raise NotImplementedError(f"{type(self).__name__} does not define write_on_epoch_end.")

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Refuse, before the work is done, a writer that could not write it."""
        self._kept.clear()
        self._has_skipped = self._is_in_batch = False
        for interval in self.interval.split("_and_"):
            name = f"write_on_{interval}_end"
            if not self._replaces(name) and not self._replaces(f"on_predict_{interval}_end"):
                raise TypeError(f"{type(self).__name__} needs {name} for write_interval='{self.interval}'.")

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Note a batch that a subclass kept from `on_predict_batch_end`, and fail early if that matters."""
        self._has_skipped |= self._is_in_batch
        if self._has_skipped and not self._replaces("on_predict_epoch_end"):
            self._check_all_kept()
        self._is_in_batch = True

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Write the batch, or keep it for the epoch's end."""
        indices, self._is_in_batch = trainer.last_batch_indices, False
        if self.interval != "epoch":
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)
        if self.interval != "batch":
            self._kept[dataloader_idx].append((nested.map_tensors(outputs, on_host), indices))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Write what was kept."""
        if self.interval == "batch":
            return
        self._check_all_kept()
        loaders = [self._kept.pop(index, []) for index in range(len(trainer.num_predict_batches))]
        predictions = [[output for output, _ in kept] for kept in loaders]
        indices = [
            [indices_of_batch for _, indices_of_batch in kept if indices_of_batch is not None]
            for kept in loaders
        ]
        self.write_on_epoch_end(
            trainer, pl_module, predictions[0] if len(loaders) == 1 else predictions, indices
        )

    def _replaces(self, name: str) -> bool:
        """Whether a subclass or the instance has its own version of this method."""
        method = getattr(self, name)
        return getattr(method, "__func__", method) is not getattr(BasePredictionWriter, name)

    def _check_all_kept(self) -> None:
        has_skipped = self._has_skipped or self._is_in_batch
        if has_skipped and self.interval != "batch" and self._replaces("on_predict_batch_end"):
            raise RuntimeError(
                f"{type(self).__name__}.on_predict_batch_end did not call super(), which collects the "
                "predictions for write_on_epoch_end. Call super().on_predict_batch_end for every batch."
            )


class PredictionWriter(BasePredictionWriter):
    """Writes one file for each batch. With `predict(return_predictions=False)`, memory stays flat.

    A file is a dict of `prediction`, `indices` (in the dataset, or `None`), `batch_idx` and
    `dataloader_idx`. So that `torch.load(weights_only=True)` reads it, dataclasses and named tuples are
    stored as dicts, and numpy arrays as tensors.

    Args:
        output_dir: A folder or URL.
        overwrite: Delete the files of an earlier prediction there. Otherwise they are an error.
    """

    def __init__(self, output_dir: str | os.PathLike[str], overwrite: bool = False) -> None:
        super().__init__("batch")
        self.output_dir = files.resolve(output_dir)
        self.overwrite = overwrite

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """Make the folder, and see that it holds no other run's batches."""
        if stage != TrainerFn.PREDICTING:
            return
        files.make_folder(self.output_dir)
        earlier = _batch_files(self.output_dir)
        if earlier and not self.overwrite:
            raise bad_input(
                FileExistsError(
                    f"{self.output_dir} already holds {len(earlier)} batches of predictions. "
                    "Choose another folder, or pass PredictionWriter(overwrite=True)."
                )
            )
        # The ranks go one at a time, since they may or may not share the folder.
        for rank in range(trainer.world_size):
            trainer.strategy.barrier()
            if rank == trainer.global_rank:
                for path in _batch_files(self.output_dir):
                    files.remove(path)
        trainer.strategy.barrier()

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Write the batch's file, which appears whole or not at all."""
        if trainer.global_rank % trainer.strategy.communicator.tensor_size:  # Another rank writes this batch.
            return
        indices = None if batch_indices is None else list(batch_indices)
        record = plain_data({"prediction": prediction, "indices": indices})
        record |= {"batch_idx": batch_idx, "dataloader_idx": dataloader_idx}
        path = f"{self.output_dir}/loader{dataloader_idx}-batch{batch_idx:08d}-rank{trainer.global_rank}.pt"
        if files.is_url(path):
            files.write_atomically(partial(torch.save, record), [path])
            return
        # On a disk, `publish` would also wait for an fsync after each batch.
        with files.open_file(f"{path}.part", "wb") as file:
            torch.save(record, file)
        files.move(f"{path}.part", path)

    def read(self) -> Iterator[dict[str, Any]]:
        """The files' contents, one at a time, by loader, then batch, then process."""
        for path in _batch_files(self.output_dir):
            with files.open_file(path, "rb") as file:
                yield torch.load(file, weights_only=True)


def _batch_files(folder: str) -> list[str]:
    names = files.list_names(folder)
    order = {name: tuple(map(int, match.groups())) for name in names if (match := _FILE_NAME.fullmatch(name))}
    return [f"{folder}/{name}" for name in sorted(order, key=order.__getitem__)]
