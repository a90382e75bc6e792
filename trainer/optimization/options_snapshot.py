"""Moved."""

from .checkpointing.options import OptionsSnapshot as OptionsSnapshot
