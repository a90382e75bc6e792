"""Bounds the number of layouts when outputs have ever new shapes, as lists of detections do.

A layout is kept for the whole epoch, outside the memory budget. So once a store has many, it treats each part
of a new output whose shape can vary as one object. An object describes itself, within its bulk record.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from ..utils import nested
from .layout import Signature, is_sequence, signature_of

MOST_SLOTS = 4096
"""How many slots a store's layouts may have before it packs new outputs. They take about 1 MB."""
_MOST_KEY_SETS = 256


class RaggedPacker:
    """Flattens outputs so that their structure has only named fields and scalars."""

    def __init__(self) -> None:
        self._key_sets: set[tuple[Hashable, ...]] = set()  # A mapping's keys, such as ids, may be ever new.

    def pack(
        self, structure: nested.Structure, leaves: list[Any]
    ) -> tuple[nested.Structure, tuple[Signature, ...], list[Any]]:
        """Turn a flattened output into a coarser structure, with its signatures and leaves."""
        packed: list[tuple[Signature, Any]] = []
        structure = self._pack(structure, iter(leaves), packed, is_outermost=True)
        return structure, tuple(signature for signature, _ in packed), [leaf for _, leaf in packed]

    def _pack(
        self,
        structure: nested.Structure,
        leaves: Iterator[Any],
        packed: list[tuple[Signature, Any]],
        is_outermost: bool = False,
    ) -> nested.Structure:
        if structure is None:
            leaf = next(leaves)
            signature = signature_of(leaf)
            is_scalar = isinstance(signature, str) or tuple(signature[1]) in ((), (1,))
            packed.append((signature if is_scalar else "object", leaf))
            return None
        cls, keys, children = structure
        if is_sequence(structure):
            items = nested.unflatten(structure, leaves)
            if not ((is_outermost and cls is tuple) or any(map(_is_single_number, items))):
                packed.append(("object", items))
                return None
            packed += [(signature_of(item) if _is_single_number(item) else "object", item) for item in items]
            return cls, None, (None,) * len(items)
        if keys is not None and not self._admits(keys) and not (is_outermost and "loss" in keys):
            packed.append(("object", nested.unflatten(structure, leaves)))
            return None
        return cls, keys, tuple(self._pack(child, leaves, packed) for child in children)

    def _admits(self, keys: tuple[Hashable, ...]) -> bool:
        if len(self._key_sets) < _MOST_KEY_SETS:
            self._key_sets.add(keys)
        return keys in self._key_sets


def _is_single_number(value: Any) -> bool:
    """Whether an item of a list may be a loss, which must stay readable when only scalars are kept."""
    return isinstance(value, Tensor) and not value.ndim
