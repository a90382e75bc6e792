"""Ranks that are children of the calling process. Each case needs a process that can still fork."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_gpu
from distributed.ranks import ENVIRONMENT

CELLS = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("notebook_cells.py")]
SCRIPT = """
import sys, torch, treadle
from distributed.toys import Net, assert_same, by_hand, loader, make_trainer, samples

class InMain(Net):
    pass

if __name__ == "__main__":
    model = InMain(optimizer=torch.optim.Adam)
    model.make_optimizer = torch.optim.Adam  # A lambda cannot be pickled.
    expected = Net(optimizer=torch.optim.Adam, lr=1e-3)
    trainer = make_trainer(devices=2, strategy=sys.argv[1])
    trainer.fit(model, loader(12))
    trainer.max_epochs = 2
    trainer.fit(model, loader(12))
    trainer.strategy.barrier()
    assert_same(model, by_hand(expected, samples(12).split(6) * 2))
    print("after the fit, at step", trainer.global_step)
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_in_a_notebook_on_the_cpu():
    subprocess.run(CELLS, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)


@pytest.mark.cuda
@pytest.mark.skipif(not simulated_gpu.is_active(), reason="run by `make test-simulated-gpu`")
def test_in_a_notebook_with_two_gpus():
    subprocess.run(CELLS, env=os.environ | {"SIMULATED_GPUS": "2"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp_notebook_find_unused_parameters_true"])
def test_a_script_goes_on_in_one_process_with_the_trained_weights(strategy):
    Path("script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py", strategy], env=os.environ | ENVIRONMENT)
    assert output == b"after the fit, at step 4\n"
