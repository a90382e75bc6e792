"""When a rank fails, the whole job ends and names that rank. When it is asked to stop, it saves."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from distributed.ranks import ENVIRONMENT, SECONDS

SCRIPT = str(Path(__file__).with_name("mishaps.py"))
CAUSES = {
    "raises": "Rank 1 raised ValueError: a bad sample",
    "raises_and_lingers": "Rank 1 raised ValueError: a bad sample",
    "is_killed": "Rank 1 does not answer",
    "freezes": "Rank 1 does not answer",
    "stalls": "Rank 1 has stalled at " + SCRIPT,
    "stalls_before_a_collective": "Rank 1 has stalled at " + SCRIPT,
    "calls_a_collective_alone": "Rank 1 has stalled at " + SCRIPT,
    "calls_a_barrier_alone": "The ranks wait for each other",
}


def start(*arguments, folder=None):
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(job):
    """Its status and messages. The pipe closes only when the last process that inherited it has ended."""
    try:
        return job.communicate(timeout=2 * SECONDS)[1], job.returncode
    finally:
        job.send_signal(signal.SIGHUP)


def ranks_are_gone():
    return not any(psutil.pid_exists(int(Path(f"pid{rank}").read_text())) for rank in range(2))


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    assert finish(start(SCRIPT, "does_well", *CAUSES, folder=folder)) == ("", 0)
    statuses = json.loads((folder / "statuses").read_text())
    return {name: (status, (folder / name / "output0").read_text()) for name, status in statuses.items()}


def test_the_tasks_of_a_slurm_step_join(steps):
    status, output = steps["does_well"]
    assert status == 0 and "{'count': 40.0} 2" in output


@pytest.mark.parametrize("mishap", CAUSES)
def test_with_no_launcher_a_rank_ends_by_itself_and_names_the_culprit(steps, mishap):
    status, output = steps[mishap]
    assert status == 75 and f"[rank 0] Stopping. {CAUSES[mishap]}" in output and "Traceback" not in output


def test_a_rank_that_raises_ends_the_job_with_its_traceback():
    messages, status = finish(start(SCRIPT, "raises"))
    assert status == 1 and ranks_are_gone()
    assert messages.count("Traceback") == 1 and "in validation_step" in messages
    assert "ValueError: a bad sample" in messages and "The job has failed: rank 1 exited with 1." in messages


@pytest.mark.slow
def test_a_rank_that_is_killed_leaves_no_worker_behind():
    messages, status = finish(start(SCRIPT, "is_killed"))
    assert status == 137 and ranks_are_gone() and "rank 1 was killed by SIGKILL" in messages


@pytest.mark.slow
def test_a_job_that_was_started_under_nohup_ignores_sighup_and_saves_on_sigterm():
    Path("job.yaml").write_text(
        "model: {class_path: distributed.mishaps.Endless}\n"
        "trainer: {accelerator: cpu, devices: 2, max_epochs: -1, logger: false}\n"
    )
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    job = start("-m", "treadle", "fit", "--config", "job.yaml")
    signal.signal(signal.SIGHUP, earlier)
    deadline = time.monotonic() + SECONDS
    while (
        not (Path("pid0").exists() and Path("pid1").exists())
        and job.poll() is None
        and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    for pid in (job.pid, int(Path("pid0").read_text())):
        os.kill(pid, signal.SIGHUP)
    os.killpg(job.pid, signal.SIGTERM)
    messages, status = finish(job)
    assert (status, ranks_are_gone()) == (143, True), messages
    assert messages.count("stopping") == messages.count("SIGTERM: stopping") == 1
    checkpoint = torch.load("checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] > 3 and len(checkpoint["loop"]) == 2
