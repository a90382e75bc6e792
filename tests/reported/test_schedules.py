"""Rates, updates and stops come when a plain loop would have them."""

import pytest
import torch
from torch.optim import lr_scheduler
from toys import Net, assert_close, assert_equal, batches, by_hand, listener, loader, net, trainer

from treadle.callbacks import EarlyStopping, GradientAccumulationScheduler


def scheduled(make_scheduler, **config):
    """A module with this scheduler, which notes the rate of each of its updates in `.rates`."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": make_scheduler(self, optimizer), **config}]

    return net(
        rates=[],
        configure_optimizers=configure_optimizers,
        on_before_optimizer_step=lambda self, optimizer: self.rates.append(optimizer.param_groups[0]["lr"]),
        validation_step=lambda self, batch: self.log("val", 1.0),
    )


def scoring(scores):
    return net(validation_step=lambda self, batch: self.log("val", float(scores[self.current_epoch])))


def test_an_epoch_scheduler_steps_in_epochs_without_validation():
    model = scheduled(lambda _, optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5))
    trainer(max_epochs=5, check_val_every_n_epoch=4).fit(model, loader(4), loader(4))
    assert model.rates == [0.1 * 0.5**epoch for epoch in range(5)]


def test_a_plateau_scheduler_waits_for_a_validation_every_second_epoch():
    model = scheduled(lambda _, o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0), monitor="val")
    trainer(max_epochs=7, check_val_every_n_epoch=2).fit(model, loader(4), loader(4))
    assert model.rates == [0.1, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025]


@pytest.mark.parametrize("stop_at", [1, 3, 7])
def test_a_warm_up_starts_low_and_hands_over_to_restarts_across_a_resume(stop_at):
    def warm_restarts(_, optimizer):
        parts = lr_scheduler.LinearLR(optimizer, 0.01), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)
        return lr_scheduler.SequentialLR(optimizer, list(parts), [3])

    optimizer, expected = Net().configure_optimizers(), []
    scheduler = warm_restarts(None, optimizer)
    for _ in range(10):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()

    first, second = (scheduled(warm_restarts, interval="step") for _ in range(2))
    stopped = trainer(max_epochs=2, max_steps=stop_at)
    stopped.fit(first, loader())
    stopped.save_checkpoint("stop.ckpt")
    trainer(max_epochs=2).fit(second, loader(), ckpt_path="stop.ckpt")
    assert first.rates + second.rates == expected


def test_the_estimated_steps_follow_an_accumulation_schedule():
    def decay(module, optimizer):
        return lr_scheduler.LinearLR(optimizer, 1.0, 0.0, module.trainer.estimated_stepping_batches)

    model = scheduled(decay, interval="step")
    trainer(max_epochs=3, callbacks=[GradientAccumulationScheduler({1: 2, 2: 5})]).fit(model, loader())
    updates = 5 + 3 + 1
    assert model.rates == pytest.approx([0.1 * (1 - step / updates) for step in range(updates)])


def test_a_validation_within_an_accumulation_window_leaves_it_open():
    model = Net()
    trainer(accumulate_grad_batches=3, val_check_interval=2).fit(model, loader(24), loader(4))
    assert_close(model, by_hand(Net(), loader(24, batch_size=12)))


def test_a_stream_accumulates_in_its_second_epoch_as_in_its_first():
    class Stream:
        def __iter__(self):
            return iter(loader(20))

    model = Net()
    assert trainer(max_epochs=2, accumulate_grad_batches=2).fit(model, Stream()).global_step == 6
    assert_close(model, by_hand(Net(), batches(8, 8, 4), epochs=2))


def test_the_gradients_can_still_be_read_at_a_batchs_end():
    model, expected, seen = Net(), Net(), []
    reader = listener(on_train_batch_end=lambda *_: seen.append(model.layers[0].weight.grad.clone()))
    trainer(callbacks=[reader]).fit(model, loader(4))
    by_hand(expected, loader(4))
    torch.testing.assert_close(seen, [expected.layers[0].weight.grad])


def test_toggling_leaves_frozen_parameters_frozen_and_shared_ones_trained():
    def configure_optimizers(self):
        first, last = self.layers[0], self.layers[3]
        groups = [*first.parameters(), last.bias], last.parameters()
        return [torch.optim.SGD(group, lr=0.1) for group in groups]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    members = {"configure_optimizers": configure_optimizers, "training_step": training_step}
    model, expected = (net(automatic_optimization=False, **members) for _ in range(2))
    for one in (model, expected):
        one.layers[0].weight.requires_grad = False
    trainer().fit(model, loader())
    for batch in loader():
        for optimizer in expected.configure_optimizers():
            by_hand(expected, [batch], optimizer)
    assert_equal(model, expected)
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, True, True, True]


@pytest.mark.parametrize("minimum", [{"min_epochs": 5}, {"min_steps": 5}], ids=str)
@pytest.mark.parametrize(
    ("scores", "epochs"),
    [([5, 6, 6, 4, 3, 2, 1, 1, 1, 1], 9), ([5, 6, 6, 6, 6, 6, 6, 6, 6, 6], 5)],
    ids=["recovers", "does not"],
)
def test_patience_that_ran_out_before_the_minimum_counts_only_if_it_still_has(minimum, scores, epochs):
    fitter = trainer(max_epochs=10, callbacks=[EarlyStopping("val", patience=2)], **minimum)
    assert len(fitter.fit(scoring(scores), loader(4), loader(4)).history) == epochs


@pytest.mark.parametrize("stop_at", [12, 15])
def test_a_stop_that_waits_for_min_steps_comes_at_that_step_also_after_a_resume(stop_at):
    def fitter(**options):
        return trainer(max_epochs=9, min_steps=17, callbacks=[EarlyStopping("val", patience=1)], **options)

    stopped = fitter(max_steps=stop_at)
    stopped.fit(scoring([1] * 9), loader(), loader(4))
    stopped.save_checkpoint("stop.ckpt")
    assert fitter().fit(scoring([1] * 9), loader(), loader(4), ckpt_path="stop.ckpt").global_step == 17


def test_a_stop_that_waits_for_the_minimum_adds_no_validation():
    counter = listener()
    callbacks = [EarlyStopping("val", patience=1), counter]
    run = trainer(max_epochs=9, min_epochs=4, callbacks=callbacks).fit(scoring([1] * 9), loader(), loader(4))
    assert (counter.heard.count("on_validation_start"), run.global_step) == (4, 20)
