"""Moved."""

from . import choose_optimization as choose_optimization
