"""The logger for MLflow."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from treadle import randomness
from treadle.notices import notice

from .logger import Silent
from .remote import Point, RemoteLogger
from .values import flat_params, number

if TYPE_CHECKING:
    from mlflow import MlflowClient

STATUSES = {"success": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
VERSION_TAG = "treadle.version"
REFUSALS = (400, 401, 403, 404)
LONGEST_NAME, LONGEST_PARAM = 250, 6000
# Both draw from Python's `random` in the background, which would move training's stream.
QUIET = {"MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}


class MLFlowLogger(RemoteLogger):
    """Logs to MLflow, in the background. Needs `pip install ".[mlflow]"`.

    Args:
        experiment_name: Created if it is not there.
        run_name: By default, `version`.
        tracking_uri: By default `$MLFLOW_TRACKING_URI`, or else files in `save_dir`.
        tags: Tags of a new run.
        save_dir: MLflow's folder, when there is no tracking URI.
        log_model: Upload the kept checkpoints when a run succeeds.
        prefix: Goes before each metric's name, with a hyphen.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: A run to continue.
        synchronous: Must not be true: training never waits for MLflow. Call `save()` to wait.
    """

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
        super().__init__("MLflow", "mlflow", run_id, prefix, log_model)
        if synchronous:
            raise ValueError(
                "MLFlowLogger always sends in the background. Leave `synchronous` out, and call"
                " `logger.save()` where you need to wait."
            )
        self.tags = tags
        self._experiment_name, self._run_name = experiment_name, run_name
        self._tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._store = Path(save_dir or "mlruns").absolute().as_uri()
        self._artifact_location = artifact_location
        self._run_id = run_id
        self._experiment_id: str | None = None
        self._client: Any = None
        self._params: dict[str, str] = {}
        self._already_there: set[tuple[str, int, str]] = set()
        self._renamed: set[str] = set()
        self._metric_keys: set[str] = set()

    @property
    def name(self) -> str:
        """The experiment's name."""
        return self._experiment_name

    @property
    def experiment(self) -> MlflowClient:
        """The client. Its calls, unlike the logger's, wait for the server."""
        if not self._writes:
            return cast("MlflowClient", Silent())
        if self._client is None:
            self._prepare()
        return cast("MlflowClient", self._client)

    @property
    def run_id(self) -> str | None:
        """MLflow's name for the run. It waits a little for the server, and is `None` with no answer."""
        self._await_run()
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        """MLflow's name for the experiment, as `run_id`."""
        self._await_run()
        return self._experiment_id

    def state_dict(self) -> dict[str, Any]:
        """The run, and the numbers that have not arrived yet."""
        return super().state_dict() | {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue that run, unless this logger was given another `run_id`."""
        if self._given_version in (None, state["run_id"]):
            super().load_state_dict(state | {"version": self._given_version or state["version"]})
            self._run_id = state["run_id"]

    @property
    def _is_on_disk(self) -> bool:
        return (self._tracking_uri or self._store).startswith("file:")

    def _await_run(self) -> None:
        if self._writes and self._experiment_id is None:
            self._open_sender()
            self.save()

    def _value(self, name: str, value: Any) -> float:
        return number(name, value)

    def _prepare(self) -> None:
        file_store = {} if self._tracking_uri else {"MLFLOW_ALLOW_FILE_STORE": "true"}
        for name, value in (QUIET | file_store).items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        with randomness.preserved():  # The file store draws a new experiment's id from `random`.
            self._client = self._client or MlflowClient(self._tracking_uri or self._store)
            if self._run_id is None and self._is_on_disk:
                self._find_experiment()

    def _may_pass(self, error: Exception) -> bool:
        from mlflow.exceptions import MlflowException

        if isinstance(error, MlflowException):
            return not self._is_on_disk and error.get_http_status_code() not in REFUSALS  # type: ignore[no-untyped-call]
        return isinstance(error, OSError)

    def _find_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(self.name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(self.name, self._artifact_location))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return str(self._client.get_experiment_by_name(self.name).experiment_id)  # Another run was first.

    def _connect(self) -> None:
        from mlflow.tracking.context.registry import resolve_tags

        if self._run_id is None and self._resumed_at is not None:  # The checkpoint beat the server's answer.
            same_version = f"tags.`{VERSION_TAG}` = '{self.version}'"
            for run in self._client.search_runs([self._find_experiment()], same_version):
                self._run_id = run.info.run_id
        if self._run_id is None:
            tags = resolve_tags(self.tags) | {VERSION_TAG: self.version}
            name = self._run_name or tags.get("mlflow.runName") or self.version
            run = self._client.create_run(self._find_experiment(), tags=tags | {"mlflow.runName": name})
        else:
            self._client.update_run(self._run_id, "RUNNING")
            run = self._client.get_run(self._run_id)
        self._run_id, self._params = run.info.run_id, dict(run.data.params)
        self._metric_keys = set(run.data.metrics)
        # MLflow deletes no point, so a resumed run leaves out those that it would repeat.
        self._already_there = {
            (name, old.step, repr(old.value))
            for name in run.data.metrics
            if self._resumed_at is not None
            for old in self._client.get_metric_history(self._run_id, name)
            if old.step >= self._resumed_at
        }
        self._experiment_id = run.info.experiment_id

    def _key(self, name: str, taken: set[str]) -> str:
        """A name that MLflow accepts beside those in `taken`, to which it is added."""
        parts = re.sub(r"[^/\w.\- :]", "_", name[:LONGEST_NAME]).split("/")
        key = "/".join(part if part.strip(".") else "_" for part in parts)
        if self._is_on_disk and key not in taken:  # Each is a file, so none can be another's folder.
            key = key.replace("/", "_") if any(key.startswith(f"{other}/") for other in taken) else key
            key += "_" * any(other.startswith(f"{key}/") for other in taken)
        taken.add(key)
        if key != name and name not in self._renamed:
            self._renamed.add(name)
            notice(f"MLflow does not allow the name {name!r}, so it is logged as {key!r}.")
        return key

    def _send_points(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, int(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
            if (key := self._key(name, self._metric_keys), point.step, repr(value)) not in self._already_there
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def _send_params(self, params: dict[str, Any]) -> None:
        from mlflow.entities import Param

        taken = set(self._params)
        texts = {
            self._key(name, taken): str(value)[:LONGEST_PARAM] for name, value in flat_params(params).items()
        }
        if changed := [name for name, text in texts.items() if self._params.get(name, text) != text]:
            notice(f"MLflow cannot change a run's parameters, so these keep their first values: {changed}.")
        new = [Param(name, text) for name, text in texts.items() if name not in self._params]
        self._client.log_batch(self._run_id, params=new, synchronous=True)
        self._params = texts | self._params

    def _send_checkpoint(self, path: str, aliases: list[str]) -> None:
        self._client.log_artifact(self._run_id, path, "checkpoints")
        for alias in aliases:
            self._client.set_tag(self._run_id, f"{alias}_checkpoint", os.path.basename(path))

    def _send_status(self, status: str) -> None:
        self._client.set_terminated(self._run_id, STATUSES.get(status, "FINISHED"))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_client": None}
