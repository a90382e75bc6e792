"""Every step's output: how it is kept, and the typed results through which it is read."""

from .store import OutputStore
from .types import BatchResult, EpochResult, FitResult, StepResult

__all__ = ["BatchResult", "EpochResult", "FitResult", "OutputStore", "StepResult"]
