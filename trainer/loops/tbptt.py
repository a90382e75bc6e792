"""Truncated backpropagation through time: a batch's splits, and the state that crosses them."""

from typing import Any

from torch import Tensor

from ..core.module import Module
from ..data.batches import time_lengths
from ..settings import check_count
from ..state import Stage
from ..utils import nested
from ..utils.messages import describe, warn

# A part of a batch, its length in time (0 if the batch is whole), and how many like it would make the batch.
Split = tuple[Any, int, float]


def cut(module: Module, batch: Any) -> list[Split]:
    """The batch's splits, as the module cuts them."""
    steps = module.truncated_bptt_steps
    check_count("truncated_bptt_steps", steps, 1)
    assert steps is not None
    parts = list(module.tbptt_split_batch(batch, steps))
    if not parts:
        raise ValueError("tbptt_split_batch returned no splits. A batch must have at least one time step.")
    uncut = set(map(id, nested.leaves_of(batch)))
    pieces = ([leaf for leaf in nested.leaves_of(part) if id(leaf) not in uncut] for part in parts)
    dim = module.tbptt_time_dim
    found = (
        time_lengths(piece, dim) or time_lengths(part, dim) for piece, part in zip(pieces, parts, strict=True)
    )
    lengths = [max(1, of_part[0]) if of_part else steps for of_part in found]
    whole = sum(lengths)
    return [(part, length, whole / length) for part, length in zip(parts, lengths, strict=True)]


def size_across_time(batch: Any) -> int | None:
    """The number of samples in a batch whose first dimension is time, if its tensors agree."""
    sizes = set(time_lengths(batch, 1))
    return sizes.pop() if len(sizes) == 1 else None


def _detach(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if any(
        isinstance(part, Tensor) and part.grad_fn for part in nested.leaves_of(getattr(leaf, "__dict__", {}))
    ):
        raise TypeError(
            f"hiddens holds {describe(leaf)}, whose tensors Treadle cannot detach. Detach them yourself, or "
            "carry them in tuples, lists, mappings or dataclasses."
        )
    return leaf


def take_hiddens(output: Any, stage: Stage, is_split: bool) -> tuple[Any, Any]:
    """The output without its `hiddens`, and those, detached."""
    hiddens = nested.map_leaves(nested.field(output, "hiddens"), _detach)
    if type(output) is dict and "hiddens" in output:
        return {key: value for key, value in output.items() if key != "hiddens"}, hiddens
    if hiddens is not None:
        return nested.replace(output, {"hiddens": None}), hiddens
    if is_split and output is not None and "hiddens" not in dict(nested.items(output)):
        warn(f'{stage.step_name} takes hiddens but returned no "hiddens", so every split starts from None.')
    return output, None
