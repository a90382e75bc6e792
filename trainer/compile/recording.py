"""One update for one kind of batch: audited, recorded, compared with the eager one, and replayed."""

import math
import time
from collections.abc import Callable, Sequence
from enum import Enum
from numbers import Number
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .. import rng
from ..context import RunContext
from ..utils import nested
from ..utils.messages import describe
from . import engines, private
from .audit import Audit, Changing, without_value_checks
from .eager import EagerUpdate, Result
from .refusal import refusal
from .rules import Rule, form_of, rules_for

_CONSTANTS = (Number, str, bytes, Enum, type(None), nn.Module)
_requires_grad = attrgetter("requires_grad")


class Recording:
    """A replayable update. Making one leaves the weights and the RNG state as they were.

    Args:
        eager: The update to record.
        leaves: The leaves of the arguments of a step.
        names: Each leaf's name, for error messages.
    """

    def __init__(self, eager: EagerUpdate, leaves: list[Any], names: list[str], context: RunContext) -> None:
        began = time.perf_counter()
        self._eager, self._leaves, self._device = eager, leaves, context.strategy.root_device
        self._is_cuda = self._device.type == "cuda"
        self._positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._rules: list[Rule] = []
        self.left_out = list(eager.fast_steps)
        """The optimizers whose own `step` must follow each replay."""
        self.replays = 0
        audit = Audit(context.module, self._device)
        self._stand_ins = [None if v is None else Changing(names[i], i, audit) for i, v in enumerate(leaves)]
        self._saved, self._rng_state, self.lines = audit.tensors, rng.capture(), audit.lines
        try:
            inputs = self._copies()
            audit.run(lambda: eager.forward(self._around(inputs, self._stand_ins)), inputs)
            self._record_and_compare(context.precision.name in ("32-true", "64-true"))
        finally:
            self._rewind(self._saved)
        self._watch(audit)
        self._saved.clear()
        self._leaves = []
        self.seconds = time.perf_counter() - began

    def _copies(self) -> list[Tensor]:
        return [self._leaves[i].detach().clone() for i in self._positions]

    def _around(self, tensors: Sequence[Tensor], others: list[Any]) -> list[Any]:
        placed = dict(zip(self._positions, tensors, strict=True))
        return [placed.get(i, other) for i, other in enumerate(others)]

    def _rewind(self, values: dict[Tensor, Tensor]) -> None:
        with torch.no_grad():
            for tensor, before in values.items():
                if not torch.equal(tensor, before):  # An expanded constant cannot be written to.
                    tensor.copy_(before)
        rng.restore(self._rng_state)

    def _timed(self, run: Callable[[list[Any]], Any], start: dict[Tensor, Tensor]) -> tuple[Any, float]:
        """Run from these values on a copy of the batch, a few times, and say how long it takes."""
        seconds = []
        for _ in range(3):
            self._rewind(start)
            leaves = self._around(self._copies(), self._leaves)
            began = self._now()
            result = run(leaves)
            seconds.append(self._now() - began)
        return result, min(seconds)

    def _now(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _record_and_compare(self, is_precise: bool) -> None:
        eager, saved = self._eager, self._saved
        expected, eager_seconds = self._timed(eager.gradients, saved)
        expected = nested.map_tensors(expected, Tensor.clone)
        after_step = {tensor: tensor.detach().clone() for tensor in saved}
        self._trained = [parameter for parameter in eager.parameters if parameter.grad is not None]
        gradients = [parameter.grad for parameter in self._trained]
        self._rewind(saved)
        self._choose_rules()
        self._replay = engines.record(self._update, self._copies(), list(saved))
        found, replay_seconds = self._timed(self.replay, saved)
        tolerance = 0.01 if is_precise else 0.2
        _compare("loss", [found.loss], [expected.loss], tolerance)
        _compare("gradients", [parameter.grad for parameter in self._trained], gradients, tolerance)
        for tensor in after_step.keys() - set(self._trained):
            _compare("buffers", [tensor], [after_step[tensor]], tolerance)
        if is_precise:  # Or rounding would tip an argmax now and then.
            for (name, ours), (_, theirs) in zip(found.named(), expected.named(), strict=True):
                _compare(name, [ours], [theirs], tolerance)
        # From the same gradients: Adam makes full-sized moves of those that are only rounding errors.
        moved = [parameter.detach().clone() for parameter in self._trained]
        recorded = [fast_step for fast_step in eager.fast_steps if fast_step not in self.left_out]
        _, step_seconds = self._timed(
            lambda _: [fast_step.step() for fast_step in recorded], saved | after_step
        )
        _compare("weights", moved, self._trained, 1e-4)
        self.saving = eager_seconds + step_seconds - replay_seconds
        """The seconds by which a replay is quicker than the eager update."""

    def _choose_rules(self) -> None:
        is_sparse = any(p.grad is not None and p.grad.is_sparse for p in self._trained)
        if is_sparse:
            raise refusal("a gradient is sparse", "Leave out the layer's sparse=True")
        for fast_step in self._eager.fast_steps:
            if (rules := rules_for(fast_step.optimizer, set(self._trained))) is not None:
                self._rules += rules
                self.left_out.remove(fast_step)
        for tensor in (*self._eager.parameters, *(t for rule in self._rules for t in rule.tensors())):
            if tensor not in self._saved:
                self._saved[tensor] = tensor.detach().clone()

    def _update(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What is recorded. It gives the tensors among the step's results, then the gradients."""
        with without_value_checks():
            result = self._eager.gradients(self._around(inputs, self._stand_ins))
        outputs = self._learn_layout(result)
        # Copied before the update, since a step may return a parameter or a view of one.
        outputs = [tensor.clone() if self._is_state(tensor) else tensor for tensor in outputs]
        with torch.no_grad():
            for rule in self._rules:
                rule.apply()
        return outputs + [parameter.grad for parameter in self._trained if parameter.grad is not None]

    def _is_state(self, tensor: Tensor) -> bool:
        return any(tensor.untyped_storage() is other.untyped_storage() for other in self._saved)

    def _learn_layout(self, result: Result) -> list[Tensor]:
        """Note where each leaf of a result comes from: the graph, the step's arguments, or a constant."""
        leaves: list[Any] = []
        self._structure = nested.flatten(result.output, leaves)
        self._logs = [(name, options) for name, _, _, options in result.logs]
        leaves += [leaf for logged in result.logs for leaf in logged[1:3]] + [result.loss]
        tensors: dict[tuple[Any, ...], tuple[int, Tensor]] = {}
        self._constants, self._sources = leaves, []
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Changing):
                index = len(leaves) + leaf.position
            elif isinstance(leaf, Tensor):
                if leaf.device != self._device:
                    raise refusal(f"training_step gives a tensor on {leaf.device}", "Leave it on the GPU")
                number, _ = tensors.setdefault(_identity(leaf), (len(tensors), leaf))
                index = len(leaves) + len(self._stand_ins) + number
            elif not isinstance(leaf, _CONSTANTS):
                raise refusal(
                    f"training_step returns or logs {describe(leaf)}",
                    "Use tensors and numbers, in dicts, lists, tuples or dataclasses",
                )
            self._sources.append(index)
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._count = len(tensors)
        return [tensor.detach() for _, tensor in tensors.values()]

    def replay(self, leaves: list[Any]) -> Result:
        """Run the update on the leaves of a step's arguments."""
        for rule in self._rules:
            rule.refresh()
        results = self._replay([leaves[i] for i in self._positions])
        outputs = results[: self._count]
        if self._is_cuda:  # The next replay writes to the same memory.
            outputs = [tensor.clone() for tensor in outputs]
        if len(self._trained) < len(self._eager.parameters):
            self._eager.clear_gradients()
        for parameter, gradient in zip(self._trained, results[self._count :], strict=True):
            parameter.grad = gradient
        values = map([*self._constants, *leaves, *outputs].__getitem__, self._sources)
        output = nested.unflatten(self._structure, values)
        logs = [(name, next(values), next(values), options) for name, options in self._logs]
        return Result(output, logs, next(values))

    def _watch(self, audit: Audit) -> None:
        self._surroundings = surroundings = audit.surroundings()
        for fast_step in self._eager.fast_steps:
            optimizer = fast_step.optimizer
            surroundings.add_entry(vars(optimizer), "param_groups", follow=False)
            surroundings.add_entry(vars(optimizer), "state", follow=fast_step not in self.left_out)
            for group in optimizer.param_groups:
                surroundings.add_entry(group, "params")
        self._tensors = list(self._saved)
        self._traits = self._read_traits()

    def _read_traits(self) -> tuple[list[Any], ...]:
        optimizers = [fast_step.optimizer for fast_step in self._eager.fast_steps]
        return (
            [(len(optimizer.param_groups), form_of(optimizer)) for optimizer in optimizers],
            list(map(_requires_grad, self._tensors)),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(private.gradient_hooks, self._eager.parameters)),
        )

    def change(self) -> str | None:
        """What has changed, of all that the recording takes to be fixed; `None` if it still holds."""
        if (traits := self._read_traits()) == self._traits:
            return self._surroundings.change()
        names = ("an optimizer's options", "requires_grad", "a tensor's .data", "a gradient hook")
        return next(name for name, now, then in zip(names, traits, self._traits, strict=True) if now != then)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """The same for a tensor and its detached twin."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _compare(name: str, found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
    """Raise unless the lists agree, as one vector, to within a fraction of its length."""
    error = size = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, Tensor) and ours.shape == theirs.shape:
            wide = torch.complex128 if theirs.is_complex() else torch.float64
            ours, theirs = (t.detach().to(wide).nan_to_num(0, 0, 0) for t in (ours, theirs))
            error = math.hypot(error, (ours - theirs).norm().item())
            size = math.hypot(size, theirs.norm().item())
        elif isinstance(theirs, Tensor) or (ours is not theirs and repr(ours) != repr(theirs)):
            error = math.inf
    if error > tolerance * (size + 1e-3):
        raise refusal(
            f"it and the eager update disagree on the {name}, by {error:.3g} in {size:.3g}",
            "Look in training_step for hidden state and for an RNG state that is restored",
        )
