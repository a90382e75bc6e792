"""Works out how many samples a batch has, and cuts a batch along time for truncated BPTT."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from ..utils import nested
from .reordering import is_reordered


def leading_size(batch: Any) -> int | None:
    """The leading dimension on which the batch's tensors agree, if they do."""
    agreed = None
    for leaf in nested.leaves_of(batch):
        # This runs for every batch, so a plain tensor is spared a call.
        size = leaf.size(0) if type(leaf) is Tensor and leaf.ndim else _first_dimension(leaf)
        if agreed is None:
            agreed = size
        elif size is not None and size != agreed:
            return None
    return agreed


def _first_dimension(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor):
        return leaf.size(0) if leaf.ndim else None  # A nested tensor has no `shape`.
    if isinstance(graphs := getattr(leaf, "num_graphs", None), int):
        return graphs
    return leaf.shape[0] if getattr(leaf, "ndim", 0) else None


class Counted(NamedTuple):
    """A batch, the number of items that it was collated from, and its number of samples."""

    batch: Any
    num_items: int
    size: int


class Reordered(Counted):
    """A batch whose rows are not in the order of its items."""


@dataclass
class CountingCollate:
    """Wraps a `collate_fn` to count each batch's items and samples."""

    collate: Callable[[Any], Any]
    items_to_check: int = 0
    """For how many more items it checks whether the batches keep their order. Doing so for all is slow."""
    reorders: bool = False

    def __call__(self, items: Any) -> Counted:
        """Collate one batch, in a worker if there are any."""
        count = len(items) if isinstance(items, list) else 0  # `__getitems__` may return anything.
        given = list(items) if self.items_to_check > 0 and count > 1 else None
        batch = self.collate(items)
        if self.collate is default_collate or not count:
            return Counted(batch, count, count)
        if given and not self.reorders:
            self.items_to_check -= min(count, 64)
            self.reorders = is_reordered(given, items, batch)
        return (Reordered if self.reorders else Counted)(batch, count, batch_size(batch, count, items))


def batch_size(batch: Any, count: int, items: Any = ()) -> int:
    """The number of samples in a batch that was collated from `count` items.

    That is `count` if the batch's shapes or lists confirm it. Otherwise `collate_fn` dropped items, and it
    is the number that are left, or they were batches already, and it is the size on which the tensors agree.
    """
    first = batch[0] if type(batch) in (tuple, list) and batch else batch
    if type(first) is dict and first:
        first = next(iter(first.values()))
    if type(first) is Tensor and first.ndim and first.size(0) == count:
        return count
    lengths = set(map(_samples_listed, _containers(batch))) - {None}
    leaves = nested.leaves_of(batch)
    sizes = {_first_dimension(leaf) for leaf in leaves} - {None}
    items = [item for item in items if item is not None] if type(items) is list else []
    kept = len(items) or count
    for size in (kept, count):
        if size in sizes or size in lengths or _is_time_first(leaves, size, items):
            return size
    if items and (found := next((size for size in _items_found(batch, items) if size < count), None)):
        return found
    agreed = sizes or lengths
    return (agreed.pop() or 0) if len(agreed) == 1 else kept


def _items_found(batch: Any, items: list[Any]) -> Iterator[int]:
    """The length of each part of a batch that plainly lists or stacks one field of the items."""
    fields = nested.leaves_of(items)
    arrays = {id(field) for field in fields if getattr(field, "ndim", 0)}
    for container in _containers(batch):
        if isinstance(container, PackedSequence):
            yield int(container.batch_sizes[0])
        elif _samples_listed(container) and all(_holds_one_item(entry, arrays) for entry in container):
            yield len(container)
    stackable = set(_shapes(fields))
    if any(isinstance(field, int | float) or getattr(field, "ndim", None) == 0 for field in fields):
        stackable.add(())
    for leaf in nested.leaves_of(batch):
        parts = [leaf] if isinstance(leaf, Tensor) else [leaf, *nested.attributes(leaf).values()]
        for shape in _shapes(parts):
            if shape[1:] in stackable:
                yield shape[0]
            elif len(shape) > 1 and shape[0] > len(items) and (shape[0], *shape[2:]) in stackable:
                yield shape[1]  # Time comes first.


def _holds_one_item(entry: Any, arrays: set[int]) -> bool:
    """Whether an entry is one of the items' own arrays, or a record of them, and not a whole column."""
    values = entry.values() if isinstance(entry, dict) else [entry]
    return any(id(value) in arrays for value in values)


def _containers(value: Any) -> Iterator[Any]:
    """Every list and tuple within a batch."""
    if isinstance(value, list | tuple):
        yield value
    if not (isinstance(value, list) and value and isinstance(value[0], int | float | str)):
        for _, child in nested.items(value):
            yield from _containers(child)


def _samples_listed(container: Any) -> int | None:
    """The length of a list that seems to hold one entry for each sample, since its entries are alike."""
    if isinstance(container, PackedSequence):
        return int(container.batch_sizes[0])
    kinds = {(type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in container}
    return len(container) if len(kinds) == 1 else None


def _is_time_first(leaves: list[Any], count: int, items: list[Any]) -> bool:
    """Whether every tensor has `count` as its second dimension, and that is not one of the items' own."""
    shapes = _shapes(leaves)
    if not shapes or any(shape[1:2] != (count,) for shape in shapes):
        return False
    item_shapes = _shapes(nested.leaves_of(items[:1]))
    shape = shapes[0]
    is_stacked = shape[1:] in item_shapes and shape[0] < count
    is_joined = any(len(own) == len(shape) and own[1:] == shape[1:] for own in item_shapes)
    return not (is_stacked or is_joined)


def _shapes(leaves: list[Any]) -> list[tuple[int, ...]]:
    arrays = [
        leaf for leaf in leaves if hasattr(type(leaf), "ndim") and not getattr(leaf, "is_nested", False)
    ]
    return [tuple(array.shape) for array in arrays if array.ndim]


def time_lengths(batch: Any, time_dim: int) -> list[int]:
    """The length along time of each tensor that truncated BPTT cuts."""
    return [leaf.shape[time_dim] for leaf in nested.leaves_of(batch) if _has_time(leaf, time_dim)]


def split_batch(batch: Any, split_size: int, time_dim: int) -> list[Any]:
    """Cut the batch's tensors of two or more dimensions into views of `split_size` time steps."""
    lengths = set(time_lengths(batch, time_dim))
    if len(lengths) != 1:
        found = ", ".join(
            f"{name} has {leaf.shape[time_dim]}"
            for name, leaf in nested.named_leaves(batch, "batch")
            if _has_time(leaf, time_dim)
        )
        raise ValueError(
            f"Truncated BPTT expected tensors of one length along dimension {time_dim}, but "
            f"{found or 'the batch has no tensor of two or more dimensions'}. Set self.tbptt_time_dim, "
            "or override tbptt_split_batch to cut this batch your own way."
        )
    length = lengths.pop()

    def split_at(start: int) -> Any:
        size = min(split_size, length - start)
        return nested.map_tensors(
            batch,
            lambda tensor: tensor.narrow(time_dim, start, size) if _has_time(tensor, time_dim) else tensor,
        )

    return [split_at(start) for start in range(0, length, split_size)]


def _has_time(leaf: Any, time_dim: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim >= max(2, time_dim + 1)
