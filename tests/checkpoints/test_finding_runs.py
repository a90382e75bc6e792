"""`"last"` and `"best"` mean this experiment's run, whatever else the folder holds."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints.experiments import Fit, build, contents, make_trainer, weights
from torch import nn

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.checkpoint.runs import lineage
from treadle.loggers import CSVLogger

OTHERS = {"target": 2.0, "seed": 1, "activation": nn.GELU}
LAYOUTS = {
    "log folders": lambda: {"callbacks": ModelCheckpoint(monitor="val")},
    "no logger": lambda: {"callbacks": ModelCheckpoint(monitor="val"), "logger": False},
    "one dirpath": lambda: {"callbacks": ModelCheckpoint("saves", monitor="val")},
}


def trained(epochs, root="alone", **settings):
    make_trainer(root, max_epochs=epochs).fit(module := build(**settings))
    shutil.rmtree(root)
    return weights(module)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_run_of_a_sweep_is_found_again(layout):
    sweep = [{}, *({name: value} for name, value in OTHERS.items())]
    for settings in sweep:
        make_trainer(max_epochs=3, **LAYOUTS[layout]()).fit(build(**settings))
    for settings in sweep:
        make_trainer(**LAYOUTS[layout]()).test(module := build(**settings), ckpt_path="best", verbose=False)
        assert weights(module) == trained(2, **settings)
        make_trainer(max_epochs=4, **LAYOUTS[layout]()).fit(module := build(**settings), ckpt_path="last")
        assert weights(module) == trained(4, **settings)
    assert len(list(Path().rglob("last*.ckpt"))) == len(sweep)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(("entry", "alias"), [("fit", "last"), ("fit", "best"), ("test", "best")])
def test_only_other_experiments_is_an_error_that_lists_the_difference(name, entry, alias):
    make_trainer().fit(build())
    before = contents()
    remedies = "own default_root_dir.*pass its path"
    with pytest.raises(treadle.CheckpointError, match=rf"(?s)\n  {name}: .* in the checkpoint, .*{remedies}"):
        getattr(make_trainer(), entry)(build(**{name: OTHERS[name]}), ckpt_path=alias)
    assert contents() == before


def test_an_unrelated_class_with_the_same_arguments_is_another_experiment():
    methods = {name: value for name, value in vars(Fit).items() if callable(value) and name != "__init__"}
    make_trainer().fit(original := build())
    other = type("Other", (treadle.Module,), methods)()
    other.save_hyperparameters(dict(original.hparams))
    with pytest.raises(treadle.CheckpointError, match="class: Fit in the checkpoint, Other now"):
        make_trainer().fit(other, ckpt_path="last")


def test_a_hyperparameter_that_is_assigned_before_the_fit_counts():
    make_trainer().fit(build())
    module = build()
    module.hparams.target = 3.0
    with pytest.raises(treadle.CheckpointError, match=r"target: 1.* in the checkpoint, 3"):
        make_trainer().fit(module, ckpt_path="last")


def test_hyperparameters_that_training_changes_match_before_and_after():
    class Annealed(Fit):
        def on_train_epoch_end(self):
            self.hparams.target /= 2
            treadle.seed_everything(self.current_epoch + 5, verbose=False)

    treadle.seed_everything(0, verbose=False)
    path = make_trainer().fit(Annealed()).last_checkpoint
    assert make_trainer().fit(Annealed(), ckpt_path="last").last_checkpoint == path
    loaded = Annealed.load_from_checkpoint(path, activation=nn.Tanh)
    assert make_trainer().fit(loaded, ckpt_path="last").last_checkpoint == path


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"num_workers": 2}, {}),
        ({}, {"log_every_n_steps": 1}),
        ({}, {"profiler": "simple"}),
        ({}, {"logger": False}),
    ],
    ids=str,
)
def test_what_cannot_change_the_result_may_differ(settings, options):
    make_trainer(max_epochs=1).fit(build())
    trainer = make_trainer(**options)
    trainer.fit(module := build(**settings), ckpt_path="last")
    assert trainer.ckpt_path and weights(module) == trained(2)


@pytest.mark.parametrize(("limits", "is_same"), [((1, 2), True), ((9, 9), False)])
def test_a_hyperparameter_is_a_limit_only_if_the_trainer_has_it_too(limits, is_same):
    def job(epochs, limit):
        module = build()
        module.save_hyperparameters({"max_epochs": epochs})
        return make_trainer(max_epochs=limit, max_steps=3 * epochs).fit(module, ckpt_path="last")

    job(1, limits[0])
    if is_same:
        assert len(job(2, limits[1]).history) == 2
    else:
        with pytest.raises(treadle.CheckpointError, match="max_epochs: 1"):
            job(2, limits[1])


def test_an_evaluation_without_a_seed_takes_the_only_run_and_refuses_to_choose(monkeypatch):
    def evaluate():
        monkeypatch.setattr(treadle.rng, "_last_seed", None)
        make_trainer().test(module := Fit(), ckpt_path="last", verbose=False)
        return weights(module)

    make_trainer().fit(first := build(seed=1))
    assert evaluate() == weights(first)
    make_trainer().fit(build(seed=2))
    with pytest.raises(treadle.CheckpointError, match="differs in seed"):
        evaluate()


def test_a_trainers_own_best_is_not_given_to_another_experiment():
    make_trainer().fit(first := build(target=2.0))
    trainer = make_trainer()
    trainer.fit(build())
    trainer.test(module := build(target=2.0), ckpt_path="best", verbose=False)
    assert weights(module) == weights(first)


def test_folds_that_differ_only_in_their_loggers_name_each_find_their_own():
    def job(fold, epochs, ckpt_path):
        return make_trainer(max_epochs=epochs, logger=CSVLogger(".", f"fold{fold}")).fit(
            build(), ckpt_path=ckpt_path
        )

    paths = [job(fold, 1, None).last_checkpoint for fold in range(2)]
    assert [job(fold, 2, "last").last_checkpoint for fold in range(2)] == paths


def test_folds_with_a_version_each_start_afresh_and_then_continue_their_own():
    def job(fold, epochs):
        trainer = make_trainer(max_epochs=epochs, logger=CSVLogger(".", version=f"fold{fold}"))
        return trainer.fit(build(), ckpt_path="last").last_checkpoint, trainer.ckpt_path

    paths, resumed = zip(*[job(fold, 1) for fold in range(2)], strict=True)
    assert resumed == (None, None)
    assert [job(fold, 2) for fold in range(2)] == [(path, path) for path in paths]


def test_the_newest_run_is_told_by_its_content_and_not_by_a_copys_date():
    old = make_trainer(max_epochs=1).fit(build()).last_checkpoint
    new = make_trainer().fit(build()).last_checkpoint
    os.utime(old, (4e9, 4e9))
    assert make_trainer().fit(build(), ckpt_path="last").last_checkpoint == new


def test_a_damaged_file_is_not_taken_for_no_run():
    last = Path(make_trainer().fit(build()).last_checkpoint)
    last.write_bytes(last.read_bytes()[:500])
    with pytest.raises(treadle.CheckpointError, match="truncated or damaged"):
        make_trainer().fit(build(), ckpt_path="last")


def test_a_requeued_job_goes_on_with_each_of_its_fits(monkeypatch):
    def script(job, restarts, limits):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(lineage, "_FITS_IN_THIS_PROCESS", iter(range(9)))
        return [make_trainer(max_steps=limit).fit(build()) for limit in limits]

    first = script("7", 0, [6, 2])
    other_job = script("8", 1, [1])
    second = script("7", 1, [6, 6])
    assert [run.last_checkpoint for run in second] == [run.last_checkpoint for run in first]
    assert other_job[0].global_step == 1
    assert [torch.load(run.last_checkpoint)["global_step"] for run in second] == [6, 6]
