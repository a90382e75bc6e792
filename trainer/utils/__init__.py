"""Helpers that know nothing of the loop: nested data, files, locks, messages and torch's private API."""

import os

FOLDER_AT_START = os.getcwd()
"""The working folder at `import treadle`. Ranks are started here, since the script may change folder."""
