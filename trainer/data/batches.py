"""Works out how many samples a batch has, and cuts a batch along time for truncated BPTT."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from ..utils import nested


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


@dataclass
class CountingCollate:
    """Wraps a `collate_fn` to return the batch, the number of items that it was given, and its size."""

    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> tuple[Any, int, int]:
        """Collate one batch, in a worker if there are any."""
        count = len(items) if isinstance(items, list) else 0  # `__getitems__` may return anything.
        batch = self.collate(items)
        if self.collate is default_collate or not count:
            return batch, count, count
        return batch, count, batch_size(batch, count, items)


def batch_size(batch: Any, count: int, items: Any = ()) -> int:
    """The number of samples in a batch that was collated from `count` items.

    That is `count` if the batch's shapes or lists confirm it. Otherwise `collate_fn` dropped items, or they
    were batches already, and it is the size on which the batch's tensors agree.
    """
    first = batch[0] if type(batch) in (tuple, list) and batch else batch
    if type(first) is dict and first:
        first = next(iter(first.values()))
    if type(first) is Tensor and first.ndim and first.size(0) == count:
        return count
    lengths = set(map(_samples_listed, _containers(batch))) - {None}
    leaves = nested.leaves_of(batch)
    sizes = {_first_dimension(leaf) for leaf in leaves} - {None}
    if count in sizes or count in lengths or _is_time_first(leaves, count, items):
        return count
    agreed = sizes or lengths
    return (agreed.pop() or 0) if len(agreed) == 1 else count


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


def _is_time_first(leaves: list[Any], count: int, items: Any) -> bool:
    """Whether every tensor has `count` as its second dimension, and that is not one of the items' own."""
    shapes = _shapes(leaves)
    if not shapes or any(shape[1:2] != (count,) for shape in shapes):
        return False
    first_item = next((item for item in items if item is not None), None)
    item_shapes = _shapes(nested.leaves_of(first_item))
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
