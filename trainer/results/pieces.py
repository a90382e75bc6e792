"""Saving an epoch's bulk outputs in pieces, so that repeated saves write each byte only once.

Each save cuts the bytes that are new into pieces, which become attachments: files beside the checkpoint.
"""

import io
import zipfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from ..checkpoint.storage import attachments, serialize
from ..checkpoint.storage.attachments import Attachment
from .blocks import Blocks

INLINE_BYTES = 2**20
"""Less than this stays inside the checkpoint, which can then be copied on its own."""


class Piece(NamedTuple):
    """A range of whole records in one block."""

    block: int
    start: int
    stop: int


class SavedPiece(TypedDict):
    """A piece as it is stored."""

    block: int
    data: Tensor
    objects: dict[int, list[Any]]  # By record address, where the pickle refers to objects of this process.


class Pieces:
    """The pieces that have become attachments. They cover the blocks from the start, in order."""

    def __init__(self) -> None:
        self.named: dict[str, Piece] = {}

    def cut(self, blocks: Blocks) -> list[Piece]:
        """Name the bytes that no piece covers yet as attachments. If they are few, return them instead."""
        numbers = range(self._last().block, len(blocks))
        new = [Piece(number, self._next_start(number), blocks.size(number)) for number in numbers]
        new = [piece for piece in new if piece.stop > piece.start]
        if sum(piece.stop - piece.start for piece in new) < INLINE_BYTES:
            return new
        self.named |= {attachments.new_name(): piece for piece in new}
        return []

    def read(self, attachment: Attachment) -> SavedPiece:
        """Load the next piece of a saved state, and keep its name so that it is not written again."""
        try:
            content = _unpack(attachment.read())
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            raise RuntimeError(
                "The checkpoint was saved within an epoch whose step outputs are read at its end, and they "
                f"cannot be loaded: {error}. Copy the folder {attachments.FOLDER} along with the checkpoint. "
                "To go on with only their scalars, pass Trainer(keep_outputs=False)."
            ) from error
        start = self._next_start(content["block"])
        self.named[attachment.name] = Piece(content["block"], start, start + len(content["data"]))
        return content

    def _last(self) -> Piece:
        return next(reversed(self.named.values()), Piece(0, 0, 0))

    def _next_start(self, block: int) -> int:
        last = self._last()
        return last.stop if block == last.block else 0


def whole_blocks(saved: Iterable[SavedPiece]) -> Iterator[tuple[Tensor, dict[int, list[Any]]]]:
    """The bytes and objects of each block, joined from its pieces."""
    for _, group in groupby(saved, lambda piece: piece["block"]):
        pieces = list(group)
        data = pieces[0]["data"] if len(pieces) == 1 else torch.cat([piece["data"] for piece in pieces])
        yield data, {address: found for piece in pieces for address, found in piece["objects"].items()}


def pack(content: SavedPiece) -> bytes:
    """A piece as a file that `torch.load(weights_only=True)` opens."""
    file = io.BytesIO()
    torch.save(serialize.encode(content), file)
    return file.getvalue()


def _unpack(packed: bytes) -> SavedPiece:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            has_checksums = archive.infolist()[0].CRC != 0  # torch can be told to leave them out.
            is_intact = not has_checksums or archive.testzip() is None
    except zipfile.BadZipFile:
        is_intact = False
    if not is_intact:
        raise zipfile.BadZipFile("one of their files is damaged")
    content: SavedPiece = serialize.decode(torch.load(io.BytesIO(packed), weights_only=True))
    return content
