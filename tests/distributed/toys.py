"""Small models, and the one-process loop that several ranks must equal."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import treadle

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def rank():
    return int(os.environ["RANK"])


def make_trainer(**arguments):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
    }
    return treadle.Trainer(**QUIET | defaults | arguments)


def samples(count, *shape):
    return torch.randn(count, *shape or (4,), generator=torch.Generator().manual_seed(count))


def loader(count, batch_size=3, **options):
    return DataLoader(samples(count), batch_size, **options)


class Own(IterableDataset):
    """Batches that only this rank has."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Net(treadle.Module):
    def __init__(self, middle=nn.Identity, width=5, seed=0, optimizer=torch.optim.SGD, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(4, width), middle(width), nn.Tanh(), nn.Linear(width, 2))
        self.scale = nn.Parameter(torch.ones(2))  # FSDP's default leaves it whole.
        self.make_optimizer = lambda parameters: optimizer(parameters, **{"lr": 0.1} | options)

    def forward(self, batch):
        return self.layers(batch) * self.scale

    def loss(self, batch):
        return (self(batch) - batch[..., :2]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def by_hand(model, batches, clip=None):
    optimizer = model.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        model.loss(batch).backward()
        if clip:
            clip(model.parameters())
        optimizer.step()
    return model


def weights(model):
    state = model.state_dict().items()
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).cpu().clone() for name, t in state}


def assert_same(model, expected, **tolerance):
    torch.testing.assert_close(weights(model), weights(expected), **tolerance)
