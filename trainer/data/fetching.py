"""Moved to `epoch_indices`."""

from .epoch_indices import as_sampled as as_sampled
