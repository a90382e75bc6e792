"""The batches, and the RNG state, are those of a plain loop over the same DataLoader."""

import random

import numpy as np
import pytest
import torch
from data.reading import batches_of
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = list(range(11))


class Eager:
    """A batch sampler that draws as soon as it is asked for an iterator."""

    def __init__(self):
        self.order = DATA[:]

    def __iter__(self):
        random.shuffle(self.order)
        return iter([self.order[start : start + 3] for start in range(0, 11, 3)])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "sequential": lambda **more: DataLoader(DATA, 3, **more),
    "shuffled": lambda **more: DataLoader(DATA, 3, shuffle=True, **more),
    "dropping": lambda **more: DataLoader(DATA, 3, shuffle=True, drop_last=True, generator=seeded(), **more),
    "generator": lambda **more: DataLoader(DATA, 3, shuffle=True, generator=seeded(), **more),
    "even": lambda **more: DataLoader(DATA[:9], 3, shuffle=True, generator=seeded(), **more),
    "unbatched": lambda **more: DataLoader(torch.arange(4), None, shuffle=True, **more),
    "replacement": lambda **more: DataLoader(DATA, 20, sampler=RandomSampler(DATA, True, 70), **more),
    "subset": lambda **more: DataLoader(DATA, 3, sampler=SubsetRandomSampler(DATA[2:]), **more),
    "weighted": lambda **more: DataLoader(DATA, 3, sampler=WeightedRandomSampler(DATA, 8), **more),
    "distributed": lambda **more: DataLoader(DATA, 3, sampler=DistributedSampler(DATA, 2, 1), **more),
    "batch sampler": lambda **more: DataLoader(
        DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 4, False), **more
    ),
    "eager": lambda **more: DataLoader(DATA, batch_sampler=Eager(), **more),
    "iterable": lambda **more: DataLoader(Stream(), 3, **more),
    "subclass": lambda **more: Doubling(DATA, 3, shuffle=True, **more),
    "torchdata": lambda **more: StatefulDataLoader(DATA, 3, shuffle=True, **more),
}
WITH_WORKERS = ["shuffled", "generator", "eager", "iterable", "subclass", "torchdata"]


def with_draws(batch):
    return batch.tolist(), torch.rand(()).item(), np.random.rand(), random.random()


def assert_as_plain(name, limit=None, **options):
    treadle.seed_everything(0, verbose=False)
    loader, expected = LOADERS[name](**options), []
    for epoch in range(3):
        if name == "distributed":
            loader.sampler.set_epoch(epoch)
        expected += [with_draws(batch) for _, batch in zip(range(limit or 99), loader, strict=False)]
    treadle.seed_everything(0, verbose=False)
    found = batches_of(LOADERS[name](**options), with_draws, max_epochs=3, limit_train_batches=limit)
    assert found == expected


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_without_workers(name, limit):
    assert_as_plain(name, limit)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_with_workers(name, persistent):
    assert_as_plain(name, num_workers=1, persistent_workers=persistent)
