"""Small models and data that the tests of the core share."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(**options):
    return treadle.Trainer(**QUIET | {"max_epochs": 1, "devices": 1, "num_sanity_val_steps": 0} | options)


def dataset(samples=20):
    generator = torch.Generator().manual_seed(samples)
    return TensorDataset(
        torch.randn(samples, 4, generator=generator), torch.randn(samples, 1, generator=generator)
    )


def loader(samples=20, batch_size=4, **options):
    return DataLoader(dataset(samples), batch_size, **options)


def batches(*sizes):
    inputs, targets = dataset(sum(sizes)).tensors
    return [list(pair) for pair in zip(inputs.split(sizes), targets.split(sizes), strict=True)]


class Net(treadle.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))

    def loss(self, batch):
        return (self.layers(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("val", loss)
        return loss

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def net(dropout=0.0, **members):
    """A `Net` with these methods and attributes in place of its own."""
    return type("Net", (Net,), members)(dropout)


def by_hand(model, data, optimizer=None, epochs=1):
    optimizer = optimizer or model.configure_optimizers()
    for _ in range(epochs):
        for batch in data:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    return model


def weights(model):
    return copy.deepcopy(model.state_dict())


def assert_equal(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def assert_close(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=1e-5, atol=1e-6)


class Points(treadle.loggers.Logger):
    """Keeps what it is given."""

    name, version = "points", 0

    def __init__(self):
        self.points = []

    def log_metrics(self, metrics, step=None):
        self.points.append((step, metrics))

    def log_hyperparams(self, params):
        self.params = params

    def of(self, name):
        return [(step, metrics[name]) for step, metrics in self.points if name in metrics]


HOOKS = [name for name in vars(treadle.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


def listener(**actions):
    """A callback that notes every hook in `.heard`, and runs `actions[hook](trainer, *arguments)`."""

    def hook(name):
        def listen(self, trainer, module, *arguments):
            self.heard.append(name)
            if name in actions:
                actions[name](trainer, *arguments)

        return listen

    callback = type("Listener", (treadle.Callback,), {name: hook(name) for name in HOOKS})()
    callback.heard = []
    return callback
