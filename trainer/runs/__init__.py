"""One call of an entry point: assembling its parts, running its loop, and cleaning up.

A `Run` adds a module, its hooks and its data to the Trainer's lasting `Equipment`, and hands the loops
what they need of both as `Parts`. A `FitRun` starts from an `Origin`, and leaves a `Continuation`.
"""
