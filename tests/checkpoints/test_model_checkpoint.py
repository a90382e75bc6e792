import math
import os
import shutil
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import treadle
from treadle.callbacks import ModelCheckpoint

BATCHES = [torch.ones(2, 1)] * 4
SCORES = [5.0, 1.0, 4.0, 2.0, 6.0, 3.0]


class Steps:
    """Its validation score is `scores[epoch]`. It serves both Treadle and Lightning."""

    def __init__(self, scores=tuple(SCORES)):
        super().__init__()
        self.scores = scores
        self.layer = nn.Linear(1, 1)
        self.register_buffer("mask", torch.full((2,), -math.inf))

    def training_step(self, batch, batch_idx):
        self.log("countdown", -float(self.global_step))
        return self.layer(batch).sum()

    def validation_step(self, batch, batch_idx):
        self.log_dict(
            {"val/loss": self.scores[self.current_epoch], "at": float(self.global_step)}, batch_size=2
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Scored(Steps, treadle.Module):
    pass


def fit(*callbacks, module=None, ckpt_path=None, library=treadle, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"num_sanity_val_steps": 0} | options
    trainer = library.Trainer(callbacks=list(callbacks), **options)
    loader = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(module or Scored(), loader, loader, ckpt_path=ckpt_path)
    return trainer


def names(folder="run"):
    return sorted(os.listdir(folder))


def step_in(path):
    return torch.load(path, weights_only=True)["global_step"]


def top_three(folder="run"):
    return ModelCheckpoint(folder, "{epoch}", monitor="val/loss", save_top_k=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({}, {"max_steps": 6}),
        ({"save_top_k": -1}, {"val_check_interval": 2}),
        ({"save_top_k": -1}, {"check_val_every_n_epoch": 2}),
        ({"save_top_k": -1, "every_n_epochs": 2}, {}),
        ({"save_top_k": -1, "every_n_train_steps": 3}, {"accumulate_grad_batches": 2}),
        ({"save_top_k": -1, "save_on_train_epoch_end": True}, {"val_check_interval": 2}),
        ({"save_top_k": 0}, {}),
        ({"monitor": "val/loss", "save_top_k": 2}, {}),
        ({"monitor": "val/loss", "mode": "max", "filename": "best"}, {}),
        ({"monitor": "at", "mode": "max", "save_top_k": 2, "filename": "best"}, {}),
        ({"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 3}, {}),
        ({"monitor": "countdown", "filename": "{epoch:02d}/{countdown:.1f}", "every_n_train_steps": 5}, {}),
        ({"filename": "e{epoch}-{at}", "auto_insert_metric_name": False}, {}),
    ],
    ids=str,
)
def test_it_keeps_the_files_that_lightning_keeps(arguments, options):
    import lightning.pytorch as lightning

    class Theirs(Steps, lightning.LightningModule):
        pass

    ours = ModelCheckpoint("ours", **arguments)
    theirs = lightning.callbacks.ModelCheckpoint("theirs", **arguments)
    fit(ours, max_epochs=4, **options)
    fit(theirs, module=Theirs(), library=lightning, max_epochs=4, **options)

    def kept(folder):
        return {str(path.relative_to(folder)): step_in(path) for path in Path(folder).rglob("*.ckpt")}

    found = kept("ours")
    assert found.pop("last.ckpt") and found == kept("theirs")
    assert os.path.basename(ours.best_model_path) == os.path.basename(theirs.best_model_path)
    assert ours.best_model_score == theirs.best_model_score
    assert ours.state_key == theirs.state_key


def test_by_default_it_saves_in_the_log_folder():
    trainer = fit(max_epochs=2, logger=True)
    folder = "treadle_logs/version_0/checkpoints"
    assert names(folder) == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert trainer.checkpoint_callback.last_model_path == os.path.realpath(f"{folder}/last.ckpt")
    assert torch.load(f"{folder}/last.ckpt")["state_dict"]["mask"].isneginf().all()


def test_last_advances_while_the_monitor_does_not_improve():
    class Watch(treadle.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                raise KeyError("crash")

    with pytest.raises(KeyError):
        fit(ModelCheckpoint("run", monitor="val/loss"), Watch(), max_epochs=6)
    assert names() == ["epoch=1-step=8.ckpt", "last.ckpt"] and step_in("run/last.ckpt") == 12


def test_a_slash_in_a_metrics_name_makes_no_folder():
    fit(ModelCheckpoint("run", "{val/loss:.2f}", save_last=False), max_epochs=1)
    assert names() == ["val_loss=5.00.ckpt"]


def test_a_step_trigger_waits_for_a_score_of_the_weights_that_it_saves():
    keep = ModelCheckpoint("run", "{step}-{at}", monitor="at", save_top_k=-1, every_n_train_steps=4)
    fit(keep, max_epochs=2, val_check_interval=2)
    assert names() == ["last.ckpt", "step=4-at=4.0.ckpt", "step=8-at=8.0.ckpt"]


@pytest.mark.parametrize(("interval", "files"), [(timedelta(0), 4), (timedelta(hours=1), 0)])
def test_the_clock_can_be_the_trigger(interval, files):
    fit(ModelCheckpoint("run", save_top_k=-1, train_time_interval=interval), max_epochs=1)
    assert len(names()) == files + 1


def test_a_nan_score_ranks_last():
    keep = ModelCheckpoint("run", "{epoch}", monitor="val/loss")
    fit(keep, module=Scored([math.nan, 2.0, math.nan]), max_epochs=3)
    assert names() == ["epoch=1.ckpt", "last.ckpt"] and keep.best_model_score == 2


def test_last_is_whole_when_the_named_files_hold_weights_only():
    fit(ModelCheckpoint("run", "{epoch}", save_weights_only=True), max_epochs=2)
    assert names() == ["epoch=1.ckpt", "last.ckpt"]
    assert "optimizer_states" not in torch.load("run/epoch=1.ckpt")
    assert fit(ModelCheckpoint("run"), max_epochs=3, ckpt_path="last").global_step == 12


def test_parameters_that_are_not_finite_replace_nothing():
    class Diverges(Scored):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if self.global_step == 5 else 1)

    with pytest.warns(UserWarning) as caught:
        fit(ModelCheckpoint("run"), module=Diverges(), max_epochs=3)
    messages = [str(warning.message) for warning in caught]
    assert any("loss" in message and "step 5" in message for message in messages), messages
    assert any("No checkpoint was written at step 8" in message for message in messages)
    assert names() == ["epoch=0-step=4.ckpt", "last.ckpt"] and step_in("run/last.ckpt") == 4


@pytest.mark.parametrize("stop", [{"max_epochs": 3}, {"max_steps": 14}])
@pytest.mark.parametrize("relocate", [None, shutil.move, shutil.copytree])
def test_the_best_three_are_those_of_the_whole_run(stop, relocate):
    fit(top_three(), **stop)
    before, folder = names(), relocate("run", "moved") if relocate else "run"
    Path(folder, "epoch=9.ckpt").write_text("someone else's")
    keep = top_three(folder)
    fit(keep, max_epochs=6, ckpt_path=f"{folder}/last.ckpt")
    assert names(folder) == ["epoch=1.ckpt", "epoch=3.ckpt", "epoch=5.ckpt", "epoch=9.ckpt", "last.ckpt"]
    assert keep.best_model_path == os.path.realpath(f"{folder}/epoch=1.ckpt")
    assert relocate is not shutil.copytree or names() == before


def test_a_resume_into_another_folder_ranks_the_earlier_files_and_leaves_them():
    fit(top_three(), max_epochs=3)
    keep = top_three("other")
    fit(keep, max_epochs=6, ckpt_path="run/last.ckpt")
    assert [os.path.relpath(path) for path in keep.best_k_models] == [
        "other/epoch=1.ckpt",
        "other/epoch=3.ckpt",
        "other/epoch=5.ckpt",
    ]
    assert names() == ["epoch=0.ckpt", "epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]


def test_a_file_whose_deletion_was_cut_off_goes_on_resume():
    fit(ModelCheckpoint("run", "{epoch}"), max_epochs=2)
    shutil.copy("run/epoch=1.ckpt", "run/epoch=0.ckpt")
    fit(ModelCheckpoint("run", "{epoch}"), max_epochs=3, ckpt_path="last")
    assert names() == ["epoch=2.ckpt", "last.ckpt"]


def test_another_runs_files_are_not_overwritten():
    fit(ModelCheckpoint("run", "model"), max_epochs=2)
    fit(ModelCheckpoint("run", "model"), max_epochs=1)
    steps = {name: step_in(f"run/{name}") for name in names()}
    assert steps == {"model.ckpt": 8, "last.ckpt": 8, "model-v1.ckpt": 4, "last-v1.ckpt": 4}


def test_two_callbacks_share_a_folder_and_a_resume():
    def both():
        return top_three(), ModelCheckpoint("run", "{step}", every_n_train_steps=2)

    fit(*both(), max_epochs=3)
    fit(*both(), max_epochs=6, ckpt_path="last")
    assert names() == ["epoch=1.ckpt", "epoch=3.ckpt", "epoch=5.ckpt", "last.ckpt", "step=24.ckpt"]


def test_a_url_serves_as_the_folder(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    fit(top_three(url), max_epochs=3)
    trainer = fit(top_three(url), max_epochs=6, ckpt_path="last")
    kept = sorted(map(os.path.basename, fsspec.filesystem("memory").ls(url, detail=False)))
    assert kept == ["epoch=1.ckpt", "epoch=3.ckpt", "epoch=5.ckpt", "last.ckpt"]
    assert trainer.ckpt_path == f"{url}/last.ckpt" and os.listdir() == []
    assert Scored.load_from_checkpoint(f"{url}/last.ckpt").layer.bias.equal(trainer.module.layer.bias)


def test_a_folder_that_cannot_be_written_fails_before_training():
    Path("file").touch()
    module = Scored()
    bias = module.layer.bias.item()
    with pytest.raises(OSError, match="cannot be written"):
        fit(ModelCheckpoint("file/run"), module=module, max_epochs=1)
    assert module.layer.bias.item() == bias


def test_a_failed_write_fails_the_run_and_keeps_the_older_files(monkeypatch):
    save = torch.save

    def save_until_full(content, file):
        if content["global_step"] > 4:
            raise OSError(28, "No space left on device")
        save(content, file)

    monkeypatch.setattr(torch, "save", save_until_full)
    with pytest.raises(OSError, match=r"step=8\.ckpt.*No space left"):
        fit(ModelCheckpoint("run"), max_epochs=6)
    assert names() == ["epoch=0-step=4.ckpt", "last.ckpt"] and step_in("run/last.ckpt") == 4


def test_save_on_exception_adds_a_file_and_replaces_none():
    class Fails(Scored):
        def on_before_backward(self, loss):
            assert self.global_step < 6

    with pytest.raises(AssertionError):
        fit(ModelCheckpoint("run", save_on_exception=True), module=Fails(), max_epochs=2)
    assert names() == ["epoch=0-step=4.ckpt", "epoch=1-step=6.ckpt", "last.ckpt"]
    assert step_in("run/last.ckpt") == 4


def test_a_monitor_that_is_never_logged_is_an_error_that_lists_the_names():
    with pytest.raises(Exception, match=r"val_loss(?s:.*)val/loss"):
        fit(ModelCheckpoint("run", monitor="val_loss"), max_epochs=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "least"}, "'min' or 'max'"),
        ({"save_top_k": 2}, "needs a monitor"),
        ({"save_top_k": -2}, "at least -1"),
        ({"every_n_epochs": 1, "every_n_train_steps": 1}, "only one of"),
        ({"train_time_interval": 60}, "timedelta"),
        ({"filename": "{epoch"}, "not a valid template"),
        ({"filename": "last"}, "written anyway"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ModelCheckpoint(**arguments)
