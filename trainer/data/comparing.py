"""Finds out whether the user has already divided a loader between the ranks, by comparing theirs.

This is done once, when the loaders are made. A stream is not read ahead of its epoch, so `StreamShard`
compares it then.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset, WeightedRandomSampler

from ..rng import ForkedRNG, derive_seed
from ..utils import nested
from ..utils.messages import notice, warn
from .components import find_components, is_data, length_or_none
from .epoch_indices import are_torch_samplers, has_distributed_sampler, samplers_of
from .index_shard import MAX_LISTED
from .loader_state import LoaderState
from .sharding import COMPARISON, DataSharding, check_same_along_tensor
from .signature import IN_MEMORY, digest

_INDICES_COMPARED = 2**16  # Two shuffles of a hundred million samples still share dozens of this many.
_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_processes")


def sharding_of_list(batches: Sequence[Any], sharding: DataSharding, name: str) -> DataSharding:
    """Have a list of batches divided, unless each rank has its own."""
    summary = len(batches), digest([batches[0], batches[-1]] if batches else [])
    found = sharding.communicator.gather_objects(summary, COMPARISON)
    return sharding if len(set(found)) == 1 else _own_data(found, sharding, name)


def sharding_of_map_style(loader: DataLoader[Any], sharding: DataSharding, name: str) -> DataSharding:
    """Have a loader's indices divided, unless each rank has its own dataset, or its sampler does that."""
    if not sharding.divide and not has_distributed_sampler(loader):
        return replace(sharding, shared_rng=None)
    communicator, own_length = sharding.communicator, length_or_none(loader.dataset)
    parts = [part for part in find_components(loader.dataset).values() if is_data(part)] or [loader.dataset]
    own_columns = [column for part in parts for column in _columns_of(part)]
    found = communicator.gather_objects((own_length, own_columns), COMPARISON)
    if any(length != found[0][0] or _all_differ(columns, found[0][1]) for length, columns in found):
        return _own_data(found, sharding, name)
    if subsets := [part for part in parts if isinstance(part, Subset) and len(part) == own_length]:
        indices = [int(index) for index in subsets[0].indices[:_INDICES_COMPARED]]
        digests = communicator.gather_objects(derive_seed(indices), COMPARISON)
        if _are_shards(indices, sharding, max_padding=sharding.world_size):
            return _own_data(digests, sharding, name)
        if len(set(digests)) > 1:
            warn(f"The ranks have different Subsets as their {name} data, and these overlap. Seed the split.")
    return replace(sharding, divide=not _divides_by_itself(loader, sharding) and sharding.divide)


def _own_data(found: list[Any], sharding: DataSharding, name: str) -> DataSharding:
    check_same_along_tensor(found, sharding.communicator)
    if sharding.divide:
        notice(f"The ranks have different {name} data, so each reads all of its own.")
    return replace(sharding, shared_rng=None, divide=False)


def _columns_of(dataset: Any) -> list[int]:
    """A digest of each collection in which the dataset keeps an entry for every sample. None is fetched."""
    is_hf_table = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    if is_hf_table:
        rows = dataset.with_format(None)  # Without the user's transform, which may be random.
        return [digest(rows[:: len(rows) // 4 + 1])] if len(rows) else []
    if isinstance(dataset, IN_MEMORY):
        return [digest(dataset)]
    if isinstance(dataset, Subset) or not (size := length_or_none(dataset)):
        return []
    attributes = nested.attributes(dataset).values()
    held = [one for value in attributes for one in (value if type(value) is tuple else (value,))]
    return [digest(one) for one in held if isinstance(one, IN_MEMORY) and length_or_none(one) == size]


def _all_differ(columns: list[int], others: list[int]) -> bool:
    """One column that differs may be a cache, which each rank has filled with the samples that it read."""
    return bool(columns) and all(own != other for own, other in zip(columns, others, strict=False))


def _divides_by_itself(loader: DataLoader[Any], sharding: DataSharding) -> bool:
    """Ask the samplers, and if they do not say, compare the first indices that they give on each rank."""
    samplers, communicator = samplers_of(loader), sharding.communicator
    if are_torch_samplers(samplers) and type(samplers[-1]) in (SequentialSampler, RandomSampler):
        return False
    sizes = [getattr(sampler, name, None) for sampler in samplers for name in _WORLD_SIZE_NAMES]
    if any(isinstance(size, int) and size > 1 for size in sizes):
        ranks = [getattr(sampler, "rank", None) for sampler in samplers]
        check_same_along_tensor(communicator.gather_objects(ranks, COMPARISON), communicator)
        return True
    indices, largest_batch, is_endless = _first_indices(loader, sharding)
    if _are_shards(indices, sharding, max_padding=max(sharding.world_size, largest_batch)):
        return True
    # Rank 0 cannot hand out an endless order. Each rank's draws are then as good a sample as any.
    found = communicator.gather_objects((derive_seed(indices), is_endless), COMPARISON)
    return len(set(found)) > 1 and any(is_endless for _, is_endless in found)


def _first_indices(loader: DataLoader[Any], sharding: DataSharding) -> tuple[list[Any], int, bool]:
    """An epoch's first indices, the largest batch, and whether it is endless. All effects are undone."""
    samplers = samplers_of(loader)
    if type(samplers[-1]) is WeightedRandomSampler:  # Its draws may miss another rank's by chance.
        return samplers[-1].weights.nonzero().flatten()[:_INDICES_COMPARED].tolist(), 1, False
    if any(isinstance(sampler, Iterator) for sampler in samplers):  # It could not start again.
        return [], 1, False
    state = LoaderState(loader, samplers)
    assert sharding.shared_rng is not None
    length, before = state.ask_length(samplers[0]), state.capture()
    indices, largest_batch = [], 1
    with ForkedRNG(sharding.shared_rng.state):
        for item in islice(samplers[0], length or None):
            batch = [item] if loader.batch_sampler is None else item
            indices += [int(index) if hasattr(index, "__index__") else repr(index) for index in batch]
            largest_batch = max(largest_batch, len(batch))
            if len(indices) >= _INDICES_COMPARED:
                break
    state.restore(before)
    is_endless = length > MAX_LISTED if length else len(indices) >= _INDICES_COMPARED
    return indices, largest_batch, is_endless


def _are_shards(indices: list[Any], sharding: DataSharding, max_padding: int) -> bool:
    """Whether no other rank shares any of rank 0's indices, apart from a few that may be padding."""
    communicator, own = sharding.communicator, set(indices)
    shared = len(own.intersection(communicator.broadcast(indices, 0)))
    is_own = shared == 0 or (shared <= max_padding and 2 * shared <= len(own))
    found = communicator.gather_data_parallel((is_own, len(own)), COMPARISON)
    return len(found) > 1 and found[0][1] > 0 and all(is_own for is_own, _ in found[1:])
