"""Runs a step's convolutions on channels-last images, for which oneDNN and cuDNN have faster kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..utils import nested

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}  # By a tensor's number of dimensions.
_CONVOLUTIONS = frozenset({torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d})
_LAYERS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def has_convolutions(module: nn.Module) -> bool:
    """Whether the module has a layer that channels-last can speed up."""
    return any(isinstance(layer, _LAYERS) for layer in module.modules())


def with_channels_last(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, with the input of each convolution converted. The layers after it keep that layout.

    The weights are not converted, which is nearly as fast, and the step's output is converted back. So
    checkpoints, optimizers, callbacks and evaluation do not meet another layout.
    """

    def run(*arguments: Any) -> Any:
        with _ChannelsLast():
            output = step(*arguments)
        return (
            nested.map_leaves(output, _usual) if any(map(_is_converted, nested.leaves_of(output))) else output
        )

    return run


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if function in _CONVOLUTIONS and type(first) is Tensor and first.ndim in _LAYOUTS:
            args = (first.contiguous(memory_format=_LAYOUTS[first.ndim]), *args[1:])
        elif function is nn.functional.dropout and not kwargs.get("inplace"):
            args = (_usual(first), *args[1:])  # It draws its mask in the order of the memory.
        elif function is Tensor.view and _is_converted(first):
            with suppress(RuntimeError):
                return function(*args, **kwargs)
            args = (_usual(first), *args[1:])  # `x.view(len(x), -1)` needs the usual layout.
        return function(*args, **kwargs)


def _is_converted(value: Any) -> bool:
    if type(value) is not Tensor or value.ndim not in _LAYOUTS or value.layout is not torch.strided:
        return False
    return value.is_contiguous(memory_format=_LAYOUTS[value.ndim]) and not value.is_contiguous()


def _usual(value: Any) -> Any:
    return value.contiguous() if _is_converted(value) else value
