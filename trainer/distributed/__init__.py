"""Running on one process or on several ranks.

Start with `strategy.py`. A `Strategy` decides where the model, its state and its gradients are: on one
device, replicated (`ddp.py`) or sharded (`fsdp.py`). It holds a `Communicator` (`communicator.py`), which
runs the collectives and keeps the ranks in step. `choose.py` builds both from the Trainer's arguments.
"""

from ..utils.messages import log
from .choose import choose_strategy
from .environment import is_rank_zero, rank_zero_only
from .strategy import Strategy

__all__ = ["Strategy", "choose_strategy", "rank_zero_only"]

log.addFilter(lambda record: is_rank_zero())
