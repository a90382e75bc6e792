"""A stage's loaders: asked for when they are needed, and turned into feeds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..distributed.strategy import Strategy
from ..settings import DataSettings
from ..state import Progress
from ..utils import rng
from ..utils.messages import describe, notice
from ..utils.rng import ForkedRNG
from ..utils.torch_private import copy_loader
from .combined import CombinedLoader, ZippedLoaders, flatten_loaders, holds_loaders
from .epoch_indices import is_divided, iterates_as_torch_does
from .huggingface import has_shuffle_buffer
from .iterables import ReplayedLoader, StatefulLoader
from .limited import LimitedLoader
from .map_style import MapStyleLoader
from .overfitting import with_fixed_order
from .resumable import DataSharding, ResumableLoader, SequenceLoader
from .search import find_parts, has_state


class StageLoaders:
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
        earlier: "StageLoaders | None" = None,
        is_optional: bool = False,
    ) -> None:
        self._name, self._get, self._settings, self._is_optional = name, get, settings, is_optional
        self._progress, self._strategy = progress, strategy
        self._one_shots: dict[int, ResumableLoader] = earlier._one_shots if earlier else {}
        self.user_loaders: Any = None
        self.loaders: list[LimitedLoader] = []
        self.names: list[str] = []
        self._origin: tuple[int, rng.RNGState] | None = None  # When and how the loaders were made.
        self._salts = count()

    def load(self, epoch: int | None = None) -> list[LimitedLoader]:
        """The feeds, made now if there are none or, given the epoch that begins, if a reload is due."""
        every = self._settings.reload_every
        if self.loaders and self._origin and every and epoch is not None and epoch - self._origin[0] >= every:
            self.close()
            self.loaders, self._origin = [], None
        if not self.loaders:
            self._make_feeds()
        elif epoch is not None:
            for feed in self.loaders:
                feed.measure()
        return self.loaders

    def _make_feeds(self) -> None:
        """A resumed run asks for its loaders as the first did: in that epoch, with those random streams."""
        is_fresh, now = self._origin is None, self._progress.epoch
        is_alone = self._strategy.world_size == 1
        if self._origin is None:
            self._origin = now, self._strategy.broadcast(rng.capture(rng.HOST_RNGS))
        self._progress.epoch, state = self._origin
        streams = ForkedRNG(state)
        moves_training = is_fresh and is_alone and self._name != "val"
        try:
            with nullcontext() if moves_training else streams:
                self.user_loaders = self._get()
        finally:
            self._progress.epoch = now
        rank, size = self._strategy.global_rank, self._strategy.world_size
        sharing = DataSharding(rank, size, None if is_alone else streams, self._settings.divide)
        self._salts = count(self._name != "train")
        context = self._context(self.user_loaders)
        self.names = list(context)
        limit = self._settings.limits[self._name]
        self.loaders = [
            LimitedLoader(self._stream(part, sharing), limit, self._name, self._strategy)
            for part in context.values()
        ]

    def _context(self, loaders: Any) -> dict[str, Any]:
        """What becomes a feed, by its name in metrics: in evaluation, each loader that runs in turn."""
        is_sequential = _is_sequential(loaders)
        if self._name == "train" and is_sequential:
            raise ValueError('Training cannot use mode="sequential". Join the datasets with ConcatDataset.')
        loaders = loaders.iterables if is_sequential else loaders
        if self._is_optional and (loaders is None or (isinstance(loaders, list | dict) and not loaders)):
            return {}
        if self._name == "train" or not holds_loaders(loaders):
            return {"": loaders}
        found = list(_in_turn(loaders))
        if isinstance(loaders, Mapping):
            return {".".join(map(str, path)): loader for path, loader in found}
        return {f"dataloader_idx_{index}": loader for index, (_, loader) in enumerate(found)}

    def _stream(self, loader: Any, sharing: DataSharding) -> ResumableLoader:
        if holds_loaders(loader):
            loader = CombinedLoader(loader, "max_size_cycle")
        if isinstance(loader, CombinedLoader):
            return self._combined_stream(loader, sharing)
        if getattr(type(loader), "__iter__", None) in (list.__iter__, tuple.__iter__, range.__iter__):
            return SequenceLoader(loader, sharing)
        self._check(loader)
        is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_map_style and self._settings.unshuffle and self._name in ("train", "val"):
            loader = with_fixed_order(loader, self._settings.limits[self._name], self._strategy.world_size)
        sharing = self._sharing_of(loader, sharing, is_map_style)
        # Its state would describe the undivided order, or leave out the samples in a buffer.
        if has_state(loader) and (sharing.shared_rng or has_shuffle_buffer(find_parts(loader).values())):
            loader = _without_torchdata(loader)
        elif has_state(loader):
            return StatefulLoader(loader)
        if is_map_style and iterates_as_torch_does(loader):
            return MapStyleLoader(loader, sharing)
        stream = self._one_shots.get(id(loader)) or ReplayedLoader(loader, sharing)
        if stream.is_one_shot:
            self._one_shots[id(loader)] = stream
        return stream

    def _combined_stream(self, loader: CombinedLoader, sharing: DataSharding) -> ResumableLoader:
        children = dict(flatten_loaders(loader.iterables))
        if _is_sequential(loader) or not children:
            raise ValueError(
                'A CombinedLoader needs at least one loader, and cannot have mode="sequential" within '
                "loaders that run together. Join those datasets with ConcatDataset."
            )
        streams = {path: self._stream(child, sharing) for path, child in children.items()}
        empty = [path for path, stream in streams.items() if stream.length == 0]
        if loader.mode == "max_size_cycle" and len(empty) < len(streams):  # Too short to go round.
            whole = replace(sharing, shared_rng=None, divide=False)
            streams |= {path: self._stream(children[path], whole) for path in empty}
        return ZippedLoaders(loader, streams)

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

    def _sharing_of(self, loader: Any, sharing: DataSharding, is_map_style: bool) -> DataSharding:
        """A loader that is divided by index gets common random streams that no other loader has."""
        if sharing.shared_rng is None:
            return sharing
        salt = next(self._salts)
        if sharing.divide and is_map_style and not is_divided(loader):
            own = sharing.shared_rng.fork(salt) if salt else ForkedRNG(sharing.shared_rng.state)
            return replace(sharing, shared_rng=own)
        if sharing.divide and not is_map_style:
            notice(
                f"The {self._name} data cannot be divided by index, "
                "so each process must read its own part of it."
            )
        return replace(sharing, shared_rng=None)

    @property
    def generators(self) -> dict[str, Any]:
        """The random generators within the loaders."""
        return {
            f"{index or ''}{path}": generator
            for index, feed in enumerate(self.loaders)
            for path, generator in feed.resumable.generators.items()
        }

    def close(self) -> None:
        """Release all workers."""
        for feed in self.loaders:
            feed.close(for_good=True)

    def state_dict(self) -> dict[str, Any]:
        """How the loaders were made, and where each stands."""
        return {"origin": self._origin, "feeds": [feed.state_dict() for feed in self.loaders]}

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


def _is_sequential(loaders: Any) -> bool:
    return isinstance(loaders, CombinedLoader) and loaders.mode == "sequential"


def _in_turn(loaders: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for path, loader in flatten_loaders(loaders):
        if _is_sequential(loader):
            yield from (((*path, *inner), part) for inner, part in _in_turn(loader.iterables))
        else:
            yield path, loader


def _without_torchdata(loader: Any) -> Any:
    """torch's own DataLoader in the place of torchdata's. A subclass with its own `__iter__` is kept."""
    if not isinstance(loader, DataLoader) or not type(loader).__iter__.__module__.startswith("torch"):
        return loader
    plain = copy_loader(loader)
    plain.__class__ = DataLoader
    return plain


def had_loaders(state: dict[str, Any]) -> bool:
    """Whether the stage had made its loaders when `StageLoaders.state_dict` returned this."""
    return bool(state["feeds"])


def was_mid_epoch(state: dict[str, Any]) -> bool:
    """Whether the stage's first loader had an epoch open when `StageLoaders.state_dict` returned this."""
    return state["feeds"][0]["place"] is not None
