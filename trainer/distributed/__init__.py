"""Running on one process or several."""

from .choose import choose_strategy
from .strategy import Strategy

__all__ = ["Strategy", "choose_strategy"]
