"""What the contenders train."""

from functools import partial

import lightning
import torch
from contenders import Work
from ignite.engine import Engine
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import treadle


class Pairs(Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.pairs = Pairs(inputs, labels)

    def __len__(self):
        return len(self.pairs)

    def __iter__(self):
        return (self.pairs[index] for index in range(len(self)))


def loader(batches, size, *shape, kind=TensorDataset):
    dataset = kind(torch.randn(batches * size, *shape), torch.randint(10, (batches * size,)))
    return DataLoader(dataset, size, shuffle=kind is not Stream)


def mlp(inputs, width, outputs=10):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


def cnn(channels):
    layers = []
    for before, after in ((3, channels), (channels, 2 * channels), (2 * channels, 2 * channels)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * channels * 16, 10))


def transformer(width, depth):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    body = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return nn.Sequential(body, nn.Linear(width, 10), nn.AdaptiveAvgPool2d((1, 10)), nn.Flatten())


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def near_empty(device, batch=tuple, dataset=None, **options):
    """One weight, so that nearly all the time is the trainer's.

    The data is a list of batches of the type `batch`, or else a DataLoader over a `dataset` of that class.
    """

    def model():
        module = nn.Module()
        module.weight = nn.Parameter(torch.ones(1))
        return module

    def step(model, batch):
        return (model.weight * batch[key]).sum()

    inputs, labels = torch.ones(2, 4, device=device)
    key, one = ("inputs", {"inputs": inputs, "labels": labels}) if batch is dict else (0, (inputs, labels))
    batches = loader(1500, 2, kind=dataset) if dataset else [one] * 1500
    return Work(model, batches, step, torch.optim.SGD, device=device, **options)


def with_labels(loss, batch):
    return {"loss": loss, "labels": batch["labels" if isinstance(batch, dict) else 1]}


def workloads(device):
    """Each name's work, made when it is called for. On a GPU the compute-bound models are larger."""
    scale, depth = (1, 2) if device == "cpu" else (8, 8)
    small = partial(Work, partial(mlp, 64, 64), step=classify, epochs=3, device=device)
    return {
        "small MLP, TensorDataset": lambda: small(loader(700, 32, 64)),
        "wider MLP, batch 128": lambda: Work(
            partial(mlp, 200, 256), loader(100, 128, 200), classify, epochs=3, device=device
        ),
        "small MLP, own Dataset": lambda: small(loader(300, 32, 64, kind=Pairs)),
        "small MLP, IterableDataset": lambda: small(loader(300, 32, 64, kind=Stream)),
        "small MLP, accumulating 4": lambda: small(loader(300, 32, 64), accumulate=4),
        "small MLP, dict output": lambda: small(loader(300, 32, 64), output=with_labels),
        "small MLP, predict": lambda: small(
            loader(2000, 32, 64), step=lambda model, batch: model(batch[0]), epochs=1, stage="predict"
        ),
        "near-empty, nothing logged": lambda: near_empty(device, logged=0),
        "near-empty, 1 value": lambda: near_empty(device),
        "near-empty, dict batch and output": lambda: near_empty(device, dict, output=with_labels),
        "near-empty, TensorDataset": lambda: near_empty(device, dataset=TensorDataset),
        "near-empty, own Dataset": lambda: near_empty(device, dataset=Pairs),
        "near-empty, 10 values": lambda: near_empty(device, logged=10),
        "near-empty validation, 1 value": lambda: near_empty(device, stage="validate"),
        "CNN": lambda: Work(
            partial(cnn, 16 * scale), loader(90, 64 * scale, 3, 32, 32), classify, device=device
        ),
        "transformer": lambda: Work(
            partial(transformer, 96 * scale, depth),
            loader(60, 2 * depth + 12, 48 * scale, 96 * scale),
            classify,
            device=device,
        ),
    }


# Work that does not fit `Work`. Each gives one function per contender.


def as_runs(module_class, data, device, run_by_hand, lightning_class):
    def with_ignite():
        run = run_by_hand()
        Engine(lambda engine, batch: run(batch)).run(data)

    def with_plain():
        run = run_by_hand()
        for batch in data:
            run(batch)

    options = {"max_epochs": 1, "accelerator": device, "devices": 1}
    return {
        "Treadle": lambda: treadle.Trainer(**options).fit(module_class(), data),
        "plain": with_plain,
        "Ignite": with_ignite,
        "Lightning": lambda: lightning.Trainer(**options).fit(lightning_class(), data),
    }


def manual(make, optimizers_of, run):
    """Lightning has only manual mode for these. `run(model, optimizers, batch, backward)` runs a batch."""

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = make(), False

        def training_step(self, batch):
            found = self.optimizers()
            self.log(
                "loss",
                run(self.model, found if isinstance(found, list) else [found], batch, self.manual_backward),
            )

        def configure_optimizers(self):
            return optimizers_of(self.model)

    return Manual


def hand_written(make, optimizers_of, run, device):
    def start():
        model = make().to(device)
        optimizers = optimizers_of(model)
        return lambda batch: run(
            model, optimizers, [part.to(device) for part in batch], torch.Tensor.backward
        )

    return start


def gan(device):
    make = lambda: nn.ModuleList([mlp(16, 64, 64), mlp(64, 64, 1)])  # noqa: E731
    optimizers_of = lambda pair: [torch.optim.Adam(half.parameters()) for half in pair]  # noqa: E731

    def loss_of(pair, real, optimizer_idx):
        fake = pair[0](torch.randn(len(real), 16, device=real.device))
        scores = pair[1](fake if optimizer_idx == 0 else torch.cat([real, fake.detach()]))
        targets = torch.ones_like(scores)
        targets[len(real) :] = 0
        return binary_cross_entropy_with_logits(scores, targets)

    def run(pair, optimizers, batch, backward):
        for optimizer_idx, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            backward(loss := loss_of(pair, batch[0], optimizer_idx))
            optimizer.step()
        return loss

    class Gan(treadle.Module):
        def __init__(self):
            super().__init__()
            self.pair = make()

        def training_step(self, batch, optimizer_idx):
            self.log("loss", loss := loss_of(self.pair, batch[0], optimizer_idx))
            return loss

        def configure_optimizers(self):
            return optimizers_of(self.pair)

    parts = make, optimizers_of, run
    return as_runs(Gan, loader(400, 32, 64), device, hand_written(*parts, device), manual(*parts)), 400


def lstm(device):
    make = lambda: nn.LSTM(32, 160, batch_first=True)  # noqa: E731
    optimizers_of = lambda model: [torch.optim.Adam(model.parameters())]  # noqa: E731

    def run(model, optimizers, batch, backward):
        state = None
        for split in batch[0].split(25, dim=1):
            outputs, state = model(split, state)
            state = tuple(part.detach() for part in state)
            optimizers[0].zero_grad()
            backward(loss := outputs.square().mean())
            optimizers[0].step()
        return loss

    class Lstm(treadle.Module):
        truncated_bptt_steps = 25

        def __init__(self):
            super().__init__()
            self.model = make()

        def training_step(self, batch, hiddens):
            outputs, hiddens = self.model(batch[0], hiddens)
            self.log("loss", loss := outputs.square().mean())
            return {"loss": loss, "hiddens": hiddens}

        def configure_optimizers(self):
            return optimizers_of(self.model)

    parts = make, optimizers_of, run
    return as_runs(Lstm, loader(50, 32, 100, 32), device, hand_written(*parts, device), manual(*parts)), 50
