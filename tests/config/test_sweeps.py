"""Many configured runs in one folder, from the command line."""

from pathlib import Path

import pytest
import torch

VARIANTS = ["--optimizer.lr=0.05", "--optimizer.lr=0.01", "--seed_everything=8"]


def last(version):
    return f"treadle_logs/version_{version}/checkpoints/last.ckpt"


def weights(path):
    return {name: value.tolist() for name, value in torch.load(path)["state_dict"].items()}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_best_and_last_find_each_run_of_a_sweep(command):
    for variant in VARIANTS:
        command("fit", "-c", "base.yaml", variant)
    for version, variant in enumerate(VARIANTS):
        outcome = command("test", "-c", "base.yaml", variant, "--ckpt_path=best")
        assert f"version_{version}/checkpoints/epoch=" in outcome.err
        command("fit", "-c", "base.yaml", variant, "--ckpt_path=last", "--trainer.max_epochs=3")
        assert torch.load(last(version))["global_step"] == 9


@pytest.mark.parametrize(
    "change",
    [
        "--trainer.log_every_n_steps=1",
        "--trainer.profiler=simple",
        "--trainer.logger=false",
        "--trainer.logger.name=other",
        "--trainer.callbacks+=LearningRateMonitor",
        "--trainer.callbacks=null",
    ],
)
def test_what_cannot_change_the_result_may_differ_at_a_resume(change, command):
    command("fit", "-c", "base.yaml", "--trainer.max_epochs=1")
    outcome = command("fit", "-c", "base.yaml", "--ckpt_path=last", change)
    assert outcome.status == 0 and "Resuming from" in outcome.err, outcome.err
    newest = max(Path().rglob("last.ckpt"), key=lambda path: torch.load(path)["global_step"])
    command("fit", "-c", "base.yaml", "--trainer.logger.name=unbroken")
    assert weights(newest) == weights("unbroken/version_0/checkpoints/last.ckpt")


@pytest.mark.parametrize("config", [["-c", "base.yaml"], []], ids=["with a config", "without"])
def test_two_forks_train_at_their_own_rates_and_leave_the_base_alone(config, command):
    command("fit", "-c", "base.yaml")
    before = contents("treadle_logs/version_0")
    for version, rate in ((1, 0.01), (2, 0.002)):
        words = [*config, f"--optimizer.lr={rate}"]
        assert command("fit", *words, "--ckpt_path", last(0), "--trainer.max_epochs=3").status == 0
        saved = f"treadle_logs/version_{version}/config.yaml"
        assert command("fit", "-c", saved, "--ckpt_path=last", "--trainer.max_epochs=4").status == 0
        fork = torch.load(last(version))
        assert (fork["global_step"], fork["optimizer_states"][0]["param_groups"][0]["lr"]) == (12, rate)
    assert contents("treadle_logs/version_0") == before and weights(last(1)) != weights(last(2))
