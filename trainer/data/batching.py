"""Batches of indices for an epoch that was begun with another batch size."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

# How many batches of all ranks together were used at each earlier batch size, and that size.
EarlierSizes = list[tuple[int, int]]
_MOST_RECORDED = 2**22


def add_size(earlier: EarlierSizes, batches: int, size: int) -> EarlierSizes:
    """The record of an epoch that has used `batches` batches in all, the latest of them at `size`."""
    return [*earlier, (batches - sum(count for count, _ in earlier), size)]


@dataclass
class Resized:
    """A BatchSampler whose first batches have the sizes that they had before a resume.

    Replaying those batches therefore passes exactly the samples that the epoch has used.
    """

    batches: BatchSampler
    earlier: EarlierSizes

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.batches.sampler)
        earlier = (size for count, size in self.earlier for _ in range(count))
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
        left = max(0, samples - sum(count * size for count, size in self.earlier))
        rounded = math.floor if self.batches.drop_last else math.ceil
        return sum(count for count, _ in self.earlier) + rounded(left / self.batches.batch_size)


class Recorded:
    """A custom batch sampler's batches, with a record of their indices.

    How such a sampler groups its samples is unknown. So if it groups them otherwise after a resume, its new
    batches are run without the indices that the record holds.

    Args:
        excluded: The indices that the epoch had used before these batches.
    """

    def __init__(self, batches: Iterable[Any], excluded: np.ndarray[Any, Any] | None) -> None:
        self._batches, self.excluded = batches, excluded
        self._indices, self._ends = array("q"), array("q")
        self._is_recording = True

    def __iter__(self) -> Iterator[Any]:
        self._indices, self._ends, self._is_recording = array("q"), array("q", [0]), True
        batches = iter(self._batches)
        return map(self._record, batches if self.excluded is None else _without(batches, self.excluded))

    def _record(self, batch: Any) -> Any:
        if self._is_recording:
            try:
                self._indices.extend(batch if isinstance(batch, Sequence) else batch.tolist())
            except (TypeError, AttributeError, OverflowError):  # Its indices are not plain integers.
                self._is_recording = False
            else:
                self._ends.append(len(self._indices))
                self._is_recording = len(self._indices) < _MOST_RECORDED
        return batch

    def used(self, batches: int) -> np.ndarray[Any, Any] | None:
        """The epoch's used indices after this many batches, or `None` if the record does not go so far."""
        if batches >= len(self._ends) and not self._is_recording:
            return None
        used = np.array(self._indices[: self._ends[min(batches, len(self._ends) - 1)]], dtype=np.int64)
        return used if self.excluded is None else np.concatenate([self.excluded, used])


def _without(batches: Iterator[Any], excluded: np.ndarray[Any, Any]) -> Iterator[list[Any]]:
    left_out = Counter(excluded.tolist())  # A sampler may give an index more than once in an epoch.
    for batch in batches:
        kept = []
        for index in batch:
            if left_out[int(index)]:
                left_out[int(index)] -= 1
            else:
                kept.append(index)
        if kept:
            yield kept
