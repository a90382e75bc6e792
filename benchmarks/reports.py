"""How long `treadle runs` takes for a thousand runs, and `treadle inspect` for a checkpoint of 1 GB.

Run with `python benchmarks/reports.py`. The thousand runs are copies of one real run's folder, each with
its own id, rate and score. Each figure is the median of three calls of the whole command, start-up
included, with the files in the page cache.
"""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import treadle
from treadle.callbacks import ModelCheckpoint

RUNS = 1000
OLDER_RUN = Path(__file__).parents[1] / "tests/checkpoints/format_1/between_epochs/treadle_logs/version_0"


class Line(treadle.Module):
    def __init__(self, lr=0.1, idle_layers=0):
        super().__init__()
        self.save_hyperparameters()
        self.line = torch.nn.Linear(1, 1)
        self.idle = torch.nn.ParameterList(torch.zeros(1000, 1000) for _ in range(idle_layers))  # 4 MB each.

    def training_step(self, x):
        return (self.line(x) - 2 * x).square().mean()

    def validation_step(self, x):
        self.log("val_loss", self.training_step(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def train(model):
    """Fit for an epoch, and return the last checkpoint."""
    data = list(torch.randn(4, 8, 1))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = treadle.Trainer(max_epochs=1, callbacks=ModelCheckpoint(monitor="val_loss"), **quiet)
    return trainer.fit(model, data, data).last_checkpoint


def make_sweep(run):
    for number in range(RUNS):
        path = Path(shutil.copytree(run, f"sweep/version_{number}"), "treadle-summary.json")
        summary = json.loads(path.read_text())
        summary["id"], summary["settings"]["lr"] = f"{number:016x}", number / RUNS
        summary["best"]["score"] = number * 7 % RUNS
        path.write_text(json.dumps(summary))


def report(label, *words):
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "treadle", *words])
        seconds.append(time.perf_counter() - began)
    print(f"{label}: {statistics.median(seconds):.2f} s", flush=True)


def main():
    small = train(Line())
    report("runs, 1 run", "runs", "treadle_logs")
    make_sweep(Path(small).parents[1])
    report(f"runs, {RUNS} runs", "runs", "sweep")
    for number in range(RUNS):
        shutil.copytree(OLDER_RUN, f"older/version_{number}")
    report(f"runs, {RUNS} runs without a summary", "runs", "older")
    report(f"inspect, {Path(small).stat().st_size / 1e3:.0f} kB", "inspect", small)
    large = train(Line(idle_layers=250))
    report(f"inspect, {Path(large).stat().st_size / 1e9:.2f} GB", "inspect", large)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
