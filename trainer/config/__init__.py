"""Runs described in YAML, and the command line.

`yaml_io` reads each file into a `tree`, `layers` lays them and the overrides over each other, and
`references` fills in `${...}`. `sections` has the `checker` turn the result into `recipes`, from which
`experiment` builds the objects. `record` keeps the config with the run. `cli` is the command, with
its `arguments`, `help` and `predictions`.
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
