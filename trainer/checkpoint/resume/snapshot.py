"""Short-lived copies of a run's state, with which `StartHooks` undoes a hook, and digests of that state."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...accelerator import local_shard
from ...optimization.checkpointing.options import OptionsSnapshot
from ...optimization.config import OptimizerConfig
from ...optimization.wrappers import wrapper_chain
from ...rng import derive_seed
from ...utils import nested, omega

Digests = dict[str, dict[str, int]]
"""For each `Undoable` by name, a digest of each entry of its `state_dict`."""

# The names of the undoables that are not callbacks. Checkpoints store digests under these names.
WEIGHTS = "state_dict"
DATAMODULE = "datamodule"
USER_ENTRIES = "on_save_checkpoint"
_SAMPLES = 16  # About this many of a tensor's elements go into its digest.


def is_user_defined(function: object) -> bool:
    """Whether a method is defined outside Treadle. Treadle's own callbacks are written to be resumed."""
    return str(getattr(function, "__module__", "")).partition(".")[0] != "treadle"


@dataclass
class Undoable:
    """An object whose state a hook may change, and the two methods that read and restore that state."""

    name: str
    state_dict: Callable[[], Mapping[Any, Any]]
    load_state_dict: Callable[[dict[Any, Any]], object]

    def read(self) -> Mapping[Any, Any]:
        """The state. It is empty if `state_dict` fails, as it may until a start hook has set things up."""
        with suppress(AttributeError, KeyError, IndexError, TypeError, AssertionError, RuntimeError):
            state = self.state_dict()
            if isinstance(state, Mapping):
                return state
        return {}


def digests_in(checkpoint: Mapping[str, Any]) -> Digests:
    """The digests of the callbacks', the DataModule's and the user's own entries in a checkpoint."""
    states = {**checkpoint.get("callbacks", {}), DATAMODULE: checkpoint.get("datamodule")}
    not_the_users = ("state_dict", "optimizer_states", "loop", "callbacks")
    states[USER_ENTRIES] = {key: value for key, value in checkpoint.items() if key not in not_the_users}
    return {name: digests_of(state) for name, state in states.items() if isinstance(state, Mapping)}


def digests_of(state: Mapping[Any, Any]) -> dict[str, int]:
    """A digest of each entry of a `state_dict`."""
    return {str(key): digest(value) for key, value in state.items()}


def digest(value: Any) -> int:
    """A number that is the same for equal values in any process. It reads only a sample of a tensor."""
    return derive_seed(*map(_sample, _leaves_of(value)))


def _is_leaf(value: Any, parents: tuple[int, ...]) -> bool:
    """A config is a leaf, since reading its items runs resolvers and may fail. So is the end of a cycle."""
    cls: type = type(value)
    return nested.kind_of(cls) == "leaf" or omega.is_config(value) or id(value) in parents


def _leaves_of(value: Any, parents: tuple[int, ...] = ()) -> list[Any]:
    if _is_leaf(value, parents):
        return [value]
    parents += (id(value),)
    return [leaf for _, child in nested.items(value) for leaf in _leaves_of(child, parents)]


def _map_leaves(value: Any, function: Callable[[Any], Any], parents: tuple[int, ...] = ()) -> Any:
    if _is_leaf(value, parents):
        return function(value)
    cls: type = type(value)
    parents += (id(value),)
    children = {key: _map_leaves(child, function, parents) for key, child in nested.items(value)}
    if nested.kind_of(cls) == "sequence":
        return getattr(cls, "_make", cls)(list(children.values()))
    return nested.replace(value, children)


def _sample(leaf: Any) -> object:
    if type(leaf) is int:
        return hex(leaf)  # `repr` refuses a very long one.
    if omega.is_config(leaf):
        return digest(omega.to_stored(leaf)["content"])
    if isinstance(leaf, Tensor):
        leaf = local_shard(leaf)
    if is_dense_tensor(leaf):
        leaf = leaf.detach().resolve_conj()
    if is_dense_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype != object):
        flat = leaf.reshape(-1)
        stride = len(flat) // _SAMPLES + 1
        return tuple(leaf.shape), flat[::stride].tolist()
    if isinstance(leaf, set | frozenset):
        return sorted(map(digest, leaf))
    if isinstance(leaf, deque | list) and type(leaf) is not list:  # A plain list is a leaf only in a cycle.
        return [digest(item) for item in leaf]
    is_simple = leaf is None or isinstance(leaf, int | float | str | bytes | np.generic)
    return leaf if is_simple else type(leaf).__name__


def is_dense_tensor(leaf: Any) -> bool:
    """Whether this is an ordinary dense tensor that has its values."""
    is_tensor = type(leaf) in (Tensor, nn.Parameter)
    return is_tensor and leaf.layout is torch.strided and not (leaf.is_quantized or leaf.is_meta)


class _SavedValue:
    """A copy of one entry. Its tensors are copied to the host, so that the device holds no second set."""

    def __init__(self, value: Any) -> None:
        self._value = _map_leaves(value, _copy_if_mutable)
        # The copy of a cycle leads back to the original, where a walk of the copy has to end.
        self._cycle_ends = tuple(id(leaf) for leaf in _leaves_of(value) if not _is_leaf(leaf, ()))
        self._copies = [tensor.to("cpu", copy=True) for tensor in _tensors_in(value)]
        self.digest = digest(value)

    def equals(self, value: Any) -> bool:
        """Whether `value` is what was saved, bit for bit."""
        tensors = _tensors_in(value)
        is_alike = digest(value) == self.digest and len(tensors) == len(self._copies)
        return is_alike and all(map(_has_same_bits, tensors, self._copies))

    def restore(self) -> Any:
        """The entry as it was. Its tensors are new, since the hook may have kept the old ones elsewhere."""
        copies = iter(self._copies)

        def rebuild(tensor: Tensor) -> Tensor:
            if is_dense_tensor(tensor):
                return next(copies).to(tensor.device)
            if is_dense_tensor(local_shard(tensor)):  # It is sharded.
                tensor = tensor.detach().clone()
                local_shard(tensor).copy_(next(copies))
            return tensor

        return _map_leaves(
            self._value, lambda leaf: rebuild(leaf) if isinstance(leaf, Tensor) else leaf, self._cycle_ends
        )


def _copy_if_mutable(leaf: Any) -> Any:
    is_mutable = isinstance(leaf, np.ndarray | set | deque | list) or omega.is_config(leaf)
    return copy.copy(leaf) if is_mutable and type(leaf) is not list else leaf


def _tensors_in(value: Any) -> list[Tensor]:
    local = (local_shard(leaf) for leaf in _leaves_of(value) if isinstance(leaf, Tensor))
    return [tensor.detach() for tensor in local if is_dense_tensor(tensor)]


def _has_same_bits(tensor: Tensor, saved: Tensor) -> bool:
    first, second = (one.cpu().resolve_conj().resolve_neg().contiguous().view(-1) for one in (tensor, saved))
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


class Snapshot:
    """The state of one `Undoable`, taken before a hook runs."""

    def __init__(self, undoable: Undoable) -> None:
        self.name = undoable.name
        self._undoable = undoable
        self._saved = {key: _SavedValue(value) for key, value in undoable.read().items()}

    def changed_keys(self) -> list[Any]:
        """The entries that differ now."""
        now = self._undoable.read()
        return [key for key, saved in self._saved.items() if key not in now or not saved.equals(now[key])]

    def forget_unchanged(self) -> None:
        """Free the copies of the entries that have not changed."""
        self._saved = {key: self._saved[key] for key in self.changed_keys()}

    def restore(self, at_stop: Digests) -> list[str]:
        """Undo the changes since the snapshot, and return the keys that had any.

        `at_stop` has the digests of the stopped run. A change that brought an entry to its value in that
        run stands: the hook was restoring it, as one that swaps averaged weights back out does.
        """
        if not self._saved:
            return []
        stop_digests = at_stop.get(self.name, {})
        state = dict(self._undoable.read())
        undone = []
        for key in self.changed_keys():
            saved, stop_digest = self._saved[key], stop_digests.get(str(key))
            hook_restored_it = (
                key in state and saved.digest != stop_digest and digest(state[key]) == stop_digest
            )
            if not hook_restored_it:
                state[key] = saved.restore()
                undone.append(key)
        if self.name == WEIGHTS and WEIGHTS in at_stop:  # Remove a layer that the hook added a second time.
            added = [key for key in state if key not in self._saved and key not in stop_digests]
            state = {key: value for key, value in state.items() if key not in added}
            undone += added
        if undone:
            self._undoable.load_state_dict(state)
        return list(map(str, undone))


class OptimizerSnapshot:
    """The optimizers' parameter groups, options and state, and their schedulers, before a hook runs."""

    def __init__(self, module: nn.Module, config: OptimizerConfig) -> None:
        self._module = module
        self._optimizers = config.optimizers
        self._options = OptionsSnapshot(config)
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        self._groups = [
            [(group, list(group["params"])) for group in optimizer.param_groups]
            for optimizer in self._optimizers
        ]
        # An optimizer that wraps another may share its `state`, which is then copied only once.
        layers = [layer for optimizer in self._optimizers for layer in wrapper_chain(optimizer)]
        self._state_owners = [(layer, layer.state) for layer in layers if hasattr(layer, "state")]
        states = {id(state): state for _, state in self._state_owners}
        self._states = [
            (state, {key: _SavedValue(value) for key, value in state.items()}) for state in states.values()
        ]

    def have_options_changed(self) -> bool:
        """Whether the groups are the same ones, but an option such as the learning rate differs now."""
        counts = [len(optimizer.param_groups) for optimizer in self._optimizers]
        return counts == [len(groups) for groups in self._groups] and not self._options.is_current()

    def restore(self, max_groups: Sequence[int] | None, removed: Collection[Tensor]) -> None:
        """Undo all changes. New groups stay, up to `max_groups`, unless their parameters were `removed`."""
        parameters = dict(self._module.named_parameters())
        # If the hook has replaced a layer, each old parameter is replaced by the one that has its name now.
        replacements: dict[Any, Any] = {old: parameters.get(name, old) for old, name in self._names.items()}
        for index, (optimizer, groups) in enumerate(zip(self._optimizers, self._groups, strict=True)):
            for group, members in groups:
                group["params"] = [replacements.get(parameter, parameter) for parameter in members]
            limit = max_groups[index] if max_groups else None
            added = optimizer.param_groups[len(groups) : limit]
            added = [group for group in added if not any(one in removed for one in group["params"])]
            optimizer.param_groups[:] = [*(group for group, _ in groups), *added]
        for layer, state in self._state_owners:
            if layer.state is not state:  # The hook has reset the optimizer by assigning a new `state`.
                layer.state = state
        for state, saved in self._states:
            for key, value in saved.items():
                now = state.pop(key, None)
                state[replacements.get(key, key)] = now if value.equals(now) else value.restore()
        self._options.restore()
