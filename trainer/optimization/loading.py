"""Moved."""

from .checkpointing.optimizers import load_optimizers as load_optimizers
