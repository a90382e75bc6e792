"""Attachments: large parts of a checkpoint that never change, kept in files of their own beside it.

An epoch's step outputs only grow, and can be larger than memory. Each piece of them is written once, into
`treadle_outputs/` next to the checkpoint, and every later checkpoint only names it. The pieces are written
before the checkpoint that names them and deleted after the last one that does, so a kill loses nothing.

A file's name starts with its run's id, and a run deletes no other's. A resume copies what it needs, so a
fork does not depend on its parent's files afterwards.
"""

import hashlib
import json
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Protocol, TypeVar

from ...utils import files
from ...utils.atomic import publish_once, remove_abandoned
from .spool import Record, Spool

T = TypeVar("T")

KEY = "treadle_attachments"
"""In a rank's resume state, a list of attachments. At the top of a checkpoint, all their files' names."""
FOLDER = "treadle_outputs"
_FILE_NAME = re.compile(r"[0-9a-f]{12}-(?P<name>[0-9a-f]{24})\.pt")
_DEEPEST = 6  # How many dicts deep a resume state is searched for `KEY`.


@dataclass(frozen=True)
class Attachment:
    """Bytes that are fetched only when needed, possibly by the writing thread. One name has one content."""

    name: str
    read: Callable[[], bytes]

    def write_to(self, file: IO[bytes]) -> None:
        """Copy the content into a file."""
        file.write(self.read())


def new_name() -> str:
    """A name that no other attachment has."""
    return secrets.token_hex(12)


def take_out(state: T) -> tuple[T, list[Attachment]]:
    """A rank's resume state with names in place of its attachments, and the attachments."""
    found: list[Attachment] = []

    def name_of(attachment: Attachment) -> str:
        found.append(attachment)
        return attachment.name

    return _replace(state, name_of), found


def put_back(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """Undo `take_out` in a checkpoint that was read from `path`. No file is touched until it is needed."""
    if KEY not in checkpoint:
        return checkpoint
    matches = filter(None, map(_FILE_NAME.fullmatch, checkpoint[KEY]))
    file_names = {match["name"]: match[0] for match in matches}

    def attachment(name: str) -> Attachment:
        return Attachment(name, partial(_read_beside, files.resolve(path), file_names.get(name, "unknown")))

    return checkpoint | {"loop": [_replace(state, attachment) for state in checkpoint["loop"]]}


def _replace(state: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """`state` with `change` applied to each item under `KEY`. Only the dicts on the way there are copied."""
    if type(state) is not dict or not depth:
        return state
    if KEY in state:
        return state | {KEY: [change(item) for item in state[KEY]]}
    dicts = {key: _replace(child, change, depth - 1) for key, child in state.items() if type(child) is dict}
    changed = {key: child for key, child in dicts.items() if child is not state[key]}
    return state | changed if changed else state


def _read_beside(checkpoint: str, file_name: str) -> bytes:
    """A checkpoint in a subfolder shares the attachments of `last.ckpt`, so parent folders count too."""
    for folder in _folders_above(checkpoint):
        with suppress(FileNotFoundError, NotADirectoryError):
            return files.read_bytes(os.path.join(folder, FOLDER, file_name))
    raise FileNotFoundError(f"{os.path.join(os.path.dirname(checkpoint), FOLDER, file_name)} is missing")


def _folders_above(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) != path and files.is_url(folder) == files.is_url(path):
        yield folder
        path = folder


class Ranks(Protocol):
    """What `Relay` needs of a strategy."""

    @property
    def global_rank(self) -> int:
        """This process's rank."""

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object that rank `src` passed."""

    def gather_objects(self, obj: T) -> list[T]:
        """The object that each rank passed."""


class Relay:
    """Brings the other ranks' attachments to rank 0, which alone writes files.

    Each travels once and on its own, and then waits in a temporary file as long as checkpoints name it.
    """

    def __init__(self) -> None:
        self._received: dict[str, Record] = {}

    def gather(self, own: Sequence[Attachment], ranks: Ranks) -> list[Attachment]:
        """On rank 0, the attachments of all ranks. All ranks must call this together."""
        by_name = {attachment.name: attachment for attachment in own}
        names_by_rank = ranks.gather_objects(list(by_name))
        senders = {name: rank for rank, names in enumerate(names_by_rank[1:], 1) for name in names}
        self._received = {name: record for name, record in self._received.items() if name in senders}
        missing = [name for name in senders if name not in self._received]
        for name in ranks.broadcast(missing) if senders else ():
            content = by_name[name].read() if senders[name] == ranks.global_rank else b""
            content = ranks.broadcast(content, senders[name])
            if ranks.global_rank == 0:
                self._keep(name, content)
        return [*own, *(Attachment(name, record.read) for name, record in self._received.items())]

    def _keep(self, name: str, content: bytes) -> None:
        spool = next((record.spool for record in self._received.values()), None) or Spool()
        self._received[name] = spool.add(lambda file: file.write(content))


def file_prefix(checkpoint: Mapping[str, Any]) -> str:
    """How the names of the files of this checkpoint's run begin."""
    run_id = json.loads(checkpoint.get("treadle_run", "{}")).get("id", "")
    return hashlib.sha256(run_id.encode()).hexdigest()[:12] + "-"


def by_file_name(attachments: Sequence[Attachment], prefix: str) -> dict[str, Attachment]:
    """Each attachment under the name of its file."""
    return {f"{prefix}{attachment.name}.pt": attachment for attachment in attachments}


class AttachmentFolders:
    """Writes attachments beside checkpoints, and deletes those that no checkpoint names any more."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()  # Folders of checkpoints, each with a run's prefix.
        self._to_sweep: set[tuple[str, str]] = set()  # Those of them that may hold attachments.
        self._named_by: dict[str, frozenset[str]] = {}  # For each checkpoint, to save reading it again.

    def write(self, attachments: Mapping[str, Attachment], prefix: str, checkpoints: Sequence[str]) -> None:
        """Write what is missing beside these checkpoints, which are about to be written."""
        folders = {os.path.dirname(path) for path in checkpoints}
        homes = [home for home in folders if not any(files.is_inside(home, other) for other in folders)]
        for path in checkpoints:
            self._named_by.pop(path, None)
        for home in homes:
            if (home, prefix) not in self._seen:  # A killed run may have left files there.
                remove_abandoned(os.path.join(home, FOLDER))
            if attachments or (home, prefix) not in self._seen:
                self._to_sweep.add((home, prefix))
            self._seen.add((home, prefix))
        if attachments:
            present = {home: set(files.list_names(os.path.join(home, FOLDER))) for home in homes}
            for name, attachment in attachments.items():
                if paths := [os.path.join(home, FOLDER, name) for home in homes if name not in present[home]]:
                    publish_once(attachment.write_to, paths)

    def note(self, checkpoints: Sequence[str], attachments: Mapping[str, Attachment]) -> None:
        """These checkpoints have been written, and name these attachments."""
        self._named_by |= dict.fromkeys(checkpoints, frozenset(attachments))

    def sweep(self, wanted: set[str]) -> None:
        """Delete the attachments that no checkpoint names, except those `wanted` by saves still to come."""
        for home, prefix in list(self._to_sweep):
            folder = os.path.join(home, FOLDER)
            names = files.list_names(folder)
            own = {name for name in names if name.startswith(prefix) and _FILE_NAME.fullmatch(name)}
            unused = own - wanted
            for path in self._checkpoints_beneath(home) if unused else ():
                unused -= self._names_in(path)
            for name in unused:
                files.remove(os.path.join(folder, name))
            if own == unused:
                self._to_sweep.remove((home, prefix))
            if not files.is_url(folder):
                with suppress(OSError):  # It is absent, or not empty.
                    os.rmdir(folder)

    def _checkpoints_beneath(self, home: str) -> Iterator[str]:
        """The files that may be checkpoints, among them copies that the user has made."""
        suffixes = tuple({".ckpt", ".pt", ".pth", *(os.path.splitext(path)[1] for path in self._named_by)})
        for relative in files.list_names(home, recursive=True):
            if relative.endswith(suffixes) and not _FILE_NAME.fullmatch(os.path.basename(relative)):
                yield os.path.join(home, relative)

    def _names_in(self, path: str) -> frozenset[str]:
        if path not in self._named_by:
            names = _read_names(path)
            if not names:  # It may be a copy that is not complete yet.
                return names
            self._named_by[path] = names
        return self._named_by[path]


def _read_names(path: str) -> frozenset[str]:
    """The attachments that a file names, found in its pickle without running it or fetching any tensor."""
    if files.is_url(path):
        url = files.without_caches(path)
        opener = partial(files.filesystem(url).open, url, "rb", block_size=2**20)
    else:
        opener = partial(files.open_file, path, "rb")
    with suppress(FileNotFoundError, zipfile.BadZipFile), opener() as file, zipfile.ZipFile(file) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        return frozenset(match[0] for match in _FILE_NAME.finditer(b"".join(pickles).decode("latin-1")))
    return frozenset()
