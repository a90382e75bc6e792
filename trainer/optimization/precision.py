"""The floating-point types in which a model is kept and run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..accelerator import accelerator_for, cast_floats
from ..utils.messages import did_you_mean
from ..utils.torch_private import convert_tensors, found_overflow

# The type of the weights and inputs, and the type that autocast computes in.
_TYPES: dict[str, tuple[torch.dtype | None, torch.dtype | None]] = {
    "32-true": (None, None),
    "64-true": (torch.float64, None),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "bf16-mixed": (None, torch.bfloat16),
    "16-mixed": (None, torch.float16),
}
_CONVERSIONS = {torch.float64: "double", torch.bfloat16: "bfloat16", torch.float16: "half"}
_SHORT_NAMES = {"None": "32-true", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class Precision:
    """Carries out `Trainer(precision=)`: converts the model and batches, or autocasts and scales the loss."""

    def __init__(self, name: int | str | None, device: torch.device) -> None:
        self.name = _SHORT_NAMES.get(str(name), str(name))
        if self.name not in _TYPES:
            raise ValueError(
                f"precision expected one of {list(_TYPES)}, received "
                f"{name!r}.{did_you_mean(self.name, _TYPES)}"
            )
        self.stored_type, self.autocast_type = _TYPES[self.name]
        # torch's loss scaler divides in float64, except on mps.
        needs_float64 = self.name == "64-true" or (self.name == "16-mixed" and device.type != "mps")
        if needs_float64 and accelerator_for(device).widest_float is not torch.float64:
            raise ValueError(
                f'precision="{self.name}" needs float64, which {device} does not have. Use "32-true" or '
                '"bf16-mixed", or accelerator="cpu".'
            )
        self._device_type = device.type
        self.scaler = torch.amp.GradScaler(device.type) if self.autocast_type is torch.float16 else None

    def convert_module(self, module: nn.Module) -> None:
        """Convert the real floating-point weights and buffers, for a "true" precision.

        Complex ones stay as they are. The states of torchmetrics objects get at least 32 bits, since a
        16-bit sum soon stops growing.
        """
        if self.stored_type is None:
            return
        at_least = torch.promote_types(self.stored_type, torch.float32)

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            is_real = tensor.is_floating_point()
            return tensor.to(torch.promote_types(tensor.dtype, at_least)) if is_real else tensor

        metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        for submodule in module.modules():
            if isinstance(submodule, metric_class):
                convert_tensors(submodule, widen)
        # Unlike `module.to(dtype)`, these methods skip complex tensors and metrics' states.
        getattr(module, _CONVERSIONS[self.stored_type])()

    def convert_batch(self, batch: Any) -> Any:
        """Convert the batch's floating-point tensors, for a "true" precision."""
        return cast_floats(batch, self.stored_type)

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `step` in this precision."""
        if self.stored_type is None and self.autocast_type is None:
            return step

        def in_precision(*arguments: Any) -> Any:
            with self._forward():
                return step(*arguments)

        return in_precision

    def _forward(self) -> AbstractContextManager[Any]:
        if self.autocast_type is None:
            return self.default_type()
        # Autocast's cache would go on serving a weight's old cast after the step has changed the weight.
        return torch.autocast(self._device_type, self.autocast_type, cache_enabled=False)

    @contextmanager
    def default_type(self) -> Iterator[None]:
        """Make the weights' type torch's default, so that new tensors have it."""
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.stored_type or before)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def outside_forward(self) -> AbstractContextManager[Any]:
        """Suspend autocast, for a backward pass or an update that is called from within a step."""
        if self.autocast_type is None:
            return nullcontext()
        return torch.autocast(self._device_type, enabled=False)

    def unscale(self, optimizer: Optimizer) -> bool:
        """Undo the loss scale in the optimizer's gradients, and return whether they overflowed."""
        assert self.scaler is not None
        self.scaler.unscale_(optimizer)
        return found_overflow(self.scaler, optimizer)
