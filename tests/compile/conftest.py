import logging
from pathlib import Path

import pytest

from treadle.compile import private


def pytest_collection_modifyitems(items):
    """A step that ran uncompiled would equal the eager one, so no test may take that for a success."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings('error:compile="static" is not used'))


@pytest.fixture(autouse=True)
def _without_a_cpp_compiler(request, monkeypatch):
    """A traced graph runs as it is, unless the test asks for `native`, which takes far longer."""
    if "native" not in request.fixturenames:
        monkeypatch.setattr(private, "inductor", lambda graph, inputs: graph.forward)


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
