"""Loaders as people write them for several ranks. Over all ranks, each should give `NUMBERS` once.

`LOADERS[name](batch_size)` is for the whole job, and `LOADERS[name](batch_size, 0, 1)` for one process.
"""

import os
import random

import numpy as np
import torch
from data.loaders import column, torchdata
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

SIZE = 41
NUMBERS = list(range(SIZE))


class OwnGenerator(Sampler):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(self.rng.permutation(SIZE).tolist())


class Unseeded(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(NUMBERS, SIZE))


class PadsAndSlices(Sampler):
    """It shuffles with the global RNG, and gives each rank one stretch of the padded order."""

    def __init__(self, rank, size):
        self.length = -(-SIZE // size)
        self.start = rank * self.length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter((torch.randperm(SIZE).tolist() * 2)[self.start : self.start + self.length])


class Buckets:
    def __init__(self, batch_size, seed, rank=0, size=1):
        self.batch_size, self.rng, self.own = batch_size, random.Random(seed), slice(rank, None, size)

    def __iter__(self):
        buckets = [self.rng.sample(bucket, len(bucket)) for bucket in (NUMBERS[::2], NUMBERS[1::2])]
        batches = [batch for bucket in buckets for batch in BatchSampler(bucket, self.batch_size, False)]
        return iter(batches[self.own])


class Stream(IterableDataset):
    def __init__(self, numbers=NUMBERS, shuffles=False):
        self.numbers, self.shuffles = numbers, shuffles

    def __iter__(self):
        return iter(random.sample(self.numbers, len(self.numbers)) if self.shuffles else self.numbers)


class SizedStream(Stream):
    def __len__(self):
        return len(self.numbers)


class Subclass(DataLoader):
    def __iter__(self):
        return (batch + 100 for batch in super().__iter__())

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Counts:
    """A loader that keeps its own position."""

    def __init__(self, batch_size):
        self.batch_size, self.at = batch_size, 0

    def __iter__(self):
        while self.at < SIZE:
            self.at += self.batch_size
            yield torch.arange(self.at - self.batch_size, min(self.at, SIZE))
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def table(rank, size, streams):
    import datasets.distributed

    rows = datasets.Dataset.from_dict({"x": NUMBERS})
    rows = rows.to_iterable_dataset(num_shards=6) if streams else rows
    return datasets.distributed.split_dataset_by_node(rows, rank, size)


def stateful_sampler(rank, size):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(NUMBERS, size, rank)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def first(rows):
    return torch.stack([row[0] for row in rows])


_MAKERS = {
    "ordered": lambda b, r, n: DataLoader(NUMBERS, b),
    "ordered list": lambda b, r, n: list(torch.arange(SIZE).split(b)),
    "ordered stream": lambda b, r, n: DataLoader(Stream(), b),
    "ordered sized stream": lambda b, r, n: DataLoader(SizedStream(), b),
    "ordered stateful": lambda b, r, n: Counts(b),
    "ordered subclass": lambda b, r, n: Subclass(range(-100, SIZE - 100), b),
    "shuffled": lambda b, r, n: DataLoader(NUMBERS, b, shuffle=True),
    "shuffled in workers": lambda b, r, n: DataLoader(NUMBERS, b, shuffle=True, num_workers=1),
    "shuffled subclass": lambda b, r, n: Subclass(range(-100, SIZE - 100), b, shuffle=True),
    "shuffled stream": lambda b, r, n: DataLoader(Stream(shuffles=True), b),
    "seed plus rank": lambda b, r, n: DataLoader(NUMBERS, b, shuffle=True, generator=seeded(r)),
    "own generator": lambda b, r, n: DataLoader(NUMBERS, b, sampler=OwnGenerator(r)),
    "unseeded": lambda b, r, n: DataLoader(NUMBERS, b, sampler=Unseeded()),
    "buckets": lambda b, r, n: DataLoader(NUMBERS, batch_sampler=Buckets(b, r)),
    "divided buckets": lambda b, r, n: DataLoader(NUMBERS, batch_sampler=Buckets(b, 0, r, n)),
    "distributed": lambda b, r, n: DataLoader(NUMBERS, b, sampler=DistributedSampler(NUMBERS, n, r)),
    "every nth": lambda b, r, n: DataLoader(NUMBERS, b, sampler=range(r, SIZE, n)),
    "pads and slices": lambda b, r, n: DataLoader(NUMBERS, b, sampler=PadsAndSlices(r, n)),
    "own subset sampler": lambda b, r, n: DataLoader(NUMBERS, b, sampler=SubsetRandomSampler(NUMBERS[r::n])),
    "own subset": lambda b, r, n: DataLoader(Subset(NUMBERS, NUMBERS[r::n]), b),
    "own tensors": lambda b, r, n: DataLoader(TensorDataset(torch.arange(r, SIZE, n)), b, collate_fn=first),
    "own list": lambda b, r, n: list(torch.arange(r, SIZE, n).split(b)),
    "own stream": lambda b, r, n: DataLoader(Stream(NUMBERS[r::n], shuffles=True), b),
    "own hf table": lambda b, r, n: DataLoader(table(r, n, False), b, collate_fn=column),
    "own hf stream": lambda b, r, n: torchdata(table(r, n, True), b, collate_fn=column),
    "torchdata": lambda b, r, n: torchdata(NUMBERS, b, shuffle=True),
    "torchdata stream": lambda b, r, n: torchdata(SizedStream(shuffles=True), b),
    "torchdata distributed": lambda b, r, n: torchdata(NUMBERS, b, sampler=stateful_sampler(r, n)),
}


def _for_this_rank(make):
    def made(batch_size, *rank_and_size):
        return make(batch_size, *rank_and_size or (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")))

    return made


LOADERS = {name: _for_this_rank(make) for name, make in _MAKERS.items()}
