"""An epoch's outputs as columns with one row per sample, for `EpochResult.table` and prediction files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils.errors import bad_input
from .blocks import OFFSET_BITS
from .columns import ABSENT, SINGLE, Column, as_stack, by_step, is_list, read_stacks
from .keys import Path, name_of
from .layout import IN_ORDER, Kind, Layout, field_paths, is_sequence
from .store import OutputStore, Rows, equal_spans

Values = NDArray[Any] | list[Any]
"""One column. It is an array if every row has a number, or numbers of one shape, and otherwise a list."""

_PART_BYTES = 2**20
_BYTES_PER_ROW = 64  # What a row costs beyond its stored bytes, once it is made of Python objects.
_UNKNOWN = -1


class Table:
    """Finds the fields that have a value for each sample, and then reads any range of the steps.

    Args:
        rows: The steps of one loader, optimizer and split.
        paths: The fields to read. If there are none, it takes all that have a value for each sample.
    """

    def __init__(self, store: OutputStore, rows: Rows, paths: Sequence[Path] = ()) -> None:
        self._store, self._rows = store, rows
        self._layouts = [store.layouts[number] for number in np.unique(rows["layout"])]
        counts = {one.number: one.num_indices for one in self._layouts if one.num_indices is not None}
        self._num_indices = by_step(rows, counts, _UNKNOWN)
        lengths = {path: Column(store, rows, path, bool(paths)).lengths() for path in paths or self._fields()}
        lengths = {path: found for path, found in lengths.items() if (found != ABSENT).any()}
        has_output = self._has_any(lengths.values())
        self._sizes = self._batch_sizes(lengths) * has_output
        self._paths = self._per_sample(lengths)
        if not self._paths and (self._num_indices[has_output] == 1).all():  # A loader that does not batch.
            self._sizes = has_output.astype(np.int64)
            self._paths = self._per_sample(lengths)
        self.left_out = [name_of(path) for path in lengths if path not in self._paths]
        """The names of the fields that do not have one value for each sample."""
        if self.left_out and (paths or not self._paths):
            raise self._error(next(path for path in lengths if path not in self._paths), lengths, bool(paths))
        self._stream_starts = self._starts_in_stream(has_output)
        self._sizes *= self._has_any(lengths[path] for path in self._paths)  # Other steps get no rows.

    def _has_any(self, lengths: Iterable[NDArray[np.int64]]) -> NDArray[np.bool_]:
        """The steps that have a value for at least one of some fields."""
        return np.asarray(np.any([np.zeros(len(self._rows), bool), *(its != ABSENT for its in lengths)], 0))

    def _fields(self) -> list[Path]:
        """The fields that any step has. One that is a container in some steps gives way to its own."""
        sizes = np.unique(self._rows[["layout", "batch_size"]]).tolist()
        layouts = [(self._store.layouts[number], size) for number, size in sizes]
        by_position = all(_is_record(layout, size) for layout, size in layouts if layout.structure)
        paths = {
            path: None for layout in self._layouts for path in field_paths(layout.structure, by_position)
        }
        parents = {path[:length] for path in paths for length in range(len(path))}
        return [path for path in paths if path not in parents]

    def _batch_sizes(self, lengths: dict[Path, NDArray[np.int64]]) -> NDArray[np.int64]:
        """Each step's number of samples. If the loop did not know it, the length that the fields share."""
        sizes = self._rows["batch_size"].astype(np.int64)
        is_unknown = sizes == 0
        if not is_unknown.any() or not lengths:
            return sizes
        found = np.stack(list(lengths.values()))
        longest = found.max(0)
        differs = is_unknown & ((found >= 0) & (found != longest)).any(0)
        if (is_ambiguous := differs & (self._num_indices != 1)).any():
            step = int(is_ambiguous.argmax())
            shown = {name_of(path): int(its[step]) for path, its in lengths.items() if its[step] >= 0}
            raise bad_input(
                ValueError(
                    f"The size of batch {self._rows['batch_idx'][step]} is not known, and its outputs have "
                    f"the lengths {shown}. Name the fields that have a value for each sample, as in "
                    f"table({next(iter(shown))!r}), or take the batches from a DataLoader."
                )
            )
        is_one_item = (longest < 0) | (self._num_indices == 1)
        return np.where(is_unknown, np.where(is_one_item, 1, longest), sizes)

    def _mismatches(self, lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
        """The steps in which a field lacks a value for each sample. In a batch of one, any value will do."""
        return np.asarray((lengths != ABSENT) & (lengths != self._sizes) & (self._sizes != 1))

    def _per_sample(self, lengths: dict[Path, NDArray[np.int64]]) -> list[Path]:
        return [path for path, found in lengths.items() if not self._mismatches(found).any()]

    def _error(self, path: Path, lengths: dict[Path, NDArray[np.int64]], is_named: bool) -> ValueError:
        step = int(self._mismatches(lengths[path]).argmax())
        found = "a single value" if lengths[path][step] == SINGLE else f"the length {lengths[path][step]}"
        problem = "This field does not have" if is_named else "No field of the outputs has"
        return bad_input(
            ValueError(
                f"{problem} one value for each sample: {name_of(path)!r} has {found} in batch "
                f"{self._rows['batch_idx'][step]}, of {self._sizes[step]} samples. Return tensors or lists "
                "that are as long as the batch, such as a loss with reduction='none'."
            )
        )

    def _starts_in_stream(self, has_output: NDArray[np.bool_]) -> NDArray[np.int64]:
        """How many samples came before each step, where that is their position and can be counted."""
        is_counted = self._num_indices == IN_ORDER
        if not is_counted.any() or len(self._rows) != self._count_batches():
            return np.full(len(self._rows), _UNKNOWN)
        sizes = np.where(has_output, self._sizes, self._rows["batch_size"])
        is_counted &= np.cumsum(~has_output & (sizes == 0)) == 0
        return np.where(is_counted, np.cumsum(sizes) - sizes, _UNKNOWN)

    def _count_batches(self) -> int:
        """The batches that this loader has run, including any in which the selected step did not."""
        rows = self._store.rows()
        rows = rows[rows["dataloader_idx"] == self._rows["dataloader_idx"][0]]
        order = rows["split_idx"].astype(np.int64) << 16 | rows["optimizer_idx"]
        is_next = (np.diff(rows["batch_idx"]) != 0) | (np.diff(rows["rank"]) != 0) | (np.diff(order) <= 0)
        return 1 + int(is_next.sum())

    @property
    def names(self) -> list[str]:
        """The columns' names."""
        return list(dict.fromkeys(["index", *map(name_of, self._paths)]))

    def read(self, steps: slice = slice(None)) -> dict[str, Values]:
        """The columns for a range of the steps. A field that is called "index" replaces the positions."""
        columns = {name_of(path): self._column(path, steps) for path in self._paths}
        return {"index": self._positions(steps), **columns}

    def parts(self) -> Iterator[dict[str, Values]]:
        """The columns, for a few steps at a time."""
        addresses = np.unique(self._rows["bulk"])
        # A record ends where the next begins, at the latest.
        sizes = np.diff(addresses, append=addresses[-1:])
        sizes[sizes >> (OFFSET_BITS - 1) > 0] = _PART_BYTES
        nbytes = sizes[np.searchsorted(addresses, self._rows["bulk"])] + _BYTES_PER_ROW * self._sizes
        for steps in equal_spans((np.cumsum(nbytes) - nbytes) // _PART_BYTES):
            if self._sizes[steps].any():
                yield self.read(steps)

    def _column(self, path: Path, steps: slice) -> Values:
        sizes = self._sizes[steps]
        pieces: list[Values] = []
        done = 0
        for span, value in Column(self._store, self._rows[steps], path, is_required=False).chunks():
            if span.start > done:
                pieces.append([None] * int(sizes[done : span.start].sum()))
            pieces.append(_samples(value, int(sizes[span.start])))
            done = span.stop
        pieces.append([None] * int(sizes[done:].sum()))
        pieces = [piece for piece in pieces if len(piece)]
        shapes = {piece.shape[1:] if isinstance(piece, np.ndarray) else None for piece in pieces}
        if len(shapes) == 1 and None not in shapes:
            return np.concatenate(pieces)
        return [item for piece in pieces for item in as_list(piece)]

    def _positions(self, steps: slice) -> Values:
        """Each sample's position in its dataset or stream, or `None` where that is not known."""
        rows, sizes, starts = self._rows[steps], self._sizes[steps], self._stream_starts[steps]
        edges = np.concatenate([[0], np.cumsum(sizes)])
        positions: NDArray[np.int64] = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], sizes)
        positions[np.repeat(starts == _UNKNOWN, sizes)] = _UNKNOWN
        slots = {layout.number: layout.indices for layout in self._layouts if layout.indices}
        for span, stack in read_stacks(self._store, rows, slots):
            for run in equal_spans(sizes[span]):
                start, stop = span.start + run.start, span.start + run.stop
                # With fewer samples than indices, `collate_fn` dropped some, and there is no telling which.
                if sizes[start] and stack.shape[1] in (1, sizes[start]):
                    positions[edges[start] : edges[stop]].reshape(-1, sizes[start])[:] = stack[run].numpy()
        if (positions < 0).any():
            return [None if position < 0 else position for position in positions.tolist()]
        return positions


def _is_record(layout: Layout, size: int) -> bool:
    """Whether an output that is a list or tuple holds fields, as `(preds, labels)` does, and not samples."""
    assert layout.structure is not None
    cls, _, children = layout.structure
    if not is_sequence(layout.structure) or size not in (0, len(children)):
        return True
    if cls is tuple:
        return any(children) or any(slot.kind is not Kind.OBJECT for slot in layout.slots)
    return size > 1 and not any(children) and all(slot.shape[:1] == (size,) for slot in layout.slots)


def _samples(chunk: Any, size: int) -> Values:
    """The rows in a chunk of `Column.chunks`, whose first step has `size` samples."""
    if (stack := as_stack(chunk)) is not None:
        array = as_array(stack)
        is_batched = array.shape[1:2] == (size,) or size != 1
        return array.reshape(len(array) * array.shape[1], *array.shape[2:]) if is_batched else array
    items = list(chunk) if is_list(chunk) and len(chunk) == size else [chunk]
    if Tensor in set(map(type, items)):
        return [as_array(item)[()] if type(item) is Tensor else item for item in items]
    return items


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A tensor as an array. numpy has no bfloat16 or float8, so those become float32."""
    is_known = not tensor.is_floating_point() or tensor.dtype in (torch.half, torch.float, torch.double)
    return (tensor if is_known else tensor.float()).to_dense().numpy()


def as_list(values: Values) -> list[Any]:
    """A column as a list of numbers, or of one array for each row."""
    if isinstance(values, list):
        return values
    return list(values.tolist() if values.ndim == 1 else values)
