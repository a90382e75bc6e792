"""Fully sharded data parallelism, on torch's `fully_shard`. What is not sharded is treated as under DDP."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, share_comm_ctx
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..utils import nested
from .data_parallel import DataParallelStrategy
from .gradients import GradientAverager

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


class FSDPStrategy(DataParallelStrategy):
    """Each rank holds a shard of the parameters, of their gradients and of the optimizers' state."""

    def __init__(self, *, saves_shards: bool = False) -> None:
        self.saves_shards = saves_shards
        self._parameters: list[Tensor] = []

    @cached_property
    def device_mesh(self) -> DeviceMesh:  # type: ignore[override]
        """A one-dimensional DeviceMesh over all ranks."""
        self.communicator.process_groups()  # This makes the default group, if there is none yet.
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, self.root_device.type)

    # The model and its state.

    def set_up_model(self, module: nn.Module) -> None:
        """Shard the model, unless `configure_model` has done so."""
        super().set_up_model(module)
        self.backward_has_collectives = self.world_size > 1
        self._parameters = list(module.parameters())
        self.cleanup.callback(self._parameters.clear)
        self.cleanup.callback(register_optimizer_step_pre_hook(_disable_foreach_for_mixed_groups).remove)

    def _distribute_parameters(self, module: nn.Module) -> None:
        if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
            raise ValueError(
                f"The parameter {empty[0]} is still on the meta device. In configure_model, call "
                "fully_shard, then self.to_empty(device=self.trainer.strategy.root_device), then initialise."
            )
        self._broadcast_tensors(_unsharded(module.parameters()))
        if not any(isinstance(layer, FSDPModule) for layer in module.modules()):
            _shard_by_default(module, self.device_mesh)
        module.to(self.root_device)

    def release(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Leave the shards on their devices, since the whole model may not fit anywhere."""
        _reshard(module)

    def model_state(self, module: nn.Module) -> dict[str, Any]:
        """Return the model's `state_dict`: in shards if `saves_shards`, and otherwise whole on rank 0."""
        _reshard(module)
        return self._gather_unless_sharded(module.state_dict())

    def optimizer_state(self, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's `state_dict`, as `model_state` does the model's."""
        return self._gather_unless_sharded(optimizer.state_dict())

    def _gather_unless_sharded(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: Tensor) -> Tensor:  # One at a time, so that a GPU holds only one whole tensor.
            whole = tensor
            if isinstance(tensor, DTensor):
                with self.communicator.collective("the gathering of a sharded tensor"):
                    whole = tensor.full_tensor()
            return whole.cpu() if self.is_global_zero else tensor

        return state if self.saves_shards else nested.map_tensors(state, gather)

    def load_model_state(self, module: nn.Module, state: dict[str, Any], strict: bool) -> None:
        """Load this rank's shard of each tensor."""
        _reshard(module)
        own = module.state_dict()
        shards = copy.copy(state)  # A copy keeps the `_metadata` attribute, which holds the layers' versions.
        shards.update({name: _sharded_like(own[name], state[name]) for name in own if name in state})
        module.load_state_dict(shards, strict=strict)

    def load_optimizer_state(self, module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load this rank's shard of each tensor that has its parameter's shape."""
        indices = [index for group in state["param_groups"] for index in group["params"]]
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        parameters = dict(zip(indices, own, strict=False))
        shards = {
            index: {name: _sharded_like(parameters.get(index), value) for name, value in values.items()}
            for index, values in state["state"].items()
        }
        optimizer.load_state_dict(state | {"state": shards})

    # Gradients. Every backward pass leaves the unweighted mean over the ranks in the shards.

    @contextmanager
    def confine_backward_to(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Shards are not in the graph and cannot be `inputs`, so restore the other gradients afterwards."""
        own = set(parameters)
        others = {parameter: parameter.grad for parameter in self._parameters if parameter not in own}
        for parameter in others:
            parameter.grad = None
        yield []
        for parameter, gradient in others.items():
            parameter.grad = gradient

    def _make_averager(self, parameters: list[Tensor]) -> GradientAverager:
        return super()._make_averager(_unsharded(parameters))  # torch's FSDP averages the shards.

    @torch.no_grad()
    def clip_norm(self, parameters: list[Tensor], limit: float) -> None:
        """Clip by the norm of the whole gradient, over all ranks' shards."""
        shards = _gradient_shards(parameters)
        whole = [parameter.grad for parameter in _unsharded(parameters) if parameter.grad is not None]
        own_squared = torch.nn.utils.get_total_norm(shards).double() ** 2
        shards_squared = self.world_size * self.mean_over_ranks(own_squared)
        whole_squared = torch.nn.utils.get_total_norm(whole).double() ** 2
        factor = (limit / ((shards_squared + whole_squared) ** 0.5 + 1e-6)).clamp(max=1)
        for gradient in shards + whole:
            gradient.mul_(factor)

    @torch.no_grad()
    def unscale(self, optimizer: Optimizer, unscale: Callable[[Optimizer], bool]) -> bool:
        """Unscale through stand-in parameters whose gradients are the local shards, as plain tensors.

        One more stand-in is NaN if any rank's shard is not finite, so that all ranks see the overflow.
        """
        groups = optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        shards = _gradient_shards(parameters)
        largest = torch.nn.utils.get_total_norm([shard for shard in shards if shard.numel()], math.inf)
        zero_or_nan = torch.as_tensor(
            self.mean_over_ranks(largest) * 0, dtype=torch.float32, device=self.root_device
        )
        stand_ins = [gradient.detach() for gradient in (*shards, zero_or_nan)]
        for stand_in in stand_ins:
            stand_in.grad = stand_in.detach()
        optimizer.param_groups = [{"params": _unsharded(parameters) + stand_ins}]
        try:
            return unscale(optimizer)
        finally:
            optimizer.param_groups = groups


def _unsharded(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not isinstance(parameter, DTensor)]


def _gradient_shards(parameters: list[Tensor]) -> list[Tensor]:
    return [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]


def _reshard(module: nn.Module) -> None:
    """Shard the parameters again. A forward pass without a backward pass leaves some gathered."""
    for layer in module.modules():
        if isinstance(layer, FSDPModule):
            layer.reshard()


def _sharded_like(target: object, saved: Any) -> Any:
    """Return a saved value, sharded as `target` is if it is a tensor of that shape, and otherwise whole."""
    if not (isinstance(target, DTensor) and isinstance(saved, Tensor) and saved.shape == target.shape):
        return saved.full_tensor() if isinstance(saved, DTensor) else saved
    if isinstance(saved, DTensor):
        if saved.placements == target.placements:
            return saved
        saved = saved.full_tensor()
    return distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)


def _disable_foreach_for_mixed_groups(optimizer: Optimizer, *_: object) -> None:
    """torch's `foreach` kernels, the default on a GPU, fail on a mix of shards and whole tensors."""
    for group in optimizer.param_groups:
        parameters = group["params"]
        if group.get("foreach", False) is None and 0 < len(_unsharded(parameters)) < len(parameters):
            group["foreach"] = False


def _shard_by_default(module: nn.Module, mesh: DeviceMesh) -> None:
    """Shard each block, and each large kind of layer outside of blocks, so that a step can call any layer."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    sparse = {layer.weight for layer in module.modules() if getattr(layer, "sparse", None) is True}
    # Tied, scalar, non-contiguous and sparse parameters stay whole.
    kept = {p for p, count in uses.items() if count > 1 or not p.ndim or not p.is_contiguous() or p in sparse}
    sharded: list[Any] = [one for one in _modules_to_shard(module) if not kept.issuperset(one.parameters())]
    for submodule in sharded:
        submodule.register_forward_hook(_copy_output)
        fully_shard(submodule, mesh=mesh, reshard_after_forward=True, ignored_params=kept)
    share_comm_ctx(sharded)  # Otherwise each holds its whole gradient until the backward pass ends.


def _copy_output(module: nn.Module, inputs: object, output: Any) -> Any:
    """Clone the output. FSDP puts a backward hook on it, which changing a view in place would drop."""
    return nested.map_tensors(output, lambda tensor: tensor.clone() if tensor.requires_grad else tensor)


def _modules_to_shard(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules to shard. A block is a container's member that is not itself a stack of blocks."""
    for child in parent.children():
        is_stack = isinstance(child, _CONTAINERS) or any(
            isinstance(m, nn.ModuleList) for m in child.modules()
        )
        has_forward = type(child).forward is not nn.Module.forward
        if type(child) in _LAYERS or (isinstance(parent, _CONTAINERS) and has_forward and not is_stack):
            yield child
        else:
            yield from _modules_to_shard(child)
