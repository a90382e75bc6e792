"""The adapter as a class: both packages, subclasses, copies, LightningCLI, plugins and refusals."""

import copy
import inspect
import pickle

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins import MixedPrecision, Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, SingleDeviceStrategy
from lightning_adapter.programs import IGNORE_ADVICE, QUIET, Adapter, Model, Original, dataset, weights
from pytorch_lightning.demos import BoringModel
from torch.utils.data import DataLoader

import treadle.lightning

pytestmark = IGNORE_ADVICE


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_trainer_patches_nothing():
    log = pl.LightningModule.log
    treadle.lightning.Trainer(max_steps=2, **QUIET).fit(Model())
    assert pl.Trainer is Original
    assert pl.LightningModule.log is log


@pytest.mark.parametrize("has_callback", [False, True])
def test_it_serves_the_other_package(has_callback):
    callbacks = [pytorch_lightning.callbacks.ModelCheckpoint()] if has_callback else None
    trainer, model = treadle.lightning.Trainer(max_steps=3, callbacks=callbacks, **QUIET), BoringModel()
    trainer.fit(model)
    assert isinstance(trainer, pytorch_lightning.Trainer)
    assert "treadle" in torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert len(trainer.predict(model)) == 64


def test_signatures_are_lightnings():
    for name in ("__init__", "fit", "validate", "test", "predict", "save_checkpoint"):
        assert inspect.signature(getattr(Adapter, name)) == inspect.signature(getattr(Original, name))
        assert getattr(Adapter, name).__doc__ == getattr(Original, name).__doc__


def test_a_subclass_overrides_what_it_likes():
    class Own(Adapter):
        def __init__(self, steps, **arguments):
            super().__init__(max_steps=steps, **arguments)

        def fit(self, *args, **kwargs):
            super().fit(*args, **kwargs)
            return self.global_step

    assert Own(3, **QUIET).fit(Model()) == 3


def test_lightnings_parser_reads_its_arguments():
    """The rest of LightningCLI needs jsonargparse 4, so `make test-libraries` covers that."""
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(Adapter, "trainer")
    arguments = parser.parse_args(["--trainer.max_steps=3", "--trainer.accelerator=cpu"]).trainer
    trainer = Adapter(**arguments.as_dict())
    trainer.fit(Model())
    assert trainer.global_step == 3


def test_copies_are_possible_at_any_time():
    copies = []

    class Copies(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            copies.append((copy.deepcopy(self), copy.copy(self.trainer)))

    fresh = pickle.loads(pickle.dumps(Adapter(max_steps=2, logger=False, **QUIET)))
    fresh.fit(Copies())
    assert weights(copies[-1][0]) == weights(fresh.lightning_module)
    trainer = Adapter(max_steps=2, logger=False, **QUIET)
    trainer.fit(Model())
    assert pickle.loads(pickle.dumps(trainer)).global_step == 2


def test_accumulation_and_means_count_each_sample_once():
    class Linear(Model):
        def loss(self, batch):
            return (self.net[0](batch[0]) ** 2).mean()

    results = []
    for batch_size, accumulate in ((4, 4), (10, 1)):
        torch.manual_seed(0)
        model = Linear()
        trainer = Adapter(max_epochs=1, accumulate_grad_batches=accumulate, limit_val_batches=0, **QUIET)
        trainer.fit(model, DataLoader(dataset(10), batch_size=batch_size))
        results.append((model.net[0].weight, trainer.callback_metrics["loss_step"]))
    torch.testing.assert_close(*results)


def test_lists_are_loaders_where_lightning_says_so():
    class Echo(pl.LightningModule):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return batch, dataloader_idx

    for loaders in ([0, 1], [[0, 1], [2]], {"a": [0, 1], "b": {"c": [2]}}):
        assert Adapter(**QUIET).predict(Echo(), loaders) == Original(**QUIET).predict(Echo(), loaders)


def test_a_checkpoint_holds_nothing_that_needs_treadle():
    model = Model()
    model.error = model.hparams.error = torchmetrics.MeanAbsoluteError() + 1
    trainer = Adapter(max_epochs=1, logger=False, **QUIET)
    trainer.fit(model)
    path = trainer.checkpoint_callback.best_model_path
    assert not [
        name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path) if "treadle" in name
    ]
    saved = torch.load(path, weights_only=False)["hyper_parameters"]["error"]
    assert saved.distributed_available_fn is model.error.distributed_available_fn


def test_plugins_are_used():
    calls = []

    class NotedIO(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            calls.append("treadle" in checkpoint)
            super().save_checkpoint(checkpoint, path)

        def load_checkpoint(self, path, *args, **kwargs):
            calls.append("load")
            return super().load_checkpoint(path, *args, **kwargs)

    results = []
    for cls in (Original, Adapter):
        torch.manual_seed(0)
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17))
        trainer = cls(max_epochs=2, plugins=[NotedIO(), scaled], gradient_clip_val=1.0, **QUIET)
        trainer.fit(Model())
        results.append((weights(trainer.lightning_module), trainer.scaler.get_scale()))
    assert results[0] == results[1]
    assert results[0][1] < 2.0**17
    Adapter(max_epochs=2, plugins=NotedIO(), **QUIET).fit(
        Model(), ckpt_path=trainer.checkpoint_callback.best_model_path
    )
    assert calls == [False, False, True, True, "load"]


class OwnStrategy(SingleDeviceStrategy):
    pass


class OwnBackward(Precision):
    def backward(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (lambda: {"strategy": "deepspeed_stage_2"}, "DeepSpeed"),
        (lambda: {"accelerator": "tpu"}, "TPU"),
        (lambda: {"strategy": OwnStrategy()}, "OwnStrategy"),
        (lambda: {"strategy": DDPStrategy(model_averaging_period=4), "devices": 2}, "model_averaging_period"),
        (lambda: {"strategy": FSDPStrategy(cpu_offload=True), "devices": 2}, "cpu_offload"),
        (lambda: {"plugins": OwnBackward()}, "OwnBackward"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(arguments, name):
    with pytest.raises(NotImplementedError, match=name):
        Adapter(**QUIET | arguments()).fit(Model())


def test_an_old_lightning_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.4.0.post0")
    with pytest.raises(NotImplementedError, match=r"2\.4\.0\.post0.*Upgrade that to 2\.5\.5"):
        Adapter()
