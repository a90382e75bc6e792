"""What format 2 changes in the collected outputs.

Format 1 held every block of non-scalar outputs inside the file, with all objects in one table. Format 2
holds a list of pieces, each with its own objects, and may name further pieces that lie beside the file.
"""

from typing import Any

_OFFSET_BITS = 40  # An address is a block's number, then an offset.


def to_format_2(checkpoint: dict[str, Any]) -> None:
    """Change this part of a decoded checkpoint of format 1, in place."""
    for state in checkpoint.get("loop", ()):
        validations = (state.get(key) for key in ("validation", "last_validation"))
        for epoch in (state.get("epoch"), *(validation["epoch"] for validation in validations if validation)):
            if epoch:
                _to_pieces(epoch["outputs"])


def _to_pieces(outputs: dict[str, Any]) -> None:
    objects = outputs.pop("objects")
    if outputs["bulk"] is None:
        return
    pieces = [{"block": number, "data": data, "objects": {}} for number, data in enumerate(outputs["bulk"])]
    for address, found in objects.items():
        pieces[address >> _OFFSET_BITS]["objects"][address] = found
    outputs["bulk"] = {"treadle_attachments": [], "inline": pieces}
