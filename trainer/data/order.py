"""The order in which a map-style DataLoader reads its samples."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .streams import Sharing

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)
_ROUNDS_PER_DRAW = 64


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that gives the loader its indices, then the one that this batches, if any."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return [outer, outer.sampler] if hasattr(outer, "sampler") else [outer]


def is_torchs_own(samplers: list[Any]) -> bool:
    """Whether the samplers are torch's, whose length can be trusted."""
    return type(samplers[-1]) in _TORCH_SAMPLERS and all(
        type(outer) is BatchSampler for outer in samplers[:-1]
    )


def can_jump(samplers: list[Any]) -> bool:
    """Whether this is the order of plain `shuffle=True` or `shuffle=False`, which `jump` knows."""
    inner = samplers[-1]
    is_permutation = (
        type(inner) is RandomSampler and not inner.replacement and len(inner) == len(inner.data_source)
    )
    return type(samplers[0]) is BatchSampler and (is_permutation or type(inner) is SequentialSampler)


def jump(batches: BatchSampler, skipped: int) -> Iterator[list[int]]:
    """What iterating `batches` gives and draws, less the first batches, which cost nothing."""
    sampler: Any = batches.sampler
    count, size = len(sampler), batches.batch_size
    generator = getattr(sampler, "generator", None)
    if type(sampler) is SequentialSampler:
        order = np.arange(count)
    else:
        seeded = generator or torch.Generator().manual_seed(
            int(torch.empty((), dtype=torch.int64).random_().item())
        )
        order = torch.randperm(count, generator=seeded).numpy()
    for start in range(skipped * size, count - size + 1, size):
        yield order[start : start + size].tolist()
    if generator is not None:  # RandomSampler draws a second permutation as it runs out.
        torch.randperm(count, generator=generator)
    if not batches.drop_last and skipped * size < count and count % size:
        yield order[count - count % size :].tolist()


def share(sampler: Iterable[Any], sharing: Sharing) -> Iterator[Any]:
    """This process's batches: all processes draw the same order, and take its batches in turn."""
    assert sharing.streams is not None
    with sharing.streams:
        batches = iter(sampler)
    wanted = drawn = sharing.size * _ROUNDS_PER_DRAW
    while drawn == wanted:
        with sharing.streams:
            chunk = list(islice(batches, wanted))
        drawn = len(chunk)
        yield from chunk[sharing.rank :: sharing.size]
