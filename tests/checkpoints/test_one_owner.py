"""One live process owns a run's folder."""

import json
import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from checkpoints.experiments import build, contents, make_trainer, weights

import treadle
from treadle.callbacks import ModelCheckpoint
from treadle.loggers import CSVLogger
from treadle.utils import files, lock

pytest_plugins = ["servers"]
pytestmark = pytest.mark.cpu_only  # These train in forked processes.
FORK = multiprocessing.get_context("fork")


@contextmanager
def live_job(**options):
    """A job that has saved its first epoch, and then waits. A process that it forked outlives it."""
    is_waiting, worker = FORK.Event(), FORK.Value("i")

    class Wait(treadle.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1 and trainer.checkpoint_callback.last_model_path:
                if pid := os.fork():
                    worker.value = pid
                    is_waiting.set()
                time.sleep(100)

    callbacks = [Wait(), *options.pop("callbacks", [])]
    job = FORK.Process(target=lambda: make_trainer(callbacks=callbacks, **options).fit(build()))
    job.start()
    try:
        assert is_waiting.wait(60)
        yield job
    finally:
        job.kill()
        job.join(0.1)
        if worker.value:
            os.kill(worker.value, signal.SIGKILL)


def test_a_live_run_is_refused_and_a_killed_one_is_continued():
    with live_job() as job:
        before = contents()
        with pytest.raises(RuntimeError, match="another process is training"):
            make_trainer().fit(build(), ckpt_path="last")
        assert contents() == before
        job.kill()
        while job.is_alive():
            time.sleep(0.01)
        result = make_trainer().fit(module := build(), ckpt_path="last")
    make_trainer("alone").fit(alone := build())
    assert "version_0" in result.last_checkpoint and weights(module) == weights(alone)
    assert not list(Path().rglob(lock.LOCK_FILE))


def test_a_live_run_can_be_evaluated_and_forked_and_stops_no_other_experiment():
    with live_job(callbacks=[ModelCheckpoint("saves")]):
        before = contents()
        make_trainer().test(build(), ckpt_path="best", verbose=False)
        fork = make_trainer(callbacks=ModelCheckpoint("saves")).fit(build(), ckpt_path="saves/last.ckpt")
        assert fork.last_checkpoint.endswith("saves/version_1/last.ckpt")
        Path(fork.last_checkpoint).unlink()
        assert make_trainer().fit(build(seed=1), ckpt_path="last").global_step == 6
        assert contents().items() >= before.items()


def test_a_named_log_folder_has_one_owner():
    refusal = pytest.raises(RuntimeError, match="version_3 belongs to a run that another process")
    with live_job(logger=CSVLogger(".", version=3)), refusal:
        make_trainer(logger=CSVLogger(".", version=3), enable_checkpointing=False).fit(build(seed=1))


@pytest.mark.parametrize(
    "options", [dict, lambda: {"logger": False}, lambda: {"callbacks": ModelCheckpoint("saves")}]
)
def test_jobs_that_start_together_get_a_run_each(options):
    seeds, together = range(3), FORK.Barrier(3)

    def job(seed):
        module = build(seed)
        module.on_train_epoch_end = lambda: together.wait(60)
        together.wait(60)
        make_trainer(**options()).fit(module, ckpt_path="last")

    processes = [FORK.Process(target=job, args=(seed,)) for seed in seeds]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    for seed in seeds:
        make_trainer(max_epochs=3, **options()).fit(module := build(seed), ckpt_path="last")
        make_trainer("alone", max_epochs=3, enable_checkpointing=False).fit(alone := build(seed))
        assert weights(module) == weights(alone)
    assert [torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")] == [9] * 6


def write_lease(folder, host):
    with files.open_file(f"{folder}/{lock.LOCK_FILE}", "wb") as file:
        file.write(json.dumps({"host": host, "renewed_at": time.time()}).encode())


def test_on_an_object_store_a_lease_holds_while_it_is_renewed(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    held = lock.try_lock(s3.url)
    assert lock.is_locked(s3.url) and lock.try_lock(s3.url) is None
    first = s3.read(lock.LOCK_FILE)
    while s3.read(lock.LOCK_FILE) == first:
        time.sleep(0.02)
    held.release()
    assert s3.keys() == [] and not lock.is_locked(s3.url)

    write_lease(s3.url, "another machine")
    threading.Timer(0.2, write_lease, (s3.url, "another machine")).start()
    assert lock.is_locked(s3.url) and lock.try_lock(s3.url) is None


@pytest.mark.parametrize(("host", "expiry"), [("another machine", 0.3), (lock.socket.gethostname(), 1e9)])
def test_on_an_object_store_a_dead_owners_lease_is_taken_over(s3, monkeypatch, host, expiry):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", expiry)
    write_lease(s3.url, host)
    lock.try_lock(s3.url).release()
    assert s3.keys() == []
