"""Runs described in YAML, and the `treadle` command. Start reading at `experiment.load_config`.

A config passes through these steps:

1. `yaml_io` reads each file into a `tree`, whose values remember their file and line.
2. `layers` merges the files and the overrides, and `references` resolves `${...}`.
3. `sections` has the `checker` check each value against the constructors' `signatures`. `classes` imports
   what a `class_path` names. The result is an `ObjectSpec` for each object; nothing is built yet.
4. `experiment` builds the objects, and `record` saves the config with the run.

`cli` is the command line on top of these.
"""

from .cli import CLI, main
from .experiment import Experiment, load_config
from .sections import LRSchedulerCallable, OptimizerCallable
from .tree import ConfigError

__all__ = [
    "CLI",
    "ConfigError",
    "Experiment",
    "LRSchedulerCallable",
    "OptimizerCallable",
    "load_config",
    "main",
]
