"""Leaves the weights that never trained out of a checkpoint, for `ModelCheckpoint(save_frozen=False)`.

A weight is left out only if the module's own code can make it again. So its value must still be the one that
the module had when a fit first saw it, before any checkpoint was loaded. The file holds a digest in its
place. A load compares that with the weight of the module that was built, and then uses that weight.
"""

import hashlib
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...utils.messages import first_few
from . import CheckpointError
from .training_weights import TRAINING_KEY

FROZEN_KEY = "treadle_frozen"

Digests = dict[str, list[str]]
"""By parameter name, the digest of its value as it was built, and of that value in a run's precision."""

_AS_BUILT: WeakKeyDictionary[nn.Module, Digests] = WeakKeyDictionary()


def note_as_built(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Remember the digests of a module's parameters, which the run is about to convert to `dtype`, if any."""
    known = _AS_BUILT.setdefault(module, {})
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (digest := _digest(parameter)) is None:
            continue
        digests = known.setdefault(name, [digest])
        if digest in digests and parameter.is_floating_point() and dtype not in (None, parameter.dtype):
            digests.append(str(_digest(parameter.detach().to(dtype))))


def find_frozen(checkpoint: dict[str, Any], module: nn.Module, optimized: Iterable[Tensor]) -> Digests:
    """The parameters that nothing trains, and that the checkpoint holds as they were built."""
    if module not in _AS_BUILT:
        raise ValueError(
            "save_frozen=False needs the weights as they were before training. Give the Trainer a "
            "ModelCheckpoint(save_frozen=False) before fit."
        )
    trained = {id(parameter) for parameter in optimized if parameter.requires_grad}
    frozen = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        digests = _AS_BUILT[module].get(name)
        if digests and id(parameter) not in trained:
            found = [_digest(weights.get(name)) for weights in _weight_sets(checkpoint)]
            if set(found) <= set(digests):
                frozen[name] = digests
    return frozen


def leave_out(checkpoint: dict[str, Any], frozen: Digests) -> None:
    """Replace these weights by their digests."""
    checkpoint[FROZEN_KEY] = frozen
    for weights in _weight_sets(checkpoint):
        for name in frozen:
            del weights[name]


def fill_in(checkpoint: dict[str, Any], module: nn.Module, path: object, strict: bool) -> None:
    """Add the module's own weights where a checkpoint has left them out, after checking them.

    A weight that differs is always an error. Without `strict`, one that the module lacks is not.
    """
    frozen: Digests = checkpoint.pop(FROZEN_KEY, {})
    own = dict(module.named_parameters(remove_duplicate=False)) if frozen else {}
    names = [name for name in frozen if strict or name in own]
    if wrong := [name for name in names if _digest(own.get(name)) not in frozen[name]]:
        raise CheckpointError(
            path,
            f"it was saved with save_frozen=False, and the module's {first_few(wrong)} differ from the "
            "frozen weights that it was trained with. Build the module from the same pretrained weights, or "
            "with the same seed.",
        )
    for weights in _weight_sets(checkpoint):
        weights.update({name: own[name].detach() for name in names})


def _weight_sets(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    return [checkpoint[key] for key in ("state_dict", TRAINING_KEY) if key in checkpoint]


def _digest(weight: Any) -> str | None:
    """A digest of a dense tensor's type, shape and values. For a sharded tensor this is a collective."""
    if not isinstance(weight, Tensor) or is_lazy(weight) or weight.is_meta:
        return None
    tensor = weight.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    content = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    content.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:32]
