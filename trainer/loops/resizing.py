"""Turns the states that one number of ranks saved into the state with which another number goes on.

What the old ranks had accumulated in the epoch is joined and given to rank 0, since the ranks' totals are
added up again when the epoch ends. The loaders work out for themselves which samples are left.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import rng
from ..accelerator import local_shard
from ..context import RunContext
from ..metrics import metric_objects
from ..metrics.stage_metrics import joined_state
from ..results import OutputStore
from ..utils.messages import notice
from .fit import FitLoop

State = dict[str, Any]


def has_other_ranks(context: RunContext, saved: Sequence[State]) -> bool:
    """Whether the run that saved these states, one for each rank, had its ranks laid out differently."""
    communicator = context.strategy.communicator
    return (len(saved), _tensor_size(saved)) != (communicator.rank_info.world_size, communicator.tensor_size)


def _tensor_size(saved: Sequence[State]) -> int:
    return int(saved[0]["conditions"].get("tensor_size", 1))


def state_for_new_ranks(context: RunContext, loop: FitLoop, saved: Sequence[State]) -> State:
    """This rank's state, from those of all the old ranks. All ranks must call it."""
    shards = saved[:: _tensor_size(saved)]  # Ranks that shared their data count once.
    first, rank = saved[0], context.strategy.communicator.data_parallel_rank

    def of_all(name: str) -> list[Any]:
        return [state[name] for state in shards]

    state = first | {
        "train_metrics": joined_state(of_all("train_metrics"), is_holder=rank == 0),
        "torchmetrics": metric_objects.joined_states(of_all("torchmetrics"), is_holder=rank == 0),
        "optimization": _optimization(context, loop, of_all("optimization")),
        "train_data": loop.train_loaders.state_for_new_ranks(of_all("train_data")),
        # The loaders draw their epochs again, from their generators' states at the start.
        "rng_and_flags": first["rng_and_flags"] | {"rng": _rng_for(first["rng_and_flags"]["rng"], rank)},
    }
    if first["fit_state"]["has_batches_left"]:
        state["rng_and_flags"]["generators"] = {}
    if first["epoch"]:
        state["epoch"] = _epoch(context, of_all("epoch"))
    for name in ("last_validation", "last_epoch"):
        if first[name]:
            state[name] = first[name] | {"epoch": _epoch(context, [one["epoch"] for one in of_all(name)])}
    if first["val_data"] and loop.validation is not None:
        state["val_data"] = loop.validation.loaders.state_for_new_ranks(of_all("val_data"))
    if first["validation"]:
        state["validation"] = _validation(context, of_all("validation"))
    return state


def _rng_for(saved: rng.RNGState, rank: int) -> rng.RNGState:
    """Rank 0 keeps its RNG state, and every other derives its own from that."""
    with rng.preserved():
        rng.restore(saved)
        rng.seed_per_rank(rank)
        return rng.capture()


def _validation(context: RunContext, old: list[State]) -> State:
    rank = context.strategy.communicator.data_parallel_rank
    return old[0] | {
        "epoch": _epoch(context, [state["epoch"] for state in old]),
        "stage_metrics": joined_state([state["stage_metrics"] for state in old], is_holder=rank == 0),
        "torchmetrics": metric_objects.joined_states([state["torchmetrics"] for state in old], rank == 0),
        "rng": _rng_for(old[0]["rng"], rank),
    }


def _epoch(context: RunContext, old: list[State]) -> State:
    """The epoch's outputs so far. `hiddens` are dropped, since they belong to the old ranks' sequences."""
    settings = context.settings.outputs
    outputs = OutputStore(settings.output_memory, settings.keep_outputs is not False, torch.device("cpu"))
    if context.strategy.communicator.data_parallel_rank == 0:
        for state in old:
            outputs.load_state_dict(state["outputs"])
        outputs.sort()
    return old[0] | {"outputs": outputs.state_dict(), "hiddens": {}}


def _optimization(context: RunContext, loop: FitLoop, old: list[State]) -> State:
    """Give every rank an equal share of the gradients that the old ranks had accumulated."""
    state = old[0] | {"comm_hook": None}
    if "windows" not in state:  # In manual optimization all ranks hold the mean already.
        return state
    size, windows = context.strategy.communicator.data_parallel_size, []
    for index in range(len(state["windows"])):
        begun = [window for one in old if (window := one["windows"][index])]
        windows.append(_share_of_window(begun, size) if begun else None)
    is_sharded = any(local_shard(parameter) is not parameter for parameter in context.module.parameters())
    if any(windows) and is_sharded:
        notice("The gradients of the unfinished accumulation window are sharded, and cannot be kept.")
        windows = [None] * len(windows)
    return state | {"windows": windows}


def _share_of_window(windows: list[State], size: int) -> State:
    """A window's gradients hold the sum of weight * gradient over its batches, divided by its unit."""
    unit = float(windows[0]["unit"])
    factors = [float(window["unit"]) / unit / size for window in windows]
    gradients: list[Tensor | None] = []
    for of_ranks in zip(*(window["gradients"] for window in windows), strict=True):
        parts = [part * factor for part, factor in zip(of_ranks, factors, strict=True) if part is not None]
        gradients.append(sum(parts[1:], parts[0]) if parts else None)
    return {"unit": unit, "total": sum(window["total"] for window in windows) / size, "gradients": gradients}
