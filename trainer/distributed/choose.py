"""Checks the Trainer's hardware arguments, and builds the strategy and the communicator for them."""

from ..utils.messages import describe, did_you_mean
from .communicator import Communicator, DistributedCommunicator
from .ddp import DDPStrategy
from .placement import START_METHODS, Devices, place_rank
from .strategy import Strategy

_STRATEGIES = ("auto", "ddp", "fsdp", "fsdp_sharded")
_ALIASES = {  # `placement.py` tells them apart by how they start their ranks.
    f"{name}{suffix}": "ddp"
    for name in ("ddp", *START_METHODS)
    for suffix in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
}
_ADVICE = {  # For Lightning's other strategies, by how their names begin.
    "ddp_": 'Use strategy="ddp", "ddp_fork" or "ddp_spawn"',
    "dp": 'Use strategy="ddp"',
    "deepspeed": 'Use strategy="fsdp", which shards parameters, gradients and optimizer state',
    "fsdp_cpu": 'Use strategy="fsdp", which keeps its shards on the accelerator',
    "single_": "Use devices=1",
}


def choose_strategy(
    accelerator: str, strategy: str, devices: Devices, num_nodes: int, sync_batchnorm: bool
) -> Strategy:
    """Return the strategy for these arguments. No process is started until it connects."""
    name = _strategy_name(strategy)
    placement = place_rank(accelerator, devices, num_nodes, name == "auto", str(strategy))
    device = placement.device
    if placement.backend is None:
        chosen = Strategy()
        chosen.attach(device, Communicator(), sync_batchnorm)
        return chosen
    communicator = DistributedCommunicator(placement.rank_info, device, placement.backend)
    if name.startswith("fsdp"):
        from .fsdp import FSDPStrategy  # torch's FSDP is slow to import.

        chosen = FSDPStrategy(saves_shards=name == "fsdp_sharded")
    else:
        chosen = DDPStrategy()
    chosen.attach(device, communicator, sync_batchnorm)
    return chosen


def _strategy_name(strategy: object) -> str:
    name = _ALIASES.get(str(strategy), str(strategy))
    if name in _STRATEGIES:
        return name
    hint = did_you_mean(name, [*_STRATEGIES, *_ALIASES] if "unused" in name else _STRATEGIES)
    advice = next((f" {text}." for start, text in _ADVICE.items() if name.startswith(start)), hint)
    raise ValueError(f"strategy expected one of {list(_STRATEGIES)}, received {describe(strategy)}.{advice}")
