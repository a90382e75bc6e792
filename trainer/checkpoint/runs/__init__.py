"""Which run a checkpoint or a fit belongs to, so that many runs can share a folder (see docs/runs.md).

An *experiment* is a set of hyperparameters, a config and a seed. A *run* is one training of an experiment,
which may span many resumes. Start reading in `lineage`, which a fit calls to decide whether it is a new run,
a continued one or a fork. It relies on the other three:

- `identity` defines an experiment, and the record by which each checkpoint names its run.
- `finding` searches folders for the run that `ckpt_path="last"` or `"best"` means.
- `ownership` locks a fit's folders and chooses file names that belong to no other run.
"""
