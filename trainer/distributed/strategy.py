"""Where a run's work happens. This is the case of one process; others override what differs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..accelerator import protect_forks
from ..state import Activity, Request
from ..utils import nested

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from ..checkpoint.storage.writer import Writer
    from ..utils.files import PathLike

T = TypeVar("T")
Weight = float | Tensor  # A tensor if it was summed on the accelerators, where reading it would stall.
_NOTHING = nullcontext()
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("mean", "avg"), lambda parts: parts.sum(0) / len(parts)),
    "sum": lambda parts: parts.sum(0),
    "min": lambda parts: parts.amin(0),
    "max": lambda parts: parts.amax(0),
}


class Strategy:
    """One process on one device."""

    global_rank = local_rank = node_rank = 0
    world_size = num_nodes = 1
    device_mesh: DeviceMesh | None = None
    saver: Callable[..., None]
    """What `Trainer.save_checkpoint` does on one process."""

    def __init__(self, root_device: torch.device) -> None:
        self.root_device = root_device

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first process."""
        return self.global_rank == 0

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Start or join the other processes, for the length of one run."""
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
            torch.cuda.init()
            protect_forks()
        yield

    # Collectives: every process calls each of these, in the same order.

    def barrier(self, name: str | None = None) -> None:
        """Wait for all processes. `name` labels the wait."""

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object that process `src` passed."""
        return obj

    def gather_objects(self, obj: T) -> list[T]:
        """The object that each process passed, in the order of their ranks."""
        return [obj]

    def all_gather(self, data: Any, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data` from every process. With one process, no dimension is added."""

        def gather(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | numbers.Number):
                return leaf
            tensor = torch.as_tensor(leaf, device=self.root_device)
            return self._gather_tensor(tensor if sync_grads else tensor.detach(), group)

        return nested.map_leaves(data, gather)

    def reduce(self, tensor: Any, group: ProcessGroup | None = None, reduce_op: str | None = "mean") -> Any:
        """The `"mean"`, `"sum"`, `"min"` or `"max"` of a tensor over the processes. Others pass through."""
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()  # Also torch's ReduceOp.
        if name not in _REDUCTIONS:
            raise ValueError(f"reduce_op expected one of {list(_REDUCTIONS)}, received {reduce_op!r}.")
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        return _REDUCTIONS[name](self.all_gather(tensor, group)).to(tensor.device)

    def _gather_tensor(self, tensor: Tensor, group: ProcessGroup | None) -> Tensor:
        return tensor

    # Keeping in step.

    def sync_requests(self, requests: Request, everyone_asks: bool) -> Request:
        """The requests that all processes carry out now.

        Between two batches only a process that has requests asks, and it gets none back if others
        have gone on to the next batch. Everywhere else, `everyone_asks`.
        """
        return requests

    def share_activity(self, own: Activity) -> list[Activity]:
        """Tell the other ranks what this one is doing, and return what each has last told.

        This is no collective and never blocks. After a signal, a thread on each rank polls it.
        """
        return [own]

    def end_together(self) -> None:
        """Wait for all ranks. Each then leaves the run by an exception, which does not count as a failure."""

    def expect_batch(self) -> None:
        """This process has fetched a batch, which its start hook may still put back."""

    def begin_batch(self, has_batch: bool) -> bool:
        """Whether any process has a batch. One that has a batch does not wait for the answer."""
        return has_batch

    def end_batch(self) -> Request | None:
        """The requests that other processes had before this batch, for this process to make its own."""
        return None

    def batch_hook(self, is_start: bool) -> AbstractContextManager[None]:
        """A batch's start or end hook runs inside. For the end hook, a process with a filler enters too."""
        return _NOTHING

    def save_together(self, *arguments: Any) -> None:
        """Call `saver` on all processes, even from a batch hook that not all of them run."""
        self.saver(*arguments)

    @contextmanager
    def filler_step(self, module: nn.Module) -> Iterator[None]:
        """A step runs inside only to keep other processes' collectives going, and must leave no trace."""
        yield

    # The model.

    def set_up_model(self, module: nn.Module) -> None:
        """Put the model where it runs, after `configure_model` and before any optimizer exists."""
        module.to(self.root_device)

    def broadcast_buffers(self) -> None:
        """Make batch norm's statistics and the like the same on all processes, before an evaluation."""

    def release(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Give the accelerator's memory back, when a run ends."""
        if self.root_device.type != "cpu":
            module.cpu()
            move_state(optimizers, torch.device("cpu"))

    def model_state(self, module: nn.Module) -> dict[str, Any]:
        """The whole model's `state_dict`, at least on the first process."""
        return module.state_dict()

    def load_model_state(self, module: nn.Module, state: dict[str, Any], strict: bool) -> None:
        """Load what `model_state` returned under any strategy, after `place`."""
        module.load_state_dict(state, strict=strict)

    def optimizer_state(self, module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """The whole optimizer's `state_dict`, at least on the first process."""
        return optimizer.state_dict()

    def load_optimizer_state(self, module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load what `optimizer_state` returned under any strategy."""
        optimizer.load_state_dict(state)

    def write_checkpoint(
        self,
        writer: Writer,
        checkpoint: dict[str, Any],
        paths: Sequence[PathLike],
        replaces: Sequence[PathLike],
        background: bool,
    ) -> None:
        """Have the first process write the checkpoint. See `Writer.write`."""
        if self.global_rank == 0:
            writer.write(checkpoint, paths, replaces, background)

    # Gradients. Within a window they hold the sum of weight * gradient, divided by a `unit`.

    def runs_backward(self, has_loss: bool) -> bool:
        """Whether the step that has just run is followed by a backward pass."""
        return has_loss

    def choose_unit(self, unit: Weight) -> Weight:
        """The unit of a window that is beginning, given the one that suits this process."""
        return unit

    def before_last_backward(self, parameters: list[Tensor], unit: Weight, total: float) -> None:
        """A backward pass begins, after which nothing touches the gradients until `finish_gradients`."""

    @contextmanager
    def confined_to(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """A backward pass inside, given these `inputs`, changes only the gradients of `parameters`."""
        yield parameters

    def finish_gradients(self, parameters: list[Tensor], unit: Weight, total: float | None) -> bool:
        """Turn a window's gradients into their weighted mean, and return whether there is one.

        `total` is the sum of this process's weights, or `None` if it ran no backward pass.
        """
        if not total:
            return False
        if not math.isclose(factor := unit / total, 1, rel_tol=1e-12):
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        return True

    def clip_norm(self, parameters: list[Tensor], limit: float) -> None:
        """Scale the gradients so that their joint norm is at most `limit`."""
        torch.nn.utils.clip_grad_norm_(parameters, limit)

    def before_manual_backward(self, loss: Tensor, weight: float) -> Tensor:
        """In manual mode, the loss to run the backward pass from."""
        return loss

    def after_manual_backward(self, module: nn.Module, weight: float) -> None:
        """In manual mode, make the gradients the weighted mean over the processes."""

    def mean_loss(self, loss: Tensor | None, weight: float) -> Tensor | None:
        """The loss that a closure returns, which must lead all processes' optimizers the same way."""
        return loss

    def unscale(self, optimizer: Optimizer, unscale: Callable[[Optimizer], bool]) -> bool:
        """Call `unscale`, so that all processes find the same answer: whether the gradients overflowed."""
        return unscale(optimizer)


def move_state(optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """Move the optimizers' tensors. Step counts stay on the CPU unless `fused` or `capturable` is set."""
    for optimizer in optimizers:
        # A wrapper, such as SAM or Lookahead, keeps state in an inner optimizer and may have none itself.
        move_state([held for held in vars(optimizer).values() if isinstance(held, Optimizer)], device)
        groups = [group for group in optimizer.param_groups if group.get("fused") or group.get("capturable")]
        counts_on_device = {parameter for group in groups for parameter in group["params"]}
        for key, state in getattr(optimizer, "state", {}).items():
            home, names = (state, set(state)) if isinstance(state, dict) else (optimizer.state, {key})
            for name in names if device.type == "cpu" or key in counts_on_device else names - {"step"}:
                home[name] = nested.map_tensors(home[name], lambda tensor: tensor.to(device))
