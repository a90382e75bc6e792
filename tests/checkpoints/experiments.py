"""A small experiment with a few settings, for tests of many runs in one folder."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle

POINTS = torch.linspace(-1, 1, 24).reshape(12, 2)


class Fit(treadle.Module):
    """It validates best in epoch 1. `momentum` is an optimizer's setting that is no hyperparameter."""

    def __init__(self, target=1.0, activation=nn.Tanh, lr=0.1, momentum=0.5, num_workers=0):
        super().__init__()
        self.save_hyperparameters(ignore="momentum")
        self.momentum = momentum
        self.net = nn.Sequential(nn.Linear(2, 3), activation(), nn.Dropout(0.2), nn.Linear(3, 1))

    def train_dataloader(self):
        return DataLoader(POINTS, 4, shuffle=True)

    def val_dataloader(self):
        return [POINTS]

    test_dataloader = val_dataloader

    def training_step(self, batch):
        loss = (self.net(batch) - self.hparams.target).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val", abs(self.current_epoch - 1.0))

    def test_step(self, batch):
        self.log("test", self.net(batch).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, self.momentum)


def make_trainer(root=".", **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return treadle.Trainer(default_root_dir=root, **quiet | {"max_epochs": 2, "devices": 1} | options)


def build(seed=0, **settings):
    treadle.seed_everything(seed, verbose=False)
    return Fit(**settings)


def weights(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
