"""Running on one process or several."""

from ..notices import log
from .choose import choose_strategy
from .environment import is_first_process, rank_zero_only
from .strategy import Strategy

__all__ = ["Strategy", "choose_strategy", "rank_zero_only"]

log.addFilter(lambda record: is_first_process())
