"""The plain attributes of a run's objects, such as `self.temperature`, which no checkpoint restores.

`StartHooks` notes which of them a run has changed. After a resume it can then name those that differ,
and keep a start hook that runs again from changing those that already have the right values.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from ...context import RunContext
from ...metrics.metric_objects import is_metric
from ...optimization.wrappers import wrapper_chain
from ...rng import GENERATOR_TYPES
from ...utils.torch_private import non_persistent_buffers
from .snapshot import digest, is_dense_tensor, is_user_defined

Numbers = dict[str, int | float]
OPTIMIZERS = "optimizers."
"""The prefix of optimizers' attributes, such as a count of steps. Only these are restored by a resume."""
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_SMALL_BUFFER = 16  # Elements: a temperature or a counter, as opposed to a layer's statistics.


class Attributes:
    """Reads and sets attributes by names such as `module.dropout.p` and `datamodule.level`."""

    def __init__(self, context: RunContext) -> None:
        self._module = context.module
        self._clocks_at_start = {clock: clock() for clock in _CLOCKS}
        self._callbacks = {f"callbacks.{key}": one for key, one in context.callbacks_by_key.items()}
        self._others: dict[str, object] = {}
        if context.datamodule is not None:
            self._others["datamodule"] = context.datamodule
        for path, callback in self._callbacks.items():
            if is_user_defined(callback.state_dict) or is_user_defined(callback.on_save_checkpoint):
                self._others[path] = callback
        for index, optimizer in enumerate(context.optimizer_config.optimizers):
            for depth, member in enumerate(wrapper_chain(optimizer)):
                if len(wrapper_chain(member)) == 1:  # A wrapper's attributes are saved with its options.
                    self._others[f"{OPTIMIZERS}{index}.{depth}.{type(member).__name__}"] = member

    def _tables(self) -> dict[str, dict[str, Any]]:
        """Each object's attributes, in the dict that holds them."""
        modules = self._module.named_modules(prefix="module")
        plain = {
            name: one for name, one in modules if not (is_metric(one) or isinstance(one, LazyModuleMixin))
        }
        tables = {path: getattr(owner, "__dict__", {}) for path, owner in (plain | self._others).items()}
        if isinstance(self._module.hparams, dict):
            tables["module.hparams"] = self._module.hparams
        return tables

    def numbers(self) -> Numbers:
        """Every attribute that is an int or a float. Bools are left out: hooks use them to act only once."""
        return {
            f"{path}.{name}": value
            for path, table in self._tables().items()
            for name, value in table.items()
            if type(value) in (int, float)
        }

    def set_numbers(self, numbers: Mapping[str, int | float]) -> None:
        """Set attributes, on those objects that exist."""
        tables = self._tables()
        for key, value in numbers.items():
            path, _, name = key.rpartition(".")
            if path in tables:
                tables[path][name] = value

    def values(self) -> Numbers:
        """The numbers other than times, and a digest of each array outside the module's `state_dict`."""
        kinds = (Tensor, np.ndarray, np.number)
        tensors = {name: value for name, value in vars(self._module).items() if isinstance(value, kinds)}
        for path, layer in self._module.named_modules():
            for name, buffer in non_persistent_buffers(layer).items():
                # Large ones are left out: they are usually caches, such as rotary embeddings' tables.
                if buffer.numel() <= _SMALL_BUFFER:
                    tensors[f"{path}.{name}" if path else name] = buffer
        numbers = {name: value for name, value in self.numbers().items() if not self._is_time(value)}
        return numbers | {f"module.{name}": digest(tensor) for name, tensor in tensors.items()}

    def _is_time(self, value: int | float) -> bool:
        """Whether this was read from a clock during this fit, as by `self.started = time.time()`."""
        if isinstance(value, int) or value.is_integer():
            return False
        return any(start <= value <= clock() for clock, start in self._clocks_at_start.items())

    def small_buffers(self) -> dict[str, Tensor]:
        """Copies of the module's smallest buffers."""
        buffers = self._module.named_buffers()
        plain = ((name, buffer) for name, buffer in buffers if is_dense_tensor(buffer))
        return {name: buffer.detach().clone() for name, buffer in plain if buffer.numel() <= _SMALL_BUFFER}

    def changed_buffers(self, copies: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of the copies that `small_buffers` returned, those whose buffers differ now."""
        buffers = dict(self._module.named_buffers())
        return {name: old for name, old in copies.items() if not torch.equal(buffers.get(name, old), old)}

    def set_buffers(self, copies: dict[str, Tensor]) -> None:
        """Write copies that `small_buffers` returned back into their buffers."""
        for name, buffer in self._module.named_buffers():
            if name in copies and buffer.shape == copies[name].shape:
                buffer.detach().copy_(copies[name])

    def generators(self) -> dict[str, Any]:
        """The generators among the attributes. Names include the device, since a state fits only its kind."""
        tables = self._tables() | {path: vars(callback) for path, callback in self._callbacks.items()}
        return {
            f"{path}.{name}@{getattr(value, 'device', torch.device('cpu')).type}": value
            for path, table in tables.items()
            for name, value in table.items()
            if type(value) in GENERATOR_TYPES and value is not torch.default_generator
        }
