"""The same work written for each contender, and a way to time them side by side."""

import contextlib
import gc
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import lightning
import torch
from ignite.engine import Engine
from torch.utils.data import DataLoader, TensorDataset

import treadle


@dataclass
class Work:
    """`step(model, batch)` gives a loss, which Treadle and Lightning log under `logged` names."""

    model: Callable[[], torch.nn.Module]
    loader: DataLoader | list
    step: Callable
    optimizer: Callable = torch.optim.Adam
    epochs: int = 1
    logged: int = 1
    accumulate: int = 1
    output: Callable = lambda loss, batch: loss
    stage: str = "fit"
    device: str = "cpu"

    @property
    def steps(self):
        return self.epochs * len(self.loader)


def moved(batch, device):
    if isinstance(batch, dict):
        return {name: part.to(device) for name, part in batch.items()}
    return [part.to(device) for part in batch]


def by_hand(work, tuned=False):
    """The model, and a function that runs one batch. `tuned` asks Adam for its fused kernel."""
    model = work.model().to(work.device)
    options = {"fused": True} if tuned and work.optimizer is torch.optim.Adam else {}
    optimizer = work.optimizer(model.parameters(), lr=1e-3, **options)
    count = 0

    def train(batch):
        nonlocal count
        loss = work.step(model, batch if work.device == "cpu" else moved(batch, work.device))
        (loss if work.accumulate == 1 else loss / work.accumulate).backward()
        count += 1
        if count % work.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()

    def evaluate(batch):
        return work.step(model, batch if work.device == "cpu" else moved(batch, work.device))

    return train if work.stage == "fit" else evaluate


def plain(work, tuned=False):
    run, outputs = by_hand(work, tuned), []
    with torch.set_grad_enabled(work.stage == "fit"):
        for _ in range(work.epochs):
            for batch in indexed(work.loader) if tuned else work.loader:
                output = run(batch)
                if work.stage == "predict":
                    outputs.append(output.cpu())


def indexed(loader):
    """What someone who tunes by hand does with a TensorDataset."""
    if not isinstance(getattr(loader, "dataset", None), TensorDataset):
        return loader
    rows = torch.randperm(len(loader.dataset)).split(loader.batch_size)
    return ([tensor[chosen] for tensor in loader.dataset.tensors] for chosen in rows)


def ignite(work):
    run = by_hand(work)
    with torch.set_grad_enabled(work.stage == "fit"):
        Engine(lambda engine, batch: run(batch)).run(work.loader, max_epochs=work.epochs)


def with_trainer(base, trainer_class, work, **options):
    names = [f"value_{index}" for index in range(work.logged)]

    class Model(base):
        def __init__(self):
            super().__init__()
            self.model = work.model()

        def training_step(self, batch, batch_idx):
            loss = work.step(self.model, batch)
            for name in names:
                self.log(name, loss)
            return work.output(loss, batch)

        validation_step = training_step

        def predict_step(self, batch, batch_idx):
            return work.step(self.model, batch)

        def configure_optimizers(self):
            return work.optimizer(self.parameters(), lr=1e-3, **options)

    trainer = trainer_class(
        max_epochs=work.epochs, accumulate_grad_batches=work.accumulate, accelerator=work.device, devices=1
    )
    getattr(trainer, work.stage)(Model(), work.loader)


@dataclass
class Batches:
    """A list of batches that Lightning does not take for a list of loaders."""

    batches: list

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def with_lightning(work):
    loader = Batches(work.loader) if isinstance(work.loader, list) else work.loader
    with_trainer(lightning.LightningModule, lightning.Trainer, replace(work, loader=loader))


def without_fast_paths(work):
    """Treadle with the user's optimizer and collate function left as they are: what the loop alone saves."""
    loader = work.loader
    if isinstance(loader, DataLoader):
        loader = DataLoader(
            loader.dataset, loader.batch_size, True, collate_fn=lambda s: torch.utils.data.default_collate(s)
        )
    options = {"foreach": work.device != "cpu"} if work.optimizer is torch.optim.Adam else {}
    with_trainer(treadle.Module, treadle.Trainer, replace(work, loader=loader), **options)


CONTENDERS = {
    "Treadle": lambda work: with_trainer(treadle.Module, treadle.Trainer, work),
    "plain": plain,
    "Ignite": ignite,
    "Lightning": with_lightning,
    "plain, tuned": lambda work: plain(work, tuned=True),
    "Treadle, no fast paths": without_fast_paths,
}


@contextlib.contextmanager
def out_of_sight():
    """Run in a scratch folder, with all output going to a file, as it would in a batch job."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open(os.path.join(folder, "output"), "w") as output,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def race(runs, rounds):
    """Each run's seconds in each round. The runs take turns, so that noise falls on all alike."""
    seconds = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            torch.manual_seed(0)
            gc.collect()
            with out_of_sight():
                began = time.perf_counter()
                runs[name]()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                seconds[name].append(time.perf_counter() - began)
    return seconds


def speed_up(seconds, other, own="Treadle"):
    """The median over the rounds of how many times as fast `own` was."""
    return statistics.median(theirs / ours for theirs, ours in zip(seconds[other], seconds[own], strict=True))
