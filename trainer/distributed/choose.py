"""From the Trainer's hardware arguments to a strategy."""

import torch

from ..notices import did_you_mean
from .strategy import Strategy

Devices = int | str | list[int]
_ACCELERATORS = ("auto", "cpu", "cuda", "gpu")


def choose_strategy(
    accelerator: str, strategy: str, devices: Devices, num_nodes: int, sync_batchnorm: bool
) -> Strategy:
    """The strategy for these arguments. Nothing is started yet."""
    if accelerator not in _ACCELERATORS:
        raise ValueError(
            f"accelerator expected one of {list(_ACCELERATORS)}, received {accelerator!r}."
            f"{did_you_mean(str(accelerator), _ACCELERATORS)}"
        )
    if accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise ValueError(
            f'accelerator={accelerator!r}, but torch sees no GPU. Use accelerator="auto" or "cpu".'
        )
    if strategy != "auto" or devices not in (1, "auto", [0]) or num_nodes != 1:
        raise ValueError("Treadle runs one process on one device. Leave strategy, devices and num_nodes out.")
    on_gpu = accelerator != "cpu" and torch.cuda.is_available()
    return Strategy(torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
