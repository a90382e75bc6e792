"""What a user does in a notebook, with several ranks. `test_notebooks.py` runs it in a fresh process."""

import csv
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Or each rank would import it anew, for its optimizer.
from distributed import toys
from distributed.toys import Net, assert_same, loader, make_trainer, samples
from torch import nn

import treadle
from treadle.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from treadle.loggers import CSVLogger

ACCELERATOR = "gpu" if torch.cuda.device_count() else "cpu"


class Logs(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch)


class MakesALayer(Logs):
    def configure_model(self):
        if not hasattr(self, "head"):
            self.head = nn.Linear(2, 2)

    def forward(self, batch):
        return self.head(super().forward(batch))


def by_hand(model, batches):
    """The one-process loop, in a fork. With a GPU, a backward pass here would forbid those of later forks."""
    model.share_memory()
    process = multiprocessing.get_context("fork").Process(target=toys.by_hand, args=(model, batches))
    process.start()
    process.join()
    assert process.exitcode == 0
    return model


def on_two(**arguments):
    return make_trainer(accelerator=ACCELERATOR, devices=2, **arguments)


def test_weights_results_and_paths_come_back_and_another_fit_goes_on():
    model, saver, logger = Logs(momentum=0.9), ModelCheckpoint(monitor="val"), CSVLogger("logs")
    logger.log_hyperparams({"before": 1})
    trainer = on_two(callbacks=saver, logger=logger, log_every_n_steps=1, enable_checkpointing=True)
    run = trainer.fit(model, loader(18), loader(7))
    expected = by_hand(Net(momentum=0.9), samples(18).split(6))
    assert_same(model, expected)
    assert (trainer.global_step, trainer.current_epoch, len(run.last_epoch)) == (3, 1, 6)
    assert trainer.callback_metrics["val"] == pytest.approx(expected.loss(samples(7)).item())
    assert (saver.best_model_path, saver.last_model_path) == (run.best_checkpoint, run.last_checkpoint)
    assert Path(run.best_checkpoint).is_file() and trainer.log_dir in run.best_checkpoint

    trainer.save_checkpoint("whole.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert "optimizer_states" not in torch.load("weights.ckpt")
    torch.testing.assert_close(trainer.predict(model, loader(7)).cat(), expected(samples(7)))

    trainer.max_epochs = 2
    assert len(trainer.fit(model).history) == 2
    expected = by_hand(Net(momentum=0.9), samples(18).split(6) * 2)
    assert_same(model, expected)
    assert os.listdir(logger.root_dir) == ["version_0"]
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert len([row for row in csv.DictReader(file) if row["loss"]]) == 6
    assert trainer.validate(verbose=False).metrics["val"] == pytest.approx(saver.best_model_score.item())

    resumed = Logs(seed=1, momentum=0.9)
    on_two(max_epochs=2).fit(resumed, loader(18), ckpt_path="whole.ckpt")
    assert_same(resumed, expected)
    assert not torch.distributed.is_initialized() and "RANK" not in os.environ


def test_a_layer_that_the_ranks_make_comes_back():
    model, trainer = MakesALayer(), on_two()
    trainer.fit(model, loader(12))
    torch.testing.assert_close(trainer.predict(model, loader(5)).cat(), model(samples(5)))


def test_callbacks_states_come_back_on_the_host_so_that_two_fits_equal_one():
    class Sums(treadle.Callback):
        total = 0

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total = self.total + batch.new_ones(())

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def fitted(*limits):
        model, sums = Logs(momentum=0.9), Sums()
        trainer = on_two(callbacks=[sums, EMAWeightAveraging(decay=0.5), EarlyStopping("val")])
        for trainer.max_epochs in limits:
            trainer.fit(model, loader(12), loader(6))
        assert sums.total == 4 and sums.total.is_cpu
        return model

    assert_same(fitted(1, 2), fitted(2))


def test_a_ranks_exception_reaches_the_caller():
    def fail(trainer, *_):
        if trainer.global_rank == 1:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as raised:
        on_two(callbacks=LambdaCallback(on_train_batch_end=fail)).fit(Net(), loader(12))
    assert "in fail" in raised.value.__notes__[-1]

    # A notebook keeps the last exception until the next one. Freeing it must not hang a later rank.
    kept = [raised.value]
    del raised
    assert (
        on_two(callbacks=LambdaCallback(on_fit_start=lambda *_: kept.clear()))
        .fit(Net(), loader(6))
        .global_step
    )


def test_an_interrupt_brings_the_state_back_and_the_next_fit_equals_no_stop():
    def interrupt(trainer, *_):
        if trainer.is_global_zero and trainer.global_step == 2 and not os.path.exists("sent"):
            Path("sent").touch()
            os.kill(os.getppid(), signal.SIGINT)
            while not trainer.interrupted:
                pass

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    model, trainer = Net(momentum=0.9), on_two(callbacks=LambdaCallback(on_train_batch_end=interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(model, loader(60))
    assert 2 <= trainer.global_step < 10 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    trainer.fit(model, loader(60))
    assert_same(model, by_hand(Net(momentum=0.9), samples(60).split(6)))


@pytest.mark.skipif(ACCELERATOR == "cpu", reason="needs two GPUs")
def test_one_gpu_by_default_after_which_forking_is_refused():
    trainer = make_trainer(accelerator="auto")
    assert trainer.world_size == 1 and treadle.Trainer(devices=-1).world_size == 2
    trainer.fit(Net(), loader(6))
    with pytest.raises(RuntimeError, match=r"already initialised cuda.*Restart the kernel"):
        on_two().fit(Net(), loader(6))


@pytest.fixture(autouse=True)
def _at_a_prompt(monkeypatch, _choose_device):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
