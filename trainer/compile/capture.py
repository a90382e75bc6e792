"""Dynamo turns the step into a graph, and guards the Python state that went into it."""

import re
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from ..context import RunContext
from ..loops.steps import Arguments, Call
from ..optimization.automatic import loss_of
from ..utils import nested
from ..utils.messages import notice
from . import private
from .checks import check_graph, check_module, nodes_of
from .guards import ExtraGuards, Summaries, check_guards, difference, summarize
from .logs import HeldLogs, Logged
from .recording import Recording
from .refusal import TO_A_BUFFER, Refusal, Uncaptured, refusal

MOST_SHAPES = 16
_MOST_GRAPHS = 2 * MOST_SHAPES  # Then all are dropped, so that a value that keeps changing fills no memory.
_MOST_SINGLE_USES = 3  # The step is refused after this many recordings in a row that each ran only once.
# Dynamo's messages for a step that needs Python at run time, which is an error. After any other failure
# to capture it, the step runs uncompiled with a warning.
_NEEDS_PYTHON = re.compile(
    r"jump with TensorVariable|qualname: Random\.|RandomState|ObjectVariable\(Generator\)"
    r"|Tensor\.tolist|module: time|builtin print"
)

# These depend on nothing but a class, and Dynamo cannot follow them into `dataclasses`.
torch.compiler.assume_constant_result(nested.kind_of.__wrapped__)
torch.compiler.assume_constant_result(nested.field_names.__wrapped__)


def _mark_loss(loss: Tensor) -> Tensor:
    """Dynamo leaves this call in the graph, where it shows which tensor is the loss."""
    return loss.detach()


torch.compiler.allow_in_graph(_mark_loss)


def _entry(call: Call, logs: HeldLogs, batch: Any, batch_idx: int, optimizer_idx: int, hiddens: Any) -> Any:
    """The function that Dynamo captures. Run as plain Python, it gives `None` to say that no graph fits."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    output = call((batch, batch_idx, optimizer_idx, hiddens, 0))
    loss = loss_of(output)
    leaves: list[Any] = []
    structure = nested.flatten(output, leaves)
    # Detaching makes a returned parameter a result of the graph, which is copied before the update.
    leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    # Dynamo would fix the numbers and strings with which a returned sequence starts, so `logs` goes first.
    logged = [(logs, *arguments) for arguments in logs.take()]
    return structure, [logs, *leaves], logged, None if loss is None else _mark_loss(loss)


@dataclass
class _Graph:
    """One capture of the step, for batches of these shapes."""

    shapes: str
    module: GraphModule = field(init=False)
    """It returns what Dynamo needs, and then the loss or `None`."""
    code: list[str] = field(init=False)
    guards: Sequence[private.Guard] | None = None
    summaries: Summaries = field(init=False)
    recording: Recording | None = None
    replays: int = 0
    single_uses: int = 0
    """How many recordings in a row, before this one, were used for one step only."""
    dropped_for: str | None = None
    """The change, seen by `ExtraGuards`, after which this graph was no longer trusted."""


class CapturedStep:
    """One optimizer's training step. Dynamo picks the graph whose guards hold, and its `Recording` runs.

    Args:
        call: The step.
        record: Makes the recording of a graph, from the tensors that it is called with.
    """

    def __init__(
        self, call: Call, record: Callable[[GraphModule, Sequence[Tensor]], Recording], context: RunContext
    ) -> None:
        self._call, self._record, self._logs = call, record, HeldLogs(context.module)
        self._module, self._device = context.module, context.strategy.root_device
        self._latest: dict[str, _Graph] = {}  # By shapes, the graph that was recorded last.
        self._began = 0.0  # When the capture that is under way began.
        self._drop_graphs()
        self.recording: Recording
        """The one that was replayed last."""

    def _drop_graphs(self) -> None:
        """Dynamo keeps its graphs on a function's code object, so a copy of `_entry` starts with none."""
        self._entry = FunctionType(_entry.__code__.replace(), dict(globals()))
        self._graphs: list[_Graph] = []
        self._extra_guards = ExtraGuards()

    def run(self, arguments: Arguments) -> tuple[Any, list[Logged], Tensor | None]:
        """Run the update, and return the step's output, what it logged, and its loss."""
        if change := self._extra_guards.change():
            for graph in self._graphs:
                graph.dropped_for = change
            self._drop_graphs()
        with self._logs:
            result = private.call_if_captured(self._entry, self._call, self._logs, *arguments[:4])
            structure, leaves, logs, loss = result or self._capture_and_run(arguments)
        return nested.unflatten(structure, iter(leaves[1:])), [logged[1:] for logged in logs], loss

    def _capture_and_run(self, arguments: Arguments) -> Any:
        graph = self._begin_graph(arguments)
        # Dynamo keeps a back end forever, so the back end must hold no strong reference to the model.
        this, index = weakref.proxy(self), len(self._graphs) - 1

        def backend(module: GraphModule, examples: object) -> Callable[..., Sequence[Tensor]]:
            this._graphs[index].module, this._graphs[index].code = _prepare(module), _code_of(module)
            return lambda *inputs: this._replay(this._graphs[index], inputs)

        def keep_guards(entries: Sequence[Any]) -> list[bool]:
            guards = private.read_guards(entries)
            this._graphs[index].guards, this._graphs[index].summaries = guards, summarize(guards)
            this._extra_guards.add(guards)
            return list(map(private.is_needed, entries))

        options: dict[str, Any] = {"guard_filter_fn": keep_guards}
        compiled = torch.compile(self._entry, backend=backend, options=options, fullgraph=True, dynamic=False)
        try:
            with private.dynamo_options():
                result = compiled(self._call, self._logs, *arguments[:4])
        except Exception as error:
            if graph.guards is not None:  # The capture was complete.
                raise
            raise _not_captured(error) from error
        if result is None:
            raise Uncaptured("torch.compile is switched off in this process")
        check_module(self._module, self._device)  # The step may have added a gradient hook.
        return result

    def _begin_graph(self, arguments: Arguments) -> _Graph:
        batch, _, _, hiddens, _ = arguments
        tensors = [leaf for leaf in nested.leaves_of((batch, hiddens)) if isinstance(leaf, Tensor)]
        if any(tensor.is_nested for tensor in tensors):
            raise refusal("the batch holds a jagged tensor", "Pad it")
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        if len({*self._latest, shapes}) > MOST_SHAPES:
            raise refusal(f"the batches come in over {MOST_SHAPES} shapes", "Pad them to a few sizes")
        check_module(self._module, self._device)
        if len(self._graphs) >= _MOST_GRAPHS:
            self._drop_graphs()
        self._graphs.append(_Graph(shapes))
        self._began = time.perf_counter()
        return self._graphs[-1]

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """What Dynamo calls in place of the graph. The first call has the real tensors, and so records."""
        recording, change = graph.recording, None
        if recording is None or (change := recording.change(inputs)):
            recording = graph.recording = self._record_anew(graph, inputs, change)
        self.recording = recording
        graph.replays += 1
        return recording.replay(inputs)

    def _record_anew(self, graph: _Graph, inputs: Sequence[Tensor], change: str | None) -> Recording:
        began, self._began = self._began or time.perf_counter(), 0.0
        check_guards(graph.guards or ())
        check_graph(graph.module, self._device)
        check_module(self._module, self._device)
        latest, self._latest[graph.shapes] = self._latest.get(graph.shapes), graph
        if latest and latest.recording:
            change = change or latest.dropped_for or difference(latest.summaries, graph.summaries)
            graph.single_uses, graph.replays = latest.single_uses + 1 if latest.replays == 1 else 0, 0
            if graph.single_uses >= _MOST_SINGLE_USES:
                _, stack = graph.summaries.get(change, (None, ""))
                remedy = f"{TO_A_BUFFER}. Change Python state in on_train_batch_end"
                raise refusal(f"it depends on {change}, which changes at every step", remedy, stack)
            if latest.dropped_for and latest.code == graph.code and not latest.recording.change(inputs):
                return latest.recording  # Such as after a new attribute that the step does not read.
        recording = self._record(graph.module, inputs)
        again = f" again, since {change} changed," if change else ""
        notice(f"Compiled the update for {graph.shapes}{again} in {time.perf_counter() - began:.1f} s.")
        return recording


def _prepare(module: GraphModule) -> GraphModule:
    """Make Dynamo's graph return the loss as well, and make it fit to run without torch's own back end."""
    losses = [node.args[0] for node in module.graph.nodes if node.target is _mark_loss]
    output: Any = module.graph.output_node()
    output.args = ((*output.args[0], losses[0] if losses else None),)
    for part, node in nodes_of(module):
        if str(node.target) == "tag_activation_checkpoint":
            node.target = _run_checkpointed
            part.recompile()
        elif re.search("autograd_function_apply|hook", str(node.target)):
            # Dynamo has read their values too early, if the rest of the step goes on to change one.
            private.forbid_side_effects()
    module.recompile()
    return module


def _code_of(module: GraphModule) -> list[str]:
    """Equal for two graphs that run the same operations on the same kinds of tensor."""
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    kinds = [f"{t.dtype} {t.shape} {t.stride()} {t.requires_grad}" for t in examples if isinstance(t, Tensor)]
    return [*kinds, *(part.code for part in module.modules() if isinstance(part, GraphModule))]


def _run_checkpointed(body: GraphModule, *inputs: Tensor, **options: object) -> Any:
    """Replaces Dynamo's form of activation checkpointing, which would recompute with other random numbers."""
    if any(node.target is torch.nn.functional.batch_norm for _, node in nodes_of(body)):
        # A plain loop moves its statistics twice. The inputs go as a tuple, since some change in place.
        return checkpoint(lambda given: body.forward(*given), inputs, use_reentrant=False)
    return body.forward(*inputs)


def _not_captured(error: Exception) -> Refusal:
    """Why Dynamo could not make the step into one graph."""
    report = str(error).partition("from user code")[0]
    cause = re.sub(r"\n\s*Explanation:", ".", report, count=1).partition("\n")[0].rstrip(". ")
    if "side effects happened" in cause:
        cause = "it has a custom backward or a tensor's hook, and changes Python state that those may read"
    problem = f"Dynamo cannot capture training_step ({cause})"
    stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
    if not _NEEDS_PYTHON.search(report):
        return Uncaptured(problem, stack)
    remedy = "Keep the step to tensor operations, and do the rest in a hook such as on_train_batch_end"
    return refusal(problem, remedy, stack)
