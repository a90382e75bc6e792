"""A path starts a new run, and leaves its parent as it is."""

import pickle
from pathlib import Path

import pytest
import torch
from checkpoints.experiments import build, contents, make_trainer, weights

from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger, TensorBoardLogger

LAYOUTS = {
    "default": lambda: {},
    "no logger": lambda: {"logger": False},
    "dirpath": lambda: {"callbacks": ModelCheckpoint("saves")},
    "dirpath, overwriting": lambda: {
        "callbacks": ModelCheckpoint("saves", "model", enable_version_counter=False)
    },
    "version": lambda: {"logger": CSVLogger(".", version="base")},
    "number": lambda: {"logger": TensorBoardLogger(".", version=0)},
}
NAMED = [name for name in LAYOUTS if name not in ("default", "no logger")]


def fork_elsewhere(path, **settings):
    make_trainer("elsewhere", max_epochs=4).fit(module := build(**settings), ckpt_path=path)
    return weights(module)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("setting", ["target", "momentum"])
def test_two_variants_leave_their_base_alone(layout, setting):
    base = make_trainer(**LAYOUTS[layout]())
    path, before = base.fit(build()).last_checkpoint, contents()
    for value in (0.7, 0.2):
        trainer = make_trainer(max_epochs=4, **LAYOUTS[layout]())
        result = trainer.fit(module := build(**{setting: value}), ckpt_path=path)
        assert contents().items() >= before.items()
        assert weights(module) == fork_elsewhere(path, **{setting: value}) != fork_elsewhere(path)
        assert (trainer.run_record.parent_path, trainer.run_record.parent_id) == (path, base.run_record.id)
        assert trainer.run_record.id != base.run_record.id
        assert torch.load(result.last_checkpoint)["global_step"] == 12
        assert layout == "no logger" or trainer.log_dir != base.log_dir
        before = contents()


@pytest.mark.parametrize("layout", ["default", "no logger"])
def test_an_unchanged_run_that_is_not_named_is_forked_too(layout):
    path, before = make_trainer(**LAYOUTS[layout]()).fit(build()).last_checkpoint, contents()
    result = make_trainer(max_epochs=4, **LAYOUTS[layout]()).fit(build(), ckpt_path=path)
    assert contents().items() >= before.items() and Path(result.last_checkpoint).parent != Path(path).parent


@pytest.mark.parametrize("layout", NAMED)
@pytest.mark.parametrize("file", ["last_checkpoint", "best_checkpoint"])
def test_an_unchanged_run_that_is_named_again_is_continued(layout, file):
    first, second = make_trainer(**LAYOUTS[layout]()), make_trainer(max_epochs=4, **LAYOUTS[layout]())
    stopped = first.fit(build())
    result = second.fit(module := build(), ckpt_path=getattr(stopped, file))
    assert (result.last_checkpoint, second.log_dir) == (stopped.last_checkpoint, first.log_dir)
    assert (second.run_record.id, second.run_record.parent_path) == (first.run_record.id, None)
    make_trainer("elsewhere", max_epochs=4).fit(unbroken := build())
    assert weights(module) == weights(unbroken)


def test_going_back_to_an_earlier_file_keeps_the_newer_ones():
    def fit(epochs, ckpt_path=None):
        saver = ModelCheckpoint("saves", monitor="val", mode="max", save_top_k=2)
        return make_trainer(max_epochs=epochs, callbacks=saver).fit(build(), ckpt_path=ckpt_path)

    fit(4)
    before = contents()
    result = fit(6, min(map(str, Path("saves").glob("epoch=*"))))
    assert contents().items() >= before.items() and result.last_checkpoint.endswith("saves/last-v1.ckpt")


def test_the_same_trainer_forks_its_own_run():
    trainer = make_trainer(logger=CSVLogger("."))
    path, before = trainer.fit(build()).last_checkpoint, contents()
    trainer.max_epochs = 4
    result = trainer.fit(module := build(target=3.0), ckpt_path=path)
    assert contents().items() >= before.items() and "version_1" in result.best_checkpoint
    assert weights(module) == fork_elsewhere(path, target=3.0)


@pytest.mark.parametrize(("settings", "epoch"), [({}, 1), ({"target": 3.0}, 2), ({"momentum": 0.1}, 2)])
def test_the_parents_best_counts_only_with_the_same_settings(settings, epoch):
    path = make_trainer(callbacks=ModelCheckpoint(monitor="val")).fit(build()).last_checkpoint
    fork = make_trainer(max_epochs=4, callbacks=ModelCheckpoint(monitor="val"))
    assert (
        f"version_1/checkpoints/epoch={epoch}" in fork.fit(build(**settings), ckpt_path=path).best_checkpoint
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fork_is_resumed_in_its_own_folder(layout):
    path, before = make_trainer(**LAYOUTS[layout]()).fit(build()).last_checkpoint, contents()
    first, second = (make_trainer(max_epochs=epochs, **LAYOUTS[layout]()) for epochs in (3, 4))
    stopped = first.fit(build(target=3.0), ckpt_path=path)
    resumed = second.fit(module := build(target=3.0), ckpt_path="last")
    assert (resumed.last_checkpoint, second.log_dir) == (stopped.last_checkpoint, first.log_dir)
    assert second.run_record.parent_path == path and contents().items() >= before.items()
    assert weights(module) == fork_elsewhere(path, target=3.0)


def test_a_trainer_pickles_after_a_fit():
    trainer = make_trainer()
    result = trainer.fit(module := build())
    copy = pickle.loads(pickle.dumps(trainer))
    assert (copy.global_step, copy.checkpoint_callback.best_model_path) == (6, result.best_checkpoint)
    assert copy.test(module, ckpt_path="best", verbose=False).metrics == trainer.test(verbose=False).metrics
