"""Two CPU processes beside a tuned, hand-written DDP loop and Lightning, and FSDP's memory beside DDP's.

All three use fused Adam, and are timed from their fourth step on. Run it as
`python benchmarks/distributed.py [PROCESSES]`.
"""

import copy
import ctypes
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

os.environ.setdefault("OMP_NUM_THREADS", "1")

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.callbacks import LambdaCallback
from treadle.distributed import DDPStrategy

ROUNDS = 7
WARM_UP = 3  # Steps, in which DDP sets its buckets up.
# Width, hidden layers, and steps in a round.
MODELS = {"small": (64, 1, 300), "medium": (256, 4, 200), "large": (1024, 8, 12)}
BATCH = 32


def network(width, depth):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), *hidden, nn.Linear(width, 10))


def dataset(steps):
    count = (WARM_UP + steps) * BATCH * dist.get_world_size()
    torch.manual_seed(0)  # Ranks with different datasets would each read all of their own.
    return TensorDataset(torch.randn(count, 32), torch.randint(10, (count,)))


def module(base, net):
    class Classifier(base):
        def training_step(self, batch, batch_idx):
            if batch_idx == WARM_UP:
                self.began = time.perf_counter()
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=True)

        def on_train_epoch_end(self):
            self.seconds = time.perf_counter() - self.began

    model = Classifier()
    model.net = net
    return model


def by_hand(net, data, folder, **options):
    """It takes each batch from the tensors in one indexing, and has Treadle's bucket size."""
    model = DistributedDataParallel(net, bucket_cap_mb=25, **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    for step, indices in enumerate(order.split(BATCH)[dist.get_rank() :: dist.get_world_size()]):
        inputs, targets = (tensor.index_select(0, indices) for tensor in data.tensors)
        if step == WARM_UP:
            began = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return time.perf_counter() - began


def timed_fit(trainer, model, data):
    trainer.fit(model, DataLoader(data, BATCH, shuffle=True))
    assert trainer.global_step * BATCH * dist.get_world_size() == len(data), trainer.global_step
    return model.seconds


def with_treadle(net, data, folder, **options):
    model = module(treadle.Module, net)
    trainer = treadle.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **options)
    return timed_fit(trainer, model, data)


def with_lightning(net, data, folder):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    model = module(lightning.LightningModule, net)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        max_epochs=1,
        default_root_dir=folder,
    )
    return timed_fit(trainer, model, data)


CONTENDERS = (
    with_treadle,
    by_hand,
    with_lightning,
    partial(with_treadle, strategy=DDPStrategy(gradient_as_bucket_view=True)),
    partial(by_hand, gradient_as_bucket_view=True),
)


def speed(folder):
    yield "| Model | Treadle, ms per step | vs hand-written DDP | both with bucket views | vs Lightning |"
    yield "|---|--:|--:|--:|--:|"
    for name, (width, depth, steps) in MODELS.items():
        data, net = dataset(steps), network(width, depth)
        rounds = [[run(copy.deepcopy(net), data, folder) for run in CONTENDERS] for _ in range(ROUNDS)]
        own = statistics.median(times[0] for times in rounds) / steps * 1000
        hand, views, peer = (
            statistics.median(times[theirs] / times[ours] for times in rounds)
            for theirs, ours in ((1, 0), (4, 3), (2, 0))
        )
        count = sum(parameter.numel() for parameter in net.parameters())
        yield f"| {name}, {count:,} parameters | {own:.2f} | {hand:.2f} | {views:.2f} | {peer:.2f} |"


def memory(folder):
    yield "| Strategy | MB per process, after the backward pass | Relative to DDP |"
    yield "|---|---|---|"
    found = {}
    for strategy in ("fsdp", "ddp"):
        samples = []
        note = LambdaCallback(on_after_backward=lambda *_, to=samples: to.append(resident()))
        options = {"strategy": strategy, "enable_checkpointing": False}
        with_treadle(network(8, 1), dataset(1), folder, **options)  # Whatever it imports does not count.
        before = resident()
        with_treadle(network(1024, 32), dataset(1), folder, callbacks=note, **options)
        found[strategy] = (max(samples) - before) / 2**20
    for strategy, megabytes in found.items():
        yield f"| {strategy} | {megabytes:.0f} | {megabytes / found['ddp']:.2f} |"


def resident():
    """The process's memory, less what the allocator only keeps for later."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return psutil.Process().memory_info().rss


def main():
    strategy = treadle.Trainer(accelerator="cpu", devices=int(sys.argv[1]) if sys.argv[1:] else 2).strategy
    strategy.barrier()
    os.environ["TORCHELASTIC_RUN_ID"] = "benchmark"  # So that Lightning joins these processes too.
    os.environ["GROUP_RANK"] = "0"
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            lines = [*memory(folder), "", *speed(folder)]
        strategy.barrier()
    if strategy.is_global_zero:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
