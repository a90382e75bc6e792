"""Runs a step's convolutions on channels-last images, for which oneDNN and cuDNN have faster kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}  # By a tensor's number of dimensions.
_CONVOLUTIONS = frozenset({torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d})
_LAYERS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def has_convolutions(module: nn.Module) -> bool:
    """Whether the module has a layer that channels-last can speed up."""
    return any(isinstance(layer, _LAYERS) for layer in module.modules())


def with_channels_last(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, with the input of each convolution converted. The layers after it keep that layout.

    The weights are not converted. That is nearly as fast, and so checkpoints, optimizers, callbacks and
    evaluation never meet another layout.
    """

    def run(*arguments: Any) -> Any:
        with _ChannelsLast():
            return step(*arguments)

    return run


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if type(first) is Tensor and (layout := _LAYOUTS.get(first.ndim)):
            if function in _CONVOLUTIONS:
                args = (first.contiguous(memory_format=layout), *args[1:])
            elif function in (Tensor.view, nn.functional.dropout) and _has_layout(first, layout):
                # `x.view(len(x), -1)` needs the usual layout, and dropout draws its mask in memory order.
                args = (first.contiguous(), *args[1:])
        return function(*args, **kwargs or {})


def _has_layout(tensor: Tensor, layout: torch.memory_format) -> bool:
    """Whether this is an activation in that layout. Other tensors may be written to through a view."""
    return tensor.grad_fn is not None and tensor.is_contiguous(memory_format=layout)
