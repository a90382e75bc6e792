"""Each rank holds the whole model, and the ranks average their gradients once per update."""

from .data_parallel import DataParallelStrategy


class DDPStrategy(DataParallelStrategy):
    """Every rank holds the whole model. This is what `strategy="ddp"` means."""
