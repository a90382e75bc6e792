"""The private API of torch that compilation uses. Each use has a test that fails if torch changes it."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OperatorMode", "each", "gradient_hooks", "inductor", "validates_distributions"]

OperatorMode = TorchDispatchMode
gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

_INDUCTOR_OPTIONS = {
    "cpp_wrapper": True,  # For a small model, calling the kernels from Python would take longer than they do.
    "fallback_random": True,  # Draw the numbers that the eager step would draw.
    "emulate_precision_casts": True,
}


def inductor(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile a graph of operators, which may change its inputs in place, to native code."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import make_fallback

    for node in graph.graph.nodes:
        node.meta.clear()  # A trace of real tensors leaves examples here that do not fit together.
    with config.patch(_INDUCTOR_OPTIONS):
        table = dict(select_decomp_table())
    if torch.get_num_threads() > 1:
        # Threads would sum an embedding's gradient in any order, and runs would differ.
        gradient = torch.ops.aten.embedding_dense_backward.default
        del table[gradient]
        make_fallback(gradient, warn=False, override_decomp=True)  # torch 2.11 does not do this by itself.
    compiled: Any = compile_fx(graph, list(inputs), config_patches=_INDUCTOR_OPTIONS, decompositions=table)
    return compiled  # type: ignore[no-any-return]


def each(operation: str, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """A tensor method on every tensor of a list, which on a GPU takes one kernel."""
    return getattr(torch, f"_foreach_{operation}")(tensors, *arguments)


def validates_distributions() -> bool:
    """Whether `torch.distributions` checks its arguments by default."""
    return torch.distributions.Distribution._validate_args
