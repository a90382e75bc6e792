"""TensorBoard's event files, written without a thread and without importing TensorFlow."""

import os
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from treadle.utils.files import is_url

from .files import LogFile, Writes
from .values import number

REMOTE_FILE_SIZE = 4 * 2**20

Position = int | tuple[int, bytes]
"""A file's size; or, if an upload is late, the size that is stored and the bytes to follow."""


def new_file_name(suffix: str) -> str:
    """A file name that sorts after all earlier event files, since readers take them in that order."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}{suffix}"


def file_header() -> bytes:
    """The record with which every event file begins."""
    return record(Event(wall_time=time.time(), file_version="brain.Event:2"))


def read_records(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Yield each event with its stored bytes, and stop at one that a kill or a full disk cut short."""
    start = 0
    while start + 16 <= len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        end = start + 16 + length
        if end > len(content) or not length:
            return
        try:
            event = Event.FromString(content[start + 12 : end - 4])
        except DecodeError:
            return
        yield event, content[start:end]
        start = end


def record(event: Any) -> bytes:
    """An event as it is stored: its length and its bytes, each with a checksum."""
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc32c(length)) + data + struct.pack("<I", masked_crc32c(data))


class EventFile:
    """The file that a run is writing. It has the methods of TensorBoard's `EventFileWriter`."""

    def __init__(self, log_dir: str, suffix: str, flush_secs: float, writes: Writes) -> None:
        self._log_dir, self._suffix, self._flush_secs = log_dir, suffix, flush_secs
        self._remote = is_url(log_dir)
        self._next_upload = 0.0
        self._should_write = writes
        self._file: LogFile | None = None
        self._all_files: list[LogFile] = []

    def add_scalars(
        self, metrics: Mapping[str, Any], step: int | None, wall_time: float | None = None
    ) -> None:
        """Write one event that holds all of a point's values."""
        event = Event(wall_time=wall_time or time.time(), step=int(step or 0))
        add = event.summary.value.add
        for name, value in metrics.items():
            add(tag=name, simple_value=value if type(value) is float else number(name, value))
        self.add_event(event)

    def add_hparams(self, params: Mapping[str, Any], metric_names: list[str]) -> None:
        """Fill the HParams tab. With no `metric_names`, TensorBoard offers every scalar as a column."""
        from tensorboard.plugins.hparams import api_pb2 as api
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        session, experiment = HParamsPluginData(), HParamsPluginData()
        session.session_start_info.start_time_secs = time.time()
        for name, value in params.items():
            cell = session.session_start_info.hparams[name]
            if type(value) in (int, float):
                cell.number_value, kind = value, api.DATA_TYPE_FLOAT64
            else:
                cell.string_value, kind = str(value), api.DATA_TYPE_STRING
            experiment.experiment.hparam_infos.add(name=name, type=kind)
        for name in metric_names:
            experiment.experiment.metric_infos.add(name={"tag": name})
        parts = {"session_start_info": session} | ({"experiment": experiment} if metric_names else {})
        for tag, part in parts.items():
            metadata = {"plugin_data": {"plugin_name": "hparams", "content": part.SerializeToString()}}
            summary = {"value": [{"tag": f"_hparams_/{tag}", "metadata": metadata}]}
            self.add_event(Event(wall_time=time.time(), summary=summary))

    def add_event(self, event: Any) -> None:
        """Write any event."""
        if self._remote and self._file and self._file.size > REMOTE_FILE_SIZE:
            self.close()  # Each upload sends the whole file, so a long run has several.
        file = self._file or self._begin()
        file.append(record(event))
        if self._remote and time.monotonic() >= self._next_upload:
            self._next_upload = time.monotonic() + self._flush_secs
            self.publish()

    def _begin(self) -> LogFile:
        self._file = LogFile(os.path.join(self._log_dir, new_file_name(self._suffix)), file_header())
        self._all_files.append(self._file)
        return self._file

    def positions(self) -> dict[str, Position]:
        """How far each file that this object wrote has come, by name. It makes no remote call."""
        positions: dict[str, Position] = {}
        for file in self._all_files:
            unsent = file.unsent()
            positions[os.path.basename(file.url)] = (file.size - len(unsent), unsent) if unsent else file.size
        return positions

    def get_logdir(self) -> str:
        """The file's folder."""
        return self._log_dir

    def publish(self) -> None:
        """Begin to upload what there is."""
        if self._file:
            self._should_write.run(self._log_dir, self._file.upload)

    def flush(self) -> None:
        """Make sure that readers can see every event, unless the store is down."""
        self.publish()
        self._should_write.wait()

    def close(self) -> None:
        """Close the file. A further event begins a new one."""
        if self._file:
            self._should_write.run(self._log_dir, self._file.close)
            self._file = None
