"""Undoes what a filler batch's step does to the module's plain attributes, such as a list of outputs."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_LIBRARIES = ("torch.", "torchmetrics.", "builtins", "abc")
_MAX_ELEMENTS = 2**20  # A larger tensor is taken for a constant.
_MAX_ITEMS_SEARCHED = 256  # A longer container holds samples, and not further containers to append to.
_MAX_DEPTH = 3


@contextmanager
def attributes_preserved(module: nn.Module) -> Iterator[None]:
    """Restore the numbers, tensors and containers that the user's own modules keep as attributes.

    Everything is restored in place, since a callback may hold the same list.
    """
    with ExitStack() as undo:
        for owner in module.modules():
            classes = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith(_LIBRARIES)]
            if not classes:
                continue
            own = {name: value for name, value in vars(owner).items() if name not in _MODULE_INTERNALS}
            undo.callback(_restore_attributes, owner, own)
            of_classes = [value for cls in classes for name, value in vars(cls).items() if name[:2] != "__"]
            for value in (*own.values(), *of_classes):
                _restore_later(value, undo, _MAX_DEPTH)
        yield


def _restore_attributes(owner: nn.Module, own: dict[str, Any]) -> None:
    for name in vars(owner).keys() - own.keys() - _MODULE_INTERNALS:
        del vars(owner)[name]
    vars(owner).update(own)


def _restore_later(value: Any, undo: ExitStack, depth: int) -> None:
    if type(value) is Tensor and not value.requires_grad and value.layout is torch.strided:
        is_total = depth == _MAX_DEPTH or not value.ndim  # A container's other tensors are past outputs.
        if is_total and value.numel() <= _MAX_ELEMENTS:
            undo.callback(_restore_tensor, value, value.clone())
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= _MAX_ELEMENTS:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, list | deque | dict | set) and depth:
        undo.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        if len(value) <= _MAX_ITEMS_SEARCHED:
            for child in value.values() if isinstance(value, dict) else value:
                _restore_later(child, undo, depth - 1)


def _restore_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape == before.shape and not torch.equal(tensor, before):
        tensor.copy_(before)


def _refill(container: Any, before: Any) -> None:
    now = container.values() if isinstance(container, dict) else container
    then = before.values() if isinstance(before, dict) else before
    if list(map(id, now)) == list(map(id, then)):
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(before)
    else:
        container.extend(before)
