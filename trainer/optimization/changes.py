"""Moved."""

from .checkpointing.changes import changed_settings as changed_settings
