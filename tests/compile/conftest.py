import logging

import pytest

from treadle.compile import private


@pytest.fixture(autouse=True)
def _without_a_cpp_compiler(request, monkeypatch):
    """A traced graph runs as it is, unless the test asks for `native`, which takes far longer."""
    if "native" not in request.fixturenames:
        monkeypatch.setattr(private, "inductor", lambda graph, inputs: graph)


@pytest.fixture
def native():
    """Compile for real."""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def compilations(caplog, monkeypatch):
    """A function that gives the notices of compilations so far."""
    monkeypatch.setattr(logging.getLogger("treadle"), "propagate", True)
    return lambda: list(dict.fromkeys(r for r in caplog.records if r.getMessage().startswith("Compiled")))
