"""What a run leaves for people to read, and the commands that read it. Start at `summary`.

- `summary` defines the JSON files: a run's summary, and the record of an evaluation.
- `fit_report` is what a fit calls. It has `recording` write the files, with the values of `run_settings`.
- `listing` is `treadle runs`, and `inspection` is `treadle inspect`. `commands` parses their arguments.
"""
