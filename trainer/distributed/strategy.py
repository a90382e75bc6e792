"""The base strategy, which runs a model on one device. DDP and FSDP override what differs for them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..accelerator import accelerator_for
from ..utils import nested
from .communicator import Communicator

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
Weight = float | Tensor  # A tensor if it was summed on the accelerators, where reading it would stall.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda stacked: stacked.sum(0) / len(stacked),
    "avg": lambda stacked: stacked.sum(0) / len(stacked),
    "sum": lambda stacked: stacked.sum(0),
    "min": lambda stacked: stacked.amin(0),
    "max": lambda stacked: stacked.amax(0),
}


class Strategy:
    """Decides where the model, its state and its gradients are. Users know it as `trainer.strategy`.

    It hands out and takes back the state for a checkpoint, but writes no file. A strategy's constructor
    takes only options. The Trainer attaches a copy to its device, so one object can serve several Trainers.
    """

    device_mesh: DeviceMesh | None = None
    autocast_type: torch.dtype | None = None
    """The type that a mixed precision computes in. The Trainer sets it."""
    saves_shards = False
    """Whether `model_state` and `optimizer_state` return this rank's shards, for each rank to write."""

    def attach(self, root_device: torch.device, communicator: Communicator, sync_batchnorm: bool) -> None:
        """Give the strategy this rank's device and communicator, and the Trainer's `sync_batchnorm`."""
        self.root_device = root_device
        self.communicator = communicator
        self._sync_batchnorm = sync_batchnorm
        rank_info = self.communicator.rank_info
        self.global_rank, self.world_size = rank_info.rank, rank_info.world_size
        self.local_rank = rank_info.local_rank
        self.node_rank = rank_info.rank // rank_info.local_world_size
        self.num_nodes = math.ceil(rank_info.world_size / rank_info.local_world_size)
        self.is_global_zero = rank_info.rank == 0

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Join the other ranks and make the device ready, for the length of one run."""
        with self.communicator.connect():
            accelerator_for(self.root_device).set_up()
            yield

    # Collectives. Every rank must call each of these, in the same order.

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` identifies the wait in error messages."""
        self.communicator.gather_objects(None, name or "a barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return the object that rank `src` passed."""
        return self.communicator.broadcast(obj, src)

    def gather_objects(self, obj: T) -> list[T]:
        """Return every rank's object, in rank order."""
        return self.communicator.gather_objects(obj)

    def all_gather(self, data: Any, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        """Stack each tensor or number in `data` over the ranks. With one rank, no dimension is added."""

        def gather(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | numbers.Number):
                return leaf
            tensor = torch.as_tensor(leaf, device=self.root_device)
            return self._gather_tensor(tensor if sync_grads else tensor.detach(), group)

        return nested.map_leaves(data, gather)

    def _gather_tensor(self, tensor: Tensor, group: ProcessGroup | None) -> Tensor:
        return self.communicator.gather_tensor(tensor, group)

    def reduce(self, tensor: Any, group: ProcessGroup | None = None, reduce_op: str | None = "mean") -> Any:
        """A tensor's `"mean"`, `"sum"`, `"min"` or `"max"` over the ranks. Other values pass through."""
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()  # torch's ReduceOp has a `name`.
        if name not in _REDUCTIONS:
            raise ValueError(f"reduce_op expected one of {list(_REDUCTIONS)}, received {reduce_op!r}.")
        if not isinstance(tensor, Tensor) or self.communicator.rank_info.world_size == 1:
            return tensor
        stacked = self.all_gather(tensor, group)
        if stacked.shape[1:] != tensor.shape and not self.communicator.is_in_filler_step:
            raise ValueError(
                f"reduce expected one shape on all ranks, but only some have {list(tensor.shape)}."
            )
        return _REDUCTIONS[name](stacked).to(tensor.device)

    # The model and its state.

    def set_up_model(self, module: nn.Module) -> None:
        """Move the model to its device, after `configure_model` and before any optimizer exists."""
        module.to(self.root_device)

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs `step`, and whose output holds no distributed tensors."""
        return step

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, such as batch norm's statistics, before an evaluation."""

    def release(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Free the accelerator's memory when a run ends, by moving the model and optimizers to the CPU."""
        if self.root_device.type != "cpu":
            module.cpu()
            move_optimizer_state(optimizers, torch.device("cpu"))

    def model_state(self, module: nn.Module) -> dict[str, Any]:
        """Return the model's `state_dict`. All ranks call this, and only rank 0's result need be whole."""
        return module.state_dict()

    def gather_state(self, state: T) -> T:
        """Return a state in which, on rank 0, each sharded tensor is whole. All ranks call this."""
        return state

    def load_model_state(self, module: nn.Module, state: dict[str, Any], strict: bool) -> None:
        """Load what `model_state` returned under any strategy. `set_up_model` must have run."""
        module.load_state_dict(state, strict=strict)

    def optimizer_state(self, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's `state_dict`, as `model_state` does the model's."""
        return optimizer.state_dict()

    def load_optimizer_state(self, module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load what `optimizer_state` returned under any strategy."""
        optimizer.load_state_dict(state)

    # Gradients. `DataParallelStrategy` adds the methods that average them.

    @contextmanager
    def confine_backward_to(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Yield the `inputs` with which a backward pass inside changes only the gradients of `parameters`."""
        yield parameters

    def clip_norm(self, parameters: list[Tensor], limit: float) -> None:
        """Scale the gradients so that their total norm is at most `limit`."""
        torch.nn.utils.clip_grad_norm_(parameters, limit)

    def mean_loss(self, loss: Tensor | None, weight: float) -> Tensor | None:
        """Return the loss for an optimizer's closure: the same on all ranks, so that they step alike."""
        return loss

    def unscale(self, optimizer: Optimizer, unscale: Callable[[Optimizer], bool]) -> bool:
        """Call `unscale`, which returns whether the gradients overflowed, so that all ranks agree."""
        return unscale(optimizer)


def move_optimizer_state(optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Move the optimizers' tensors. Step counts stay on the CPU unless `fused` or `capturable` is set."""

    def move(value: Any) -> Any:
        return nested.map_tensors(value, lambda tensor: tensor.to(device))

    for optimizer in optimizers:
        # A wrapper, such as SAM or Lookahead, keeps state in an inner optimizer and may have none itself.
        move_optimizer_state(
            [inner for inner in vars(optimizer).values() if isinstance(inner, Optimizer)], device
        )
        groups = [group for group in optimizer.param_groups if group.get("fused") or group.get("capturable")]
        counted_on_device = {parameter for group in groups for parameter in group["params"]}
        for key, state in getattr(optimizer, "state", {}).items():
            moves_step = device.type == "cpu" or key in counted_on_device
            if isinstance(state, dict):
                state.update(
                    {name: move(value) for name, value in state.items() if moves_step or name != "step"}
                )
            elif moves_step or key != "step":  # Some optimizers also keep values that belong to no parameter.
                optimizer.state[key] = move(state)
