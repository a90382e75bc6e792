"""A captured step with its backward pass, clipping and optimizer update, recorded as one replay."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import chain, islice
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
from .rules import Rule, form_of, rules_for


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
        self._is_cuda = context.strategy.root_device.type == "cuda"
        self._optimizers = [fast_step.optimizer for fast_step in window.optimizer_steps]
        self._leaves = {i: tensor for i, tensor in enumerate(inputs) if tensor.requires_grad}
        if any(not leaf.is_leaf or any(private.gradient_hooks(leaf)) for leaf in self._leaves.values()):
            problem = "training_step is given a tensor with a gradient hook or a history of its own"
            raise refusal(problem, "Compute it in the step, or detach it")
        parameters = set(window.parameters())
        self._owned = [i for i, leaf in self._leaves.items() if leaf in parameters]
        # With a single optimizer, a plain loop gives a gradient to every tensor that requires one.
        self._wanted = list(self._leaves) if len(optimization.windows) == 1 else self._owned
        self._resident = [i for i, t in enumerate(inputs) if t.requires_grad or isinstance(t, nn.Parameter)]
        self._rules: list[Rule] = []
        self.left_out = list(window.optimizer_steps)
        """The optimizers whose own `step` must follow each replay."""
        self._record_and_compare(inputs, parameters, context.precision.name in ("32-true", "64-true"))
        self._objects, self._values = self._read_objects(inputs), self._read_values(inputs)

    def _differentiate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the step, the backward pass and the clipping. Return the step's results, then the gradients."""
        given = [t.detach().requires_grad_(i in self._leaves) for i, t in enumerate(inputs)]
        with torch.enable_grad():
            *results, loss = self._graph.forward(*given)
            if loss is not None and self._wanted:
                loss.backward(inputs=[given[i] for i in self._wanted])
                self._optimization.clip_parameters([given[i] for i in self._owned], None, None)
        gradients = {i: gradient for i in self._wanted if (gradient := given[i].grad) is not None}
        self._trained = list(gradients)
        # After `self.count += 1` the result is an input, and must stay that tensor. Others are copied,
        # once each, since a step may return a view of a parameter that the update is about to change.
        positions = {id(tensor): i for i, tensor in enumerate(given)}
        copied = {_memory_of(result): result for result in results if id(result) not in positions}
        offsets = {memory: len(given) + n for n, memory in enumerate(copied)}
        self._sources = [positions[id(r)] if id(r) in positions else offsets[_memory_of(r)] for r in results]
        self._result_count = len(copied)
        return [*(result.detach().clone() for result in copied.values()), *gradients.values()]

    def _update(self, *tensors: Tensor) -> list[Tensor]:
        """What is recorded. It takes the step's inputs, then the tensors of each rule."""
        count = len(tensors) - len(self._state)
        results = self._differentiate(tensors[:count])
        gradients = zip(self._trained, results[self._result_count :], strict=True)
        pairs = {self._leaves[i]: (tensors[i], gradient) for i, gradient in gradients}
        state = iter(tensors[count:])
        with torch.no_grad():
            for rule in self._rules:
                parameters, their_gradients = zip(*(pairs[p] for p in rule.parameters), strict=True)
                rule.apply(parameters, their_gradients, list(islice(state, 1 + len(rule.state()))))
        return results

    def _record_and_compare(
        self, inputs: Sequence[Tensor], parameters: set[Tensor], is_precise: bool
    ) -> None:
        """Record the update, and refuse it unless it gives what the uncompiled one does."""
        versions = [version_of([tensor]) for tensor in inputs]
        expected, expected_inputs, eager_seconds = self._try(lambda: self._differentiate(inputs), inputs)
        if any(tensor.is_sparse for tensor in expected):
            raise refusal("a gradient is sparse", "Leave out the layer's sparse=True")
        # Undoing the step raises the versions that it did not, such as those of batch norm's statistics.
        self._written = [i for i, t in enumerate(inputs) if version_of([t]) != versions[i]] + self._trained
        trained = [self._leaves[i] for i in self._trained]
        self._idle = parameters - set(trained)
        self._destinations = [(leaf, leaf in parameters) for leaf in trained]
        recorded = []
        for fast_step in list(self.left_out):
            if (rules := rules_for(fast_step.optimizer, set(trained))) is not None:
                self._rules += rules
                self.left_out.remove(fast_step)
                recorded.append(fast_step)
        self._recorded = [fast_step.optimizer for fast_step in recorded]
        self._state = [tensor for rule in self._rules for tensor in (rule.settings, *rule.state())]
        tensors = [*inputs, *self._state]
        if self._is_cuda:
            resident = {*self._resident, *range(len(inputs), len(tensors))}
            self._replay = engines.cuda_graph(
                self._update, tensors, resident, self._written, self._result_count
            )
        else:
            self._replay = engines.native(self._update, tensors, self._graph)
        found, found_inputs, replay_seconds = self._try(lambda: self._replay(*tensors), tensors)

        count, tolerance = self._result_count, 0.01 if is_precise else 0.2
        _compare("gradients", found[count:], expected[count:], tolerance)
        for ours, theirs in zip(found[:count], expected[:count], strict=True):
            if is_precise:  # Or rounding would tip an argmax now and then.
                _compare("step's results", [ours], [theirs], tolerance)
        for i in set(range(len(inputs))) - set(self._trained):
            _compare("buffers", [found_inputs[i]], [expected_inputs[i]], tolerance)

        def step_eagerly() -> list[Tensor]:
            for i in self._trained:
                inputs[i].detach().copy_(expected_inputs[i])  # The step itself may have changed a weight.
            for fast_step in recorded:
                fast_step.step()
            return trained

        # From the same gradients: Adam makes full-sized moves of those that are only rounding errors.
        gradients = dict(zip(trained, found[count:], strict=True))
        for parameter in parameters:
            parameter.grad = gradients.get(parameter)
        weights, _, step_seconds = self._try(step_eagerly, tensors)
        _compare("weights", [found_inputs[i] for i in self._trained], weights, 1e-4)
        self._saving = eager_seconds + step_seconds - replay_seconds

    def _try(
        self, run: Callable[[], Sequence[Tensor]], tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], float]:
        """Run and undo it a few times. Return copies of its results and of `tensors`, and its least time."""
        seconds = []
        for _ in range(3):
            with engines.preserved(tensors):
                began = self._now()
                results = run()
                seconds.append(self._now() - began)
                results, after = ([t.detach().clone() for t in group] for group in (results, tensors))
        return list(results), after, min(seconds)

    def _now(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def gain(self, cost: float) -> str:
        """A sentence on what a replay saves, and when that pays for `cost` seconds of compiling."""
        if self._saving <= 0:
            return "It is no quicker than the eager update."
        steps = math.ceil(cost / self._saving)
        return f"It saves about {self._saving * 1e6:,.0f} µs a step, and so pays after {steps:,} steps."

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the update, and return the step's results. `store_gradients` comes next."""
        for rule in self._rules:
            rule.refresh()
        replayed = self._replay(*inputs, *self._state)
        increment_version([inputs[i] for i in self._written])  # For autograd's check of in-place changes.
        self._gradients = replayed[self._result_count :]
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
        """What has changed, of all that this takes to be fixed and Dynamo does not guard, or `None`."""
        objects = self._read_objects(inputs)
        if len(objects) != len(self._objects) or not all(map(is_, objects, self._objects)):
            return "a parameter or an optimizer's state"
        if (values := self._read_values(inputs)) == self._values:
            return None
        return next(name for name in values if values[name] != self._values[name])

    def _read_objects(self, inputs: Sequence[Tensor]) -> list[object]:
        objects: list[object] = list(map(inputs.__getitem__, self._leaves))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                objects += group, *group["params"]
        for optimizer in self._recorded:
            objects += chain.from_iterable(map(dict.values, optimizer.state.values()))
        return objects

    def _read_values(self, inputs: Sequence[Tensor]) -> dict[str, object]:
        resident = chain(map(inputs.__getitem__, self._resident), self._state) if self._is_cuda else ()
        return {
            "an optimizer's options": list(map(form_of, self._optimizers)),
            "gradient clipping": (self._settings.clip_value, self._settings.clip_algorithm),
            "a gradient hook": any(chain.from_iterable(map(private.gradient_hooks, self._leaves.values()))),
            "a parameter's .data": list(map(Tensor.data_ptr, resident)),  # A CUDA graph holds addresses.
        }


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    """The same for a tensor and its detached twin."""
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
        raise refusal(problem, "Look in training_step for custom operators and for draws on the host")
