"""Several loaders in one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch.utils.data import DataLoader, IterableDataset

from ..utils import nested
from ..utils.messages import did_you_mean
from .resumable import Changes, Fetched, ResumableLoader

Mode = Literal["max_size_cycle", "min_size", "max_size", "sequential"]


@dataclass
class CombinedLoader:
    """Lists or mappings of loaders, nested to any depth, and how to combine them.

    A bare list or mapping means `"max_size_cycle"` in training and `"sequential"` in evaluation.

    Args:
        iterables: The loaders. Each batch has the same shape, with a batch in each loader's place.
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
    if isinstance(value, list | tuple):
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
    for key, child in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
        for path, loader in flatten_loaders(child) if holds_loaders(child) else [((), child)]:
            yield (key, *path), loader


def _arranged(paths: list[tuple[Any, ...]], loaders: Any) -> nested.Structure:
    """The structure of a combined batch: a dict for each mapping of loaders, and a list for each sequence."""
    if paths == [()]:
        return None
    keys = tuple(dict.fromkeys(path[0] for path in paths))
    parts = tuple(_arranged([path[1:] for path in paths if path[0] == key], loaders[key]) for key in keys)
    return (dict, keys, parts) if isinstance(loaders, Mapping) else (list, None, parts)


class ZippedLoaders(ResumableLoader):
    """Gives one batch from each of its streams at a time.

    Args:
        streams: One for each loader, by the paths that `flatten_loaders` gave.
    """

    def __init__(self, loader: CombinedLoader, streams: dict[tuple[Any, ...], ResumableLoader]) -> None:
        self._mode, self._structure = loader.mode, _arranged(list(streams), loader.iterables)
        self.streams: dict[Any, ResumableLoader] = {
            path[0] if len(path) == 1 else path: stream for path, stream in streams.items()
        }
        self._ended: set[Any] = set()
        self._consumed = 0
        self._latest: dict[
            Any, Fetched | None
        ] = {}  # The parts of the latest batch, or of the one under way.
        self._is_fetching = False
        self.is_one_shot = any(stream.is_one_shot for stream in streams.values())
        super().__init__(())

    @property
    def generators(self) -> dict[str, Any]:
        """The random generators within all the loaders."""
        return {
            f"[{key!r}]{path}": generator
            for key, stream in self.streams.items()
            for path, generator in stream.generators.items()
        }

    def _measure(self) -> None:
        for stream in self.streams.values():
            stream.measure()
        lengths = [stream.length for stream in self.streams.values() if stream.length is not None]
        if self._mode == "min_size":  # A loader without a length may be shorter, and so this is no exact one.
            self.length = min(lengths, default=None)
        else:
            self.length = max(lengths) if len(lengths) == len(self.streams) else None
        self.is_length_exact = all(stream.is_length_exact for stream in self.streams.values())

    def _read_signature(self) -> dict[str, Any]:
        return {}

    def open(self, epoch: int, saved: dict[str, Any] | None = None) -> None:
        """Begin an epoch in every stream, or go on from what `place` returned."""
        self.epoch, self._latest, self._is_fetching = epoch, {}, False
        self._open(saved, {})
        self._measure()
        self.is_open = True

    def _open(self, saved: dict[str, Any] | None, changes: Changes) -> None:
        self._ended, self._consumed = (set(saved["ended"]), saved["consumed"]) if saved else (set(), 0)
        self.differences = []
        for key, stream in self.streams.items():
            if saved:
                stream.load_state_dict(saved["states"][key])
            stream.open(self.epoch, saved and saved["places"][key])
            self.differences += [f"in loader {key!r}, {difference}" for difference in stream.differences]

    def next(self) -> Fetched | None:
        """The next batch of every stream, or `None` at the end of the epoch."""
        if self.is_length_exact and self._consumed == self.length:
            return None
        fetched = self._latest = {}
        self._is_fetching = True
        for key in self.streams:
            fetched[key] = self._next_of(key)
            if len(self._ended) >= (1 if self._mode == "min_size" else len(self.streams)):
                return None
        self._consumed, self._is_fetching = self._consumed + 1, False
        size = next((found[1] for found in fetched.values() if found and found[0] is not None), None)
        return nested.unflatten(self._structure, (found and found[0] for found in fetched.values())), size

    def _next_of(self, key: Any) -> Fetched | None:
        stream = self.streams[key]
        if (fetched := stream.next()) is not None:
            return fetched
        self._ended.add(key)
        if self._mode != "max_size_cycle" or len(self._ended) == len(self.streams):
            return None
        stream.close()
        stream.open(self.epoch)
        if (fetched := stream.next()) is None:
            raise ValueError(
                f"The loader {key!r} is empty, or cannot start again, while others go on. Give it data, "
                'or combine them with CombinedLoader(loaders, mode="min_size").'
            )
        return fetched

    def close(self, for_good: bool = False) -> None:
        """End the epoch in every stream."""
        super().close()
        for stream in self.streams.values():
            stream.close(for_good)

    def set_epoch(self, epoch: int) -> None:
        """Tell every stream which epoch comes."""
        for stream in self.streams.values():
            stream.set_epoch(epoch)

    def note_rng_rewound(self) -> None:
        """Pass it on to every stream."""
        for stream in self.streams.values():
            stream.note_rng_rewound()

    def position_state(self, put_back: bool = False, is_brief: bool = False) -> dict[str, Any]:
        """Every stream's position."""
        return self._place(put_back, is_brief)

    def _place(self, put_back: bool, is_brief: bool) -> dict[str, Any]:
        unused = self._latest if put_back or self._is_fetching else {}
        return {
            "consumed": self._consumed - put_back,
            "ended": list(self._ended),
            "places": {
                key: stream.position_state(unused.get(key) is not None, is_brief) if stream.is_open else None
                for key, stream in self.streams.items()
            },
            "states": self.state_dict(
                is_brief=True
            ),  # Here too, since a stream that starts again changes it.
        }

    def state_dict(self, is_brief: bool = False) -> dict[str, Any]:
        """What every stream remembers."""
        return {key: stream.state_dict(is_brief) for key, stream in self.streams.items()}

    def other_sizes(self, state: dict[str, Any]) -> Changes:
        """The sizes that the user has changed, in any of the loaders."""
        return {
            f"{name} of loader {key!r}": values
            for key, stream in self.streams.items()
            for name, values in stream.other_sizes(state[key]).items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        for key, stream in self.streams.items():
            stream.load_state_dict(state[key])


def kind_of(stream: ResumableLoader) -> Any:
    """What a stream's resume state depends on: its class, or its loaders' keys and kinds."""
    if isinstance(stream, ZippedLoaders):
        return {key: kind_of(part) for key, part in stream.streams.items()}
    return type(stream).__name__


def is_of_kind(stream: ResumableLoader, kind: Any) -> bool:
    """Whether `kind_of` gave `kind` for such a stream. `None` stands for any single loader."""
    if not isinstance(stream, ZippedLoaders):
        return kind in (None, kind_of(stream))
    has_same_keys = isinstance(kind, dict) and kind.keys() == stream.streams.keys()
    return has_same_keys and all(is_of_kind(part, kind[key]) for key, part in stream.streams.items())
