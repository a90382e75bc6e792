import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from callback_toys import Line, assert_same, batches, make_trainer

from treadle import Callback, profilers
from treadle.profilers import PyTorchProfiler, SimpleProfiler


def test_time_is_charged_to_the_part_that_spent_it(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(profilers, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Data:
        def __iter__(self):
            for batch in batches():
                clock.now += 1
                yield batch

    class Slow(Line):
        def training_step(self, batch):
            clock.now += 2
            with self.trainer.profiler.profile("mine"):
                clock.now += 3
            loss = self.loss(batch)
            loss.register_hook(lambda _: setattr(clock, "now", clock.now + 4))
            return loss

        def optimizer_step(self, *arguments):
            clock.now += 5
            super().optimizer_step(*arguments)

    class Watcher(Callback):
        def on_before_optimizer_step(self, *_):
            clock.now += 6

    trainer = make_trainer(Watcher(), profiler="simple", max_epochs=1)
    trainer.fit(Slow(), Data())
    spent = {name: seconds / 4 for name, seconds in trainer.profiler.seconds.items() if seconds}
    names = ["data", "forward", "mine", "backward", "Slow.optimizer_step", "Watcher.on_before_optimizer_step"]
    assert spent == dict(zip(names, range(1, 7), strict=True))
    assert trainer.profiler.calls["optimizer"] == 4
    report = capsys.readouterr().err.splitlines()
    first = report[report.index("Profile of fit: 84.000 s") + 2]
    assert first.split() == [names[-1], "4", "6000.000", "24.000", "28.6%"]


def test_a_run_that_fails_is_reported_too():
    class Fails(Line):
        def training_step(self, batch):
            raise StopIteration("mine")

    with pytest.raises(StopIteration, match="mine"):
        make_trainer(profiler=SimpleProfiler("out", "times"), max_epochs=1).fit(Fails(), batches())
    assert "forward" in Path("out/fit-times-0.txt").read_text()


def test_the_trace_is_bounded_and_training_is_unchanged():
    make_trainer(max_epochs=1).fit(plain := Line(), batches(30))
    trainer = make_trainer(profiler="pytorch", max_epochs=1, default_root_dir="out")
    trainer.fit(model := Line(), batches(30))
    assert_same(model.state_dict(), plain.state_dict())
    (trace,) = Path("out").glob("*.pt.trace.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert [names.count(part) for part in ("forward", "backward", "aten::mse_loss")] == [5, 5, 5]
    assert "aten::" in trainer.profiler.summary()


@pytest.mark.parametrize(("count", "traces"), [(1, 0), (3, 0), (6, 1)])
def test_a_short_run_gives_what_there_is(count, traces):
    profiler = PyTorchProfiler("out")
    make_trainer(profiler=profiler, max_epochs=1).fit(Line(), batches(count))
    assert len(profiler.traces) == traces
    assert ("Run more batches" in profiler.summary()) == (not traces)


@pytest.mark.cuda
def test_gpu_work_is_finished_within_its_part():
    profiler = SimpleProfiler()
    torch.cuda.init()
    with profiler.profile("product"):
        torch.cuda._sleep(200_000_000)
    assert torch.cuda.current_stream().query()
