"""The runs whose folders lie beside this file, each as the last release of format 1 left it.

Never write them again. They were made by running this file with that release. All arithmetic is on
small binary fractions in float64, so it has no rounding and gives the same bits on every machine.
"""

import csv
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import treadle
from treadle.callbacks import EarlyStopping, ModelCheckpoint
from treadle.loggers import CSVLogger


def sample(index):
    return torch.tensor([index, torch.randint(8, ()), np.random.randint(8), random.randrange(8)]).double()


class Samples(Dataset):
    def __init__(self, size=16):
        self.size, self.rng = size, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(int(index)) + int(self.rng.integers(4))


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, random.sample(range(16), 16))


class CountingSampler:
    def __init__(self):
        self.order, self.epochs = list(range(16)), 0

    def __iter__(self):
        self.epochs += 1
        np.random.shuffle(self.order)
        yield from self.order[self.epochs :] + self.order[: self.epochs]


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Samples(), 4, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(Samples(), 4, shuffle=True),
    "workers": lambda: DataLoader(Samples(), 4, shuffle=True, num_workers=1),
    "sampler": lambda: DataLoader(Samples(), 4, sampler=CountingSampler()),
    "stream": lambda: DataLoader(Stream(), 4),
    "torchdata": torchdata,
    "list": lambda: [torch.full((4, 4), index).double() for index in range(4)],
    "combined": lambda: [DataLoader(Samples(), 4, shuffle=True), DataLoader(Samples(8), 4, shuffle=True)],
}

# By folder: the loader, the hook that stopped the run, at which of its calls, and the batches per update.
RUNS = {
    **{f"within_epoch_{loader}": (loader, "on_train_batch_end", 6, 1) for loader in LOADERS},
    "before_batch": ("shuffled", "on_train_batch_start", 7, 1),
    "within_accumulation": ("shuffled", "on_train_batch_end", 5, 2),
    "within_validation": ("shuffled", "on_validation_batch_end", 3, 1),
    "after_validation": ("shuffled", "on_validation_end", 2, 1),
    "between_epochs": ("sampler", "on_train_epoch_end", 2, 1),
}


class Sum(treadle.Module):
    def __init__(self, loader, rate=0.5, root=Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.float64))
        self.epochs = []

    def train_dataloader(self):
        return LOADERS[self.hparams.loader]()

    def val_dataloader(self):
        return DataLoader(Samples(4), 2, shuffle=True)

    def training_step(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        loss = (batch @ self.weight).mean() * torch.randint(1, 3, ())
        self.log("loss", loss, on_step=True, on_epoch=True)
        return {"loss": loss, "batch": batch}

    def validation_step(self, batch):
        self.log("val", (batch @ self.weight).mean())
        return batch

    def training_epoch_end(self, result):
        self.epochs.append(result.cat("batch").tolist())

    def validation_epoch_end(self, result):
        self.epochs.append(result.cat().tolist())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


def stopper(hook, call):
    calls = iter(range(1, 1000))

    def stop(self, trainer, *arguments):
        if not trainer.sanity_checking and next(calls) == call:
            trainer.terminate()

    return type("Stopper", (treadle.Callback,), {hook: stop})()


def fit(name, folder, stops=False, ckpt_path="last"):
    """Run in fresh objects, and return all that can be compared."""
    loader, hook, call, accumulate = RUNS[name]
    treadle.seed_everything(0, verbose=False)
    callbacks = [ModelCheckpoint(monitor="val", save_top_k=2), EarlyStopping("val", patience=9)]
    trainer = treadle.Trainer(
        default_root_dir=folder,
        logger=CSVLogger(folder),
        callbacks=[*callbacks, *[stopper(hook, call)] * stops],
        max_epochs=4,
        accumulate_grad_batches=accumulate,
        log_every_n_steps=1,
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    result = trainer.fit(module := Sum(loader), ckpt_path=ckpt_path)
    with open(Path(trainer.log_dir, "metrics.csv")) as file:
        points = [{key: text for key, text in row.items() if text} for row in csv.DictReader(file)]
    return {
        "weight": module.weight.tolist(),
        "epochs": module.epochs,
        "history": [dict(metrics) for metrics in result.history],
        "points": points,
        "files": sorted(path.name for path in Path(trainer.log_dir, "checkpoints").glob("*.ckpt")),
    }


if __name__ == "__main__":
    for name in RUNS:
        fit(name, Path(sys.argv[1], name), stops=True)
