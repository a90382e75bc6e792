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
from .layout import Kind, Layout, Signature, Slot, aligned, as_tensor, signature_of
from .objects import ObjectCodec
from .pieces import Piece, Pieces, SavedPiece

# One row describes each step. "scalars" and "bulk" are the addresses of its two records.
_COLUMNS = {
    "batch_idx": "i", "split_idx": "i", "optimizer_idx": "h", "dataloader_idx": "h", "batch_size": "i",
    "weight": "q", "rank": "h", "layout": "i", "scalars": "q", "bulk": "q",
}  # fmt: skip
_ROW = np.dtype(list(_COLUMNS.items()))
_pack_row = struct.Struct("=" + "".join(_COLUMNS.values())).pack
_NUMBER_FORMATS = {torch.bool: "?", torch.int64: "q", torch.float64: "d"}
_LENGTH = struct.Struct("q")
_BARE_LOSS = (None, ((torch.float32, torch.Size()),))  # The structure and signatures of a float32 scalar.

Rows = NDArray[np.void]
# batch_idx, split_idx, optimizer_idx, dataloader_idx, batch_size, weight
Tags = tuple[int, int, int, int, int, int]


class OutputStore:
    """Snapshots of step outputs, in bounded memory. The batch loop calls `add` after every step.

    Args:
        budget: The bytes of non-scalar outputs to hold in memory.
        keep: Past the budget, `True` moves them to disk and `None` releases them. `False` never holds any.
        device: Where the outputs are computed.
    """

    def __init__(self, budget: int, keep: bool | None, device: torch.device) -> None:
        self._budget = budget
        self._keep = keep
        self.count = 0
        self.outgrew_budget = False
        self._rows = bytearray()
        self._layouts: dict[tuple[nested.Structure, tuple[Signature, ...]], Layout] = {}
        self.layouts: list[Layout] = []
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

    def add(self, tags: Tags, output: Any) -> bool:
        """Snapshot one step's output, and return whether all of it was kept."""
        if type(output) is Tensor and _is_bare_loss(output):  # A shortcut for the commonest output.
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
                self._bulk = None
                self._codec = ObjectCodec()
                self.outgrew_budget = True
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
                if objects is None:
                    address = int(row["bulk"])
                    found = self._objects(self._kept_bulk().read(address >> OFFSET_BITS), address, layout)
                    objects = dict(zip(layout.objects, found, strict=True))
                yield objects[slot]
            elif slot.kind is Kind.NONE:
                yield None
            elif slot.nbytes == 0:
                yield slot.restore(torch.empty(slot.shape, dtype=slot.dtype))
            else:
                blocks, column = self._blocks_of(slot)
                address = int(row[column])
                yield slot.restore(slot.tensor(blocks.read(address >> OFFSET_BITS), address & OFFSET_MASK))

    def tensors(self, rows: Rows, slot: Slot) -> Iterator[Tensor]:
        """One leaf of rows that share a layout, in one or more stacks."""
        if slot.nbytes == 0:
            yield torch.empty(len(rows), *slot.shape, dtype=slot.dtype)
            return
        blocks, column = self._blocks_of(slot)
        addresses = rows[column]
        for span in equal_spans(addresses >> OFFSET_BITS):
            yield slot.tensors(
                blocks.read(addresses[span.start] >> OFFSET_BITS), addresses[span] & OFFSET_MASK
            )

    def _blocks_of(self, slot: Slot) -> tuple[Blocks, str]:
        """The blocks that hold a leaf, and the column that holds its record's address."""
        return (self._kept_bulk(), "bulk") if slot.is_bulk else (self._scalars, "scalars")

    def _objects(self, block: NDArray[np.uint8], address: int, layout: Layout) -> list[Any]:
        if address in self._adopted_objects:
            return self._adopted_objects[address]
        start = (address & OFFSET_MASK) + layout.bulk_bytes + _LENGTH.size
        (length,) = _LENGTH.unpack_from(block.data, start - _LENGTH.size)
        return self._codec.loads(block[start : start + length].tobytes())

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
            "layouts": [(layout.structure, layout.signatures) for layout in self.layouts],
            "scalars": [torch.from_numpy(self._scalars.read(number)) for number in range(len(self._scalars))],
        }

    @property
    def _has_bulk(self) -> bool:
        return any(layout.bulk_bytes or layout.objects for layout in self.layouts)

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
        layouts = [self._layouts.get(key) or self._new_layout(*key) for key in state["layouts"]]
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
        whole = OutputStore(self._budget, self._keep, torch.device("cpu"))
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


def _write(blocks: Blocks, slots: list[Slot], leaves: list[Any]) -> None:
    for slot in slots:
        leaf = leaves[slot.index]
        if isinstance(leaf, Tensor):
            blocks.write(slot.offset, leaf, slot.nbytes)
        elif slot.kind is Kind.NUMBER:
            blocks.write_bytes(slot.offset, struct.pack(_NUMBER_FORMATS[slot.dtype], leaf))
        else:
            blocks.write(slot.offset, as_tensor(leaf), slot.nbytes)
