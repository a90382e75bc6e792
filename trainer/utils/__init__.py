"""Helpers that know nothing of the loop: nested data, RNG state, messages, files and torch internals."""
