"""Truncated backpropagation through time: splitting a batch along time, and carrying `hiddens` across."""

from typing import Any

from torch import Tensor

from ..core.module import Module
from ..data.batches import time_lengths
from ..settings import check_count
from ..state import Stage
from ..utils import nested
from ..utils.messages import describe, warn

Split = tuple[Any, int, float]
"""A split, its length in time (0 if the batch is not split), and the batch's length divided by that."""


def cut(module: Module, batch: Any) -> list[Split]:
    """Split a batch along time with the module's `tbptt_split_batch`, and measure each split."""
    steps = module.truncated_bptt_steps
    check_count("truncated_bptt_steps", steps, 1)
    assert steps is not None
    splits = list(module.tbptt_split_batch(batch, steps))
    if not splits:
        raise ValueError("tbptt_split_batch returned no splits. A batch must have at least one time step.")
    ids_in_batch = set(map(id, nested.leaves_of(batch)))
    lengths = []
    for split in splits:
        # What was passed on whole, such as labels, says nothing about the split's length.
        cut_leaves = [leaf for leaf in nested.leaves_of(split) if id(leaf) not in ids_in_batch]
        found = time_lengths(cut_leaves, module.tbptt_time_dim) or time_lengths(split, module.tbptt_time_dim)
        lengths.append(max(1, found[0]) if found else steps)
    total = sum(lengths)
    return [(split, length, total / length) for split, length in zip(splits, lengths, strict=True)]


def size_across_time(batch: Any) -> int | None:
    """The number of samples in a batch whose first dimension is time, if its tensors agree."""
    sizes = set(time_lengths(batch, 1))
    return sizes.pop() if len(sizes) == 1 else None


def _detach(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    attributes = nested.leaves_of(getattr(leaf, "__dict__", {}))
    if any(isinstance(value, Tensor) and value.grad_fn for value in attributes):
        raise TypeError(
            f"hiddens holds {describe(leaf)}, whose tensors Treadle cannot detach. Detach them yourself, or "
            "carry them in tuples, lists, mappings or dataclasses."
        )
    return leaf


def take_hiddens(output: Any, stage: Stage, is_split: bool) -> tuple[Any, Any]:
    """Separate a step's output from its `hiddens`, which are detached for the next split."""
    hiddens = nested.map_leaves(nested.field(output, "hiddens"), _detach)
    if type(output) is dict and "hiddens" in output:
        return {key: value for key, value in output.items() if key != "hiddens"}, hiddens
    if hiddens is not None:
        return nested.replace(output, {"hiddens": None}), hiddens
    if is_split and output is not None and "hiddens" not in dict(nested.items(output)):
        warn(f'{stage.step_name} takes hiddens but returned no "hiddens", so every split starts from None.')
    return output, None
