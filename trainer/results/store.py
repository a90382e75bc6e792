"""Recording the outputs of one epoch's steps, and saving them or joining them across ranks."""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..checkpoint.storage import attachments, serialize
from ..checkpoint.storage.attachments import Attachment
from ..utils import nested
from . import pieces
from .blocks import OFFSET_BITS, OFFSET_MASK, Blocks
from .kept_fields import KeptFields
from .layout import IN_ORDER, Kind, Layout, Signature, Slot, aligned, as_tensor, signature_of
from .objects import ObjectCodec
from .pieces import Piece, Pieces, SavedPiece
from .ragged import MOST_SLOTS, RaggedPacker

# One row describes each step. "scalars" and "bulk" are the addresses of its two records.
# "batch_size" is 0 if it is not known.
_COLUMNS = {
    "batch_idx": "i", "split_idx": "i", "optimizer_idx": "h", "dataloader_idx": "h", "batch_size": "i",
    "weight": "q", "rank": "h", "layout": "i", "scalars": "q", "bulk": "q",
}  # fmt: skip
_ROW = np.dtype(list(_COLUMNS.items()))
_pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
_NUMBER_FORMATS = {torch.bool: "?", torch.int64: "q", torch.float64: "d"}
_INT64 = np.dtype(np.int64)
_FLOAT32_SCALAR = ((torch.float32, torch.Size()),)  # The signatures of a bare loss.

STREAM = object()
"""What `OutputStore.add` takes for the indices of a batch that has none, since it comes from a stream."""

Rows = NDArray[np.void]
# batch_idx, split_idx, optimizer_idx, dataloader_idx, batch_size, weight
Tags = tuple[int, int, int, int, int, int]


class OutputStore:
    """Snapshots of step outputs, in bounded memory. The batch loop calls `add` after every step.

    Args:
        budget: The bytes of non-scalar outputs to hold in memory.
        keep: Past the budget, `True` moves them to disk and `None` releases them. `False` never holds any.
        device: Where the outputs are computed.
        fields: The only fields to keep, if the user has named them.
    """

    def __init__(
        self, budget: int, keep: bool | None, device: torch.device, fields: KeptFields | None = None
    ) -> None:
        self.fields = fields
        self._budget = budget
        self._keep = keep
        self.count = 0
        self.outgrew_budget = False
        self._rows = bytearray()
        self._layouts: dict[tuple[nested.Structure, tuple[Signature, ...], int | None], Layout] = {}
        self.layouts: list[Layout] = []
        self._bare_loss_layouts: dict[int | None, int] = {}  # Their numbers, by `num_indices`.
        self._num_slots = 0
        self._packer = RaggedPacker()
        self._scalars = Blocks(device)
        self._bulk = None if keep is False else Blocks(device)
        self._codec = ObjectCodec()
        self._adopted_objects: dict[int, list[Any]] = {}  # By address, for records from another process.
        self._pieces = Pieces()

    def __len__(self) -> int:
        return self.count

    def rows(self, start: int = 0) -> Rows:
        """A copy of the steps' rows from `start` on, in run order."""
        return np.frombuffer(self._rows[start * _ROW.itemsize :], _ROW)

    def final_rows(self) -> Rows:
        """All rows, without a copy. No step can be added afterwards."""
        return np.frombuffer(memoryview(self._rows).toreadonly(), _ROW)

    def add(self, tags: Tags, output: Any, indices: Any = None) -> bool:
        """Snapshot one step's output, and return whether all of it was kept.

        `indices` is what the sampler gave for the batch, or `STREAM`, or `None` if that is not known.
        """
        if type(output) is Tensor and _is_bare_loss(output):  # A shortcut for the commonest output.
            address = self._scalars.append_float(output.item())
            num_indices = None if tags[4] > 1 else self._add_single_index(indices)
            number = self._bare_loss_layouts.get(num_indices)
            if number is None:
                layout = self._layout(None, _FLOAT32_SCALAR, num_indices)
                number = self._bare_loss_layouts[num_indices] = layout.number
            self._rows += _pack_row(*tags, 0, number, address, 0)
            self.count += 1
            return True
        leaves: list[Any] = []
        fields = self.fields
        structure = nested.flatten(output, leaves) if fields is None else fields.flatten(output, leaves)
        key = (structure, (*map(signature_of, leaves),), _count_indices(indices))
        if (found := self._layouts.get(key)) is not None:
            layout = found
        elif self._num_slots < MOST_SLOTS:
            layout = self._layout(*key)
        else:
            structure, signatures, leaves = self._packer.pack(structure, leaves)
            layout = self._layout(structure, signatures, key[2])
        scalars = bulk = 0
        if layout.scalar_bytes:
            scalars = self._scalars.reserve(layout.scalar_bytes)
            _write(self._scalars, layout.scalars, leaves)
        if layout.has_bulk and self._bulk is not None:
            bulk = self._add_bulk(self._bulk, layout, leaves)
        if (slot := layout.indices) and (blocks := self._bulk if slot.is_bulk else self._scalars) is not None:
            blocks.write_bytes(slot.offset, _index_bytes(indices, slot.shape[0]))
        self._rows += _pack_row(*tags, 0, layout.number, scalars, bulk)
        self.count += 1
        return fields is None and (self._bulk is not None or not layout.has_bulk)

    def _add_single_index(self, indices: Any) -> int | None:
        """The bare loss of a batch of one is a value per sample, so its record gets the index too."""
        if (count := _count_indices(indices)) == 1:
            self._scalars.write_bytes(8, _index_bytes(indices, 1))
        return count if count in (1, IN_ORDER) else None

    def _layout(
        self, structure: nested.Structure, signatures: tuple[Signature, ...], num_indices: int | None = None
    ) -> Layout:
        key = (structure, signatures, num_indices)
        if key not in self._layouts:
            self._layouts[key] = Layout(len(self.layouts), *key)
            self.layouts.append(self._layouts[key])
            self._num_slots += 1 + len(signatures)
        return self._layouts[key]

    def _add_bulk(self, blocks: Blocks, layout: Layout, leaves: list[Any]) -> int:
        nbytes, objects = layout.bulk_bytes, None
        if layout.objects:
            objects = self._codec.dumps([leaves[slot.index] for slot in layout.objects])
            nbytes = aligned(nbytes + objects.nbytes)
        if blocks.nbytes + nbytes > self._budget:
            if not self._keep:
                self._bulk = None
                self._codec = ObjectCodec()
                self.outgrew_budget = True
                return 0
            blocks.spill(self._budget - nbytes)
        address = blocks.reserve(nbytes)
        _write(blocks, layout.bulk, leaves)
        if objects is not None:
            objects.write(blocks, layout.bulk_bytes)
        return address

    def leaves(self, row: np.void, slots: list[Slot]) -> Iterator[Any]:
        """Leaves of one step's output, as the step returned them."""
        layout, objects = self.layouts[row["layout"]], None
        records: dict[bool, tuple[NDArray[np.uint8], int]] = {}  # A block and an offset, by `is_bulk`.
        for slot in slots:
            if slot.kind is Kind.OBJECT:
                if objects is None:
                    address = int(row["bulk"])
                    found = self._objects(self._kept_bulk().read(address >> OFFSET_BITS), address, layout)
                    objects = dict(zip((slot.index for slot in layout.objects), found, strict=True))
                yield objects[slot.index]
            elif slot.kind is Kind.NONE:
                yield None
            elif slot.nbytes == 0:
                yield slot.restore(torch.empty(slot.shape, dtype=slot.dtype))
            else:
                if slot.is_bulk not in records:
                    blocks, column = self._blocks_of(slot)
                    address = int(row[column])
                    records[slot.is_bulk] = blocks.read(address >> OFFSET_BITS), address & OFFSET_MASK
                block, start = records[slot.is_bulk]
                if slot.kind is Kind.NUMBER:
                    yield struct.unpack_from(_NUMBER_FORMATS[slot.dtype], block.data, start + slot.offset)[0]
                else:
                    yield slot.restore(slot.tensor(block, start))

    def stack(self, rows: Rows, slot: Slot, offsets: NDArray[np.int64]) -> Tensor:
        """A leaf of each row, copied and stacked. They are like `slot`, each at its offset in its record."""
        if slot.nbytes == 0:
            return torch.empty(len(rows), *slot.shape, dtype=slot.dtype)
        blocks, column = self._blocks_of(slot)
        numbers, starts = rows[column] >> OFFSET_BITS, (rows[column] & OFFSET_MASK) + offsets
        data = np.empty((len(rows), slot.nbytes), np.uint8)
        order = np.argsort(numbers, kind="stable")  # With several ranks, the steps alternate between blocks.
        for span in equal_spans(numbers[order]):
            block = blocks.read(numbers[order[span.start]])
            windows = np.ndarray((len(block) - slot.nbytes + 1, slot.nbytes), np.uint8, block, strides=(1, 1))
            data[order[span]] = windows[starts[order[span]]]
        return torch.from_numpy(data).view(slot.dtype).view(-1, *slot.shape)

    def _blocks_of(self, slot: Slot) -> tuple[Blocks, str]:
        """The blocks that hold a leaf, and the column that holds its record's address."""
        return (self._kept_bulk(), "bulk") if slot.is_bulk else (self._scalars, "scalars")

    def _objects(self, block: NDArray[np.uint8], address: int, layout: Layout) -> list[Any]:
        if address in self._adopted_objects:
            return self._adopted_objects[address]
        return self._codec.loads(block, (address & OFFSET_MASK) + layout.bulk_bytes)

    def _kept_bulk(self) -> Blocks:
        if self._bulk is None:
            raise RuntimeError(
                "Only the scalars of this epoch's outputs were kept. To keep them whole, past output_memory, "
                "across a resume and across ranks, pass Trainer(keep_outputs=True). Of an epoch or "
                "validation that had ended before a resume, a checkpoint holds only the scalars in any case."
            )
        return self._bulk

    def truncate(self, count: int) -> None:
        """Forget the steps after the first `count`, since their batch failed and will run again."""
        self._rows = self._rows[: count * _ROW.itemsize]
        self.count = min(count, self.count)

    def state_dict(self, scalars_only: bool = False) -> dict[str, Any]:
        """The outputs so far: whole if something will read them (`keep`), and otherwise their scalars.

        Large outputs are not copied. They appear as attachments, which keep their names from one call to
        the next, so that a checkpoint writer stores each once.
        """
        state = self._scalar_state()
        if self._bulk is None or not self._keep or scalars_only:
            return state | {"bulk": None if self._has_bulk else {attachments.KEY: [], "inline": []}}
        inline = [self._content_of(piece) for piece in self._pieces.cut(self._bulk)]
        files = [Attachment(name, partial(self._packed, piece)) for name, piece in self._pieces.named.items()]
        return state | {"bulk": {attachments.KEY: files, "inline": inline}}

    def _scalar_state(self) -> dict[str, Any]:
        return {
            "rows": torch.from_numpy(np.frombuffer(self._rows, np.uint8).copy()),
            "layouts": list(self._layouts),
            "scalars": [torch.from_numpy(self._scalars.read(number)) for number in range(len(self._scalars))],
        }

    @property
    def _has_bulk(self) -> bool:
        return any(layout.has_bulk for layout in self.layouts)

    def _packed(self, piece: Piece) -> bytes:
        return pieces.pack(self._content_of(piece))

    def _content_of(self, piece: Piece) -> SavedPiece:
        """A piece's bytes, and the objects in it whose pickles refer to this process's classes.

        The checkpoint writer's thread calls this while steps are being added.
        """
        block = self._kept_bulk().peek(piece.block)
        objects: dict[int, list[Any]] = {}
        if self._codec.referenced or self._adopted_objects:
            rows, base = self.rows(), piece.block << OFFSET_BITS
            for row in rows[(rows["bulk"] >= base + piece.start) & (rows["bulk"] < base + piece.stop)]:
                if (layout := self.layouts[row["layout"]]).objects:
                    with suppress(RuntimeError):  # An object that is left out raises when it is read.
                        found = self._objects(block, int(row["bulk"]), layout)
                        if serialize.is_plain(found):  # Others would need weights_only=False.
                            objects[int(row["bulk"])] = found
        data = torch.from_numpy(block[piece.start : piece.stop])
        return SavedPiece(block=piece.block, data=data, objects=objects)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Append the steps of a `state_dict`."""
        bulk = state["bulk"]
        if bulk is None or (bulk[attachments.KEY] and not self._keep):  # Without a reader, no file is needed.
            self._append(state, None)
            return
        # The attachments can be reused only if their blocks keep their numbers, as in an empty store.
        reader = Pieces() if self._bulk else self._pieces
        self._append(state, chain(map(reader.read, bulk[attachments.KEY]), bulk["inline"]))

    def _append(self, state: dict[str, Any], bulk: Iterable[SavedPiece] | None, rank: int = 0) -> None:
        """Add a `_scalar_state` and its non-scalar outputs, which are taken one block at a time."""
        rows = state["rows"].numpy().copy().view(_ROW)
        layouts = [self._layout(*key) for key in state["layouts"]]
        rows["layout"] = np.array([layout.number for layout in layouts], np.int32)[rows["layout"]]
        rows["rank"] = rank
        rows["scalars"] += len(self._scalars) << OFFSET_BITS
        for block in state["scalars"]:
            self._scalars.adopt(block)
        shift = len(self._bulk or ()) << OFFSET_BITS
        rows["bulk"] += shift
        if bulk is None:
            self._bulk = None
        for block, objects in pieces.whole_blocks(bulk or ()):
            if self._bulk is not None:
                self._adopted_objects |= {address + shift: found for address, found in objects.items()}
                self._bulk.adopt(block)
                self._bulk.spill(self._budget)
        self._rows += rows.tobytes()
        self.count += len(rows)

    def joined(self, rank: int, size: int, broadcast: Callable[[Any, int], Any]) -> "OutputStore":
        """A store with the steps of all ranks, ordered by loader, batch and rank. Every rank calls this."""
        whole = OutputStore(self._budget, self._keep, torch.device("cpu"), self.fields)
        own = []
        if self._bulk is not None and self._keep:
            own = [Piece(number, 0, self._bulk.size(number)) for number in range(len(self._bulk))]
        head = self._scalar_state() | {"blocks": len(own) if own or not self._has_bulk else None}

        def share(value: Any, sender: int) -> Any:
            return serialize.decode(broadcast(serialize.encode(value) if sender == rank else None, sender))

        for sender in range(size):
            state = share(head, sender)
            contents = (  # Lazy, so that only one block is in transit at a time.
                share(self._content_of(own[number]) if sender == rank else None, sender)
                for number in range(state["blocks"] or 0)
            )
            whole._append(state, None if state["blocks"] is None else contents, sender)
        whole.sort()
        return whole

    def sort(self) -> None:
        """Order the steps by loader, batch and rank. Steps that agree in those keep their order."""
        rows = self.rows()
        order = np.lexsort((rows["rank"], rows["batch_idx"], rows["dataloader_idx"]))
        self._rows = bytearray(rows[order].tobytes())


def equal_spans(values: NDArray[Any]) -> list[slice]:
    """The slices over which `values` stays the same."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]


def _is_bare_loss(output: Tensor) -> bool:
    return not output.ndim and output.dtype is torch.float32 and output.is_cpu and not output.is_sparse


def _count_indices(indices: Any) -> int | None:
    if indices is None or indices is STREAM:
        return None if indices is None else IN_ORDER
    try:
        return len(indices) or None
    except TypeError:  # A loader that does not batch has one index.
        return 1


def _index_bytes(indices: Any, count: int) -> bytes:
    """Indices as int64, or -1 for each if they are not integers."""
    if isinstance(indices, np.ndarray) and indices.dtype is _INT64 and indices.size == count:
        return indices.tobytes()
    if type(indices) is not list:
        items = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
        indices = items if isinstance(items, list | tuple | range) else [items] * count
    try:
        return struct.pack(f"{count}q", *indices)
    except (struct.error, TypeError):
        return struct.pack("q", -1) * count


def _write(blocks: Blocks, slots: list[Slot], leaves: list[Any]) -> None:
    for slot in slots:
        leaf = leaves[slot.index]
        if isinstance(leaf, Tensor):
            blocks.write(slot.offset, leaf, slot.nbytes)
        elif slot.kind is Kind.NUMBER:
            blocks.write_bytes(slot.offset, struct.pack(_NUMBER_FORMATS[slot.dtype], leaf))
        else:
            blocks.write(slot.offset, as_tensor(leaf), slot.nbytes)
