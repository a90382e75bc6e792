"""A precision setting changes the types of the model's real numbers, and spoils nothing else."""

from collections import defaultdict

import pytest
import torch
from torchmetrics import MeanMetric, MeanSquaredError
from toys import Net, assert_equal, loader, net, trainer

import treadle


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "16-true"])
def test_complex_weights_keep_their_imaginary_part(precision):
    model = Net()
    model.register_buffer("phase", torch.tensor([1 + 2j]))
    model.filter = torch.nn.Parameter(torch.tensor([3 - 4j]))
    trainer(precision=precision).fit(model, loader())
    assert (model.phase.item(), model.filter.item()) == (1 + 2j, 3 - 4j)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_buffer_keeps_the_type_that_it_was_given(precision):
    model = Net()
    model.register_buffer("table", torch.tensor([1 + 1e-12], dtype=torch.float64))
    trainer(precision=precision).fit(model, loader())
    assert model.table.item() == 1 + 1e-12


def test_a_batch_keeps_its_container_and_its_integers():
    seen = []
    batch = defaultdict(list, ids=torch.tensor([257, 1001]), x=torch.ones(2))
    trainer(precision="bf16-true").validate(net(validation_step=lambda _, b: seen.append(b)), [batch])
    assert (seen[0]["ids"].tolist(), seen[0]["x"].dtype) == ([257, 1001], torch.bfloat16)
    assert seen[0]["absent"] == []


def test_logged_16_bit_values_are_summed_past_256():
    def validation_step(self, batch):
        self.log("count", batch.sum(), reduce_fx="sum")
        self.log("mean", batch.sum())

    data = [torch.ones(1)] * 300
    result = trainer(precision="bf16-true").validate(net(validation_step=validation_step), data)
    assert dict(result.metrics) == {"count": 300, "mean": 1}


@pytest.mark.parametrize("made_in", ["__init__", "configure_model"])
def test_a_torchmetrics_object_is_summed_past_256(made_in):
    class Scored(treadle.Module):
        def __init__(self):
            super().__init__()
            if made_in == "__init__":
                self.configure_model()

        def configure_model(self):
            if not hasattr(self, "error"):
                self.error, self.mean = MeanSquaredError(), MeanMetric()

        def validation_step(self, batch):
            self.error.update(batch, torch.zeros_like(batch))
            self.mean.update(batch)
            self.log_dict({"error": self.error, "mean": self.mean})

    data = [torch.ones(1)] * 300 + [torch.zeros(1)] * 100
    assert dict(trainer(precision="bf16-true").validate(Scored(), data).metrics) == {
        "error": 0.75,
        "mean": 0.75,
    }


def test_python_numbers_beyond_float32_are_logged_as_they_are():
    model = net(validation_step=lambda self, batch: self.log_dict({"tiny": 1e-100, "huge": 1e100}))
    fitter = trainer()
    metrics = fitter.validate(model, loader(4)).metrics
    assert dict(metrics) == {"tiny": 1e-100, "huge": 1e100}
    assert fitter.callback_metrics["tiny"].item() == 1e-100


@pytest.mark.parametrize("is_manual", [False, True])
@pytest.mark.cpu_only
def test_clipped_fp16_gradients_are_unscaled_once(is_manual):
    def manual_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()

    expected = Net()
    optimizer, scaler = expected.configure_optimizers(), torch.amp.GradScaler("cpu")
    for batch in loader(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = expected.loss(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()

    model = net(training_step=manual_step, automatic_optimization=False) if is_manual else Net()
    trainer(precision="16-mixed", gradient_clip_val=None if is_manual else 0.5).fit(model, loader(40))
    assert_equal(model, expected)
