"""Telling weights that training has spoilt from weights that hold infinities by design."""

import math
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treadle.accelerator import local_shard


class FiniteCheck:
    """Finds the parameters and buffers in which a value that was finite no longer is.

    A mask of `-inf`, or a running minimum that starts at `inf`, is healthy. So the check first notes
    which elements are not finite to begin with, and later passes over those.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        self._excused: dict[str, Tensor] = {}  # Only for the few tensors that have such elements.

    def excuse(self, module: nn.Module, only_buffers: bool = False, only_masks: bool = False) -> None:
        """Note the elements that are not finite now; with `only_masks`, those that are `-inf`."""
        tensors = dict(_floating_tensors(module, only_buffers))
        for name, tensor in tensors.items():
            if self._shapes.get(name) != tensor.shape:
                self._shapes[name] = tensor.shape
                self._excused.pop(name, None)
        for name, tensor in _suspects(tensors):
            found = (tensor == -math.inf if only_masks else ~tensor.isfinite()).cpu()
            self._excused[name] = found | self._excused.get(name, found)

    def spoilt(self, module: nn.Module) -> list[str]:
        """The names of this process's tensors that a checkpoint would hold, and that are spoilt."""
        names = []
        for name, tensor in _suspects(dict(_floating_tensors(module))):
            is_known = self._shapes.get(name) == tensor.shape
            broken = (~tensor.isfinite() if is_known else tensor.isnan()).cpu()  # A new one may be a mask.
            if is_known and name in self._excused:
                broken &= ~self._excused[name]
            if broken.any():
                names.append(name)
        if not names:
            return []
        saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        caches = {name for name, buffer in module.named_buffers() if id(buffer) not in saved}
        return [name for name in names if name not in caches]


def _floating_tensors(module: nn.Module, only_buffers: bool = False) -> Iterator[tuple[str, Tensor]]:
    parameters = () if only_buffers else module.named_parameters()
    for name, tensor in chain(parameters, module.named_buffers()):
        if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
            continue
        shard = local_shard(tensor.detach())
        # Quantized weights, as 8-bit floats or as subclasses, have no sum and are not trained.
        is_plain = tensor.requires_grad or (type(shard) is Tensor and shard.element_size() > 1)
        if is_plain and (shard.is_floating_point() or shard.is_complex()):
            yield name, shard


def _suspects(tensors: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The tensors whose sum is not finite. That is the quickest pass, but a sum can also just overflow."""
    sums = [tensor.sum() for tensor in tensors.values()]
    return [
        item
        for item, total in zip(tensors.items(), sums, strict=True)
        if not math.isfinite(abs(total.item()))
    ]
