"""Every step's output: how it is kept, and the typed results through which it is read.

Start at `types.py` and `fit.py` for what users read, and at `store.py` for how an output is kept. The store
splits each output into leaves (`layout.py`) and copies their bytes into large blocks (`blocks.py`).
`columns.py` reads a field back, `table.py` reads all fields by sample, and `export.py` writes files.
"""

from .fit import FitResult
from .store import OutputStore
from .types import BatchResult, EpochResult, StepResult

__all__ = ["BatchResult", "EpochResult", "FitResult", "OutputStore", "StepResult"]
