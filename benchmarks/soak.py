"""Kill a run that saves constantly, again and again, and resume it with `ckpt_path="last"`.

Usage: python benchmarks/soak.py [KILLS]. It exits with an error if a file is ever unreadable, if
files pile up, or if the final weights differ from those of an unbroken run.
"""

import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, and every forked run would do so again.
from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.checkpoint.storage import attachments
from treadle.checkpoint.storage.reading import read_checkpoint
from treadle.loggers import CSVLogger

STEPS_PER_KILL = 12
FORK = multiprocessing.get_context("fork")


class Noisy(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.randn(64) + index / 200 + random.random()


class Autoencoder(treadle.Module):
    def __init__(self, progress):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2048, 64))
        self.progress = progress

    def training_step(self, batch):
        self.progress.value += 1
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss)
        return {"loss": loss, "samples": batch.repeat(128, 1)}  # Enough to go into files of their own.

    def training_epoch_end(self, result):
        self.log("sum_of_samples", result.cat("samples").double().sum())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(folder, steps, progress):
    os.setsid()  # So that one signal reaches its workers too, as when a machine is taken away.
    treadle.seed_everything(0)
    trainer = treadle.Trainer(
        default_root_dir=folder,
        logger=CSVLogger(folder, version=0),
        callbacks=[ModelCheckpoint(every_n_train_steps=1)],
        max_steps=steps,
        accelerator="cpu",
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Autoencoder(progress), DataLoader(Noisy(), 8, shuffle=True, num_workers=1), ckpt_path="last")


def run(folder, steps, kill_with=None):
    """Train in a new process. With a random generator, kill it at some moment of its first steps."""
    progress = FORK.RawValue("i", 0)
    process = FORK.Process(target=train, args=(folder, steps, progress))
    process.start()
    if kill_with:
        wanted = kill_with.randint(1, STEPS_PER_KILL)
        while progress.value < wanted and process.is_alive():
            time.sleep(0.001)
        time.sleep(kill_with.uniform(0, 0.015))
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode != (-signal.SIGKILL if kill_with else 0):
        sys.exit(f"A run ended with status {process.exitcode}.")


def outcome(folder):
    weights = read_checkpoint(next(folder.rglob("last.ckpt")))["state_dict"]
    return [value.tolist() for value in weights.values()], next(folder.rglob("metrics.csv")).read_text()


def main(kills=100):
    logging.getLogger("treadle").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    moments, steps = random.Random(0), kills * STEPS_PER_KILL + 50
    with tempfile.TemporaryDirectory() as root:
        broken, unbroken = Path(root, "broken"), Path(root, "unbroken")
        temporary, whole = [], []
        for _ in range(kills):
            run(broken, steps, moments)
            temporary.append(len(list(broken.rglob("*.tmp"))))
            whole.append(len([read_checkpoint(path)["global_step"] for path in broken.rglob("*.ckpt")]))
        run(broken, steps)
        run(unbroken, steps)
        same_weights, same_log = (a == b for a, b in zip(outcome(broken), outcome(unbroken), strict=True))
        folder = next(broken.rglob("checkpoints"))
        left = sorted(path.name for path in folder.iterdir() if path.is_file())
        needed = {file for name in left for file in read_checkpoint(folder / name).get(attachments.KEY, [])}
        strays = [path for path in folder.glob(f"{attachments.FOLDER}/*") if path.name not in needed]
    print("| Soak | Result |\n|---|---|")
    print(f"| Kills, and those that left a temporary file | {kills}, {sum(map(bool, temporary))} |")
    print(f"| Checkpoints read after a kill, all whole | {sum(whole)} |")
    print(f"| Most temporary files, most checkpoints, at once | {max(temporary)}, {max(whole)} |")
    print(f"| Files at the end | {', '.join(left)} |")
    print(f"| Files of outputs at the end: needed, left over | {len(needed)}, {len(strays)} |")
    print(f"| Weights and log equal the unbroken run's | {same_weights}, {same_log} |")
    if not (same_weights and same_log) or max(temporary) > 2 or len(left) > 2 or strays:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
