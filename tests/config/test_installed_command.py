"""The installed command, run in a user's folder. A process is slow, so each run covers many cases."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import yaml

from treadle import load_config

TREADLE = str(Path(sysconfig.get_path("scripts"), "treadle"))

AS_PEOPLE_WRITE = """\
# Größe: 寸法
x-shared: &shared
  note: no
model:
  init_args:
    <<: *shared
data:
trainer:
  max_steps: 1_000
  max_time: 00:12:00:00
  logger: {init_args: {name: 1.10}}
  callbacks:
    - class_path: EarlyStopping
      init_args: {min_delta: 5e-4}
    - callbacks.Mine
"""


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, encoding="utf-8", timeout=120)


@pytest.mark.slow
def test_a_second_file_as_windows_saves_it_gives_the_same_run(write):
    later = write(AS_PEOPLE_WRITE.replace("\n", "\r\n").encode("utf-8-sig"))
    done = run(TREADLE, "fit", "--config", "base.yaml", "--config", later)
    assert done.returncode == 0, done.stderr

    (path,) = Path().rglob("1.10/version_0/config.yaml")
    saved = yaml.safe_load(path.read_text())
    stopping, checkpoint, mine = saved["trainer"]["callbacks"]
    assert (saved["trainer"]["max_steps"], saved["trainer"]["max_time"]) == (1000, "00:12:00:00")
    assert saved["model"]["init_args"]["note"] == "no"
    assert (stopping["init_args"]["min_delta"], stopping["init_args"]["patience"]) == (0.0005, 9)
    assert (checkpoint["init_args"]["monitor"], mine) == ("val/loss", {"class_path": "callbacks.Mine"})

    clean = load_config("base.yaml")
    clean.fit()
    weights = torch.load(path.parent / "checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(dict(weights), dict(clean.model.state_dict()), rtol=0, atol=0)


# Runs the installed script once for each file, in forks of one process, so that torch is imported once.
FOR_EACH_FILE = """
import gc, os, runpy, sys, torch
gc.freeze()
script, *files = sys.argv[1:]
for file in files:
    if os.fork() == 0:
        os.dup2(os.open(f"{file}.err", os.O_WRONLY | os.O_CREAT), 2)
        sys.argv = [script, "fit", "--config", "base.yaml", "--config", file]
        runpy.run_path(script, run_name="__main__")
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

BAD_FILES = {
    "misspelt.yaml": ("trainer:\n  max_epoch: 3", ["misspelt.yaml:2", "'max_epochs'"]),
    "twice.yaml": ("model: {}\nmodel: {}", ["twice.yaml:2", "twice.yaml:1"]),
    "object.yaml": ("model: !!python/object/apply:os.mkdir [made]", ["object.yaml:1", "tag"]),
}


def test_bad_input_is_two_lines(write):
    files = [write(text, name) for name, (text, _) in BAD_FILES.items()]
    done = run(sys.executable, "-P", "-c", FOR_EACH_FILE, TREADLE, *files)
    assert done.stdout.split() == ["2"] * len(files)
    for name, (_, phrases) in BAD_FILES.items():
        said = Path(f"{name}.err").read_text()
        assert len(said.splitlines()) == 2 and all(phrase in said for phrase in phrases)
    assert [path.name for path in Path().iterdir() if path.is_dir()] in ([], ["__pycache__"])


def test_the_module_form_keeps_the_traceback_of_the_users_code():
    done = run(sys.executable, "-m", "treadle", "fit", "-c", "base.yaml", "--model.fail=true")
    assert done.returncode == 1
    assert 'toy.py", line' in done.stderr and done.stderr.endswith("ValueError: the model's own complaint\n")


@pytest.mark.slow
def test_a_scripts_checkpoint_can_be_evaluated_without_the_script_running(command, write):
    script = Path("toy.py").read_text() + "\nif __name__ == '__main__':\n    treadle.CLI(Line, Points)\n"
    write(script, "scripts/train_toy.py")
    done = run(sys.executable, "scripts/train_toy.py", "fit", "--optimizer=SGD", "--trainer.max_steps=1")
    assert done.returncode == 0, done.stderr
    assert "test/loss" in command("test", "--ckpt_path", "treadle_logs/version_0/checkpoints/last.ckpt").out


@pytest.mark.slow
def test_two_processes_write_one_file_of_predictions_in_order():
    done = run(TREADLE, "predict", "-c", "base.yaml", "--trainer.devices=2", "--data.batch_size=2")
    assert done.returncode == 0, done.stderr
    (path,) = Path().rglob("predictions*.pt")
    assert len(list(Path().rglob("config*.yaml"))) == 1
    inputs = load_config("base.yaml").datamodule.points.tensors[0][:, 0]
    assert torch.equal(torch.cat([batch["first_input"] for batch in torch.load(path)]), inputs)
