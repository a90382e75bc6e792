"""Logged values: recorded cheaply inside the step, and reduced and written later.

A value passes through these files, in this order:

1. `buffer.py`: `Module.log` calls `LogBuffer.record`, which only appends the value. Start reading here.
2. `stage_metrics.py`: each name is a `LoggedMetric`, and a stage's names are its `StageMetrics`. Every few
   steps the buffered values are folded into `RunningReduction`s (`reduction.py`).
3. `tracker.py`: `MetricTracker` merges the ranks' reductions into one number, keeps that for whatever
   monitors it, and writes it to the loggers.

`options.py` checks the arguments of `log`, and `metric_objects.py` holds all that knows torchmetrics.
"""
