"""A real S3 server on loopback, for tests: moto behind a switch that makes it refuse requests.

A test module asks for it with `pytest_plugins = ["servers"]`, and a test takes the `s3` fixture.
"""

import json
import threading
import uuid
from contextlib import contextmanager
from typing import NamedTuple

import fsspec
import pytest

_REFUSALS = {503: "ServiceUnavailable", 500: "InternalError", 403: "AccessDenied"}


class Request(NamedTuple):
    method: str  # As in HTTP, but "COPY" for a copy within the server and "LIST" for a listing.
    key: str  # Without the bucket. For a listing, the prefix.
    size: int  # Of the body that was sent.
    refused: bool


class Bucket:
    """One test's empty bucket.

    Attributes:
        url: Such as "s3://bucket-1a2b".
        requests: All that reached the bucket, in order. The methods below add nothing to it.
        status: While it is 503, 500 or 403, requests are refused with it. `None` lets them through.
        refuses: Narrows `status` to the requests for which it returns true.
    """

    def __init__(self, backend):
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.requests, self.status, self.refuses = [], None, lambda request: True
        self._backend, self._changed = backend, threading.Condition()
        backend.create_bucket(self.name, "us-east-1")

    def enable_versioning(self):
        self._backend.put_bucket_versioning(self.name, "Enabled")

    @contextmanager
    def outage(self, status=503):
        self.status = status
        try:
            yield
        finally:
            self.status = None

    def wait_for_refusals(self, count=1):
        """Return once that many requests have been refused in all."""
        with self._changed:
            assert self._changed.wait_for(lambda: sum(one.refused for one in self.requests) >= count, 60)

    def keys(self):
        """The objects that are there now, even during an outage."""
        stored = self._backend.get_bucket(self.name).keys
        return sorted(key for key in list(stored) if self._backend.get_object(self.name, key) is not None)

    def keys_ever(self):
        """In a versioned bucket, also the objects that were deleted."""
        return sorted(self._backend.get_bucket(self.name).keys)

    def read(self, key):
        return self._backend.get_object(self.name, key).value

    def write(self, key, content):
        """Add an object as another process would, so that fsspec's caches know nothing of it."""
        self._backend.put_object(self.name, key, content)

    def record(self, request):
        """Log a request, and return the status with which to refuse it, if any."""
        status = self.status if self.refuses(request) else None
        with self._changed:
            self.requests.append(request._replace(refused=status is not None))
            self._changed.notify_all()
        return status


class S3Server:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self._moto, self._buckets = create_backend_app("s3"), {}
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._http = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.endpoint = f"http://127.0.0.1:{self._http.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def new_bucket(self):
        bucket = Bucket(self._backend)
        self._buckets[bucket.name] = bucket
        return bucket

    def stop(self):
        self._http.shutdown()

    def _answer(self, environ, start_response):
        from werkzeug import wrappers

        http = wrappers.Request(environ, populate_request=False)
        name, _, key = http.path.lstrip("/").partition("/")
        method = "COPY" if "x-amz-copy-source" in http.headers else http.method
        if method == "GET" and "prefix" in http.args:
            method, key = "LIST", http.args["prefix"]
        bucket = self._buckets.get(name)
        status = bucket and bucket.record(Request(method, key, http.content_length or 0, False))
        if not status:
            return self._moto(environ, start_response)
        http.get_data()
        body = f"<Error><Code>{_REFUSALS[status]}</Code><Message>{_REFUSALS[status]}</Message></Error>"
        return wrappers.Response(body, status, mimetype="application/xml")(environ, start_response)


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty `Bucket`. Every `s3://` URL leads to its server, also in child processes."""
    options = {
        "endpoint_url": s3_server.endpoint,
        "key": "test",
        "secret": "test",
        # botocore's own retries would only make each refusal take seconds.
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    environment = {
        "FSSPEC_S3": json.dumps(options),
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    bucket = s3_server.new_bucket()
    yield bucket
    bucket.status = None
