"""Lightning's DDPStrategy and FSDPStrategy on two ranks, with Lightning's DDP as the oracle."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_adapter.programs import IGNORE_ADVICE, QUIET, Adapter, Model, Original, TwoOptimizers, dataset
from torch import nn
from torch.utils.data import DataLoader

pytestmark = [IGNORE_ADVICE, pytest.mark.slow]


class Collects(Model):
    """The ranks get 5 and 4 validation samples, so that one has a batch more."""

    def __init__(self):
        super().__init__()
        self.joined = torchmetrics.CatMetric()

    def val_dataloader(self):
        return DataLoader(dataset(9, 1), batch_size=4)

    def on_validation_epoch_start(self):
        self.targets = []

    def validation_step(self, batch):
        self.targets.append(batch[1])
        self.joined.update(batch[1].flatten())
        self.log("mean", batch[1].mean())

    def on_validation_epoch_end(self):
        self.gathered = self.all_gather(torch.cat(self.targets)).flatten()
        self.computed = self.joined.compute()
        self.joined.reset()


def fit(cls, strategy, model_class=Model, seed=0, ckpt_path=None, **arguments):
    torch.manual_seed(seed)
    options = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, **QUIET, **arguments}
    trainer = cls(strategy=strategy, devices=2, **options)
    trainer.fit(model_class(), ckpt_path=ckpt_path)
    return trainer


def whole(trainer):
    state = trainer.lightning_module.state_dict()
    return {name: one.full_tensor() if hasattr(one, "full_tensor") else one for name, one in state.items()}


def ddp_has_lightnings_weights():
    for model_class, arguments in ((Model, {"gradient_clip_val": 0.5}), (TwoOptimizers, {})):
        expected, found = (
            fit(cls, DDPStrategy(find_unused_parameters=True, bucket_cap_mb=1), model_class, **arguments)
            for cls in (Original, Adapter)
        )
        torch.testing.assert_close(whole(found), whole(expected))
        assert found.global_step == expected.global_step
        torch.testing.assert_close(*(one.predict(one.lightning_module) for one in (found, expected)))


def validation_counts_each_sample_once():
    trainer, targets = fit(Adapter, "ddp", Collects), dataset(9, 1).tensors[1].flatten()
    torch.testing.assert_close(trainer.callback_metrics["mean"], targets.mean())
    for found in (trainer.lightning_module.gathered, trainer.lightning_module.computed):
        assert sorted(found.tolist()) == sorted(targets.tolist())


def sigterm_on_one_rank_saves_all():
    def send(trainer, *args):
        if trainer.global_rank == 1 and trainer.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SIGTERMException):
        fit(
            Adapter,
            "ddp",
            callbacks=[callbacks.LambdaCallback(on_train_batch_end=send)],
            enable_checkpointing=True,
        )
    resumed = fit(Adapter, "ddp", seed=1, ckpt_path="checkpoints/last.ckpt")
    torch.testing.assert_close(whole(resumed), whole(fit(Adapter, "ddp")), rtol=0, atol=0)


class DrawsItsData(Model):
    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def train_dataloader(self):
        return DataLoader(dataset(8, int(torch.randint(1000, ()))), batch_size=4)


def each_rank_draws_its_own_data():
    expected, found = (
        fit(cls, "ddp", DrawsItsData, use_distributed_sampler=False) for cls in (Original, Adapter)
    )
    torch.testing.assert_close(whole(found), whole(expected))


class NotesItsBatches(Model):
    def on_fit_start(self):
        self.seen = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))


def fsdp_trains_saves_and_resumes():
    expected = whole(fit(Original, "ddp", gradient_clip_val=0.5))
    for kind in ("full", "sharded"):

        def strategy(kind=kind):
            blocks = {nn.Linear}
            return FSDPStrategy(
                auto_wrap_policy=blocks, activation_checkpointing_policy=blocks, state_dict_type=kind
            )

        saver = callbacks.ModelCheckpoint(kind, "{step}", every_n_train_steps=4, save_top_k=-1)
        unbroken = fit(
            Adapter, strategy(), callbacks=[saver], enable_checkpointing=True, gradient_clip_val=0.5
        )
        assert hasattr(unbroken.lightning_module.net[0].weight, "full_tensor")
        torch.testing.assert_close(whole(unbroken), expected)
        resumed = fit(Adapter, strategy(), seed=1, ckpt_path=f"{kind}/step=4.ckpt", gradient_clip_val=0.5)
        torch.testing.assert_close(whole(resumed), whole(unbroken), rtol=0, atol=0)
        assert resumed.test(resumed.lightning_module, ckpt_path=saver.best_model_path)[0]["rows"] == 4
    assert fit(Adapter, "fsdp", precision="bf16-mixed").callback_metrics["val_loss"].isfinite()
    assert Path("sharded/step=4.ckpt/meta.pt").is_file()
    assert Model.load_from_checkpoint("full/step=4.ckpt").net[0].weight.shape == (8, 4)


def run_cases(rank, port, folder):
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    ddp_has_lightnings_weights()
    validation_counts_each_sample_once()
    sigterm_on_one_rank_saves_all()
    each_rank_draws_its_own_data()
    fsdp_trains_saves_and_resumes()


def test_on_two_ranks(tmp_path):
    arguments = (LightningEnvironment().main_port, tmp_path)
    torch.multiprocessing.start_processes(run_cases, arguments, nprocs=2, start_method="fork")
    alone = Adapter(max_epochs=3, logger=False, enable_checkpointing=False, **QUIET)
    alone.fit(NotesItsBatches(), ckpt_path=tmp_path / "checkpoints/last.ckpt")
    first_batch = alone.lightning_module.seen[0][1]  # As in Lightning, the epoch gets the batches it lacks.
    assert first_batch in (1, 2)
    assert (
        alone.lightning_module.seen
        == [(epoch, index) for epoch in (1, 2) for index in range(6)][first_batch:]
    )


def test_lightnings_launcher_brings_the_weights_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASTER_PORT", str(LightningEnvironment().main_port))
    expected, found = (fit(cls, "ddp_fork") for cls in (Original, Adapter))
    torch.testing.assert_close(whole(found), whole(expected))
    assert found.callback_metrics.keys() == expected.callback_metrics.keys()
