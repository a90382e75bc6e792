"""Treadle: a PyTorch trainer with Lightning's interface, typed results and exact resume."""

from .callback import Callback

__all__ = ["Callback"]
