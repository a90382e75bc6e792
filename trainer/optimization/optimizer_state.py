"""Moved."""

from .checkpointing.optimizers import save_optimizer as save_optimizer
