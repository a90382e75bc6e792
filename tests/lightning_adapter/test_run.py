"""`treadle run` and `install()` replace Lightning's Trainer everywhere, and change nothing else."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.__main__ import main

RUN = ("-m", "treadle", "run")


def python(*words, **environment):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=170)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


LOOKS_AROUND = """
import pickle, sys, __main__

class Mine:
    pass

print(sys.argv, sys.orig_argv, sys.path, sys.flags, __name__, __file__, sorted(globals()))
print(__spec__ and __spec__.name, __main__.Mine is Mine, type(pickle.loads(pickle.dumps(Mine()))))
print("torch" in sys.modules, getattr(sys, "customized", False))
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("options", "target", "ending", "status"),
    [
        ([], ["project/train.py"], "pass", 0),
        (["-O"], ["-m", "project.train"], "sys.exit(7)", 7),
        ([], ["project/train.py"], "1 / 0", 1),
        ([], ["project/train.py"], "import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
)
def test_the_script_sees_and_gives_what_it_would_under_python(options, target, ending, status):
    Path("project").mkdir()
    Path("project/train.py").write_text(LOOKS_AROUND)
    words = [*target, ending, "--help", "-m", "two words"]
    expected = python(*options, *words)
    assert outcome(python(*options, *RUN, *words)) == outcome(expected)
    assert expected.returncode == status


def test_the_users_own_sitecustomize_and_lightning_module_still_work():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customized = True")
    Path("lightning.py").write_text("MINE = 3")
    Path("train.py").write_text(LOOKS_AROUND)
    path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    done = python(*RUN, "train.py", "import lightning; print(lightning.MINE)", PYTHONPATH=path)
    assert done.stdout.endswith("False True\n3\n") and not done.stderr


def test_an_installed_program_is_found_by_name():
    Path("bin").mkdir()
    Path("bin/their-tool").write_text(
        f"#!{sys.executable}\nimport sys\nprint(sys.argv[1:], sys.meta_path[0])"
    )
    Path("bin/their-tool").chmod(0o755)
    said = python(*RUN, "their-tool", "train", PATH=str(Path("bin").resolve())).stdout
    assert said.startswith("['train'] <treadle.lightning")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ([], "Expected a script"),
        (["-m"], "Expected a script"),
        (["-u", "a.py"], "-u"),
        (["no.py"], "'no.py'"),
    ],
)
def test_bad_input_is_one_line(words, phrase, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["run", *words])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and phrase in line


IMPORTS_EARLY = """
import inspect, json, os, pickle
import lightning, treadle.lightning
from lightning.pytorch import Trainer as Renamed
from lightning.pytorch.cli import LightningCLI

class Early(lightning.Trainer):
    pass

def replaced(cls):
    return any(base.__module__.startswith("treadle") for base in cls.__mro__)

treadle.lightning.Trainer
assert not replaced(lightning.Trainer) and not replaced(Early)
assert "startup" not in os.getenv("PYTHONPATH", "")
treadle.lightning.install()
treadle.lightning.install()
from pytorch_lightning.trainer.trainer import Trainer as Late
import pytorch_lightning

found = {
    "top": lightning.Trainer,
    "deep": lightning.pytorch.trainer.trainer.Trainer,
    "renamed": Renamed,
    "subclass": Early,
    "cli": inspect.signature(LightningCLI).parameters["trainer_class"].default,
    "late": Late,
    "late top": pytorch_lightning.Trainer,
    "pickled": type(pickle.loads(pickle.dumps(Late(logger=False)))),
}
assert lightning.Trainer is treadle.lightning.adapter.trainer_class("lightning.pytorch")
assert os.environ["PYTHONPATH"].count("startup") == 1
print(json.dumps({name: replaced(cls) for name, cls in found.items()}))
"""


def test_install_reaches_imports_before_and_after_it_and_nothing_is_patched_until_then():
    done = python("-c", IMPORTS_EARLY)
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout).values()) == {True}


TRAINS = """
import os, pathlib, sys, torch

def note(role):
    from {package}.trainer import Trainer

    replaced = any(base.__module__.startswith("treadle") for base in Trainer.__mro__)
    pathlib.Path(f"{{role}}-{{os.getpid()}}.note").write_text(str(replaced))

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        note("worker")
        return torch.full((2,), float(index))

import {package} as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        note("rank")
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

if __name__ == "__main__":
    {in_main}
    data = torch.utils.data.DataLoader(Data(), 2, num_workers=1, multiprocessing_context=sys.argv[2])
    pl.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1).fit(Model(), data)
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
INSTALL = "import treadle; treadle.lightning.install()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "package", "in_main", "strategy", "workers"),
    [
        (RUN, "lightning.pytorch", "", "ddp", "spawn"),
        ((*TORCHRUN, *RUN), "pytorch_lightning", "", "ddp", "fork"),
        ((), "pytorch_lightning", INSTALL, "ddp_spawn", "fork"),
    ],
    ids=["run", "torchrun", "install"],
)
def test_every_rank_and_loader_worker_has_the_adapter(launch, package, in_main, strategy, workers):
    Path("train.py").write_text(TRAINS.format(package=package, in_main=in_main))
    done = python(*launch, "train.py", strategy, workers)
    assert done.returncode == 0, done.stderr
    for role in ("rank", "worker"):
        assert [note.read_text() for note in Path().glob(f"{role}-*.note")] == ["True", "True"]
