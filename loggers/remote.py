"""The base class of the loggers for tracking services."""

import importlib.util
import os
import secrets
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from treadle.utils import files
from treadle.utils.messages import describe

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

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "_scan_and_log_checkpoints": "Pass log_model=False, and upload the files in finalize",
    }

    def __init__(self, extra: str, version: str | None, prefix: str, log_model: object) -> None:
        if importlib.util.find_spec(extra) is None:
            raise ModuleNotFoundError(
                f'{type(self).__name__} needs {extra}. In Treadle\'s folder, run: pip install ".[{extra}]"'
            )
        if not isinstance(log_model, bool):
            raise ValueError(
                f"log_model must be True or False, not {describe(log_model)}. To upload every checkpoint"
                " when the run ends, use log_model=True with ModelCheckpoint(save_top_k=-1)."
            )
        self._prefix, self._log_model = prefix, log_model
        self._given_version, self._version = version, version or secrets.token_hex(4)
        self._sender: sender.Sender | None = None
        self._checkpoint_callbacks: list[Any] = []
        self._unsent: list[Point] = []
        self._unsent_params: list[dict[str, Any]] = []
        self._step = 0
        self._resume_position: int | None = None
        """The first step that an earlier process may have sent already."""

    @property
    def version(self) -> str:
        """The run's id. The logger chooses it, so it is known before the service has answered."""
        return self._version

    def open(self) -> dict[str, Any]:
        """Begin to connect, in the background."""
        self._is_on_other_rank = False
        if self._sender is None:
            self._sender = self._make_sender()
            self._sender.submit("start notice", self._resume_position)
            for params in self._unsent_params:
                self._sender.submit("hyperparameter set", params)
            for point in self._unsent:
                self._sender.submit("point", point)
            self._unsent, self._unsent_params = [], []
        return {"version": self._version}

    def adopt(self, version: int | str | None) -> None:
        """Name the run that rank 0 has logged to."""
        self._version = str(version)

    def follow(self, identity: dict[str, Any]) -> None:
        """Name rank 0's run, and send nothing."""
        super().follow(identity)
        self._version = identity.get("version", self._version)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Queue a point."""
        values = self._values(prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR))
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
            self._sender.wait(sender.SHORT_WAIT_SECONDS)

    def finalize(self, status: str) -> None:
        """Send the rest, waiting out an outage for a bounded time, and say what was not sent."""
        checkpoints = self._checkpoints() if status == "success" else {}
        self._checkpoint_callbacks = []
        if self._sender is None:
            return
        self.save()
        for path_and_aliases in checkpoints.items():
            self._submit("checkpoint", path_and_aliases)
        self._submit("end notice", status)
        self._finish_writing(status)

    def _finish_writing(self, status: str) -> None:
        if self._sender:
            self._sender.wait_out_outage(status)
            is_uploading = self._sender.backlog("checkpoint") and not self._sender.backlog("point")
            self._close_sender(UPLOAD_PATIENCE if is_uploading and self._sender.has_answered else None)

    def _close_sender(self, seconds: float | None = None) -> None:
        """Make a last try. What is still unsent is kept for this logger's next run."""
        if self._sender:
            left, self._sender = self._sender.close(seconds or sender.SHORT_WAIT_SECONDS), None
            self._unsent = [item for kind, item in left if kind == "point"]
            self._unsent_params = [item for kind, item in left if kind == "hyperparameter set"]
            self._resume_position = min((point.step for point in self._unsent), default=None)

    def state_dict(self) -> dict[str, Any]:
        """The run's name, and the numbers that have not arrived yet."""
        if self._sender:
            self._sender.wait(MOMENT)
        points = self._sender.backlog("point") if self._sender else self._unsent
        unsent = [
            (step, at, {k: v for k, v in values.items() if type(v) is float}) for step, at, values in points
        ]
        return {"name": self.name, "version": self._version, "step": self._step, "unsent": unsent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue that run, unless this logger was given another name or version."""
        if self._given_version in (None, state["version"]) and state["name"] in (None, self.name):
            self._continue(state)

    def _continue(self, state: dict[str, Any]) -> None:
        if self._sender:  # The script has logged something before the resume.
            self._sender.submit("end notice", "success")
            self._close_sender()
        self._version, self._step = state["version"], state["step"]
        self._unsent = [Point(*point) for point in state["unsent"]]
        self._resume_position = min([self._step, *(point.step for point in self._unsent)])

    def _submit(self, kind: str, item: Any) -> None:
        if self._should_write:
            self._open_sender().submit(kind, item)

    def _open_sender(self) -> sender.Sender:
        if self._sender is None:
            self.open()
        assert self._sender
        return self._sender

    def _checkpoints(self) -> dict[str, list[str]]:
        """The files to upload, each with its aliases."""
        return {
            path: ["best"] if path == callback.best_model_path else []
            for callback in self._checkpoint_callbacks
            for path in [*callback.best_k_models, callback.best_model_path, callback.last_model_path]
            if path and files.exists(path)
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sender": None, "_checkpoint_callbacks": []}

    @abstractmethod
    def _values(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """A point's values as they are queued."""

    @abstractmethod
    def _make_sender(self) -> sender.Sender:
        """A sender for this run. Imports, checks and prompts happen here, in the caller's thread.

        It receives a "start notice" with the step of a resume, then each "point", "hyperparameter set"
        and "checkpoint", and an "end notice" with the status.
        """


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Yield a local path for a file, downloading it if need be, since the clients read only those."""
    if not files.is_url(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, os.path.basename(path))
        files.filesystem(path).get_file(path, local)
        yield local
