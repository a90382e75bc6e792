"""Runs that the last release of format 1 stopped go on exactly."""

import shutil
from pathlib import Path

import pytest
import torch
from checkpoints.format_1 import runs

FIXTURES = Path(runs.__file__).parent


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_stopped_run_goes_on_exactly(name):
    shutil.copytree(FIXTURES / name, "old")
    (last,) = Path("old").rglob("last.ckpt")
    assert torch.load(last, weights_only=True)["treadle_format"] == 1
    assert runs.fit(name, "old") == runs.fit(name, "unbroken")
    assert torch.load(last, weights_only=True)["global_step"] in (8, 16)
