"""Draws a map-style DataLoader's batches of indices for one epoch, and wraps its samplers where needed."""

import math
import sys
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..rng import RNGState
from ..utils.torch_private import LOADER_ITERATION_METHODS
from .components import length_or_none
from .iterators import FromFunction, Replayable, ReplayPosition
from .signature import digest

EarlierSizes = list[tuple[int, int]]
"""For each batch size that an epoch had before a resume: the batches of all ranks at it, and the size."""

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)
_MAX_RECORDED_INDICES = 2**22


class IndicesPosition(ReplayPosition):
    """What `EpochIndices.position_state` returns."""

    rng_at_each_iter: list[RNGState]
    unused: list[Any]
    latest_digest: int | None


class EpochIndices:
    """One epoch's batches of indices, from its beginning or from a saved position.

    Args:
        batches: What to iterate: the loader's outermost sampler, or a wrapper around it.
        is_from_torch: What `are_torch_samplers` says of the loader's samplers.
        num_iter_calls: How often the DataLoader would call `iter` on its sampler, which may draw each time.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        is_from_torch: bool,
        num_iter_calls: int,
        saved: IndicesPosition | None,
    ) -> None:
        self.unused: deque[Any] = deque(saved["unused"] if saved else ())
        """Batches that were drawn and that no step has received, such as those that workers prefetch."""
        self.differs = False
        """Whether the replay ended on other indices than the stopped run had drawn last."""
        self._saved = saved
        self._is_from_torch = is_from_torch
        self._num_iter_calls = len(saved["rng_at_each_iter"]) if saved else num_iter_calls
        self._rng_at_each_iter: list[RNGState] = []
        self._remaining: Iterator[Any] | None = None
        self._skipped = 0
        self._batches = batches
        if is_from_torch and has_plain_order(batches):
            if saved:  # The latest batch is drawn again, since drawing is what makes the permutation.
                self._skipped = max(min(saved["count"], length_or_none(batches) or 0) - 1, 0)
            self._batches = FromFunction(lambda: slice_order(batches, self._skipped))

    def call_iter(self) -> None:
        """Call `iter` on the sampler, unless that was done as often as the DataLoader would do it."""
        done = len(self._rng_at_each_iter)
        if done < self._num_iter_calls:
            rng_at_iter = self._saved["rng_at_each_iter"][done] if self._saved else None
            self._drawn = Replayable(self._batches, rng_at_iter, draws_once=self._is_from_torch)
            self._rng_at_each_iter.append(self._drawn.rng_at_iter)

    def remaining(self) -> Iterator[Any]:
        """The batches that come after those in `unused`. The first call goes to the saved position."""
        if self._remaining is None:
            for _ in range(self._num_iter_calls):
                self.call_iter()
            if self._saved:
                self._drawn.catch_up(self._saved, skipped=self._skipped)
                self.differs = self._saved["latest_digest"] not in (None, self._latest_digest())
            self._remaining = self._drawn.remaining()
        return self._remaining

    def _latest_digest(self) -> int:
        return digest(as_sampled(self._drawn.latest))

    def position_state(self, is_brief: bool) -> IndicesPosition:
        """How far the sampler has come, with a digest of its latest indices unless this `is_brief`."""
        return {
            **self._drawn.position_state(),
            "rng_at_each_iter": self._rng_at_each_iter,
            "unused": list(map(as_sampled, self.unused)),
            "latest_digest": None if is_brief else self._latest_digest(),
        }


class IndexArray(np.ndarray[Any, np.dtype[np.int64]]):
    """A batch's indices as a slice of the epoch's order. It can index tensors with no copy and no check."""


def as_sampled(indices: Any) -> Any:
    """A batch's indices as the user's sampler would give them: an `IndexArray` becomes a list."""
    return indices.tolist() if type(indices) is IndexArray else indices


def has_plain_order(batches: Any) -> bool:
    """Whether this is the order of `shuffle=True` or `shuffle=False`, which `slice_order` can make."""
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def slice_order(batches: Any, skipped: int = 0) -> Iterator[Any]:
    """Give the same batches as `batches`, with the same random draws, but skip the first ones at no cost."""
    sampler: Any = batches.sampler
    count, size = len(sampler), batches.batch_size
    generator = getattr(sampler, "generator", None)
    if type(sampler) is SequentialSampler:
        order = np.arange(count, dtype=np.int64).view(IndexArray)
    else:
        seeded = generator or torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(count, generator=seeded).numpy().view(IndexArray)
    for start in range(skipped * size, count - size + 1, size):
        yield order[start : start + size]
    if generator is not None:  # RandomSampler draws a second permutation as it runs out.
        torch.randperm(count, generator=generator)
    if not batches.drop_last and skipped * size < count and count % size:
        yield order[count - count % size :]


@dataclass
class ResizedBatches:
    """A BatchSampler whose first batches have the sizes that they had before a resume.

    A replay of those batches therefore passes exactly the samples that the epoch has used.
    """

    batches: BatchSampler
    earlier_sizes: EarlierSizes

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.batches.sampler)
        earlier = (size for count, size in self.earlier_sizes for _ in range(count))
        for size in chain(earlier, repeat(self.batches.batch_size)):
            batch = list(islice(indices, size))
            if batch and (len(batch) == size or not self.batches.drop_last):
                yield batch
            if len(batch) < size:
                return

    def __len__(self) -> int:
        return self.count_batches(len(self.batches.sampler))  # type: ignore[arg-type]

    def count_batches(self, samples: int) -> int:
        """The number of batches in an epoch of this many samples."""
        left = max(0, samples - sum(count * size for count, size in self.earlier_sizes))
        rounded = math.floor if self.batches.drop_last else math.ceil
        return sum(count for count, _ in self.earlier_sizes) + rounded(left / self.batches.batch_size)


def add_size(earlier_sizes: EarlierSizes, total_batches: int, size: int) -> EarlierSizes:
    """Extend the list to cover `total_batches`. Those that it did not cover yet had this `size`."""
    return [*earlier_sizes, (total_batches - sum(count for count, _ in earlier_sizes), size)]


class RecordedBatches:
    """A custom batch sampler's batches, with a record of their indices.

    How such a sampler groups its samples is unknown. So if it groups them differently after a resume, its
    new batches are run without the indices that the record holds.

    Args:
        excluded: The indices that the epoch had used before these batches, which are left out of them.
    """

    def __init__(self, batches: Iterable[Any], excluded: NDArray[Any] | None) -> None:
        self.excluded = excluded
        self._batches = batches
        self._indices = array("q")
        self._batch_ends = array("q", [0])
        self._is_recording = True

    def __iter__(self) -> Iterator[Any]:
        self._indices = array("q")
        self._batch_ends = array("q", [0])
        self._is_recording = True
        batches = iter(self._batches)
        return map(self._record, batches if self.excluded is None else _without(batches, self.excluded))

    def _record(self, batch: Any) -> Any:
        if self._is_recording:
            try:
                self._indices.extend(batch if isinstance(batch, Sequence) else batch.tolist())
            except (TypeError, AttributeError, OverflowError):  # Its indices are not plain integers.
                self._is_recording = False
            else:
                self._batch_ends.append(len(self._indices))
                self._is_recording = len(self._indices) < _MAX_RECORDED_INDICES
        return batch

    def used(self, batches: int) -> NDArray[Any] | None:
        """The epoch's used indices after this many batches, or `None` if the record does not go so far."""
        if batches >= len(self._batch_ends) and not self._is_recording:
            return None
        end = self._batch_ends[min(batches, len(self._batch_ends) - 1)]
        used = np.array(self._indices[:end], dtype=np.int64)
        return used if self.excluded is None else np.concatenate([self.excluded, used])


def _without(batches: Iterator[Any], excluded: NDArray[Any]) -> Iterator[list[Any]]:
    to_leave_out = Counter(excluded.tolist())  # A sampler may give an index more than once in an epoch.
    for batch in batches:
        kept = []
        for index in batch:
            if to_leave_out[int(index)]:
                to_leave_out[int(index)] -= 1
            else:
                kept.append(index)
        if kept:
            yield kept


# What can be told about a DataLoader and its samplers.


def is_map_style(loader: Any) -> bool:
    """Whether this is a DataLoader that reads its dataset by index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that the loader iterates, followed by the one whose indices that batches, if any."""
    outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(outer, "sampler", None)
    return [outer] if inner is None else [outer, inner]


def are_torch_samplers(samplers: list[Any]) -> bool:
    """Whether the samplers are torch's, which state their true length and draw only for their first batch."""
    *outer, inner = map(type, samplers)
    is_known = inner in _TORCH_SAMPLERS and outer in ([], [BatchSampler])
    return is_known and all(is_unpatched(cls, "__iter__", "__len__") for cls in (*outer, inner))


def is_torch_batch_sampler(sampler: Any) -> bool:
    """Whether this is torch's or torchdata's BatchSampler, which cuts an order into batches of one size."""
    cls = type(sampler)
    is_known = cls is BatchSampler or (
        cls.__name__ == "BatchSampler" and cls.__module__.startswith("torchdata.")
    )
    return is_known and is_unpatched(cls, "__iter__")


def iterates_as_torch_does(loader: DataLoader[Any]) -> bool:
    """Whether neither a subclass nor a patch has changed how the loader makes its batches."""
    for name in LOADER_ITERATION_METHODS:
        if getattr(type(loader), name, None) is not getattr(DataLoader, name, None):
            return False
    return is_unpatched(DataLoader, "__iter__")


def has_distributed_sampler(loader: DataLoader[Any]) -> bool:
    """Whether the loader gives each rank its own samples already."""
    return any(isinstance(sampler, DistributedSampler) for sampler in (loader.sampler, *samplers_of(loader)))


def is_unpatched(cls: type, *names: str) -> bool:
    """Whether these methods are still the functions that the class's own module defined."""
    methods, module_globals = vars(cls), vars(sys.modules[cls.__module__])
    return all(getattr(methods.get(name), "__globals__", None) is module_globals for name in names)
