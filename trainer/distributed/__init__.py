"""Running on one process or on several ranks.

Start with `strategy.py`. A `Strategy` decides where the model, its state and its gradients are: on one
device, replicated (`ddp.py`), or sharded over a mesh (`fsdp.py`). It holds a `Communicator`
(`communicator.py`), which runs the collectives and keeps the ranks in step. `choose.py` builds both from the
Trainer's arguments. `launcher.py` and `children.py` start the ranks, and `watchdog.py` notices one that
has failed.
"""

from typing import TYPE_CHECKING

from ..utils.messages import log
from .choose import choose_strategy
from .ddp import DDPStrategy
from .environment import is_rank_zero, rank_zero_only
from .strategy import Strategy

if TYPE_CHECKING:
    from .fsdp import FSDPStrategy
else:

    def __getattr__(name):
        """Import `FSDPStrategy` on first use, since torch's FSDP is slow to import."""
        if name != "FSDPStrategy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .fsdp import FSDPStrategy

        return FSDPStrategy


__all__ = ["DDPStrategy", "FSDPStrategy", "Strategy", "choose_strategy", "rank_zero_only"]

log.addFilter(lambda record: is_rank_zero())
