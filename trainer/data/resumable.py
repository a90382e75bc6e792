"""One loader's batches, epoch after epoch, with a place that can be saved."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..utils.rng import ForkedRNG
from . import epochs
from .loader_state import LoaderState, generator_states
from .signature import CONTENTS, Signature, describe_changes, digest

# A batch, and the loader's own count of its samples if it has one.
Fetched = tuple[Any, int | None]
# What a resume finds changed in a loader, such as "batch size", with its saved and its present value.
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class DataSharding:
    """How the processes divide a loader between them."""

    rank: int = 0
    size: int = 1
    shared_rng: ForkedRNG | None = None  # The random streams that they share, if they divide by index.
    divide: bool = True  # If not, the user has.


ALONE = DataSharding()


class ResumableLoader(ABC):
    """The batches of one loader.

    Its resume state has two parts. `state_dict` holds what the loader's parts were like when the epoch
    began, and `place` says how far the epoch has come since.
    """

    length: int | None = None
    """This process's batches per epoch, if the loader says."""
    is_length_exact = False
    is_one_shot = False
    indices: Any = None
    """The dataset's indices of the latest batch, if it has any."""

    def __init__(self, loader: Any, orderers: Sequence[object] = (), sharing: DataSharding = ALONE) -> None:
        self.user_loader, self._sharing = loader, sharing
        self.epoch = 0
        self.is_open = self._is_opening = False
        self.differences: list[str] = []
        """Why the latest `open` could not go on exactly as the stopped run would have, in words."""
        self._memory = LoaderState(loader, orderers)
        self._at_start: dict[str, Any] = {}
        self._loaded_datasets: dict[str, Any] = {}
        self._sets_epoch_of_datasets = True
        self._is_replay_exact, self._is_rng_rewound = True, False
        self._measure()
        self._signature = Signature(self._read_signature())

    @property
    def generators(self) -> dict[str, Any]:
        """The random generators within the loader, by their paths."""
        return self._memory.generators

    def measure(self) -> None:
        """Ask the loader for its length again. An open epoch keeps the one that it has."""
        if not self.is_open:
            self._measure()

    @abstractmethod
    def _measure(self) -> None: ...

    @abstractmethod
    def _read_signature(self) -> dict[str, Any]:
        """The sizes and contents that must stay the same for a saved place to mean the same samples."""

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers and datasets which epoch comes. Called before the epoch's start hooks."""
        self._memory.search()
        targets = self._epoch_targets()
        if not self._sets_epoch_of_datasets:
            targets = {path: target for path, target in targets.items() if path.endswith("sampler")}
        epochs.set_epoch(targets, epoch)
        self._signature.note_before_hooks(self._read_signature())

    def _epoch_targets(self) -> dict[str, Any]:
        targets = epochs.epoch_targets(self._memory.parts)
        for name in ("batch_sampler", "sampler"):  # A wrapper may offer these as properties.
            sampler = getattr(self.user_loader, name, None)
            if hasattr(sampler, "set_epoch") and all(sampler is not found for found in targets.values()):
                targets[f".{name}"] = sampler
        return targets

    def open(self, epoch: int, saved: dict[str, Any] | None = None) -> None:
        """Begin an epoch, or go on from what `place` returned."""
        self.epoch, self.is_open, self._sets_epoch_of_datasets = epoch, False, True
        self._memory.search()
        epochs.note_users_calls(self._epoch_targets(), epoch)
        self._measure()
        changes = self._signature.note_open(self._read_signature(), is_mid_epoch=saved is not None)
        self.differences, self._is_replay_exact = describe_changes(changes), not changes
        self._is_opening, self._is_rng_rewound = True, False
        self._at_start = self._remembered()
        self._open(saved, changes if saved else {})
        if saved is not None:
            self._restore_after_replay(saved)
        elif not self.is_length_exact:  # `__iter__` may have made generators.
            self._memory.search()
        self.is_open, self._is_opening, self._loaded_datasets = True, False, {}

    def _restore_after_replay(self, saved: dict[str, Any]) -> None:
        """A replay has no steps, and these may have changed a sampler, such as by giving it their losses."""
        if saved["memory"] and self._is_replay_exact:
            self._memory.restore(saved["memory"])
        self._memory.load_dataset_states(self._loaded_datasets)
        self._memory.restore_generators(saved["generators"])

    @abstractmethod
    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None: ...

    @abstractmethod
    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""

    def close(self, for_good: bool = False) -> None:
        """End the epoch and release its workers; persistent ones only `for_good`."""
        self.is_open = self._is_opening = False

    def position_state(self, put_back: bool = False, is_brief: bool = False) -> dict[str, Any]:
        """The position in the open epoch. A fetch that has not returned does not count.

        Args:
            put_back: Nor does the latest fetch that has returned.
            is_brief: Leave out what is too costly to take before every batch.
        """
        if not is_brief:
            self._memory.search()
        is_settled = not (put_back or is_brief or self._is_ahead())
        memory = self._memory.without_constants(self._memory.capture()) if is_settled else None
        return {
            "generators": generator_states(self.generators),
            "memory": memory and memory | {"generators": {}},
            **self._place(put_back, is_brief),
        }

    def _is_ahead(self) -> bool:
        """Whether the loader's parts have gone further than a replay up to the position would take them."""
        return self._is_rng_rewound

    def note_rng_rewound(self) -> None:
        """The RNG state is back to what it was before the latest fetch, so a resume must draw that anew."""
        self._is_rng_rewound = True

    @abstractmethod
    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]: ...

    def state_dict(self, is_brief: bool = False) -> dict[str, Any]:
        """What the loader remembers: as of the open epoch's start, or else as of now."""
        is_mid_epoch = self.is_open or self._is_opening
        if not is_mid_epoch:
            self._memory.search()
        state = self._at_start if is_mid_epoch else self._remembered()
        return state | {
            "memory": self._memory.without_constants(state["memory"]),
            "datasets": {} if is_brief else self._memory.dataset_states(),
            "signature": self._signature.state_dict(
                None if is_brief else self._read_signature(), is_mid_epoch
            ),
        }

    def other_sizes(self, state: dict[str, Any]) -> Changes:
        """The sizes in which the user has made this loader differ from the one whose state this is."""
        return self._signature.other_sizes(state["signature"], self._read_signature())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        self._memory.search()
        self._loaded_datasets = state["datasets"] or self._loaded_datasets
        self._memory.load_dataset_states(state["datasets"])
        self._memory.restore(state["memory"], only_scalars=not self._keeps_orders(self.other_sizes(state)))
        self._sets_epoch_of_datasets = state["epochs"] is not None
        epochs.load_epoch_states(self._epoch_targets(), state["epochs"] or {})
        if self._sharing.shared_rng and state["streams"]:
            self._sharing.shared_rng.state = state["streams"]
        self._load_carried(state["carried"])
        self._signature.load_state_dict(state["signature"], self._read_signature())

    def _keeps_orders(self, changes: Changes) -> bool:
        """Whether the samplers' saved lists of indices still fit a loader with these changes."""
        return not changes or "batch size" in changes

    def _remembered(self) -> dict[str, Any]:
        return {
            "memory": self._memory.capture(),
            "epochs": epochs.epoch_states(self._epoch_targets()) if self._sets_epoch_of_datasets else None,
            "streams": self._sharing.shared_rng and self._sharing.shared_rng.state,
            "carried": self._carried(),
        }

    def _carried(self) -> Any:
        """What a kind of stream carries from one epoch to the next."""

    def _load_carried(self, carried: Any) -> None:
        """Take back what `_carried` returned."""


class SequenceLoader(ResumableLoader):
    """A list, tuple or range of ready batches."""

    is_length_exact = True

    def __init__(self, loader: Sequence[Any], sharing: DataSharding) -> None:
        self._batches = loader
        self._rank, self._ranks = (sharing.rank, sharing.size) if sharing.divide else (0, 1)
        self._consumed = 0
        self._remaining: Iterator[int] = iter(())
        super().__init__(())

    def _measure(self) -> None:
        self._positions = range(self._rank, len(self._batches), self._ranks)
        self.length = len(self._positions)

    def _read_signature(self) -> dict[str, Any]:
        ends = [self._batches[0], self._batches[-1]] if self._batches else []
        return {"length": self.length, f"{CONTENTS} of the list": digest(ends, with_text=False)}

    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None:
        self._consumed = saved["consumed"] if saved else 0
        self._remaining = iter(self._positions[self._consumed :])

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        position = next(self._remaining, None)
        if position is None or position >= len(self._batches):  # A hook may have shortened the list.
            return None
        self._consumed += 1
        return self._batches[position], None

    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]:
        return {"consumed": self._consumed - put_back}
