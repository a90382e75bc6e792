"""Runs from a config: their numbers, their saved config, and what can be done with their checkpoints."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
import yaml

import treadle
from treadle import load_config
from treadle.config.classes import add_import_paths


def last(folder="treadle_logs/version_0"):
    return f"{folder}/checkpoints/last.ckpt"


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def test_a_configured_run_equals_the_loop_written_by_hand():
    experiment = load_config(
        "base.yaml", {"lr_scheduler": {"class_path": "ExponentialLR", "gamma": 0.5, "interval": "step"}}
    )
    experiment.fit()

    toy = sys.modules["toy"]
    torch.manual_seed(7)
    model, data = toy.Line(width=5), toy.Points()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        for batch in data.train_dataloader():
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
            scheduler.step()
    assert_same(experiment.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("keys", ["monitor: val/loss, init_args: {", "init_args: {monitor: val/loss, "])
def test_a_plateau_scheduler_follows_its_monitor(keys, write):
    text = f"lr_scheduler: {{class_path: ReduceLROnPlateau, {keys}patience: 0, threshold: 0.999}}}}"
    experiment = load_config(["base.yaml", write(text)], {"trainer.max_epochs": 3})
    experiment.fit()
    assert experiment.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.1**2)


def test_schedulers_inside_a_scheduler_share_its_optimizer():
    schedulers = [{"class_path": "ConstantLR", "factor": 0.1}, {"class_path": "ExponentialLR", "gamma": 0.5}]
    spec = {"class_path": "SequentialLR", "schedulers": schedulers, "milestones": [2], "interval": "step"}
    experiment = load_config("base.yaml", {"lr_scheduler": spec})
    experiment.fit()
    assert experiment.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.5**4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_optimizes_its_own_parameters(duplicate):
    twin = duplicate(load_config("base.yaml").model)
    assert twin.configure_optimizers().param_groups[0]["params"][0] is next(twin.parameters())


@pytest.mark.parametrize("seed", ["7", "true"])
def test_the_saved_config_reproduces_the_run_from_another_folder(seed, command, project, monkeypatch):
    command("fit", "-c", "base.yaml", "--seed_everything", seed, "--model.width", "6")
    saved = project / "treadle_logs/version_0/config.yaml"
    (project / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    sys.path.remove(str(project))
    del sys.modules["toy"]
    assert command("fit", "-c", saved).status == 0
    assert_same(weights(last()), weights(project / last()))
    assert Path("treadle_logs/version_0/config.yaml").read_text() == saved.read_text()


def test_last_continues_with_a_higher_limit_and_updates_the_saved_config(command):
    for epochs in (1, 3):
        assert (
            command("fit", "-c", "base.yaml", "--ckpt_path=last", "--trainer.max_epochs", epochs).status == 0
        )
    (saved,) = Path("treadle_logs").rglob("config*.yaml")
    straight = load_config("base.yaml", {"trainer.max_epochs": 3}).fit()
    assert_same(weights(last()), weights(straight.last_checkpoint))
    assert yaml.safe_load(saved.read_text())["trainer"]["max_epochs"] == 3
    assert yaml.safe_load(saved.read_text())["ckpt_path"] is None  # Or it would only find its finished run.


def test_last_refuses_another_experiment_and_changes_nothing(command):
    command("fit", "-c", "base.yaml")
    before = {path: path.read_bytes() for path in Path("treadle_logs").rglob("*.*")}
    outcome = command(
        "fit", "-c", "base.yaml", "--ckpt_path=last", "--optimizer.lr=0.1", "--trainer.max_epochs=3"
    )
    assert outcome.status == 2
    assert "optimizer.init_args.lr: 0.05 in the checkpoint, 0.1 now" in outcome.err
    assert "max_epochs" not in outcome.err
    assert {path: path.read_bytes() for path in Path("treadle_logs").rglob("*.*")} == before


def test_fit_ends_by_naming_its_metrics_and_its_checkpoint(command):
    ending = command("fit", "-c", "base.yaml").err.partition("FitResult: MAX_EPOCHS")[2]
    assert "val/loss" in ending and str(Path(last()).resolve()) in ending


def test_a_fork_names_a_changed_hyperparameter_once(command, write):
    write(
        "import toy\n"
        "class Saving(toy.Line):\n"
        "    def __init__(self, note: str = 'a'):\n"
        "        super().__init__()\n"
        "        self.save_hyperparameters()\n",
        "saving.py",
    )
    command("fit", "-c", "base.yaml", "--model", "saving.Saving")
    outcome = command("fit", "--ckpt_path", last(), "--model.note=b", "--trainer.max_epochs=3")
    assert "These differ: note: 'a' in the checkpoint, 'b' now.\n" in outcome.err


def test_evaluating_last_allows_other_data_and_leaves_the_saved_config(command):
    command("fit", "-c", "base.yaml")
    saved = Path("treadle_logs/version_0/config.yaml").read_text()
    words = ["test", "-c", "base.yaml", "--ckpt_path=last", "--trainer.logger.version=0"]
    assert command(*words, "--data.batch_size=3").status == 0
    assert command(*words, "--optimizer.lr=0.1").status == 2
    assert Path("treadle_logs/version_0/config.yaml").read_text() == saved


def test_the_users_own_config_is_not_overwritten(command):
    mine = Path("base.yaml").rename("config.yaml").read_text()
    for _ in range(2):
        command("fit", "-c", "config.yaml", "--trainer.logger=false", "--trainer.max_epochs=1")
    assert Path("config.yaml").read_text() == mine
    assert sorted(path.name for path in Path().glob("*.yaml")) == ["config-1.yaml", "config.yaml"]


@pytest.fixture
def trained():
    experiment = load_config("base.yaml")
    experiment.fit()
    Path("base.yaml").unlink()
    x, y = experiment.datamodule.points.tensors
    return experiment.model.eval().layers(x).detach(), y


@pytest.mark.parametrize(("entry", "name"), [("validate", "val/loss"), ("test", "test/loss")])
def test_a_checkpoint_is_enough_to_evaluate(entry, name, trained, command):
    table = command(entry, "--ckpt_path", last(), "--data.batch_size", "3").out
    (row,) = [line for line in table.splitlines() if name in line]
    (shown,) = [float(word) for word in row.split() if word[0].isdigit()]
    assert shown == pytest.approx(torch.nn.functional.mse_loss(*trained).item(), rel=1e-3)


def test_predict_writes_a_file_that_loads_safely(trained, command):
    for output in ([], ["--output", "out/mine.pt"]):
        path = command("predict", "--ckpt_path", last(), *output).err.split()[-1]
        batches = torch.load(path, weights_only=True)
        torch.testing.assert_close(torch.cat([batch["value"] for batch in batches]), trained[0])
    assert Path(path) == Path("out/mine.pt").resolve()


def test_a_file_cannot_ask_for_a_checkpoints_config(trained, command, write):
    outcome = command("test", "-c", write(f"ckpt_path: {last()}"))
    assert outcome.status == 2 and "There is no model" in outcome.err


def test_a_checkpoint_from_python_says_that_it_has_no_config(command):
    torch.save({"state_dict": {}}, "plain.ckpt")
    outcome = command("test", "--ckpt_path", "plain.ckpt")
    assert outcome.status == 2 and "holds no config" in outcome.err


def test_a_checkpoint_from_python_gives_the_model_its_hyperparameters(command):
    add_import_paths([str(Path.cwd())])
    from toy import Points, Scaled

    trainer = treadle.Trainer(max_epochs=1)
    path = trainer.fit(Scaled(scale=5.0, label="${oc.env:HOME}"), Points()).last_checkpoint
    words = ["test", "--model=toy.Scaled", "--data=toy.Points", "--ckpt_path", path]
    outcome = command(*words)
    assert outcome.out.split()[-2:] == ["scale", "5"]
    assert "These differ: label: '${oc.env:HOME}' in the checkpoint, '' now." in outcome.err
    outcome = command(*words, "--model.scale=2")
    assert outcome.out.split()[-2:] == ["scale", "2"] and "scale: 5 in the checkpoint, 2 now" in outcome.err


def test_a_config_with_every_default_of_lightnings_trainer_works(command, write):
    import inspect

    lightning = pytest.importorskip("lightning")
    parameters = inspect.signature(lightning.Trainer).parameters
    config = {
        "seed_everything": True,
        "trainer": {name: parameter.default for name, parameter in parameters.items()} | {"max_steps": 1},
        "model": {"class_path": "toy.Line", "init_args": {"width": 2}},
        "data": {"class_path": "toy.Points"},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "foreach": None}},
        "lr_scheduler": None,
        "ckpt_path": None,
        "weights_only": None,
    }
    assert command("fit", "-c", write(yaml.safe_dump(config))).status == 0
    assert torch.load(last())["global_step"] == 1


def saved_by_lightning(name):
    """A file that LightningCLI 2.6.6 wrote, with only its class paths changed."""
    text = Path(__file__).with_name(name).read_text().replace("TQDMProgressBar", "ProgressBar")
    text = text.replace("lightning.pytorch.cli.", "torch.optim.lr_scheduler.")
    Path(name).write_text(text.replace("class_path: lightning.pytorch.", "class_path: treadle."))
    return name


def test_a_config_that_lightnings_cli_saved_trains_to_lightnings_rate():
    experiment = load_config(saved_by_lightning("lightning_run.yaml"))
    assert experiment.fit().global_step == 9
    assert experiment.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(5e-4)
    assert [logger.name for logger in experiment.trainer.loggers] == ["lightning_logs"] * 2


def test_a_scripts_config_that_lightnings_cli_printed_builds():
    sys.path.insert(0, ".")
    import toy

    words = ["-c", saved_by_lightning("lightning_script.yaml"), "--trainer.logger.0.offline=true"]
    trainer = treadle.CLI(toy.Line, toy.Points, args=words, run=False).trainer
    built = [*trainer.loggers, trainer.profiler]
    assert [type(item).__name__ for item in built] == ["WandbLogger", "MLFlowLogger", "SimpleProfiler"]


def test_a_script_fills_in_its_classes_and_takes_flat_arguments(write):
    sys.path.insert(0, ".")
    import toy

    class Local(toy.Line):
        pass

    flat = write("model:\n  width: 2\n  inputs: ${data.inputs}\ndata:\n  inputs: 6\noptimizer: SGD\n")
    cli = treadle.CLI(Local, toy.Points, args=["fit", "-c", flat], trainer_defaults={"max_steps": 2})
    assert (type(cli.model), cli.model.layers[0].weight.shape, cli.result.global_step) == (Local, (2, 6), 2)
    built = treadle.CLI(toy.Line, args=["--model.width=9"], run=False)
    assert (built.model.width, built.result) == (9, None)


def test_a_hook_of_lightnings_cli_is_refused():
    with pytest.raises(TypeError, match="never be called"):
        type("Mine", (treadle.CLI,), {"add_arguments_to_parser": lambda self, parser: None})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["fit", "--help"],
            ["--trainer.max_epochs", "--lr_scheduler.interval", "--ckpt_path", "--model.help"],
        ),
        (["--model.help", "toy.Line"], ["--model.width", "The size of the hidden layer", "default: 4"]),
        (["--optimizer.help", "AdamW"], ["--optimizer.weight_decay"]),
        (["--trainer.callbacks.help", "EarlyStopping"], ["--trainer.callbacks.patience"]),
    ],
)
def test_help_comes_from_hints_and_docstrings(words, expected, command):
    outcome = command(*words)
    assert outcome.status == 0
    assert [item for item in expected if item not in " ".join(outcome.out.split())] == []
