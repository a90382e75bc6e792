"""Moved to `files`."""

from .files import publish as publish
