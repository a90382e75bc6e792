"""What a pipe, a terminal and a notebook are shown."""

import io
import itertools
import logging
import pickle
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import treadle
from treadle.callbacks import ProgressBar, displays, progress
from treadle.utils.tables import print_metrics, print_table


class Counter(treadle.Module):
    def __init__(self, during_step=lambda module, batch_idx: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.during_step = during_step

    def training_step(self, batch, batch_idx):
        self.during_step(self, batch_idx)
        self.log("index", batch_idx, prog_bar=True)
        self.log("hidden", 1.0)
        return self.weight * 2

    def on_train_epoch_end(self):
        self.log("late", self.current_epoch, prog_bar=True)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", 0.25, prog_bar=True)

    test_step = validation_step

    def forward(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(count):
    return list(torch.zeros(count, 1))


def trainer(bar=None, **options):
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False} | options
    return treadle.Trainer(callbacks=[bar or ProgressBar()], **options)


def places(capsys):
    return [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]


class Screen(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What stays to be seen. The bar only ever erases a whole line."""
        text = re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())
        return [line.split("\r\x1b[K")[-1] for line in text.split("\n")]


@pytest.fixture
def terminal(monkeypatch):
    def attach(columns=100):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "stdout", screen := Screen())
        return screen

    return attach


@pytest.mark.cpu_only  # On a GPU the bar shows the last value that has arrived.
def test_a_pipe_gets_a_line_every_1000_steps_and_one_per_epoch(capsys):
    trainer(max_epochs=2).fit(Counter(), batches(1100), batches(3))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in lines] == [
        "Epoch 1/2: 1000/1100", "Epoch 1/2: 1100/1100", "Epoch 2/2: 900/1100", "Epoch 2/2: 1100/1100"
    ]  # fmt: skip
    assert "index=999" in lines[0].split()
    assert {"index=1099", "val=0.25", "late=1"} <= set(lines[3].split())
    assert all(line.isascii() and line.isprintable() and "hidden" not in line for line in lines)


def test_a_pipe_gets_a_line_when_a_minute_has_passed(capsys, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    model = Counter(lambda module, batch_idx: setattr(clock, "now", clock.now + 25))
    trainer(max_epochs=1).fit(model, batches(7))
    assert places(capsys) == ["Epoch 1/1: 3/7", "Epoch 1/1: 6/7", "Epoch 1/1: 7/7"]


def test_accumulation_still_counts_batches(capsys):
    trainer(ProgressBar(2), max_epochs=1, accumulate_grad_batches=2).fit(Counter(), batches(10))
    assert places(capsys) == ["Epoch 1/1: 4/10", "Epoch 1/1: 8/10", "Epoch 1/1: 10/10"]


def test_a_resumed_run_counts_on(capsys):
    trainer(max_epochs=1, max_steps=5, enable_checkpointing=True).fit(Counter(), batches(10))
    assert places(capsys) == ["Epoch 1/1: 5/5"]
    trainer(ProgressBar(4), max_epochs=1, enable_checkpointing=True).fit(
        Counter(), batches(10), ckpt_path="last"
    )
    assert places(capsys) == ["Epoch 1/1: 8/10", "Epoch 1/1: 10/10"]


def test_max_steps_gives_the_total_after_a_stop_inside_a_window(capsys):
    model = Counter(lambda module, batch_idx: batch_idx == 4 and module.trainer.terminate())
    runner = trainer(max_steps=3, accumulate_grad_batches=4)
    for _ in range(2):
        runner.fit(model, batches(100))
    assert places(capsys) == ["Epoch 1: 5/12", "Epoch 1: 12/12"]


def test_a_terminated_run_shows_where_it_stopped(capsys):
    model = Counter(lambda module, batch_idx: batch_idx == 2 and module.trainer.terminate())
    trainer(max_epochs=1).fit(model, batches(10))
    assert places(capsys) == ["Epoch 1/1: 3/10"]


def test_a_stream_has_no_total_unless_max_steps_gives_one(capsys):
    trainer(max_epochs=1).fit(Counter(), itertools.repeat(torch.zeros(1), 3))
    trainer(max_steps=3, accumulate_grad_batches=2).fit(Counter(), itertools.repeat(torch.zeros(1)))
    assert places(capsys) == ["Epoch 1/1: 3", "Epoch 1: 6/6"]


def test_evaluation_counts_over_all_loaders(capsys):
    loaders = [torch.utils.data.DataLoader(range(size)) for size in (2, 3)]
    runner = trainer(ProgressBar(4))
    runner.validate(Counter(), loaders, verbose=False)
    runner.test(Counter(), loaders[0], verbose=False)
    runner.predict(Counter(), loaders[1])
    assert places(capsys) == ["Validation: 4/5", "Validation: 5/5", "Test: 2/2", "Prediction: 3/3"]


def test_a_disabled_bar_is_silent(capsys):
    bar = ProgressBar()
    bar.disable()
    trainer(bar, max_epochs=1).fit(Counter(), batches(2))
    assert places(capsys) == []


def test_prints_and_logging_stay_whole_above_the_bar(terminal, monkeypatch):
    monkeypatch.setattr(displays.Terminal, "interval", 0)
    screen, log = terminal(), logging.Logger("user")
    log.addHandler(logging.StreamHandler(screen))
    say = [
        lambda: print("[/bold]", "x" * 200),
        lambda: print("half", end="", flush=True),
        lambda: print(" and half"),
        lambda: log.warning("logged"),
        lambda: pickle.dumps(bar),
    ]
    trainer(bar := ProgressBar(), max_epochs=1).fit(Counter(lambda module, index: say[index]()), batches(5))
    *said, last_bar, end = screen.lines()
    assert said == ["[/bold] " + "x" * 200, "half and half", "logged"]
    assert re.fullmatch(r"Epoch 1/1 ━+ 5/5 .*it/s .*index=4.*", last_bar)
    assert end == "" and "write" not in vars(screen)


def test_another_process_erases_the_bar_before_it_prints(terminal):
    screen = terminal()
    screen.write("the first process's bar")
    display = displays.open_display(draws=False)
    print("from rank", 1)
    display.close()
    assert screen.lines() == ["from rank 1", ""]


def test_an_exception_leaves_the_terminal_clean(terminal):
    screen = terminal()
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=1).fit(Counter(lambda module, batch_idx: 1 / (2 - batch_idx)), batches(5))
    assert screen.lines()[0].startswith("Epoch 1/1")
    assert screen.lines()[1:] == [""] and "write" not in vars(screen)


def test_quick_epochs_do_not_each_draw(terminal, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", lambda: 1.0)
    screen = terminal()
    trainer(max_epochs=20).fit(Counter(), batches(2), batches(1))
    assert screen.getvalue().count("\r") == 2
    assert screen.lines()[0].startswith("Epoch 20/20")


@pytest.mark.parametrize("columns", [10, 30, 60, 80, 200])
def test_the_bar_fits_the_window_and_names_stay_text(terminal, columns):
    from rich.cells import cell_len

    screen = terminal(columns)
    display = displays.open_display()
    display.show(displays.Task("Epoch 4/10", 300, 120), {"損失": 0.5, "[red]\x1b[2J": 1.0})
    display.close()
    line, _ = screen.lines()
    assert cell_len(line) < columns and "\x1b" not in line
    assert (r"損失=0.5  [red]\x1b[2J=1" in line) == (columns >= 60)


def test_the_rate_leaves_out_batches_before_a_resume():
    task = displays.Task("Epoch 0", 1000, 800)
    task.done, task.seconds = 820, 10.0
    assert task.timing == "0:10<1:30 2 it/s"


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch):
    shown = []

    def display(line, display_id):
        shown.append(("new", line.plain))
        return SimpleNamespace(update=lambda line: shown.append(("update", line.plain)))

    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=None), display=SimpleNamespace(display=display)
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    trainer(max_epochs=2).fit(Counter(), batches(3))
    assert [kind for kind, _ in shown] == ["new"] + ["update"] * (len(shown) - 1)
    assert re.match("Epoch 2/2 ━+ 3/3", shown[-1][1])


def test_the_metrics_table_is_plain_in_a_pipe(capsys):
    print_metrics({"loss": 1 / 3, "count": 2.0**24 + 1, "a\nb": float("nan")}, "Test")
    assert capsys.readouterr().out.splitlines() == [
        "Test      Value",
        "-----  --------",
        r"a\nb        nan",
        "count  16777217",
        "loss   0.333333",
    ]


def test_the_metrics_table_shows_markup_as_text(terminal):
    screen = terminal()
    print_metrics({"[/red]:smile:": 1.0}, "[bold]")
    assert "[/red]:smile:" in screen.getvalue() and "[bold]" in screen.getvalue()


@pytest.mark.parametrize(
    ("columns", "row"),
    [(40, "│ encoder │ Sequential │ 12 │"), (23, "encoder  Sequential  12"), (22, "encoder  12")],
)
def test_a_narrow_table_loses_its_frame_and_then_spare_columns(terminal, columns, row):
    screen = terminal(columns)
    print_table(["Layer", "Type", "N"], [["encoder", "Sequential", "12"]], spare=["Type"])
    assert row in screen.lines()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_an_output_that_has_hung_up_does_not_end_the_run(is_terminal, monkeypatch):
    class HungUp(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", HungUp())
    assert trainer(ProgressBar(1), max_epochs=2).fit(Counter(), batches(3), batches(1)).global_step == 6


def test_the_total_follows_a_change_in_a_later_start_hook(capsys):
    schedule = treadle.callbacks.GradientAccumulationScheduler({0: 3})
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    treadle.Trainer(callbacks=[ProgressBar(1), schedule], max_steps=2, **options).fit(Counter(), batches(9))
    assert places(capsys) == ["Epoch 1: 3/6", "Epoch 1: 6/6"]
