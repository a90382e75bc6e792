"""How FSDP shards a model that has not sharded itself: which modules are units, and in which precision."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx

from ..accelerator import cast_floats
from ..utils import nested

ModulePolicy = list[type[nn.Module]] | set[type[nn.Module]] | Callable[[nn.Module], bool]
"""Picks modules by their classes, or by a function that is asked about each one."""

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_HALF_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ShardingPlan:
    """The options of `FSDPStrategy` that are fixed once a model is sharded."""

    auto_wrap_policy: ModulePolicy | None = None
    reshard_after_forward: bool = True
    mixed_precision: MixedPrecisionPolicy | None = None

    def apply(self, module: nn.Module, mesh: DeviceMesh) -> None:
        """Shard each block, and each large layer outside of blocks, so that a step can call any layer."""
        policy = self.mixed_precision or MixedPrecisionPolicy()
        whole = _whole_parameters(module, keeps_norms=policy.param_dtype in _HALF_TYPES)
        if self.auto_wrap_policy is None:
            blocks = list(_default_blocks(module))
        else:
            blocks = picked_modules(module, self.auto_wrap_policy, "auto_wrap_policy")
        units: list[Any] = [
            unit for unit in _units(module, blocks) if not whole.issuperset(unit.parameters())
        ]
        for unit in units:
            own_policy = policy
            stored_type = next(unit.parameters()).dtype
            if policy.param_dtype in _HALF_TYPES and policy.param_dtype != stored_type:
                _always_autocast(unit, mesh.device_type, policy.param_dtype, stored_type)
                if isinstance(unit, nn.Embedding):  # Autocast would not lower the precision of its output.
                    own_policy = replace(policy, output_dtype=policy.output_dtype or stored_type)
            unit.register_forward_hook(_copy_output)
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=self.reshard_after_forward,
                mp_policy=own_policy,
                ignored_params=whole,
            )
        share_comm_ctx(units)  # Otherwise each holds its whole gradient until the backward pass ends.


def check_policy(name: str, policy: object) -> None:
    """Raise unless `policy` is a `ModulePolicy` or `None`."""
    if isinstance(policy, Collection):
        is_valid = all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in policy)
    else:
        is_valid = policy is None or (callable(policy) and not isinstance(policy, type))
    if not is_valid:
        raise ValueError(
            f"{name} expected a set of module classes, such as {{Block}}, or a function that takes a module "
            f"and returns a bool, received {policy!r}."
        )


def picked_modules(module: nn.Module, policy: ModulePolicy, name: str) -> list[nn.Module]:
    """The submodules that `policy` picks. It is an error if there are none."""
    _, *submodules = module.modules()
    picked = [one for one in submodules if (policy(one) if callable(policy) else isinstance(one, (*policy,)))]
    if not picked:
        raise ValueError(
            f"{name}={policy!r} matches no submodule of {type(module).__name__}. Name the class of the "
            "model's blocks, or leave it out."
        )
    return picked


def _default_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """A block is a container's member that is not itself a stack of blocks."""
    for child in module.children():
        holds_list = any(isinstance(layer, nn.ModuleList) for layer in child.modules())
        is_stack = isinstance(child, _CONTAINERS) or holds_list
        has_forward = type(child).forward is not nn.Module.forward
        if isinstance(module, _CONTAINERS) and has_forward and not is_stack:
            yield child
        else:
            yield from _default_blocks(child)


def _units(module: nn.Module, blocks: list[nn.Module], is_in_unit: bool = False) -> Iterator[nn.Module]:
    """Yield the blocks and the large layers outside of them. `fully_shard` needs inner units first."""
    for child in module.children():
        is_unit = child in blocks or (type(child) in _LAYERS and not is_in_unit)
        yield from _units(child, blocks, is_in_unit or is_unit)
        if is_unit:
            yield child


def _whole_parameters(module: nn.Module, keeps_norms: bool) -> set[nn.Parameter]:
    """The parameters that FSDP cannot shard, and with `keeps_norms` those that need full precision."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    whole = {p for p, count in uses.items() if count > 1 or not p.ndim or not p.is_contiguous()}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            is_gain = parameter.ndim == 1 and not isinstance(layer, _LAYERS)
            is_norm = is_gain or isinstance(layer, nn.LayerNorm | nn.RMSNorm)
            if getattr(layer, "sparse", None) is True or (keeps_norms and is_norm):
                whole.add(parameter)
    return whole


def _always_autocast(unit: Any, device_type: str, dtype: torch.dtype, stored_type: torch.dtype) -> None:
    """Let a unit whose gathered weights are in `dtype` also be called outside of autocast, as in a hook."""
    forward = unit.forward

    @wraps(forward)
    def in_autocast(*args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled(device_type):
            return forward(*args, **kwargs)
        with torch.autocast(device_type, dtype):
            return cast_floats(forward(*args, **kwargs), stored_type)

    unit.forward = in_autocast


def _copy_output(module: nn.Module, inputs: object, output: Any) -> Any:
    """Clone the output. FSDP puts a backward hook on it, which changing a view in place would drop."""
    return nested.map_tensors(output, lambda tensor: tensor.clone() if tensor.requires_grad else tensor)
