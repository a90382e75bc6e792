import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from treadle.config import main

BASE = """\
seed_everything: 7
model:
  class_path: toy.Line
  init_args:
    width: 5
data:
  class_path: toy.Points
optimizer:
  class_path: SGD
  init_args:
    lr: 5e-2
trainer:
  accelerator: cpu
  max_epochs: 2
  enable_model_summary: false
  logger: {class_path: CSVLogger, save_dir: ., name: treadle_logs}
  callbacks:
    - class_path: EarlyStopping
      init_args:
        monitor: val/loss
        patience: 9
    - class_path: ModelCheckpoint
      init_args:
        monitor: val/loss
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, with modules whose names are those of Treadle's own folders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(Path(__file__).with_name("toy.py"), "toy.py")
    Path("base.yaml").write_text(BASE)
    Path("trainer.py").write_text("raise RuntimeError('the user\\'s trainer.py was imported')\n")
    Path("callbacks.py").write_text("import treadle\n\n\nclass Mine(treadle.Callback):\n    pass\n")
    yield tmp_path
    for name in ("toy", "callbacks"):
        sys.modules.pop(name, None)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Run the command's `main` in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            main(list(map(str, words)))
        except SystemExit as stop:
            return Outcome(stop.code, *capsys.readouterr())
        return Outcome(0, *capsys.readouterr())

    return run


@pytest.fixture
def write():
    """Write a file, and give its name."""

    def write(text, name="more.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write
