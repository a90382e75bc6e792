"""Batches from any iterable, as streams that can be left at any place and resumed there."""

from .combined import CombinedLoader

__all__ = ["CombinedLoader"]
