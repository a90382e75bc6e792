"""The error for a checkpoint that cannot be used."""

from ...utils.messages import printable


class CheckpointError(RuntimeError):
    """A file cannot be used as a checkpoint. The message names the file and the cause."""

    def __init__(self, source: object, cause: str | None = None) -> None:
        super().__init__(printable(f"Cannot load {source}: {cause}") if cause else source)
