"""Moved to `folder`."""

from .folder import Ranking as Ranking
from .folder import Start as Start
