"""Re-exports for `data/workers.py`."""

from ..utils.signals import STOP_SIGNALS, ignore_stop_signals_in_worker

__all__ = ["STOP_SIGNALS", "ignore_stop_signals_in_worker"]
