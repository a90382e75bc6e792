"""What hooks and callbacks can read of a Trainer, and ask of it."""

from typing import TYPE_CHECKING

from ..porting import missing_attribute
from .parts import PartsView
from .running import RunView
from .settings import SettingsView


class TrainerView(RunView, SettingsView, PartsView):
    """The Trainer's state and requests. `Trainer` adds the constructor and the entry points."""

    if not TYPE_CHECKING:  # So that a type checker still catches a misspelt name.

        def __getattr__(self, name):
            if hasattr(type(self), name):  # A property raised AttributeError: let it show.
                return object.__getattribute__(self, name)
            raise missing_attribute(name, dir(type(self)))
