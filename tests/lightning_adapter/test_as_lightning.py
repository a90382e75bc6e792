"""A program observes under the adapter what it observes under Lightning, which is the oracle throughout."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from lightning_adapter.programs import (
    IGNORE_ADVICE,
    Adapter,
    Model,
    Original,
    Plateau,
    Stream,
    TwoOptimizers,
    approximately,
    dataset,
    observe,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, random_split

pytestmark = IGNORE_ADVICE


class SecondOrder(Model):
    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


class WarmUp(Model):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] *= 1.01


class SkipsRest(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 and self.current_epoch == 0 else None


class StopsMidEpoch(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop |= batch_idx == 2


class Streaming(Model):
    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class AsksForLastBatch(Streaming):
    def training_step(self, batch):
        self.log("is_last", float(self.trainer.is_last_batch))
        return self.loss(batch)


class SeveralLoaders(Model):
    def train_dataloader(self):
        return {
            "a": DataLoader(dataset(12), batch_size=4, shuffle=True),
            "b": [DataLoader(dataset(8), batch_size=4)],
        }

    def training_step(self, batch):
        return self.loss(batch["a"]) + self.loss(batch["b"][0])

    def val_dataloader(self):
        return {"x": DataLoader(dataset(10), batch_size=4), "y": DataLoader(dataset(4), batch_size=4)}

    test_dataloader = predict_dataloader = val_dataloader


class ShortestLoader(SeveralLoaders):
    def train_dataloader(self):
        return CombinedLoader(super().train_dataloader(), "min_size")


class OwnGenerator(Model):
    def train_dataloader(self):
        return DataLoader(dataset(24), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(3))


class Growing(Model):
    def train_dataloader(self):
        return DataLoader(dataset(8 + 4 * self.current_epoch), batch_size=4, shuffle=True)


class FetchesItself(Streaming):
    train_dataloader = Model.train_dataloader

    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])

    def validation_step(self, dataloader_iter):
        self.log("val_loss", self.loss(next(dataloader_iter)[0]), batch_size=1)


class LogsEverywhere(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def log(self, name, *args, **kwargs):
        super().log(f"my/{name}", *args, **kwargs)

    def on_train_epoch_start(self):
        self.log("start", 1.0 + self.current_epoch)
        assert self.trainer.callback_metrics["my/start"] == self.trainer.logged_metrics["my/start"]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("loss", outputs["loss"] * 2, on_step=False, on_epoch=True, logger=False)

    def validation_step(self, batch):
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error)

    def on_train_epoch_end(self):
        self.trainer.callback_metrics["written"] = torch.tensor(3.0)
        self.log("end", 2, prog_bar=True)

    def on_epoch_end(self):
        """Once a hook of Lightning's, and now an ordinary method."""


class OnlyUpdatesItsMetric(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch):
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error, on_epoch=True)
        return self.loss(batch)


class SharesItsMetric(OnlyUpdatesItsMetric):
    def training_step(self, batch):
        self.error(self.net(batch[0]), batch[1])
        self.log("error", self.error)
        return self.loss(batch)

    def validation_step(self, batch):
        self.error(self.net(batch[0]), batch[1])
        self.log("val_error", self.error)


class OneEmptyLoader(Model):
    def val_dataloader(self):
        return [super().val_dataloader(), DataLoader(dataset(0), generator=torch.Generator())]


class ValidatesFirst(Model):
    def on_train_start(self):
        self.trainer.validating = True
        self.trainer.fit_loop.epoch_loop.val_loop.run()
        self.trainer.training = True


class NewOptimizer(Model):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)


class ValidatesWithoutData(Model):
    def val_dataloader(self):
        return DataLoader(range(2), collate_fn=lambda samples: None)

    def validation_step(self, batch):
        self.log("val_loss", float(batch is None), batch_size=1)


class SplitsAtRandom(Model):
    def val_dataloader(self):
        return DataLoader(random_split(dataset(20), [10, 10])[0], batch_size=4)


class MovesWithEpoch(TensorDataset):
    def set_epoch(self, epoch):
        self.tensors = tuple(tensor + epoch for tensor in self.tensors)


class SetsEpochs(Model):
    """Lightning tells the sampler of each epoch, and not the dataset."""

    def train_dataloader(self):
        samples = MovesWithEpoch(*dataset(24).tensors)
        return DataLoader(samples, batch_sampler=BatchSampler(DistributedSampler(samples, 1, 0), 4, False))


class ReducesInBackward(Model):
    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]) ** 2

    def backward(self, loss):
        loss.mean().backward()


class LogsMoreOften(Model):
    def on_train_epoch_end(self):
        self.trainer.log_every_n_steps = 1


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class HeadOnly(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[2].parameters(), 0.05)


def everything(trainer, model):
    trainer.fit(model)
    predictions = trainer.predict(model)
    as_lists = torch.utils._pytree.tree_map(torch.Tensor.tolist, predictions)
    return trainer.validate(model), trainer.test(ckpt_path="best"), as_lists


def fit_twice(trainer, model):
    trainer.fit(model)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model)


def find_rate(trainer, model):
    finder = Tuner(trainer).lr_find(model, num_training=16)
    trainer.fit(model)
    return finder.results, model.hparams.lr


def find_size(trainer, model):
    size = Tuner(trainer).scale_batch_size(model, max_trials=3)
    torch.manual_seed(1)
    trainer.fit(model)
    return size


def best(**options):
    return lambda: [callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True, **options)]


CASES = {
    "every entry point": {"program": everything},
    "several loaders": {"model_class": SeveralLoaders, "program": everything},
    "shortest loader": {"model_class": ShortestLoader},
    "own generator": {"model_class": OwnGenerator},
    "no length": {"model_class": Streaming},
    "last batch without a length": {"model_class": AsksForLastBatch, "val_check_interval": 2},
    "max_steps at a stream's end": {"model_class": Streaming, "max_steps": 5},
    "reloading": {"model_class": Growing, "reload_dataloaders_every_n_epochs": 1},
    "dataloader_iter": {"model_class": FetchesItself},
    "batches that are None": {"model_class": ValidatesWithoutData},
    "random loader hook": {"model_class": SplitsAtRandom, "reload_dataloaders_every_n_epochs": 1},
    "set_epoch": {"model_class": SetsEpochs},
    "own backward": {"model_class": ReducesInBackward},
    "new logging interval": {"model_class": LogsMoreOften},
    "limits": {"limit_train_batches": 0.5, "limit_val_batches": 1, "num_sanity_val_steps": 0},
    "no validation": {"limit_val_batches": 0},
    "max_steps": {"max_steps": 8, "callbacks": best()},
    "fast_dev_run": {"fast_dev_run": 2},
    "validation by batches": {"val_check_interval": 4, "callbacks": best()},
    "validation across epochs": {"val_check_interval": 5, "check_val_every_n_epoch": None},
    "validation by epochs": {"check_val_every_n_epoch": 2},
    "clipping": {"gradient_clip_val": 0.1},
    "plateau": {"model_class": Plateau, "max_epochs": 4},
    "manual": {"model_class": TwoOptimizers, "max_steps": 15},
    "lbfgs": {"model_class": SecondOrder},
    "optimizer_step": {"model_class": WarmUp},
    "new optimizer": {"model_class": NewOptimizer},
    "skipping the rest": {"model_class": SkipsRest},
    "should_stop": {"model_class": StopsMidEpoch, "min_epochs": 1},
    "logging": {"model_class": LogsEverywhere},
    "updated metric": {"model_class": OnlyUpdatesItsMetric},
    "shared metric": {"model_class": SharesItsMetric},
    "empty loader": {"model_class": OneEmptyLoader},
    "validation at the start": {"model_class": ValidatesFirst},
    "bf16-mixed": {"precision": "bf16-mixed"},
    "64-true": {"precision": "64-true"},
    "profiler": {"profiler": "simple"},
    "progress bar": {"enable_progress_bar": True, "enable_model_summary": True, "program": everything},
    "two fits": {"program": fit_twice},
    "lr_find": {"program": find_rate},
    "scale_batch_size": {"program": find_size},
    "early stopping": {"max_epochs": 9, "callbacks": lambda: [callbacks.EarlyStopping("val_loss", 9, 2)]},
    "saving by steps": {
        "callbacks": lambda: [callbacks.ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)]
    },
    "rate monitor": {"callbacks": lambda: [callbacks.LearningRateMonitor()]},
    "swa": {
        "max_epochs": 4,
        "callbacks": lambda: [callbacks.StochasticWeightAveraging(0.01, 2)],
        "model_class": HeadOnly,
    },
    "ema": {"callbacks": lambda: [callbacks.EMAWeightAveraging()]},
    "pruning": {"callbacks": lambda: [callbacks.ModelPruning("random_unstructured", amount=0.2)]},
    "timer": {"max_time": "00:00:00:00", "min_steps": 3},
    "fine-tuning": {"model_class": HeadOnly, "callbacks": lambda: [Thaw()]},
}


@pytest.mark.parametrize("case", CASES)
def test_program_observes_the_same(case, tmp_path):
    expected = observe(Original, tmp_path / "lightning", **CASES[case])
    found = observe(Adapter, tmp_path / "treadle", **CASES[case])
    for call, expected_call in zip(found.calls, expected.calls, strict=False):
        assert call == approximately(expected_call)
    assert len(found.calls) == len(expected.calls)
    assert found.points == approximately(expected.points)
    assert found.files == expected.files
    assert found.returned == approximately(expected.returned)
    assert found.weights == expected.weights


def test_accumulation_has_the_same_hooks_and_weights(tmp_path):
    """A step's logged value differs on purpose: it is the mean of the window, not its last batch's."""
    expected, found = (
        observe(cls, tmp_path, with_metrics=False, accumulate_grad_batches=2, enable_checkpointing=False)
        for cls in (Original, Adapter)
    )
    assert found.calls == approximately(expected.calls)
    assert [point[0] for point in found.points[1:]] == [point[0] for point in expected.points[1:]]
    assert found.weights == expected.weights


def test_lightnings_loops_do_not_run(tmp_path, monkeypatch):
    monkeypatch.delattr(pl.loops._TrainingEpochLoop, "advance")
    monkeypatch.delattr(pl.loops._EvaluationLoop, "_evaluation_step")
    monkeypatch.delattr(pl.loops._PredictionLoop, "_predict_step")
    validation, _, predictions = observe(Adapter, tmp_path, program=everything).returned
    assert "val_loss" in validation[0]
    assert len(predictions) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("model_class", [HeadOnly, TwoOptimizers, LogsEverywhere])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_gpu_gives_lightnings_weights_and_results(model_class, precision, tmp_path):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 1}
    expected, found = (
        observe(cls, tmp_path / cls.__module__, model_class, everything, **options)
        for cls in (Original, Adapter)
    )
    assert found.returned == approximately(expected.returned)
    assert found.weights == expected.weights
