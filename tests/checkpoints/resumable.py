"""A small run with a switch for each thing that a resume must bring back."""

import csv
import random
import signal
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import schedulefree
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger

SIZE = 14


def augmented(index, own=0.0):
    """A sequence of four steps, drawn from the global RNGs of torch, NumPy and Python."""
    return index, torch.rand(4, 2) + np.random.rand() + random.random() + own


class Samples(Dataset):
    def __init__(self, size=SIZE):
        self.size, self.rng = size, np.random.default_rng()
        self.rng.bit_generator.state = np.random.PCG64(np.random.randint(1000)).state

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(int(index), self.rng.random())


def own_share(indices):
    worker = get_worker_info()
    return indices[worker.id :: worker.num_workers] if worker else indices


class ShuffledStream(IterableDataset):
    def __iter__(self):
        order = own_share(list(range(SIZE)))
        random.shuffle(order)
        return (augmented(order.pop(torch.randint(len(order), ()))) for _ in order[:])


class StatefulStream(IterableDataset):
    def __init__(self):
        self.done = self.start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        return self.rest()

    def rest(self):
        for index in own_share(range(SIZE))[self.done :]:
            self.done += 1
            yield augmented(index)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class CountingSampler:
    """It shuffles its own list again in each epoch, and skips as many samples as epochs have begun."""

    def __init__(self):
        self.order, self.epochs = list(range(SIZE)), 0

    def __iter__(self):
        self.epochs += 1
        np.random.shuffle(self.order)
        yield from self.order[self.epochs :]


class RotatingSampler:
    """It keeps its count of epochs where only its own `state_dict` finds it."""

    def __init__(self):
        epochs = [0]
        self.state_dict = lambda: {"epochs": epochs[0]}
        self.load_state_dict = lambda state: epochs.__setitem__(0, state["epochs"])

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.load_state_dict({"epochs": (epochs := self.state_dict()["epochs"] + 1)})
        return iter([(index + 3 * epochs) % SIZE for index in range(SIZE)])


class ByClassSampler:
    """It shuffles its own lists, which it keeps in a dict."""

    def __init__(self):
        self.by_class = {parity: list(range(parity, SIZE, 2)) for parity in (0, 1)}

    def __iter__(self):
        for indices in self.by_class.values():
            random.shuffle(indices)
        return iter([index for pair in zip(*self.by_class.values(), strict=True) for index in pair])


class Nested(Dataset):
    """Its generator lies under a dict, a list and several datasets."""

    def __init__(self):
        self.parts = {"train": [Subset(ConcatDataset([Subset(Samples(), range(SIZE))]), range(SIZE))]}

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.parts["train"][0][index]


class Carousel:
    """A loader with a state of its own, which goes on from one epoch to the next."""

    def __init__(self):
        self.position, self.loaded = {"round": 0, "at": 0}, None

    def __iter__(self):
        self.position, self.loaded = self.loaded or {"round": self.position["round"] + 1, "at": 0}, None
        return self.rest()

    def rest(self):
        while self.position["at"] < 4:
            self.position["at"] += 1
            yield torch.tensor([10 * self.position["round"] + self.position["at"]]), torch.rand(1, 4, 2)

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.loaded = state


class Opaque:
    """It hides a DataLoader and its workers."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def weighted():
    return WeightedRandomSampler(range(1, SIZE + 1), SIZE)


LOADERS = {
    "shuffled": lambda **workers: DataLoader(Samples(), 3, shuffle=True, **workers),
    "generator": lambda **workers: DataLoader(
        Samples(), 3, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(16)), **workers
    ),
    "weighted": lambda **workers: DataLoader(Samples(), 3, sampler=weighted(), drop_last=True, **workers),
    "own sampler": lambda **workers: DataLoader(Samples(), 3, sampler=CountingSampler(), **workers),
    "sampler with state": lambda **workers: DataLoader(Samples(), 3, sampler=RotatingSampler(), **workers),
    "sampler with lists": lambda **workers: DataLoader(Samples(), 3, sampler=ByClassSampler(), **workers),
    "nested generator": lambda **workers: DataLoader(Nested(), 3, shuffle=True, **workers),
    "changing length": lambda **workers: DataLoader(Samples(), 3, shuffle=True, **workers),
    "iterable": lambda **workers: DataLoader(ShuffledStream(), 3, **workers),
    "opaque": lambda **workers: Opaque(DataLoader(Samples(), 3, shuffle=True, **workers)),
    "subclass": lambda **workers: Subclass(Samples(), 3, shuffle=True, **workers),
    "torchdata": lambda **workers: stateful(Samples(), 3, shuffle=True, **workers),
    "torchdata weighted": lambda **workers: stateful(Samples(), 3, sampler=weighted(), **workers),
    "torchdata iterable": lambda **workers: stateful(StatefulStream(), 3, **workers),
    "combined": lambda **workers: [
        DataLoader(Samples(), 3, shuffle=True, **workers),
        DataLoader(Samples(5), 3, shuffle=True, **workers),
    ],
    "list": lambda: [(torch.tensor([index]), torch.full((1, 4, 2), index / 9)) for index in range(5)],
    "own state": Carousel,
}


@dataclass(frozen=True)
class Setup:
    loader: str = "shuffled"
    workers: int = 0
    persistent: bool = False
    optimizers: str = "one"  # Or "joint", "indexed", "manual".
    optimizer: str = "adamw"  # Or "wrapped", "schedule-free".
    scheduler: str = "step"  # Or "epoch", "plateau", "sequential", "wrapped".
    effects: bool = False  # Whether the start hooks change the module, its optimizers and the RNG state.
    accumulate: int = 1
    splits: bool = False
    validate_every: int | float = 1.0
    limit: int | float = 1.0
    reload: int = 0
    precision: str = "32-true"
    accelerator: str = "auto"
    epochs: int = 3
    cuts_epoch: bool = False
    keeps_loader: bool = False


class Lookahead(torch.optim.Optimizer):
    """It shares the wrapped optimizer's groups, and pulls the weights back at every third step."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            if "slow" not in state:
                state["slow"] = parameter.clone()
            if state["count"] % 3 == 0:
                parameter.copy_(state["slow"].lerp_(parameter, 0.5))


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """It holds the scheduler that takes over after two steps."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= 2:
            return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.05),
    "wrapped": lambda parameters: Lookahead(torch.optim.AdamW(parameters, 0.05)),
    "schedule-free": lambda parameters: schedulefree.AdamWScheduleFree(parameters, 0.05),
}


@dataclass
class Output:
    loss: torch.Tensor
    indices: torch.Tensor
    hiddens: dict | None


class Model(treadle.Module):
    def __init__(self, setup):
        super().__init__()
        self.save_hyperparameters()
        self.options = setup
        self.body = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.3))
        self.head = nn.Linear(3, 1)
        self.truncated_bptt_steps = 2 if setup.splits else None
        self.tbptt_carry_hiddens = setup.splits
        self.register_buffer("scale", torch.ones(()))
        self.seen, self.loader, self.noise = [], None, {}

    def train_dataloader(self):
        workers = {"num_workers": self.options.workers, "persistent_workers": self.options.persistent}
        if self.loader is None or not self.options.keeps_loader:
            self.loader = LOADERS[self.options.loader](**workers if self.options.workers else {})
        return self.loader

    def val_dataloader(self):
        return DataLoader(Samples(5), 2, shuffle=True)

    def forward(self, inputs):
        return self.head(self.body(inputs.flatten(0, 1) * self.scale)) + sum(self.noise.values())

    def training_step(self, batch, hiddens):
        indices, inputs = batch
        if self.options.loader == "combined":
            indices, inputs = (torch.cat(columns) for columns in zip(*batch, strict=True))
        outputs = self(inputs) + (hiddens["mean"] if hiddens else 0)
        loss = (outputs - 1).square().mean()
        self.seen.append(
            ("train", self.current_epoch, self.global_step, indices.tolist(), inputs.sum().item())
        )
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(indices))
        self.log("smooth", loss, window=True, batch_size=len(indices))
        return Output(loss, indices, {"mean": outputs.mean()} if self.options.splits else None)

    def validation_step(self, batch):
        self.seen.append(("validate", self.global_step, batch[0].tolist()))
        self.log("val/loss", self(batch[1]).square().mean())
        return batch[0]

    def training_epoch_end(self, result):
        if result.complete:
            outputs = [(step.batch_idx, step.loss.item(), step.output.indices.tolist()) for step in result]
            self.seen.append(("epoch", result.epoch, outputs, dict(result.metrics)))

    def validation_epoch_end(self, result):
        self.seen.append(("validated", result.cat().tolist(), dict(result.metrics)))

    def configure_optimizers(self):
        trained = [self] if self.options.optimizers == "one" else [self.body, self.head]
        optimizers = [OPTIMIZERS[self.options.optimizer](one.parameters()) for one in trained]
        if self.options.scheduler == "plateau":
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.5)
            return optimizers, [{"scheduler": plateau, "monitor": "val/loss"}]
        cosine = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: np.cos(step / 20))
        if self.options.scheduler == "wrapped":
            cosine = WarmUp(optimizers[0], cosine)
        if self.options.scheduler == "sequential":
            first = torch.optim.lr_scheduler.LinearLR(optimizers[0], total_iters=2)
            cosine = torch.optim.lr_scheduler.SequentialLR(optimizers[0], [first, cosine], [2])
        interval = "epoch" if self.options.scheduler == "epoch" else "step"
        return optimizers, [{"scheduler": cosine, "interval": interval}]

    def have_effects(self, hook):
        if self.options.effects and not self.trainer.sanity_checking:
            self.noise[hook] = torch.rand(()).item() + np.random.rand() + random.random()
            self.scale *= 0.9
            self.seen.append(hook)
            self.trainer.optimizers[-1].param_groups[0]["weight_decay"] += 0.01

    def on_fit_start(self):
        self.have_effects("fit")

    def on_train_start(self):
        self.have_effects("training")

    def on_validation_start(self):
        self.have_effects("validation")

    def on_validation_end(self):
        self.noise.pop("validation", None)

    def on_train_epoch_start(self):
        self.head.bias.requires_grad_(self.current_epoch != 1)
        torch.rand(())
        self.have_effects("epoch")
        if self.options.loader == "changing length":
            self.loader.dataset.size = (11, 17, 8)[self.current_epoch]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.options.cuts_epoch and (self.current_epoch, batch_idx) == (1, 1):
            self.trainer.terminate_epoch()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Indexed(Model):
    def training_step(self, batch, optimizer_idx, hiddens):
        return super().training_step(batch, hiddens)


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch, hiddens):
        output = super().training_step(batch, hiddens)
        self.manual_backward(output.loss)
        if self.global_step % 2:  # So gradients are pending at every other stop.
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return output


class CrashError(Exception):
    pass


HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
]


# The hooks in which an exception leaves nothing half done, so that another `fit` is exact.
RETRIED_HOOKS = [hook for hook in HOOKS if hook.endswith(("_start", "epoch_end"))]


@dataclass(frozen=True)
class Stop:
    """How a run is stopped: at which call of which hook, or for "max_steps" at which step."""

    how: str  # "terminate", "signal", "crash" or "max_steps"; or "pause" or "retry", in the same objects.
    hook: str
    call: int


def stopper(stop):
    calls = iter(range(1, 10**6))

    def hook(self, trainer, *arguments):
        if not trainer.sanity_checking and next(calls) == stop.call:
            if stop.how == "crash" or (stop.how == "retry" and stop.hook in RETRIED_HOOKS):
                raise CrashError
            signal.raise_signal(signal.SIGINT) if stop.how == "signal" else trainer.terminate()

    return type("Stopper", (treadle.Callback,), {stop.hook: hook})()


def attempt(setup, folder, stop=None):
    """Run in fresh objects. Return all that can be compared, or `None` if the run was to be stopped."""
    is_resumed = any(Path(folder).rglob("last.ckpt"))
    treadle.seed_everything(0, verbose=False)
    if is_resumed:  # A resume must not depend on the RNG state that it starts with.
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
    module = {"indexed": Indexed, "manual": Manual}.get(setup.optimizers, Model)(setup)
    by_steps = stop is not None and stop.how == "max_steps"
    trainer = treadle.Trainer(
        default_root_dir=folder,
        logger=CSVLogger(folder),
        callbacks=[
            ModelCheckpoint(monitor="val/loss", save_top_k=2),
            ModelCheckpoint(filename="recent-{step}", every_n_train_steps=4),
            *([stopper(stop)] if stop and not by_steps else []),
        ],
        max_epochs=setup.epochs,
        max_steps=stop.call if by_steps else -1,
        accumulate_grad_batches=1 if setup.optimizers == "manual" else setup.accumulate,
        val_check_interval=setup.validate_every,
        limit_train_batches=setup.limit,
        reload_dataloaders_every_n_epochs=setup.reload,
        precision=setup.precision,
        accelerator=setup.accelerator,
        devices=1,
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        with suppress(CrashError) if stop is not None and stop.how == "retry" else nullcontext():
            result = trainer.fit(module, ckpt_path="last")
        if stop is not None and stop.how in ("pause", "retry"):
            result = trainer.fit(module)
    except CrashError:
        return None
    except KeyboardInterrupt:
        result = None
    saved = torch.load(Path(trainer.log_dir, "checkpoints/last.ckpt"), weights_only=True)["seen"]
    assert saved == module.seen, "last.ckpt is not the newest state"
    if stop is not None or result is None:
        return None
    with open(Path(trainer.log_dir, "metrics.csv")) as file:
        points = [{name: text for name, text in row.items() if text} for row in csv.DictReader(file)]
    return {
        "seen": module.seen,
        "weights": {name: value.tolist() for name, value in module.state_dict().items()},
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "step": result.global_step,
        "metrics": dict(result.metrics),
        "history": [dict(metrics) for metrics in result.history],
        "points": points,
        "files": sorted(path.name for path in Path(trainer.log_dir, "checkpoints").glob("*.ckpt")),
    }
