"""One loader's batches, epoch after epoch, with a place that can be saved."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..randomness import SideStreams
from .memory import Memory, generator_states, restore_generators

# A batch, and the loader's own count of its samples if it has one.
Fetched = tuple[Any, int | None]


@dataclass(frozen=True)
class Sharing:
    """How the processes divide a loader between them."""

    rank: int = 0
    size: int = 1
    streams: SideStreams | None = None  # The random streams that they share, if they divide by index.
    divide: bool = True  # If not, the user has.


ALONE = Sharing()


class Stream(ABC):
    """The batches of one loader."""

    length: int | None = None
    """This process's batches per epoch, if the loader says."""
    is_length_exact = False
    is_one_shot = False
    indices: Any = None
    """The dataset's indices of the latest batch, if it has any."""

    def __init__(self, loader: Any, orderers: Sequence[object] = (), sharing: Sharing = ALONE) -> None:
        self.loader, self._sharing = loader, sharing
        self.epoch = 0
        self.is_open = self._is_opening = False
        self._memory = Memory(loader, orderers)
        self._at_start: dict[str, Any] = {}
        self.generators = self._memory.generators()

    def open(self, epoch: int, saved: dict[str, Any] | None = None) -> None:
        """Begin an epoch, or go on from what `place` returned."""
        self.epoch, self.is_open, self._is_opening = epoch, False, True
        self._at_start = self._remembered()
        self._open(saved)
        self.is_open, self._is_opening = True, False
        self.generators = self._memory.generators()
        if saved is not None:
            restore_generators(self.generators, saved["generators"])

    @abstractmethod
    def _open(self, saved: dict[str, Any] | None) -> None: ...

    @abstractmethod
    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        self.is_open = self._is_opening = False

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers that want to know which epoch comes."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = (
            getattr(self.loader, "sampler", None),
            batch_sampler,
            getattr(batch_sampler, "sampler", None),
        )
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epoch)

    def signature(self) -> dict[str, Any]:
        """What must stay the same for a saved place to mean the same samples."""
        return {"batch size": getattr(self.loader, "batch_size", None), "length": self.length}

    def place(self, put_back: bool = False) -> dict[str, Any]:
        """The position in the open epoch. It is cheap enough to take before every batch.

        A fetch that has not returned does not count. With `put_back`, nor does the latest that has.
        """
        return {"generators": generator_states(self.generators), **self._place(put_back)}

    @abstractmethod
    def _place(self, put_back: bool) -> dict[str, Any]: ...

    def state_dict(self) -> dict[str, Any]:
        """What the loader remembers: as of the open epoch's start, or else as of now."""
        state = self._at_start if self.is_open or self._is_opening else self._remembered()
        return state | {"memory": self._memory.without_constants(state["memory"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        self._memory.restore(state["memory"])
        if self._sharing.streams and state["streams"]:
            self._sharing.streams.state = state["streams"]
        self._load_carried(state["carried"])

    def _remembered(self) -> dict[str, Any]:
        streams = self._sharing.streams and self._sharing.streams.state
        return {"memory": self._memory.capture(), "streams": streams, "carried": self._carried()}

    def _carried(self) -> Any:
        """What a kind of stream carries from one epoch to the next."""

    def _load_carried(self, carried: Any) -> None:
        """Take back what `_carried` returned."""


class SequenceStream(Stream):
    """A list, tuple or range of ready batches."""

    is_length_exact = True

    def __init__(self, loader: Sequence[Any], sharing: Sharing) -> None:
        super().__init__(())
        self.loader = loader
        rank, size = (sharing.rank, sharing.size) if sharing.divide else (0, 1)
        self._positions = range(rank, len(loader), size)
        self.length = len(self._positions)
        self._consumed = 0
        self._remaining: Iterator[int] = iter(())

    def _open(self, saved: dict[str, Any] | None) -> None:
        self._consumed = saved["consumed"] if saved else 0
        self._remaining = iter(self._positions[self._consumed :])

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        for position in self._remaining:
            self._consumed += 1
            return self.loader[position], None
        return None

    def _place(self, put_back: bool) -> dict[str, Any]:
        return {"consumed": self._consumed - put_back}
