"""How long Treadle takes to start, beside `import torch`: python benchmarks/startup.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5

# Each first step ends its process at once, so that what is timed is the way there.
MODEL = """
import os
import torch
import treadle

class Model(treadle.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return [torch.ones(1, 1)]

    def training_step(self, batch):
        os._exit(0)
"""
CONFIG = "model: model.Model\noptimizer: AdamW\ntrainer: {accelerator: cpu, max_epochs: 1}\n"
BY_HAND = "import os, torch; torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()); os._exit(0)"

TORCH, SCRIPT = "import torch", "a plain script, to its first step"
# What is timed: its arguments for Python, and what it is compared with.
CONTENDERS = {
    TORCH: (["-c", "import torch"], TORCH),
    "import treadle": (["-c", "from treadle import Trainer"], TORCH),
    "treadle fit --help": (["-m", "treadle", "fit", "--help"], TORCH),
    SCRIPT: (["-c", BY_HAND], SCRIPT),
    "treadle fit, to its first step": (["-m", "treadle", "fit", "--config", "config.yaml"], SCRIPT),
}


def seconds(arguments: list[str], folder: str) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    best = dict.fromkeys(CONTENDERS, float("inf"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODEL)
        Path(folder, "config.yaml").write_text(CONFIG)
        for _ in range(ROUNDS):
            for name, (arguments, _) in CONTENDERS.items():
                best[name] = min(best[name], seconds(arguments, folder))

    print(f"| New process, best of {ROUNDS} | Seconds | Ratio | To |\n|---|---|---|---|")
    for name, (_, baseline) in CONTENDERS.items():
        print(f"| {name} | {best[name]:.2f} | {best[name] / best[baseline]:.2f}x | {baseline} |")


if __name__ == "__main__":
    main()
