"""Logged values: recorded cheaply inside the step, and reduced and written later."""
