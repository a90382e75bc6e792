"""What can be read off one batch: its size, and its splits along time."""

from typing import Any

from torch import Tensor

from .. import nested


def leading_size(batch: Any) -> int | None:
    """The leading dimension on which the batch's tensors agree, if they do."""
    sizes = {leaf.shape[0] for leaf in nested.leaves_of(batch) if getattr(leaf, "ndim", 0)}
    return sizes.pop() if len(sizes) == 1 else None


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

    def window(start: int) -> Any:
        size = min(split_size, length - start)
        return nested.map_tensors(
            batch,
            lambda tensor: tensor.narrow(time_dim, start, size) if _has_time(tensor, time_dim) else tensor,
        )

    return [window(start) for start in range(0, length, split_size)]


def _has_time(leaf: Any, time_dim: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim >= max(2, time_dim + 1)
