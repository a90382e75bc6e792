"""The logger for MLflow."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from treadle import rng
from treadle.utils.messages import describe, notice

from . import sender
from .logger import NoOpExperiment
from .mlflow_run import MLflowRun, RunSettings
from .remote import RemoteLogger
from .values import number

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Both draw from Python's `random` in the background, which would change training's RNG state.
QUIET = {"MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}


class MLFlowLogger(RemoteLogger):
    """Logs to MLflow, in the background. Needs `pip install ".[mlflow]"`.

    Args:
        experiment_name: Created if it is not there.
        run_name: By default, `version`.
        tracking_uri: By default `$MLFLOW_TRACKING_URI`, or else files in `save_dir`.
        tags: The run's tags, which are stored as text.
        save_dir: MLflow's folder, when there is no tracking URI.
        log_model: Upload the kept checkpoints when a run succeeds.
        prefix: Goes before each metric's name, with a hyphen.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: A run to continue.
        synchronous: Must not be true: training never waits for MLflow. Call `save()` to wait.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "experiment": "Override log_metrics or log_hyperparams",
        "run_id": "Pass run_id=",
        "experiment_id": "Pass experiment_name=",
    }

    def __init__(
        self,
        experiment_name: str = "treadle_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | os.PathLike[str] | None = "./mlruns",
        log_model: bool | str = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        super().__init__("mlflow", run_id, prefix, log_model)
        if synchronous:
            raise ValueError(
                "MLFlowLogger always sends in the background. Leave `synchronous` out, and call"
                " `logger.save()` where you need to wait."
            )
        if not isinstance(experiment_name, str) or not experiment_name.strip():
            raise ValueError(f"experiment_name expected a name, received {describe(experiment_name)}.")
        self.tags = tags
        self._experiment_name, self._run_name = experiment_name, run_name
        self._tracking_uri = str(tracking_uri) if tracking_uri else os.environ.get("MLFLOW_TRACKING_URI")
        self._store = Path(save_dir or "mlruns").absolute().as_uri()
        self._artifact_location = artifact_location
        self._known_run_id = run_id
        self._client: MlflowClient | None = None
        self._run: MLflowRun | None = None
        self._other: MLFlowLogger | None = None
        self._text_names: set[str] = set()

    @property
    def name(self) -> str:
        """The experiment's name."""
        return self._experiment_name

    @property
    def experiment(self) -> MlflowClient:
        """The client. Its calls, unlike the logger's, wait for the server."""
        return self._get_client() if self._should_write else cast("MlflowClient", NoOpExperiment())

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the run. It waits briefly for the server, and is `None` without an answer."""
        self._await_run()
        return self._current_run_id

    @property
    def experiment_id(self) -> str | None:
        """MLflow's id of the experiment. It waits as `run_id` does."""
        self._await_run()
        return self._run.experiment_id if self._run else None

    def state_dict(self) -> dict[str, Any]:
        """The run, and the numbers that have not arrived yet."""
        return super().state_dict() | {"run_id": self._current_run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue that run, unless this logger was given another `run_id` or `experiment_name`."""
        if self._given_version is None and state["name"] not in (None, self.name):
            self._finish_other_run(state)
        elif self._given_version in (None, state["run_id"], state["version"]):
            self._continue(state | {"version": self._given_version or state["version"]})
            self._run, self._known_run_id = None, state["run_id"]

    def _finish_other_run(self, state: dict[str, Any]) -> None:
        """Send a checkpoint's queued points to its own run, which this logger does not continue."""
        notice(f"The checkpoint's MLflow run is in {state['name']!r}. A new one starts in {self.name!r}.")
        if state["unsent"] and self._should_write:
            other = MLFlowLogger(state["name"], self._run_name, self._tracking_uri, self.tags)
            other._client = self._get_client()
            other.load_state_dict(state)
            other._submit("end notice", "interrupted")
            self._other = other

    def _finish_writing(self, status: str) -> None:
        super()._finish_writing(status)
        if self._other:
            other, self._other = self._other, None
            other._close_sender()

    @property
    def _current_run_id(self) -> str | None:
        return self._run.run_id if self._run else self._known_run_id

    def _await_run(self) -> None:
        if self._should_write and not (self._run and self._run.experiment_id):
            self._open_sender().wait(sender.SHORT_WAIT_SECONDS)

    def _values(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        texts = {name for name, value in metrics.items() if isinstance(value, str)}
        for name in texts - self._text_names:
            notice(f"MLflow's metrics are numbers, so the text logged as {name!r} is left out.")
        self._text_names |= texts
        return {str(name): number(name, value) for name, value in metrics.items() if name not in texts}

    def _get_client(self) -> MlflowClient:
        if self._client is None:
            file_store = {} if self._tracking_uri else {"MLFLOW_ALLOW_FILE_STORE": "true"}
            for name, value in (QUIET | file_store).items():
                os.environ.setdefault(name, value)
            from mlflow import MlflowClient

            _leave_retries_to_the_sender()
            with rng.preserved():
                self._client = MlflowClient(self._tracking_uri or self._store)
        return self._client

    def _make_sender(self) -> sender.Sender:
        client = self._get_client()
        if self._run is None:
            settings = RunSettings(
                self._experiment_name, self._version, self._run_name, self.tags or {}, self._artifact_location
            )
            self._run = MLflowRun(client, settings, self._known_run_id)
            is_on_disk = client.tracking_uri.startswith(("file:", "/", "."))
            if self._given_version is None and is_on_disk:
                with rng.preserved():  # The file store draws a new experiment's id from `random`.
                    self._run.find_experiment()
        return sender.Sender("MLflow", self._run.deliver, self._run.is_transient)

    def __getstate__(self) -> dict[str, Any]:
        detached = {"_client": None, "_run": None, "_other": None, "_known_run_id": self._current_run_id}
        return super().__getstate__() | detached


@cache
def _leave_retries_to_the_sender() -> None:
    """Turn MLflow's own retries off, in the logger's background thread only.

    They pause for up to two minutes, so the log would lag that long behind a server that is back.
    MLflow has one setting for the whole process, and the user's own calls need the retries.
    """
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES

    setting: Any = MLFLOW_HTTP_REQUEST_MAX_RETRIES
    usual = setting.get
    setting.get = lambda: 0 if threading.current_thread().name == sender.THREAD_NAME else usual()
