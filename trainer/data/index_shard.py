"""Divides a map-style loader's indices between the ranks, so that each sample comes once in an epoch."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise, zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from .. import rng
from .components import length_or_none
from .epoch_indices import EarlierSizes, ResizedBatches, as_sampled, is_torch_batch_sampler, samplers_of
from .sharding import COMPARISON, DataSharding, Shard, ShardState, batches_used, started_again
from .signature import digest

MAX_LISTED = 2**24
"""The most batches of an epoch that are drawn ahead of time. A longer sampler is taken to be endless."""


class IndexShard(Shard):
    """One rank's share of a sampler's batches. A short last global batch is spread over the ranks.

    A sampler that divides the indices by itself is run in the shared RNG too, and only loses its padding.
    """

    _global_batches_per_draw = 64  # Switching to the shared RNG is too slow to do for each batch.

    def __init__(self, loader: DataLoader[Any], sharding: DataSharding) -> None:
        self._loader, self._sampler = loader, samplers_of(loader)[0]
        self._is_batched = loader.batch_sampler is not None
        self._is_regular = is_torch_batch_sampler(self._sampler)  # Its batches may be cut anywhere.
        self.listed: list[Any] | None = None
        """The epoch's batches, if they are not just what this rank's sampler gives."""
        super().__init__(sharding, self._is_batched and getattr(self._sampler, "drop_last", False) is True)

    def length(self, batches: int | None) -> int | None:
        """The number of global batches in an epoch in which the sampler states this many batches."""
        return super().length(len(self.listed) if self.state and self.listed is not None else batches)

    def begin(
        self, batches: Iterable[Any], saved: ShardState | None, length: int | None, sizes: EarlierSizes
    ) -> None:
        """Begin an epoch of `length` batches, or go on with one. All ranks must call it together."""
        state = self._start(batches, saved, is_of_indices=True)
        self.listed = None
        if self.is_dealt:
            self._follow_rank_0()
        elif self._sharding.shared_rng:
            own = self._draw_ahead(length if length and length <= MAX_LISTED else 0)
            if batches_used(state) and self._is_regular:
                self._join_orders(own, sizes)
            if not self.is_dealt:
                self._remove_padding(own)
        if not self.is_dealt and self._sharding.world_size > 1:
            state = self.state = started_again(state)
        state["is_shared"] = self.is_dealt

    def end(self) -> None:
        """Let go of the epoch's iterator."""
        super().end()
        self.is_dealt = self._sharding.shared_rng is not None and self._sharding.divide

    def begin_cycle(self, batches: Iterable[Any]) -> None:
        """Start again within an epoch. The other ranks may not, so a listed order is used once more."""
        self._start(batches, None, is_of_indices=True)["is_shared"] = self.is_dealt
        self._note_first(self.listed or self._draw_ahead(1))

    def order(self) -> Iterator[Any]:
        """The batches of all ranks. A second call draws them again."""
        return super().order() if self.listed is None else iter(self.listed)

    def _follow_rank_0(self) -> None:
        """Compare the beginnings of the ranks' orders. If they differ, all take the whole of rank 0's."""
        communicator = self._sharding.communicator
        first = self._draw_ahead(self.size * self._global_batches_per_draw)
        digests = communicator.gather_objects(rng.derive_seed(*map(as_sampled, first)), COMPARISON)
        if len(set(digests)) > 1:
            whole = first + self._draw_ahead(MAX_LISTED) if communicator.rank_info.rank == 0 else []
            first = self.listed = communicator.broadcast(list(map(as_sampled, whole)), 0)
            if len(first) > MAX_LISTED:
                raise ValueError("An endless sampler has begun to differ between the ranks. Seed it alike.")
        self._note_first(first)

    def _join_orders(self, own: list[Any], sizes: EarlierSizes) -> None:
        """Rebuild the order in which this epoch was begun, if each rank now draws every n-th index of it."""
        assert self.state is not None
        orders = self._sharding.communicator.gather_data_parallel(list(chain(*own)), COMPARISON)
        indices = list(dict.fromkeys(one for row in zip_longest(*orders) for one in row if one is not None))
        whole = list(ResizedBatches(BatchSampler(indices, self._sampler.batch_size, self._drop_last), sizes))
        number, expected = self.state["check"] or (0, None)
        if 0 < number <= len(whole) and digest(whole[number - 1]) == expected:
            self.listed, self.is_dealt = whole, True

    def _remove_padding(self, batches: list[Any]) -> None:
        """Leave out the samples that a sampler repeats at its end to give all ranks equally many."""
        gather = self._sharding.communicator.gather_data_parallel
        indices = list(chain.from_iterable(batches)) if self._is_batched else batches
        sizes = gather((len(indices), len(batches)), COMPARISON)
        excess = sum(size for size, _ in sizes) - (length_or_none(self._loader.dataset) or 0)
        largest = max(math.ceil(size / (length or 1)) for size, length in sizes)
        if 0 < excess < len(sizes) * largest:
            padding = self._find_padding(indices, excess)
            is_kept = (at not in padding for at in count())
            if self._is_batched:
                batches = [kept for batch in batches if (kept := [one for one in batch if next(is_kept)])]
            else:
                batches = [index for index in batches if next(is_kept)]
            self.listed = batches if padding else None
        if self._drop_last and self._is_regular:  # A global batch that lacks one rank's batch is short too.
            full = gather(sum(len(batch) == self._sampler.batch_size for batch in batches), COMPARISON)
            if max(full) - min(full) == 1:
                self.listed = batches[: min(full)]

    def _find_padding(self, indices: list[Any], excess: int) -> set[int]:
        """Where this rank's indices repeat one that comes earlier in the epoch, on whichever rank."""
        gather, own_rank = self._sharding.communicator.gather_data_parallel, self._sharding.rank
        last = set(chain.from_iterable(gather(indices[-excess:], COMPARISON)))
        found = gather(
            [(at, own_rank, index) for at, index in enumerate(indices) if index in last], COMPARISON
        )
        seen, repeats = set(), []
        for at, rank, index in sorted(chain.from_iterable(found)):
            if index in seen:
                repeats.append((rank, at))
            seen.add(index)
        is_padding = len(repeats) == excess  # Otherwise the sampler draws with replacement.
        return {at for rank, at in repeats if rank == own_rank and is_padding}

    def _spread(self, global_batch: list[Any]) -> list[Any]:
        if not self._is_batched or self.size == 1:
            return global_batch
        is_short = len(global_batch) < self.size
        smallest = self._sharding.min_batch_size
        if self._is_regular and (is_short or len(global_batch[-1]) < len(global_batch[0])):
            indices = [index for batch in global_batch for index in as_sampled(batch)]
            return _cut(indices, max(len(global_batch), min(self.size, len(indices) // smallest)))
        # A custom batch sampler may keep unlike samples apart, so its batches are halved and never joined.
        while len(global_batch) < self.size:
            at = max(range(len(global_batch)), key=lambda at: len(global_batch[at]))
            if len(global_batch[at]) < 2 * smallest:
                break
            global_batch[at : at + 1] = _cut(global_batch[at], 2)
        return global_batch


def _cut(indices: Any, parts: int) -> list[Any]:
    """Cut indices into parts whose sizes differ by at most one, with the larger ones first."""
    size, larger = divmod(len(indices), parts)
    edges = [part * size + min(part, larger) for part in range(parts + 1)]
    return [indices[start:stop] for start, stop in pairwise(edges)]
