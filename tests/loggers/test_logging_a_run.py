"""Loggers under a real Trainer."""

import csv

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import treadle
from treadle.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger


class Line(treadle.Module):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.line = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))
        self.example_input_array = torch.ones(2, 1)

    def forward(self, x):
        return self.line(x)

    def training_step(self, x):
        loss = (self(x) - x).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, x):
        self.log("val", self(x).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


class Stop(treadle.Callback):
    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_after_update(self, trainer, module):
        if trainer.global_step == self.step:
            self.how(trainer)


def crash(trainer):
    raise ZeroDivisionError


def fit(root, loggers, *callbacks, ckpt_path=None, max_epochs=3):
    treadle.seed_everything(0)
    trainer = treadle.Trainer(
        accelerator="cpu",
        default_root_dir=root,
        logger=loggers,
        callbacks=list(callbacks),
        max_epochs=max_epochs,
        log_every_n_steps=2,
    )
    trainer.fit(Line(), list(torch.rand(5, 4, 1)), list(torch.rand(2, 4, 1)), ckpt_path=ckpt_path)
    return trainer


def pair(root):
    return [TensorBoardLogger(root, "board"), CSVLogger(root, "table")]


def logged(root):
    board = EventAccumulator(str(root / "board/version_0")).Reload()
    curves = {name: [(e.step, e.value) for e in board.Scalars(name)] for name in board.Tags()["scalars"]}
    return curves, list(csv.DictReader((root / "table/version_0/metrics.csv").read_text().splitlines()))


@pytest.mark.parametrize("step", [6, 7, 10, 15])
@pytest.mark.parametrize("how", [crash, treadle.Trainer.terminate])
def test_a_stop_and_a_resume_log_what_no_stop_does(step, how, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    fit(whole, pair(whole))
    if how is crash:
        with pytest.raises(ZeroDivisionError):
            fit(broken, pair(broken), Stop(step, how))
    else:
        fit(broken, pair(broken), Stop(step, how))
    fit(broken, pair(broken), ckpt_path="last")
    assert logged(broken) == logged(whole)
    assert [step for step, _ in logged(whole)[0]["val"]] == [5, 10, 15]
    assert sorted(path.name for path in broken.glob("*/version_*")) == ["version_0", "version_0"]


def test_a_tensorboard_that_stays_open_shows_no_step_twice(tmp_path):
    live = EventMultiplexer()

    def steps(tag):
        live.AddRunsFromDirectory(str(tmp_path / "board")).Reload()
        return [event.step for event in live.Tensors("version_0", tag)]

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, pair(tmp_path), Stop(9, crash))
    assert steps("loss_step") == [2, 4, 6, 8, 9]
    trainer = fit(tmp_path, pair(tmp_path), ckpt_path="last")
    assert steps("loss_step") == [2, 4, 6, 8, 10, 12, 14, 15]
    trainer.validate(Line(), list(torch.rand(2, 4, 1)))
    later = treadle.Trainer(accelerator="cpu", logger=TensorBoardLogger(tmp_path, "board", 0))
    later.validate(Line(), list(torch.rand(2, 4, 1)))
    assert steps("loss_step") == [2, 4, 6, 8, 10, 12, 14, 15]
    assert (steps("val")[:3], len(steps("val"))) == ([5, 10, 15], 5)


def test_resuming_a_finished_run_changes_no_point(tmp_path):
    fit(tmp_path, pair(tmp_path))
    before = logged(tmp_path)
    fit(tmp_path, pair(tmp_path), ckpt_path="last")
    assert logged(tmp_path) == before


def test_the_graph_is_logged_and_training_is_the_same(tmp_path):
    with_graph, without = (fit(tmp_path, TensorBoardLogger(tmp_path, log_graph=on)) for on in (True, False))
    assert EventAccumulator(with_graph.log_dir).Reload().Tags()["graph"]
    assert not EventAccumulator(without.log_dir).Reload().Tags()["graph"]
    assert torch.equal(with_graph.module.line[1].weight, without.module.line[1].weight)


def test_a_logger_with_lightnings_four_members_works(tmp_path):
    class Memory(Logger):
        name, version = "memory", 0

        def __init__(self):
            self.experiment = []

        def log_metrics(self, metrics, step=None):
            self.experiment.append((step, metrics))

        def log_hyperparams(self, params):
            self.params = dict(params)

    fit(tmp_path, memory := Memory())
    assert [step for step, metrics in memory.experiment if "val" in metrics] == [5, 10, 15]
    assert memory.params == {"lr": 0.1}


def test_mlflow_gets_a_resumed_run_and_its_checkpoints(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    first, second = (
        MLFlowLogger(tracking_uri=(tmp_path / "runs").as_uri(), log_model=True) for _ in range(2)
    )
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, first, Stop(9, crash))
    fit(tmp_path, second, ckpt_path="last")
    client = second.experiment
    assert second.run_id == first.run_id
    steps = sorted(point.step for point in client.get_metric_history(second.run_id, "loss_step"))
    assert steps == [2, 4, 6, 8, 9, 10, 12, 14, 15]  # The crash wrote 9, and MLflow deletes nothing.
    assert "checkpoints/last.ckpt" in [
        file.path for file in client.list_artifacts(second.run_id, "checkpoints")
    ]


def test_a_dry_run_writes_nothing_and_leaves_the_loggers_usable(tmp_path):
    loggers = pair(tmp_path / "logs")
    treadle.Trainer(accelerator="cpu", fast_dev_run=True, logger=loggers).fit(Line(), [torch.ones(2, 1)])
    assert not (tmp_path / "logs").exists()
    fit(tmp_path / "logs", loggers)
    assert len(logged(tmp_path / "logs")[0]["val"]) == 3
