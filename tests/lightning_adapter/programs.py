"""Small Lightning programs, and a record of all that they can observe."""

import inspect
from dataclasses import dataclass, field

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from treadle.lightning.adapter import trainer_class

Adapter = trainer_class("lightning.pytorch")
Original = Adapter.__bases__[-1]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
IGNORE_ADVICE = pytest.mark.filterwarnings("ignore")


def dataset(samples, seed=0):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1, keepdim=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset(20))


class Model(pl.LightningModule):
    """Dropout and shuffling make its weights depend on every random number that is drawn."""

    def __init__(self, lr=0.05, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return {"loss": loss, "index": batch_idx}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), prog_bar=True)
        self.log("both", float(batch_idx), on_step=True)
        return batch_idx

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_dict({"test_loss": self.loss(batch), "rows": 1.0}, reduce_fx="sum")

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)
        return [optimizer], [
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
        ]

    def train_dataloader(self):
        return DataLoader(dataset(24), batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(dataset(10, 1), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class Plateau(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                loss = self.loss(batch)
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.05) for index in (0, 2)]


class Logger(pl.loggers.Logger):
    name, version = "record", 0

    def __init__(self):
        self.points = []

    def log_metrics(self, metrics, step):
        self.points.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        self.points.append(dict(params))


class Recorder(pl.Callback):
    """Notes each hook with its plain arguments, the counters, the learning rate and the metrics."""

    def __init__(self, with_metrics=True):
        self.calls, self.with_metrics = [], with_metrics


def _recording(name):
    def hook(self, trainer, module, *args, **kwargs):
        loop = trainer.fit_loop.epoch_loop
        seen = {
            "hook": name,
            "arguments": [one for one in args if isinstance(one, int | str)],
            "state": (trainer.state.fn, trainer.state.stage, module.training, torch.is_grad_enabled()),
            "counters": (trainer.current_epoch, trainer.global_step, loop._batches_that_stepped),
            "lr": [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers],
        }
        if name == "on_train_batch_end":
            seen["outputs"] = {key: torch.as_tensor(value).tolist() for key, value in args[0].items()}
            seen["batch"] = (loop.batch_idx, loop.total_batch_idx)
        is_final = name.endswith("_end") and (trainer.training or "batch" not in name)
        if self.with_metrics and is_final and not trainer.sanity_checking:
            for kind in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
                seen[kind] = {key: float(value) for key, value in getattr(trainer, kind).items()}
        self.calls.append(seen)

    return hook


for _name, _ in inspect.getmembers(pl.Callback, inspect.isfunction):
    if _name.startswith("on_") or _name in ("setup", "teardown"):
        setattr(Recorder, _name, _recording(_name))


@dataclass
class Observed:
    weights: list
    calls: list
    points: list
    files: list
    returned: object = field(default=None)


def observe(cls, folder, model_class=Model, program=None, callbacks=list, with_metrics=True, **arguments):
    """Run a program with a Trainer of this class. By default it only fits."""
    torch.manual_seed(0)
    model, recorder, logger = model_class(), Recorder(with_metrics), Logger()
    options = {"max_epochs": 2, "log_every_n_steps": 2, **QUIET, **arguments}
    trainer = cls(default_root_dir=folder, logger=logger, callbacks=[recorder, *callbacks()], **options)
    returned = (program or cls.fit)(trainer, model)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))
    return Observed(weights(model), recorder.calls, logger.points, files, returned)


def weights(model):
    return [value.tolist() for value in model.state_dict().values()]


def approximately(value):
    """Means are summed in float64 here and in float32 by Lightning."""
    if isinstance(value, dict):
        return {key: approximately(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(approximately, value))
    return pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
