"""The plain attributes of a run's objects, such as `self.temperature`, which no checkpoint restores.

`StartHooks` notes which of them a run has changed. After a resume it can then name those that differ,
and keep a start hook that runs again from changing those that already have the right values.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...core.callback import Callback
from ...core.datamodule import DataModule
from ...metrics.metric_objects import is_metric
from .snapshot import digest, is_dense, is_user_defined

Numbers = dict[str, int | float]
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_SMALL_BUFFER = 16  # Elements: a temperature or a counter, as opposed to a layer's statistics.


class Attributes:
    """Reads and sets attributes by names such as `module.dropout.p` and `datamodule.level`."""

    def __init__(
        self, module: nn.Module, datamodule: DataModule | None, callbacks: Sequence[Callback]
    ) -> None:
        self._module = module
        self._others: dict[str, object] = {"datamodule": datamodule} if datamodule is not None else {}
        for callback in callbacks:
            if is_user_defined(callback.state_dict) or is_user_defined(callback.on_save_checkpoint):
                self._others[f"callbacks.{type(callback).__name__}"] = callback

    def _owners(self) -> dict[str, object]:
        modules = self._module.named_modules(prefix="module")
        plain = {
            name: one for name, one in modules if not (is_metric(one) or isinstance(one, LazyModuleMixin))
        }
        return plain | self._others

    def numbers(self) -> Numbers:
        """Every attribute that is an int or a float. Bools are left out: hooks use them to act only once."""
        return {
            f"{path}.{name}": value
            for path, owner in self._owners().items()
            for name, value in vars(owner).items()
            if type(value) in (int, float)
        }

    def set_numbers(self, numbers: Mapping[str, int | float]) -> None:
        """Set attributes, on those objects that exist."""
        owners = self._owners()
        for key, value in numbers.items():
            path, _, name = key.rpartition(".")
            if path in owners:
                vars(owners[path])[name] = value

    def values(self) -> Numbers:
        """The numbers, and a digest of each tensor that the module holds outside its `state_dict`."""
        tensors = {name: value for name, value in vars(self._module).items() if isinstance(value, Tensor)}
        return self.numbers() | {f"module.{name}": digest(tensor) for name, tensor in tensors.items()}

    def small_buffers(self) -> dict[str, Tensor]:
        """Copies of the module's smallest buffers."""
        buffers = self._module.named_buffers()
        plain = ((name, buffer) for name, buffer in buffers if is_dense(buffer))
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
        return {
            f"{path}.{name}@{getattr(value, 'device', torch.device('cpu')).type}": value
            for path, owner in self._owners().items()
            for name, value in vars(owner).items()
            if type(value) in _GENERATORS and value is not torch.default_generator
        }
