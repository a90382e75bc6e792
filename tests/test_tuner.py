import math
import os
import random
import threading

import numpy as np
import pytest
import torch
from callback_toys import Line, Manual, assert_same, batches, make_trainer
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import LearningRateSweep, Tuner
from treadle.callbacks import ModelCheckpoint


class WarmsUp(Line):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.0
        optimizer.step(optimizer_closure)


class Scheduled(Line):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=5, cycle_momentum=False)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize(
    ("module", "accumulate"), [(Line, 1), (Line, 2), (WarmsUp, 1), (Scheduled, 1), (Manual, 1)]
)
def test_the_curve_is_that_of_a_hand_written_sweep(module, accumulate):
    model, data, rates, raw = Line(), batches(), np.geomspace(1e-4, 0.1, 20), []
    optimizer = model.configure_optimizers()
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = sum(model.loss(data[(accumulate * step + i) % 4]) for i in range(accumulate)) / accumulate
        loss.backward()
        optimizer.step()
        raw.append(loss.item())
    tuner = Tuner(make_trainer(accumulate_grad_batches=accumulate))
    sweep = tuner.lr_find(module(), data, min_lr=1e-4, max_lr=0.1, num_training=20)
    assert (sweep.lrs, sweep.losses) == (pytest.approx(rates), pytest.approx(raw, rel=1e-5))


class Awkward(Line):
    """What `copy.deepcopy` refuses, or copies wrongly."""

    def __init__(self):
        super().__init__(net=lambda: nn.utils.weight_norm(nn.Linear(3, 1)))
        self.lock, self.numbers = threading.Lock(), (number for number in range(3))
        self.kept = [self.net(torch.ones(3))]
        self.call = lambda x: self.net(x)

    def loss(self, batch):
        return nn.functional.mse_loss(self.call(batch[0]), batch[1])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_cannot_be_deep_copied_is_swept_and_left_as_it_was():
    twin, data, raw = Awkward(), batches(), []
    optimizer = twin.configure_optimizers()
    for step, rate in enumerate(np.geomspace(1e-4, 0.1, 20)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss := twin.loss(data[step % 4])).backward()
        optimizer.step()
        raw.append(loss.item())
    sweep = Tuner(make_trainer()).lr_find(model := Awkward(), data, min_lr=1e-4, max_lr=0.1, num_training=20)
    assert sweep.losses == pytest.approx(raw, rel=1e-5)
    assert_same(model.state_dict(), Awkward().state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_suggestion_is_set_and_trains_well():
    class Tuned(Line):
        def __init__(self, lr):
            super().__init__(lr)
            self.save_hyperparameters()

    trainer, model = make_trainer(max_epochs=25), Tuned(1e-7)
    sweep = Tuner(trainer).lr_find(model, batches(size=64), max_lr=100)
    assert len(sweep.lrs) < 100, "the sweep goes on after the loss has diverged"
    assert model.lr == model.hparams.lr == sweep.suggestion()
    assert trainer.fit(model, batches(), batches(1)).metrics["val"] < 0.01


def test_the_suggestion_reaches_a_fit_that_goes_on():
    trainer, model = make_trainer(max_epochs=1), Line(1e-7)
    trainer.fit(model, batches())
    sweep = Tuner(trainer).lr_find(model, batches(size=64))
    assert trainer.optimizers[0].param_groups[0]["lr"] == sweep.suggestion()


def test_a_fit_after_the_sweep_equals_one_without():
    class Noisy(Line):
        def training_step(self, batch):
            self.logger.experiment.add_scalar("seen", 1)
            return self.loss(batch) * random.random() * np.random.rand()

        def configure_callbacks(self):
            return ModelCheckpoint()

    def fit(sweep):
        random.seed(0), np.random.seed(0)
        model = Noisy(net=lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)))
        samples = list(zip(*batches(1, 32)[0], strict=True))
        loader = DataLoader(samples, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        trainer = treadle.Trainer(accelerator="cpu", max_epochs=2, enable_progress_bar=False)
        if sweep:
            Tuner(trainer).lr_find(model, loader, num_training=30, update_attr=False)
            assert (os.listdir(), trainer.global_step) == ([], 0)
        trainer.fit(model, loader)
        return model.state_dict()

    assert_same(fit(sweep=True), fit(sweep=False))


def test_a_negative_loss_is_not_taken_for_divergence():
    class Negative(Line):
        def loss(self, batch):
            return super().loss(batch) - 100

    assert len(Tuner(make_trainer()).lr_find(Negative(), batches(), max_lr=0.1, num_training=30).lrs) == 30


def test_the_suggestion_is_the_steepest_fall_and_is_drawn():
    rates = tuple(np.geomspace(1e-6, 1, 61))
    sweep = LearningRateSweep(
        rates, (*(-math.tanh(math.log10(rate) + 2) for rate in rates[:-2]), math.nan, 0)
    )
    assert sweep.suggestion() == sweep.suggestion(skip_end=0) == pytest.approx(1e-2)
    assert sweep.results["loss"][40] == pytest.approx(0, abs=1e-6), "the smoothing has shifted the curve"
    axes = Figure().subplots()
    assert sweep.plot(suggest=True, ax=axes) is axes.figure
    assert (axes.get_xscale(), axes.lines[1].get_xdata()[0]) == ("log", sweep.suggestion())


def test_without_a_suggestion_the_rate_stays():
    with pytest.warns(UserWarning, match="no suggestion"):
        assert Tuner(make_trainer()).lr_find(model := Line(), batches(), num_training=5).suggestion() is None
    assert model.lr == 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attr_name": "rate"}, "named rate"),
        ({"mode": "log"}, "mode="),
        ({"min_lr": 2}, "min_lr <"),
        ({"method": "test"}, "only trains"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        Tuner(make_trainer()).lr_find(Line(), batches(), **arguments)
