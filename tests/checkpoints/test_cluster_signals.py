"""Signals as clusters and terminals send them, also to a run that is blocked."""

import os
from dataclasses import replace
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1

import pytest
from checkpoints import blocked, jobs
from checkpoints.blocked import Block

from treadle.checkpoint.storage.reading import read_checkpoint
from treadle.distributed.environment import is_requeued, slurm_job_id

pytestmark = pytest.mark.filterwarnings("ignore")


def saved_step():
    return read_checkpoint(next(Path("broken").rglob("last.ckpt")))["global_step"]


def resumes_exactly(block):
    unblocked = replace(block, point="")
    return blocked.fit("broken", unblocked) == blocked.fit("unbroken", unblocked)


@pytest.fixture
def slurm(tmp_path):
    """A batch job's environment. Its `scontrol` notes its arguments, and how many checkpoints it finds."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" $(find . -name last.ckpt | wc -l) >> requests\n')
    scontrol.chmod(0o755)
    Path("requests").touch()
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train"}


@pytest.mark.parametrize(
    ("block", "step"),
    [
        (Block("train sample", 20), 4),  # Within a batch, and within an accumulation window.
        (Block("train sample", 1, SIGHUP), 0),
        (Block("train sample", 6, SIGUSR1, workers=1), 1),
        (Block("train sample", 6, SIGINT, is_stream=True), 1),
        (Block("sampler", 2, SIGINT, workers=1), 3),
        (Block("sampler", 2, is_stream=True), 3),
        (Block("val sample", 8), 3),
        (Block("train sample", 6, how=blocked.sleep_in_c), 1),
        (Block("train sample", 6, how=blocked.sleep_and_retry), 1),
        (Block("step", 3, SIGUSR1, how=blocked.be_slow, workers=1), 2),
    ],
    ids=lambda value: (
        f"{value.point}-{value.number.name}-{value.how.__name__}" if type(value) is Block else ""
    ),
)
def test_a_blocked_run_is_saved_and_ends(block, step):
    assert jobs.run(blocked.job, block) == (128 + block.number, [])
    output = Path("output").read_text()
    assert output.index("stopping…") < output.index("last.ckpt\n") < output.index('ckpt_path="last"')
    assert "Traceback" not in output
    assert saved_step() == step
    assert resumes_exactly(block)


@pytest.mark.parametrize(
    "block",
    [
        Block("prepare_data", how=blocked.sleep_in_c),
        Block("setup", number=SIGHUP),
        Block("train sample", is_stream=True),  # While the resume replays the stream.
    ],
)
def test_with_nothing_new_to_save_the_run_ends_and_last_ckpt_stays(block):
    jobs.run(blocked.job, replace(block, point="step", visit=2, how=int))
    before = {path: path.read_bytes() for path in Path("broken").rglob("*.ckpt")}
    assert jobs.run(blocked.job, block) == (128 + block.number, [])
    assert before and before == {path: path.read_bytes() for path in Path("broken").rglob("*.ckpt")}


def test_a_run_whose_terminal_hangs_up_is_saved():
    assert jobs.run(blocked.job_that_loses_its_terminal) == (128 + SIGHUP, [])
    assert saved_step() == 2


def test_under_nohup_a_hangup_changes_nothing():
    assert jobs.run(blocked.job_that_ignores, Block("step", 3, SIGHUP, how=int, workers=1)) == (0, [])
    assert saved_step() == 6


@pytest.mark.parametrize(
    ("block", "variables", "requests"),
    [
        (Block("step", 3, SIGUSR1, how=int), {}, "requeue 7 1\n"),
        (
            Block("setup", 1, SIGUSR1),
            {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "0"},
            "requeue 5_0 0\n",
        ),
        (Block("step", 3, SIGUSR1, how=int), {"SLURM_JOB_NAME": "bash"}, ""),
        (Block("step", 3, SIGTERM, how=int), {}, ""),
    ],
)
def test_sigusr1_requeues_a_batch_job_after_the_save(slurm, block, variables, requests):
    assert jobs.run(blocked.job, block, "broken", slurm | variables) == (128 + block.number, [])
    assert Path("requests").read_text() == requests


def test_a_requeued_job_goes_on_without_a_ckpt_path(slurm, monkeypatch):
    jobs.run(blocked.job, Block("train sample", 6, SIGUSR1), "broken", slurm)
    unbroken = blocked.fit("unbroken", Block())
    for name, value in (slurm | {"SLURM_RESTART_COUNT": "1"}).items():
        monkeypatch.setenv(name, value)
    assert blocked.fit("broken", Block(), ckpt_path=None) == unbroken
    assert blocked.visits.count("step") == 10


def test_a_users_handler_runs_after_a_blocked_run_is_saved(slurm):
    assert jobs.run(blocked.job_with_a_handler, Block("train sample", 6, SIGUSR1), slurm) == (138, [])
    assert (Path("heard").read_text(), Path("requests").read_text()) == ("1", "requeue 7 1\n")


def test_a_job_knows_that_it_was_requeued(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert (slurm_job_id(), is_requeued()) == ("7", False)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert is_requeued()
    monkeypatch.setenv("SLURM_JOB_NAME", "interactive")
    assert (slurm_job_id(), is_requeued()) == (None, False)


@pytest.mark.parametrize("ranks", [(0, 1), (0,)], ids=["both are blocked", "one is between batches"])
def test_blocked_ranks_are_saved_together_and_requeued_once(slurm, ranks):
    block = Block("train sample", 5 if ranks == (0,) else 6, SIGUSR1, ranks=ranks)
    assert jobs.run(blocked.two_ranks, block, "broken", slurm) == (0, [])
    assert (Path("statuses").read_text(), Path("requests").read_text()) == ("138 138", "requeue 7 1\n")
    assert saved_step() == 1
    for folder in ("broken", "unbroken"):
        jobs.run(blocked.two_ranks, Block(), folder)
    assert Path("broken.result").read_text() == Path("unbroken.result").read_text()


def test_a_job_ends_when_one_rank_is_blocked_and_another_is_within_a_step(slurm):
    block = Block("train sample", 4, SIGUSR1, ranks=(1,))
    assert jobs.run(blocked.two_ranks, block, "broken", slurm) == (0, [])
    assert Path("requests").read_text() == "requeue 7 0\n"
    assert "Rank 1 got no batch from the loader" in Path("output").read_text()
