"""Saving and loading optimizers and schedulers, and applying settings that have changed since a save.

Start at `optimizers.py`, which checkpoints call. `settings.py` records what `configure_optimizers` returned,
and `changes.py` compares that record with this run's and applies the differences.
"""
