"""The private API of torch that `compile="static"` uses.

There is no public way to do the same. On a torch that lacks one of these names the module still imports,
so that `compile=True` works, and `compile="static"` is refused.
"""

import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.compiler.config
from torch import Tensor
from torch.fx import GraphModule

from ..utils.torch_private import find
from .refusal import refusal

# By default Dynamo skips some guards, since it assumes that what they check never changes.
_STRICT_OPTIONS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "side_effect_replay_policy": "warn",  # See `forbid_side_effects`.
    "use_numpy_random_stream": True,  # Otherwise it would draw from torch in place of `numpy.random`.
}
# A torch without one of these refuses more steps, or is slower.
_HELPFUL_OPTIONS = {
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,
    "recompile_limit": 64,
    "specialize_float": True,  # With these two, a number that is only logged or returned needs no guard.
    "specialize_int": True,
}
_INDUCTOR_OPTIONS = {
    "cpp_wrapper": True,  # For a small model, calling the kernels from Python would take longer than they do.
    "fallback_random": True,  # Draw the numbers that the eager step would draw.
    "emulate_precision_casts": True,
    "pattern_matcher": False,  # It would undo `_add_after_product`.
    "size_asserts": False,  # Dynamo's guards have checked the sizes.
}
# Guards on Treadle's own functions, and on tables that only describe hooks which have a guard already.
_NEEDLESS_GUARDS = re.compile(
    r"^G\['(__import_treadle|__builtins|nested'|torch')|'log'\]\.__def|_with_kwargs$"
)
_SIDE_EFFECTS = "While compiling, we found certain side effects"
_FOREACH_OPERATIONS = ("add", "add_", "addcdiv_", "addcmul_", "mul", "mul_", "sqrt", "sub_")
_NAMES = (
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:_C._dynamo.eval_frame.set_eval_frame",
    "torch._dynamo.config:patch",
    *(f"torch._dynamo.config:{option}" for option in _STRICT_OPTIONS),
    *(f"torch:_foreach_{operation}" for operation in _FOREACH_OPERATIONS),
)
_INDUCTOR_NAMES = (
    "torch._inductor.config:patch",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.compile_fx:compile_fx_inner",
    "torch._inductor.decomposition:select_decomp_table",
    "torch._inductor.lowering:make_fallback",
)

gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Guard(NamedTuple):
    """One of Dynamo's checks: an expression, its value, the kind of check, and where the step read it."""

    source: str
    value: Any
    kind: str
    stack: str


def check_names(names: Sequence[str] = _NAMES) -> None:
    """Refuse `compile="static"` if this torch lacks one of the names."""
    for name in names:
        if find(name) is None:
            problem = f"recording needs {name.replace(':', '.')}, which torch {torch.__version__} lacks"
            raise refusal(problem, "Install an older torch")


@contextmanager
def dynamo_options() -> Iterator[None]:
    """The settings under which Dynamo captures a step."""
    config = torch._dynamo.config
    helpful = {name: value for name, value in _HELPFUL_OPTIONS.items() if hasattr(config, name)}
    # As a symbol, `batch_idx` can be stored or returned without becoming a constant.
    symbols = torch.compiler.config.patch(dynamic_sources="L['batch_idx']")  # type: ignore[attr-defined]
    with config.patch(_STRICT_OPTIONS | helpful), symbols, warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"Dynamo (does not know|detected a call)|{_SIDE_EFFECTS}")
        yield


def forbid_side_effects() -> None:
    """Called by a back end, it fails the capture if the step changes any Python state but `HeldLogs`."""
    warnings.filterwarnings("error", rf'{_SIDE_EFFECTS}.*check: \[(?!"[^"]*\._held"\])')


def read_guards(entries: Sequence[Any]) -> list[Guard]:
    """Those of the entries that Dynamo passes to a `guard_filter_fn` that are about an object."""
    guards = []
    for entry in entries:
        if "___from_numpy" in entry.name:  # Dynamo builds each guard again, and would trip over this one.
            entry.orig_guard.obj_weakref = None
        if entry.has_value:
            stack = "".join(traceback.format_list(entry.orig_guard.user_stack or []))
            guards.append(Guard(entry.name, entry.value, entry.guard_type, stack))
    return guards


def is_needed(entry: Any) -> bool:
    """Whether to keep a guard. Each takes time at every step."""
    return not _NEEDLESS_GUARDS.search(entry.name)


def call_if_captured(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run a graph that Dynamo has for this function, if one's guards hold, and otherwise the function.

    It never compiles, and takes a fraction of the time that the wrapper from `torch.compile` does.
    """
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_eval_frame(False)
    try:
        return function(*arguments)
    finally:
        set_eval_frame(before)


def inductor(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Compile a graph of operators to native code. The caller raises the versions of what that changes."""
    check_names(_INDUCTOR_NAMES)  # Only now, since they take seconds to import and a GPU needs none.
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import make_fallback

    for node in graph.graph.nodes:
        node.meta.clear()  # The compiler makes its own examples, which must not meet the trace's.
    with config.patch(_INDUCTOR_OPTIONS):
        table = dict(select_decomp_table())
    table[torch.ops.aten.addmm.default] = _add_after_product
    if torch.get_num_threads() > 1:
        # Threads would sum an embedding's gradient in any order, and runs would differ.
        gradient = torch.ops.aten.embedding_dense_backward.default
        del table[gradient]
        make_fallback(gradient, warn=False, override_decomp=True)  # torch 2.11 does not do this by itself.
    signature = len(inputs), _count_results(graph)
    direct: Any = None

    def compile_inner(inner: GraphModule, examples: Sequence[Any], **options: Any) -> Any:
        # torch's wrappers slow a small update down, and are needed only to change the signature.
        nonlocal direct
        is_same = (len(examples), _count_results(inner)) == signature
        code = compile_fx_inner(inner, examples, **options)
        direct = getattr(code, "current_callable", None) if is_same else None
        return code

    wrapped: Any = compile_fx(graph, list(inputs), compile_inner, _INDUCTOR_OPTIONS, decompositions=table)
    return wrapped if direct is None else lambda *tensors: direct(list(tensors))


def _add_after_product(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    """`addmm` first copies the bias to every row. Added afterwards, it joins the next kernel."""
    return NotImplemented if factors or left.itemsize < 4 else torch.mm(left, right) + bias


def _count_results(graph: GraphModule) -> int:
    results: Any = graph.graph.output_node().args[0]
    return len(results)


def each(operation: str, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """A tensor method on every tensor of a list, which on a GPU takes one kernel."""
    return getattr(torch, f"_foreach_{operation}")(tensors, *arguments)
