"""Short-lived copies of the state that checkpoints hold, with which the effects of a hook are undone."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.callbacks import ModelCheckpoint, Timer

from ...accelerator import local_shard
from ...context import RunContext
from ...core.callback import Callback
from ...core.datamodule import DataModule
from ...core.hooks import overrides
from ...core.hyperparameters import checkpoint_entries
from ...optimization.configuration import OptimizerConfig
from ...optimization.optimizer_state import save_optimizer
from ...optimization.options_snapshot import OptionsSnapshot
from ...optimization.wrappers import layers_of
from ...utils import nested
from ...utils.rng import derive_seed

# A digest for each entry of each part, by the part's name and the entry's key.
Digests = dict[str, dict[str, int]]
WEIGHTS, DATAMODULE, EXTRAS = "state_dict", "datamodule", "on_save_checkpoint"
_SAMPLES = 16  # About this many of a tensor's elements go into its digest.


def is_users(function: object) -> bool:
    """Whether a method is defined outside Treadle. Treadle's own callbacks are written to be resumed."""
    return str(getattr(function, "__module__", "")).partition(".")[0] != "treadle"


@dataclass
class StatefulPart:
    """Something with a `state_dict` and a `load_state_dict`."""

    name: str
    state_dict: Callable[[], Mapping[Any, Any]]
    load_state_dict: Callable[[dict[Any, Any]], object]

    def read(self) -> Mapping[Any, Any] | None:
        """The state, or `None` if there is none yet: a `state_dict` may need what a start hook creates."""
        with suppress(AttributeError, KeyError, IndexError, TypeError, AssertionError, RuntimeError):
            state = self.state_dict()
            return state if isinstance(state, Mapping) else None
        return None


def stateful_parts(
    context: RunContext,
    configuration: OptimizerConfig,
    callbacks: Sequence[Callback],
    datamodule: DataModule | None,
) -> list[StatefulPart]:
    """The user's stateful objects, in the order in which a checkpoint is loaded into them."""
    module, found = context.module, []
    if datamodule is not None and overrides(datamodule, "state_dict"):
        found.append(StatefulPart(DATAMODULE, datamodule.state_dict, datamodule.load_state_dict))
    for owner in (datamodule, module, *callbacks):
        if owner is not None and is_users(owner.on_save_checkpoint) and is_users(owner.on_load_checkpoint):
            arguments = (module.trainer, module) if isinstance(owner, Callback) else ()
            methods: tuple[Any, Any] = owner.on_save_checkpoint, owner.on_load_checkpoint
            save, load = (partial(method, *arguments) for method in methods)
            found.append(_extras(context, configuration, save, load))
    found.append(StatefulPart(WEIGHTS, module.state_dict, partial(_load_weights, context)))
    keys = [callback.state_key for callback in callbacks]
    for index, (key, callback) in enumerate(zip(keys, callbacks, strict=True)):
        # These two take over a folder and start a clock in `on_train_start`, which must stand.
        if is_users(callback.state_dict) and not isinstance(callback, ModelCheckpoint | Timer):
            twins = keys[:index].count(key)
            name = f"{key}#{twins}" if twins else key
            found.append(StatefulPart(name, callback.state_dict, callback.load_state_dict))
    return found


def _extras(
    context: RunContext,
    configuration: OptimizerConfig,
    save: Callable[[Any], None],
    load: Callable[[Any], None],
) -> StatefulPart:
    """The entries that one object's `on_save_checkpoint` adds to a checkpoint."""

    optimizers = (
        configuration.optimizers if context.strategy.world_size == 1 else []
    )  # They would be gathered.

    def standard_entries() -> dict[str, Any]:
        return {
            "epoch": context.progress.epoch,
            "global_step": context.progress.global_step,
            "state_dict": context.module.state_dict(),
            "optimizer_states": [save_optimizer(context, optimizer) for optimizer in optimizers],
            "lr_schedulers": [config.state.capture() for config in configuration.schedulers],
            "callbacks": {},
            **checkpoint_entries(context.module),
        }

    def added_entries() -> dict[str, Any]:
        checkpoint = standard_entries()
        standard = set(checkpoint)
        save(checkpoint)
        return {key: value for key, value in checkpoint.items() if key not in standard}

    return StatefulPart(EXTRAS, added_entries, lambda entries: load(standard_entries() | entries))


def _load_weights(context: RunContext, state: dict[str, Any]) -> None:
    """Load a `state_dict`, into a module that may have gained layers or resized tensors since."""
    module = context.module
    current = module.state_dict(keep_vars=True)
    for name, value in list(current.items()):
        if name not in state:
            _remove(module, name, state)
            del current[name]
            continue
        if is_dense(value) and is_dense(state[name]) and value.shape != state[name].shape:
            value.data, value.grad = state[name].to(value.device), None
        current[name] = state[name]
    context.strategy.load_model_state(module, current, strict=False)


def _remove(module: nn.Module, name: str, kept: Mapping[str, Any]) -> None:
    """Delete the outermost attribute on the way to `name` that holds nothing of `kept`."""
    owner, prefix = module, ""
    for attribute in name.split("."):
        prefix += f"{attribute}."
        if not hasattr(owner, attribute):
            return
        if not any(key.startswith(prefix) for key in kept):
            delattr(owner, attribute)
            return
        owner = getattr(owner, attribute)


def digests_of(state: Mapping[Any, Any] | None) -> dict[str, int]:
    """A digest of each entry of a `state_dict`."""
    return {str(key): digest(value) for key, value in (state or {}).items()}


def digest(value: Any) -> int:
    """A number that is the same for equal values in any process. It reads only a sample of a tensor."""
    return derive_seed(*map(_sample, nested.leaves_of(value)))


def _sample(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        leaf = local_shard(leaf)
    if is_dense(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
        flat = (leaf.detach().resolve_conj() if isinstance(leaf, Tensor) else leaf).reshape(-1)
        return tuple(leaf.shape), flat[:: len(flat) // _SAMPLES + 1].tolist()
    if isinstance(leaf, set | frozenset):
        return sorted(map(digest, leaf))
    if isinstance(leaf, deque | list):
        return [digest(item) for item in leaf]
    is_simple = leaf is None or isinstance(leaf, int | float | str | bytes | np.generic)
    return leaf if is_simple else type(leaf).__name__


def is_dense(leaf: Any) -> bool:
    """Whether this is an ordinary dense tensor that has its values."""
    is_tensor = type(leaf) in (Tensor, nn.Parameter)
    return is_tensor and leaf.layout is torch.strided and not (leaf.is_quantized or leaf.is_meta)


class _SavedValue:
    """One entry as it was. Its tensors are copied to the host, so the accelerator holds no second set."""

    def __init__(self, value: Any) -> None:
        mutable = (np.ndarray, set, deque, list)
        self._value = nested.map_leaves(
            value, lambda leaf: copy.copy(leaf) if isinstance(leaf, mutable) else leaf
        )
        self._copies = [tensor.to("cpu", copy=True) for tensor in _tensors_in(value)]
        self.digest = digest(value)

    def equals(self, value: Any) -> bool:
        """Whether `value` is what was saved, bit for bit."""
        tensors = _tensors_in(value)
        is_alike = digest(value) == self.digest and len(tensors) == len(self._copies)
        return is_alike and all(map(_has_same_bits, tensors, self._copies))

    def restore(self) -> Any:
        """The entry as it was. Its tensors are new, since a hook may have handed the old ones on."""
        copies = iter(self._copies)

        def rebuild(tensor: Tensor) -> Tensor:
            if is_dense(tensor):
                return next(copies).to(tensor.device)
            if is_dense(local_shard(tensor)):  # It is sharded.
                tensor = tensor.detach().clone()
                local_shard(tensor).copy_(next(copies))
            return tensor

        return nested.map_tensors(self._value, rebuild)


def _tensors_in(value: Any) -> list[Tensor]:
    local = (local_shard(leaf) for leaf in nested.leaves_of(value) if isinstance(leaf, Tensor))
    return [tensor.detach() for tensor in local if is_dense(tensor)]


def _has_same_bits(tensor: Tensor, saved: Tensor) -> bool:
    first, second = (one.cpu().resolve_conj().resolve_neg().contiguous().view(-1) for one in (tensor, saved))
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


class Snapshot:
    """The state of one part, before a hook runs."""

    def __init__(self, part: StatefulPart) -> None:
        self.part = part
        self._saved = {key: _SavedValue(value) for key, value in (part.read() or {}).items()}

    def changed_keys(self) -> list[Any]:
        """The entries that differ now."""
        now = self.part.read() or {}
        return [key for key, saved in self._saved.items() if key not in now or not saved.equals(now[key])]

    def forget_unchanged(self) -> None:
        """Free the copies of the entries that are as they were."""
        self._saved = {key: self._saved[key] for key in self.changed_keys()}

    def restore(self, at_stop: Mapping[str, int] | None) -> list[str]:
        """Undo the changes since the snapshot, and return the keys that had any.

        `at_stop` has the digests of the stopped run. A change that brought an entry to its value in that
        run stands: the hook was restoring it, as one that swaps averaged weights back out does.
        """
        if not self._saved:
            return []
        state, undone = dict(self.part.read() or {}), []
        for key in self.changed_keys():
            saved, wanted = self._saved[key], (at_stop or {}).get(str(key))
            if key not in state or not saved.digest != wanted == digest(state[key]):
                undone.append(key)
                state[key] = saved.restore()
        if at_stop is not None and self.part.name == WEIGHTS:  # A layer that was added once more.
            added = [key for key in state if key not in self._saved and key not in at_stop]
            state = {key: value for key, value in state.items() if key not in added}
            undone += added
        if undone:
            self.part.load_state_dict(state)
        return list(map(str, undone))


class OptimizerSnapshot:
    """The optimizers' parameter groups, settings and state, and their schedulers, before a hook runs."""

    def __init__(self, module: nn.Module, configuration: OptimizerConfig) -> None:
        self._module, self._optimizers, self._rates = (
            module,
            configuration.optimizers,
            OptionsSnapshot(configuration),
        )
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        self._groups = [
            [(group, list(group["params"])) for group in optimizer.param_groups]
            for optimizer in self._optimizers
        ]
        layers = [layer for optimizer in self._optimizers for layer in layers_of(optimizer)]
        states = {id(layer.state): layer.state for layer in layers if hasattr(layer, "state")}
        self._states = [
            (state, {key: _SavedValue(value) for key, value in state.items()}) for state in states.values()
        ]

    def has_other_settings(self) -> bool:
        """Whether a setting of a group that was there differs now."""
        counts = [len(optimizer.param_groups) for optimizer in self._optimizers]
        return counts == [*map(len, self._groups)] and not self._rates.is_current()

    def restore(self, most_groups: Sequence[int] | None, removed: Collection[Tensor]) -> None:
        """Undo all changes. New groups stay, up to `most_groups`, unless their parameters were `removed`."""
        parameters = dict(self._module.named_parameters())
        # If the hook has replaced a layer, each of its parameters gives way to the one that has its name now.
        heirs: dict[Any, Any] = {old: parameters.get(name, old) for old, name in self._names.items()}
        for index, (optimizer, groups) in enumerate(zip(self._optimizers, self._groups, strict=True)):
            for group, members in groups:
                group["params"] = [heirs.get(parameter, parameter) for parameter in members]
            added = optimizer.param_groups[len(groups) : most_groups[index] if most_groups else None]
            added = [group for group in added if not any(one in removed for one in group["params"])]
            optimizer.param_groups[:] = [*(group for group, _ in groups), *added]
        for state, saved in self._states:
            for key, value in saved.items():
                now = state.pop(key, None)
                state[heirs.get(key, key)] = now if value.equals(now) else value.restore()
        self._rates.restore()
