"""Loaders as people write them, each with state that a resume must bring back.

`LOADERS[name](batch_size, **workers)` gives batches of numbers. A number's whole part is its sample's index.
"""

import itertools
import random
from collections import defaultdict, deque
from functools import partial
from pathlib import PurePath

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
    get_worker_info,
)

SIZE = 12
INDICES = list(range(SIZE))


class Noise:
    __slots__ = ("rng",)

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __call__(self, value):
        return value + self.rng.random() / 2


class Transformed(Dataset):
    def __init__(self, transforms, indices=INDICES):
        self.transforms, self.indices = transforms, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.transforms["train"][0](self.indices[index])


def noisy(transform=None, indices=INDICES):
    return Transformed({"train": [transform or Noise()]}, indices)


def closure():
    rng = random.Random(0)
    return lambda value: value + rng.random() / 2


def add_noise(generator, value):
    return value + torch.rand((), generator=generator).item() / 2


class Numbers(Dataset):
    def __len__(self):
        return SIZE


class Lazy(Numbers):
    rng = None

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng(0)
        return index + self.rng.random() / 2


class Counted(Numbers):
    """It has a `state_dict`."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + self.reads / 1000

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class ByEpoch(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + self.epoch / 1000


class ByClass(Sampler):
    """It shuffles its own lists."""

    def __init__(self):
        self.by_class = defaultdict(list, {0: INDICES[::2], 1: INDICES[1::2]})

    def __len__(self):
        return SIZE

    def __iter__(self):
        for indices in self.by_class.values():
            random.shuffle(indices)
        return itertools.chain(*zip(*self.by_class.values(), strict=True))


class Rotating(Sampler):
    """Only its `state_dict` shows its state."""

    def __init__(self):
        self._turns = itertools.count(1)

    def __iter__(self):
        turn = next(self._turns)
        return iter(INDICES[turn:] + INDICES[:turn])

    def state_dict(self):
        turn = next(self._turns)
        self.load_state_dict({"turn": turn})
        return {"turn": turn}

    def load_state_dict(self, state):
        self._turns = itertools.count(state["turn"])


class Wrapper(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class Queue(Sampler):
    """It is endless, and its length sets the epoch."""

    def __init__(self):
        self.waiting = deque([*INDICES[5:], *INDICES[:5]])

    def __len__(self):
        return SIZE

    def __iter__(self):
        while True:
            self.waiting.rotate()
            yield self.waiting[0]


class Buckets:
    """A batch sampler that keeps odd and even samples apart, and shuffles in order to count."""

    def __init__(self, batch_size):
        self.batch_size, self.rng = batch_size, random.Random(0)

    def __iter__(self):
        buckets = [self.rng.sample(INDICES[start::2], SIZE // 2) for start in (0, 1)]
        batches = [batch for bucket in buckets for batch in BatchSampler(bucket, self.batch_size, False)]
        return iter(self.rng.sample(batches, len(batches)))

    def __len__(self):
        return len(list(iter(self)))


class Shards(IterableDataset):
    """It has a length, shuffles by `set_epoch`, and gives each worker its shard."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SIZE

    def __iter__(self):
        order, worker = random.Random(self.epoch).sample(INDICES, SIZE), get_worker_info()
        return iter(order[worker.id :: worker.num_workers] if worker else order)


class Endless(IterableDataset):
    def __init__(self):
        self.at, self.noise = 0, Noise()

    def __len__(self):
        return SIZE

    def __iter__(self):
        while True:
            self.at += 1
            yield self.noise(self.at % SIZE)


class Files(IterableDataset):
    """It shuffles a list of objects in place."""

    def __init__(self):
        self.files = [PurePath(str(index)) for index in INDICES]

    def __iter__(self):
        random.shuffle(self.files)
        return (int(file.name) for file in self.files)


class Bins(Sampler):
    def __init__(self):
        self.bins = np.arange(SIZE).reshape(-1, 2)

    def __iter__(self):
        np.random.shuffle(self.bins)
        return iter(self.bins.ravel().tolist())


class Cursor:
    def __init__(self, indices):
        self.indices, self.at = indices, 0

    def take(self):
        if self.at == len(self.indices):
            random.shuffle(self.indices)
            self.at = 0
        self.at += 1
        return self.indices[self.at - 1]


class Cursors(Sampler):
    """Its state is in helper objects."""

    def __init__(self):
        self.cursors = [Cursor(INDICES[::2]), Cursor(INDICES[1::2])]

    def __iter__(self):
        return (self.cursors[turn % 2].take() for turn in INDICES)


class Rows(IterableDataset):
    def __init__(self):
        self.rows = stream(shuffled=True)

    def __iter__(self):
        return (row["x"] for row in self.rows)


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def torchdata(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def skipping_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(INDICES, 1, 0)


def table():
    import datasets

    return datasets.Dataset.from_dict({"x": INDICES})


def stream(shuffled):
    rows = table().to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=4) if shuffled else rows


def column(rows):
    return torch.tensor([row["x"] for row in rows])


def loader_of(dataset, sampler=lambda: None, kind=DataLoader, **options):
    return lambda batch_size, **workers: kind(dataset(), batch_size, sampler=sampler(), **options, **workers)


def concatenated():
    return ConcatDataset([noisy(Noise(index), [index]) for index in INDICES] + [noisy(None, [])] * 40)


LOADERS = {
    "deep generator": loader_of(lambda: Subset(Subset(noisy(), INDICES), INDICES), shuffle=True),
    "many datasets": loader_of(concatenated, shuffle=True),
    "closure": loader_of(lambda: noisy(closure()), shuffle=True),
    "partial": loader_of(lambda: noisy(partial(add_noise, torch.Generator()))),
    "lazy generator": loader_of(Lazy),
    "stateful dataset": loader_of(Counted, shuffle=True),
    "dataset by epoch": loader_of(lambda: Subset(ByEpoch(), INDICES), shuffle=True),
    "own lists": loader_of(noisy, ByClass),
    "stateful sampler": loader_of(noisy, Rotating),
    "wrapped sampler": loader_of(noisy, lambda: Wrapper(Wrapper(ByClass()))),
    "skipping sampler": loader_of(noisy, skipping_sampler),
    "endless sampler": loader_of(noisy, Queue),
    "buckets": lambda batch_size, **workers: DataLoader(
        noisy(), batch_sampler=Buckets(batch_size), **workers
    ),
    "shards": loader_of(Shards),
    "endless stream": loader_of(Endless),
    "shuffled files": loader_of(Files),
    "table of indices": loader_of(noisy, Bins),
    "cursors": loader_of(noisy, Cursors),
    "hf within a stream": loader_of(Rows),
    "subclass": loader_of(noisy, ByClass, Subclass),
    "torchdata": loader_of(noisy, kind=torchdata, shuffle=True),
    "torchdata own lists": loader_of(noisy, ByClass, torchdata),
    "torchdata stateful sampler": loader_of(noisy, Rotating, torchdata),
    "torchdata skipping sampler": loader_of(noisy, skipping_sampler, torchdata),
    "torchdata shards": loader_of(Shards, kind=torchdata),
    "hf table": loader_of(table, collate_fn=column, shuffle=True),
    "hf shuffled": loader_of(partial(stream, True), collate_fn=column),
    "hf torchdata": loader_of(partial(stream, False), kind=torchdata, collate_fn=column),
    "hf shuffled torchdata": loader_of(partial(stream, True), kind=torchdata, collate_fn=column),
}
