"""A resume with another number of ranks goes on within the epoch."""

import os
import random
import warnings

import pytest
import torch
from distributed.ranks import on_ranks
from distributed.toys import Net, assert_same, by_hand, make_trainer, samples
from distributed.whole_loaders import LOADERS, NUMBERS, SIZE
from torch.utils.data import DataLoader

import treadle
from treadle.callbacks import LambdaCallback, ModelCheckpoint

OWN_DATA = {"own subset", "own tensors", "own list", "own stream", "own hf table", "own hf stream"}
# One process has drawn these in an order that the ranks' shards do not add up to.
RESTARTED_AFTER_ONE = {"pads and slices", "own subset sampler", "torchdata distributed"}


class Counts(Net):
    """It trains on the samples that a batch's numbers stand for, and counts them in every way."""

    def __init__(self):
        from torchmetrics import CatMetric, MaxMetric, SumMetric

        super().__init__(momentum=0.9)
        self.sum, self.max, self.cat = SumMetric(), MaxMetric(), CatMetric()
        self.epochs = []

    def loss(self, numbers):
        return super().loss(samples(SIZE)[numbers])

    def training_step(self, batch, batch_idx):
        for metric in (self.sum, self.max, self.cat):
            metric.update(batch.float())
        values = {"mean": batch.double().mean(), "sum": self.sum, "max": self.max}
        self.log_dict(values, on_step=False, on_epoch=True)
        return {"loss": self.loss(batch), "values": batch, "batch_idx": torch.full_like(batch, batch_idx)}

    def training_epoch_end(self, result):
        self.epochs.append(result.cat("values").tolist())
        self.batch_indices = result.cat("batch_idx")
        self.log("listed", float(len(self.cat.compute())))
        self.cat.reset()

    def validation_step(self, batch):
        self.log("count", float(len(batch)), reduce_fx="sum")
        return batch


def fit(folder, data, stop=None, alone=False, val=None, hook="on_train_batch_end", cls=Counts, **options):
    """Go on with the run in `folder`, and stop after `stop` calls of `hook`. It returns the warnings too."""
    calls = []

    def count(trainer, *arguments):
        calls.append(None)
        if len(calls) == stop:
            trainer.terminate()

    callbacks = [ModelCheckpoint(folder), LambdaCallback(**{hook: count})]
    options |= {"enable_checkpointing": True, "callbacks": callbacks} | ({"devices": 1} if alone else {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = make_trainer(**options).fit(model := cls(), data, val, ckpt_path="last")
    return model, run, [str(one.message) for one in caught if one.category is treadle.TreadleWarning]


def leg(name, folder, batch_size, stop, size, **options):
    """One stretch of a run, on all ranks or on rank 0 alone."""
    if size > 1:
        return fit(folder, LOADERS[name](batch_size), stop, **options)
    found = None
    if os.environ["RANK"] == "0":
        found = fit(folder, LOADERS[name](batch_size, 0, 1), stop, alone=True, **options)
    torch.distributed.barrier()
    return found


def problem(name, found, may_restart):
    """What is wrong with a finished run of two epochs, if anything."""
    model, run, warned = found
    first, second = model.epochs
    if sorted(second) != NUMBERS:
        return second
    if may_restart:
        return (
            None
            if set(first) == set(NUMBERS) and any("twice" in text for text in warned)
            else (first, warned)
        )
    expected = {"mean": pytest.approx(20), "sum": 820, "max": 40, "listed": SIZE}
    is_in_order = first == NUMBERS if name.startswith("ordered") else sorted(first) == NUMBERS
    return None if is_in_order and run.history[0] == expected and not warned else (first, run.history, warned)


@pytest.mark.slow
@pytest.mark.parametrize("starts_alone", [True, False])
@on_ranks(2, 3)
def test_every_loader_goes_on_with_the_unused_samples(size, starts_alone):
    wrong = {}
    for name in sorted(LOADERS.keys() - {"unseeded"}):
        first, second = (1, size) if starts_alone else (size, 1)
        leg(name, name, 3, 2, first, max_epochs=2)
        found = leg(name, name, 3, None, second, max_epochs=2)
        may_restart = name in OWN_DATA or (starts_alone and name in RESTARTED_AFTER_ONE)
        if found and (what := problem(name, found, may_restart)):
            wrong[name] = what
    assert not wrong, wrong


@pytest.mark.slow
@on_ranks(3)
def test_a_stop_on_the_same_ranks_is_exact_for_every_loader(size):
    def reseed():
        random.seed(0)
        torch.manual_seed(0)

    wrong = {}
    for name in sorted(LOADERS.keys() - {"unseeded"}):
        reseed()
        expected, *_ = leg(name, f"{name} unbroken", 2, None, size, max_epochs=2)
        reseed()
        for stop in (2, 3):
            leg(name, name, 2, stop, size, max_epochs=2)
        model, _, warned = leg(name, name, 2, None, size, max_epochs=2)
        if model.epochs != expected.epochs[-len(model.epochs) :] or warned:
            wrong[name] = model.epochs, expected.epochs, warned
    assert not wrong, wrong


CHANGES = (
    "ordered",
    "shuffled in workers",
    "seed plus rank",
    "buckets",
    "distributed",
    "shuffled stream",
    "torchdata",
    "shuffled subclass",
)


def stretch(size, batch_size, stop, is_alone=False):
    """One stretch of each of the runs in `test_several_changes_in_one_epoch`."""
    wrong = {}
    for name in CHANGES:
        found = leg(name, name, batch_size, stop, 1 if is_alone else size, max_epochs=2)
        if stop is None and found and (what := problem(name, found, False)):
            wrong[name] = what
    assert not wrong, wrong


@pytest.mark.slow
def test_several_changes_in_one_epoch():
    for size, batch_size, stop, is_alone in [
        (2, 6, 1, True),
        (2, 3, 1, False),
        (2, 3, 1, False),
        (3, 2, 2, False),
        (3, 1, 3, True),
        (2, 3, None, False),
    ]:
        on_ranks(size)(stretch)(size=size, batch_size=batch_size, stop=stop, is_alone=is_alone)


@on_ranks(2, 3)
def test_an_open_accumulation_window_makes_the_update_of_one_process(size):
    for first, second in ((1, size), (size, 1)):
        leg("shuffled", f"from {first}", 3, 3, first, accumulate_grad_batches=2)
        if found := leg("shuffled", f"from {first}", 3, None, second, accumulate_grad_batches=2):
            model = found[0]
            numbers, windows = torch.tensor(model.epochs[0]), model.batch_indices // 2
            assert_same(model, by_hand(Counts(), [numbers[windows == at] for at in windows.unique()]))


@on_ranks(2)
def test_a_validation_and_combined_loaders_go_on_too(size):
    class Pair(Counts):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    options = {"val": DataLoader(NUMBERS, 4), "hook": "on_validation_batch_end", "keep_outputs": True}
    for first, second in ((1, size), (size, 1)):
        leg("ordered", f"from {first}", 8, 2, first, **options)
        if found := leg("ordered", f"from {first}", 8, None, second, **options):
            assert found[1].metrics["count"] == SIZE
            assert found[1].last_validation.cat().tolist() == found[0].epochs[0] == NUMBERS

        for ranks, stop in ((first, 3), (second, None)):
            if ranks > 1 or os.environ["RANK"] == "0":
                data = [DataLoader(NUMBERS, 3, shuffle=True), DataLoader(range(10), 2, shuffle=True)]
                model, _, warned = fit(f"pair {first}", data, stop, alone=ranks == 1, cls=Pair)
                assert stop or (sorted(model.epochs[0]), warned) == (NUMBERS, [])
            torch.distributed.barrier()
