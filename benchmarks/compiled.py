"""What `compile="static"` and `compile=True` gain on small models, and when their compilation pays.

Run with `python benchmarks/compiled.py [--device cuda] [mlp] [cnn]`. Each Trainer has its default
settings. The contenders take turns, an epoch each, and the first epoch, which compiles, is counted
apart. The compiler's cache starts empty unless TORCHINDUCTOR_CACHE_DIR is set.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import time

import torch
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle

BATCH, ROUNDS = 64, 7
CACHE = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # Before torch fills in its default.


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


# The model, a sample's shape, and the steps in an epoch.
WORK = {"mlp": (mlp, (32,), 400), "cnn": (cnn, (1, 8, 8), 120)}


class Classifier(treadle.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class BetweenEpochs(treadle.Callback):
    """Times each epoch of a fit, and gives the other contenders their turn after it."""

    def __init__(self, seconds, others):
        self.seconds, self.others = seconds, others

    def on_train_epoch_start(self, trainer, module):
        self.began = now()

    def on_train_epoch_end(self, trainer, module):
        self.seconds.append(now() - self.began)
        self.others()


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def hand_written_step(net, device):
    optimizer = torch.optim.Adam(net.to(device).parameters())

    def step(engine, batch):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure(name, device, compile):
    """Each epoch's seconds for Treadle, and for the plain loop and Ignite in between."""
    make, shape, steps = WORK[name]
    data = TensorDataset(torch.randn(steps * BATCH, *shape), torch.randint(10, (steps * BATCH,)))
    loader = DataLoader(data, BATCH, shuffle=True)
    step, engine = hand_written_step(make(), device), Engine(hand_written_step(make(), device))
    ours, plain, ignite = [], [], []

    def others():
        began = now()
        for batch in loader:
            step(None, batch)
        plain.append(now() - began)
        engine.run(loader)
        ignite.append(now() - began - plain[-1])

    callbacks = [BetweenEpochs(ours, others)]
    trainer = treadle.Trainer(
        max_epochs=ROUNDS + 1, accelerator=device, devices=1, compile=compile, callbacks=callbacks
    )
    trainer.fit(Classifier(make()), DataLoader(data, BATCH, shuffle=True))
    return ours, plain, ignite


def speedup(ours, theirs):
    return statistics.median(other / own for own, other in zip(ours[1:], theirs[1:], strict=True))


def rows(name, device, modes):
    steps, eager = WORK[name][2], None
    for compile in modes:
        ours, plain, ignite = measure(name, device, compile)
        each, gain = statistics.median(ours[1:]) / steps, speedup(ours, plain)
        cost = pays = ""
        if compile:
            seconds, saved = ours[0] - each * steps, each * (gain / eager - 1)
            cost, pays = f"{seconds:.1f}", f"{math.ceil(seconds / saved):,}" if saved > 0 else "never"
        eager = eager or gain
        ratios = f"{gain:.2f}x | {speedup(ours, ignite):.2f}x"
        yield f"| {name} | {compile!r} | {each * 1e6:.0f} | {ratios} | {cost} | {pays} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORK), help="mlp, cnn, or by default both")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only-static", action="store_true", help="leave out compile=True")
    options = parser.parse_args()
    modes = [False, "static"] if options.only_static else [False, "static", True]
    torch.set_num_threads(1)
    print(
        "| Model | compile | µs a step | Against plain | Against Ignite | Compiling, s | Pays after, steps |"
    )
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), open("output", "w") as output:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = CACHE or folder
        for name in options.models:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                table = list(rows(name, options.device, modes))
            print(*table, sep="\n", flush=True)


if __name__ == "__main__":
    main()
