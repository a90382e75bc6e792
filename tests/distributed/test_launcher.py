"""What the ranks inherit from the script that launches them."""

import subprocess
import sys
from pathlib import Path

import pytest

CHANGES_FOLDER = """
import os
from pathlib import Path

import treadle

os.chdir("work")
trainer = treadle.Trainer(accelerator="cpu", devices=2)
trainer.strategy.barrier()
Path(f"rank{trainer.global_rank}").touch()
"""


@pytest.mark.slow
def test_the_ranks_start_in_the_folder_that_the_script_has_left():
    Path("work").mkdir()
    Path("script.py").write_text(CHANGES_FOLDER)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in Path("work").iterdir()) == ["rank0", "rank1"]
