"""Turning a function of tensors into something quick to replay: native code, or a CUDA graph."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.graph import CodeGen

from .. import rng
from ..utils.torch_private import copy_each, set_grad_enabled
from . import private
from .checks import nodes_of
from .refusal import refusal

# A function of tensors, which may change some of them in place. A replay need not raise their versions.
Update = Callable[..., Sequence[Tensor]]


@contextmanager
def preserved(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undo what the block does to these tensors and to the RNG state."""
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]
    try:
        with rng.preserved():
            yield
    finally:
        for tensor, before in saved:
            if not torch.equal(tensor, before):  # An expanded tensor cannot be written to.
                tensor.copy_(before)


def native(update: Update, tensors: Sequence[Tensor], step: GraphModule) -> Update:
    """Compile `update` to C++ for tensors like these. `step` is the graph that it calls."""
    examples = [tensor.detach() for tensor in tensors]
    with ExitStack() as undo:
        for part, node in nodes_of(step):
            if node.target is torch.conv2d:
                node.target = _convolve
                part.recompile()
            elif node.target is torch.lstm:  # The compiler cannot call oneDNN's, so it is unrolled.
                undo.enter_context(torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None))
        graph = make_fx(lambda *given: tuple(update(*given)), tracing_mode="fake")(*examples)
    draws = _lift_draws(graph)
    with torch.no_grad(), rng.preserved():
        compiled = private.inductor(graph, [*map(call, draws), *examples])

    def replay(*given: Tensor) -> Sequence[Tensor]:
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            return compiled(*map(call, draws), *given)  # type: ignore[no-any-return]
        finally:
            set_grad_enabled(was_enabled)

    return replay


def _convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`conv2d`, in channels-last if it has one input channel. The compiler converts only the others."""
    if input.ndim != 4 or input.shape[1] != 1 or 1 in (input.stride(1), weight.stride(1)):
        return torch.conv2d(input, weight, *args, **kwargs)
    channels_last = weight.squeeze(1).unsqueeze(-1).permute(0, 3, 1, 2)
    return torch.conv2d(input, channels_last, *args, **kwargs).contiguous()


def _lift_draws(module: GraphModule) -> Sequence[Callable[[], Tensor]]:
    """Make the graph's random tensors its first inputs, and return the functions that draw them.

    The compiler may lay a dropout mask out differently, which would give its elements other numbers.
    """
    graph, draws = module.graph, []
    first = next(iter(graph.nodes))
    for node in list(graph.nodes):
        name = str(node.target)
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()) or "attention" in name:
            continue
        name, sources = name.split(".")[1], node.all_input_nodes
        if sources and not (len(sources) == 1 and name.endswith(("_", "_like"))):
            break  # It draws by a tensor's values, as `multinomial` does. The rest must come after it.
        likes = [source.meta["val"] for source in sources]
        blanks = [torch.empty_strided(like.shape, like.stride(), dtype=like.dtype) for like in likes]
        draws.append(partial(node.target, *blanks, *node.args[len(blanks) :], **node.kwargs))
        with graph.inserting_before(first):
            drawn = graph.placeholder(f"drawn_{len(draws)}")
        if name.endswith("_"):
            node.target, node.args, node.kwargs = torch.ops.aten.copy_.default, (sources[0], drawn), {}
        else:
            node.target, node.args, node.kwargs = torch.ops.aten.clone.default, (drawn,), {}
    graph.set_codegen(CodeGen())  # Plain arguments, as many as there are now.
    module.recompile()
    return draws


def cuda_graph(
    update: Update, tensors: Sequence[Tensor], resident: list[int], written: list[int], kept: int
) -> Update:
    """Capture `update` as a CUDA graph, which reads and writes fixed addresses.

    Args:
        update: The function to capture.
        tensors: Examples of its arguments.
        resident: The positions of the arguments that keep their address. The others are copied in for
            each replay.
        written: The positions of the arguments that the update changes.
        kept: How many of the first results are copied out. The next replay overwrites the rest.
    """
    fixed = [
        tensor.detach() if i in resident else tensor.detach().clone() for i, tensor in enumerate(tensors)
    ]
    copied = [i for i in range(len(tensors)) if i not in resident]
    written = [i for i in written if i in copied]
    gc.collect()  # Freeing an earlier graph in the middle of a capture would end it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with preserved(fixed):
        host_rng_state = torch.get_rng_state()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Libraries set up their workspaces on a stream's first use.
            update(*fixed)
        torch.cuda.current_stream().wait_stream(stream)
        if not torch.equal(host_rng_state, torch.get_rng_state()):
            raise refusal("training_step draws random numbers on the host", "Draw them on the GPU")
        # Other threads may go on pinning batches and writing checkpoints.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(stream), capture:  # A capture that fails would stay on its stream.
                results = update(*fixed)
        except RuntimeError as error:
            raise refusal("an operator in it waits for the GPU", "Replace the operator") from error

    def replay(*given: Tensor) -> Sequence[Tensor]:
        if copied:
            copy_each([fixed[i] for i in copied], [given[i] for i in copied])
        graph.replay()
        if written:
            copy_each([given[i] for i in written], [fixed[i] for i in written])
        return [*(result.clone() for result in results[:kept]), *results[kept:]]

    return replay
