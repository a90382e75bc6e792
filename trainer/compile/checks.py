"""What `compile="static"` refuses in a run's settings, in the module, and in the graph of its step."""

import inspect

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.optim import LBFGS, Optimizer

from treadle.callbacks import LearningRateMonitor, TerminateOnNaN

from ..context import RunContext
from ..core.hooks import overrides
from ..utils import nested
from . import private
from .refusal import TO_A_BUFFER, Uncaptured, refusal

MID_UPDATE_HOOKS = (
    "on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward",
    "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step",
)  # fmt: skip
# These only read the loss and the rates, which they can do as well right after the update.
_READ_ONLY_HOOKS = (LearningRateMonitor.on_before_backward, TerminateOnNaN.on_before_backward)
_FROM_HOST_DATA = (torch.tensor, torch.as_tensor, "new_tensor")


def check_run(context: RunContext) -> None:
    """Refuse the settings, optimizers and hooks that need Python in the middle of an update."""
    private.check_names()
    if context.strategy.world_size > 1:
        raise refusal("several processes must exchange gradients in the middle of it", "Set devices=1")
    if context.precision.scaler is not None:
        raise refusal('"16-mixed" skips those that overflow', 'Set precision="bf16-mixed"')
    if context.settings.torch.detect_anomaly:
        raise refusal("detect_anomaly must look at each operation as it runs", "Turn it off")
    if (device := context.strategy.root_device).type not in ("cpu", "cuda"):
        raise refusal(f"none can be recorded on {device}", "Train on a CPU or with CUDA")
    for optimizer in context.optimizer_config.optimizers:
        if isinstance(optimizer, LBFGS):
            raise needs_closure(optimizer)
    for owner in (context.module, *context.callbacks):
        for name in MID_UPDATE_HOOKS:
            if overrides(owner, name) and getattr(type(owner), name) not in _READ_ONLY_HOOKS:
                code = getattr(inspect.unwrap(getattr(owner, name)), "__code__", None)
                raise refusal(
                    f"{type(owner).__name__}.{name} must run in the middle of it",
                    "Move its work to on_train_batch_end, where the gradients are still there",
                    f'File "{code.co_filename}", line {code.co_firstlineno}' if code else "",
                )


def needs_closure(optimizer: Optimizer) -> RuntimeError:
    """The refusal of an optimizer that moves the weights and then asks for the loss again."""
    name = type(optimizer).__name__
    return refusal(f"{name} evaluates the loss several times in one", "Choose another optimizer")


def check_module(module: nn.Module, device: torch.device) -> None:
    """Refuse layers and parameters that do something which no graph shows."""
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise refusal(f"{name} is lazy and has no shape yet", "Run the layer once, in setup")
        if any(private.gradient_hooks(parameter)):
            raise refusal(f"a hook on the gradient of {name} would not run in it", "Remove the hook")
    for name, layer in module.named_modules():
        if device.type == "cuda" and isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
            raise refusal(f"cuDNN may replace the dropout state of {name}", "Put nn.Dropout between layers")


def nodes_of(graph: GraphModule) -> list[tuple[GraphModule, Node]]:
    """The nodes of a graph and of those inside it, such as a custom backward, each with its own graph."""
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    return [(part, node) for part in parts for node in part.graph.nodes]


def check_graph(graph: GraphModule, device: torch.device) -> None:
    """Refuse an operation that Dynamo captures, but that a replay with fixed shapes cannot repeat."""
    for _, node in nodes_of(graph):
        user = next(iter(node.users), node) if node.op == "placeholder" else node
        if found := _problem_of(node, device):
            raise refusal(f"training_step {found[0]}", found[1], user.stack_trace or "")
        if device.type != "cpu" and node.op == "placeholder" and node.users and _is_on_host(node):
            problem = "a CUDA graph cannot read a tensor or a numpy value on the host, only a buffer"
            raise Uncaptured(problem, user.stack_trace or "")


def _problem_of(node: Node, device: torch.device) -> tuple[str, str] | None:
    """What the step does at this node, and the remedy, if it must be refused."""
    results = _examples(node)
    tensors = [result for result in results if isinstance(result, Tensor)]
    given = [t for source in node.all_input_nodes for t in _examples(source) if isinstance(t, Tensor)]
    if node.op == "placeholder" and not tensors:
        return "uses batch_idx, which changes at every step", TO_A_BUFFER
    if any(isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) for result in results):
        return "reads a tensor's value in Python", "Keep it a tensor: self.log and torch.where take one"
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        return "uses a sparse or jagged tensor", "Make it dense"
    if any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape):
        return "makes a tensor whose shape depends on values", "Multiply by a mask instead"
    if node.target in (Tensor.set_, "set_") or "shallow_copy_data_" in str(node.target):
        return "assigns to .data", "Change the tensor in place"
    if device.type == "cpu" or node.op == "placeholder" or not tensors:
        return None
    comes_from_host = all(tensor.is_cpu for tensor in given) if given else node.target in _FROM_HOST_DATA
    if (given or comes_from_host) and comes_from_host != _is_on_host(node):
        return "copies between the host and the GPU", "Keep the tensor in a buffer"
    return None


def _examples(node: Node) -> list[object]:
    """The stand-ins that Dynamo made for a node's results. They have a shape and a device but no values."""
    return nested.leaves_of(node.meta.get("example_value"))


def _is_on_host(node: Node) -> bool:
    tensors = [result for result in _examples(node) if isinstance(result, Tensor)]
    return bool(tensors) and all(tensor.is_cpu for tensor in tensors)
