"""The lists in which steps collect outputs for a hook at the end of the epoch, as is usual in Lightning.

A checkpoint from within an epoch or a validation holds them, or the hook would see only the later batches.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from operator import is_
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from ...context import RunContext
from ...core.hooks import Hook
from ...utils import nested
from ...utils.messages import first_few, notice
from ..storage import serialize

_CONTAINERS = (list, dict, defaultdict, OrderedDict)
_END_HOOKS = (
    "training_epoch_end",
    "on_train_epoch_end",
    "validation_epoch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_epoch_result",
)
_FRAMEWORKS = ("treadle", "lightning", "pytorch_lightning")
_MAX_BYTES = 4 * 2**20  # For a checkpoint of a fit that goes on, which may be kept as the best.
_BYTES_PER_ARRAY = 256  # What `torch.save` adds to each tensor.
_MAX_SEARCHED = 100  # The items of one container that are searched for a list, since it may be a vocabulary.


class SavedLists(TypedDict):
    """What a checkpoint holds of `CollectedLists`. Names are such as `module.outputs`."""

    lengths: dict[str, int]  # Of all that have grown, whether or not they are in `values`.
    values: dict[str, Any]
    on_device: list[bool]  # For each tensor in `values`, whether it was on the accelerator.


class CollectedLists:
    """Saves and restores the lists, and dicts of lists, that were empty when an epoch's batches began.

    Args:
        callbacks: Their lists count too, as well as the module's.
        start_hook: The last start hook of the training epoch, or of the validation. The lists are looked at
            and restored after it, since it may reset them.
    """

    def __init__(self, context: RunContext, callbacks: Iterable[Any], start_hook: str) -> None:
        self._context = context
        self._owners = {f"callbacks.{one.state_key}": one for one in callbacks if _has_end_hook(one)}
        modules = context.module.named_modules(prefix="module")  # A LightningModule is held by another.
        with_hooks = {name: one for name, one in modules if hasattr(type(one), "on_train_epoch_end")}
        if self._owners or any(map(_has_end_hook, with_hooks.values())):
            self._owners |= with_hooks
            listeners = [self._before_start_hook, *getattr(context.hooks, start_hook), self._after_start_hook]
            setattr(context.hooks, start_hook, Hook(listeners))
        self._lengths_at_start: dict[str, int] | None = None  # Of those that were not empty.
        self._loaded: SavedLists | None = None  # Until it has been restored.
        self._added: list[tuple[list[Any], list[Any]]] = []  # Each restored list, and its restored items.

    def _filled(self) -> dict[str, Any]:
        """The attributes that have anything in a list, by name."""
        return {
            f"{path}.{name}": value
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if type(value) in _CONTAINERS and _has_items(value)
        }

    def _before_start_hook(self) -> None:
        self._lengths_at_start = None

    def _after_start_hook(self) -> None:
        self.remove_restored_items()
        self._lengths_at_start = {name: len(value) for name, value in self._filled().items()}
        saved, self._loaded = self._loaded, None
        if saved is not None:
            self._restore(saved)
            for name in saved["values"]:
                self._lengths_at_start.pop(name, None)

    def state_dict(self, without: Collection[str] = ()) -> SavedLists:
        """Copies of the lists that the batches have filled, apart from those named in `without`."""
        if self._loaded is not None:
            return self._loaded
        at_start = self._lengths_at_start
        if at_start is None:
            return SavedLists(lengths={}, values={}, on_device=[])
        filled = {name: value for name, value in self._filled().items() if name not in without}
        values = {name: value for name, value in filled.items() if name not in at_start}
        lengths = {
            name: len(value)
            for name, value in filled.items()
            if name in values or (len(value) > at_start[name] and _ends_with_output(value))
        }
        is_stopping = self._context.state.stop_reason is not None
        # All or none are stored, since predictions and targets must stay in step.
        if not ((is_stopping or _is_small(values)) and serialize.is_plain(values)):
            values = {}
        on_device = []

        def to_host(tensor: Tensor) -> Tensor:
            on_device.append(tensor.device.type != "cpu")
            return tensor.detach().to("cpu", copy=True)

        return SavedLists(lengths=lengths, values=nested.map_tensors(values, to_host), on_device=on_device)

    def load_state_dict(self, state: SavedLists | None) -> None:
        """Have the lists restored once the start hook has run again."""
        self._loaded = state

    def _restore(self, saved: SavedLists) -> None:
        strategy, on_device = self._context.strategy, iter(saved["on_device"])
        values = nested.map_tensors(
            saved["values"],
            lambda tensor: tensor.to(strategy.root_device if next(on_device) else "cpu", copy=True),
        )
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if path in self._owners:
                attributes = vars(self._owners[path])
                present = attributes.get(name)
                if isinstance(present, list) and isinstance(value, list) and len(value) > len(present):
                    self._added.append((present, value[: len(value) - len(present)]))
                _refill(attributes, name, value)
        filled = self._filled()
        lost = [name for name, length in saved["lengths"].items() if len(filled.get(name, ())) < length]
        if lost and strategy.is_global_zero:
            notice(
                f"This resume lacks what the stopped run had appended to {first_few(lost)}, so a metric "
                "from that list is not exact. Return the values from the step, and read them in "
                "training_epoch_end(result) or validation_epoch_end(result)."
            )

    def remove_restored_items(self) -> None:
        """Take the restored items out of each list that no hook has cleared. Called once their epoch is over.

        Such a list is a record of the whole run, and only in its first epoch could it be taken for one that
        collects outputs. Like any plain attribute, it then has what this process has put in it.
        """
        for present, added in self._added:
            if len(present) >= len(added) and all(map(is_, present, added)):
                del present[: len(added)]
        self._added = []


def _refill(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Change a container in place if there is one, since another object may hold it too."""
    present = attributes.get(name)
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        attributes[name] = value


def _has_end_hook(owner: object) -> bool:
    """Whether the user's class has a hook that could reduce an epoch's outputs."""
    hooks = [getattr(type(owner), name) for name in _END_HOOKS if hasattr(type(owner), name)]
    return any(getattr(hook, "__module__", "").partition(".")[0] not in _FRAMEWORKS for hook in hooks)


def _has_items(value: Any, is_in_list: bool = False, depth: int = 4) -> bool:
    """Whether a list in `value` holds more than empty containers, such as one for each loader."""
    if type(value) not in _CONTAINERS or not depth:
        return is_in_list
    is_list = isinstance(value, list)
    children = islice(value if is_list else value.values(), _MAX_SEARCHED)
    return any(_has_items(child, is_in_list or is_list, depth - 1) for child in children)


def _ends_with_output(value: Any) -> bool:
    """Whether this is a list whose last item looks like a step's output."""
    kinds = (Tensor, np.ndarray, float)
    return isinstance(value, list) and any(isinstance(leaf, kinds) for leaf in nested.leaves_of(value[-1]))


def _is_small(value: Any) -> bool:
    """Whether `value` takes at most about `_MAX_BYTES` in a checkpoint."""
    total, pending = 0, [value]
    while pending and total <= _MAX_BYTES:
        item = pending.pop()
        if isinstance(item, Tensor):
            total += item.numel() * item.element_size() + _BYTES_PER_ARRAY
        elif isinstance(item, np.ndarray):
            total += item.nbytes + _BYTES_PER_ARRAY
        else:
            total += len(item) if isinstance(item, str | bytes) else 8
            pending += [child for _, child in nested.items(item)]
    return total <= _MAX_BYTES
