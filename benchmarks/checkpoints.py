"""How long a 500 MB save stalls training, the memory that it takes, and how long a resume takes."""

import logging
import statistics
import tempfile
import threading
import time
import warnings

import lightning.pytorch as lightning
import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle.callbacks

STATE_BYTES = 500e6
SAVES = 4
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Large:
    """Its parameters and Adam's two moments make 500 MB. It times the gap between its steps."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(int(STATE_BYTES / 12 / 40)) for _ in range(40))
        self.gaps, self.growth, self.updated_at = [], [], None

    def training_step(self, batch, batch_idx):
        if self.updated_at is not None:
            self.gaps.append(time.perf_counter() - self.updated_at)
        # Real saves are minutes apart, so the last one has ended when the next begins.
        for thread in threading.enumerate():
            if thread.name == "treadle-writer":
                thread.join()
        return sum(weight[0] for weight in self.weights)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        optimizer.register_step_post_hook(self.note_update)
        return optimizer

    def note_update(self, *_):
        self.growth.append(psutil.Process().memory_info().rss)
        self.updated_at = time.perf_counter()


def stalls(library, base):
    """The seconds from an update to the next step, with a save between; and the growth in memory."""
    module = type("Large", (Large, base), {})()
    with tempfile.TemporaryDirectory() as folder:
        every_step = library.callbacks.ModelCheckpoint(folder, every_n_train_steps=1)
        trainer = library.Trainer(callbacks=[every_step], max_epochs=1, **QUIET)
        trainer.fit(module, DataLoader(range(SAVES + 1)))
    return module.gaps, max(module.growth) - module.growth[0]


class Small(treadle.Module):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def on_train_epoch_start(self):
        self.loaded_at = time.perf_counter()

    def training_step(self, batch):
        self.stepped_at = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit_small(folder, steps, ckpt_path=None):
    """The seconds from calling `fit` to its last step, and those since the checkpoint was loaded."""
    loader = DataLoader(TensorDataset(torch.zeros(404_000)), batch_size=4, shuffle=True)
    module = Small()
    options = {"enable_checkpointing": ckpt_path is None, "default_root_dir": folder, "max_steps": steps}
    trainer = treadle.Trainer(**options, **QUIET)
    began = time.perf_counter()
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return module.stepped_at - began, module.stepped_at - module.loaded_at


def resume_times(places=(10, 100_000), rounds=9):
    with tempfile.TemporaryDirectory() as root:
        for place in places:
            fit_small(f"{root}/{place}", place)
        times = [
            [fit_small(root, place + 1, f"{root}/{place}/checkpoints/last.ckpt") for place in places]
            for _ in range(rounds)
        ]
    return np.median(times, axis=0).T


def main():
    warnings.simplefilter("ignore")
    for name in ("treadle", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)
    contenders = [(treadle, treadle.Module), (lightning, lightning.LightningModule)]
    runs = [stalls(*contender) for _ in range(2) for contender in contenders]
    print("| Measure | Treadle | Against | Ratio |\n|---|---|---|---|")
    for label, part in (("later saves", slice(1, None)), ("first save", slice(1))):
        ours, theirs = (
            statistics.median(gap for gaps, _ in runs[i::2] for gap in gaps[part]) for i in (0, 1)
        )
        print(
            f"| Stall of a 500 MB save, {label} | {ours * 1e3:.0f} ms | Lightning, {theirs * 1e3:.0f} ms "
            f"| {theirs / ours:.1f}x less |"
        )
    extra = max(growth for _, growth in runs[::2])
    print(f"| Extra memory | {extra / 1e6:.0f} MB | the state, 500 MB | {extra / STATE_BYTES:.2f} |")
    labels = (
        "Resume at batch 100,000, with its 100,000 step records",
        "Of that, finding the position in the data",
    )
    for label, (early, late) in zip(labels, resume_times() * 1e3, strict=True):
        print(f"| {label} | {late:.1f} ms | batch 10, {early:.1f} ms | {late / early:.2f} |")


if __name__ == "__main__":
    main()
