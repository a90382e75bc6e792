"""Runs several loaders together, and tells a collection of loaders from a list of batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from torch.utils.data import DataLoader, IterableDataset

from ..utils import nested
from ..utils.messages import did_you_mean
from .resumable import Fetched, Position, ResumableLoader, ResumableState
from .signature import Changes, Signature

Mode = Literal["max_size_cycle", "min_size", "max_size", "sequential"]


@dataclass
class CombinedLoader:
    """Lists or mappings of loaders, nested to any depth, and how to combine them.

    A bare list or mapping means `"max_size_cycle"` in training and `"sequential"` in evaluation.

    Args:
        iterables: The loaders. A combined batch is nested in the same way, with a batch for each loader.
        mode: `"min_size"` ends with the shortest loader. `"max_size_cycle"` ends with the longest and
            starts the others again; `"max_size"` gives `None` for them. `"sequential"` evaluates one
            loader after another.
    """

    iterables: Any
    mode: Mode = "min_size"

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(
                f"CombinedLoader expected a mode among {list(get_args(Mode))}, received {self.mode!r}."
                f"{did_you_mean(self.mode, get_args(Mode))}"
            )


def holds_loaders(data: Any) -> bool:
    """Whether `data` is a list or mapping of loaders, as opposed to one loader or a list of batches."""
    if isinstance(data, Mapping):
        return len(data) > 0
    if not isinstance(data, list | tuple) or not data:
        return False
    # Beside a DataLoader, a list of batches is a loader too.
    return _has_data_loader(data) or all(map(_is_loader, data))


def _has_data_loader(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_data_loader, value.values()))
    if isinstance(value, list | tuple):  # It may be a long list of batches, so only its ends are looked at.
        return any(map(_has_data_loader, (*value[:8], *value[-1:])))
    return isinstance(value, DataLoader)


def _is_loader(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return len(value) > 0 and all(_is_loader(child) for _, child in nested.items(value))
    is_only_iterable = (
        isinstance(value, Iterable) and not hasattr(value, "__getitem__") and not isinstance(value, set)
    )
    return is_only_iterable or isinstance(value, DataLoader | IterableDataset | CombinedLoader)


def flatten_loaders(loaders: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each loader in a list or mapping, at any depth, with the keys and indices that lead to it."""
    if not isinstance(loaders, list | tuple | Mapping):
        yield (), loaders
        return
    children = loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders)
    for key, child in children:
        if holds_loaders(child):
            yield from (((key, *path), loader) for path, loader in flatten_loaders(child))
        else:
            yield (key,), child


def _batch_structure(paths: list[tuple[Any, ...]], loaders: Any) -> nested.Structure:
    """The structure of a combined batch: a dict for each mapping of loaders, and a list for each sequence."""
    if paths == [()]:
        return None
    keys = tuple(dict.fromkeys(path[0] for path in paths))
    children = tuple(
        _batch_structure([path[1:] for path in paths if path[0] == key], loaders[key]) for key in keys
    )
    return (dict, keys, children) if isinstance(loaders, Mapping) else (list, None, children)


class _Progress(TypedDict):
    """How far a `ZippedLoaders` has come. The dicts are by the loaders' keys."""

    consumed: int
    ended: list[Any]
    positions: dict[Any, Position | None]
    states: dict[Any, ResumableState]  # A loader that starts again changes its state within the epoch.


class ZippedLoaders(ResumableLoader):
    """Runs a `CombinedLoader`: each batch holds one batch of each loader. Its state is a dict of theirs.

    Args:
        loaders: The wrapper of each of the user's loaders, by the path that `flatten_loaders` gave.
    """

    def __init__(self, combined: CombinedLoader, loaders: dict[tuple[Any, ...], ResumableLoader]) -> None:
        self._mode = combined.mode
        self._structure = _batch_structure(list(loaders), combined.iterables)
        self._loaders = {path[0] if len(path) == 1 else path: loader for path, loader in loaders.items()}
        self._ended: set[Any] = set()  # The keys of the loaders that have run out in this epoch.
        self._consumed = 0
        self._latest: dict[Any, Fetched | None] = {}  # Each loader's share of the latest or unfinished batch.
        self._is_fetching = False
        self.kind = {key: loader.kind for key, loader in self._loaders.items()}
        self.is_one_shot = any(loader.is_one_shot for loader in loaders.values())
        super().__init__(())
        self.is_stream = False

    @property
    def generators(self) -> dict[str, Any]:
        """The generators within all the loaders."""
        return {
            f"[{key!r}]{path}": generator
            for key, loader in self._loaders.items()
            for path, generator in loader.generators.items()
        }

    def _measure(self) -> None:
        loaders = self._loaders.values()
        for loader in loaders:
            loader.measure()
        lengths = [loader.length for loader in loaders if loader.length is not None]
        if self._mode == "min_size":  # Only an upper bound if a loader has no length.
            self.length = min(lengths, default=None)
        else:
            self.length = max(lengths) if len(lengths) == len(loaders) else None
        self.is_length_exact = all(loader.is_length_exact for loader in loaders)

    def _read_signature(self) -> Signature:
        return {}  # Each loader checks its own.

    def set_epoch(self, epoch: int) -> None:
        """Tell every loader which epoch comes."""
        for loader in self._loaders.values():
            loader.set_epoch(epoch)

    def open(self, epoch: int, saved: Position | None = None) -> None:
        """Begin an epoch in every loader, or go on from what `position_state` returned."""
        self.epoch = epoch
        self._open(saved["progress"] if saved else None, {})
        self._measure()
        self.is_open = True

    def _open(self, progress: _Progress | None, changes: Changes) -> None:
        self._ended = set(progress["ended"]) if progress else set()
        self._consumed = progress["consumed"] if progress else 0
        self._latest = {}
        self._is_fetching = False
        self.differences = []
        for key, loader in self._loaders.items():
            if progress:
                loader.load_state_dict(progress["states"][key])
            loader.open(self.epoch, progress["positions"][key] if progress else None)
            self.differences += [f"in loader {key!r}, {difference}" for difference in loader.differences]

    def next(self) -> Fetched | None:
        """The next batch of every loader, or `None` at the end of the epoch."""
        if self.is_length_exact and self._consumed == self.length:
            return None
        self._latest = {}
        self._is_fetching = True
        num_to_end = 1 if self._mode == "min_size" else len(self._loaders)
        for key in self._loaders:
            self._latest[key] = self._next_of(key)
            if len(self._ended) >= num_to_end:
                return None
        self._consumed += 1
        self._is_fetching = False
        fetched = [found or (None, None) for found in self._latest.values()]
        first_size = next((size for batch, size in fetched if batch is not None), None)
        return nested.unflatten(self._structure, (batch for batch, _ in fetched)), first_size

    def _next_of(self, key: Any) -> Fetched | None:
        loader = self._loaders[key]
        if (fetched := loader.next()) is not None:
            return fetched
        self._ended.add(key)
        if self._mode != "max_size_cycle" or len(self._ended) == len(self._loaders):
            return None
        if not self._consumed and loader.undivided_length:  # The longest has fewer samples than ranks.
            self._ended = set(self._loaders)
            return None
        loader.cycle()
        if (fetched := loader.next()) is None:
            raise ValueError(
                f"The loader {key!r} is empty, or cannot start again, while others go on. Give it data, "
                'or combine them with CombinedLoader(loaders, mode="min_size").'
            )
        return fetched

    def close(self, final: bool = False) -> None:
        """End the epoch in every loader."""
        super().close()
        for loader in self._loaders.values():
            loader.close(final)

    def note_rng_rewound(self) -> None:
        """Tell every loader that the latest fetch's random draws were undone."""
        for loader in self._loaders.values():
            loader.note_rng_rewound()

    def position_state(self, put_back: bool = False, is_brief: bool = False) -> Position:
        """Every loader's position. Each holds that loader's own generators and snapshot."""
        return Position(progress=self._progress(put_back, is_brief), generators={}, snapshot=None)

    def _progress(self, put_back: bool, is_brief: bool) -> _Progress:
        unused = self._latest if put_back or self._is_fetching else {}
        positions = {
            key: loader.position_state(unused.get(key) is not None, is_brief) if loader.is_open else None
            for key, loader in self._loaders.items()
        }
        states = self.state_dict(is_brief=True)
        consumed = self._consumed - put_back
        return _Progress(consumed=consumed, ended=list(self._ended), positions=positions, states=states)

    def state_dict(self, is_brief: bool = False) -> Any:
        """Every loader's state, by its key."""
        return {key: loader.state_dict(is_brief) for key, loader in self._loaders.items()}

    def load_state_dict(self, state: Any) -> None:
        """Load what `state_dict` returned. Called before `open`."""
        for key, loader in self._loaders.items():
            loader.load_state_dict(state[key])

    def cycle(self) -> None:
        """Start every loader again. This is called when one combined loader is nested in another."""
        self._ended, self._consumed = set(), 0
        for loader in self._loaders.values():
            loader.cycle()

    def state_for_new_ranks(self, states: list[Any]) -> Any:
        """Every loader's state for the new ranks, by its key."""
        loaders = self._loaders.items()
        return {key: loader.state_for_new_ranks([state[key] for state in states]) for key, loader in loaders}

    def _progress_for_new_ranks(self, old: list[_Progress]) -> _Progress:
        positions: dict[Any, Position | None] = {}
        for key, loader in self._loaders.items():
            found = [position for progress in old if (position := progress["positions"][key])]
            positions[key] = loader.position_for_new_ranks(found) if len(found) == len(old) else None
        return _Progress(
            consumed=max(progress["consumed"] for progress in old),
            ended=[key for key in self._loaders if all(key in progress["ended"] for progress in old)],
            positions=positions,
            states=self.state_for_new_ranks([progress["states"] for progress in old]),
        )

    def has_kind(self, kind: Any) -> bool:
        """Whether `kind` is that of combined loaders with the same keys and the same kinds."""
        has_same_keys = isinstance(kind, dict) and kind.keys() == self._loaders.keys()
        return has_same_keys and all(loader.has_kind(kind[key]) for key, loader in self._loaders.items())

    def changed_sizes(self, state: Any) -> Changes:
        """The sizes that the user has changed, in any of the loaders."""
        return {
            f"{name} of loader {key!r}": values
            for key, loader in self._loaders.items()
            for name, values in loader.changed_sizes(state[key]).items()
        }
