"""What a resume must know about the streaming datasets of Hugging Face's `datasets`."""

import sys
from collections.abc import Iterable
from typing import Any


def is_hf_stream(value: object) -> bool:
    """Whether this is a `datasets.IterableDataset`.

    Its state is only a position within an epoch. Its order follows from `set_epoch` alone.
    """
    stream_type = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return stream_type is not None and isinstance(value, stream_type)


def has_shuffle_buffer(parts: Iterable[Any]) -> bool:
    """Whether a stream is shuffled. Its `state_dict` leaves out the buffer, whose samples would be lost."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in parts)


def forget_loaded_positions(parts: Iterable[Any]) -> None:
    """Have streams begin at their start. They would begin each pass of an epoch at a loaded position."""
    for stream in filter(is_hf_stream, parts):
        stream.load_state_dict(None)
