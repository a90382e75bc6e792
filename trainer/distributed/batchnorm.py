"""Batch norm over all processes' samples, on any device. A filler batch adds nothing to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .lockstep import gather_stacked

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def layers_to_synchronise(module: nn.Module, all_of_them: bool) -> list[nn.Module]:
    """torch's SyncBatchNorm is always among them, since it would count a filler."""
    layers: list[nn.Module] = []
    for name, layer in module.named_modules():
        is_global = isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None
        if is_global or (all_of_them and isinstance(layer, BATCH_NORMS[:3])):
            if type(layer).forward not in {cls.forward for cls in BATCH_NORMS}:
                raise TypeError(
                    f"The batch norm {name} is a {type(layer).__name__} with a forward of its own, which "
                    "cannot be synchronised. Have that class hold a batch norm, and not derive from one."
                )
            layers.append(layer)
    return layers


class SyncedForward:
    """Stands in for a layer's `forward`, so that its class and its state stay as they are.

    `before_sync` is called before each collective, and returns whether this process's samples count.
    """

    def __init__(self, layer: Any, before_sync: Callable[[], bool] | None) -> None:
        self._layer, self._before_sync = layer, before_sync

    def __reduce__(self) -> tuple[Any, ...]:
        return SyncedForward, (self._layer, None)  # A copy of the model is on its own.

    def __call__(self, batch: Tensor) -> Tensor:
        """Normalise the batch."""
        layer = self._layer
        if self._before_sync is None or not layer.training:
            return type(layer).forward(layer, batch)  # type: ignore[no-any-return]
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        count, mean, variance = _joint_moments(values, self._before_sync())
        if layer.track_running_stats:
            _track(layer, mean.detach(), (variance * count / (count - 1)).detach())
        per_channel = [-1] + [1] * (batch.ndim - 2)
        scale = torch.rsqrt(variance + layer.eps) * (1 if layer.weight is None else layer.weight)
        output = (values - mean.view(per_channel)) * scale.view(per_channel)
        return (output if layer.bias is None else output + layer.bias.view(per_channel)).to(batch.dtype)


def _joint_moments(values: Tensor, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of each channel."""
    variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    own_count = torch.full_like(mean, counts * values.numel() // values.shape[1])
    own = torch.where(own_count > 0, torch.stack([own_count, mean, variance]), 0)
    sizes, means, variances = gather_stacked(own).unbind(1)
    count = sizes.detach().sum(0)
    shares = sizes.detach() / count
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)


def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    rate = 1 / layer.num_batches_tracked.to(mean.dtype) if layer.momentum is None else layer.momentum
    for running, latest in ((layer.running_mean, mean), (layer.running_var, variance)):
        running += (latest - running) * rate
