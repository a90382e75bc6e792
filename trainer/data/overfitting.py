"""Gives a DataLoader the same batches in every epoch, for `overfit_batches`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ..utils import rng
from ..utils.torch_private import copy_loader
from .epoch_indices import is_divided
from .lengths import length_or_none

_SAMPLERS_OF_ALL = (SequentialSampler, RandomSampler, DistributedSampler)


def with_fixed_order(loader: DataLoader[Any], limit: int | float, world_size: int) -> DataLoader[Any]:
    """A copy of a map-style loader that repeats one order.

    Plain shuffling is turned off. Any other sampler may choose a part of the dataset or form the batches,
    so one epoch of it is drawn and kept. `limit` is the batches that each rank takes, or a fraction.
    """
    if type(loader.sampler) in _SAMPLERS_OF_ALL and loader.batch_size is not None:
        sampler = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
        batches = BatchSampler(sampler, loader.batch_size, loader.drop_last)
        return copy_loader(loader, sampler=sampler, batch_sampler=batches)
    if loader.batch_sampler is None and type(loader.sampler) in _SAMPLERS_OF_ALL:
        return copy_loader(loader, sampler=SequentialSampler(loader.dataset))  # type: ignore[arg-type]
    if is_divided(loader):  # A plain list would be divided among the ranks a second time.
        return loader
    most = limit * world_size if isinstance(limit, int) else None
    if loader.batch_sampler is None:
        return copy_loader(loader, sampler=_one_epoch(loader.sampler, most))
    return copy_loader(
        loader,
        sampler=SequentialSampler(loader.dataset),  # type: ignore[arg-type]
        batch_sampler=_one_epoch(loader.batch_sampler, most),
        batch_size=None,
    )


def _one_epoch(sampler: Iterable[Any], most: int | None) -> list[Any]:
    """What the sampler yields in epoch 0. The seed is fixed, so that all ranks and resumes get the same."""
    count = most or length_or_none(sampler)
    if count is None:
        raise ValueError(
            "overfit_batches is a fraction, but the loader's sampler has no length. Give a number of batches."
        )
    for part in (sampler, getattr(sampler, "sampler", None)):
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(0)
    with rng.ForkedRNG(rng.capture(rng.HOST_RNGS)):
        rng.seed_host(0)
        return [list(item) if isinstance(item, list) else item for item in islice(sampler, count)]
