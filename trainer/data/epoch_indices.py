"""The order in which a map-style DataLoader reads its samples."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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

from ..utils.rng import RNGState
from .fetching import Indices, as_sampled
from .lengths import length_or_none
from .replay import END, Replayable
from .resumable import DataSharding
from .search import is_unpatched
from .signature import digest

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)
_ROUNDS_PER_DRAW = 64  # Switching to the processes' common random streams is too slow for each batch.


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The sampler that gives the loader its indices, then the one that this batches, if any."""
    outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(outer, "sampler", None)
    return [outer] if inner is None else [outer, inner]


def is_torchs_own(samplers: list[Any]) -> bool:
    """Whether the samplers are torch's, which tell their true length and draw only for their first batch."""
    *outer, inner = map(type, samplers)
    is_known = inner in _TORCH_SAMPLERS and outer in ([], [BatchSampler])
    return is_known and all(is_unpatched(cls, "__iter__", "__len__") for cls in (*outer, inner))


def is_plain_batching(sampler: Any) -> bool:
    """Whether this is torch's BatchSampler, which cuts its sampler's order into pieces of one size."""
    return type(sampler) is BatchSampler and is_unpatched(BatchSampler, "__iter__")


def iterates_as_torch_does(loader: DataLoader[Any]) -> bool:
    """Whether neither a subclass nor a patch has changed how the loader makes its batches."""
    cls = type(loader)
    names = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    is_inherited = all(getattr(cls, name, None) is getattr(DataLoader, name, None) for name in names)
    return is_inherited and is_unpatched(DataLoader, "__iter__")


def is_divided(loader: DataLoader[Any]) -> bool:
    """Whether the loader gives each process its own samples already."""
    return any(isinstance(sampler, DistributedSampler) for sampler in (loader.sampler, *samplers_of(loader)))


@dataclass
class Fresh:
    """An iterable that calls a function for each of its iterators."""

    make: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.make()


@dataclass
class RankBatches:
    """This process's batches: all processes draw the same order, and take its batches in turn."""

    batches: Iterable[Any]
    sharing: DataSharding

    def __iter__(self) -> Iterator[Any]:
        rank, size, streams = self.sharing.rank, self.sharing.size, self.sharing.shared_rng
        assert streams is not None
        with streams:
            batches = iter(self.batches)
        wanted = drawn = size * _ROUNDS_PER_DRAW
        while drawn == wanted:
            with streams:
                chunk = list(islice(batches, wanted))
            drawn = len(chunk)
            yield from chunk[rank::size]

    def __len__(self) -> int:
        return len(range(self.sharing.rank, len(self.batches), self.sharing.size))  # type: ignore[arg-type]


def share_of(batches: int | None, sharing: DataSharding) -> int | None:
    """How many of an epoch's batches are this rank's."""
    return len(range(sharing.rank, batches, sharing.size)) if batches and sharing.shared_rng else batches


class EpochIndices:
    """One epoch's batches of indices, from its beginning or from a saved place.

    Args:
        samplers: What `samplers_of` returned.
        batches: What to iterate: the first of the samplers, or a wrapper around it.
        sharing: How the processes divide the batches.
        starts: How often the DataLoader would call `iter` on its sampler, which may draw each time.
        saved: What `place` returned.
    """

    def __init__(
        self,
        samplers: list[Any],
        batches: Iterable[Any],
        sharing: DataSharding,
        starts: int,
        saved: dict[str, Any] | None,
    ) -> None:
        self.unused: deque[Any] = deque(saved["unused"] if saved else ())
        """Batches that were drawn, and that no step has received."""
        self.differs = False
        """Whether the replay ended on other indices than the stopped run had drawn last."""
        self._latest: Any = None
        self._saved, self._draws_once = saved, is_torchs_own(samplers)
        self._wanted_starts: list[RNGState | None] = saved["starts"] if saved else [None] * starts
        self._starts: list[RNGState] = []
        self._batches, self._skipped = batches, 0
        self._rest: Iterator[Any] | None = None
        if samplers[0] is self._batches and _can_jump(samplers):
            # The last batch that was drawn is drawn again, which makes the permutation.
            last = min(saved["count"], share_of(length_or_none(batches), sharing) or 0) - 1 if saved else 0
            rounds, size = (_ROUNDS_PER_DRAW, sharing.size) if sharing.shared_rng else (1, 1)
            skipped = self._skipped = max(last, 0) // rounds * rounds
            self._batches = Fresh(lambda: _jump(samplers[0], skipped * size))
        if sharing.shared_rng:
            self._batches = RankBatches(self._batches, sharing)

    def start(self) -> None:
        """Do what `iter(sampler)` does, if that is still to be done."""
        for start in self._wanted_starts[len(self._starts) :][:1]:
            self._drawn = Replayable(self._batches, start, self._draws_once)
            self._starts.append(self._drawn.start)

    def rest(self) -> Iterator[Any]:
        """Go to the saved place now, and return the batches from there on that are not in `unused`."""
        if self._rest is None:
            for _ in self._wanted_starts:
                self.start()
            if self._saved:
                self._drawn.catch_up(self._saved, self._see, self._skipped)
                self.differs = self._saved["latest"] not in (None, self._digest())
            self._rest = self._draw()
        return self._rest

    def _see(self, number: int, indices: Any) -> None:
        if indices is not END:
            self._latest = indices

    def _digest(self) -> int:
        return digest(as_sampled(self._latest))

    def _draw(self) -> Iterator[Any]:
        draw = self._drawn.next
        while (indices := draw()) is not END:
            self._latest = indices
            yield indices

    def position_state(self, is_brief: bool) -> dict[str, Any]:
        """Where the order stands. Unless it is brief, this includes a digest of the latest indices."""
        return self._drawn.position_state() | {
            "starts": self._starts,
            "unused": [*map(as_sampled, self.unused)],
            "latest": None if is_brief else self._digest(),
        }


def _can_jump(samplers: list[Any]) -> bool:
    """Whether this is the order of plain `shuffle=True` or `shuffle=False`, which `_jump` knows."""
    outer, inner = samplers[0], samplers[-1]
    if not is_torchs_own(samplers):
        return False
    if type(outer) is BatchSampler and type(inner) is RandomSampler:
        return not inner.replacement and len(inner) == len(inner.data_source)
    return type(outer) is BatchSampler and type(inner) is SequentialSampler


def _jump(batches: BatchSampler, skipped: int) -> Iterator[Any]:
    """What iterating `batches` gives, as `Indices`, and draws, less the first batches, which cost nothing."""
    sampler: Any = batches.sampler
    count, size = len(sampler), batches.batch_size
    generator = getattr(sampler, "generator", None)
    if type(sampler) is SequentialSampler:
        order = np.arange(count, dtype=np.int64).view(Indices)
    else:
        seeded = generator or torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(count, generator=seeded).numpy().view(Indices)
    for start in range(skipped * size, count - size + 1, size):
        yield order[start : start + size]
    if generator is not None:  # RandomSampler draws a second permutation as it runs out.
        torch.randperm(count, generator=generator)
    if not batches.drop_last and skipped * size < count and count % size:
        yield order[count - count % size :]
