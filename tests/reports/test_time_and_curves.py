import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Net, listener, loader, net, trainer

import treadle
from treadle import timing
from treadle.loops import batches, fit_state
from treadle.results.curves import MAX_POINTS, Curves
from treadle.utils.messages import warn


class Clock:
    """A clock that moves only when it is told to."""

    now = 0.0

    def __call__(self):
        return self.now

    def after(self, seconds, value=None):
        self.now += seconds
        return value


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (timing, batches):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


def slow_loader(clock, seconds):
    return loader(collate_fn=lambda samples: clock.after(seconds, torch.utils.data.default_collate(samples)))


@pytest.mark.parametrize(("fetch_seconds", "is_advised"), [(1, False), (20, True)])
def test_a_fit_knows_where_its_time_went(clock, capsys, fetch_seconds, is_advised):
    model = net(
        setup=lambda self, stage: clock.after(1000),
        training_step=lambda self, batch: clock.after(10, self.loss(batch)),
        validation_step=lambda self, batch: clock.after(2),
        on_save_checkpoint=lambda self, checkpoint: clock.after(7),
    )
    run = trainer(enable_checkpointing=True).fit(
        model, slow_loader(clock, fetch_seconds), slow_loader(clock, 1)
    )
    saves = run.time.checkpoints / 7
    assert run.time == timing.TimeSpent(1000, 5 * fetch_seconds, 50, 15, 7 * saves) and saves in (1, 2)
    assert run.time.total == clock.now
    assert capsys.readouterr().err.count("Give the DataLoader num_workers") == is_advised


@pytest.mark.parametrize(
    ("limits", "seconds"),
    [
        ({"max_epochs": 4}, 18),
        ({"max_epochs": 4, "max_steps": 7}, 5),
        ({"max_epochs": -1, "max_time": {"seconds": 6}}, 4),
    ],
)
def test_the_time_left_is_that_of_the_whole_run(monkeypatch, limits, seconds):
    clock, seen = Clock(), {}
    monkeypatch.setattr(fit_state, "time", type("Time", (), {"monotonic": clock}))
    model = net(training_step=lambda self, batch: clock.after(1, self.loss(batch)))
    heard = listener(on_after_update=lambda one: seen.update({one.global_step: one.estimated_seconds_left}))
    trainer(callbacks=[heard], **limits).fit(model, loader())
    assert seen[2] == pytest.approx(seconds)


@given(st.integers(1, 5 * MAX_POINTS), st.floats(0, 1))
def test_a_curve_is_thinned_evenly_and_keeps_its_ends_and_extremes_across_a_resume(count, share):
    curves, resumed = Curves(), Curves()
    for step in range(count):
        if step == int(share * (count - 1)):
            resumed.load_state_dict(curves.state_dict())
        for one in (curves, resumed):
            one.add({"wave": math.sin(step)}, step)
    curve = curves["wave"]
    assert resumed == curves and min(count, MAX_POINTS // 2) <= len(curve.steps) <= MAX_POINTS
    assert list(curve.steps) == sorted({*range(0, count, curve.stride), count - 1})
    assert list(curve.values) == list(map(math.sin, curve.steps))
    assert curve.lowest == min(map(math.sin, range(count)))


def test_the_plot_has_each_logged_value_from_the_runs_start():
    def step(self, batch):
        self.log("$step_$", float(self.global_step))
        return self.loss(batch)

    options = {"enable_checkpointing": True, "log_every_n_steps": 2}
    trainer(**options).fit(net(training_step=step), loader(), loader())
    run = trainer(max_epochs=2, **options).fit(net(training_step=step), loader(), loader(), ckpt_path="last")
    figure = run.plot()
    figure.savefig("curves.png")
    lines = {axes.get_title(): axes.lines[0].get_xydata().tolist() for axes in figure.axes}
    assert lines["$step_$"] == [[step, step - 1] for step in (2, 4, 6, 8, 10)]
    assert lines["val"] == [[5, run.history[0]["val"]], [10, run.history[1]["val"]]]
    with pytest.raises(KeyError, match="Did you mean 'val'"):
        run.plot("vall")


def test_a_warning_points_at_the_users_line():
    with pytest.warns(treadle.TreadleWarning, match="eval mode") as caught:
        trainer().fit(Net().eval(), loader())
    assert caught[0].filename == __file__


def test_a_librarys_warning_that_blames_treadle_is_shown_at_the_users_line():
    model = net(on_train_start=lambda self: warnings.warn("from a library", stacklevel=2))
    with pytest.warns(UserWarning, match="from a library") as caught:
        trainer().fit(model, loader())
    assert caught[0].filename == __file__


def test_a_warning_from_a_thread_of_treadles_has_no_line():
    from threading import Thread

    with pytest.warns(treadle.TreadleWarning) as caught:
        thread = Thread(target=warn, args=["in the background"])
        thread.start()
        thread.join()
    assert (caught[0].filename, caught[0].lineno) == ("<treadle>", 0)
