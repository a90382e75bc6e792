"""Unchanged programs that are built on Lightning give Lightning's results under `treadle run`.

`make test-libraries` runs these, in an environment of their own. Each script in quick_starts/ fits, predicts,
saves and loads, and writes what came of it to `outcome.pt`. Real Lightning is the oracle.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SCRIPTS = HERE / "quick_starts"
LAUNCHERS = {"lightning": [sys.executable], "treadle": [sys.executable, "-m", "treadle", "run"]}
CLI_CONFIG = ("--config", SCRIPTS / "conf/cli.yaml")
TWO_RANKS = ("trainer.devices=2", "+trainer.strategy=ddp")

pytestmark = pytest.mark.timeout(900)


def run(loop, script, *arguments, folder=None, unfused=True):
    """Run a script in a folder of its own. Return its outcomes, and the loop that each process trained on."""
    folder = Path(folder or loop).resolve()
    folder.mkdir(exist_ok=True)
    loops = folder / "loops.txt"
    loops.write_text("")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "observer"), os.environ.get("PYTHONPATH")])),
        "LOOPS_FILE": str(loops),
        "UNFUSED": "1" if unfused else "",
    }
    command = [*LAUNCHERS[loop], SCRIPTS / script, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return [torch.load(path) for path in sorted(folder.rglob("outcome.pt"))], loops.read_text().split()


def assert_same(outcome, expected):
    """Weights and predictions are equal bit for bit. Logged means may differ by float32 rounding."""
    assert outcome.keys() == expected.keys()
    for name in expected:
        tolerance = 1e-6 if name in ("scores", "history", "val_loss", "reported") else 0
        torch.testing.assert_close(
            outcome[name],
            expected[name],
            rtol=tolerance,
            atol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def compare(script, *arguments, processes=1):
    expected, loops = run("lightning", script, *arguments)
    assert expected and loops == ["lightning"] * processes
    outcomes, loops = run("treadle", script, *arguments)
    assert loops == ["treadle"] * processes
    for pair in zip(outcomes, expected, strict=True):
        assert_same(*pair)
    return outcomes


def test_pytorch_forecasting():
    (outcome,) = compare("with_forecasting.py")
    assert outcome["steps"] == 9 and outcome["forecast"].shape == (3, 4)


def test_darts():
    (outcome,) = compare("with_darts.py")
    assert torch.equal(outcome["loaded"], outcome["forecast"])


def test_chemprop():
    (outcome,) = compare("with_chemprop.py")
    assert outcome["steps"] == 12 and outcome["predictions"].shape == (7, 1)


def test_chemprops_own_command():
    rows = [f"{'C' * length}{group},{length}" for length in range(1, 16) for group in ("", "O", "N")]
    Path("molecules.csv").write_text("\n".join(["smiles,size", *rows]))
    program = Path(sysconfig.get_path("scripts"), "chemprop")
    options = ["-i", "../molecules.csv", "-o", "out", "--epochs=3", "--pytorch-seed=0", "--accelerator=cpu"]
    for loop in LAUNCHERS:
        assert run(loop, program, "train", *options)[1] == [loop]
    expected, predicted = (Path(loop, "out/model_0/test_predictions.csv").read_text() for loop in LAUNCHERS)
    assert predicted == expected


def test_scvi_stops_after_its_warm_up_and_loads_its_best_checkpoint():
    (outcome,) = compare("with_scvi.py")
    assert outcome["epochs"] == 4 + 1 + 2  # The warm-up, a first score, and the patience.
    assert torch.equal(outcome["latent"], outcome["best"])


def test_optuna_prunes_the_bad_trials():
    (outcome,) = compare("with_optuna.py")
    assert outcome["pruned"] == [False, True, False, True]


def test_a_hydra_sweep():
    narrow, wide = compare("with_hydra.py", "--multirun", "model.width=4,16")
    assert (len(narrow["predictions"]), len(wide["predictions"])) == (16, 4)


def test_a_hydra_application_with_two_ranks():
    compare("with_hydra.py", *TWO_RANKS, processes=2)


@pytest.mark.parametrize(
    ("arguments", "jobs"),
    [((), 1), (("hydra.run.dir=runs/${now:%M%S%f}", "--config-name", "ported"), 1), (("lr=1,2", "-m"), 2)],
)
def test_the_ranks_of_a_ported_hydra_application_share_its_output_folder(arguments, jobs):
    command = [sys.executable, SCRIPTS / "ported_hydra.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    outputs = [path.parent for path in Path().rglob(".hydra")]
    assert len(outputs) == jobs
    for output in outputs:
        assert [path.read_text() for path in sorted(output.glob("rank*"))] == [os.getcwd()] * 2
        assert [path.name for path in output.glob("treadle_logs/*")] == ["version_0"]


def test_a_cli_script_and_going_back_to_lightning():
    (fitted,) = compare("with_cli.py", "fit", *CLI_CONFIG)
    saved = [Path(loop, "logs/lightning_logs/version_0/config.yaml").read_text() for loop in LAUNCHERS]
    assert saved[0] == saved[1]

    checkpoint = Path("treadle/checkpoints/last.ckpt").resolve()
    options = ["--data.batch_size=16", "--ckpt_path", checkpoint]
    (predicted,), (expected,) = (run(loop, "with_cli.py", "predict", *options)[0] for loop in LAUNCHERS)
    assert_same(predicted, expected)
    assert_same({"weights": predicted["weights"]}, {"weights": fitted["weights"]})

    options += ["--trainer.max_epochs=4"]
    (resumed,), loops = run("lightning", "with_cli.py", "fit", *CLI_CONFIG, *options, folder="treadle")
    assert (fitted["steps"], resumed["steps"], loops) == (12, 16, ["lightning"])


@pytest.mark.parametrize(
    "script", ["with_forecasting.py", "with_darts.py", "with_chemprop.py", "with_scvi.py"]
)
def test_the_libraries_also_run_with_fused_adam(script):
    (outcome,), loops = run("treadle", script, unfused=False)
    assert loops == ["treadle"] and all(weight.isfinite().all() for weight in outcome["weights"].values())
