"""TensorBoard's event files, written without a thread and without importing TensorFlow."""

import os
import struct
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from treadle.storage.files import is_url

from .files import LogFile
from .values import number

REMOTE_FILE_SIZE = 4 * 2**20


def _record(event: Any) -> bytes:
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc32c(length)) + data + struct.pack("<I", masked_crc32c(data))


class EventFile:
    """The file that a run is writing. It has the methods of TensorBoard's `EventFileWriter`."""

    def __init__(self, log_dir: str, suffix: str, flush_secs: float) -> None:
        self._log_dir, self._suffix, self._flush_secs = log_dir, suffix, flush_secs
        self._remote = is_url(log_dir)
        self._next_upload = 0.0
        self.file: LogFile | None = None

    def add_scalars(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Write one event that holds all of a point's values."""
        event = Event(wall_time=time.time(), step=int(step or 0))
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
        if self._remote and self.file and self.file.size > REMOTE_FILE_SIZE:
            self.close()  # Each upload sends the whole file, so a long run has several.
        file = self.file or self._begin()
        file.append(_record(event))
        if self._remote and time.monotonic() >= self._next_upload:
            self._next_upload = time.monotonic() + self._flush_secs
            file.publish()

    def _begin(self) -> LogFile:
        # Readers take a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}{self._suffix}"
        header = _record(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self.file = LogFile(os.path.join(self._log_dir, name), header)
        return self.file

    def get_logdir(self) -> str:
        """The file's folder."""
        return self._log_dir

    def flush(self) -> None:
        """Make sure that readers can see every event."""
        if self.file:
            self.file.publish(wait=True)

    def close(self) -> None:
        """Close the file. A further event begins a new one."""
        if self.file:
            self.file.close()
            self.file = None
