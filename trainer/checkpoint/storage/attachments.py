"""Attachments: large, unchanging data of a checkpoint that is kept in files beside it.

The step outputs of an epoch only grow, and can be larger than memory. So each piece of them is written once,
into `treadle_outputs/` next to the checkpoint, and checkpoints hold only the pieces' names. A piece is
written before the first checkpoint that names it and deleted after the last, so a kill loses nothing.

A file's name starts with a hash of its run's id, and a run deletes only its own files. A resume copies what
it needs, so a fork does not depend on its parent's files afterwards.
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
from ...utils.files import Spool, SpoolRecord
from . import RUN_KEY

T = TypeVar("T")

KEY = "treadle_attachments"
"""In a rank's resume state, a list of attachments. At the top of a checkpoint, all their files' names."""
FOLDER = "treadle_outputs"
_FILE_NAME = re.compile(r"[0-9a-f]{12}-(?P<name>[0-9a-f]{24})\.pt")
_MAX_DEPTH = 6  # How many dicts deep a resume state is searched for `KEY`.


@dataclass(frozen=True)
class Attachment:
    """Bytes that are read only when needed, possibly by the writing thread. The content never changes."""

    name: str
    read: Callable[[], bytes]

    def write_to(self, file: IO[bytes]) -> None:
        """Copy the content into a file."""
        file.write(self.read())


def new_name() -> str:
    """A name that no other attachment has."""
    return secrets.token_hex(12)


def extract(state: T) -> tuple[T, list[Attachment]]:
    """Return a rank's resume state with names in place of its attachments, and the attachments."""
    found: list[Attachment] = []

    def name_of(attachment: Attachment) -> str:
        found.append(attachment)
        return attachment.name

    return _map_attachments(state, name_of), found


def reattach(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """Undo `extract` in a checkpoint that was read from `path`. Each file is read only when it is needed."""
    if KEY not in checkpoint:
        return checkpoint
    matches = filter(None, map(_FILE_NAME.fullmatch, checkpoint[KEY]))
    file_names = {match["name"]: match[0] for match in matches}

    def attachment(name: str) -> Attachment:
        return Attachment(name, partial(_read_beside, files.resolve(path), file_names.get(name, "unknown")))

    return checkpoint | {"loop": [_map_attachments(state, attachment) for state in checkpoint["loop"]]}


def _map_attachments(state: Any, change: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
    """`state` with `change` applied to each item under `KEY`. Only the dicts on the way there are copied."""
    if type(state) is not dict or not depth:
        return state
    if KEY in state:
        return state | {KEY: [change(item) for item in state[KEY]]}
    dicts = {
        key: _map_attachments(child, change, depth - 1) for key, child in state.items() if type(child) is dict
    }
    changed = {key: child for key, child in dicts.items() if child is not state[key]}
    return state | changed if changed else state


def _read_beside(checkpoint: str, file_name: str) -> bytes:
    """Read an attachment from the checkpoint's folder, or from the nearest folder above it that has it."""
    for folder in _folders_above(checkpoint):
        with suppress(FileNotFoundError, NotADirectoryError):
            return files.read_bytes(os.path.join(folder, FOLDER, file_name))
    raise FileNotFoundError(f"{os.path.join(os.path.dirname(checkpoint), FOLDER, file_name)} is missing")


def _folders_above(path: str) -> Iterator[str]:
    folder = os.path.dirname(path)
    if folder != path and files.is_url(folder) == files.is_url(path):
        yield folder
        yield from _folders_above(folder)


class Ranks(Protocol):
    """The collectives that `Relay` needs. A protocol, since this package may not import `distributed`."""

    @property
    def global_rank(self) -> int:
        """This process's rank."""

    def broadcast(self, obj: T, src: int = 0) -> T:
        """The object that rank `src` passed."""

    def gather_objects(self, obj: T) -> list[T]:
        """The object that each rank passed."""


class Relay:
    """Sends the other ranks' attachments to rank 0, which alone writes files.

    To bound memory they are sent one at a time, each only once. Rank 0 keeps them in a temporary file for as
    long as checkpoints name them.
    """

    def __init__(self) -> None:
        self._received: dict[str, SpoolRecord] = {}

    def gather(self, own: Sequence[Attachment], ranks: Ranks) -> list[Attachment]:
        """On rank 0, the attachments of all ranks. All ranks must call this together."""
        by_name = {attachment.name: attachment for attachment in own}
        names_by_rank = ranks.gather_objects(list(by_name))
        senders = {name: rank for rank, names in enumerate(names_by_rank[1:], 1) for name in names}
        self._received = {name: record for name, record in self._received.items() if name in senders}
        missing = [name for name in senders if name not in self._received]
        if senders:
            missing = ranks.broadcast(missing)  # Only rank 0 knows which it has received before.
        for name in missing:
            content = by_name[name].read() if senders[name] == ranks.global_rank else b""
            content = ranks.broadcast(content, senders[name])
            if ranks.global_rank == 0:
                self._keep(name, content)
        return [*own, *(Attachment(name, record.read) for name, record in self._received.items())]

    def _keep(self, name: str, content: bytes) -> None:
        spool = next((record.spool for record in self._received.values()), None) or Spool()
        self._received[name] = spool.add(lambda file: file.write(content))


def file_prefix(checkpoint: Mapping[str, Any]) -> str:
    """The prefix of the attachments' file names for the run that this checkpoint belongs to."""
    run_id = json.loads(checkpoint.get(RUN_KEY, "{}")).get("id", "")
    return hashlib.sha256(run_id.encode()).hexdigest()[:12] + "-"


class AttachmentFolders:
    """Writes attachments beside checkpoints, and deletes those that no checkpoint names any more."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()  # Pairs of a checkpoint folder and a run's file prefix.
        self._to_sweep: set[tuple[str, str]] = set()  # The pairs that may have attachments on disk.
        self._names_by_checkpoint: dict[str, frozenset[str]] = {}  # A cache of `_read_names`.

    def write(self, attachments: Mapping[str, Attachment], prefix: str, checkpoints: Sequence[str]) -> None:
        """Write the attachments that are missing beside these checkpoints, which are written next."""
        folders = {os.path.dirname(path) for path in checkpoints}
        # A checkpoint in a subfolder uses the attachments of the folder above it.
        roots = [one for one in folders if not any(files.is_inside(one, other) for other in folders - {one})]
        for path in checkpoints:
            self._names_by_checkpoint.pop(path, None)
        for root in roots:
            if (root, prefix) not in self._seen:  # A killed run may have left files there.
                files.remove_abandoned(os.path.join(root, FOLDER))
            if attachments or (root, prefix) not in self._seen:
                self._to_sweep.add((root, prefix))
            self._seen.add((root, prefix))
        if attachments:
            present = {root: set(files.list_names(os.path.join(root, FOLDER))) for root in roots}
            for name, attachment in attachments.items():
                paths = [os.path.join(root, FOLDER, name) for root in roots if name not in present[root]]
                files.write_once(attachment.write_to, paths)

    def record(self, checkpoints: Sequence[str], attachments: Mapping[str, Attachment]) -> None:
        """Remember that these checkpoints, which have now been written, name these attachments."""
        self._names_by_checkpoint |= dict.fromkeys(checkpoints, frozenset(attachments))

    def sweep(self, wanted: set[str]) -> None:
        """Delete this run's attachments that no checkpoint names, except those `wanted` by queued saves."""
        for root, prefix in list(self._to_sweep):
            folder = os.path.join(root, FOLDER)
            names = files.list_names(folder)
            own = {name for name in names if name.startswith(prefix) and _FILE_NAME.fullmatch(name)}
            unused = own - wanted
            if unused:
                for path in self._checkpoints_beneath(root):
                    unused -= self._names_in(path)
            for name in unused:
                files.remove(os.path.join(folder, name))
            if own == unused:
                self._to_sweep.remove((root, prefix))
            if not files.is_url(folder):
                with suppress(OSError):  # It is absent, or not empty.
                    os.rmdir(folder)

    def _checkpoints_beneath(self, root: str) -> Iterator[str]:
        """The files that may be checkpoints, among them copies that the user has made."""
        suffixes = tuple(
            {".ckpt", ".pt", ".pth", *(os.path.splitext(path)[1] for path in self._names_by_checkpoint)}
        )
        for relative in files.list_names(root, recursive=True):
            if relative.endswith(suffixes) and not _FILE_NAME.fullmatch(os.path.basename(relative)):
                yield os.path.join(root, relative)

    def _names_in(self, path: str) -> frozenset[str]:
        if path not in self._names_by_checkpoint:
            names = _read_names(path)
            if not names:  # Not cached, since the file may be a copy that is still being written.
                return names
            self._names_by_checkpoint[path] = names
        return self._names_by_checkpoint[path]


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
