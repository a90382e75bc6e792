"""A name or a folder that a run once had may be another run's by the time that it goes on."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints.experiments import build, contents, make_trainer, weights

from treadle.callbacks import ModelCheckpoint

pytest_plugins = ["servers"]


def trained(epochs, **settings):
    trainer = make_trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(module := build(**settings))
    return weights(module)


def best_weights(trainer, **settings):
    trainer.test(module := build(**settings), ckpt_path="best", verbose=False)
    return weights(module)


def test_a_resume_spares_another_runs_file_with_a_name_that_it_gave_up():
    make_trainer(logger=False).fit(build())
    other = make_trainer(logger=False, max_epochs=1).fit(build(seed=1)).best_checkpoint
    assert other.endswith("epoch=0-step=3.ckpt")
    make_trainer(logger=False, max_epochs=3).fit(build(), ckpt_path="last")
    assert Path(other).exists()


def test_a_resume_does_not_rank_another_runs_file_with_the_name_of_its_best():
    os.remove(make_trainer(logger=False).fit(build()).best_checkpoint)
    other = make_trainer(logger=False).fit(build(seed=1)).best_checkpoint
    make_trainer(logger=False, max_epochs=3).fit(build(), ckpt_path="last")
    assert Path(other).exists()


@pytest.mark.parametrize("name", ["baseline", "version_7"])
def test_a_renamed_run_goes_on_in_its_folder(name):
    make_trainer().fit(build())
    os.rename("treadle_logs/version_0", "renamed")
    make_trainer().fit(build(seed=1))
    before = contents("treadle_logs/version_0")
    os.rename("renamed", f"treadle_logs/{name}")
    result = make_trainer(max_epochs=3).fit(module := build(), ckpt_path="last")
    assert result.last_checkpoint.endswith(f"{name}/checkpoints/last.ckpt") and weights(module) == trained(3)
    assert contents("treadle_logs/version_0") == before


def test_a_run_from_a_nested_root_does_not_take_the_folder_with_its_number():
    make_trainer("nested").fit(build())
    make_trainer().fit(build(seed=1))
    before = contents()
    result = make_trainer(max_epochs=3).fit(module := build(), ckpt_path="last")
    assert "version_1" in result.last_checkpoint and weights(module) == trained(3)
    assert contents().items() >= before.items()


def test_a_run_that_went_on_without_its_logger_is_resumed_from_its_newest_file():
    make_trainer(max_epochs=1).fit(build())
    newest = make_trainer(logger=False).fit(build(), ckpt_path="last").last_checkpoint
    trainer = make_trainer(max_epochs=3)
    trainer.fit(module := build(), ckpt_path="last")
    assert trainer.ckpt_path == newest and weights(module) == trained(3)


@pytest.mark.parametrize("relocate", [None, shutil.move, shutil.copytree])
def test_two_callbacks_with_one_filename_keep_their_bests_apart(relocate):
    def trainer(root, epochs):
        savers = [ModelCheckpoint(f"{root}/{mode}", "best", "val", mode=mode) for mode in ("min", "max")]
        return make_trainer(root, max_epochs=epochs, callbacks=savers)

    trainer("first", 4).fit(build())
    root = relocate("first", "second") if relocate else "first"
    assert best_weights(tester := trainer(root, 4)) == trained(2)
    result = trainer(root, 5).fit(build(), ckpt_path="last")
    assert tester.ckpt_path == result.best_checkpoint == os.path.realpath(f"{root}/min/best.ckpt")


def test_a_callback_that_another_trainer_has_used_since_does_not_give_that_ones_best():
    saver = ModelCheckpoint(monitor="val")
    first = make_trainer(callbacks=saver)
    first.fit(build())
    make_trainer(callbacks=saver).fit(build(target=2.0))
    assert best_weights(first) == trained(2)


@pytest.mark.parametrize("filename", [None, "best"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_fork_keeps_its_best_when_the_parent_replaces_that_file(request, filename, is_remote):
    root = request.getfixturevalue("s3").url if is_remote else "."

    def trainer(name, epochs):
        saver = ModelCheckpoint(f"{root}/{name}", filename, "val", mode="max")
        return make_trainer(max_epochs=epochs, callbacks=saver, logger=False)

    path = trainer("parent", 1).fit(build()).last_checkpoint
    trainer("fork", 2).fit(build(), ckpt_path=path)
    trainer("parent", 4).fit(build(), ckpt_path="last")
    assert best_weights(trainer("fork", 2)) == trained(1)
    assert trainer("fork", 3).fit(build(), ckpt_path="last").best_checkpoint.count("/fork/") == 1
    assert best_weights(trainer("fork", 3)) == trained(1)


def test_a_fork_of_an_early_file_does_not_inherit_a_best_that_came_later():
    def fit(epochs, ckpt_path=None):
        savers = [ModelCheckpoint(None, "best", "val", mode="max"), ModelCheckpoint(save_top_k=-1)]
        return make_trainer(max_epochs=epochs, callbacks=savers).fit(build(), ckpt_path=ckpt_path)

    early = Path(fit(4).last_checkpoint).with_name("epoch=0-step=3.ckpt")
    assert torch.load(fit(2, early).best_checkpoint)["global_step"] <= 6


def test_a_fork_without_a_logger_stays_in_its_folder_when_fit_is_called_again():
    path = make_trainer(logger=False).fit(build()).last_checkpoint
    trainer = make_trainer(logger=False, max_epochs=3)
    first = trainer.fit(module := build(target=2.0), ckpt_path=path)
    trainer.max_epochs = 4
    assert trainer.fit(module).last_checkpoint == first.last_checkpoint


def test_a_forks_copy_of_its_best_resumes_within_an_epoch_without_the_parent():
    def fit(root, steps, ckpt_path=None):
        saver = ModelCheckpoint(monitor="val")
        trainer = make_trainer(root, max_steps=steps, val_check_interval=2, callbacks=saver)
        return trainer.fit(build(), ckpt_path=ckpt_path)

    best = fit("fork", 4, fit("parent", 3).last_checkpoint).best_checkpoint
    shutil.rmtree("parent")
    resumed, unbroken = fit("second fork", 3, best), fit("unbroken", 3)
    assert torch.equal(resumed.last_epoch.cat("loss"), unbroken.last_epoch.cat("loss"))
