"""Moved."""

from .checkpointing.optimizers import optimizer_entries as optimizer_entries
