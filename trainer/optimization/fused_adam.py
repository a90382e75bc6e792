"""Adam and AdamW through torch's fused kernel, wherever that is sure to be right.

The kernel is silently wrong unless each parameter, its gradient and its moments are dense and have the
same layout in memory. The optimizer's options, and the form of its state, stay as the user made them.
"""

from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, strided
from torch.optim import Optimizer

from ..accelerator import accelerator_for
from ..utils import torch_private

_FUSED_TYPES = (torch.float32, torch.float64)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # The strides of a sharded or quantized subclass tell nothing.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# The kernel divides even the smallest tensor among threads, which takes longer than to update it.
_MOST_FOR_ONE_THREAD = 2**14
# With these, `map` and `filter` go through the tensors without running any Python code.
_address, _stride, _gradient_of = Tensor.data_ptr, Tensor.stride, attrgetter("grad")
_is_dict = dict.__instancecheck__
_options = itemgetter("fused", "foreach", "capturable", "differentiable", "amsgrad")


class _KernelArguments(NamedTuple):
    """A parameter group's tensors and options. Holding the tensors keeps their `id` from being reused."""

    parameters: list[Tensor]
    moments: tuple[list[Tensor], ...]
    steps: list[Tensor]
    group: dict[str, Any]
    step_views: list[memoryview]  # Empty unless the steps are on the CPU.
    is_small: bool


class FusedAdam:
    """Steps one Adam or AdamW with the fused kernel, for `FastOptimizerStep`.

    Checking that the kernel suits every tensor is slow. So each step only compares a fingerprint of the
    options and tensors, and the full check runs when that has changed.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._checked: list[object] = []  # The fingerprint at the last full check.
        self._arguments: list[_KernelArguments] | None = None  # `None` while the kernel is not in use.
        self._tensors: list[Tensor] = []  # The parameters, and the state that the kernel gets.
        self._matrices: list[Tensor] = []  # Those of them that can be transposed in the same memory.

    def step(self) -> bool:
        """Update the parameters if the kernel can, and return whether it did."""
        optimizer = self._optimizer
        if self._arguments is None and not all(map(_is_candidate, optimizer.param_groups)):
            return False
        # A user's own GradScaler leaves the unscaling to an optimizer that has `fused=True`, by attributes.
        is_scaled = hasattr(optimizer, "grad_scale") or hasattr(optimizer, "found_inf")
        if is_scaled or not torch_private.is_adam_plain(optimizer):
            self.release()
            return False
        if self._fingerprint() != self._checked:
            self._check()
        if self._arguments is None:
            return False
        for parameters, moments, steps, group, step_views, is_small in self._arguments:
            arguments = parameters, moments, steps, group, step_views
            if is_small:
                torch_private.on_one_thread(torch_private.fused_adam, *arguments)
            else:
                torch_private.fused_adam(*arguments)
        return True

    def release(self) -> None:
        """Prepare for torch's own step: move the step counts to the host, where it reads them."""
        for group in self._optimizer.param_groups:
            if self._arguments is not None and not (group["fused"] or group["capturable"]):
                for state in filter(None, map(self._optimizer.state.get, group["params"])):
                    state["step"] = torch.as_tensor(state["step"], device="cpu")
        self._arguments = None
        self._checked, self._tensors, self._matrices = [], [], []

    def _check(self) -> None:
        """Decide whether the kernel suits the optimizer as it is now, and if so gather its arguments."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if all(_is_fusable(optimizer, group) for group in groups):
            self._arguments = [_kernel_arguments(optimizer, group) for group in groups if _trained(group)]
        else:
            self.release()
        self._tensors = [p for group in groups for p in _trained(group) if _is_plain(p)]
        for arguments in self._arguments or ():
            self._tensors += chain(*arguments.moments, arguments.steps)
        self._matrices = [tensor for tensor in self._tensors if tensor.ndim > 1]
        self._checked = self._fingerprint()

    def _fingerprint(self) -> list[object]:
        """Values that change when an option, a tensor or its layout does. It runs at every step."""
        marks: list[object] = []
        for group in self._optimizer.param_groups:
            beta1, beta2 = group["betas"]
            marks += id(group), _options(group), type(group["lr"]), type(beta1), type(beta2)
            marks += map(id, group["params"])
            for gradient in map(_gradient_of, group["params"]):
                marks.append(None if gradient is None else gradient.layout is strided and gradient.stride())
        states = filter(_is_dict, self._optimizer.state.values())
        marks += map(id, chain.from_iterable(map(dict.values, states)))
        marks += map(_address, self._tensors)  # Assigning to `.data` keeps a tensor's `id`.
        marks += map(_stride, self._matrices)
        return marks


def _is_candidate(group: dict[str, Any]) -> bool:
    """The quick part of the check, which spares most unsuitable optimizers the fingerprint."""
    return _allows_the_kernel(group) and all(map(_is_plain, _trained(group)))


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) in _PLAIN_TYPES and parameter.layout is strided


def _is_fusable(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    parameters = _trained(group)
    is_uniform = len({(parameter.dtype, parameter.device) for parameter in parameters}) <= 1
    if not is_uniform or len(set(parameters)) < len(parameters):
        return False
    if not (_is_candidate(group) and all(map(_suits_the_kernel, parameters))):
        return False
    states = {parameter: state for parameter in parameters if (state := optimizer.state.get(parameter))}
    names = _moments_of(group)
    return all(_has_same_layout(p, state.get(name)) for p, state in states.items() for name in names)


def _kernel_arguments(optimizer: Optimizer, group: dict[str, Any]) -> _KernelArguments:
    """Gather a group's tensors. Missing state is created, and step counts move to the parameters' device."""
    parameters, names = _trained(group), _moments_of(group)
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(step=0, **{name: torch.zeros_like(parameter) for name in names})
        state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
    moments = tuple([state[name] for state in states] if name in names else [] for name in _MOMENTS)
    steps, is_cpu = [state["step"] for state in states], parameters[0].is_cpu
    step_views = [step.detach().numpy().reshape(()).data for step in steps] if is_cpu else []
    is_small = is_cpu and max(map(Tensor.numel, parameters)) <= _MOST_FOR_ONE_THREAD
    return _KernelArguments(parameters, moments, steps, group, step_views, is_small)


def _trained(group: dict[str, Any]) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _moments_of(group: dict[str, Any]) -> tuple[str, ...]:
    return _MOMENTS if group["amsgrad"] else _MOMENTS[:2]


def _allows_the_kernel(group: dict[str, Any]) -> bool:
    """Whether the user has chosen no other implementation, and no option that needs a particular one."""
    is_chosen = group["fused"] not in (None, True) or group["foreach"] is not None
    has_tensor = any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    return not (is_chosen or has_tensor or group["capturable"] or group["differentiable"])


def _suits_the_kernel(parameter: Tensor) -> bool:
    is_supported = parameter.dtype in _FUSED_TYPES and accelerator_for(parameter.device).has_fused_adam
    return is_supported and torch_private.is_dense(parameter) and _has_same_layout(parameter, parameter.grad)


def _has_same_layout(parameter: Tensor, other: object) -> bool:
    if type(other) is not Tensor or other.layout is not strided:
        return False
    has_same_form = other.dtype == parameter.dtype and other.shape == parameter.shape
    return has_same_form and other.stride() == parameter.stride()
