"""All ranks agree on which run they train, and on its files."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, loader, make_trainer

import treadle
from treadle.callbacks import LambdaCallback, ModelCheckpoint
from treadle.loggers import CSVLogger


class Scored(Net):
    """It validates best in epoch 0."""

    def __init__(self, variant=0):
        super().__init__()
        self.save_hyperparameters()

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.current_epoch))


class FromEpoch1(ModelCheckpoint):
    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch >= 1:
            super().on_train_epoch_end(trainer, pl_module)
            assert os.path.exists(self.best_model_path)


def fit(strategy, epochs, variant=0, ckpt_path=None, callbacks=None, root="."):
    trainer = make_trainer(
        strategy=strategy,
        max_epochs=epochs,
        logger=CSVLogger(root, "logs"),
        default_root_dir=root,
        enable_checkpointing=True,
        callbacks=callbacks or ModelCheckpoint(monitor="val"),
    )
    result = trainer.fit(model := Scored(variant), loader(12), loader(6), ckpt_path=ckpt_path)
    seen = (trainer.run_record.id, result.best_checkpoint, result.last_checkpoint)
    assert set(trainer.strategy.gather_objects(seen)) == {seen}
    return model, result


@on_ranks(2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_sharded"])
def test_forks_leave_their_base_alone_and_each_run_is_found_again(size, strategy):
    base = fit(strategy, 2)[1].last_checkpoint
    before = {path: path.read_bytes() for path in Path("logs/version_0").rglob("*") if path.is_file()}
    changed = fit(strategy, 3, variant=1, ckpt_path=base)[1]
    unchanged = fit(strategy, 3, ckpt_path=base)[1]
    assert "version_1/checkpoints/epoch=2" in changed.best_checkpoint
    assert "epoch=0" in unchanged.best_checkpoint
    resumed, result = fit(strategy, 4, variant=1, ckpt_path="last")
    assert result.last_checkpoint == changed.last_checkpoint
    assert {path: path.read_bytes() for path in before} == before
    assert_same(resumed, fit(strategy, 4, root="unbroken")[0], rtol=0, atol=0)
    best = Scored.load_from_checkpoint(unchanged.best_checkpoint)
    assert_same(best, fit(strategy, 1, root="one epoch")[0], rtol=0, atol=0)


@on_ranks(2, 3)
def test_every_rank_finds_the_best_file_in_a_hook(size):
    def check(trainer, module):
        if trainer.current_epoch:
            assert torch.load(trainer.checkpoint_callback.best_model_path)["epoch"] == 0

    fit("ddp", 2, callbacks=[ModelCheckpoint(monitor="val"), LambdaCallback(on_train_epoch_start=check)])
    assert "epoch=1" in fit("ddp", 3, callbacks=FromEpoch1(monitor="val"))[1].best_checkpoint


@on_ranks(2)
def test_last_is_written_by_the_clock_within_an_epoch(size):
    saver = ModelCheckpoint("saves", save_last_interval=timedelta(0))

    class Check(treadle.Callback):
        def on_validation_start(self, trainer, module):
            assert torch.load(saver.last_model_path)["global_step"] > 0

    trainer = make_trainer(callbacks=[saver, Check()], enable_checkpointing=True)
    trainer.fit(Scored(), loader(60), loader(6))
