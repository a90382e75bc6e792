"""Whether two runs of one step differ only by rounding."""

import math
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from ..context import RunContext

_TIMES_THE_ROUNDING_ERROR = 10
_NEVER_ROUNDING = 0.25  # A relative difference above this fails, however sensitive the model is.


@dataclass
class StepValues:
    """The loss and the gradients of one step, on the host."""

    loss: float | None = None
    gradients: dict[str, Tensor] = field(default_factory=dict)

    def note_gradients(self, module: nn.Module) -> None:
        """Copy the gradients that the module has now, and that are not yet noted."""
        for name, parameter in module.named_parameters():
            if parameter.grad is not None and name not in self.gradients:
                self.gradients[name] = parameter.grad.detach().to("cpu", copy=True)

    def difference(self, other: Self) -> float:
        """The larger of the relative differences in the loss and in the gradients. It may be infinite."""
        if self.gradients.keys() != other.gradients.keys() or (self.loss is None) != (other.loss is None):
            return math.inf
        errors = [_norm(other.gradients[name] - own) for name, own in self.gradients.items()]
        in_gradients = math.hypot(*errors) / (math.hypot(*map(_norm, self.gradients.values())) or 1)
        in_loss = abs((other.loss or 0) - (self.loss or 0)) / max(abs(self.loss or 0), 1)
        return math.inf if math.isnan(in_gradients + in_loss) else max(in_gradients, in_loss)


def _norm(tensor: Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return float(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))


def epsilon_of(context: RunContext) -> float:
    """The relative spacing of the numbers in which the step computes."""
    precision = context.precision
    return torch.finfo(precision.autocast_type or precision.stored_type or torch.float32).eps


def tolerance(epsilon: float, rounding_error: float = 0) -> float:
    """The largest `difference` that counts as rounding.

    Rounding can switch a ReLU on or off, and in a deep network that changes the gradients by percents.
    `rounding_error` is the `difference` that `jitter` makes, which measures how sensitive this model is.
    """
    return max(math.cbrt(epsilon), min(_TIMES_THE_ROUNDING_ERROR * rounding_error, _NEVER_ROUNDING))


@torch.no_grad()
def jitter(module: nn.Module, epsilon: float) -> None:
    """Change each weight in its last digits, as other rounding might have. No global RNG is drawn from."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.layout is torch.strided:
            noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
            parameter.addcmul_(parameter, noise, value=2 * epsilon)
