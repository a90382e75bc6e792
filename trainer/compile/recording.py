"""A captured step with its backward pass, clipping and optimizer update, recorded as one replay."""

import math
from collections.abc import Sequence
from itertools import islice
from operator import is_

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.fx import GraphModule

from ..context import RunContext
from ..optimization.accumulation import AccumulationWindow
from ..optimization.automatic import AutomaticOptimization
from ..utils.torch_private import version_of
from . import engines, private
from .refusal import refusal
from .rules import form_of, rules_for

_Outcome = tuple[list[Tensor], list[Tensor]]  # An update's results, and its inputs as it left them.


class Recording:
    """A replayable update. Making one leaves the weights and the RNG state as they were.

    Dynamo guards what the step reads. `change` checks the rest, which is what the optimizers hold.

    Args:
        window: The optimizers to step, and their parameters.
        graph: The step, as a function of all the tensors that it uses. Its last result is the loss.
        inputs: Those tensors. They are known by their position in this list.
    """

    def __init__(
        self,
        window: AccumulationWindow,
        optimization: AutomaticOptimization,
        context: RunContext,
        graph: GraphModule,
        inputs: Sequence[Tensor],
    ) -> None:
        self._graph, self._optimization, self._settings = graph, optimization, context.settings.updates
        self._leaves = {i: tensor for i, tensor in enumerate(inputs) if tensor.requires_grad}
        if any(not leaf.is_leaf or any(private.gradient_hooks(leaf)) for leaf in self._leaves.values()):
            problem = "training_step is given a tensor with a gradient hook or a history of its own"
            raise refusal(problem, "Compute it in the step, or detach it")
        parameters = set(window.parameters())
        # Those leaves that these optimizers update.
        self._owned = [i for i, leaf in self._leaves.items() if leaf in parameters]
        # With a single optimizer, a plain loop gives a gradient to every tensor that requires one.
        self._wanted = list(self._leaves) if len(optimization.windows) == 1 else self._owned

        versions = [version_of([tensor]) for tensor in inputs]
        expected = _try(lambda *given: self._differentiate(given), inputs)
        # The inputs that an update changes. Batch norm changes its statistics without raising their version
        # counters, but `_try` raises them when it copies the old values back.
        self._written = [i for i, t in enumerate(inputs) if version_of([t]) != versions[i]] + self._trained
        trained = [self._leaves[i] for i in self._trained]
        self._destinations = [(leaf, leaf in parameters) for leaf in trained]
        self._idle = parameters - set(trained)

        rules = {step: rules_for(step.optimizer, set(trained)) for step in window.optimizer_steps}
        self.left_out = [step for step in rules if rules[step] is None]
        """The optimizers whose own `step` must follow each replay."""
        self._optimizers = {step.optimizer: rules[step] is not None for step in rules}
        self._rules = [rule for found in rules.values() for rule in found or ()]
        self._state = [tensor for rule in self._rules for tensor in (rule.settings, *rule.state())]

        tensors = [*inputs, *self._state]
        self._resident: list[int] = []  # The tensors whose addresses a CUDA graph holds.
        if context.strategy.root_device.type == "cuda":
            self._resident = [
                i for i, t in enumerate(inputs) if t.requires_grad or isinstance(t, nn.Parameter)
            ]
            self._resident += range(len(inputs), len(tensors))
            self._replay = engines.cuda_graph(
                self._update, tensors, self._resident, self._written, self._count
            )
        else:
            self._replay = engines.native(self._update, tensors, graph)
        self._check(_try(self._replay, tensors), expected, context.precision.name in ("32-true", "64-true"))
        self._objects, self._forms = self._read_objects(inputs), list(map(form_of, self._optimizers))
        self._clipping = self._settings.clip_value, self._settings.clip_algorithm
        self._addresses = [tensors[i].data_ptr() for i in self._resident]

    def _differentiate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the step, the backward pass and the clipping. Return the step's results, then the gradients."""
        given = [t.detach().requires_grad_(i in self._leaves) for i, t in enumerate(inputs)]
        with torch.enable_grad():
            *results, loss = self._graph.forward(*given)
            if loss is not None and self._wanted:
                loss.backward(inputs=[given[i] for i in self._wanted])
            gradients = {i: gradient for i in self._wanted if (gradient := given[i].grad) is not None}
            if any(gradient.is_sparse for gradient in gradients.values()):
                raise refusal("a gradient is sparse", "Leave out the layer's sparse=True")
            if gradients:
                self._optimization.clip_parameters([given[i] for i in self._owned], None, None)
        # After `self.count += 1` the result is an input, and must stay that tensor. Others are copied,
        # once each, since a step may return a view of a parameter that the update is about to change.
        positions = {id(tensor): i for i, tensor in enumerate(given)}
        copied = {_memory_of(result): result for result in results if id(result) not in positions}
        offsets = {memory: len(given) + n for n, memory in enumerate(copied)}
        self._sources = [positions[id(r)] if id(r) in positions else offsets[_memory_of(r)] for r in results]
        self._trained, self._count = list(gradients), len(copied)
        return [*(result.detach().clone() for result in copied.values()), *gradients.values()]

    def _update(self, *tensors: Tensor) -> list[Tensor]:
        """What is recorded. It takes the step's inputs, then the tensors of each rule."""
        count = len(tensors) - len(self._state)
        results = self._differentiate(tensors[:count])
        gradients = zip(self._trained, results[self._count :], strict=True)
        pairs = {self._leaves[i]: (tensors[i], gradient) for i, gradient in gradients}
        state = iter(tensors[count:])
        with torch.no_grad():
            for rule in self._rules:
                parameters, their_gradients = zip(*(pairs[p] for p in rule.parameters), strict=True)
                rule.apply(parameters, their_gradients, list(islice(state, 1 + len(rule.state()))))
        return results

    def _check(self, replayed: _Outcome, eager: _Outcome, is_precise: bool) -> None:
        """Refuse a replay that does not give what the same operations give uncompiled."""
        (found, found_inputs), (expected, expected_inputs) = replayed, eager
        tolerance = 0.01 if is_precise else 0.2
        _compare("gradients", found[self._count :], expected[self._count :], tolerance)
        for i in range(self._count if is_precise else 0):  # In low precision, rounding may change an argmax.
            _compare("step's results", [found[i]], [expected[i]], tolerance)
        for i in set(self._written) - set(self._trained):
            _compare("buffers", [found_inputs[i]], [expected_inputs[i]], tolerance)

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the update, and return the step's results. `store_gradients` comes next."""
        for rule in self._rules:
            rule.refresh()
        replayed = self._replay(*inputs, *self._state)
        increment_version([inputs[i] for i in self._written])  # As an eager update would.
        self._gradients = replayed[self._count :]
        return list(map([*inputs, *replayed].__getitem__, self._sources))

    def store_gradients(self) -> None:
        """Leave the last replay's gradients in `.grad`. Those that no optimizer clears add up."""
        for parameter in self._idle:
            parameter.grad = None
        for (leaf, is_cleared), gradient in zip(self._destinations, self._gradients, strict=True):
            if is_cleared:
                leaf.grad = gradient
            else:
                leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad.add_(gradient)

    def change(self, inputs: Sequence[Tensor]) -> str | None:
        """Name what has changed since the recording, among the things that Dynamo does not guard, if any."""
        objects = self._read_objects(inputs)
        if len(objects) != len(self._objects) or not all(map(is_, objects, self._objects)):
            return "a parameter or an optimizer's state"
        if list(map(form_of, self._optimizers)) != self._forms:
            return "an optimizer's options"
        if (self._settings.clip_value, self._settings.clip_algorithm) != self._clipping:
            return "gradient clipping"
        if any(map(any, map(private.gradient_hooks, self._leaves.values()))):
            return "a gradient hook"
        if self._resident:
            resident = map([*inputs, *self._state].__getitem__, self._resident)
            return None if list(map(Tensor.data_ptr, resident)) == self._addresses else "a parameter's .data"
        return None

    def _read_objects(self, inputs: Sequence[Tensor]) -> list[object]:
        objects: list[object] = [inputs[i] for i in self._leaves]
        for optimizer, is_recorded in self._optimizers.items():
            for group in optimizer.param_groups:
                objects += group, *group["params"]
            if is_recorded:
                for state in optimizer.state.values():
                    objects += state.values()
        return objects


def _try(update: engines.Update, tensors: Sequence[Tensor]) -> _Outcome:
    """Run an update and undo it. Return copies of its results, and of the tensors as it left them."""
    with engines.preserved(tensors):
        return [t.detach().clone() for t in update(*tensors)], [t.detach().clone() for t in tensors]


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    """A key that is the same for a tensor and for `tensor.detach()`."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _compare(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Raise unless the lists agree, as one vector, to within a fraction of its length."""
    error = size = 0.0
    for pair in zip(found, expected, strict=True):
        ours, theirs = (t.to(torch.promote_types(t.dtype, torch.float64)).nan_to_num(0, 0, 0) for t in pair)
        error = math.hypot(error, (ours - theirs).norm().item())
        size = math.hypot(size, theirs.norm().item())
    if error > tolerance * (size + 1e-3):
        problem = f"it and the eager update disagree on the {name}, by {error:.3g} in {size:.3g}"
        raise refusal(
            problem, "Look in training_step for custom operators, and for dropout that is checkpointed"
        )
