"""Runs a map-style DataLoader, and resumes it without reading any sample twice."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NotRequired

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from .. import rng
from ..accelerator import accelerator_for, can_pin_memory
from ..utils.signals import stop_signals_blocked
from ..utils.torch_private import copy_loader, is_collate_plain, pin, stop_workers
from .batches import CountingCollate, Reordered, batch_size
from .components import length_or_none
from .epoch_indices import (
    EarlierSizes,
    EpochIndices,
    IndexArray,
    IndicesPosition,
    RecordedBatches,
    ResizedBatches,
    add_size,
    are_torch_samplers,
    as_sampled,
    has_plain_order,
    is_torch_batch_sampler,
    is_unpatched,
    samplers_of,
    slice_order,
)
from .index_shard import IndexShard
from .iterators import FromFunction, UpToLength, rewound
from .resumable import Fetched, ResumableLoader
from .sharding import DataSharding, ShardState, batches_used, handed_over, new_shard_state
from .signature import CONTENTS, IN_MEMORY, Changes, Signature, content_digests, digest
from .workers import (
    WorkerInit,
    WorkerOptions,
    WorkerTask,
    base_generator_state,
    epochs_for_workers,
    share_temporary_folder,
)

_Fetch = Callable[[Any], Any]


class _Progress(IndicesPosition):
    """How far a `MapStyleLoader` has come. Most keys hold the attribute of the same name."""

    consumed: int
    seed: int  # That of the next batch.
    earlier_sizes: EarlierSizes
    batches_before_restart: int
    excluded: NDArray[Any] | None  # This and `used` come from `RecordedBatches`.
    used: NDArray[Any] | None
    shard: NotRequired[ShardState | None]


class MapStyleLoader(ResumableLoader):
    """Draws the batches' indices itself, so it knows which were consumed and which only prefetched.

    Without workers it reads the samples itself too. With workers, it hands the indices to a copy of the
    user's loader, each batch with a seed of its own. Either way it draws from the RNG exactly where
    `iter(loader)` would. A resume draws the indices again, up to the saved position.
    """

    kind = "map_style"

    def __init__(self, loader: DataLoader[Any], sharding: DataSharding) -> None:
        self._samplers = samplers_of(loader)
        self._is_batched = loader.batch_sampler is not None
        self._epoch_indices: EpochIndices
        self._shard = IndexShard(loader, sharding)
        self._batches: Iterator[Fetched] = iter(())
        self._consumed = 0
        self._seed_offset = 0  # A batch's seed in a worker is this plus the batch's number.

        # For an epoch that goes on with another batch size, or in another order.
        self._earlier_sizes: EarlierSizes = []
        self._recorded: RecordedBatches | None = None
        self._batches_before_restart = 0  # Those that had run when `_restart_without` drew a new order.

        self._worker_loader: DataLoader[Any] | None = None
        self._worker_iterator: Any = None
        self._worker_options: WorkerOptions | None = None  # In place of the user's.
        self._workers_dataset_length: int | None = None  # When the workers copied the dataset.
        self._workers_epochs: list[int] = []
        self._had_persistent_workers = False  # In this run, or in the one that it resumes.
        super().__init__(loader, self._samplers, sharding)

    def _measure(self) -> None:
        self._has_torch_samplers = are_torch_samplers(self._samplers)
        self._total_length = self._ask_length()  # The batches of all ranks together.
        self.is_length_exact = self._has_torch_samplers and self._total_length is not None
        self.undivided_length = self._total_length if self._shard.is_dealt else None
        self.length = self._shard.length(self._total_length)

    def _ask_length(self) -> int | None:
        if self._has_torch_samplers:
            return length_or_none(self._samplers[0])
        return self._loader_state.ask_length(self._samplers[0]) or None

    def _read_signature(self) -> Signature:
        dataset = self.user_loader.dataset
        size = getattr(self._samplers[0], "batch_size", None)
        signature = {
            "batch size": size if isinstance(size, int) else None,
            "dataset length": length_or_none(dataset),
        }
        if isinstance(dataset, IN_MEMORY):
            signature[f"{CONTENTS} of dataset"] = digest(dataset, with_text=False)
        return signature | content_digests(self._loader_state.components)

    def _saved_indices_fit(self, changes: Changes) -> bool:
        return not changes or (set(changes) == {"batch size"} and is_torch_batch_sampler(self._samplers[0]))

    def _open(self, progress: _Progress | None, changes: Changes) -> None:
        loader = self.user_loader
        generator = loader.generator
        if progress is None:
            self._begin_indices()
        else:
            if generator is not None:  # The workers' base seed comes from its state before the replay.
                generator = generator.clone_state()
            self._resume_indices(progress, changes)
        if loader.num_workers:
            with stop_signals_blocked(), rng.preserved() if progress else nullcontext():
                self._start_workers(generator)
            self._batches = self._fetch_from_workers()
        else:
            self._batches = self._fetch_here(self._epoch_indices.remaining())

    def _begin_indices(self) -> None:
        self._consumed = self._batches_before_restart = self._seed_offset = 0
        self._earlier_sizes = []
        if self.user_loader.num_workers:
            generator_state = base_generator_state(self.user_loader)
            self._seed_offset = rng.derive_seed(generator_state, self.epoch, self._sharding.rank)
        self._draw_indices(None)

    def _resume_indices(self, saved: _Progress, changes: Changes) -> None:
        """Replay the sampler up to the saved position, or else find another way to the unused samples."""
        self._consumed = saved["consumed"]
        self._seed_offset = saved["seed"] - self._consumed
        self._earlier_sizes = saved["earlier_sizes"]
        self._batches_before_restart = saved["batches_before_restart"]
        is_resized = "batch size" in changes
        if is_resized or "dataset length" in changes:
            saved = _without_prefetched(saved)
        if is_resized and is_torch_batch_sampler(self._samplers[0]):
            old_size, _ = changes["batch size"]
            total_batches = batches_used(saved.get("shard")) + self._consumed * self._shard.size
            self._earlier_sizes = add_size(self._earlier_sizes, total_batches, old_size)
        if is_resized and (shard := saved.get("shard")) and shard["check"]:
            was_used = shard["check"][0] <= batches_used(shard)  # Otherwise that batch now has another size.
            saved = {**saved, "shard": {**shard, "check": shard["check"] if was_used else None}}
        self._draw_indices(saved)
        self._epoch_indices.remaining()

        used = saved["used"] if self._recorded else None
        replayed = self._used_indices(self._consumed)
        has_used_others = used is not None and (replayed is None or not np.array_equal(used, replayed))
        differs = self._epoch_indices.differs or has_used_others
        if is_resized and self._recorded and used is None:
            self.differences.append("its batch size has changed, and the used samples are not known")
        elif differs and not is_resized and not self.differences:
            self.differences.append("the order of its samples has changed")
        if differs and used is not None:
            self._restart_without(used)

    def _restart_without(self, used: NDArray[Any]) -> None:
        """Run a custom batch sampler from its beginning, and leave out the samples that were used."""
        self._loader_state.restore(self._epoch_start["snapshot"])
        self._seed_offset += self._consumed
        self._batches_before_restart += self._consumed
        self._consumed = 0
        if state := self._shard.state:
            self._batches_before_restart += state["steps"]
            self._shard.state = {**state, "consumed": [], "steps": 0}
        self._make_indices(*self._sampled_batches(), None, used)
        self._is_replay_exact = False

    def _draw_indices(self, saved: _Progress | None) -> None:
        """Set up the epoch's indices, with the same random draws as `iter(loader)`."""
        batches, length = self._sampled_batches()
        saved_shard, excluded = (saved.get("shard"), saved["excluded"]) if saved else (None, None)
        if self._sharding.shared_rng is None and saved_shard is None:
            self._make_indices(batches, length, saved, excluded)
            self._draw_base_seed(is_replay=saved is not None)
            return
        self._draw_base_seed(is_replay=saved is not None, calls_iter=False)
        if self._has_torch_samplers and has_plain_order(batches):
            batches = FromFunction(partial(slice_order, batches))
        if self._is_cycling:
            self._shard.begin_cycle(batches)
        else:
            self._shard.begin(batches, saved_shard, length, self._earlier_sizes)
        self._make_indices(batches, length, saved, excluded)

    def _sampled_batches(self) -> tuple[Iterable[Any], int | None]:
        """The sampler's batches at the sizes that this epoch has had, and how many it states."""
        sampler, length = self._samplers[0], self._total_length
        batches: Iterable[Any] = sampler
        if self._earlier_sizes:
            batches = ResizedBatches(sampler, self._earlier_sizes)
            length = length_or_none(batches) if length else length
        if length and not self._has_torch_samplers:
            unlimited, limit = batches, length
            batches = FromFunction(
                lambda: UpToLength(iter(unlimited), limit, self._ask_length, self._loader_state)
            )
        return batches, length

    def _make_indices(
        self,
        batches: Iterable[Any],
        length: int | None,
        saved: _Progress | None,
        excluded: NDArray[Any] | None,
    ) -> None:
        """Record the batches and take this rank's share where that is needed, and set `length` to match."""
        shard = self._shard
        if shard.state:
            batches = FromFunction(shard.order)
        self._recorded = None
        is_divided_by_sampler = self._sharding.shared_rng is not None and not shard.is_dealt
        is_custom = not is_torch_batch_sampler(self._samplers[0])
        if self._is_batched and (is_custom or is_divided_by_sampler or excluded is not None):
            batches = self._recorded = RecordedBatches(batches, excluded)
        if shard.state:
            batches = FromFunction(partial(shard.share, batches))
        self.length = shard.length(length)
        self.is_length_exact &= excluded is None
        if excluded is not None and self.length:  # Only an estimate: batches keep their unused samples.
            fraction_used = len(excluded) / (length_or_none(self.user_loader.dataset) or math.inf)
            self.length = self._batches_before_restart + math.ceil(self.length * max(0, 1 - fraction_used))
        starts_workers = self.user_loader.num_workers > 0 and not self._had_persistent_workers
        num_iter_calls = 2 if starts_workers else 1  # torch calls `iter` once more when it starts workers.
        self._epoch_indices = EpochIndices(batches, self._has_torch_samplers, num_iter_calls, saved)

    def _draw_base_seed(self, is_replay: bool, calls_iter: bool = True) -> None:
        """Draw the seed that `iter(loader)` draws even without workers, since the shuffle comes after it.

        Workers that are about to start draw it themselves, except in a replay or from the ranks' shared RNG.
        Persistent workers draw it only in their first epoch.
        """
        has_workers, shared_rng = self.user_loader.num_workers > 0, self._sharding.shared_rng
        if has_workers and (self._had_persistent_workers or not (shared_rng or is_replay)):
            return
        if calls_iter:
            self._epoch_indices.call_iter()
        with rng.preserved() if is_replay else nullcontext(), shared_rng or nullcontext():
            torch.empty((), dtype=torch.int64).random_(generator=self.user_loader.generator)

    def _used_indices(self, consumed: int) -> NDArray[Any] | None:
        total_batches = batches_used(self._shard.state) + consumed * self._shard.size
        return self._recorded.used(total_batches) if self._recorded else None

    def _fetch_here(self, remaining: Iterator[Any]) -> Iterator[Fetched]:
        """Being a generator, this turns a dataset's StopIteration into an error, not into a short epoch."""
        fetch, is_counted = _make_fetch(self.user_loader), _needs_counting(self.user_loader)
        unused, is_batched = self._epoch_indices.unused, self._is_batched
        for indices in chain(list(unused), remaining):
            if not unused:
                unused.append(indices)  # It stays there until it is fetched, in case a signal saves the run.
            batch = fetch(indices)
            self.indices = unused.popleft()
            self._consumed += 1
            if is_counted:
                self.is_reordered = type(batch) is Reordered
                yield _with_size(batch, indices)
            else:
                yield batch, len(indices) if is_batched else None

    def use_workers(self, options: WorkerOptions | None) -> None:
        """Read the rest of the open epoch with other workers, or for `None` as the user's loader would.

        The batches and the global RNG stay as they are. What earlier workers have prefetched is read again.
        """
        if options == self._worker_options and self._worker_loader is not None:
            return
        self._stop_workers()
        self._worker_options = options
        if options is None and not self.user_loader.num_workers:
            self._batches = self._fetch_here(self._epoch_indices.remaining())
            return
        if options is not None and not self.user_loader.num_workers:
            self._seed_offset = rng.derive_seed(options.seed, self.epoch, self._sharding.rank)
        with stop_signals_blocked():
            self._start_workers(torch.Generator().manual_seed(self._seed_offset))
        self._batches = self._fetch_from_workers()

    def _start_workers(self, generator: torch.Generator | None) -> None:
        loader = self.user_loader
        length = length_or_none(loader.dataset)
        if length != self._workers_dataset_length:  # Persistent workers would index a stale copy.
            self._stop_workers()
        if self._worker_loader is None:
            share_temporary_folder()
            sampler_name = "batch_sampler" if self._is_batched else "sampler"
            changes: dict[str, Any] = {sampler_name: FromFunction(self._iter_tasks), "in_order": True}
            if _needs_counting(loader):
                changes["collate_fn"] = _counting(loader)
            changes["worker_init_fn"] = WorkerInit(loader.worker_init_fn)
            changes |= self._worker_options.loader_attributes() if self._worker_options else {}
            self._worker_loader = copy_loader(loader, **changes)
            self._workers_dataset_length = length
            self._workers_epochs = []  # New workers copy the dataset after its `set_epoch`.
        else:
            self._workers_epochs = epochs_for_workers(loader.dataset, self.epoch)
        # Persistent workers take a base seed from the RNG only in their first epoch. Workers that replace
        # them must not take another, or the RNG would differ from an unbroken run's.
        if self._had_persistent_workers or self._sharding.shared_rng:
            generator = torch.Generator().manual_seed(self._seed_offset + self._consumed)
        self._worker_loader.generator = generator
        self._worker_iterator = iter(self._worker_loader)
        self._had_persistent_workers = loader.persistent_workers

    def _iter_tasks(self) -> Iterator[WorkerTask]:
        """What the workers' loader gets from `iter(sampler)`."""
        self._epoch_indices.call_iter()
        return self._tasks(self._seed_offset + self._consumed)

    def _tasks(self, first_seed: int) -> Iterator[WorkerTask]:
        unused, remaining = self._epoch_indices.unused, self._epoch_indices.remaining()
        prefetched_before_resume = list(unused)
        for seed, indices in enumerate(prefetched_before_resume, first_seed):
            yield WorkerTask(indices, seed, self._workers_epochs)
        for seed, indices in enumerate(
            map(as_sampled, remaining), first_seed + len(prefetched_before_resume)
        ):
            unused.append(indices)
            yield WorkerTask(indices, seed, self._workers_epochs)

    def _fetch_from_workers(self) -> Iterator[Fetched]:
        assert self._worker_loader is not None
        unused = self._epoch_indices.unused
        is_counted = isinstance(self._worker_loader.collate_fn, CountingCollate)
        for batch in self._worker_iterator:
            self.indices = indices = unused.popleft()
            self._consumed += 1
            if is_counted:
                self.is_reordered = type(batch) is Reordered
                yield _with_size(batch, indices)
            else:
                yield batch, len(indices) if self._is_batched else None
        if unused:
            raise RuntimeError(
                f"The dataset raised StopIteration while a worker read the samples {unused[0]}, which would "
                "have cut the epoch short. Raise another exception from __getitem__, or handle it there."
            )

    def next(self) -> Fetched | None:
        """The next batch, or `None` at the end of the epoch."""
        return next(self._batches, None)

    def close(self, final: bool = False) -> None:
        """End the epoch and release its workers. Persistent workers are released only if this is `final`."""
        super().close()
        if final or not self.user_loader.persistent_workers:
            self._stop_workers()
        self._batches = iter(())
        self._shard.end()

    def _stop_workers(self) -> None:
        stop_workers(self._worker_iterator)
        self._worker_iterator = self._worker_loader = None

    def _progress(self, put_back: bool, is_brief: bool) -> _Progress:
        consumed = self._consumed - put_back
        progress: _Progress = {
            **self._epoch_indices.position_state(is_brief),
            "consumed": consumed,
            "seed": self._seed_offset + consumed,
            "earlier_sizes": self._earlier_sizes,
            "batches_before_restart": self._batches_before_restart,
            "excluded": self._recorded.excluded if self._recorded else None,
            "used": None if is_brief else self._used_indices(consumed),
            "shard": self._shard.state,
        }
        if self._is_rng_rewound and not (self.user_loader.num_workers or self._worker_options):
            return _without_prefetched(progress)
        if put_back:
            progress["unused"].insert(0, as_sampled(self.indices))
        return progress

    def _progress_for_new_ranks(self, old: list[_Progress]) -> _Progress:
        first, consumed = old[0], [progress["consumed"] for progress in old]
        state = first.get("shard")
        if state is None:  # One process drew from the global RNG.
            state = new_shard_state(True, first["rng_at_each_iter"])
            state["rng_before_item"] = first["rng_before_item"]
            state["check"] = (
                None if first["latest_digest"] is None else (first["count"], first["latest_digest"])
            )
        progress: _Progress = {
            **_without_prefetched({**first, "consumed": 0}),
            "rng_at_each_iter": [{}],
            "seed": rng.derive_seed(first["seed"], self._sharding.rank),
        }
        records = [one["used"] for one in old if one["used"] is not None]
        has_same_dataset = len(old) == 1 or first.get("shard") is not None
        if len(records) < len(old) or not has_same_dataset:
            return {**progress, "shard": handed_over(state, consumed), "used": first["excluded"]}
        # The new ranks' samplers may group the samples differently, so the used ones are left out by index.
        used = (
            min(records, key=len)
            if len(old) == 1 or state["is_shared"]
            else np.unique(np.concatenate(records))
        )
        progress["batches_before_restart"] += state["steps"] + max(consumed)
        state = {**state, "consumed": [], "steps": 0}
        return {**progress, "shard": state, "earlier_sizes": [], "excluded": used, "used": used}

    def _repeats_order(self) -> bool:
        return self._is_cycling and self._shard.listed is not None

    def _carried_state(self) -> bool:
        return self._had_persistent_workers

    def _load_carried_state(self, carried: bool) -> None:
        self._had_persistent_workers = carried and self.user_loader.persistent_workers


def _without_prefetched(progress: _Progress) -> _Progress:
    """The progress as if only the consumed batches had been drawn, so that a resume draws the rest anew."""
    return {**rewound(progress, progress["consumed"]), "unused": [], "latest_digest": None}


def _with_size(counted: Any, indices: Any) -> Fetched:
    """What `CountingCollate` returned, as a batch and its size."""
    batch, num_items, size = counted
    if num_items != len(indices):  # `__getitems__` did not give a list with an item for each index.
        size = batch_size(batch, len(indices))
    return batch, size


# From a batch's indices to the batch, as a DataLoader without workers would do it.


def _needs_counting(loader: DataLoader[Any]) -> bool:
    """Whether a batch may have another number of samples than it has indices."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_one_for_one = loader.collate_fn is default_collate and not hasattr(dataset, "__getitems__")
    return loader.batch_sampler is not None and not is_one_for_one


def _counting(loader: DataLoader[Any]) -> CountingCollate:
    return CountingCollate(loader.collate_fn, items_to_check=128)


def _make_fetch(loader: DataLoader[Any]) -> _Fetch:
    """The quickest function that gives the loader's batches, counted if the loader `_needs_counting`."""
    fetch = _fetch_by_indexing(loader) or _fetch_by_collating(loader)
    if loader.pin_memory and can_pin_memory():
        return lambda indices: pin(fetch(indices))
    return fetch


def _fetch_by_collating(loader: DataLoader[Any]) -> _Fetch:
    dataset = loader.dataset
    collate = _counting(loader) if _needs_counting(loader) else loader.collate_fn
    if loader.batch_sampler is None:
        return lambda index: collate(dataset[index])
    if get_items := getattr(dataset, "__getitems__", None):
        return lambda indices: collate(get_items(as_sampled(indices)))
    return lambda indices: collate([dataset[index] for index in as_sampled(indices)])


def _fetch_by_indexing(loader: DataLoader[Any]) -> _Fetch | None:
    """For a TensorDataset, one `index_select` per tensor, if that is sure to equal collating the samples."""
    dataset = loader.dataset
    subsets = []
    while type(dataset) is Subset and "__getitems__" not in vars(dataset):
        subsets.append((dataset, dataset.dataset))
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or loader.batch_sampler is None or _needs_counting(loader):
        return None
    tensors = dataset.tensors
    is_as_in_torch = (
        is_collate_plain()
        and is_unpatched(TensorDataset, "__getitem__")
        and is_unpatched(Subset, "__getitem__", "__getitems__")
    )
    if not is_as_in_torch or type(tensors) is not tuple or not all(map(_is_plain_tensor, tensors)):
        return None
    collate = _fetch_by_collating(loader)
    is_on_cpu = all(tensor.is_cpu for tensor in tensors)
    from_numpy, index_select = torch.from_numpy, torch.index_select  # Looked up once, for speed.

    def checked_rows(indices: Any) -> Tensor | None:
        for subset, parent in subsets:
            if subset.dataset is not parent:
                return None
            within = subset.indices
            indices = [within[index] for index in indices]
        if type(indices) is not list or set(map(type, indices)) != {int} or min(indices) < 0:
            return None
        return torch.frombuffer(array("q", indices), dtype=torch.int64)

    def fetch(indices: Any) -> Any:
        needs_no_check = type(indices) is IndexArray and not subsets
        rows = from_numpy(indices) if needs_no_check else checked_rows(as_sampled(indices))
        if rows is None or dataset.tensors is not tensors:  # A hook may replace them within the epoch.
            return collate(indices)
        batch = []
        for tensor in tensors:  # A comprehension would cost a call for each batch.
            on_device = rows if is_on_cpu else accelerator_for(tensor.device).copy_to_device(rows)
            batch.append(index_select(tensor, 0, on_device))
        return batch

    return fetch


def _is_plain_tensor(tensor: object) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_contiguous() and not tensor.requires_grad and not tensor.is_quantized
