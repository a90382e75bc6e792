"""Cutting an epoch's non-scalar outputs into pieces that a checkpoint stores once, and joining them again."""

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
    """A range of bytes in one block. It holds whole records."""

    block: int
    start: int
    stop: int


class Content(TypedDict):
    """A piece as it is stored."""

    block: int
    data: Tensor
    objects: dict[int, list[Any]]  # By their record's address, for records whose pickles name a class.


class Pieces:
    """The pieces that have become attachments. They cover the blocks from the start, in order."""

    def __init__(self) -> None:
        self.named: dict[str, Piece] = {}

    def cut(self, blocks: Blocks) -> list[Piece]:
        """Name the bytes that are new since the last cut or, if they are few, return them."""
        last = next(reversed(self.named.values()), Piece(0, 0, 0))
        new = [
            Piece(number, last.stop if number == last.block else 0, blocks.size(number))
            for number in range(last.block, len(blocks))
        ]
        new = [piece for piece in new if piece.stop > piece.start]
        if sum(piece.stop - piece.start for piece in new) < INLINE_BYTES:
            return new
        self.named |= {attachments.new_name(): piece for piece in new}
        return []

    def read(self, attachment: Attachment) -> Content:
        """Load the next piece of a saved state, and keep its name so that it is not written again."""
        try:
            content = _unpack(attachment.read())
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            raise RuntimeError(
                "The checkpoint was saved within an epoch whose step outputs are read at its end, and they "
                f"cannot be loaded: {error}. Copy the folder {attachments.FOLDER} along with the checkpoint. "
                "To go on with only their scalars, pass Trainer(keep_outputs=False)."
            ) from error
        last = next(reversed(self.named.values()), Piece(0, 0, 0))
        start = last.stop if content["block"] == last.block else 0
        self.named[attachment.name] = Piece(content["block"], start, start + len(content["data"]))
        return content


def no_outputs() -> dict[str, list[Any]]:
    """The stored form of the non-scalar outputs of an epoch that has none."""
    return {attachments.KEY: [], "inline": []}


def of_blocks(blocks: Blocks) -> list[Piece]:
    """Each block as one piece."""
    return [Piece(number, 0, blocks.size(number)) for number in range(len(blocks))]


def whole_blocks(contents: Iterable[Content]) -> Iterator[tuple[Tensor, dict[int, list[Any]]]]:
    """The bytes and objects of each block, joined from its pieces."""
    for _, group in groupby(contents, lambda content: content["block"]):
        parts = list(group)
        data = parts[0]["data"] if len(parts) == 1 else torch.cat([part["data"] for part in parts])
        yield data, {address: found for part in parts for address, found in part["objects"].items()}


def pack(content: Content) -> bytes:
    """A piece as a file that `torch.load(weights_only=True)` opens."""
    file = io.BytesIO()
    torch.save(serialize.encode(content), file)
    return file.getvalue()


def _unpack(packed: bytes) -> Content:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            has_checksums = archive.infolist()[0].CRC != 0  # torch can be told to leave them out.
            is_intact = not has_checksums or archive.testzip() is None
    except zipfile.BadZipFile:
        is_intact = False
    if not is_intact:
        raise zipfile.BadZipFile("one of their files is damaged")
    content: Content = serialize.decode(torch.load(io.BytesIO(packed), weights_only=True))
    return content
