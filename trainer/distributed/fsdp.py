"""Sharding on torch's `fully_shard` and DTensor: FSDP, hybrid sharding and tensor parallelism.

A parameter is of one of three kinds. `fully_shard` manages it, and averages its gradient in every backward
pass. Or it is a DTensor of tensor parallelism alone, or a plain tensor: the gradients of those two are
averaged after the backward pass.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from ..accelerator import accelerator_for, local_shard
from ..settings import check_flag
from ..utils import nested
from ..utils.messages import describe, warn
from . import tensor_parallel
from .data_parallel import DataParallelStrategy
from .dtensors import broadcast_replicas, count_shards, sharded_like
from .gradients import GradientAverager
from .mesh import MeshSizes, make_device_mesh
from .sharding import ModulePolicy, ShardingPlan, check_policy, picked_modules
from .strategy import T, Weight

_applied_plans: WeakKeyDictionary[nn.Module, ShardingPlan] = WeakKeyDictionary()


class FSDPStrategy(DataParallelStrategy):
    """Each rank holds a shard of the parameters, of their gradients and of the optimizers' state.

    It also carries out the Trainer's `mesh`. Without one, the model is sharded over all ranks.

    Args:
        auto_wrap_policy: The blocks whose parameters are gathered together: their classes, or a function
            that picks them. By default, the members of each ModuleList, ModuleDict or Sequential.
        activation_checkpointing_policy: The modules, given in the same way, whose activations are computed
            again in the backward pass and not stored.
        reshard_after_forward: False keeps the gathered parameters until the backward pass, which is faster
            and takes more memory.
        mixed_precision: The types in which parameters are gathered and gradients reduced. By default both
            are the 16-bit type of a mixed precision.
        state_dict_type: "full" gathers a checkpoint in one file, and with "sharded" each rank writes its own.
    """

    def __init__(
        self,
        *,
        auto_wrap_policy: ModulePolicy | None = None,
        activation_checkpointing_policy: ModulePolicy | None = None,
        reshard_after_forward: bool = True,
        mixed_precision: MixedPrecisionPolicy | None = None,
        state_dict_type: Literal["full", "sharded"] = "full",
    ) -> None:
        check_policy("auto_wrap_policy", auto_wrap_policy)
        check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        check_flag("reshard_after_forward", reshard_after_forward)
        if not isinstance(mixed_precision, MixedPrecisionPolicy | None):
            raise TypeError(
                "mixed_precision expected a torch.distributed.fsdp.MixedPrecisionPolicy, "
                f"received {describe(mixed_precision)}."
            )
        if state_dict_type not in ("full", "sharded"):
            raise ValueError(f"state_dict_type expected 'full' or 'sharded', received {state_dict_type!r}.")
        self._plan = ShardingPlan(auto_wrap_policy, reshard_after_forward, mixed_precision)
        self._activation_checkpointing_policy = activation_checkpointing_policy
        self._state_dict_type = state_dict_type

    @property
    def _mesh_sizes(self) -> MeshSizes:
        return self.communicator.mesh or {"shard": self.world_size}

    @cached_property
    def device_mesh(self) -> DeviceMesh:  # type: ignore[override]
        """All ranks, with the dimensions that the Trainer's `mesh` names, or else with only `"shard"`."""
        return make_device_mesh(self._mesh_sizes, self.communicator.process_groups(), self.root_device.type)

    # The model.

    def set_up_model(self, module: nn.Module) -> None:
        """Shard the model, unless `configure_model` has done so."""
        super().set_up_model(module)
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        self.cleanup.callback(self._names.clear)
        self.cleanup.enter_context(register_optimizer_step_pre_hook(partial(_before_step, _units_of(module))))
        self.backward_has_collectives |= any(map(self._is_averaged_by_fsdp, self._names))
        is_sharded = any(isinstance(parameter, DTensor) for parameter in self._names)
        self.saves_shards = is_sharded and self._state_dict_type == "sharded"
        self._is_plan_unverified = self.communicator.tensor_size > 1
        if self.communicator.tensor_size > 1:
            tensor_parallel.set_up(list(self._names), self.device_mesh["tensor"], self.cleanup)
        if (policy := self._activation_checkpointing_policy) is not None:
            for layer in picked_modules(module, policy, "activation_checkpointing_policy"):
                self.cleanup.callback(vars(layer).update, forward=layer.forward)
                vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)

    def _distribute_parameters(self, module: nn.Module) -> None:
        if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
            raise ValueError(
                f"The parameter {empty[0]} is still on the meta device. In configure_model, call "
                "fully_shard, then self.to_empty(device=self.trainer.strategy.root_device), then initialise."
            )
        _reshard(_units_of(module))
        self._check_meshes(module)
        self._broadcast_tensors(module.parameters())
        with self.communicator.collective("a broadcast of weights"):
            broadcast_replicas(module.parameters(), self.device_mesh)
        self._apply_plan(module)
        module.to(self.root_device)

    def _check_meshes(self, module: nn.Module) -> None:
        """Refuse DTensors whose gradients would silently be wrong, since their ranks read different data."""
        in_units = {parameter for unit in _units_of(module) for parameter in unit.parameters()}
        for name, parameter in module.named_parameters():
            spanned = self._data_shards_spanned(parameter)
            if spanned > 1 and parameter not in in_units:
                raise ValueError(
                    f"The parameter {name} is split between ranks that read different data. Give the Trainer "
                    'a mesh with a "tensor" dimension, and pass self.device_mesh["tensor"] to '
                    "parallelize_module."
                )
            if 1 < spanned < self.communicator.data_parallel_size:
                raise ValueError(
                    f"fully_shard would average the gradient of {name} over only some of the ranks. Pass it "
                    'mesh=self.device_mesh["replicate", "shard"].'
                )

    def _data_shards_spanned(self, parameter: Tensor) -> int:
        """The number of data-parallel ranks in the parameter's mesh."""
        if not isinstance(parameter, DTensor):
            return 1
        ranks = parameter.device_mesh.mesh.flatten().tolist()
        return len({rank // self.communicator.tensor_size for rank in ranks})

    def _is_averaged_by_fsdp(self, parameter: Tensor) -> bool:
        return self._data_shards_spanned(parameter) > 1

    def _apply_plan(self, module: nn.Module) -> None:
        plan, sizes = self._plan, self._mesh_sizes
        if plan.mixed_precision is None and (half := self.autocast_type):
            plan = replace(plan, mixed_precision=MixedPrecisionPolicy(half, half, cast_forward_inputs=False))
        is_sharded = bool(_units_of(module))
        has_shard_dimension = sizes.get("shard", 1) > 1 or list(sizes) == ["shard"]
        if has_shard_dimension and not is_sharded:
            plan.apply(module, self.device_mesh[tuple(name for name in sizes if name != "tensor")])
            _applied_plans[module] = plan
        elif module in _applied_plans and _applied_plans[module] != plan:
            warn(
                "The module stays sharded with the options and the precision of its first run. For other "
                "ones, load its checkpoint into a new module."
            )
        elif module not in _applied_plans and self._plan != ShardingPlan():
            cause = "configure_model has called fully_shard" if is_sharded else f"mesh={sizes} shards nothing"
            raise ValueError(
                f"FSDPStrategy's auto_wrap_policy, reshard_after_forward and mixed_precision have no effect, "
                f"since {cause}. Leave them out."
            )

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Under tensor parallelism, make the tensors that a step returns whole."""
        if self.communicator.tensor_size == 1:
            return step
        return lambda *arguments: nested.map_tensors(step(*arguments), tensor_parallel.to_plain)

    def release(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Leave the shards on their devices, since the whole model may not fit anywhere."""
        _reshard(_units_of(module))

    # Its state.

    def model_state(self, module: nn.Module) -> dict[str, Any]:
        """Return the model's `state_dict`: in shards if `saves_shards`, and otherwise whole on rank 0."""
        _reshard(_units_of(module))
        state = module.state_dict()
        return state if self.saves_shards else self.gather_state(state)

    def optimizer_state(self, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's `state_dict`, as `model_state` does the model's."""
        state = optimizer.state_dict()
        return state if self.saves_shards else self.gather_state(state)

    def gather_state(self, state: T) -> T:
        """Return the state with its DTensors whole and on the host, on rank 0."""

        def gather(tensor: Tensor) -> Tensor:  # One at a time, so that a GPU holds only one whole tensor.
            whole = tensor
            if isinstance(tensor, DTensor):
                with self.communicator.collective("the gathering of a sharded tensor"):
                    whole = tensor.full_tensor()
            return whole.cpu() if self.is_global_zero else tensor

        return cast(T, nested.map_tensors(state, gather))

    def load_model_state(self, module: nn.Module, state: dict[str, Any], strict: bool) -> None:
        """Load this rank's shard of each tensor."""
        _reshard(_units_of(module))
        own = module.state_dict()
        shards = copy.copy(state)  # A copy keeps the `_metadata` attribute, which holds the layers' versions.
        shards.update({name: sharded_like(own[name], state[name]) for name in own if name in state})
        module.load_state_dict(shards, strict=strict)

    def load_optimizer_state(self, module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load this rank's shard of each tensor that has its parameter's shape."""
        indices = [index for group in state["param_groups"] for index in group["params"]]
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        parameters = dict(zip(indices, own, strict=False))
        shards = {
            index: {name: sharded_like(parameters.get(index), one) for name, one in values.items()}
            for index, values in state["state"].items()
        }
        optimizer.load_state_dict(state | {"state": shards})

    # Gradients.

    @contextmanager
    def confine_backward_to(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Shards are not in the graph and cannot be `inputs`, so restore the other gradients afterwards."""
        own = set(parameters)
        others = {parameter: parameter.grad for parameter in self._names if parameter not in own}
        for parameter in others:
            parameter.grad = None
        yield []
        for parameter, gradient in others.items():
            parameter.grad = gradient

    def _make_averager(self, parameters: list[Tensor]) -> GradientAverager:
        return super()._make_averager([p for p in parameters if not self._is_averaged_by_fsdp(p)])

    def average_gradients(self, parameters: list[Tensor], weight: float) -> Weight | None:
        """Average the gradients that FSDP has not. A run's first also verify the tensor-parallel plan."""
        total = super().average_gradients(parameters, weight)
        if self._is_plan_unverified and total is not None:
            self._is_plan_unverified = False
            tensor_parallel.verify_replicas(
                self._names, parameters, self.device_mesh["tensor"], self.communicator
            )
        return total

    @torch.no_grad()
    def clip_norm(self, parameters: list[Tensor], limit: float) -> None:
        """Clip by the norm of the whole gradient, in which a shard that several ranks hold counts once."""
        by_copies = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is not None:
                by_copies[self.world_size // count_shards(parameter)].append(local_shard(parameter.grad))
        squared = self._sum_over_all_ranks(
            get_total_norm(shards).to(self._widest_float) ** 2 / copies
            for copies, shards in by_copies.items()
        )
        factor = (limit / (squared.sqrt() + 1e-6)).clamp(max=1)
        for shard in chain(*by_copies.values()):
            shard.mul_(factor)

    @torch.no_grad()
    def unscale(self, optimizer: Optimizer, unscale: Callable[[Optimizer], bool]) -> bool:
        """Unscale through stand-in parameters whose gradients are the local shards, as plain tensors.

        One more stand-in is NaN if any rank's shard is not finite, so that all ranks see the overflow.
        """
        groups = optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        shards = [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]
        largest = get_total_norm([shard for shard in shards if shard.numel()], math.inf)
        zero_or_nan = self._sum_over_all_ranks([largest * 0]).float()
        stand_ins = [gradient.detach() for gradient in (*shards, zero_or_nan)]
        for stand_in in stand_ins:
            stand_in.grad = stand_in.detach()
        optimizer.param_groups = [
            {"params": [p for p in parameters if not isinstance(p, DTensor)] + stand_ins}
        ]
        try:
            return unscale(optimizer)
        finally:
            optimizer.param_groups = groups

    @property
    def _widest_float(self) -> torch.dtype:
        return accelerator_for(self.root_device).widest_float

    def _sum_over_all_ranks(self, scalars: Iterable[Tensor]) -> Tensor:
        total = sum(scalars, torch.zeros((), dtype=self._widest_float, device=self.root_device))
        with self.communicator.collective("a sum over the gradients' shards"):
            dist.all_reduce(total)
        return total


def _units_of(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, FSDPModule)]


def _reshard(units: list[FSDPModule]) -> None:
    """Shard the parameters again. A forward pass without a backward pass leaves some gathered."""
    for unit in units:
        unit.reshard()


def _before_step(units: list[FSDPModule], optimizer: Optimizer, *_: object) -> None:
    """Drop gathered parameters, which the step would outdate, and turn `foreach` off where it would fail.

    torch's `foreach` kernels, the default on a GPU, fail on a mix of DTensors and plain tensors.
    """
    _reshard(units)
    for group in optimizer.param_groups:
        is_default = group.get("foreach", False) is None
        if is_default and len({isinstance(p, DTensor) for p in group["params"]}) > 1:
            group["foreach"] = False
