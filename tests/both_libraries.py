"""Runs the same user code under Lightning and under Treadle."""

import logging
import warnings
from types import SimpleNamespace

import lightning.pytorch as lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle.callbacks
import treadle.loggers

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def _library(package, module, datamodule, combined_loader):
    class Classifier(module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)
            )

        def forward(self, x):
            return self.net(x)

        def loss(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val", self.loss(batch))

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test", self.loss(batch))

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return SimpleNamespace(
        Module=module,
        DataModule=datamodule,
        Classifier=Classifier,
        CombinedLoader=combined_loader,
        Callback=package.Callback,
        callbacks=package.callbacks,
        loggers=package.loggers,
        Trainer=lambda **arguments: package.Trainer(**QUIET | arguments),
    )


LIGHTNING = _library(lightning, lightning.LightningModule, lightning.LightningDataModule, CombinedLoader)
TREADLE = _library(treadle, treadle.Module, treadle.DataModule, treadle.CombinedLoader)


def loader(samples=32, seed=0, shuffle=False):
    """Unshuffled, it has its own generator: Lightning lets a validation loader move training's streams."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 4, generator=generator)
    rows = TensorDataset(x, x[:, :3].argmax(1))
    return DataLoader(rows, batch_size=8, shuffle=shuffle, generator=None if shuffle else generator)


def under_both(script):
    """What `script(library)` returns under Lightning, and under Treadle."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = script(LIGHTNING)
    torch.manual_seed(0)
    return theirs, script(TREADLE)


def outcome(trainer, model, **more):
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"weights": dict(model.state_dict()), "metrics": metrics, "epoch": trainer.current_epoch, **more}


def assert_alike(script, rounding=0.0, apart=()):
    """Weights are equal bit for bit, and metrics up to Lightning's float32 sums. Returns Treadle's.

    `apart` names the entries and metrics that differ on purpose, as docs/porting.md explains.
    """
    theirs, ours = under_both(script)
    for name in apart:
        for result in (theirs, ours):
            del (result if name in result else result["metrics"])[name]
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=rounding, atol=rounding)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=max(1e-6, rounding)), (
        ours["metrics"],
        theirs["metrics"],
    )
    for key in ours.keys() - {"weights", "metrics"}:
        assert ours[key] == theirs[key], f"{key}: {ours[key]} under Treadle, {theirs[key]} under Lightning"
    return ours
