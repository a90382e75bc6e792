"""Fully sharded data parallelism, on torch's `fully_shard`. What is not sharded is treated as under DDP."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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

from ..checkpoint.storage import shards
from ..checkpoint.storage.writer import Writer
from ..utils import nested
from ..utils.files import PathLike
from .ddp import DataParallel
from .environment import RankInfo
from .strategy import Weight

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


class FullySharded(DataParallel):
    """Each process holds a slice of the parameters, of their gradients and of the optimizers' state."""

    def __init__(
        self,
        root_device: torch.device,
        rank_info: RankInfo,
        backend: str,
        sync_batchnorm: bool,
        saves_shards: bool,
    ) -> None:
        super().__init__(root_device, rank_info, backend, sync_batchnorm)
        self._saves_shards = saves_shards
        self._parameters: list[Tensor] = []

    @cached_property
    def device_mesh(self) -> DeviceMesh:  # type: ignore[override]
        """All processes, in a row."""
        self._join()
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, self.root_device.type)

    # The model.

    def set_up_model(self, module: nn.Module) -> None:
        """Shard the model, unless `configure_model` has."""
        super().set_up_model(module)
        self._backward_is_joint = self.world_size > 1
        self._parameters = list(module.parameters())
        self._undo.callback(self._parameters.clear)
        self._undo.callback(register_optimizer_step_pre_hook(_step_mixed_groups_singly).remove)

    def _move(self, module: nn.Module) -> None:
        if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
            raise ValueError(
                f"The parameter {empty[0]} is still on the meta device. In configure_model, call "
                "fully_shard, then self.to_empty(device=self.trainer.strategy.root_device), then initialise."
            )
        self._copy_from_first(_whole(module.parameters()))
        if not any(isinstance(part, FSDPModule) for part in module.modules()):
            _shard_by_default(module, self.device_mesh)
        module.to(self.root_device)

    def release(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """The shards stay where they are, since the whole model may not fit anywhere."""
        _reshard(module)

    def model_state(self, module: nn.Module) -> dict[str, Any]:
        """The model's `state_dict`: whole on the first process, or else in shards."""
        _reshard(module)
        return self._for_saving(module.state_dict())

    def optimizer_state(self, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's `state_dict`, likewise."""
        return self._for_saving(optimizer.state_dict())

    def _for_saving(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: Tensor) -> Tensor:  # One at a time, so that a GPU holds no more than that.
            self._progress += 1
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            return whole.cpu() if self.global_rank == 0 else tensor

        return state if self._saves_shards else nested.map_tensors(state, gather)

    def write_checkpoint(
        self,
        writer: Writer,
        checkpoint: dict[str, Any],
        paths: Sequence[PathLike],
        replaces: Sequence[PathLike],
        background: bool,
    ) -> None:
        """Each process writes its shards first, if they are saved as such."""
        if not self._saves_shards:
            return super().write_checkpoint(writer, checkpoint, paths, replaces, background)
        folder = self.broadcast(shards.new_folder(paths))
        checkpoint = shards.take_out(checkpoint, folder, self._join().objects)
        if self.global_rank == 0:
            with shards.removing_unused(folder, [*paths, *replaces]):
                writer.write(checkpoint, paths, replaces, False)
        return None

    def load_model_state(self, module: nn.Module, state: dict[str, Any], strict: bool) -> None:
        """Keep this process's slice of each tensor."""
        _reshard(module)
        own, sliced = module.state_dict(), copy.copy(state)
        sliced.update({name: _laid_out_as(own[name], state[name]) for name in own if name in state})
        module.load_state_dict(sliced, strict=strict)

    def load_optimizer_state(self, module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Keep this process's slice of each tensor that has its parameter's shape."""
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        parameters = dict(zip(numbers, own, strict=False))
        sliced = {
            number: {name: _laid_out_as(parameters.get(number), value) for name, value in values.items()}
            for number, values in state["state"].items()
        }
        optimizer.load_state_dict(state | {"state": sliced})

    # Gradients. Every backward pass leaves the plain mean over the processes in the shards.

    @contextmanager
    def confined_to(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Shards are not in the graph and cannot be named as inputs, so the others' are put back."""
        own = set(parameters)
        others = {parameter: parameter.grad for parameter in self._parameters if parameter not in own}
        for parameter in others:
            parameter.grad = None
        yield []
        for parameter, gradient in others.items():
            parameter.grad = gradient

    def _average(self, parameters: list[Tensor], unit: Weight, total: float) -> Weight | None:
        factor = super()._average(_whole(parameters), unit, total)
        if factor is not None:
            correction = factor * unit * self.world_size
            if isinstance(correction, Tensor) or correction != 1:
                for shard in _gradient_shards(parameters):
                    shard.mul_(correction)
        return factor

    def before_last_backward(self, parameters: list[Tensor], unit: Weight, total: float) -> None:
        """torch overlaps the shards' collectives with the backward pass."""

    @torch.no_grad()
    def clip_norm(self, parameters: list[Tensor], limit: float) -> None:
        """The norm is that of the whole gradient."""
        sliced = _gradient_shards(parameters)
        whole = [parameter.grad for parameter in _whole(parameters) if parameter.grad is not None]
        own, shared = (torch.nn.utils.get_total_norm(part).double() ** 2 for part in (sliced, whole))
        factor = (limit / ((self._sum(own) + shared) ** 0.5 + 1e-6)).clamp(max=1)
        for gradient in sliced + whole:
            gradient.mul_(factor)

    @torch.no_grad()
    def unscale(self, optimizer: Optimizer, unscale: Callable[[Optimizer], bool]) -> bool:
        """Show the scaler plain tensors, and one more that is not finite if any process's shard is not."""
        groups = optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        sliced = _gradient_shards(parameters)
        largest = torch.nn.utils.get_total_norm([shard for shard in sliced if shard.numel()], math.inf)
        witness = torch.as_tensor(self._sum(largest) * 0, dtype=torch.float32, device=self.root_device)
        stand_ins = [gradient.detach() for gradient in (*sliced, witness)]
        for stand_in in stand_ins:
            stand_in.grad = stand_in.detach()
        optimizer.param_groups = [{"params": _whole(parameters) + stand_ins}]
        try:
            return unscale(optimizer)
        finally:
            optimizer.param_groups = groups


def _whole(parameters: Any) -> list[Tensor]:
    return [parameter for parameter in parameters if not isinstance(parameter, DTensor)]


def _gradient_shards(parameters: list[Tensor]) -> list[Tensor]:
    return [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]


def _reshard(module: nn.Module) -> None:
    """A forward pass with no backward pass leaves a root's parameters gathered."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def _laid_out_as(model: object, value: Any) -> Any:
    """A saved tensor, sharded as `model` is if it has that shape, and otherwise whole."""
    is_sharded = isinstance(model, DTensor) and isinstance(value, Tensor) and value.shape == model.shape
    if isinstance(value, DTensor):
        if is_sharded and value.placements == model.placements:  # type: ignore[attr-defined]
            return value
        value = value.full_tensor()
    if isinstance(model, DTensor) and is_sharded:
        return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
    return value


def _step_mixed_groups_singly(optimizer: Optimizer, *_: object) -> None:
    """torch's multi-tensor kernels, its default on a GPU, refuse shards beside whole tensors."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and 0 < len(_whole(group["params"])) < len(group["params"]):
            group["foreach"] = False


def _shard_by_default(module: nn.Module, mesh: DeviceMesh) -> None:
    """Shard each block, and each large kind of layer outside of blocks, so that a step can call any part."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    sparse = {layer.weight for layer in module.modules() if getattr(layer, "sparse", None) is True}
    kept = {p for p, count in uses.items() if count > 1 or not p.ndim or not p.is_contiguous() or p in sparse}
    units: list[Any] = [unit for unit in _units(module) if not kept.issuperset(unit.parameters())]
    for unit in units:
        unit.register_forward_hook(_copy_output)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=kept)
    share_comm_ctx(units)  # Or each would hold its whole gradient until the backward pass ends.


def _copy_output(unit: nn.Module, inputs: object, output: Any) -> Any:
    """FSDP hooks the backward pass onto a unit's output. On a view, an in-place change drops that hook."""
    return nested.map_tensors(output, lambda tensor: tensor.clone() if tensor.requires_grad else tensor)


def _units(parent: nn.Module) -> Iterator[nn.Module]:
    """A block is a member of a container that is not itself a stack of blocks."""
    for child in parent.children():
        is_stack = isinstance(child, _CONTAINERS) or any(
            isinstance(m, nn.ModuleList) for m in child.modules()
        )
        has_forward = type(child).forward is not nn.Module.forward
        if type(child) in _LAYERS or (isinstance(parent, _CONTAINERS) and has_forward and not is_stack):
            yield child
        else:
            yield from _units(child)
