"""Batch norm over all ranks' samples, on any device. A filler batch adds nothing to the statistics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .data_parallel import DataParallelStrategy

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def layers_to_sync(module: nn.Module, sync_batchnorm: bool) -> list[nn.Module]:
    """Return the layers to synchronise. torch's SyncBatchNorm is one, or it would count filler batches."""
    layers: list[nn.Module] = []
    for name, layer in module.named_modules():
        is_global = isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None
        if is_global or (sync_batchnorm and isinstance(layer, BATCH_NORMS[:3])):
            if type(layer).forward not in {cls.forward for cls in BATCH_NORMS}:
                raise TypeError(
                    f"The batch norm {name} is a {type(layer).__name__} with a forward of its own, which "
                    "cannot be synchronised. Have that class hold a batch norm, and not derive from one."
                )
            layers.append(layer)
    return layers


class SyncedForward:
    """Replaces the `forward` of one batch norm, so that the layer's class and state stay as they are."""

    def __init__(self, layer: Any, strategy: DataParallelStrategy | None) -> None:
        self._layer, self._strategy = layer, strategy

    def __reduce__(self) -> tuple[Any, ...]:
        return SyncedForward, (self._layer, None)  # A copy of the model does not synchronise.

    def __call__(self, batch: Tensor) -> Tensor:
        """Normalise the batch."""
        layer = self._layer
        if self._strategy is None or not layer.training:
            return type(layer).forward(layer, batch)  # type: ignore[no-any-return]
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        count, mean, variance = _global_moments(values, self._strategy)
        if layer.track_running_stats:
            _update_running_stats(layer, mean.detach(), (variance * count / (count - 1)).detach())
        per_channel = [-1] + [1] * (batch.ndim - 2)
        scale = torch.rsqrt(variance + layer.eps) * (1 if layer.weight is None else layer.weight)
        output = (values - mean.view(per_channel)) * scale.view(per_channel)
        return (output if layer.bias is None else output + layer.bias.view(per_channel)).to(batch.dtype)


def _global_moments(values: Tensor, strategy: DataParallelStrategy) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of each channel, over all ranks."""
    variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    own_count = torch.full_like(mean, 0 if strategy.is_in_filler_step else values.numel() // values.shape[1])
    own = torch.where(own_count > 0, torch.stack([own_count, mean, variance]), 0)
    sizes, means, variances = strategy.communicator.gather_stacked(own).unbind(1)
    count = sizes.detach().sum(0)
    fractions = sizes.detach() / count
    mean = (fractions * means).sum(0)
    return count, mean, (fractions * (variances + (means - mean) ** 2)).sum(0)


def _update_running_stats(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    rate = 1 / layer.num_batches_tracked.to(mean.dtype) if layer.momentum is None else layer.momentum
    for running, latest in ((layer.running_mean, mean), (layer.running_var, variance)):
        running += (latest - running) * rate
