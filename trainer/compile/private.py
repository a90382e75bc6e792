"""The private API of torch that `compile="static"` uses.

There is no public way to do the same. On a torch that lacks one of these names the module still imports,
so that `compile=True` works, and `compile="static"` is refused.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..utils.torch_private import find
from .refusal import refusal

_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_FOREACH_OPERATIONS = ("add", "add_", "addcdiv_", "addcmul_", "mul", "mul_", "sqrt", "sub_")
_NAMES = (
    _DISPATCH_MODE,
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:ops.aten._to_copy",
    "torch.distributions:Distribution._validate_args",
    *(f"torch:_foreach_{operation}" for operation in _FOREACH_OPERATIONS),
)
_INDUCTOR_NAMES = (
    "torch._inductor.config:patch",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.decomposition:select_decomp_table",
    "torch._inductor.lowering:make_fallback",
)

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

    OperatorMode = TorchDispatchMode
else:
    OperatorMode = find(_DISPATCH_MODE) or object
gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

_INDUCTOR_OPTIONS = {
    "cpp_wrapper": True,  # For a small model, calling the kernels from Python would take longer than they do.
    "fallback_random": True,  # Draw the numbers that the eager step would draw.
    "emulate_precision_casts": True,
}


def check_names(names: Sequence[str] = _NAMES) -> None:
    """Refuse `compile="static"` if this torch lacks one of the names."""
    for name in names:
        if find(name) is None:
            problem = f"recording needs {name.replace(':', '.')}, which torch {torch.__version__} lacks"
            raise refusal(problem, "Install an older torch")


def inductor(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile a graph of operators, which may change its inputs in place, to native code."""
    check_names(_INDUCTOR_NAMES)  # Only now, since they take seconds to import and a GPU needs none.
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
