"""Logged values: recorded cheaply inside the step, and reduced and written later.

`Module.log` appends a value to the `Tape`, in its name's `Series`. A stage's series make its `Ledger`.
Later the tape folds the values into each series' `Tally` objects, one each for the step, the window and
the epoch. The `Logbook` merges every process's `Share` of a tally into one number, keeps that as the
latest, and writes it to the loggers.
"""
