"""Rolling TensorBoard's event files back to a checkpoint, also for a TensorBoard that is open.

Cutting the files is enough for a reader that starts later. One that is running has the events in
memory, and forgets them only when it reads `SessionLog.START`: then it drops every event from that
step on, whoever wrote it. So a *purge file* holds that event, and then a copy of each event that was
dropped and should stay, such as a test's results. For a reader that starts later it changes nothing.
"""

import os
import time
from collections import defaultdict

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from treadle.utils.files import filesystem, is_url, list_names, without_caches

from . import files
from .events import Position, file_header, read_records, record

PURGE_SUFFIX = ".purge"


def roll_back(folder: str, mark: str | None, written: dict[str, Position], purge_name: str) -> None:
    """Cut the event files of one run back to the positions in `written`. It is safe to repeat.

    Args:
        written: Where each file stood, by its path within `folder`. The bytes in it that had not been
            uploaded are written now, and it is updated to say so.
        purge_name: A name after all the files that are there, and before those that the run will write.
    """
    for name, position in list(written.items()):
        if not isinstance(position, int):
            stored, unsent = position
            content = files.read(url := os.path.join(folder, name))
            if len(content) < stored + len(unsent):
                files.replace(url, content[:stored] + unsent)
            written[name] = stored + len(unsent)
    subfolders = defaultdict(list)
    for name in list_names(folder, recursive=True):
        if "tfevents" in (file_name := os.path.basename(name)) and not file_name.startswith("."):
            subfolders[os.path.dirname(name)].append(file_name)
    for subfolder, names in subfolders.items():
        sizes = {name: written.get(os.path.join(subfolder, name), 0) for name in names if f".{mark}" in name}
        if sizes:
            kept = {name: size for name, size in sizes.items() if isinstance(size, int)}
            _roll_back_folder(os.path.join(folder, subfolder), names, kept, purge_name)


def _roll_back_folder(folder: str, names: list[str], kept: dict[str, int], purge_name: str) -> None:
    """Cut each file in `kept` to its size there, after writing a purge file for what is cut."""
    urls = {name: os.path.join(folder, name) for name in names}
    purges = [name for name in names if name.endswith(PURGE_SUFFIX)]
    cuts = {name: size for name, size in kept.items() if _size_of(urls[name]) > size}
    if not cuts:
        return
    # A purge file from after the checkpoint may hold copies of what is cut, so the new one replaces it.
    newest_kept = max((name for name, size in kept.items() if size), default="")
    cuts = {name: 0 for name in purges if name > newest_kept} | cuts
    steps = [
        event.step
        for name, size in cuts.items()
        for event, _ in read_records(files.read(urls[name])[size:])
        if event.HasField("summary") or event.HasField("session_log")
    ]
    if steps:
        first_step = min(steps)
        copies = [
            stored
            for name in names
            if name not in purges
            for event, stored in read_records(files.read(urls[name])[: kept.get(name)])
            if event.HasField("summary") and event.step >= first_step
        ]
        start = Event(wall_time=time.time(), step=first_step, session_log={"status": SessionLog.START})
        # Twice, since TensorBoard takes the first that it ever sees for the run's beginning.
        files.replace(os.path.join(folder, purge_name), b"".join([file_header(), record(start) * 2, *copies]))
    for name, size in cuts.items():
        if name != purge_name:
            _shorten(urls[name], size)


def _shorten(url: str, size: int) -> None:
    """Cut a file, but never remove it: a live reader whose file is gone reads no further one."""
    if is_url(url):
        files.replace(url, files.read(url)[:size] if size else b"")
    else:
        os.truncate(url, size)


def _size_of(url: str) -> int:
    url = without_caches(url)
    return int(filesystem(url).size(url))
