"""Joined into `metric_objects`."""

from .metric_objects import *  # noqa: F403
