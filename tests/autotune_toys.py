"""Lets a test decide which of autotune's candidates is the fastest, so that no test depends on a clock."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle.autotune import autotuner, search
from treadle.autotune.trial import Trial


@contextmanager
def fastest_with(**settings):
    """Trials run for real, but each of these settings halves their reported time. Yields those tried."""
    run, tried = Trial.run, []

    def run_with_set_time(trial, module):
        tried.append(trial._tuning)
        matches = sum(getattr(trial._tuning, name) == value for name, value in settings.items())
        return replace(run(trial, module), seconds=100 / 2**matches)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Trial, "run", run_with_set_time))
        stack.enter_context(mock.patch.multiple(autotuner, _SHARE_OF_THE_RUN=1e9, _WARM_UP_SECONDS=0))
        least_wait = 0 if "workers" in settings else 1e9
        constants = {
            "_SECONDS_PER_ROUND": 1e-9,
            "_SLOW_DATA_SHARE": 0,
            "_SLOW_DATA_SECONDS": least_wait,
            "_MIN_WORKER_LIMIT": 2,
            "_BUSY_SECONDS_PER_THREAD": 1e9,
            "_LAUNCH_BOUND_SECONDS": 1e9,
            "_COMPILE_SECONDS": 0 if "compile" in settings else 1e9,
            "_cores": lambda: 1,
        }
        stack.enter_context(mock.patch.multiple(search, **constants))
        yield tried


class Images(Dataset):
    def __init__(self, samples=48, noise=0.0):
        generator = torch.Generator().manual_seed(0)
        self.images, self.noise = torch.randn(samples, 3, 6, 6, generator=generator), noise

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        shift = self.noise and self.noise * (random.random() + torch.rand(()))
        return self.images[index] + shift, index


def images(dataset=None, **options):
    return DataLoader(dataset or Images(), 4, **{"shuffle": True} | options)


class ConvNet(treadle.Module):
    """It has dropout on images and a `view`, both of which depend on the layout."""

    def __init__(self):
        super().__init__()
        treadle.seed_everything(0, verbose=False)
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 4, 1)
        )
        self.head = nn.Linear(64, 3)
        self.seen, self.layouts = [], []

    def loss(self, batch):
        features = self.features(batch[0])
        self.layouts.append((self.training, not features.is_contiguous()))
        return nn.functional.cross_entropy(self.head(features.view(len(features), -1)), batch[1] % 3)

    def training_step(self, batch, batch_idx):
        self.seen += batch[1].tolist()
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
