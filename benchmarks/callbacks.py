"""What each built-in callback and logger adds to a training step, and what 200 fits leave behind.

Run with `python benchmarks/callbacks.py`. The model is tiny, so that the overhead shows.
"""

import contextlib
import gc
import os
import sys
import tempfile
import time
from functools import partial

import psutil
import torch
from torch import nn

import treadle
from treadle import callbacks, loggers

STEPS, ROUNDS, FITS = 1000, 7, 200
BARE = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Model(treadle.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self):
        self.began = time.perf_counter()

    def on_train_end(self):
        self.seconds = time.perf_counter() - self.began


def using(callback, *args, **kwargs):
    return lambda: {"callbacks": [callback(*args, **kwargs)]}


CONTENDERS = {
    "nothing": dict,
    "EarlyStopping": using(callbacks.EarlyStopping, "loss"),
    "a batch's start hook": using(partial(callbacks.LambdaCallback, on_train_batch_start=lambda *_: None)),
    "Timer": using(callbacks.Timer, "01:00:00:00"),
    "TerminateOnNaN": using(callbacks.TerminateOnNaN),
    "LearningRateMonitor": using(callbacks.LearningRateMonitor, "step"),
    "ThroughputMonitor": using(callbacks.ThroughputMonitor),
    "DeviceStatsMonitor": using(callbacks.DeviceStatsMonitor),
    "GradientAccumulationScheduler": using(callbacks.GradientAccumulationScheduler, {0: 1}),
    "EMAWeightAveraging": using(callbacks.EMAWeightAveraging),
    "ModelCheckpoint": lambda: {"enable_checkpointing": True},
    "ProgressBar (to a file)": lambda: {"enable_progress_bar": True},
    "CSVLogger": lambda: {"logger": loggers.CSVLogger("csv")},
    "TensorBoardLogger": lambda: {"logger": loggers.TensorBoardLogger("tensorboard")},
    'profiler="simple"': lambda: {"profiler": "simple"},
}


def batches(count):
    return [(torch.randn(32, 32), torch.randint(10, (32,)))] * count


def seconds_per_step(arguments):
    model = Model()
    trainer = treadle.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **BARE | arguments)
    trainer.fit(model, batches(STEPS))
    return model.seconds / STEPS


def cost_table():
    rounds = [{name: seconds_per_step(make()) for name, make in CONTENDERS.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in CONTENDERS}
    yield "| Added to a bare Trainer | µs per step | Ratio |\n|---|--:|--:|"
    for name, seconds in best.items():
        yield f"| {name} | {1e6 * seconds:.0f} | {seconds / best['nothing']:.2f} |"


def leak_table():
    process = psutil.Process()
    yield "| Fits with the defaults | Memory (MiB) | Python objects | Threads | Descriptors |"
    yield "|--:|--:|--:|--:|--:|"
    for fit in range(1, FITS + 1):
        trainer = treadle.Trainer(accelerator="cpu", max_epochs=2, callbacks=[callbacks.EarlyStopping("val")])
        trainer.fit(Model(), batches(4), batches(2))
        if fit in (10, FITS // 2, FITS):
            gc.collect()
            counts = len(gc.get_objects()), process.num_threads(), process.num_fds()
            yield f"| {fit} | {process.memory_info().rss / 2**20:.1f} | {' | '.join(map(str, counts))} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    report = sys.stdout
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        print(*cost_table(), "", *leak_table(), sep="\n", file=report)
