import contextlib
import os
from pathlib import Path

import pytest
import simulated_gpu
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Also for the processes that tests start.
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# With the simulated GPU, the tests in these folders run on it, beside those that are marked `cuda`.
FOLDERS_ON_SIMULATED_GPU = {"callbacks", "checkpoints", "loops", "metrics", "optimization", "results"}
# These compare a run with another run, and not with a loop on the CPU, so the GPU keeps its own RNG.
FOLDERS_WITH_GPU_RNG = {"checkpoints"}


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: only real hardware can judge it; implies `cuda`")
    config.addinivalue_line("markers", "cpu_only: is about the CPU, so is left out on the simulated GPU")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


@pytest.hookimpl(tryfirst=True)  # Before `-m cuda` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _is_marked(item, "real_gpu"):
            item.add_marker("cuda")
    if simulated_gpu.is_active():
        config.hook.pytest_deselected(items=[item for item in items if not _suits_simulated_gpu(item)])
        items[:] = filter(_suits_simulated_gpu, items)


def _is_marked(item, marker):
    return item.get_closest_marker(marker) is not None


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


def _suits_simulated_gpu(item):
    if _is_marked(item, "real_gpu") or _is_marked(item, "cpu_only"):
        return False
    is_asked_for = item.config.args_source is pytest.Config.ArgsSource.ARGS  # By a path on the command line.
    return is_asked_for or _is_marked(item, "cuda") or _folder(item) in FOLDERS_ON_SIMULATED_GPU


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _choose_device(request, monkeypatch):
    """Decides what `accelerator="auto"` finds.

    Unmarked tests compare with loops on the CPU, bit for bit. A real GPU rounds differently, so it is hidden
    from them. The simulated one runs the CPU's kernels, and can draw the CPU's random numbers too.
    """
    test = request.node
    with contextlib.ExitStack() as stack:
        if _is_marked(test, "cuda"):
            if not torch.cuda.is_available():
                pytest.skip("needs a GPU; `make test-simulated-gpu` provides one")
        elif not simulated_gpu.is_active():
            monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        elif _folder(test) not in FOLDERS_WITH_GPU_RNG:
            stack.enter_context(simulated_gpu.sharing_host_rng())
        yield
