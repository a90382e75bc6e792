"""Reading which run wrote a checkpoint, without loading the file."""

import itertools
import json
import pickletools
import zipfile
from contextlib import suppress
from typing import NamedTuple

from ...utils import files
from .reading import RUN_KEY

_OPCODES_UP_TO_THE_RECORD = 12


class Author(NamedTuple):
    """The run that wrote a checkpoint, and its step then."""

    run_id: str
    global_step: int


def peek_run_record(path: str) -> str | None:
    """The JSON text under `RUN_KEY`, or `None` for a file that has none or is damaged.

    It is among a checkpoint's first keys, so this reads a few bytes and unpickles nothing.
    """
    with (
        suppress(zipfile.BadZipFile, ValueError, StopIteration),
        files.open_file(files.without_caches(path), "rb") as file,
        zipfile.ZipFile(file) as archive,
        archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as pickled,
    ):
        first = itertools.islice(pickletools.genops(pickled), _OPCODES_UP_TO_THE_RECORD)
        texts = [argument for _, argument, _ in first if isinstance(argument, str)]
        return texts[texts.index(RUN_KEY) + 1]
    return None


def author_of(path: str) -> Author | None:
    """Who wrote a checkpoint. `None` if it does not tell: a file of format 1, Lightning's, or a folder."""
    with suppress(IsADirectoryError, FileNotFoundError):
        if (text := peek_run_record(path)) is not None:
            record = json.loads(text)
            return Author(record["id"], record["global_step"])
    return None
