"""Asks the user for a stage's loaders when they are needed, and chooses how to run and shard each."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any, TypedDict

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from .. import rng
from ..distributed.strategy import Strategy
from ..rng import ForkedRNG
from ..settings import DataSettings
from ..state import Progress
from ..utils.errors import bad_input
from ..utils.messages import describe
from ..utils.torch_private import copy_loader
from .combined import CombinedLoader, ZippedLoaders, flatten_loaders, holds_loaders
from .comparing import sharding_of_list, sharding_of_map_style
from .components import find_components, has_state, length_or_none
from .epoch_indices import has_distributed_sampler, is_map_style, iterates_as_torch_does
from .iterables import ReplayedLoader
from .limited import LimitedLoader
from .map_style import MapStyleLoader
from .resumable import ResumableLoader, SequenceLoader
from .sharding import DataSharding
from .stateful import StatefulLoader


class _Creation(TypedDict):
    """When the user's hook made the loaders. It may split the data at random, or depend on the epoch."""

    epoch: int
    rng: rng.RNGState


class StageLoaders:
    """The `LimitedLoader`s of one stage: one in training, and in evaluation one for each `dataloader_idx`.

    Args:
        name: `"train"`, `"val"`, `"test"` or `"predict"`.
        get: Returns the user's loaders.
        earlier: The same stage's loaders in the run that this one continues.
        is_optional: Whether `get` may return `None` or an empty list, for no loaders.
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
        self.user_loaders: Any = None
        self.loaders: list[LimitedLoader] = []
        self.names: list[str] = []
        """Each loader's name in metrics."""
        self.min_batch_size = 1
        """See `DataSharding`. It is read when the loaders are made."""
        self._name = name
        self._get = get
        self._settings = settings
        self._progress = progress
        self._strategy = strategy
        self._is_optional = is_optional
        self._creation: _Creation | None = None
        self._saved_kinds: list[Any] = []  # Those of a checkpoint's loaders, until they have been made.
        self._is_wrapped_as_saved = False  # Whether a loader has another wrapper than this run would choose.
        self._loader_numbers = count()  # Each loader's shared RNG is derived from its number.
        # An iterator cannot start again, so it keeps its wrapper through reloads and later runs.
        self._one_shots: dict[int, ResumableLoader] = earlier._one_shots if earlier else {}

    def load(self, epoch: int | None = None) -> list[LimitedLoader]:
        """Return the loaders, and make them first if needed. All ranks must call it.

        Args:
            epoch: The epoch that begins, if one does. The loaders are then measured again, or made again if
                `reload_dataloaders_every_n_epochs` says so.
        """
        if self.loaders and epoch is not None and self._is_reload_due(epoch):
            self.close()
            self.loaders = []
            self._creation = None
        is_resuming = any(loader.has_loaded_position for loader in self.loaders)
        if not self.loaders:
            self._make_loaders()
        elif epoch is not None and self._is_wrapped_as_saved and not is_resuming:
            self.close()
            self._wrap_loaders()
        elif epoch is not None:
            for loader in self.loaders:
                loader.measure()
        return self.loaders

    def _is_reload_due(self, epoch: int) -> bool:
        every = self._settings.reload_every
        return bool(every) and self._creation is not None and epoch - self._creation["epoch"] >= every

    def _make_loaders(self) -> None:
        """Call the user's hook. After a resume it sees the epoch and the RNG state that it saw before."""
        strategy, present_epoch = self._strategy, self._progress.epoch
        is_distributed = strategy.world_size > 1
        uses_global_rng = self._creation is None and not is_distributed and self._name != "val"
        if self._creation is None:
            self._creation = _Creation(
                epoch=present_epoch, rng=strategy.broadcast(rng.capture(rng.HOST_RNGS))
            )
        forked_rng = ForkedRNG(self._creation["rng"])
        self._progress.epoch = self._creation["epoch"]
        try:
            with nullcontext() if uses_global_rng else forked_rng:
                self.user_loaders = self._get()
        finally:
            self._progress.epoch = present_epoch
        self._shared_rng = forked_rng if is_distributed else None
        self._wrap_loaders()

    def _wrap_loaders(self) -> None:
        communicator = self._strategy.communicator
        sharding = DataSharding(
            communicator.data_parallel_rank,
            communicator.data_parallel_size,
            self._shared_rng,
            self._settings.use_distributed_sampler,
            communicator,
            self.min_batch_size,
        )
        saved_kinds, self._saved_kinds = dict(enumerate(self._saved_kinds)), []
        self._is_wrapped_as_saved = False
        self._loader_numbers = count(0 if self._name == "train" else 1)
        self._loader_rngs: list[ForkedRNG] = []
        by_name = self._split(self.user_loaders)
        self.names = list(by_name)
        limit = self._settings.limits[self._name]
        self.loaders = [
            LimitedLoader(
                self._wrap(loader, sharding, saved_kinds.get(index)), limit, self._name, self._strategy
            )
            for index, loader in enumerate(by_name.values())
        ]

    def _split(self, loaders: Any) -> dict[str, Any]:
        """Split what the user gave into the loaders that run one after another, by their names in metrics."""
        if _is_sequential(loaders):
            if self._name == "train":
                raise ValueError(
                    'Training cannot use mode="sequential". Join the datasets with ConcatDataset.'
                )
            loaders = loaders.iterables
        if self._is_optional and (loaders is None or (isinstance(loaders, list | dict) and not loaders)):
            return {}
        if self._name == "train" or not holds_loaders(loaders):
            return {"": loaders}
        found = list(_flatten_sequential(loaders))
        if isinstance(loaders, Mapping):
            return {".".join(map(str, path)): loader for path, loader in found}
        return {f"dataloader_idx_{index}": loader for index, (_, loader) in enumerate(found)}

    def _wrap(self, loader: Any, sharding: DataSharding, saved_kind: Any) -> ResumableLoader:
        """Choose the `ResumableLoader` for one of the user's loaders. `saved_kind` is a checkpoint's."""
        if holds_loaders(loader):
            loader = CombinedLoader(loader, "max_size_cycle")
        if isinstance(loader, CombinedLoader):
            return self._wrap_combined(loader, sharding, saved_kind if isinstance(saved_kind, dict) else {})
        if getattr(type(loader), "__iter__", None) in (list.__iter__, tuple.__iter__, range.__iter__):
            if sharding.shared_rng and sharding.divide:
                return SequenceLoader(loader, sharding_of_list(loader, sharding, self._name))
            return SequenceLoader(loader, sharding)
        self._check_is_iterable(loader)
        if is_map_style(loader) and self._settings.unshuffle and self._name in ("train", "val"):
            loader = _with_fixed_order(loader, self._settings.limits[self._name], sharding.world_size)
        sharding = self._sharding_of(loader, sharding)
        if has_state(loader):
            if self._uses_own_state(loader, sharding, saved_kind):
                return StatefulLoader(loader, sharding)
            loader = _as_plain_data_loader(loader)
        if is_map_style(loader) and iterates_as_torch_does(loader):
            return MapStyleLoader(loader, sharding)
        replayed = self._one_shots.get(id(loader)) or ReplayedLoader(loader, sharding)
        if replayed.is_one_shot:
            self._one_shots[id(loader)] = replayed
        return replayed

    def _uses_own_state(self, loader: Any, sharding: DataSharding, saved_kind: Any) -> bool:
        """Whether a loader resumes through its `state_dict`, which knows nothing of a division by index.

        An epoch that another number of ranks began is finished the way it was begun.
        """
        if not is_map_style(loader):
            return not _has_hf_shuffle_buffer(loader)
        is_undivided = sharding.shared_rng is None
        was_undivided = saved_kind == StatefulLoader.kind if saved_kind else is_undivided
        self._is_wrapped_as_saved |= was_undivided != is_undivided
        return was_undivided

    def _wrap_combined(
        self, combined: CombinedLoader, sharding: DataSharding, saved_kinds: dict[Any, Any]
    ) -> ResumableLoader:
        children = dict(flatten_loaders(combined.iterables))
        if _is_sequential(combined) or not children:
            raise ValueError(
                'A CombinedLoader needs at least one loader, and cannot have mode="sequential" within '
                "loaders that run together. Join those datasets with ConcatDataset."
            )
        kinds = {path: saved_kinds.get(path[0] if len(path) == 1 else path) for path in children}
        wrapped = {path: self._wrap(child, sharding, kinds[path]) for path, child in children.items()}
        if combined.mode == "max_size_cycle":
            # A loader that is too short to give every rank a batch could not cycle, so each reads all of it.
            lengths = {path: loader.undivided_length or math.inf for path, loader in wrapped.items()}
            longest = max(lengths, key=lengths.__getitem__)
            unsharded = replace(sharding, shared_rng=None, divide=False)
            for path, length in lengths.items():
                if length < sharding.world_size and path != longest:
                    wrapped[path] = self._wrap(children[path], unsharded, kinds[path])
        return ZippedLoaders(combined, wrapped)

    def _check_is_iterable(self, loader: Any) -> None:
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

    def _sharding_of(self, loader: Any, sharding: DataSharding) -> DataSharding:
        """Give a loader whose order the ranks share an RNG of its own for that, and any other none."""
        if sharding.shared_rng is None:
            return sharding
        number = next(self._loader_numbers)
        own_rng = sharding.shared_rng.fork(number) if number else ForkedRNG(sharding.shared_rng.state)
        self._loader_rngs.append(own_rng)
        if is_map_style(loader):
            return sharding_of_map_style(loader, replace(sharding, shared_rng=own_rng), self._name)
        return replace(sharding, shared_rng=own_rng if sharding.divide else None)

    def reseed(self, seed: int) -> None:
        """Between two epochs, mix a seed into the RNGs by which all ranks shuffle alike."""
        for loader_rng in self._loader_rngs:
            loader_rng.state = loader_rng.fork(seed).state

    @property
    def generators(self) -> dict[str, Any]:
        """The generators within the loaders, by path."""
        return {
            f"{index or ''}{path}": generator
            for index, loader in enumerate(self.loaders)
            for path, generator in loader.resumable.generators.items()
        }

    def close(self) -> None:
        """Release all workers, persistent ones included."""
        for loader in self.loaders:
            loader.close(final=True)

    def state_dict(self) -> dict[str, Any]:
        """When the loaders were made, and each one's state."""
        return {"creation": self._creation, "loaders": [loader.state_dict() for loader in self.loaders]}

    def load_creation_state(self, state: dict[str, Any]) -> None:
        """Have `load` make the loaders as the run that saved `state` did. Called before the first `load`."""
        self._creation = state["creation"]
        self._saved_kinds = [loader["kind"] for loader in state["loaders"]]

    def state_for_new_ranks(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """The state with which this rank takes over from another number of ranks, given each one's.

        If `changes_since` will reject the loaders anyway, it is rank 0's.
        """
        saved = states[0]["loaders"]
        loaders = self.load() if saved else []
        pairs = zip(loaders, saved, strict=False)
        if len(loaders) != len(saved) or not all(one.resumable.has_kind(old["kind"]) for one, old in pairs):
            return states[0]
        taken_over = [
            loader.state_for_new_ranks([state["loaders"][index] for state in states])
            for index, loader in enumerate(loaders)
        ]
        return states[0] | {"loaders": taken_over}

    def changes_since(self, state: dict[str, Any]) -> list[str]:
        """The reasons, if any, why `state` cannot be loaded. It makes the loaders; all ranks must call it."""
        saved = state["loaders"]
        loaders = self.load() if saved else []
        if len(loaders) != len(saved):
            return [f"there were {len(saved)} {self._name} loaders and are {len(loaders)}"]
        changes = []
        for loader, loader_state in zip(loaders, saved, strict=True):
            changes += loader.changes_since(loader_state)
        return max(self._strategy.gather_objects(changes), key=len)

    def load_state_dict(self, state: dict[str, Any], keep_positions: bool) -> None:
        """Load what `state_dict` returned, once `changes_since` has found nothing against it.

        Args:
            keep_positions: False to start the open epochs again, as when a validation cannot go on.
        """
        if state["loaders"]:
            for loader, saved in zip(self.load(), state["loaders"], strict=True):
                loader.load_state_dict(saved if keep_positions else saved | {"position": None})


def was_mid_epoch(state: dict[str, Any]) -> bool:
    """Whether the stage's first loader had an epoch open when `StageLoaders.state_dict` returned this."""
    return state["loaders"][0]["position"] is not None


def _is_sequential(loaders: Any) -> bool:
    return isinstance(loaders, CombinedLoader) and loaders.mode == "sequential"


def _flatten_sequential(loaders: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """As `flatten_loaders`, but it also opens each `CombinedLoader` whose mode is "sequential"."""
    for path, loader in flatten_loaders(loaders):
        if _is_sequential(loader):
            yield from (((*path, *inner), child) for inner, child in _flatten_sequential(loader.iterables))
        else:
            yield path, loader


def _has_hf_shuffle_buffer(loader: Any) -> bool:
    """Whether the loader reads a shuffled Hugging Face stream, whose `state_dict` leaves out its buffer."""
    components = find_components(loader).values()
    return any(type(component).__name__ == "BufferShuffledExamplesIterable" for component in components)


def _as_plain_data_loader(loader: Any) -> Any:
    """Replace torchdata's loader with torch's DataLoader. A subclass with its own `__iter__` is kept."""
    if not isinstance(loader, DataLoader) or not type(loader).__iter__.__module__.startswith("torch"):
        return loader
    plain = copy_loader(loader)
    plain.__class__ = DataLoader
    return plain


def _with_fixed_order(loader: DataLoader[Any], limit: int | float, world_size: int) -> DataLoader[Any]:
    """For `overfit_batches`: a copy of a map-style loader that gives the same batches in every epoch.

    Plain shuffling is turned off. Any other sampler may choose some of the samples or form the batches,
    so one epoch of it is drawn and kept. `limit` is the batches that each rank takes, or a fraction.
    """
    in_order = SequentialSampler(loader.dataset)  # type: ignore[arg-type]
    takes_every_sample = type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    if takes_every_sample and loader.batch_size is not None:
        batches = BatchSampler(in_order, loader.batch_size, loader.drop_last)
        return copy_loader(loader, sampler=in_order, batch_sampler=batches)
    if takes_every_sample and loader.batch_sampler is None:
        return copy_loader(loader, sampler=in_order)
    if has_distributed_sampler(loader):  # A list of its batches would be sharded a second time.
        return loader
    max_batches = limit * world_size if isinstance(limit, int) else None
    if loader.batch_sampler is None:
        return copy_loader(loader, sampler=_first_epoch(loader.sampler, max_batches))
    first_epoch = _first_epoch(loader.batch_sampler, max_batches)
    return copy_loader(loader, sampler=in_order, batch_sampler=first_epoch, batch_size=None)


def _first_epoch(sampler: Iterable[Any], max_batches: int | None) -> list[Any]:
    """What the sampler yields in epoch 0. The seed is fixed, so that all ranks and resumes get the same."""
    length = max_batches or length_or_none(sampler)
    if length is None:
        problem = "overfit_batches is a fraction, but the loader's sampler has no length."
        raise bad_input(ValueError(f"{problem} Give a number of batches."))
    for target in (sampler, getattr(sampler, "sampler", None)):
        if callable(set_epoch := getattr(target, "set_epoch", None)):
            set_epoch(0)
    with ForkedRNG(rng.capture(rng.HOST_RNGS)):
        rng.seed_host(0)
        return [list(item) if isinstance(item, list) else item for item in islice(sampler, length)]
