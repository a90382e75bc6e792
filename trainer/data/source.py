"""A stage's loaders: asked for when they are needed, and turned into feeds."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, SequentialSampler

from .. import nested, randomness
from ..distributed.strategy import Strategy
from ..notices import describe, notice
from ..randomness import SideStreams
from ..settings import DataSettings
from ..state import Progress
from ..torch_private import copy_loader
from .combined import CombinedLoader, CombinedStream, holds_loaders
from .feed import Feed
from .indexed import IndexedStream
from .iterables import IterableStream, StatefulStream
from .order import is_divided
from .passes import has_state
from .streams import SequenceStream, Sharing, Stream


class Source:
    """The feeds of one stage: one in training, and one for each loader in evaluation.

    Args:
        name: `"train"`, `"val"`, `"test"` or `"predict"`.
        get: Returns the user's loaders.
        earlier: The same stage's source in the run that this one continues.
        is_optional: Whether `get` may return `None` or an empty list, for no feeds.
    """

    def __init__(
        self,
        name: str,
        get: Callable[[], Any],
        settings: DataSettings,
        progress: Progress,
        strategy: Strategy,
        earlier: "Source | None" = None,
        is_optional: bool = False,
    ) -> None:
        self._name, self._get, self._settings, self._is_optional = name, get, settings, is_optional
        self._progress, self._strategy = progress, strategy
        self._one_shots: dict[int, Stream] = earlier._one_shots if earlier else {}
        self.loaders: Any = None
        self.feeds: list[Feed] = []
        self.names: list[str] = []
        self._origin: tuple[int, randomness.RandomState] | None = None  # When and how the loaders were made.
        self._salts = count()

    def load(self, epoch: int | None = None) -> list[Feed]:
        """The feeds, made now if there are none or, given the epoch that begins, if a reload is due."""
        every = self._settings.reload_every
        if self.feeds and self._origin and every and epoch is not None and epoch - self._origin[0] >= every:
            self.close()
            self.feeds, self._origin = [], None
        if not self.feeds:
            self._make_feeds()
        return self.feeds

    def _make_feeds(self) -> None:
        """A resumed run asks for its loaders as the first did: in that epoch, with those random streams."""
        is_fresh, now = self._origin is None, self._progress.epoch
        is_alone = self._strategy.world_size == 1
        if self._origin is None:
            self._origin = now, self._strategy.broadcast(randomness.capture(randomness.HOST_STREAMS))
        self._progress.epoch, state = self._origin
        streams = SideStreams(state)
        moves_training = is_fresh and is_alone and self._name != "val"
        try:
            with nullcontext() if moves_training else streams:
                self.loaders = self._get()
        finally:
            self._progress.epoch = now
        rank, size = self._strategy.global_rank, self._strategy.world_size
        sharing = Sharing(rank, size, None if is_alone else streams, self._settings.divide)
        self._salts = count(self._name != "train")
        parts = self._parts(self.loaders)
        self.names = list(parts)
        limit = self._settings.limits[self._name]
        self.feeds = [
            Feed(self._stream(part, sharing), limit, self._name, self._strategy) for part in parts.values()
        ]

    def _parts(self, loaders: Any) -> dict[str, Any]:
        is_sequential = isinstance(loaders, CombinedLoader) and loaders.mode == "sequential"
        if self._name == "train" and is_sequential:
            raise ValueError('Training cannot use mode="sequential". Join the datasets with ConcatDataset.')
        loaders = loaders.iterables if is_sequential else loaders
        if self._is_optional and (loaders is None or (isinstance(loaders, list | dict) and not loaders)):
            return {}
        if self._name == "train" or not holds_loaders(loaders) or not loaders:
            return {"": loaders}
        if isinstance(loaders, Mapping):
            return {str(key): loader for key, loader in loaders.items()}
        return {f"dataloader_idx_{index}": loader for index, loader in enumerate(loaders)}

    def _stream(self, loader: Any, sharing: Sharing) -> Stream:
        if holds_loaders(loader) and loader:
            loader = CombinedLoader(loader, "max_size_cycle")
        if isinstance(loader, CombinedLoader):
            children = dict(nested.items(loader.iterables))
            streams = {key: self._stream(child, sharing) for key, child in children.items()}
            empty = [key for key, stream in streams.items() if stream.length == 0]
            if loader.mode == "max_size_cycle" and len(empty) < len(streams):  # Too short to go round.
                whole = replace(sharing, streams=None, divide=False)
                streams |= {key: self._stream(children[key], whole) for key in empty}
            return CombinedStream(loader, streams)
        if isinstance(loader, list | tuple | range):
            return SequenceStream(loader, sharing)
        self._check(loader)
        is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_map_style and self._settings.unshuffle and self._name in ("train", "val"):
            loader = _unshuffled(loader)
        sharing = self._sharing_of(loader, sharing, is_map_style)
        if has_state(loader) and sharing.streams:  # Its state would describe the undivided order.
            loader = copy_loader(loader)
            loader.__class__ = DataLoader
        if has_state(loader):
            return StatefulStream(loader)
        if is_map_style and type(loader).__iter__ is DataLoader.__iter__:
            return IndexedStream(loader, sharing)
        stream = self._one_shots.get(id(loader)) or IterableStream(loader, sharing)
        if stream.is_one_shot:
            self._one_shots[id(loader)] = stream
        return stream

    def _check(self, loader: Any) -> None:
        name = self._name
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise TypeError(
                f"The {name} data is a {type(loader).__name__}, not a loader. Wrap it in a DataLoader."
            )
        is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
        if isinstance(loader, str | bytes) or not is_iterable:
            raise TypeError(
                f"The {name} data must be an iterable of batches, such as a DataLoader, but it is "
                f"{describe(loader)}. If it comes from {name}_dataloader, return the loader from there."
            )

    def _sharing_of(self, loader: Any, sharing: Sharing, is_map_style: bool) -> Sharing:
        """A loader that is divided by index gets common random streams that no other loader has."""
        if sharing.streams is None:
            return sharing
        salt = next(self._salts)
        if sharing.divide and is_map_style and not is_divided(loader):
            own = sharing.streams.branch(salt) if salt else SideStreams(sharing.streams.state)
            return replace(sharing, streams=own)
        if sharing.divide and not is_map_style:
            notice(
                f"The {self._name} data cannot be divided by index, "
                "so each process must read its own part of it."
            )
        return replace(sharing, streams=None)

    @property
    def generators(self) -> dict[str, Any]:
        """The random generators within the loaders."""
        return {path: generator for feed in self.feeds for path, generator in feed.stream.generators.items()}

    def close(self) -> None:
        """Release all workers."""
        for feed in self.feeds:
            feed.close(for_good=True)

    def state_dict(self) -> dict[str, Any]:
        """How the loaders were made, and where each stands."""
        return {"origin": self._origin, "feeds": [feed.state_dict() for feed in self.feeds]}

    def load_origin(self, state: dict[str, Any]) -> None:
        """Have the loaders made as those were whose state this is."""
        self._origin = state["origin"]

    def load_state_dict(self, state: dict[str, Any], same_processes: bool) -> list[str]:
        """Go to the saved places, or return the reasons why they mean nothing now."""
        saved = state["feeds"]
        feeds = self.load() if saved else []
        if len(feeds) != len(saved):
            return [f"there were {len(saved)} {self._name} loaders and are {len(feeds)}"]
        changes = [
            change for feed, part in zip(feeds, saved, strict=True) for change in feed.changes_since(part)
        ]
        changes = max(self._strategy.gather_objects(changes), key=len)
        for feed, part in zip(feeds, saved, strict=True):
            if not changes:
                feed.load_state_dict(part if same_processes else part | {"place": None})
        return changes


def _unshuffled(loader: DataLoader[Any]) -> DataLoader[Any]:
    sampler = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    if loader.batch_size is None:
        return loader if loader.batch_sampler is not None else copy_loader(loader, sampler=sampler)
    return copy_loader(
        loader, sampler=sampler, batch_sampler=BatchSampler(sampler, loader.batch_size, loader.drop_last)
    )
