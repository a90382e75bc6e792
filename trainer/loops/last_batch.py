from .epoch import LastBatch as LastBatch  # noqa: D100
