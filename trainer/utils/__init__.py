"""Helpers that know nothing of the loop: nested data, files, locks, messages and torch's private API."""
