import math
import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from toys import Net, Points, batches, listener, loader, net, trainer

import treadle


def epoch_value(values, sizes=None, **options):
    model = net(validation_step=lambda self, batch, index: self.log("x", values[index], **options))
    data = [torch.ones(size) for size in sizes or [1] * len(values)]
    return trainer().validate(model, data, verbose=False).metrics["x"]


def training(log, data, members=None, **options):
    def step(self, batch, batch_idx):
        log(self, batch, batch_idx)
        return self.layers[3].bias.sum()

    logger = Points()
    run = trainer(logger=logger, **options).fit(net(training_step=step, **members or {}), data)
    return run, logger


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(1, 9)), min_size=1, max_size=9))
def test_each_reduction(pairs):
    values, sizes = map(list, zip(*pairs, strict=True))
    expected = {
        "mean": np.average(values, weights=sizes),
        "sum": sum(values),
        "min": min(values),
        torch.max: max(values),
        "last": values[-1],
        torch.median: sorted(values)[(len(values) - 1) // 2],
    }
    assert {how: epoch_value(values, sizes, reduce_fx=how) for how in expected} == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sums_are_exact(dtype):
    large = 2**24 if dtype is torch.float32 else 2**60
    assert (
        epoch_value([torch.tensor(value, dtype=dtype) for value in [large] + [1] * 300], reduce_fx="sum")
        == large + 300
    )


def test_nan_is_not_lost_in_a_minimum():
    assert math.isnan(epoch_value([1.0, math.nan, 0.0], reduce_fx="min"))


def test_the_mean_is_per_sample_when_time_comes_first():
    def collate(labels):
        return {"tokens": torch.zeros(7, len(labels)), "y": torch.tensor(labels)}

    model = net(validation_step=lambda self, batch: self.log("y", batch["y"].mean()))
    assert trainer().validate(model, DataLoader([0.0] * 9 + [1.0], 9, collate_fn=collate)).metrics["y"] == 0.1


def test_an_unknown_batch_size_warns_unless_log_is_told():
    data = [["a", "b", "c"], ["d"]]
    guessing = net(validation_step=lambda self, batch: self.log("n", len(batch)))
    with pytest.warns(treadle.TreadleWarning, match="batch_size="):
        assert trainer().validate(guessing, data).metrics["n"] == 2
    told = net(validation_step=lambda self, batch: self.log("n", len(batch), batch_size=len(batch)))
    with warnings.catch_warnings(action="error"):
        result = trainer().validate(told, data)
    assert (result.metrics["n"], [step.batch_size for step in result]) == (2.5, [3, 1])


def test_points_come_every_n_steps_across_epochs_and_at_the_end():
    def log(self, batch, batch_idx):
        self.log("latest", self.global_step)
        self.log("window", self.global_step, window=True)
        self.log("hidden", 1, logger=False, prog_bar=True)

    run, logger = training(log, batches(1, 1, 1), max_epochs=3, log_every_n_steps=4)
    assert logger.of("latest") == [(4, 3), (8, 7), (9, 8)]
    assert logger.of("window") == [(4, 1.5), (8, 5.5), (9, 8)]
    assert logger.of("epoch") == [(4, 1), (8, 2), (9, 2)]
    assert (logger.of("hidden"), run.metrics["hidden"]) == ([], 1)


def test_a_point_is_reduced_over_its_steps_accumulated_batches():
    log = lambda self, batch, index: self.log("x", index, on_epoch=True)  # noqa: E731
    run, logger = training(log, batches(3, 1, 1, 1), accumulate_grad_batches=2, log_every_n_steps=1)
    assert (logger.of("x_step"), logger.of("x_epoch")) == ([(1, 0.25), (2, 2.5)], [(2, 1.0)])
    assert run.metrics == {"x_step": 2.5, "x_epoch": 1.0, "x": 1.0}


def test_a_batchs_splits_make_one_value():
    def log(self, batch, batch_idx):
        self.log("mean", batch[0, 0], on_epoch=True)
        self.log("most", batch[0, 0], on_epoch=True, tbptt_reduce_fx="max")
        assert self.trainer.callback_metrics.get("mean_step", 1.6) == 1.6  # Never half a batch's.

    data = [torch.arange(5.0).view(1, 5), torch.full((3, 1), 8.0)]
    run, logger = training(log, data, {"truncated_bptt_steps": 2}, log_every_n_steps=1)
    assert (logger.of("mean_step"), logger.of("most_step")) == ([(1, 1.6), (2, 8)], [(1, 4), (2, 8)])
    assert (run.metrics["mean"], run.metrics["most"]) == ((1.6 * 5 + 24) / 8, 7)


def test_batches_of_unequal_length_are_weighted_by_their_time_steps():
    def step(self, batch, hiddens):
        self.log("x", batch.mean(), on_epoch=True)
        self.log("window", batch.mean(), window=True)
        return {"loss": self.layers[3].bias.sum(), "x": batch.mean(), "hiddens": None}

    def mean(parts):
        return pytest.approx(torch.cat([part.flatten() for part in parts]).mean().item())

    data, logger = [torch.rand(shape) for shape in [(1, 7), (3, 2), (2, 5), (2, 1)]], Points()
    fitter = trainer(logger=logger, accumulate_grad_batches=2, log_every_n_steps=2)
    run = fitter.fit(net(training_step=step, truncated_bptt_steps=2), data)
    assert run.metrics["x_epoch"] == mean(data) == run.last_epoch.mean("x")
    assert (logger.of("x_step"), logger.of("window")) == ([(2, mean(data[2:]))], [(2, mean(data))])


def test_a_count_of_tokens_that_happens_to_be_the_batchs_size_is_still_a_count():
    def step(self, batch, hiddens):
        self.log("x", batch[batch > 0].mean(), batch_size=int((batch > 0).sum()))

    data = [torch.ones(2, 2), torch.tensor([[4.0, 0], [4, 0]])]
    assert trainer().validate(net(validation_step=step, truncated_bptt_steps=2), data).metrics["x"] == 2


def test_callback_metrics_holds_the_latest_values_as_tensors():
    seen = []
    heard = listener(on_train_batch_end=lambda trainer, *_: seen.append(trainer.callback_metrics["x"].item()))
    training(lambda self, batch, index: self.log("x", index / 3), batches(1, 1, 1), callbacks=[heard])
    assert seen == [0, 1 / 3, 2 / 3]


def test_a_callback_logs_too():
    class Counter(treadle.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.log("samples", len(batch[0]), reduce_fx="sum")

    assert trainer(callbacks=[Counter()]).validate(Net(), loader(10)).metrics["samples"] == 10


def test_several_loaders_are_named_by_index_or_key():
    def step(self, batch):
        self.log("size", len(batch[0]))
        self.log("all", len(batch[0]), reduce_fx="sum", add_dataloader_idx=False)

    model = net(validation_step=step)
    listed = trainer().validate(model, [loader(4, 2), loader(6, 3)]).metrics
    assert listed == {"size/dataloader_idx_0": 2, "size/dataloader_idx_1": 3, "all": 10}
    assert trainer().validate(model, {"a": loader(4, 2), "b": loader(6, 3)}).metrics == {
        "size/a": 2,
        "size/b": 3,
        "all": 10,
    }


def test_a_torchmetrics_object_sees_no_sanity_batch_and_is_reset_each_epoch():
    def step(self, batch):
        self.count.update(len(batch[0]))
        self.unlogged.update(len(batch[0]))
        self.errors.update(batch[1] * 0, batch[1])
        self.log("count", self.count)
        self.log_dict(self.errors)

    model = net(validation_step=step)
    model.count, model.unlogged = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    model.errors = torchmetrics.MetricCollection({"mae": torchmetrics.MeanAbsoluteError()}, prefix="val/")
    run = trainer(max_epochs=2, num_sanity_val_steps=2).fit(model, loader(), loader(10))
    error = pytest.approx(loader(10).dataset.tensors[1].abs().mean().item())
    assert run.history == ({"count": 10, "val/mae": error},) * 2
    assert model.unlogged.compute() == 20


def test_a_torchmetrics_object_per_step_and_per_epoch():
    def step(self, batch, batch_idx):
        self.most(float(2 - batch_idx))
        self.log("most", self.most, on_epoch=True)
        return self.loss(batch)

    model, logger = net(training_step=step), Points()
    model.most = torchmetrics.MaxMetric()
    trainer(logger=logger, log_every_n_steps=1).fit(model, loader(12))
    assert (logger.of("most_step"), logger.of("most_epoch")) == ([(1, 2), (2, 1), (3, 0)], [(3, 2)])


def test_a_repeated_warning_shows_once_then_every_thousandth_time():
    model = net(validation_step=lambda self, batch: warnings.warn(f"odd batch {batch}", stacklevel=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        trainer().validate(model, range(2500))
    assert [str(w.message) for w in caught] == [
        "odd batch 0",
        "odd batch 999 (seen 1000 times)",
        "odd batch 1999 (seen 2000 times)",
    ]


def test_a_nan_loss_gets_a_warning_that_names_the_step():
    model = net(training_step=lambda self, batch, index: self.loss(batch) * (math.nan if index == 3 else 1))
    with pytest.warns(treadle.TreadleWarning, match="nan at global step 3"):
        trainer().fit(model, loader())


def test_what_was_logged_before_an_exception_is_written():
    logger = Points()

    def step(self, batch, batch_idx):
        self.log("x", batch_idx)
        return self.loss(batch) if batch_idx < 2 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        trainer(logger=logger).fit(net(training_step=step), loader())
    assert logger.of("x") == [(2, 1)]  # Not the failed batch's, which another fit runs again.


def test_a_monitored_values_stamp_is_its_version():
    seen = []

    def log(self, batch, batch_idx):
        self.log("index", batch_idx)
        seen.append(self.trainer.monitor("index"))

    training(log, [torch.ones(1)] * 2, max_epochs=1)
    assert seen[0].stamp == seen[0].version < seen[1].stamp


def test_a_users_reduction_goes_on_after_a_resume(tmp_path):
    path = tmp_path / "middle.ckpt"

    def log(self, batch, batch_idx):
        self.log("median", batch_idx, on_step=False, on_epoch=True, reduce_fx=torch.median)

    def save(self, outputs, batch, batch_idx):
        if batch_idx == 4:
            self.trainer.save_checkpoint(path)

    def step(self, batch, batch_idx):
        raise AssertionError("No batch is left, so the function is never given again.")

    data = [torch.ones(1)] * 5
    run, _ = training(log, data, {"on_train_batch_end": save}, max_epochs=1)
    resumed = trainer(max_epochs=1).fit(net(training_step=step), data, ckpt_path=path)
    assert resumed.metrics["median"] == run.metrics["median"] == 2
