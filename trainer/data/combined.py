"""Several loaders in one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch.utils.data import DataLoader, IterableDataset

from .. import nested
from ..notices import did_you_mean
from .streams import Fetched, Stream

Mode = Literal["max_size_cycle", "min_size", "max_size", "sequential"]


@dataclass
class CombinedLoader:
    """A list or mapping of loaders, and how to combine them.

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
        return True
    if not isinstance(data, list | tuple) or not data:
        return False
    # Beside a DataLoader, a list of batches is a loader too.
    return isinstance(data[0], DataLoader) or isinstance(data[-1], DataLoader) or all(map(_is_loader, data))


def _is_loader(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return len(value) > 0 and all(_is_loader(child) for _, child in nested.items(value))
    is_only_iterable = (
        isinstance(value, Iterable) and not hasattr(value, "__getitem__") and not isinstance(value, set)
    )
    return is_only_iterable or isinstance(value, DataLoader | IterableDataset | CombinedLoader)


class CombinedStream(Stream):
    """Gives one batch from each of its streams at a time."""

    def __init__(self, loader: CombinedLoader, streams: dict[Any, Stream]) -> None:
        super().__init__(())
        self.loader, self._streams = loader, streams
        self._ended: set[Any] = set()
        self._consumed = 0
        self._latest: dict[
            Any, Fetched | None
        ] = {}  # The parts of the latest batch, or of the one under way.
        self._is_fetching = False
        lengths = [stream.length for stream in streams.values() if stream.length is not None]
        if len(lengths) == len(streams):
            self.length = min(lengths) if loader.mode == "min_size" else max(lengths)
        self.is_length_exact = all(stream.is_length_exact for stream in streams.values())
        self.is_one_shot = any(stream.is_one_shot for stream in streams.values())

    def _open(self, saved: dict[str, Any] | None) -> None:
        self._ended, self._consumed = (set(saved["ended"]), saved["consumed"]) if saved else (set(), 0)
        self._latest, self._is_fetching = {}, False
        for key, stream in self._streams.items():
            if saved:
                stream.load_state_dict(saved["states"][key])
            stream.open(self.epoch, saved and saved["places"][key])

    def next(self) -> Fetched | None:
        """The next batch of every stream, or `None` at the end of the epoch."""
        if self.is_length_exact and self._consumed == self.length:
            return None
        fetched = self._latest = {}
        self._is_fetching = True
        for key in self._streams:
            fetched[key] = self._next_of(key)
            if len(self._ended) >= (1 if self.loader.mode == "min_size" else len(self._streams)):
                return None
        self._consumed, self._is_fetching = self._consumed + 1, False
        batches = {key: found and found[0] for key, found in fetched.items()}
        size = next((found[1] for found in fetched.values() if found), None)
        given = self.loader.iterables
        return (batches if isinstance(given, Mapping) else list(batches.values())), size

    def _next_of(self, key: Any) -> Fetched | None:
        stream = self._streams[key]
        if (fetched := stream.next()) is not None:
            return fetched
        self._ended.add(key)
        if self.loader.mode != "max_size_cycle" or len(self._ended) == len(self._streams):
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
        for stream in self._streams.values():
            stream.close(for_good)

    def set_epoch(self, epoch: int) -> None:
        """Tell every stream's samplers which epoch comes."""
        for stream in self._streams.values():
            stream.set_epoch(epoch)

    def signature(self) -> dict[str, Any]:
        """What must stay the same in every stream."""
        return {
            f"{name} of loader {key!r}": value
            for key, stream in self._streams.items()
            for name, value in stream.signature().items()
        }

    def _place(self, put_back: bool) -> dict[str, Any]:
        unused = self._latest if put_back or self._is_fetching else {}
        return {
            "consumed": self._consumed - put_back,
            "ended": list(self._ended),
            "places": {
                key: stream.place(unused.get(key) is not None) if stream.is_open else None
                for key, stream in self._streams.items()
            },
            "states": self.state_dict(),  # Part of the place, since a stream that starts again changes it.
        }

    def state_dict(self) -> dict[str, Any]:
        """What every stream remembers."""
        return {key: stream.state_dict() for key, stream in self._streams.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, before `open`."""
        for key in self._streams.keys() & state.keys():
            self._streams[key].load_state_dict(state[key])
