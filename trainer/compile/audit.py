"""Running a step once under watch, to learn what it uses and whether a replay can replace it."""

import dis
import gc
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from inspect import getattr_static
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .. import rng
from ..core.module import Module
from ..utils import nested
from . import private
from .refusal import Line, is_users, refusal, users_line
from .surroundings import Surroundings

TO_A_BUFFER = "Keep the value in a buffer, and fill that in a hook such as on_train_batch_start"
_TO_A_HOOK = "Return what is needed, and do this in on_train_batch_end"
_PYTHON_RNGS = ("numpy", "random")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_READS = {"item", "tolist", "numpy", "__array__", "__repr__", "__format__"}
_GET_GRAD, _SET_DATA = getattr_static(Tensor, "grad").__get__, getattr_static(Tensor, "data").__set__
# The Trainer's attributes that are the same in every training step of a fit.
_STEADY = {
    "training", "validating", "testing", "predicting", "evaluating", "sanity_checking", "state", "strategy",
    "precision", "global_rank", "local_rank", "node_rank", "world_size", "num_nodes", "num_devices",
    "is_global_zero", "max_epochs", "max_steps", "accumulate_grad_batches", "fast_dev_run", "datamodule",
}  # fmt: skip


class Changing:
    """Stands for a Python value that differs between batches. A step may log or return it, but not use it."""

    def __init__(self, name: str, position: int, audit: "Audit") -> None:
        self._name, self.position, self._audit = name, position, audit

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        action = f"uses {self._name}, a Python value that changes from batch to batch"
        raise self._audit.report_problem(action, "Pass it as a tensor, in the batch or in a buffer")

    __bool__ = __int__ = __float__ = __index__ = __str__ = __hash__ = __len__ = __iter__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __getitem__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __and__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rand__ = _refuse
    __getattr__ = __format__ = __divmod__ = _refuse


@contextmanager
def without_value_checks() -> Iterator[None]:
    """Turn off those of torch's checks of arguments that read a tensor's values."""
    validates = private.validates_distributions()
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with _BlindOneHot():
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)


class _BlindOneHot(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_one_hot if function is nn.functional.one_hot else function)(*args, **kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


class Audit:
    """Runs a step once, and records the tensors and names that it uses, and its first problem."""

    def __init__(self, module: Module, device: torch.device) -> None:
        self._module, self.device = module, device
        self.tensors: dict[Tensor, Tensor] = {}
        """Each tensor from outside that the step used, with a copy of what it held before."""
        self.lines: dict[str, Line | None] = {}
        """Each name that the code mentioned, with the user's line that assigns it or last mentions it."""
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._codes: set[CodeType] = set()
        self._stored: set[str] = set()
        self._problem: RuntimeError | None = None
        self._line: Line | None = None
        self._before = Surroundings()
        self._rng_state = rng.capture(_PYTHON_RNGS)

    def run(self, step: Callable[[], Any], inputs: Sequence[Tensor]) -> None:
        """Run the step, and raise if it did something that a replay would not repeat."""
        self._before.add(self._module, "self")
        self._before.add(self._module.training_step, "training_step")
        trainable = self._trainable()
        with _Reads(self), without_value_checks(), _Operators(self, inputs), ExitStack() as undo:
            if gc.isenabled():  # A collection runs finalizers and callbacks, which are not the step's doing.
                undo.callback(gc.enable)
                gc.disable()
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            step()
        self._check_rng_state()
        if name := self._before.change() or (trainable != self._trainable() and "requires_grad"):
            self.report_problem(
                f"changes Python state ({name})",
                _TO_A_HOOK,
                self.lines.get(name) or self.lines.get(f"{name}_"),
            )
        for name, value in self.surroundings().reached.values():
            if isinstance(value, _GENERATORS):
                self.report_problem(
                    f"draws from {name}", "Draw with torch.rand and its like", self.lines.get(name)
                )
        if self._problem is not None:
            raise self._problem

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._module.parameters()]

    def surroundings(self) -> Surroundings:
        """The Python state that the step may have read, as it is now."""
        found = Surroundings(self.lines)
        found.add((self._module, self._module.training_step), "self")
        if (datamodule := self._module.trainer.datamodule) is not None and "datamodule" in self.lines:
            found.add(datamodule, "datamodule")
        for (_, name), home in self._globals.items():
            found.add_entry(home, name)
        return found

    def report_problem(self, action: str, remedy: str, line: Line | None = None) -> RuntimeError:
        """Note and return the first problem. It is raised after the step, which could otherwise catch it."""
        self._problem = self._problem or refusal(f"training_step {action}", remedy, line or users_line())
        return self._problem

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if is_users(code.co_filename):
            return self._on_line
        if not str(frame.f_globals.get("__name__")).startswith("treadle.trainer"):
            if code not in self._codes:
                self._codes.add(code)
                names = [name for name in code.co_names + code.co_consts if isinstance(name, str)]
                self.lines.update({name: self.lines.get(name) for name in names})
        elif code.co_name not in _STEADY:
            self.report_problem(f"uses the Trainer's {code.co_name}", TO_A_BUFFER)
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._check_rng_state()
        if event != "line":
            return self._on_line
        self._line = users_line(frame)
        for operation, name in _mentions(frame.f_code).get(frame.f_lineno, ()):
            if name not in self._stored:
                self.lines[name] = self._line
            if operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self._stored.add(name)
            if operation.endswith("_GLOBAL") and (id(frame.f_globals), name) not in self._globals:
                self._meet_global(frame.f_globals, name)
            if name == "print":
                self.report_problem("prints", _TO_A_HOOK, self._line)
        return self._on_line

    def _meet_global(self, home: dict[str, Any], name: str) -> None:
        self._globals[id(home), name] = home
        self._before.add_entry(home, name)
        value = home.get(name)
        origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if origin in ("time", "datetime"):
            self.report_problem("reads the clock", TO_A_BUFFER, self._line)

    def _check_rng_state(self) -> None:
        if self._problem is None and rng.capture(_PYTHON_RNGS) != self._rng_state:
            self.report_problem(
                "draws from random or numpy.random", "Draw with torch.rand and its like", self._line
            )


@lru_cache(maxsize=256)
def _mentions(code: CodeType) -> dict[int | None, list[tuple[str, str]]]:
    """The names and strings on each line, with the instruction that has them."""
    found = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, str) and instruction.positions and "FAST" not in instruction.opname:
            found[instruction.positions.lineno].append((instruction.opname, instruction.argval))
    return found


_STAY_IN_TENSORS = "Keep it a tensor: self.log takes one, and torch.where chooses by one"


class _Reads(TorchFunctionMode):
    """Sees the ways from a tensor to Python that are no operator."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in nested.leaves_of((args, kwargs)):
            if isinstance(leaf, Changing):
                leaf._refuse()
        if (name := getattr(function, "__name__", None)) in _READS:
            self._audit.report_problem(f"reads a tensor's value with {name}()", _STAY_IN_TENSORS)
        elif function == _GET_GRAD and isinstance(args[0], nn.Parameter):
            self._audit.report_problem("reads the last update's gradients", "Read them in on_train_batch_end")
        elif function == _SET_DATA:
            self._audit.report_problem("assigns to .data", "Change the tensor in place")
        return function(*args, **kwargs or {})


class _Operators(private.OperatorMode):
    """Sees every operator, and so every tensor."""

    def __init__(self, audit: Audit, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._audit, self._own = audit, WeakTensorKeyDictionary(dict.fromkeys(inputs))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        audit, given = self._audit, nested.leaves_of((args, kwargs))
        is_literal = operator is torch.ops.aten.lift_fresh.default  # From `torch.tensor`.
        for tensor in given if not is_literal else ():
            if isinstance(tensor, Tensor) and tensor not in self._own and tensor not in audit.tensors:
                audit.tensors[tensor] = tensor.detach().clone()
                if tensor.device != audit.device:
                    audit.report_problem(
                        f"uses a tensor on {tensor.device}", "Make it a buffer of the module"
                    )
        if torch.Tag.data_dependent_output in operator.tags:
            audit.report_problem("reads a tensor's value in Python", _STAY_IN_TENSORS)
        if _has_open_shape(operator, args, kwargs or {}):
            audit.report_problem("makes a tensor whose shape depends on values", "Multiply by a mask instead")
        result = operator(*args, **kwargs or {})
        made = [leaf for leaf in nested.leaves_of(result) if isinstance(leaf, Tensor)]
        self._own.update(dict.fromkeys(made))
        is_moved = operator is torch.ops.aten._to_copy.default and args[0].device != result.device
        if is_moved or (is_literal and result.is_cuda):
            audit.report_problem("copies between the host and the GPU", "Keep the tensor in a buffer")
        if torch.Tag.nondeterministic_seeded in operator.tags and (
            made[0].device != audit.device or any(isinstance(leaf, torch.Generator) for leaf in given)
        ):
            audit.report_problem("draws from another generator", f"Draw on {audit.device}, with no generator")
        return result


def _has_open_shape(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
