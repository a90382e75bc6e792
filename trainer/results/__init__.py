"""Every step's output: how it is kept, and the typed results through which it is read.

Start at `types.py` for what users read, and at `store.py` for how the loop records an output. The store
splits each output into leaves (`layout.py`) and copies their bytes into large blocks (`blocks.py`).
"""

from .store import OutputStore
from .types import BatchResult, EpochResult, FitResult, StepResult

__all__ = ["BatchResult", "EpochResult", "FitResult", "OutputStore", "StepResult"]
