"""Gives each rank its share of an epoch's batches, also after a resume with another number of ranks.

All ranks draw the whole epoch from a shared RNG, and take its batches in turn. The batches that they take at
one step make a *global batch*. `StreamShard` does this with the batches of a loader that can only be
iterated. `index_shard.IndexShard` does it with a sampler's indices, so a rank reads only its own samples.
"""

import io
import math
import pickle
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, TypedDict

from torch import Tensor

from .. import rng
from ..distributed.communicator import Communicator
from ..rng import ForkedRNG, RNGState
from ..utils.fingerprint import fingerprints
from ..utils.messages import notice, warn
from .epoch_indices import as_sampled
from .iterators import END
from .signature import digest

COMPARISON = "the comparison of the ranks' loaders"
_STREAM_BATCHES_COMPARED = 8


@dataclass(frozen=True)
class DataSharding:
    """How the ranks divide a loader between them. `rank` and `world_size` are the data-parallel ones."""

    rank: int = 0
    world_size: int = 1
    shared_rng: ForkedRNG | None = None
    """Set if the ranks have the same dataset. They all shuffle with it, and so draw the same order."""
    divide: bool = True
    """False if each rank has its own data, or a sampler that gives it its own indices."""
    communicator: Communicator = field(default_factory=Communicator)
    min_batch_size: int = 1
    """The last global batch is not cut into smaller parts than this."""


UNSHARDED = DataSharding()


class ShardState(TypedDict):
    """What it takes to draw an epoch's batches again, and which of them earlier sets of ranks have used."""

    is_of_indices: bool
    rng_at_each_iter: list[RNGState]
    rng_before_item: dict[int, RNGState]  # If one process began the epoch; see `Replayable`.
    check: tuple[int, int] | None  # One batch's number, from 1, and its digest.
    consumed: list[list[int]]  # For each earlier set of ranks, how many batches each of them took.
    steps: int  # The global batches that those ranks ran.
    is_shared: bool | None  # Whether the ranks take turns in one order. `None` until they have compared.
    compared: int  # How many of a stream's batches were drawn to find that out.


def new_shard_state(is_of_indices: bool, rng_at_each_iter: list[RNGState]) -> ShardState:
    """The state of an epoch that has had only one set of ranks."""
    return ShardState(
        is_of_indices=is_of_indices,
        rng_at_each_iter=rng_at_each_iter,
        rng_before_item={},
        check=None,
        consumed=[],
        steps=0,
        is_shared=None,
        compared=0,
    )


def handed_over(state: ShardState | None, consumed: list[int]) -> ShardState:
    """The state for new ranks, after each of the old ones has taken this many batches."""
    is_known = len(consumed) == 1 or (state is not None and state["is_shared"])
    state = state or new_shard_state(False, [{}])
    state = {**state, "consumed": [*state["consumed"], consumed], "steps": state["steps"] + max(consumed)}
    return {**(state if is_known else started_again(state)), "is_shared": None, "compared": 0}


def started_again(state: ShardState) -> ShardState:
    """Forget which batches were used, and tell the user. No sample is lost that way."""
    if batches_used(state):
        warn(
            "The number of ranks has changed, and it is not known which of a loader's samples this epoch has "
            "used, since each rank has data of its own or the checkpoint is of format 1. That loader starts "
            "again, and they come twice."
        )
    return {**state, "consumed": [], "rng_before_item": {}, "check": None}


def batches_used(state: ShardState | None) -> int:
    """How many of the epoch's batches earlier sets of ranks have used."""
    return sum(map(sum, state["consumed"])) if state else 0


class Shard:
    """One rank's share of a loader's batches.

    A subclass's `begin` opens an epoch. `order` then gives the batches of all ranks, and `share` picks this
    rank's from them. To *deal* batches is to hand them to the ranks in turn, round-robin.
    """

    _global_batches_per_draw = 1

    def __init__(self, sharding: DataSharding, drop_last: bool) -> None:
        self.state: ShardState | None = None
        """The open epoch's state, or `None` if its batches do not pass through this object."""
        self.is_dealt = sharding.shared_rng is not None and sharding.divide
        """Whether the ranks take the batches in turn. Otherwise each takes all that it draws."""
        self.has_dealt = False
        """Whether any of the open epoch's batches have been asked for through this object."""
        self._sharding = sharding
        self._drop_last = drop_last
        self._batches: Iterable[Any] = ()
        self._drawn_ahead: deque[Any] = deque()
        self._rest: Iterator[Any] | None = None

    @property
    def size(self) -> int:
        """How many batches make a global batch."""
        return self._sharding.world_size if self.is_dealt else 1

    def length(self, batches: int | None) -> int | None:
        """The number of global batches in an epoch of this many batches."""
        if not batches:
            return batches
        left = max(0, batches - batches_used(self.state))
        rounded = math.floor if self._drop_last else math.ceil
        return rounded(left / self.size) + (self.state["steps"] if self.state else 0)

    def _start(self, batches: Iterable[Any], saved: ShardState | None, is_of_indices: bool) -> ShardState:
        # One process has no shared RNG, but needs one to finish an epoch that several ranks began.
        self._rng = self._sharding.shared_rng or ForkedRNG(rng.capture(rng.HOST_RNGS))
        self.state = saved.copy() if saved else new_shard_state(is_of_indices, [self._rng.state])
        self.has_dealt = False
        self._batches = batches
        self._drawn_ahead = deque()
        self._rest = self._draw()
        return self.state

    def end(self) -> None:
        """Let go of the epoch's iterator."""
        self.state = self._rest = None
        self._batches = ()
        self._drawn_ahead = deque()

    def _draw(self) -> Iterator[Any]:
        """Iterate the batches, with the RNG states that they had when the epoch was first drawn."""
        assert self.state is not None
        for rng_at_iter in self.state["rng_at_each_iter"]:
            rng.restore(rng_at_iter)
            batches = iter(self._batches)
        for number in count(1):
            if number in self.state["rng_before_item"]:
                rng.restore(self.state["rng_before_item"][number])
            if (batch := next(batches, END)) is END:
                return
            yield batch

    def _draw_ahead(self, number: int) -> list[Any]:
        """Draw the next few batches, which `order` will still give."""
        assert self._rest is not None
        with self._rng:
            batches = list(islice(self._rest, number))
        self._drawn_ahead += batches
        return batches

    def order(self) -> Iterator[Any]:
        """The batches of all ranks. A second call draws them again."""
        rest, self._rest = self._rest or self._draw(), None
        while self._drawn_ahead:
            yield self._drawn_ahead.popleft()
        yield from rest

    def share(self, order: Iterable[Any]) -> Iterator[Any]:
        """This rank's batches among those that no earlier ranks have used."""
        assert self.state is not None
        batches = iter(order)
        if self.state["consumed"] and self.state["check"]:
            batches = _checked(batches, *self.state["check"])
        for consumed in self.state["consumed"]:
            batches = _left_over(batches, consumed)
        yield from self._deal(batches)

    def _deal(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.has_dealt = True
        size, rank = self.size, self._sharding.rank if self.is_dealt else 0
        wanted = drawn = size * self._global_batches_per_draw
        while drawn == wanted:
            with self._rng:
                chunk = list(islice(batches, wanted))
            drawn = len(chunk)
            for start in range(0, drawn, size):
                global_batch = chunk[start : start + size]
                if len(global_batch) == size or not self._drop_last:
                    yield from self._spread(global_batch)[rank : rank + 1]

    def _spread(self, global_batch: list[Any]) -> list[Any]:
        """The ranks' parts of a global batch. A rank without one runs a filler batch."""
        return global_batch

    def _note_first(self, batches: list[Any]) -> None:
        assert self.state is not None
        if batches and not self.state["consumed"]:
            self.state["check"] = 1, digest(as_sampled(batches[0]))


def _left_over(batches: Iterator[Any], consumed: list[int]) -> Iterator[Any]:
    """The batches that are left after ranks that took them in turn have each taken this many."""
    for number, batch in enumerate(batches):
        step, rank = divmod(number, len(consumed))
        if step >= consumed[rank]:
            yield batch


def _checked(batches: Iterator[Any], number: int, expected: int) -> Iterator[Any]:
    for at, batch in enumerate(batches, 1):
        if at == number and digest(as_sampled(batch)) != expected:
            warn(
                "The resume is not exact. A loader's order differs from the stopped run's, so some samples "
                "of this epoch come twice, and some not at all. Seed whatever shuffles it."
            )
        yield batch


class ListShard(Shard):
    """Divides a list of ready batches by their positions."""

    _global_batches_per_draw = 2**16

    def __init__(self, sharding: DataSharding) -> None:
        super().__init__(sharding, drop_last=False)

    def begin(self, length: int, saved: ShardState | None) -> Sequence[int]:
        """Begin an epoch, and return the positions of this rank's batches."""
        if saved is None and not self.is_dealt:
            return range(length)
        if saved and not self.is_dealt and self._sharding.world_size > 1:
            saved = started_again(saved)
        self._start((), saved or new_shard_state(False, []), is_of_indices=False)["is_shared"] = self.is_dealt
        return list(self.share(range(length)))


class StreamShard(Shard):
    """Divides a stream if it is the same on all ranks, which its first batches show."""

    def __init__(self, sharding: DataSharding, drop_last: bool, is_stream: bool) -> None:
        super().__init__(sharding, drop_last)
        self.compares = is_stream and self.is_dealt
        """If false, the batches pass through, except in an epoch that other ranks began."""
        self.set_shared(None if self.compares else False)

    def end(self) -> None:
        """Let go of the epoch's iterator."""
        super().end()
        self.set_shared(self.is_shared if self.compares else False)

    def set_shared(self, is_shared: bool | None) -> None:
        """Record what a comparison of the ranks' streams has shown, or `None` if there has been none."""
        self.is_shared = is_shared
        self.is_dealt = bool(is_shared) and self._sharding.shared_rng is not None

    @property
    def is_ahead(self) -> bool:
        """Whether batches have been drawn for the comparison and not yet given out."""
        return bool(self._drawn_ahead)

    def rng_state(self) -> RNGState:
        """The present state of the RNG that the stream draws from, unless that is the global one."""
        return self._rng.state if self.state and self.state["is_shared"] else {}

    def begin(
        self, batches: Iterable[Any], saved: ShardState | None, rng_at_position: RNGState | None = None
    ) -> Iterator[Any]:
        """Begin an epoch, and return this rank's batches. For the first, all ranks must call it together.

        Args:
            rng_at_position: What `rng_state` returned, if `batches` begins at the position of that time.
        """
        if saved is not None:
            self.set_shared(saved["is_shared"])
        if self.is_shared is False and (saved is None or rng_at_position is not None):
            self.state = saved
            return iter(batches)
        state = self._start(batches, saved, is_of_indices=False)
        if rng_at_position is not None:
            with self._rng:
                rng.restore(state["rng_at_each_iter"][-1])
                batches = iter(batches)
                rng.restore(rng_at_position)
            return self._deal(batches)
        if self.is_shared is None:
            self.set_shared(self._compare())
            if not self.is_shared:
                state = self.state = started_again(state)
            state["compared"] = len(self._drawn_ahead)
        else:
            self._draw_ahead(max(1, state["compared"]))
        state["is_shared"] = self.is_shared
        self._note_first(list(self._drawn_ahead))
        return self.share(self.order()) if self.is_shared else self.order()

    def _compare(self) -> bool:
        communicator = self._sharding.communicator
        if self._sharding.shared_rng is None:
            return self._sharding.world_size == 1
        for _ in range(_STREAM_BATCHES_COMPARED):
            found = communicator.gather_objects(_checksum(self._draw_ahead(1)), COMPARISON)
            if None in found or len(set(found)) > 1:
                check_same_along_tensor(found, communicator)
                return False
        if self._sharding.world_size > 1:
            notice(
                "A loader is the same stream on all ranks, so each reads all of it and keeps its share of "
                "the batches. To read less, have it yield only its rank's shard or, if it draws its samples "
                "at random, pass use_distributed_sampler=False."
            )
        return True


class _ContentPickler(pickle.Pickler):
    """Pickles equal batches to equal bytes. A tensor's own pickle holds an address."""

    def persistent_id(self, obj: Any) -> object:
        return str(fingerprints({"tensor": obj})) if isinstance(obj, Tensor) else None


def _checksum(batches: list[Any]) -> int | None:
    """A checksum of all that the batches hold, or `None` if they cannot be read."""
    file = io.BytesIO()
    try:
        _ContentPickler(file).dump(batches)
    except Exception:  # Objects that cannot be pickled raise all kinds of errors.
        return None
    return zlib.crc32(file.getbuffer())


def check_same_along_tensor(found: list[Any], communicator: Communicator) -> None:
    """Raise if ranks that split the model's layers between them have different data."""
    if any(own != found[rank - rank % communicator.tensor_size] for rank, own in enumerate(found)):
        raise ValueError(
            'Ranks along the mesh\'s "tensor" dimension need the same batches, but their loaders differ. '
            "Divide it by trainer.strategy.communicator.data_parallel_rank, or leave that to Treadle."
        )
