"""Schedule-free optimizers are in train mode for updates, and in eval mode for validation and files."""

from functools import partial

import pytest
import schedulefree
import torch
from toys import Net, assert_equal, batches, listener, trainer, weights

DATA = batches(*[2] * 5)
OPTIMIZERS = {
    "adamw": partial(schedulefree.AdamWScheduleFree, lr=0.05),
    "reference": partial(schedulefree.AdamWScheduleFreeReference, lr=0.05),
    "wrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.1)),
}


class Model(Net):
    def __init__(self, name="adamw"):
        super().__init__()
        self.make = OPTIMIZERS[name]

    def configure_optimizers(self):
        self.optimizer = self.make(self.parameters())
        return self.optimizer


class Switching(Model):
    """It was written for a trainer that does not switch modes."""

    def on_train_start(self):
        self.optimizer.train()

    def on_validation_start(self):
        self.optimizer.eval()

    def on_validation_end(self):
        self.optimizer.train()

    def on_save_checkpoint(self, checkpoint):
        self.optimizer.eval()

    def on_train_end(self):
        self.optimizer.eval()


def by_hand(model, steps=15, validates=True):
    optimizer, losses = model.configure_optimizers(), []
    for step in range(steps):
        optimizer.train()
        optimizer.zero_grad()
        model.loss(DATA[step % 5]).backward()
        optimizer.step()
        if validates and step % 5 == 4:
            optimizer.eval()
            losses.append(model.loss(DATA[0]).item())
    optimizer.eval()
    return model, losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_a_plain_loop_that_switches_modes(name):
    model, (expected, losses) = Model(name), by_hand(Model(name))
    run = trainer(max_epochs=3, num_sanity_val_steps=1).fit(model, DATA, DATA[:1])
    assert [epoch["val"] for epoch in run.history] == losses
    assert_equal(model, expected)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("kind", [Model, Switching])
def test_a_save_holds_the_eval_weights_and_leaves_no_trace(kind, weights_only):
    def save(fitting, *_):
        fitting.save_checkpoint(f"{fitting.global_step}.ckpt", weights_only, background=True)

    model = kind()
    trainer(max_epochs=3, callbacks=[listener(on_train_batch_end=save)]).fit(model, DATA)
    assert_equal(model, by_hand(Model(), validates=False)[0])
    expected = weights(by_hand(Model(), 7, validates=False)[0])
    torch.testing.assert_close(torch.load("7.ckpt")["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("kind", [Model, Switching])
@pytest.mark.parametrize("name", ["adamw", "wrapper"])
def test_a_resume_is_exact(name, kind, hook, from_file):
    def stop(fitting, *_):
        if fitting.current_epoch == 1 and not stops:
            stops.append(fitting.terminate())

    whole, model, stops = kind(name), kind(name), []
    trainer(max_epochs=3).fit(whole, DATA, DATA[:2])
    first = trainer(max_epochs=3, callbacks=[listener(**{hook: stop})])
    first.fit(model, DATA, DATA[:2])
    if from_file:
        first.save_checkpoint("run.ckpt")
        trainer(max_epochs=3).fit(model := kind(name), DATA, DATA[:2], ckpt_path="run.ckpt")
    else:
        first.fit(model, DATA, DATA[:2])
    assert_equal(model, whole)


def test_weights_that_were_changed_after_the_stop_are_not_overwritten():
    model, fitting, seen = Model(), trainer(max_steps=3), []
    fitting.fit(model, DATA)
    model.layers[3].bias.data.add_(100)
    model.on_train_batch_start = lambda *_: seen.append(model.layers[3].bias.item())
    fitting.max_steps = 4
    fitting.fit(model, DATA)
    assert seen[0] == pytest.approx(90, abs=1)  # The training weights lie 0.9 of the way to the average.


def test_the_variant_that_takes_a_closure_evaluates_it_at_its_own_point():
    def train(model, optimizer):
        for batch in DATA * 3:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := model.loss(batch)).backward()
                return loss

            optimizer.step(closure)
        return model

    model, expected = Model(), Net()
    model.make = partial(schedulefree.AdamWScheduleFreeClosure, lr=0.05)
    trainer(max_epochs=3).fit(model, DATA)
    assert_equal(model, train(expected, model.make(expected.parameters())))
