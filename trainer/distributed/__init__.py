"""Running on one process or several."""

from ..utils.messages import log
from .choose import choose_strategy
from .environment import is_rank_zero, rank_zero_only
from .strategy import Strategy

__all__ = ["Strategy", "choose_strategy", "rank_zero_only"]

log.addFilter(lambda record: is_rank_zero())
