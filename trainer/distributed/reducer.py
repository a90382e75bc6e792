"""Drives torch's `DistributedDataParallel`, so that a step may use any parameters, or none.

Once DDP's `forward` has been called, it expects each of its parameters to *arrive* exactly once in a backward
pass. It all-reduces each bucket of parameters as soon as that is full. So we call `forward` just before the
backward pass, and afterwards run a second, empty one through the parameters that have not arrived. Every rank
then makes the same collectives, even one that had no loss or could not overlap them with its backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from .gradients import GradientAverager

if TYPE_CHECKING:
    from .ddp import DDPStrategy


class ParameterHolder(nn.ParameterList):
    """What DDP wraps in place of the user's module, so that the module keeps its class and its keys."""

    def forward(self, function: Callable[..., Any] = lambda: None, *arguments: Any) -> Any:
        """Call the function."""
        return function(*arguments)

    __call__ = forward  # A `ParameterList` refuses to be called.


class _Touch(torch.autograd.Function):
    """A zero, whose backward pass reaches the given parameters and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


_touch: Callable[..., Tensor] = _Touch.apply


class DDPAverager(GradientAverager):
    """Averages one list of parameters' gradients with DDP. All ranks must create it together.

    The first backward pass is only watched. Later ones overlap with the all-reduces, unless a parameter
    arrived twice in the first, as one does that two reentrant checkpoints use. DDP cannot wait for that.
    """

    @torch.enable_grad()
    def __init__(self, parameters: list[Tensor], options: DDPStrategy) -> None:
        super().__init__(parameters, options.root_device, options.communicator.data_parallel_group)
        self._is_static = options.static_graph
        self._arrived: set[int] = set()  # The indices of the parameters.
        self._never_used: list[Tensor] = []
        self._can_overlap: bool | None = None  # Unknown until the first backward pass.
        self._is_watching = self._is_reducing = False
        # These hooks come before DDP's, which must find the gradients dense.
        nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = [node.register_hook(partial(self._on_arrival, i)) for i, node in enumerate(nodes)]
        # As one more gradient, the summary costs no collective. A communication hook might round it, though.
        summary = torch.zeros(1 + len(parameters), dtype=self._summary_type, device=self._device)
        self._carried: list[Tensor] = [] if options.ddp_comm_hook else [nn.Parameter(summary)]
        gradients = [parameter.grad for parameter in parameters]
        holder = ParameterHolder([*self._carried, *parameters])
        holder.zero_grad()  # DDP would move them into its buckets, which the empty pass clears.
        self._ddp = DistributedDataParallel(
            holder,
            init_sync=False,
            process_group=self._group,
            bucket_cap_mb=options.bucket_cap_mb,
            gradient_as_bucket_view=options.gradient_as_bucket_view,
        )
        self._settle_buckets()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        if (hook := options.ddp_comm_hook) is not None:
            wrapper = options.ddp_comm_wrapper
            self._ddp.register_comm_hook(options.ddp_comm_state, wrapper(hook) if wrapper else hook)

    def _settle_buckets(self) -> None:
        """Run an empty pass from the last parameter to the first, from which DDP lays out its buckets.

        The layout decides how the sums are rounded, so it must not depend on where a run was resumed.
        """
        self._ddp.forward()
        for parameter in reversed(self._carried + self._parameters):
            _touch(parameter).backward()
        with self._ddp.no_sync():
            self._ddp.forward()

    def begin(self, loss: Tensor) -> Tensor:
        """Let DDP reduce the gradients during the backward pass from the returned loss, if it can."""
        if self._can_overlap is None:
            self._is_watching = self._can_overlap = True
        elif self._can_overlap:
            self._start_reducing()
            return loss + _touch(*self._never_used) if self._never_used else loss
        return loss

    def _start_reducing(self) -> None:
        if self._is_watching and self._is_static:
            self._never_used = self._missing()
        self._is_watching, self._is_reducing = False, True
        self._arrived.clear()
        self._ddp.forward()

    def _on_arrival(self, index: int, *_: object) -> None:
        if self._is_reducing:
            self._make_dense(index)
        elif not self._is_watching:
            return
        if index in self._arrived:
            self._can_overlap = False
            if self._is_reducing:
                raise RuntimeError(
                    f"A parameter of shape {list(self._parameters[index].shape)} got a second gradient in "
                    "one backward pass, after DDP had taken the first. It did not in the first update. "
                    "Call torch's checkpoint with use_reentrant=False."
                )
        self._arrived.add(index)

    def _missing(self) -> list[Tensor]:
        return [parameter for index, parameter in enumerate(self._parameters) if index not in self._arrived]

    @torch.enable_grad()  # It is off in a callback of a backward pass.
    def _average(self, summary: Tensor) -> Tensor:
        with_graph: dict[Tensor, Tensor] = {}  # From `create_graph=True`. DDP would warn of each, every time.
        if not self._is_reducing:
            with_graph = {p: p.grad for p in self._parameters if p.grad is not None and p.grad.requires_grad}
            for parameter, gradient in with_graph.items():
                parameter.grad = gradient.detach()
            self._start_reducing()
        if len(self._arrived) < len(self._parameters):
            _touch(*self._missing()).backward()
        for carrier in self._carried:
            carrier.grad = None
            torch.autograd.backward(carrier, summary)
        for parameter, gradient in with_graph.items():
            gradient.detach().copy_(parameter.grad)  # type: ignore[arg-type]
            parameter.grad = gradient
        self._is_reducing = False
        if len(self._arrived) < len(self._parameters):
            raise RuntimeError(
                "DDP has lost track of the parameters, which happens when they are moved to another device "
                "or type during a fit. Move a copy of the module."
            )
        self._arrived.clear()
        return self._carried[0].grad if self._carried else self._all_reduce(summary)  # type: ignore[return-value]

    def close(self) -> None:
        """Remove our hooks from the parameters. DDP removes its own when it is deleted."""
        for hook in self._hooks:
            hook.remove()
        del self._ddp
