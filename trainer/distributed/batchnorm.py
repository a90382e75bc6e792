"""Batch norm over all ranks' samples: torch's `SyncBatchNorm` on a GPU, and our own forward on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .communicator import DistributedCommunicator

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def layers_to_sync(module: nn.Module, sync_batchnorm: bool) -> list[nn.Module]:
    """Return the layers whose statistics span all ranks, including the user's own `SyncBatchNorm`s."""
    layers: list[nn.Module] = []
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:
            layers.append(layer)
        elif sync_batchnorm and isinstance(layer, BATCH_NORMS[:3]):
            if type(layer).forward is not nn.BatchNorm1d.forward:
                raise TypeError(
                    f"The batch norm {name} is a {type(layer).__name__} with a forward of its own, which "
                    "cannot be synchronised. Have that class hold a batch norm, and not derive from one."
                )
            layers.append(layer)
    return layers


@contextmanager
def synchronised(layer: Any, communicator: DistributedCommunicator, device: torch.device) -> Iterator[None]:
    """Synchronise a layer in place, so that its hooks and all references to it stay, and undo that after."""
    cls = type(layer)
    if device.type != "cpu" and cls in BATCH_NORMS[:3]:
        layer.__class__, layer.process_group = nn.SyncBatchNorm, communicator.data_parallel_group
        try:
            yield
        finally:
            layer.__class__ = cls
            del layer.process_group
    elif isinstance(layer, nn.SyncBatchNorm) and (
        device.type != "cpu" or cls.forward is not nn.SyncBatchNorm.forward
    ):
        yield
    else:  # torch's layer does not run on the CPU, and cannot stand in for a subclass.
        with _forward_replaced(layer, _SyncedForward(layer, communicator)):
            yield


def without_own_samples(layer: nn.Module) -> AbstractContextManager[None]:
    """For a filler batch: let a synchronised layer join the collectives with no samples, as torch allows."""
    forward: Callable[[Tensor], Tensor] = layer.forward

    def join(batch: Tensor) -> Tensor:
        empty = batch[:0].to(torch.promote_types(batch.dtype, torch.float32))  # The statistics' type.
        return batch + forward(empty).sum().to(batch.dtype) if layer.training else forward(batch)

    return _forward_replaced(layer, join)


@contextmanager
def _forward_replaced(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    attributes = vars(layer)
    before = {"forward": attributes["forward"]} if "forward" in attributes else {}
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(before)


class _SyncedForward:
    """The `forward` of a synchronised batch norm, in ordinary operators."""

    def __init__(self, layer: Any, communicator: DistributedCommunicator | None) -> None:
        self._layer, self._communicator = layer, communicator

    def __reduce__(self) -> tuple[Any, ...]:
        return _SyncedForward, (self._layer, None)  # A copy of the model does not synchronise.

    def __call__(self, batch: Tensor) -> Tensor:
        layer = self._layer
        if self._communicator is None or not layer.training:
            return type(layer).forward(layer, batch)  # type: ignore[no-any-return]
        values = batch.to(torch.promote_types(batch.dtype, torch.float32))
        count, mean, variance = _global_moments(values, self._communicator)
        if layer.track_running_stats:
            _update_running_stats(layer, mean.detach(), (variance * count / (count - 1)).detach())
        per_channel = [-1] + [1] * (batch.ndim - 2)
        scale = torch.rsqrt(variance + layer.eps) * (1 if layer.weight is None else layer.weight)
        output = (values - mean.view(per_channel)) * scale.view(per_channel)
        return (output if layer.bias is None else output + layer.bias.view(per_channel)).to(batch.dtype)


def _global_moments(values: Tensor, communicator: DistributedCommunicator) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of each channel, over all ranks."""
    if values.numel():
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    else:
        variance = mean = values.sum([0, *range(2, values.ndim)])
    own = torch.stack([torch.full_like(mean, values.numel() // values.shape[1]), mean, variance])
    sizes, means, variances = communicator.gather_stacked(own, communicator.data_parallel_group).unbind(1)
    count = sizes.detach().sum(0)
    fractions = sizes.detach() / count
    mean = (fractions * means).sum(0)
    return count, mean, (fractions * (variances + (means - mean) ** 2)).sum(0)


def _update_running_stats(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    rate = 1 / layer.num_batches_tracked.to(mean.dtype) if layer.momentum is None else layer.momentum
    for running, latest in ((layer.running_mean, mean), (layer.running_var, variance)):
        running += (latest - running) * rate
