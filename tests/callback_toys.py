"""Small modules and callbacks that the callback tests share."""

import torch
from torch import nn

import treadle
from treadle.loggers import Logger


def batches(count=4, size=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    xs = [torch.randn(size, 3, generator=generator) for _ in range(count)]
    return [(x, x @ torch.tensor([[1.0], [-2.0], [0.5]])) for x in xs]


class Line(treadle.Module):
    def __init__(self, lr=0.05, net=None):
        super().__init__()
        torch.manual_seed(0)
        self.lr = lr
        self.net = net() if net else nn.Linear(3, 1)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Manual(Line):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Points(Logger):
    """Keeps what it is sent."""

    name, version = "points", 0

    def __init__(self):
        self.points = []

    def log_metrics(self, metrics, step=None):
        self.points.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def series(self, name):
        return [(step, point[name]) for step, point in self.points if name in point]


def make_trainer(*callbacks, **arguments):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return treadle.Trainer(callbacks=list(callbacks), **quiet | arguments)


def stop_at(step, hook="on_train_batch_end"):
    """A callback that terminates the run once, in that hook, when `global_step` is `step`."""
    pending = [True]

    def stop(trainer, *_):
        if trainer.global_step == step and pending:
            pending.clear()
            trainer.terminate()

    return treadle.callbacks.LambdaCallback(**{hook: stop})


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


class Counting(Line):
    """Logs the number of its step as the loss."""

    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch):
        self.log("loss", float(self.global_step + 1))
        return self.loss(batch)
