"""Timer and ThroughputMonitor, on a clock that only the steps advance."""

from types import SimpleNamespace

import pytest
from callback_toys import Line, Points, batches, make_trainer

from treadle import StopReason
from treadle.callbacks import ModelCheckpoint, ThroughputMonitor, Timer, throughput, timer


class Slow(Line):
    """A training step takes one second, and a validation step ten."""

    now = 0.0
    flops_per_batch = 100

    def training_step(self, batch):
        Slow.now += 1
        return self.loss(batch)

    def validation_step(self, batch):
        Slow.now += 10


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    time = SimpleNamespace(monotonic=lambda: Slow.now, perf_counter=lambda: Slow.now)
    monkeypatch.setattr(timer, "time", time)
    monkeypatch.setattr(throughput, "time", time)


@pytest.mark.parametrize(("interval", "steps"), [("step", 6), ("epoch", 8)])
def test_the_timer_stops_at_its_interval(interval, steps):
    run = make_trainer(Timer("00:00:00:06", interval), max_epochs=9).fit(Slow(), batches())
    assert (run.stop_reason, run.global_step) == (StopReason.MAX_TIME, steps)


def test_the_timer_waits_for_the_minimum():
    run = make_trainer(Timer({"seconds": 1}), max_epochs=9, min_steps=6).fit(Slow(), batches())
    assert (run.stop_reason, run.global_step) == (StopReason.MAX_TIME, 6)


def test_the_timer_measures_each_stage():
    watch = Timer()
    make_trainer(watch, max_epochs=2, num_sanity_val_steps=0).fit(Slow(), batches(), batches(2))
    Slow.now += 1000
    assert [watch.time_elapsed(stage) for stage in ("train", "validate", "test")] == [48, 20, 0]
    assert watch.end_time() - watch.start_time() == 48
    assert watch.time_remaining() is None


@pytest.mark.parametrize(("seconds", "steps"), [(3, 3), (7, 7)])
def test_time_spent_before_a_resume_counts(seconds, steps):
    def fit(seconds, **arguments):
        callbacks = Timer({"seconds": seconds}), ModelCheckpoint("saves")
        return make_trainer(*callbacks, max_epochs=9, enable_checkpointing=True).fit(
            Slow(), batches(), **arguments
        )

    fit(3)
    Slow.now += 1000
    assert fit(seconds, ckpt_path="saves/last.ckpt").global_step == steps


def test_throughput_leaves_validation_out_of_training():
    log = Points()
    monitor = ThroughputMonitor(length_fn=lambda batch: batch[0].numel(), available_flops=400)
    trainer = make_trainer(monitor, logger=log, max_epochs=2, log_every_n_steps=3)
    trainer.fit(Slow(), batches(), batches(2))
    for name, rate in {"batches_per_sec": 1, "samples_per_sec": 8, "items_per_sec": 24, "mfu": 0.25}.items():
        assert log.series(f"train/device/{name}") == [(3, rate), (6, rate), (8, rate)]
    assert log.series("validate/device/samples_per_sec") == [(4, 0.8), (8, 0.8)]
