"""The calls to MLflow that `MLFlowLogger` makes from its background thread."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from treadle.utils.messages import notice

from .remote import Point, local_copy
from .sender import cause_of, send_accepted
from .values import flat_params

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

STATUSES = {"success": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
VERSION_TAG = "treadle.version"
LONGEST_NAME, LONGEST_VALUE, MOST_METRICS = 250, 6000, 1000


@dataclass(frozen=True)
class RunSettings:
    """What a new run is made with."""

    experiment_name: str
    version: str
    run_name: str | None
    tags: Mapping[str, Any]
    artifact_location: str | None


class Keys:
    """Gives each name of one kind a key that MLflow allows, and no two names the same key."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}
        self._taken: set[str] = set()

    def of(self, name: str) -> str:
        """The name's key."""
        return self._keys.get(name) or self.assign(name, name)

    def assign(self, name: str, wanted: str) -> str:
        """Give the name the allowed and free key that is nearest to `wanted`."""
        parts = re.sub(r"[^/\w.\- :]", "_", wanted[:LONGEST_NAME]).split("/")
        key = nearest = "/".join(part if part.strip(".") else "_" for part in parts)[:LONGEST_NAME]
        numbers = count(2)
        while key in self._taken:
            key = f"{nearest[: LONGEST_NAME - 8]}_{next(numbers)}"
        self._keys[name] = key
        self._taken.add(key)
        if key != name:
            notice(f"MLflow cannot take the name {name!r}, so it is logged as {key!r}.")
        return key


class MLflowRun:
    """One run on an MLflow server. `deliver` can be called again with the same items after any error.

    Args:
        run_id: The run to continue. If there is none, or it is gone, a new one is made.
    """

    def __init__(self, client: MlflowClient, settings: RunSettings, run_id: str | None) -> None:
        self.client, self.settings, self.run_id = client, settings, run_id
        self._is_over_http = client.tracking_uri.startswith(("http", "databricks", "azureml", "arn:"))
        self.experiment_id: str | None = None
        self._is_connected = False
        self._resume_position: int | None = None
        self._metric_keys, self._param_keys, self._tag_keys = Keys(), Keys(), Keys()
        self._stored_metrics: set[str] = set()
        self._stored_params: dict[str, str] = {}
        self._logged_params: dict[str, str] = {}
        self._sent_before_resume: set[tuple[str, int, str]] = set()
        self._sent_of_batch: set[int] = set()
        self._reported: set[str] = set()

    def deliver(self, kind: str, items: list[Any]) -> None:
        """Send queued items of one kind. If the run has been deleted meanwhile, go on in a new one."""
        from mlflow.exceptions import MlflowException

        if kind == "start notice":
            self._is_connected, self._resume_position = False, items[-1]
        try:
            self._deliver(kind, items)
        except MlflowException as error:
            if not self._is_connected or _status(error) not in (400, 404) or self._get_run() is not None:
                raise
            self._is_connected = False
            if kind != "end notice":
                self._deliver(kind, items)

    def is_transient(self, error: Exception) -> bool:
        """Whether an error of `deliver` is worth another try. What MLflow refuses for good raises none."""
        return isinstance(error, OSError) or _status(error) is not None

    def _deliver(self, kind: str, items: list[Any]) -> None:
        if not self._is_connected:
            self._connect()
            self._is_connected = True
        if kind == "point":
            self._send_points(items)
        elif kind == "hyperparameter set":
            for params in items:
                self._send_params({name: str(value) for name, value in flat_params(params).items()})
        elif kind == "checkpoint":
            for path, aliases in items:
                self._send_checkpoint(path, aliases)
        elif kind == "end notice":
            self.client.set_terminated(self._id, STATUSES.get(items[-1], "FINISHED"))

    @property
    def _id(self) -> str:
        assert self.run_id is not None
        return self.run_id

    # Finding the run.

    def _connect(self) -> None:
        run = self._get_run() if self.run_id else None
        if run is None:
            run = self._find_or_create_run()
            if self.run_id:
                notice(f"MLflow no longer has the run {self.run_id}. The log goes on in {run.info.run_id}.")
            self.run_id = run.info.run_id
            self._sent_of_batch.clear()
        if run.info.status != "RUNNING":
            self.client.update_run(self._id, "RUNNING")
        self._stored_params, self._stored_metrics = dict(run.data.params), set(run.data.metrics)
        # MLflow deletes no point, so a resumed run leaves out those that it would repeat.
        self._sent_before_resume = {
            (key, old.step, repr(old.value))
            for key in run.data.metrics
            if self._resume_position is not None
            for old in self.client.get_metric_history(self._id, key)
            if old.step >= self._resume_position
        }
        self._send_tags(skip=run.data.tags)
        self._send_params(self._logged_params)  # A run that replaces a deleted one needs them again.
        self.experiment_id = run.info.experiment_id

    def _get_run(self) -> Run | None:
        """The run, in whichever experiment it is now; `None` if it is deleted or unknown to this server."""
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(self._id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _find_or_create_run(self) -> Run:
        from mlflow.tracking.context.registry import resolve_tags

        settings, experiment_id = self.settings, self.find_experiment()
        # The run is there already if the answer to its creation was lost, or came after the checkpoint.
        if found := self.client.search_runs([experiment_id], f"tags.`{VERSION_TAG}` = '{settings.version}'"):
            return found[0]
        # The user's other tags follow, so that one which MLflow refuses cannot prevent the run.
        name = settings.run_name or settings.tags.get("mlflow.runName") or settings.version
        tags = resolve_tags()
        tags |= {key: str(settings.tags[key])[:LONGEST_NAME] for key in tags.keys() & settings.tags.keys()}
        tags |= {VERSION_TAG: settings.version, "mlflow.runName": str(name)[:LONGEST_NAME]}
        return self.client.create_run(experiment_id, tags=tags)

    def find_experiment(self) -> str:
        """The experiment's id. It is created if need be."""
        from mlflow.exceptions import MlflowException

        name = wanted = self.settings.experiment_name
        numbers = count(2)
        while (found := self.client.get_experiment_by_name(name)) and found.lifecycle_stage != "active":
            name = f"{wanted}-{next(numbers)}"
        if name != wanted:
            self._say_once(f"MLflow's experiment {wanted!r} is deleted, so the run goes to {name!r}.")
        if found:
            return str(found.experiment_id)
        try:
            return self.client.create_experiment(name, self.settings.artifact_location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            if not (found := self.client.get_experiment_by_name(name)):
                raise
            return str(found.experiment_id)  # Another job created it first.

    # Sending.

    def _send_tags(self, skip: Container[str]) -> None:
        from mlflow.entities import RunTag

        texts = {self._tag_keys.of(str(name)): str(value) for name, value in self.settings.tags.items()}
        tags = [RunTag(key, text) for key, text in texts.items() if key not in skip]
        for tag, refusal in send_accepted(lambda some: self._try_batch(tags=some), tags):
            self._report("tag", tag.key, refusal)

    def _send_params(self, params: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        self._logged_params = {**params, **self._logged_params}
        texts = {self._param_keys.of(name): text[:LONGEST_VALUE] for name, text in params.items()}
        if changed := [key for key, text in texts.items() if self._stored_params.get(key, text) != text]:
            self._say_once(f"MLflow cannot change a run's parameters, so these keep their values: {changed}.")
        new = [Param(key, text) for key, text in texts.items() if key not in self._stored_params]
        for param, refusal in send_accepted(lambda some: self._try_batch(params=some), new):
            self._report("parameter", param.key, refusal)
        self._stored_params = texts | self._stored_params

    def _send_points(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        values = [(name, value, point) for point in points for name, value in point.values.items()]

        def try_to_send(indices: Sequence[int]) -> Exception | None:
            metrics = [
                Metric(key, value, int(1000 * point.time), point.step)
                for name, value, point in map(values.__getitem__, indices)
                if (key := self._metric_keys.of(name), point.step, repr(value))
                not in self._sent_before_resume
            ]
            refusal = self._try_batch(metrics=metrics)
            if refusal is None:
                self._sent_of_batch.update(indices)
                self._stored_metrics.update(metric.key for metric in metrics)
            return refusal

        for index in self._first_of_nested_names([name for name, _, _ in values]):
            name = values[index][0]
            if index not in self._sent_of_batch and try_to_send([index]):
                self._metric_keys.assign(name, self._unnested(self._metric_keys.of(name)))
        unsent = [index for index in range(len(values)) if index not in self._sent_of_batch]
        for start in range(0, len(unsent), MOST_METRICS):
            for index, refusal in send_accepted(try_to_send, unsent[start : start + MOST_METRICS]):
                self._report("metric", values[index][0], refusal)
        self._sent_of_batch.clear()

    def _first_of_nested_names(self, names: list[str]) -> list[int]:
        """Where each new name first comes that is nested with another, as `loss` and `loss/kl` are.

        A file store keeps each metric in a file, so it can hold only one of the two. These are sent
        singly, to learn whether the store is of that kind.
        """
        first: dict[str, int] = {}
        for index, name in enumerate(names):
            first.setdefault(self._metric_keys.of(name), index)
        new = {key: index for key, index in first.items() if key not in self._stored_metrics}
        if not new:
            return []
        known = self._stored_metrics | new.keys()
        folders = {folder for key in known for folder in _folders(key)}
        return [index for key, index in new.items() if key in folders or not known.isdisjoint(_folders(key))]

    def _unnested(self, key: str) -> str:
        return f"{key}_" if self._stored_metrics.isdisjoint(_folders(key)) else key.replace("/", "_")

    def _send_checkpoint(self, path: str, aliases: list[str]) -> None:
        def upload() -> None:
            with local_copy(path) as local:
                self.client.log_artifact(self._id, local, "checkpoints")

        # The artifacts may be in another store, whose errors say nothing about the tracking server.
        if refusal := self._try(upload, is_outage=lambda error: False):
            self._report("checkpoint", os.path.basename(path), refusal)
            return
        for alias in aliases:
            self.client.set_tag(self._id, f"{alias}_checkpoint", os.path.basename(path))

    # Telling a refusal from an outage.

    def _try_batch(self, **entities: Any) -> Exception | None:
        return self._try(
            partial(self.client.log_batch, self._id, synchronous=True, **entities), self._is_outage
        )

    def _try(self, call: Callable[[], object], is_outage: Callable[[Exception], bool]) -> Exception | None:
        """Make a call, and return MLflow's refusal of its content, if any. An outage raises.

        A server answers 500 both when it is in trouble and for a value that its database cannot hold.
        So an error counts as a refusal only if it comes again after a harmless write has succeeded.
        """
        from mlflow.entities import RunTag

        def attempt() -> Exception | None:
            try:
                call()
            except Exception as error:
                if is_outage(error):
                    raise
                return error
            return None

        error = attempt()
        is_certain = error is not None and _status(error) == 400
        if error is None or not (is_certain or attempt()):
            return None
        harmless = RunTag(VERSION_TAG, self.settings.version)
        self.client.log_batch(self._id, tags=[harmless], synchronous=True)
        return error if is_certain else attempt()

    def _is_outage(self, error: Exception) -> bool:
        from mlflow.exceptions import MlflowException, RestException

        if not isinstance(error, MlflowException):
            return isinstance(error, OSError)
        if self._is_over_http and not isinstance(error, RestException):  # MLflow itself did not answer.
            return _status(error) != 400
        return _status(error) not in (400, 403, 500)

    def _report(self, kind: str, name: str, refusal: Exception) -> None:
        if f"{kind} {name}" not in self._reported:
            self._reported.add(f"{kind} {name}")
            notice(f"MLflow refused the {kind} {name!r}, and the rest is sent ({cause_of(refusal)}).")

    def _say_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            notice(message)


def _status(error: Exception) -> int | None:
    """The HTTP status of one of MLflow's errors."""
    from mlflow.exceptions import MlflowException

    return error.get_http_status_code() if isinstance(error, MlflowException) else None  # type: ignore[no-untyped-call]


def _folders(key: str) -> list[str]:
    """`a` and `a/b`, for `a/b/c`."""
    return [key[:at] for at, char in enumerate(key) if char == "/"]
