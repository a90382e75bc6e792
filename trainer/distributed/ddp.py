"""`strategy="ddp"`: each rank holds the whole model, and torch's DDP averages the gradients."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

from ..accelerator import move_to
from .data_parallel import DataParallelStrategy
from .gradients import GradientAverager
from .reducer import DDPAverager, ParameterHolder
from .strategy import Weight

_POWER_SGD_MEMORY = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")


@dataclass(eq=False)
class DDPStrategy(DataParallelStrategy):
    """`strategy="ddp"` with options, which have the names that Lightning and torch give them.

    Args:
        bucket_cap_mb: How many MiB of gradients share one all-reduce.
        gradient_as_bucket_view: Let `.grad` be a view of DDP's buckets, which saves a copy of the gradients.
            The next update overwrites it, so clone a gradient that you keep.
        static_graph: Promise that every step uses the same parameters. Those that are unused then do not
            hold back their bucket until the backward pass ends.
        find_unused_parameters: If false, a trainable parameter that gets no gradient on any rank is an error.
        broadcast_buffers: If false, each rank keeps its own buffers, and a checkpoint has rank 0's.
        ddp_comm_hook: A communication hook, such as torch's `fp16_compress_hook` or `powerSGD_hook`.
        ddp_comm_state: The hook's first argument. A `PowerSGDState` is saved in checkpoints.
        ddp_comm_wrapper: A function that wraps the hook, such as torch's `fp16_compress_wrapper`.
    """

    _: KW_ONLY
    bucket_cap_mb: float = 25
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    find_unused_parameters: bool = True
    broadcast_buffers: bool = True
    ddp_comm_hook: Callable[..., Any] | None = None
    ddp_comm_state: object = None
    ddp_comm_wrapper: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.bucket_cap_mb, int | float) or not self.bucket_cap_mb > 0:
            raise ValueError(f"bucket_cap_mb expected a number above 0, received {self.bucket_cap_mb!r}.")
        if self.ddp_comm_hook is None and (self.ddp_comm_state is not None or self.ddp_comm_wrapper):
            raise ValueError("ddp_comm_state and ddp_comm_wrapper need a ddp_comm_hook. Pass that too.")

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, unless `broadcast_buffers` is false."""
        if not self.broadcast_buffers:
            self._batch_norm_buffers, self._other_buffers = [], []
        super().sync_buffers()

    def wrap_training_step(self, step: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
        """Run the step inside a DDP module that reduces nothing.

        There `torch.compile` splits its graph where the buckets end. A single compiled backward pass would
        deliver all gradients at once, and leave nothing to overlap.
        """
        megabytes = max(self.bucket_cap_mb, 1)  # torch.compile refuses less.
        if sum(parameter.nbytes for parameter in module.parameters()) <= megabytes * 2**20:
            return step
        holder = ParameterHolder([nn.Parameter(torch.zeros(1, device=self.root_device))])
        scope = DistributedDataParallel(holder, init_sync=False, bucket_cap_mb=megabytes)
        scope.require_backward_grad_sync = False
        return partial(scope.forward, step)

    def _make_averager(self, parameters: list[Tensor]) -> GradientAverager:
        if not parameters or not all(isinstance(p, nn.Parameter) and p.requires_grad for p in parameters):
            return super()._make_averager(parameters)  # DDP takes only a module's trainable parameters.
        if self._averagers and isinstance(self.ddp_comm_state, PowerSGDState):
            raise RuntimeError(
                "PowerSGD keeps its state for one set of parameters, but this fit trains a second one. "
                "Use one optimizer and unfreeze nothing, or use a hook without state: fp16_compress_hook."
            )
        return DDPAverager(parameters, self)

    def average_gradients(self, parameters: list[Tensor], weight: float) -> Weight | None:
        """See `DataParallelStrategy.average_gradients`."""
        total = super().average_gradients(parameters, weight)
        if self.find_unused_parameters or total is None:
            return total
        if unused := [list(p.shape) for p in parameters if p.requires_grad and p.grad is None]:
            raise RuntimeError(
                "find_unused_parameters=False, but no rank has a gradient for the parameters of shapes "
                f"{unused}. Freeze them, or leave that argument out."
            )
        return total

    def hook_state(self) -> dict[str, Any] | None:
        """Return what PowerSGD remembers on this rank."""
        if not isinstance(state := self.ddp_comm_state, PowerSGDState):
            return None
        kind, keys, *position = state.rng.get_state()
        memory = {name: getattr(state, name) for name in _POWER_SGD_MEMORY}
        return memory | {"rng": (kind, keys.tolist(), *position)}  # type: ignore[attr-defined]

    def load_hook_state(self, saved: dict[str, Any]) -> None:
        """Load what `hook_state` returned."""
        if isinstance(state := self.ddp_comm_state, PowerSGDState):
            state.rng.set_state(tuple(saved["rng"]))
            for name in _POWER_SGD_MEMORY:
                setattr(state, name, move_to(saved[name], self.root_device))
