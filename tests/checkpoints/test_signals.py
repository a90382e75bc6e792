import dataclasses
import signal
import threading
from pathlib import Path

import pytest
import torch
from checkpoints import jobs
from checkpoints.resumable import attempt

import treadle
from treadle.checkpoint.storage.reading import read_checkpoint
from treadle.config import CLI

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("number", "loader"),
    [
        (signal.SIGTERM, "shuffled"),
        (signal.SIGINT, "shuffled"),
        (signal.SIGTERM, "iterable"),
        (signal.SIGTERM, "torchdata"),
        (signal.SIGTERM, "opaque"),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_leaves_no_orphan(number, loader):
    setup = dataclasses.replace(jobs.SETUP, loader=loader, persistent=loader == "iterable")
    assert jobs.run(jobs.signalled, setup, number) == (128 + number, [])
    seen = read_checkpoint(next(Path("broken").rglob("last.ckpt")))["seen"]
    assert [event[0] for event in seen].count("train") in (3, 4)
    assert attempt(setup, "broken") == attempt(setup, "unbroken")


def test_hidden_persistent_workers_do_not_keep_the_process_from_ending():
    setup = dataclasses.replace(jobs.SETUP, loader="opaque", persistent=True)
    assert jobs.run(jobs.signalled, setup, signal.SIGTERM) == (143, [])


def test_a_kill_during_a_write_leaves_a_whole_checkpoint():
    assert jobs.run(jobs.killed_while_writing)[0] == 128 + signal.SIGKILL
    assert len(list(Path("broken").rglob("*.tmp"))) == 1
    assert [read_checkpoint(path)["global_step"] for path in Path("broken").rglob("*.ckpt")] == [3, 3]
    assert attempt(jobs.SETUP, "broken") == attempt(jobs.SETUP, "unbroken")


class Signalling(treadle.Module):
    def __init__(self, *numbers):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.numbers = numbers

    def training_step(self, batch, batch_idx):
        for number in self.numbers if batch_idx == 1 else ():
            signal.raise_signal(number)
        return -self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(module):
    trainer = treadle.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, accelerator="cpu")
    return trainer.fit(module, [torch.ones(1)] * 4)


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_the_earlier_handler_hears_of_the_signal_after_the_save_and_is_put_back(handlers):
    heard = []

    def earlier(number, frame):
        heard.append(torch.load("checkpoints/last.ckpt")["global_step"])

    signal.signal(signal.SIGTERM, earlier)
    assert fit(Signalling(signal.SIGTERM)).stop_reason is treadle.StopReason.SIGNAL
    assert heard == [2]
    assert signal.getsignal(signal.SIGTERM) is earlier
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_ignored_signal_stays_ignored(handlers):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert fit(Signalling(signal.SIGINT)).global_step == 4


@pytest.mark.parametrize(("count", "updates"), [(1, 2), (2, 1)])
def test_the_first_interrupt_lets_the_update_finish_and_the_second_does_not(handlers, count, updates):
    module = Signalling(*[signal.SIGINT] * count)
    with pytest.raises(KeyboardInterrupt):
        fit(module)
    assert module.weight == updates
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Interrupted(Signalling):
    def __init__(self):
        super().__init__(signal.SIGINT)

    def train_dataloader(self):
        return [torch.ones(1)] * 4

    test_dataloader, test_step = train_dataloader, Signalling.training_step


@pytest.mark.parametrize(("command", "is_saved"), [("fit", True), ("test", False)])
def test_after_ctrl_c_the_command_says_what_happens_and_exits_with_130(handlers, capsys, command, is_saved):
    with pytest.raises(SystemExit, match="130"):
        CLI(Interrupted, args=[command, "--trainer.accelerator", "cpu", "--trainer.max_epochs", "1"])
    messages = capsys.readouterr().err
    assert "Ctrl-C: stopping…" in messages
    assert ("Ctrl-C again" in messages, "--ckpt_path last" in messages) == (is_saved, is_saved)


def test_an_evaluation_leaves_a_users_handler_in_place(handlers):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    result = treadle.Trainer(logger=False, accelerator="cpu").test(Interrupted())
    assert (heard, len(result)) == ([True], 4)


def test_fit_works_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(fit(Signalling())))
    thread.start()
    thread.join()
    assert results[0].global_step == torch.load("checkpoints/last.ckpt")["global_step"] == 4
