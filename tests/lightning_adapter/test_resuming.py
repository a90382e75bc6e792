"""Checkpoints resume exactly under the adapter, and go back and forth between it and Lightning."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_adapter.programs import (
    IGNORE_ADVICE,
    QUIET,
    Adapter,
    Logger,
    Model,
    Original,
    Plateau,
    Stream,
    TwoOptimizers,
    approximately,
    dataset,
    observe,
    weights,
)

pytestmark = IGNORE_ADVICE


class Noisy(Model):
    """Its start hook draws what the epoch needs, and also changes state that a checkpoint holds."""

    def on_train_epoch_start(self):
        self.scale = torch.rand(())
        self.net[2].bias.data *= 0.9

    def loss(self, batch):
        return super().loss(batch) * getattr(self, "scale", 1)


class SaveEverywhere(pl.Callback):
    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, trainer, *args):
        if not trainer.sanity_checking and trainer.current_epoch == 1:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    on_train_batch_end = on_validation_batch_end = on_validation_end = on_train_epoch_end = save


def fit(model_class, folder, seed=0, ckpt_path=None, cls=Adapter, **arguments):
    torch.manual_seed(seed)
    model = model_class()
    trainer = cls(**{"max_epochs": 3, "default_root_dir": folder, "logger": False, **QUIET, **arguments})
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return weights(trainer.lightning_module), metrics, trainer.global_step, trainer.current_epoch


@pytest.mark.parametrize(
    ("model_class", "arguments"),
    [(Noisy, {"accumulate_grad_batches": 4}), (Plateau, {}), (TwoOptimizers, {"val_check_interval": 4})],
)
def test_any_checkpoint_resumes_exactly(model_class, arguments, tmp_path):
    saver = SaveEverywhere(tmp_path)
    arguments = {"enable_checkpointing": False, **arguments}
    expected = outcome(fit(model_class, tmp_path, callbacks=[saver], **arguments))
    assert len(saver.paths) == 11
    for path in saver.paths:
        assert outcome(fit(model_class, tmp_path, 1, path, **arguments)) == expected, path.name


def test_setup_draws_what_it_first_drew(tmp_path):
    class RandomSplit(Model):
        def setup(self, stage):
            self.part, _ = torch.utils.data.random_split(dataset(32), [24, 8])

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.part, batch_size=4)

    path = fit(RandomSplit, tmp_path, max_epochs=1).checkpoint_callback.best_model_path
    assert outcome(fit(RandomSplit, tmp_path, 1, path)) == outcome(fit(RandomSplit, tmp_path))


def test_a_batch_that_was_looked_at_comes_again(tmp_path):
    class LooksAhead(Model):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(Stream(), batch_size=4)

        def on_train_batch_start(self, batch, batch_idx):
            self.log("is_last", float(self.trainer.is_last_batch))

    saver = SaveEverywhere(tmp_path)
    expected = outcome(fit(LooksAhead, tmp_path, callbacks=[saver]))
    for path in saver.paths[3:5]:
        assert outcome(fit(LooksAhead, tmp_path, 1, path)) == expected


def test_a_stop_by_max_steps_resumes_exactly(tmp_path):
    stopped = fit(Noisy, tmp_path, max_steps=8)
    stopped.save_checkpoint(tmp_path / "after.ckpt")
    expected = outcome(fit(Noisy, tmp_path))
    for path in (stopped.checkpoint_callback.best_model_path, tmp_path / "after.ckpt"):
        assert outcome(fit(Noisy, tmp_path, 1, path)) == expected


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_sigterm_saves_and_ends_as_in_lightning(hook, tmp_path, capsys):
    exceptions = []

    def send(trainer, *args):
        if trainer.current_epoch == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    sender = callbacks.LambdaCallback(**{hook: send}, on_exception=lambda *args: exceptions.append(args[-1]))
    with pytest.raises(SIGTERMException) as raised:
        fit(Noisy, tmp_path, callbacks=[sender])
    assert exceptions == [raised.value]
    assert "last.ckpt\nTo resume, pass it to fit" in "".join(capsys.readouterr())
    resumed = fit(Noisy, tmp_path, 1, "last")
    assert resumed.ckpt_path == str(tmp_path / "checkpoints" / "last.ckpt")
    assert outcome(resumed) == outcome(fit(Noisy, tmp_path / "unbroken"))


def test_slurm_requeues_once_and_resumes_by_itself(tmp_path, monkeypatch):
    expected = outcome(fit(Noisy, tmp_path / "unbroken"))
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    for name, value in {
        "PATH": tmp_path,
        "SLURM_NTASKS": 1,
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NAME": "job",
    }.items():
        monkeypatch.setenv(name, str(value))

    def send(trainer, *args):
        if trainer.global_step == 8:
            os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(SystemExit):
        fit(Noisy, tmp_path, callbacks=[callbacks.LambdaCallback(on_train_batch_end=send)])
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert outcome(fit(Noisy, tmp_path, 1)) == expected


def test_a_checkpoint_from_an_exception_resumes_exactly(tmp_path):
    def fail(trainer, module, batch, batch_idx):
        if trainer.global_step == 8:
            raise OSError("The disk is gone.")

    with pytest.raises(OSError, match="disk"):
        failing = callbacks.LambdaCallback(on_train_batch_start=fail)
        fit(Noisy, tmp_path, callbacks=[failing, callbacks.OnExceptionCheckpoint(tmp_path)])
    assert outcome(fit(Noisy, tmp_path, 1, tmp_path / "on_exception.ckpt")) == outcome(fit(Noisy, tmp_path))


def saved_by(cls, folder, **options):
    saver = callbacks.ModelCheckpoint(folder, save_top_k=-1, **options)
    fit(Model, folder, cls=cls, callbacks=[saver], max_epochs=2, logger=Logger(), log_every_n_steps=2)
    return sorted(folder.glob("*.ckpt"))


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 4}, {"save_on_train_epoch_end": False}])
def test_checkpoints_are_lightnings_with_one_more_key(options, tmp_path):
    pairs = zip(
        saved_by(Original, tmp_path / "a", **options),
        saved_by(Adapter, tmp_path / "b", **options),
        strict=True,
    )
    for original, adapted in pairs:
        expected, found = (torch.load(path, weights_only=True) for path in (original, adapted))
        assert adapted.name == original.name
        assert list(found) == [*expected, "treadle"]
        for key in ("epoch", "global_step", "hyper_parameters", "lr_schedulers"):
            assert found[key] == expected[key]
        for key in ("epoch_progress", "epoch_loop.state_dict", "epoch_loop.batch_progress"):
            assert found["loops"]["fit_loop"][key] == expected["loops"]["fit_loop"][key]
        resumed = [outcome(fit(Model, tmp_path, 1, path, Original)) for path in (original, adapted)]
        assert resumed[0] == resumed[1]
        assert weights(Model.load_from_checkpoint(adapted)) == weights(Model.load_from_checkpoint(original))


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 4}])
def test_lightnings_checkpoint_resumes_as_in_lightning(options, tmp_path):
    path = saved_by(Original, tmp_path / "first", **options)[0]
    expected, found = (
        observe(
            cls,
            tmp_path / cls.__qualname__,
            program=lambda trainer, model: trainer.fit(model, ckpt_path=path),
        )
        for cls in (Original, Adapter)
    )
    for call, expected_call in zip(found.calls, expected.calls, strict=True):
        assert call == approximately(expected_call)
    assert found.weights == expected.weights


def test_an_epochs_checkpoint_resumes_with_lightnings_hooks(tmp_path):
    path = saved_by(Adapter, tmp_path / "first")[0]
    expected, found = (
        observe(
            cls, tmp_path / cls.__qualname__, Model, lambda trainer, model: trainer.fit(model, ckpt_path=path)
        )
        for cls in (Original, Adapter)
    )
    assert [(call["hook"], call["counters"]) for call in found.calls] == [
        (call["hook"], call["counters"]) for call in expected.calls
    ]
    assert [point[0] for point in found.points[1:]] == [point[0] for point in expected.points[1:]]
