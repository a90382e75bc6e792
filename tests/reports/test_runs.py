import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import Net, listener, loader, trainer

import treadle
from treadle.__main__ import main
from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger

FORMAT_1 = Path(__file__).parents[1] / "checkpoints" / "format_1"


class Scripted(Net):
    """Its validation score in each epoch is given, times `lr`."""

    def __init__(self, lr=0.1, note="", scores=(3.0, 1.0, 2.0)):
        super().__init__()
        self.save_hyperparameters()

    def validation_step(self, batch):
        self.log("val", self.hparams.scores[self.current_epoch % 3] * self.hparams.lr)

    def test_step(self, batch):
        self.log("accuracy", self.hparams.lr)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, weight_decay=self.weight_decay)
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)]

    weight_decay = 0.0


def logging_trainer(*callbacks, mode="min", **options):
    saver = ModelCheckpoint(monitor="val", mode=mode)
    defaults = {"logger": None, "max_epochs": 3, "enable_checkpointing": True}
    return trainer(callbacks=[saver, *callbacks], **defaults | options)


def fit(model, *callbacks, ckpt_path=None, **options):
    return logging_trainer(*callbacks, **options).fit(model, loader(), loader(4), ckpt_path=ckpt_path)


def summary(version=0):
    return json.loads(Path(f"treadle_logs/version_{version}/treadle-summary.json").read_text())


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        main(words)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in words else output

    return run


def test_the_summary_has_the_settings_the_outcome_and_the_time():
    treadle.seed_everything(7)
    run = fit(Scripted(0.5), gradient_clip_val=2.0)
    written = summary()
    expected = {"lr": 0.5, "seed": 7, "optimizer": "SGD", "optimizer.lr": 0.5, "loader.batch_size": 4}
    expected |= {"scheduler": "LinearLR", "scheduler.start_factor": 0.5, "trainer.gradient_clip_val": 2}
    assert expected.items() <= written["settings"].items()
    assert (written["status"], written["stop_reason"], written["global_step"]) == (
        "finished",
        "max_epochs",
        15,
    )
    assert written["best"] == {
        "monitor": "val",
        "mode": "min",
        "score": 0.5,
        "checkpoint": run.best_checkpoint,
    }
    assert [written[f"{which}_metrics"]["val"] for which in ("last", "lowest", "highest")] == [1.0, 0.5, 1.5]
    assert 0 < written["duration_seconds"] == pytest.approx(sum(written["time"].values()))


def test_a_resume_goes_on_in_the_same_summary_and_a_finished_run_leaves_it_alone():
    stop = listener(on_train_epoch_start=lambda trainer: trainer.current_epoch == 2 and trainer.terminate())
    fit(Scripted(), stop)
    stopped = summary()
    run = fit(Scripted(), ckpt_path="last")
    resumed = summary()
    assert (stopped["status"], stopped["stop_reason"], resumed["status"]) == (
        "interrupted",
        "terminated",
        "finished",
    )
    assert (resumed["id"], resumed["started_at"]) == (stopped["id"], stopped["started_at"])
    assert resumed["highest_metrics"]["val"] == pytest.approx(0.3)
    assert resumed["time"]["step"] == pytest.approx(stopped["time"]["step"] + run.time.step)
    again = fit(Scripted(), ckpt_path="last")
    assert summary() == resumed and again.last_epoch.stack().equal(run.last_epoch.stack())


def test_a_failed_a_live_and_a_killed_run_are_told_apart(command):
    def look(trainer):
        seen.append([run["status"] for run in command("runs", "--json")])
        shutil.copytree(trainer.log_dir, "copy", ignore=shutil.ignore_patterns(".*"))  # As a kill leaves it.
        raise ZeroDivisionError

    seen = []
    with pytest.raises(ZeroDivisionError):
        fit(Scripted(), listener(on_train_epoch_start=look))
    assert seen == [["running"]] and summary()["error"] == "ZeroDivisionError"
    statuses = {run["run"]: run["status"] for run in command("runs", "--json")}
    assert statuses == {"copy": "killed", "treadle_logs/version_0": "failed"}


def test_runs_shows_only_the_settings_that_differ_with_the_best_first(command):
    fit(Scripted(0.3))
    fit(Scripted(0.1))
    decayed = Scripted(0.2)
    decayed.weight_decay = 0.01
    fit(decayed)
    rows = command("runs", "treadle_logs", "--json")
    assert list(rows[0]) == [
        "run",
        "status",
        "step",
        *rows[0].keys() & {"seconds"},
        "lr",
        "optimizer.weight_decay",
        "best val",
        "val",
    ]
    assert [(row["run"], row["best val"]) for row in rows] == [
        ("version_1", 0.1),
        ("version_2", 0.2),
        ("version_0", 0.3),
    ]
    assert [row["lr"] for row in command("runs", "--json", "--sort", "val", "--mode", "max")] == [
        0.3,
        0.2,
        0.1,
    ]
    header, _, first, *_ = command("runs", "treadle_logs").splitlines()
    assert header.endswith("best val  val") and first.startswith("version_1  finished")


def test_a_run_from_a_script_does_not_differ_by_having_no_config(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = {"model": {"class_path": f"{__name__}.Scripted"}, "trainer": {"max_epochs": 3}}
    Path("run.yaml").write_text(json.dumps(config))
    for lr in (0.1, 0.2):
        experiment = treadle.load_config("run.yaml", {"model.lr": lr})
        experiment.trainer.fit(experiment.model, loader(), loader(4))
    fit(Scripted(0.3))
    rows = command("runs", "--json")
    assert [row["lr"] for row in rows] == [0.1, 0.2, 0.3]
    assert not [name for name in rows[0] if name.startswith("model.")]


def test_an_evaluation_of_the_monitored_metric_is_ranked_in_the_monitors_mode(command):
    for lr in (0.1, 0.2):
        fitter, model = logging_trainer(mode="max"), Scripted(lr)
        fitter.fit(model, loader(), loader())
        fitter.validate(model, loader())
    assert [row["lr"] for row in command("runs", "--json", "--sort", "validate:val")] == [0.2, 0.1]


def test_the_metric_that_most_runs_monitor_ranks_them(command):
    fit(Scripted(0.2), mode="max")
    for lr in (0.3, 0.1):
        fit(Scripted(lr))
    fit(Scripted(0.4))
    fit(Scripted(0.5), mode="max")
    assert [row["lr"] for row in command("runs", "--json")] == [0.1, 0.2, 0.3, 0.4, 0.5]


def test_a_reader_that_stops_early_causes_no_error(monkeypatch):
    fit(Scripted())
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        main(["runs", "--csv"])
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_a_fork_names_its_parent_and_has_extremes_of_its_own(command):
    base = fit(Scripted(0.1))
    fit(Scripted(1.0), ckpt_path=base.last_checkpoint, max_epochs=4)
    assert summary(1)["parent_id"] == summary(0)["id"] and summary(1)["lowest_metrics"] == {"val": 3.0}
    assert [row["parent"] for row in command("runs", "treadle_logs", "--json")] == [None, "version_0"]


def test_text_stays_text_and_a_diverged_run_comes_last(command):
    fit(Scripted(note="=1+1", scores=[float("nan")] * 3))
    fit(Scripted(note="\x1b[2J,\n"))
    assert summary()["last_metrics"] == {"val": "nan"}
    rows = list(csv.DictReader(io.StringIO(command("runs", "--csv"))))
    assert [row["note"] for row in rows] == ["\\x1b[2J,\\n", "'=1+1"]
    assert "\x1b" not in command("runs")


def test_an_evaluation_is_filed_under_its_run_and_makes_no_version(command):
    fit(Scripted(0.1))
    run = fit(Scripted(0.2))
    tester = trainer(logger=None)
    tester.test(Scripted(0.2), loader(), ckpt_path=run.best_checkpoint)
    assert Path(tester.log_dir).parent == Path("treadle_logs/version_1/evaluations").resolve()
    assert sorted(path.name for path in Path("treadle_logs").iterdir()) == ["version_0", "version_1"]
    rows = command("runs", "--json", "--sort", "accuracy")
    assert [(row["lr"], row["test:accuracy"]) for row in rows] == [(0.2, pytest.approx(0.2)), (0.1, None)]
    tester.fit(Scripted(0.3), loader())
    assert tester.log_dir.endswith("version_2")


def test_an_evaluation_after_a_fit_or_from_another_root_finds_its_run(command):
    fitter, model = logging_trainer(), Scripted(0.1)
    run = fitter.fit(model, loader(), loader())
    fitter.validate(model, loader())
    trainer(logger=CSVLogger("elsewhere")).test(model, loader(), ckpt_path=run.last_checkpoint)
    (row,) = command("runs", "treadle_logs", "--json")
    assert (row["validate:val"], row["test:accuracy"]) == pytest.approx((0.3, 0.1))


def test_runs_that_share_a_version_keep_a_summary_each(command):
    for lr in (0.1, 0.2):
        fit(Scripted(lr), logger=CSVLogger(".", version="shared"))
    assert [row["lr"] for row in command("runs", "--json")] == [0.1, 0.2]


def test_older_runs_and_runs_without_a_logger_are_read_from_their_checkpoints(command, capsys):
    shutil.copytree(FORMAT_1 / "between_epochs", "old")
    fit(Scripted(0.25), logger=False, default_root_dir="bare")
    Path("damaged").mkdir()
    for name in ("last.ckpt", "treadle-summary.json"):
        Path("damaged", name).write_text("[")
    rows = {row["run"]: row for row in command("runs", "--json")}
    old_step = torch.load(next(Path("old").rglob("last.ckpt")))["global_step"]
    steps = {name: row["step"] for name, row in rows.items()}
    assert steps == {"bare": 15, "old/treadle_logs/version_0": old_step}
    assert (rows["bare"]["best val"], rows["bare"]["val"]) == (0.25, 0.5)


def test_lightnings_runs_are_ranked_by_the_scores_in_their_checkpoints(command):
    for name, score in (("worse", 0.75), ("better", 0.25)):
        state = {"best_model_score": torch.tensor(score), "best_model_path": "best.ckpt"}
        checkpoint = {"pytorch-lightning_version": "2.6.0", "state_dict": {"weight": torch.ones(2)}}
        checkpoint["callbacks"] = {"ModelCheckpoint{'monitor': 'val', 'mode': 'min'}": state}
        Path(name).mkdir()
        torch.save(checkpoint, f"{name}/best.ckpt")
    rows = command("runs", "--json")
    assert [(row["run"], row["best val"]) for row in rows] == [("better", 0.25), ("worse", 0.75)]
    assert command("inspect", "worse/best.ckpt", "--json")["best"]["score"] == 0.75


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runs", "missing"], "There is no folder"),
        (["runs", "treadle_logs/version_0/hparams.yaml"], "is a file"),
        (["runs", "--sort", "vall"], "Did you mean 'val'"),
        (["inspect", "missing.ckpt"], "There is no checkpoint"),
        (["inspect", "treadle_logs"], "is a folder"),
        (["inspect", "treadle_logs/version_0/hparams.yaml"], "not a file of torch.save"),
    ],
)
def test_bad_input_is_named_without_a_traceback(words, message, capsys):
    fit(Scripted(), max_epochs=1)
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


def test_inspect_describes_a_checkpoint_without_reading_its_tensors(command):
    model = Scripted(0.5)
    path = Path(fit(model).last_checkpoint)
    weights = model.layers[0].weight.detach().cpu().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))  # A load would find the damage.
    described = command("inspect", str(path), "--json")
    assert described["weights"] == {"tensors": 4, "elements": 49, "bytes": 196, "dtypes": "float32"}
    assert (described["run"]["global step"], described["best"]["score"]) == (15, 0.5)
    assert (described["settings"]["optimizer.lr"], described["metrics"]) == (0.5, {"val": 1.0})
    assert "  global step  15" in command("inspect", str(path))
    old = next((FORMAT_1 / "within_validation").rglob("last.ckpt"))
    assert command("inspect", str(old), "--json")["file"]["resumable"]


def test_inspect_counts_the_frozen_weights_that_were_left_out(command):
    model = Scripted()
    model.pretrained = torch.nn.Linear(2, 2).requires_grad_(False)
    saving = trainer(callbacks=ModelCheckpoint(save_frozen=False), enable_checkpointing=True, max_epochs=1)
    weights = command("inspect", saving.fit(model, loader()).last_checkpoint, "--json")["weights"]
    assert (weights["tensors"], weights["frozen tensors left out"]) == (4, 2)


def test_runs_that_have_summaries_are_listed_without_importing_torch():
    fit(Scripted(), max_epochs=1)
    code = "import sys; from treadle.__main__ import main; main(['runs']); assert 'torch' not in sys.modules"
    assert "version_0" in subprocess.check_output([sys.executable, "-c", code], text=True)
