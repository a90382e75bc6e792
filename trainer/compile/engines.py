"""Turning a function of tensors into something quick to replay: native code, or a CUDA graph."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.graph import CodeGen
from torch.overrides import TorchFunctionMode

from . import private

# From a batch's tensors to the results. It changes the state, which it reaches by itself, in place.
Update = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def record(update: Update, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Update:
    """A replay of `update`, for inputs like these. Recording runs it, and so moves the state."""
    return _cuda_graph(update, inputs, state) if state[0].is_cuda else _native(update, inputs, state)


def _native(update: Update, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Update:
    # Real tensors are traced by identity, so the state becomes inputs wherever the step finds it.
    trace = make_fx(lambda *tensors: tuple(update(tensors[: len(inputs)])))
    with ExitStack() as undo, _ForTheCompiler(undo):
        graph = trace(*inputs, *state)
    draws, detached = _lift_draws(graph), [tensor.detach() for tensor in state]
    with torch.no_grad():
        examples = [*(draw() for draw in draws), *(tensor.detach() for tensor in inputs), *detached]
        compiled = private.inductor(graph, examples)
    return lambda given: compiled(*[draw() for draw in draws], *given, *detached)


class _ForTheCompiler(TorchFunctionMode):
    """Traces two layers in another form, with the same results."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) > 1:
            function = _convolve
        elif function is torch.lstm:
            # The compiler cannot call oneDNN's, so it is unrolled: also if the backward pass recomputes it.
            flags = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
            self._undo.enter_context(flags)
        return function(*args, **kwargs or {})


def _convolve(images: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The compiler puts channels last, but misses a layer of one channel, whose two layouts are alike."""
    if images.ndim != 4 or images.shape[1] != 1 or 1 in (images.stride(1), weight.stride(1)):
        return torch.conv2d(images, weight, *args, **kwargs)
    channels_last = weight.squeeze(1).unsqueeze(-1).permute(0, 3, 1, 2)
    return torch.conv2d(images, channels_last, *args, **kwargs).contiguous()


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


def _cuda_graph(update: Update, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Update:
    gc.collect()  # Freeing an earlier graph in the middle of a capture would end it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Libraries set up their workspaces on a stream's first use.
        update([tensor.detach() for tensor in inputs])
    torch.cuda.current_stream().wait_stream(stream)
    # Other threads may go on pinning batches and writing checkpoints.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    try:
        with torch.cuda.stream(stream), capture:  # A capture that fails would stay on its stream.
            results = update([tensor.detach() for tensor in inputs])
    except RuntimeError as error:
        error.add_note('compile="static" cannot record an operator that waits for the GPU. Use compile=True.')
        raise

    def replay(given: Sequence[Tensor]) -> Sequence[Tensor]:
        for graph_input, tensor in zip(inputs, given, strict=True):
            graph_input.copy_(tensor)
        graph.replay()
        increment_version(state)  # So that autograd still notices a weight that changed under it.
        return results

    return replay
