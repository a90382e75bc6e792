"""Hands the gradients of an unfinished update over to ranks that are arranged differently.

Each rank saves its own gradients, and of a sharded parameter only its shard. With another number of ranks,
strategy or mesh, they are joined into whole gradients, of which each new rank takes its part.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..optimization.automatic import AutomaticOptimization
from ..optimization.base import Optimization
from ..optimization.wrappers import parameters_of
from ..utils.messages import notice

State = dict[str, Any]
Bounds = list[tuple[int, int]] | None
"""Where a shard starts and ends along each dimension of its parameter. `None` if that is not sharded."""


class _OfRank(NamedTuple):
    """One old rank's gradients for a list of parameters, and what to multiply them by."""

    gradients: list[Tensor | None]
    bounds: list[Bounds]
    factor: float


def shard_bounds(optimization: Optimization) -> list[list[Bounds]]:
    """This rank's part of each parameter, arranged as the gradients in the optimization's state are."""
    return [list(map(_bounds, parameters)) for parameters in _parameter_lists(optimization)]


def redistributed(optimization: Optimization, saved: Sequence[State], num_data_ranks: int) -> State:
    """This rank's state of the optimization, from each old rank's whole state.

    Args:
        num_data_ranks: The number of data-parallel ranks that there now are.
    """
    state: State = saved[0]["optimization"] | {"comm_hook": None}
    lists = _parameter_lists(optimization)
    if "windows" not in state:  # In manual optimization the ranks have averaged them already.
        old = [_of_rank(one, 0, one["optimization"]["gradients"], 1) for one in saved]
        return state | {"gradients": _own_part_of_mean(lists[0], old) or []}
    share = 1 / saved[0]["conditions"].get("tensor_size", 1) / num_data_ranks
    indexed = zip(range(len(state["windows"])), lists, strict=False)
    return state | {"windows": [_window(saved, index, parameters, share) for index, parameters in indexed]}


def _window(saved: Sequence[State], index: int, parameters: list[Tensor], share: float) -> State | None:
    """`share` of the old ranks' sum. Each holds the sum of weight * gradient, divided by its own unit."""
    windows = [one["optimization"]["windows"][index] for one in saved]
    if not any(windows):
        return None
    unit = float(next(filter(None, windows))["unit"])
    empty = {"unit": unit, "total": 0, "gradients": [None] * len(parameters)}
    windows = [window or empty for window in windows]
    old = [
        _of_rank(one, index, window["gradients"], float(window["unit"]) / unit * len(saved) * share)
        for one, window in zip(saved, windows, strict=True)
    ]
    if (gradients := _own_part_of_mean(parameters, old)) is None:
        return None
    return {"unit": unit, "total": sum(one["total"] for one in windows) * share, "gradients": gradients}


def _of_rank(saved: State, index: int, gradients: list[Tensor | None], factor: float) -> _OfRank:
    bounds = saved["conditions"].get("shard_bounds")  # Format 1 lacks them, so its shards will not fit.
    return _OfRank(gradients, bounds[index] if bounds else [None] * len(gradients), factor)


def _own_part_of_mean(parameters: list[Tensor], old: list[_OfRank]) -> list[Tensor | None] | None:
    """Average each element over the ranks that held it. Return `None` if the gradients do not fit."""
    if not all(_fits(rank, parameters) for rank in old):
        notice("The gradients of the unfinished update do not fit this run's parameters, and are dropped.")
        return None
    gradients: list[Tensor | None] = []
    for at, parameter in enumerate(parameters):
        all_bounds, mean = [rank.bounds[at] for rank in old], None
        for rank, bounds in zip(old, all_bounds, strict=True):
            if (gradient := rank.gradients[at]) is None:
                continue
            part = gradient.cpu() * (rank.factor / all_bounds.count(bounds))
            if bounds is None:
                mean = part if mean is None else mean + part
            else:
                mean = torch.zeros(parameter.shape, dtype=part.dtype) if mean is None else mean
                mean[_slices(bounds)] += part
        own = _bounds(parameter)
        gradients.append(mean if mean is None or own is None else mean[_slices(own)].clone())
    return gradients


def _fits(rank: _OfRank, parameters: list[Tensor]) -> bool:
    if len(rank.gradients) != len(parameters):
        return False
    return all(
        gradient is None or (gradient.shape == one.shape if bounds is None else _is_within(bounds, one))
        for gradient, bounds, one in zip(rank.gradients, rank.bounds, parameters, strict=True)
    )


def _is_within(bounds: list[tuple[int, int]], parameter: Tensor) -> bool:
    sizes = zip(bounds, parameter.shape, strict=False)
    return len(bounds) == parameter.ndim and all(stop <= size for (_, stop), size in sizes)


def _slices(bounds: list[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in bounds)


def _bounds(parameter: Any) -> Bounds:
    if not hasattr(parameter, "__create_chunk_list__"):  # How torch's checkpoints ask a DTensor for this.
        return None
    [chunk] = parameter.__create_chunk_list__()
    return [(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]


def _parameter_lists(optimization: Optimization) -> list[list[Tensor]]:
    if isinstance(optimization, AutomaticOptimization):
        return [window.parameters() for window in optimization.windows]
    return [[one for step in optimization.optimizer_steps for one in parameters_of(step.optimizer)]]
