"""Turns the states that one number of ranks saved into the state with which another number goes on.

What the old ranks had accumulated in the epoch is joined and given to rank 0, since the ranks' totals are
added up again when the epoch ends. The loaders work out for themselves which samples are left.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import rng
from ..context import RunContext
from ..metrics import metric_objects
from ..metrics.stage_metrics import joined_state
from ..results import OutputStore
from .fit import FitLoop
from .pending_gradients import redistributed, shard_bounds

State = dict[str, Any]


def has_other_ranks(context: RunContext, saved: Sequence[State]) -> bool:
    """Whether the run that saved these states, one for each rank, had its ranks laid out differently."""
    communicator = context.strategy.communicator
    return (len(saved), _tensor_size(saved)) != (communicator.rank_info.world_size, communicator.tensor_size)


def layout(context: RunContext, loop: FitLoop) -> State:
    """What a rank saves about its place among the others, for a resume in which that is another."""
    tensor_size = context.strategy.communicator.tensor_size
    return {"tensor_size": tensor_size, "shard_bounds": shard_bounds(loop.optimization)}


def with_own_shards(context: RunContext, loop: FitLoop, saved: Sequence[State], own: State) -> State:
    """A rank's `own` state for as many ranks as before, which may be sharded otherwise. All must call it."""
    communicator, now = context.strategy.communicator, shard_bounds(loop.optimization)
    then = own["conditions"].get("shard_bounds", now)
    is_sharded = any(bounds for of_parameters in (*then, *now) for bounds in of_parameters)
    if not is_sharded or all(communicator.gather_objects(then == now)):
        return own
    return own | {"optimization": redistributed(loop.optimization, saved, communicator.data_parallel_size)}


def _tensor_size(saved: Sequence[State]) -> int:
    return int(saved[0]["conditions"].get("tensor_size", 1))


def state_for_new_ranks(context: RunContext, loop: FitLoop, saved: Sequence[State]) -> State:
    """This rank's state, from those of all the old ranks. All ranks must call it."""
    shards = saved[:: _tensor_size(saved)]  # Ranks that shared their data count once.
    communicator = context.strategy.communicator
    first, rank = saved[0], communicator.data_parallel_rank

    def of_all(name: str) -> list[Any]:
        return [state[name] for state in shards]

    state = first | {
        "train_metrics": joined_state(of_all("train_metrics"), is_holder=rank == 0),
        "torchmetrics": metric_objects.joined_states(of_all("torchmetrics"), is_holder=rank == 0),
        "optimization": redistributed(loop.optimization, saved, communicator.data_parallel_size),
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
