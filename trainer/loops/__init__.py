"""The order of events in a run, from set-up to result.

Start with `FitLoop.run` in `fit.py`, which shows an epoch, then `batches.py`, which runs one batch of any
stage. `evaluation.py` is the loop of validation, testing and prediction.

Around the loops, `run.py`, `fit_run.py` and `evaluation_run.py` set a run up and clean up after it.
`requests.py` and `interruption.py` turn requests and signals into stops. `rank_state.py` gives the loop's
state to checkpoints.

With several ranks, `distributed_batches.py` keeps their batches in step, `resizing.py` adapts a saved state
to another number of them, and `child_ranks.py` runs them from a notebook.
"""
