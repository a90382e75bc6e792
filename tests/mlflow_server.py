"""A real MLflow tracking server on loopback, for tests: its Flask app and SQLite, behind a switch.

A test module asks for it with `pytest_plugins = ["mlflow_server"]`, and a test takes `tracker`.
"""

import os
import threading
import uuid
from contextlib import contextmanager
from unittest import mock

import pytest

_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


class Tracker:
    """The server. `store` reads and changes its database directly, also during an outage.

    Attributes:
        fault: `None`, an HTTP status to answer with, "hang" (answer once the outage is over) or
            "lose" (carry the request out, and answer 502).
        affects: Narrows `fault` to the requests for whose path it returns true.
    """

    def __init__(self, folder):
        from mlflow import set_tracking_uri
        from mlflow.server import app, handlers
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self.store = handlers._get_tracking_store(f"sqlite:///{folder}/runs.db", f"{folder}/artifacts")
        set_tracking_uri(None)  # The server has set it for the whole process.
        self._app, self._changed = app, threading.Condition()
        self._http = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.url = f"http://127.0.0.1:{self._http.port}"
        self.reset()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.experiment, self.affects, self._faults = uuid.uuid4().hex, lambda path: True, 0
        self.switch(None)

    def switch(self, fault):
        with self._changed:
            self.fault = fault
            self._changed.notify_all()

    @contextmanager
    def outage(self, fault=503):
        self.switch(fault)
        try:
            yield
        finally:
            self.switch(None)

    def wait_for_faults(self, count=1):
        """Return once that many requests have met a fault in this test."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._faults >= count, 60)

    def runs(self, experiment=None):
        """An experiment's runs that are not deleted; by default, of this test's."""
        found = self.store.get_experiment_by_name(experiment or self.experiment)
        return list(self.store.search_runs([found.experiment_id], "", 1))

    def history(self, run, key="loss"):
        return sorted((one.step, one.value) for one in self.store.get_metric_history(run.info.run_id, key))

    def stop(self):
        self._http.shutdown()

    def _answer(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        with self._changed:
            fault = self.fault if self.affects(environ["PATH_INFO"]) else None
            self._faults += fault is not None
            self._changed.notify_all()
            self._changed.wait_for(lambda: fault != "hang" or self.fault != "hang")
        if fault in (None, "hang"):
            return self._app(environ, start_response)
        if fault == "lose":
            Response.from_app(self._app, environ, buffered=True)
        else:
            Request(environ).get_data()
        return Response("down", 502 if fault == "lose" else fault)(environ, start_response)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with mock.patch.dict(os.environ, _QUIET):
        server = Tracker(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def tracker(mlflow_server):
    """The `Tracker`, up, with a new name in `experiment`."""
    with mock.patch.dict(os.environ, _QUIET):
        yield mlflow_server
        mlflow_server.reset()
