"""Reading one field from many steps, and joining its values."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils import nested
from ..utils.messages import did_you_mean
from .keys import Path, follow, name_of
from .layout import Found, Kind, Slot, as_tensor, field_paths, is_sequence, keys_of, signature_of
from .store import OutputStore, Rows, equal_spans

# What `Column.lengths` gives for a value that has no length, and where there is no value.
SINGLE, ABSENT = -1, -2


class Column:
    """One field of some steps.

    Args:
        is_required: Whether an output that lacks the field is an error. One that is `None` never is.
    """

    def __init__(self, store: OutputStore, rows: Rows, path: Path, is_required: bool = True) -> None:
        self._store, self._rows, self._is_required = store, rows, is_required
        self._numeric: dict[int, Slot] = {}  # By layout number, where the field is a tensor or a number.
        self._others: dict[int, Found] = {}  # Where it is a container or an object, read step by step.
        for number in np.unique(rows["layout"]).tolist():
            found = find(store, number, path) if is_required else store.layouts[number].find(path)
            if found and (found.structure is not None or found.slots[0].kind is Kind.OBJECT):
                self._others[number] = found
            elif found and found.slots[0].kind is not Kind.NONE:
                self._numeric[number] = found.slots[0]

    def _values(self, found: dict[int, Found]) -> Iterator[tuple[int, Any]]:
        numbers = self._rows["layout"]
        for index in np.flatnonzero(np.isin(numbers, list(found))).tolist():
            try:
                value = read(self._store, self._rows[index], found[numbers[index]])
            except KeyError:
                if self._is_required:
                    raise
            else:
                if value is not None:
                    yield index, value

    def chunks(self) -> list[tuple[slice, Any]]:
        """The values with their slices of the rows. A tensor is a stack of steps; all else is one step's."""
        others = [(slice(index, index + 1), _as_chunk(value)) for index, value in self._values(self._others)]
        return sorted([*self.numbers(), *others], key=lambda chunk: chunk[0].start)

    def numbers(self) -> Iterator[tuple[slice, Tensor]]:
        """`chunks` for the steps whose field is a tensor or a number. No object is read."""
        return read_stacks(self._store, self._rows, self._numeric)

    def lengths(self) -> NDArray[np.int64]:
        """Each step's first dimension or number of items, or else `SINGLE` or `ABSENT`."""
        known = {number: (*slot.shape, SINGLE)[0] for number, slot in self._numeric.items()}
        for number, (structure, _, rest) in self._others.items():
            if structure is not None and not rest:
                known[number] = len(structure[2]) if is_sequence(structure) else SINGLE
        lengths = by_step(self._rows, known, ABSENT)
        for index, value in self._values({key: self._others[key] for key in self._others.keys() - known}):
            if isinstance(value, Tensor):
                lengths[index] = value.size(0) if value.ndim else SINGLE
            else:
                lengths[index] = len(value) if is_list(value) else SINGLE
        return lengths


def by_step(rows: Rows, by_layout: Mapping[int, int], default: int) -> NDArray[np.int64]:
    """Spread values, by the layouts' numbers, over the steps."""
    values = np.full(max([rows["layout"].max(initial=0), *by_layout]) + 1, default, np.int64)
    values[list(by_layout)] = list(by_layout.values())
    return values.take(rows["layout"])


def read_stacks(store: OutputStore, rows: Rows, slots: Mapping[int, Slot]) -> Iterator[tuple[slice, Tensor]]:
    """One slot of each layout, stacked over consecutive steps in which it has the same type and shape.

    All steps of one type and shape are copied together, since a copy for each step would be slow.
    """
    firsts: dict[tuple[Any, ...], int] = {}  # A group is known by the number of its first layout.
    group_of = {n: firsts.setdefault((slot.dtype, slot.shape, slot.is_bulk), n) for n, slot in slots.items()}
    groups = by_step(rows, group_of, -1)
    offsets = by_step(rows, {number: slot.offset for number, slot in slots.items()}, 0)
    stacks: dict[int, Tensor] = {}
    done = dict.fromkeys(firsts.values(), 0)
    for span in equal_spans(groups):
        if (group := int(groups[span.start])) >= 0:
            if group not in stacks:
                stacks[group] = store.stack(rows[groups == group], slots[group], offsets[groups == group])
            start, done[group] = done[group], done[group] + span.stop - span.start
            yield span, stacks[group][start : done[group]]


def find(store: OutputStore, layout_number: int, path: Path) -> Found:
    """`Layout.find`, with an error that lists the fields."""
    layout = store.layouts[layout_number]
    if found := layout.find(path):
        return found
    keys = list(keys_of(layout.structure))
    names = [*map(str, keys), *(name_of(inner) for inner in field_paths(layout.structure) if inner)]
    if keys and not is_sequence(layout.structure):
        keys = list(dict.fromkeys(names))
    fields = f"its fields are {keys[:20]}" if keys else "it has no fields, so leave the key out"
    if store.fields and layout.structure is not None and not is_sequence(layout.structure):
        fields = f"keep_outputs keeps only {store.fields.names}, which leaves the fields {keys[:20]}"
    key = path[0] if len(path) == 1 else name_of(path)
    raise KeyError(f"The step's output has no {key!r}: {fields}.{did_you_mean(str(key), names)}")


def read(store: OutputStore, row: np.void, found: Found) -> Any:
    """One step's value, as the step returned it."""
    return follow(nested.unflatten(found.structure, store.leaves(row, found.slots)), found.rest)


def _as_chunk(value: Any) -> Any:
    """A tensor, number or array becomes a stack of one step, and a nested tensor a list."""
    if isinstance(value, Tensor):
        return list(value.unbind()) if value.is_nested else value.to_dense()[None]
    if signature_of(value) == "object":
        return value
    return as_tensor(np.asarray(value))[None]


def is_list(value: Any) -> bool:
    """Whether a value is a sequence of items without names. An array of texts counts."""
    return type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def as_stack(value: Any) -> Tensor | None:
    """A chunk of `Column.chunks` as a stack of steps, if it is one already or is a list of numbers."""
    if isinstance(value, Tensor):
        return value
    if is_list(value) and all(isinstance(item, Number) or getattr(item, "ndim", 1) == 0 for item in value):
        items = np.array([item.item() if isinstance(item, Tensor) else item for item in value])
        return as_tensor(items)[None] if items.dtype.kind in "biufc" else None
    return None


def cat_stacks(stacks: Sequence[Tensor], dim: int, pad_value: float | None) -> Tensor:
    """Join the steps of several stacks along their dimension `dim`. Scalars make a vector."""
    tensors = []
    for stack in stacks:
        axis = dim if dim >= 0 else dim + stack.ndim - 1
        steps = stack.movedim(0, axis) if axis and stack.ndim > 1 else stack
        tensors.append(steps.flatten(axis, axis + 1) if stack.ndim > 1 else steps)
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # As `torch.cat` does.
    axis = dim if dim >= 0 else dim + tensors[0].ndim
    shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
        return torch.cat(tensors, dim)
    if pad_value is None or len(set(map(len, shapes))) > 1:
        remedy = "Pass pad_value to pad them" if len(set(map(len, shapes))) == 1 else "Read result.steps"
        found = list(dict.fromkeys(tuple(stack.shape[1:]) for stack in stacks))[:4]
        raise ValueError(f"cat expected shapes that differ only in dim={dim}, but found {found}. {remedy}.")
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    joined, start = padding(shape, pad_value, tensors), 0
    for tensor in tensors:
        target = list(map(slice, tensor.shape))
        target[axis] = slice(start, start := start + tensor.shape[axis])
        joined[tuple(target)] = tensor
    return joined


def padding(shape: Sequence[int], pad_value: float, tensors: Sequence[Tensor]) -> Tensor:
    """A tensor full of `pad_value`, of a type that holds both it and the tensors' values."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    dtype = torch.cat([torch.empty(0, dtype=dtype) for dtype in dtypes]).dtype
    is_integral = not (dtype.is_floating_point or dtype.is_complex)
    if is_integral and torch.tensor(pad_value).to(dtype).item() != pad_value:
        dtype = torch.int64 if float(pad_value).is_integer() else torch.float64
    return torch.full(shape, pad_value, dtype=dtype)
