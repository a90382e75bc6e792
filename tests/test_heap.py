"""A CPU run keeps the pages that its steps free, within a bound, and gives them back when it ends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from toys import Net, assert_equal, by_hand, loader, trainer

from treadle.utils import glibc

pytestmark = pytest.mark.cpu_only
PAGES_OF_A_TENSOR = 40 * 2**20 // 4096


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    if not glibc.is_in_charge():
        pytest.skip("Tensors do not come from glibc's heap with its default settings.")
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if mode.exists() and "[always]" in mode.read_text():
        pytest.skip("Huge pages hide the page faults.")
    command = [sys.executable, Path(__file__).with_name("heap_cases.py")]
    output = subprocess.check_output(command, cwd=tmp_path_factory.mktemp("heap"), text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_pages_are_kept_within_a_bound_unless_the_user_has_chosen_otherwise(measured):
    """One test, so that parallel test processes do not each run the cases."""
    for case in ("fit", "validate", "test", "predict", "second run", "nested run"):
        assert min(measured[case]) < PAGES_OF_A_TENSOR / 4, case
    for case in ("MALLOC_", "GLIBC_TUNABLES", "mallopt", "address limit", "thread"):
        assert min(measured[case]) > 2 * PAGES_OF_A_TENSOR, case
    for case in ("ended", "failed"):
        megabytes, threads, descriptors = measured[case]
        assert (megabytes < 40, threads, descriptors) == (True, 0, 0), case
    first_worker, second_worker = measured["workers"]
    assert second_worker < first_worker + 50
    # It is about 1.2, or more on a machine too busy to run the thread in time, and 4 without a limit.
    assert measured["peak"] < 3 * measured["peak by hand"]
    assert measured["share of RAM"] < 1  # Or else Linux would refuse to fork a loader's workers.
    assert measured["same weights"]


@pytest.mark.parametrize("missing", ["linux", "glibc"])
def test_other_platforms_train_as_before(missing, monkeypatch):
    def no_library():
        raise OSError

    monkeypatch.setattr(glibc, "page_faults", None)
    if missing == "linux":
        monkeypatch.setattr(glibc, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.setattr(glibc, "_libc", None if missing == "linux" else no_library)
    trainer().fit(model := Net(), loader())
    assert_equal(model, by_hand(Net(), loader()))
