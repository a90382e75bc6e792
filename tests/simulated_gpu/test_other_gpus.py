"""A process has one kind of device, so the tests on "mps" and "xpu" each run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import simulated_gpu

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not simulated_gpu.is_active(), reason="run by `make test-simulated-gpu`"),
]


@pytest.mark.parametrize(("kind", "count"), [("mps", 1), ("xpu", 2)])
def test_another_kind_of_gpu(kind, count):
    environment = os.environ | {"SIMULATED_DEVICE": kind, "SIMULATED_GPUS": str(count)}
    tests = Path(__file__).with_name("on_other_gpus.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", tests], env=environment, check=True)
