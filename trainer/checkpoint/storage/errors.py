"""Moved to `reading`."""

from .reading import CheckpointError as CheckpointError
