"""Adam and AdamW through torch's fused kernel, wherever that is sure to be right.

The kernel is silently wrong unless each parameter, its gradient and its moments are dense and lie alike
in memory. The optimizer's options, and the form of its state, stay as the user made them.
"""

from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, strided
from torch.optim import Optimizer

from ..utils import torch_private

_FUSED_TYPES = (torch.float32, torch.float64)
_PLAIN_TYPES = (
    Tensor,
    torch.nn.Parameter,
)  # Not sharded or quantized, whose memory is not theirs to describe.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_address, _stride = Tensor.data_ptr, Tensor.stride
_options = itemgetter("fused", "foreach", "capturable", "differentiable", "amsgrad")


class _Tensors(NamedTuple):
    """A group's tensors as the kernel takes them. Holding them keeps their `id` from coming twice."""

    parameters: list[Tensor]
    moments: tuple[list[Tensor], ...]
    steps: list[Tensor]


class FusedAdam:
    """Checks an optimizer in full only when an option or a tensor has been replaced or laid out anew."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._checked: list[object] = []
        self._groups: list[_Tensors] | None = None
        self._moments: list[Tensor] = []
        self._matrices: list[Tensor] = []  # The moments that can be laid out anew in the same memory.

    def step(self) -> bool:
        """Update the parameters if the kernel can, and return whether it did."""
        optimizer = self._optimizer
        if self._groups is None and not all(map(_is_candidate, optimizer.param_groups)):
            return False
        if not torch_private.is_adam_plain(optimizer):
            self.step_aside()
            return False
        if self._fingerprint() != self._checked:
            if all(_is_fusable(optimizer, group) for group in optimizer.param_groups):
                self._groups = [_tensors_of(optimizer, group) for group in optimizer.param_groups]
                self._moments = [tensor for group in self._groups for tensor in chain(*group.moments)]
                self._matrices = [tensor for tensor in self._moments if tensor.ndim > 1]
            else:
                self.step_aside()
            self._checked = self._fingerprint()
        if self._groups is None:
            return False
        for group, (parameters, moments, steps) in zip(optimizer.param_groups, self._groups, strict=True):
            if parameters:
                torch_private.fused_adam(parameters, moments, steps, group)
        return True

    def step_aside(self) -> None:
        """Take the step counts back to the host, or torch's own step would wait for the GPU to read each."""
        for group in self._optimizer.param_groups:
            if self._groups and not (group["fused"] or group["capturable"]):
                for state in filter(None, map(self._optimizer.state.get, group["params"])):
                    state["step"] = torch.as_tensor(state["step"], device="cpu")
        self._groups, self._checked, self._moments, self._matrices = None, [], [], []

    def _fingerprint(self) -> list[object]:
        marks: list[object] = []
        for group in self._optimizer.param_groups:
            marks += _options(group), type(group["lr"]), *map(type, group["betas"])
            for parameter in group["params"]:
                gradient = parameter.grad
                layout = None if gradient is None else gradient.layout is strided and gradient.stride()
                marks += id(parameter), parameter.data_ptr(), parameter.stride(), layout
        states = [state.values() for state in self._optimizer.state.values() if isinstance(state, dict)]
        marks += map(id, chain.from_iterable(states))
        marks += map(_address, self._moments)  # Assigning to `.data` keeps a tensor's `id`.
        marks += map(_stride, self._matrices)
        return marks


def _is_candidate(group: dict[str, Any]) -> bool:
    is_plain = all(type(p) in _PLAIN_TYPES and p.layout is strided for p in _trained(group))
    return is_plain and _leaves_the_choice(group)


def _is_fusable(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    parameters = _trained(group)
    is_uniform = len({(parameter.dtype, parameter.device) for parameter in parameters}) <= 1
    if not is_uniform or len(set(parameters)) < len(parameters):
        return False
    if not (_is_candidate(group) and all(map(_suits_the_kernel, parameters))):
        return False
    states = {parameter: state for parameter in parameters if (state := optimizer.state.get(parameter))}
    return all(_lies_like(p, state.get(name)) for p, state in states.items() for name in _moments_of(group))


def _tensors_of(optimizer: Optimizer, group: dict[str, Any]) -> _Tensors:
    """The group's tensors, with any state that is missing begun, and the step counts beside the rest."""
    parameters, names = _trained(group), _moments_of(group)
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(step=0, **{name: torch.zeros_like(parameter) for name in names})
        state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
    moments = tuple([state[name] for state in states] if name in names else [] for name in _MOMENTS)
    return _Tensors(parameters, moments, [state["step"] for state in states])


def _trained(group: dict[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _moments_of(group: dict[str, Any]) -> tuple[str, ...]:
    return _MOMENTS if group["amsgrad"] else _MOMENTS[:2]


def _leaves_the_choice(group: dict[str, Any]) -> bool:
    is_chosen = group["fused"] is not None or group["foreach"] is not None
    has_tensor = any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    return not (is_chosen or has_tensor or group["capturable"] or group["differentiable"])


def _suits_the_kernel(parameter: Tensor) -> bool:
    is_supported = parameter.dtype in _FUSED_TYPES and parameter.device.type in ("cpu", "cuda")
    return is_supported and torch_private.is_dense(parameter) and _lies_like(parameter, parameter.grad)


def _lies_like(parameter: Tensor, other: object) -> bool:
    if type(other) is not Tensor or other.layout is not strided:
        return False
    has_same_form = other.dtype == parameter.dtype and other.shape == parameter.shape
    return has_same_form and other.stride() == parameter.stride()
