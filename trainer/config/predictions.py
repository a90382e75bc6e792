"""The file that `treadle predict` writes."""

import os
from functools import partial

import torch

from treadle.callbacks.prediction_writer import plain_data

from ..results import EpochResult
from ..trainer import Trainer
from ..utils import files
from ..utils.atomic import publish
from ..utils.messages import notice, printable
from .record import numbered_paths
from .tree import Location


def check_output(path: str, where: Location) -> None:
    """Refuse now, not after all the work, a path that cannot be written."""
    path = files.resolve(path)
    if os.path.isdir(path):
        raise where.error(f"Expected a file, but {path} is a folder.")
    if not files.is_url(path):
        folder = os.path.dirname(path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise where.error(f"Cannot write into {folder}.")


def write_predictions(result: EpochResult, output: str | None, trainer: Trainer) -> None:
    """Write each batch's output in a list; with several loaders, a list for each."""
    loaders = [
        [plain_data(step.output) for step in result.select(dataloader_idx=index)]
        for index in range(len(trainer.num_predict_batches))
    ]
    unused = (path for path in numbered_paths(trainer.log_dir, "predictions.pt") if not files.exists(path))
    path = next(unused) if output is None else files.resolve(output)
    publish(partial(torch.save, loaders[0] if len(loaders) == 1 else loaders), [path])
    notice(f"Wrote the predictions to {printable(path)}")
