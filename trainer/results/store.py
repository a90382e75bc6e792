"""The outputs of one epoch, packed: a row of tags for each step, and its leaves in large blocks."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import nested
from ..storage import portable
from .blocks import OFFSET_BITS, OFFSET_MASK, Blocks
from .layout import Kind, Layout, Signature, Slot, aligned, as_tensor, signature_of
from .objects import ObjectCodec

_COLUMNS = {
    "batch_idx": "i", "split_idx": "i", "optimizer_idx": "h", "dataloader_idx": "h", "batch_size": "i",
    "weight": "q", "rank": "h", "layout": "i", "scalars": "q", "bulk": "q",
}  # fmt: skip
_ROW = np.dtype(list(_COLUMNS.items()))
_pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
_NUMBER_FORMATS = {torch.bool: "?", torch.int64: "q", torch.float64: "d"}
_LENGTH = struct.Struct("q")
_BARE_LOSS = (None, ((torch.float32, torch.Size()),))

Rows = NDArray[np.void]
# batch_idx, split_idx, optimizer_idx, dataloader_idx, batch_size, weight
Tags = tuple[int, int, int, int, int, int]


class OutputStore:
    """Snapshots of step outputs, in bounded memory.

    Args:
        budget: The bytes of non-scalar outputs to hold in memory.
        keep: Past the budget, `True` moves them to disk and `None` releases them. `False` never holds any.
        device: Where the outputs are computed.
    """

    def __init__(self, budget: int, keep: bool | None, device: torch.device) -> None:
        self._budget, self._keep, self._device = budget, keep, device
        self.count = 0
        self.outgrew_budget = False
        self._rows = bytearray()
        self._layouts: dict[tuple[nested.Structure, tuple[Signature, ...]], Layout] = {}
        self.layouts: list[Layout] = []
        self._scalars = Blocks(device)
        self._bulk = None if keep is False else Blocks(device)
        self._codec = ObjectCodec()
        self._adopted_objects: dict[int, list[Any]] = {}  # By address, for records pickled elsewhere.

    def __len__(self) -> int:
        return self.count

    def rows(self, start: int = 0) -> Rows:
        """The tags of the steps so far, in run order."""
        return np.frombuffer(self._rows[start * _ROW.itemsize :], _ROW)

    def final_rows(self) -> Rows:
        """`rows`, without a copy. No step can be added afterwards."""
        return np.frombuffer(memoryview(self._rows).toreadonly(), _ROW)

    def add(self, tags: Tags, output: Any) -> bool:
        """Snapshot one step's output, and return whether all of it was kept."""
        if type(output) is Tensor and _is_bare_loss(output):  # As below, without flattening it.
            layout = self._layouts.get(_BARE_LOSS) or self._new_layout(*_BARE_LOSS)
            self._rows += _pack_row(*tags, 0, layout.number, self._scalars.append_float(output.item()), 0)
            self.count += 1
            return True
        leaves: list[Any] = []
        key = (nested.flatten(output, leaves), (*map(signature_of, leaves),))
        layout = self._layouts.get(key) or self._new_layout(*key)
        scalars = bulk = 0
        if layout.scalars:
            scalars = self._scalars.reserve(layout.scalar_bytes)
            _write(self._scalars, layout.scalars, leaves)
        has_bulk = layout.bulk_bytes or layout.objects
        if has_bulk and self._bulk is not None:
            bulk = self._add_bulk(self._bulk, layout, leaves)
        self._rows += _pack_row(*tags, 0, layout.number, scalars, bulk)
        self.count += 1
        return not has_bulk or self._bulk is not None

    def _new_layout(self, structure: nested.Structure, signatures: tuple[Signature, ...]) -> Layout:
        layout = self._layouts[structure, signatures] = Layout(len(self.layouts), structure, signatures)
        self.layouts.append(layout)
        return layout

    def _add_bulk(self, blocks: Blocks, layout: Layout, leaves: list[Any]) -> int:
        pickled = b""
        if layout.objects:
            pickled = self._codec.dumps([leaves[slot.index] for slot in layout.objects])
            pickled = _LENGTH.pack(len(pickled)) + pickled
        nbytes = aligned(layout.bulk_bytes + len(pickled))
        if blocks.nbytes + nbytes > self._budget:
            if not self._keep:
                self._bulk, self._codec, self.outgrew_budget = None, ObjectCodec(), True
                return 0
            blocks.spill(self._budget - nbytes)
        address = blocks.reserve(nbytes)
        _write(blocks, layout.bulk, leaves)
        if pickled:
            blocks.write_bytes(layout.bulk_bytes, pickled)
        return address

    def leaves(self, row: np.void, slots: list[Slot]) -> Iterator[Any]:
        """Leaves of one step's output, as the step returned them."""
        layout, objects = self.layouts[row["layout"]], None
        for slot in slots:
            if slot.kind is Kind.OBJECT:
                objects = objects or dict(
                    zip(layout.objects, self._objects(int(row["bulk"]), layout), strict=True)
                )
                yield objects[slot]
            elif slot.kind is Kind.NONE:
                yield None
            elif slot.nbytes == 0:
                yield slot.restore(torch.empty(slot.shape, dtype=slot.dtype))
            else:
                blocks, column = self._home_of(slot)
                address = int(row[column])
                yield slot.restore(slot.tensor(blocks.read(address >> OFFSET_BITS), address & OFFSET_MASK))

    def tensors(self, rows: Rows, slot: Slot) -> Iterator[Tensor]:
        """One leaf of rows that share a layout, in one or more stacks."""
        if slot.nbytes == 0:
            yield torch.empty(len(rows), *slot.shape, dtype=slot.dtype)
            return
        blocks, column = self._home_of(slot)
        addresses = rows[column]
        for run in runs_of(addresses >> OFFSET_BITS):
            yield slot.tensors(blocks.read(addresses[run.start] >> OFFSET_BITS), addresses[run] & OFFSET_MASK)

    def _home_of(self, slot: Slot) -> tuple[Blocks, str]:
        """The blocks that hold a leaf, and the column that holds its record's address."""
        return (self._kept_bulk(), "bulk") if slot.is_bulk else (self._scalars, "scalars")

    def _objects(self, address: int, layout: Layout) -> list[Any]:
        block = self._kept_bulk().read(address >> OFFSET_BITS)
        if address in self._adopted_objects:
            return self._adopted_objects[address]
        start = (address & OFFSET_MASK) + layout.bulk_bytes + _LENGTH.size
        (length,) = _LENGTH.unpack_from(block.data, start - _LENGTH.size)
        return self._codec.loads(block[start : start + length].tobytes())

    def _kept_bulk(self) -> Blocks:
        if self._bulk is None:
            raise RuntimeError(
                "Only the scalars of this epoch's outputs were kept. To keep them whole, past output_memory, "
                "across a resume and across processes, pass Trainer(keep_outputs=True)."
            )
        return self._bulk

    def truncate(self, count: int) -> None:
        """Forget the steps after the first `count`, since their batch failed and will run again."""
        self._rows, self.count = self._rows[: count * _ROW.itemsize], min(count, self.count)

    def state_dict(self, scalars_only: bool = False) -> dict[str, Any]:
        """The outputs so far: whole if they have a reader, and otherwise their scalars."""
        bulk = self._bulk if self._keep and not scalars_only else None
        has_bulk = any(layout.bulk_bytes or layout.objects for layout in self.layouts)
        return {
            "rows": torch.from_numpy(np.frombuffer(self._rows, np.uint8).copy()),
            "layouts": [(layout.structure, layout.signatures) for layout in self.layouts],
            "scalars": _export(self._scalars),
            "bulk": _export(bulk) if bulk is not None else None if has_bulk else [],
            "objects": self._storable_objects() if bulk is not None else {},
        }

    def _storable_objects(self) -> dict[int, list[Any]]:
        """Objects whose pickles point into this process, as far as a checkpoint can hold them."""
        found = dict(self._adopted_objects)
        if not self._codec.pointed_to:
            return found
        for row in self.rows():
            if (layout := self.layouts[row["layout"]]).objects:
                with suppress(TypeError, RuntimeError):  # Reading such an output later says why it is gone.
                    objects = self._objects(int(row["bulk"]), layout)
                    portable.encode(objects)
                    found[int(row["bulk"])] = objects
        return found

    def load_state_dict(self, state: dict[str, Any], rank: int = 0) -> None:
        """Append the steps of a `state_dict`, as those of the given process."""
        rows = state["rows"].numpy().copy().view(_ROW)
        layouts = [self._layouts.get(key) or self._new_layout(*key) for key in state["layouts"]]
        rows["layout"] = np.array([layout.number for layout in layouts], np.int32)[rows["layout"]]
        rows["rank"] = rank
        rows["scalars"] += len(self._scalars) << OFFSET_BITS
        for block in state["scalars"]:
            self._scalars.adopt(block)
        shift = len(self._bulk or ()) << OFFSET_BITS
        rows["bulk"] += shift
        self._adopted_objects |= {address + shift: found for address, found in state["objects"].items()}
        if state["bulk"] is None:
            self._bulk = None
        for block in state["bulk"] or ():
            if self._bulk is not None:
                self._bulk.adopt(block)
                self._bulk.spill(self._budget)
        self._rows += rows.tobytes()
        self.count += len(rows)

    def joined(self, rank: int, size: int, broadcast: Callable[[Any, int], Any]) -> "OutputStore":
        """The steps of all processes, by loader, batch and process. Blocks travel one at a time."""
        whole = OutputStore(self._budget, self._keep, torch.device("cpu"))
        own = self.state_dict()
        blocks = own["bulk"]
        head = portable.encode(own | {"bulk": None if blocks is None else len(blocks)})
        for source in range(size):
            state = portable.decode(broadcast(head if source == rank else None, source))
            if state["bulk"] is not None:
                state["bulk"] = (
                    broadcast(blocks[number] if source == rank else None, source)
                    for number in range(state["bulk"])
                )
            whole.load_state_dict(state, source)
        rows = whole.rows()
        whole._rows = bytearray(
            rows[np.lexsort((rows["rank"], rows["batch_idx"], rows["dataloader_idx"]))].tobytes()
        )
        return whole


def runs_of(values: NDArray[Any]) -> list[slice]:
    """The stretches over which `values` stays the same."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]


def _is_bare_loss(output: Tensor) -> bool:
    return not output.ndim and output.dtype is torch.float32 and output.is_cpu and not output.is_sparse


def _write(blocks: Blocks, slots: list[Slot], leaves: list[Any]) -> None:
    for slot in slots:
        leaf = leaves[slot.index]
        if isinstance(leaf, Tensor):
            blocks.write(slot.offset, leaf, slot.nbytes)
        elif slot.kind is Kind.NUMBER:
            blocks.write_bytes(slot.offset, struct.pack(_NUMBER_FORMATS[slot.dtype], leaf))
        else:
            blocks.write(slot.offset, as_tensor(leaf), slot.nbytes)


def _export(blocks: Blocks) -> list[Tensor]:
    return [torch.from_numpy(blocks.read(number)) for number in range(len(blocks))]
