"""Runs a module on its example input without changing the training that follows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from treadle import rng
from treadle.utils.nested import map_tensors

if TYPE_CHECKING:
    from treadle.core.module import Module


def has_lazy_layers(module: Module) -> bool:
    """Whether a forward pass would initialise weights, which must be left to the first training step."""
    return any(map(is_lazy, chain(module.parameters(), module.buffers())))


@contextmanager
def example_forward(module: Module, example: Any) -> Iterator[Any]:
    """Yield the example as a step would receive it, for a forward pass that leaves no trace.

    On exit the modules' modes, the buffers and the RNG state are restored.
    """
    modes = [(layer, layer.training) for layer in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with rng.preserved(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            module.eval()
            yield _transferred(module, example)
        except Exception as error:
            error.add_note(
                "This was a forward pass on `example_input_array`. Correct that, or set it to None."
            )
            raise
        finally:
            for layer, training in modes:
                layer.training = training
            for buffer, saved in buffers:
                buffer.copy_(saved)


def _transferred(module: Module, example: Any) -> Any:
    example = map_tensors(example, lambda t: t.to(module.dtype) if t.is_floating_point() else t)
    example = module.on_before_batch_transfer(example, 0)
    example = module.transfer_batch_to_device(example, module.device, 0)
    return module.on_after_batch_transfer(example, 0)
