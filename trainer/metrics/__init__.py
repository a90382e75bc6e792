"""Logged values: recorded cheaply inside the step, and reduced and written later.

`Module.log` appends a value to the `LogBuffer`, in its name's `LoggedMetric`. A stage's series make its `StageMetrics`.
Later the tape folds the values into each series' `RunningReduction` objects, one each for the step, the window and
the epoch. The `MetricTracker` merges every process's `RankValue` of a tally into one number, keeps that as the
latest, and writes it to the loggers.
"""
