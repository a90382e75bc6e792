"""What the loggers of tracking services share."""

import importlib.util
import os
import secrets
import tempfile
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.notices import describe
from treadle.storage import files

from . import sender
from .logger import Logger, Params
from .values import plain_params, prefixed

MOMENT, UPLOAD_PATIENCE = 0.1, 600.0


class Point(NamedTuple):
    """One call of `log_metrics`."""

    step: int
    time: float
    values: dict[str, Any]


class RemoteLogger(Logger):
    """Queues all that is logged, for a thread that talks to the service.

    A checkpoint hardly waits for that thread: it holds the points that are still queued, and a
    resume sends those that the service lacks.
    """

    def __init__(self, service: str, extra: str, version: str | None, prefix: str, log_model: object) -> None:
        if importlib.util.find_spec(extra) is None:
            raise ModuleNotFoundError(
                f'{type(self).__name__} needs {extra}. In Treadle\'s folder, run: pip install ".[{extra}]"'
            )
        if not isinstance(log_model, bool):
            raise ValueError(
                f"log_model must be True or False, not {describe(log_model)}. To upload every checkpoint"
                " when the run ends, use log_model=True with ModelCheckpoint(save_top_k=-1)."
            )
        self._service, self._prefix, self._log_model = service, prefix, log_model
        self._given_version, self._version = version, version or secrets.token_hex(4)
        self._sender: sender.Sender | None = None
        self._connected = False
        self._checkpoint_callbacks: list[Any] = []
        self._unsent: list[Point] = []
        self._step = 0
        self._resumed_at: int | None = None
        """The first step that an earlier process may have sent already."""

    @property
    def version(self) -> str:
        """Names the run from the start, whether or not the service has answered."""
        return self._version

    def open(self) -> dict[str, Any]:
        """Begin to connect, in the background."""
        self._follows = False
        if self._sender is None:
            self._prepare()
            self._connected = False
            self._sender = sender.Sender(self._service, self._deliver, self._may_pass)
            self._sender.submit("start notice")
            for point in self._unsent:
                self._sender.submit("point", point)
            self._unsent = []
        return {"version": self._version}

    def follow(self, identity: dict[str, Any]) -> None:
        """Name the first process's run, and send nothing."""
        super().follow(identity)
        self._version = identity.get("version", self._version)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Queue a point."""
        values = {name: self._value(name, value) for name, value in prefixed(metrics, self._prefix).items()}
        self._step = step = self._step if step is None else int(step)
        self._submit("point", Point(step, time.time(), values))

    def log_hyperparams(self, params: Params) -> None:
        """Queue hyperparameters."""
        self._submit("hyperparameter set", plain_params(params))

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """With `log_model`, remember whose files to upload at the end."""
        if self._log_model and checkpoint_callback not in self._checkpoint_callbacks:
            self._checkpoint_callbacks.append(checkpoint_callback)

    def save(self) -> None:
        """Wait a little for the queue to empty."""
        if self._sender:
            self._sender.wait(sender.PATIENCE)

    def finalize(self, status: str) -> None:
        """Send the rest, for a bounded time, and say what was not sent."""
        checkpoints = self._checkpoints() if status == "success" else {}
        self._checkpoint_callbacks = []
        if self._sender is None:
            return
        if checkpoints:
            self.save()
        for path_and_aliases in checkpoints.items():
            self._submit("checkpoint", path_and_aliases)
        self._submit("end notice", status)
        uploading = checkpoints and self._connected and not self._sender.backlog("point")
        self._sender.close(UPLOAD_PATIENCE if uploading else sender.PATIENCE)
        self._sender = self._resumed_at = None

    def state_dict(self) -> dict[str, Any]:
        """The run's name, and the numbers that have not arrived yet."""
        if self._sender:
            self._sender.wait(MOMENT)
        points = self._sender.backlog("point") if self._sender else self._unsent
        unsent = [
            (step, at, {k: v for k, v in values.items() if type(v) is float}) for step, at, values in points
        ]
        return {"version": self._version, "step": self._step, "unsent": unsent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue that run, unless this logger was given another."""
        if self._given_version in (None, state["version"]):
            self.finalize("success")  # Whatever was logged before the resume.
            self._version, self._step = state["version"], state["step"]
            self._unsent = [Point(*point) for point in state["unsent"]]
            self._resumed_at = min([self._step, *(point.step for point in self._unsent)])

    def _submit(self, kind: str, item: Any) -> None:
        if self._writes:
            self._open_sender().submit(kind, item)

    def _open_sender(self) -> sender.Sender:
        if self._sender is None:
            self.open()
        assert self._sender
        return self._sender

    def _checkpoints(self) -> dict[str, list[str]]:
        """The files to upload, each with its aliases."""
        return {
            path: ["best"] * (path == callback.best_model_path)
            for callback in self._checkpoint_callbacks
            for path in [*callback.best_k_models, callback.best_model_path, callback.last_model_path]
            if path and files.exists(path)
        }

    def _deliver(self, kind: str, items: list[Any]) -> None:
        if not self._connected:
            self._connect()
            self._connected = True
        if kind == "point":
            self._send_points(items)
            return
        for item in items:
            if kind == "hyperparameter set":
                self._send_params(item)
            elif kind == "checkpoint":
                self._upload(*item)
            elif kind == "end notice":
                self._send_status(item)

    def _upload(self, path: str, aliases: list[str]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            local = os.path.join(scratch, os.path.basename(path)) if files.is_url(path) else path
            if local != path:  # The clients read only from a disk.
                files.filesystem(path).get_file(path, local)
            self._send_checkpoint(local, aliases)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sender": None, "_checkpoint_callbacks": []}

    @abstractmethod
    def _value(self, name: str, value: Any) -> Any:
        """A logged value as it is queued."""

    @abstractmethod
    def _prepare(self) -> None:
        """What must happen in the caller's thread: imports, checks and prompts."""

    @abstractmethod
    def _may_pass(self, error: Exception) -> bool:
        """Whether a failed call is worth another try."""

    # The rest run in the sender's thread.

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _send_points(self, points: list[Point]) -> None: ...

    @abstractmethod
    def _send_params(self, params: dict[str, Any]) -> None: ...

    @abstractmethod
    def _send_checkpoint(self, path: str, aliases: list[str]) -> None: ...

    @abstractmethod
    def _send_status(self, status: str) -> None: ...
