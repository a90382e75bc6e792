"""Optimizers and schedulers that hold other objects train as in a plain loop, and resume exactly."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, Optimizer
from torch.optim import lr_scheduler as lrs
from toys import Net, assert_equal, batches, trainer

DATA = batches(*[2] * 10)


class Model(Net):
    def __init__(self, wrap, schedule, lr=0.05):
        super().__init__()
        self.wrap, self.schedule, self.lr = wrap, schedule, lr

    def configure_optimizers(self):
        inner = Adam(self.parameters(), self.lr, foreach=False)
        optimizer = self.wrap(inner) if self.wrap else inner
        return [optimizer], [{"scheduler": self.schedule(inner, self), "interval": "step"}]


def decay(optimizer, model):
    return lrs.ExponentialLR(optimizer, 0.9)


def by_hand(model):
    (optimizer,), (config,) = model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        with torch.enable_grad():
            model.loss(batch).backward()

    for batch in DATA:  # noqa: B007
        closure()
        optimizer.step(closure) if isinstance(optimizer, SAM) else optimizer.step()
        model.lr_scheduler_step(config["scheduler"], None)
    return model


def assert_trains_and_resumes(make):
    whole, resumed, stopped = make(), make(), trainer(max_steps=5)
    trainer().fit(whole, DATA)
    assert_equal(whole, by_hand(make()))
    stopped.fit(make(), DATA)
    stopped.save_checkpoint("run.ckpt")
    assert "pickle" not in str(torch.load("run.ckpt", weights_only=True))
    trainer().fit(resumed, DATA, ckpt_path="run.ckpt")
    assert_equal(resumed, whole)
    stopped.max_steps = 10
    stopped.fit(stopped.lightning_module, DATA)
    assert_equal(stopped.lightning_module, whole)


class Sharing(Optimizer):
    """It shares the inner optimizer's containers, and inherits all that it can."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups, self.state = inner.param_groups, inner.state

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


class PassingOn(Sharing):
    def state_dict(self):
        return self.inner.state_dict()


class LARC:
    def __init__(self, inner):
        self.inner, self.trust = inner, 0.5

    param_groups = property(lambda self: self.inner.param_groups)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.trust * parameter.detach().norm() / parameter.grad.norm()
        self.inner.step()


class Lookahead(PassingOn):
    """Its slow weights and its count are in no `state_dict`."""

    def __init__(self, inner, k=3):
        super().__init__(inner)
        self.k, self.count, self.state = k, 0, defaultdict(dict)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["slow"] = parameter.detach().clone()

    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        if self.count % self.k == 0:
            for parameter in self.param_groups[0]["params"]:
                parameter.data.copy_(self.state[parameter]["slow"].lerp_(parameter.data, 0.5))

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class LookaheadById(Lookahead):
    def state_dict(self):
        slow = {id(parameter): state for parameter, state in self.state.items()}
        return {"fast": self.inner.state_dict(), "slow": slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["fast"])
        self.state = defaultdict(dict, state["slow"])


class SAM(Optimizer):
    """Its `state_dict` lacks the moments. It moves the weights through `.data` before the closure."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {"rho": 0.05})
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for parameter in group["params"]:
            self.state[parameter]["before"] = parameter.clone()
            parameter.data.add_(parameter.grad, alpha=group["rho"])
        closure()
        for parameter in group["params"]:
            parameter.data.copy_(self.state[parameter]["before"])
        self.inner.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [Sharing, PassingOn, LARC, Lookahead, LookaheadById, SAM])
def test_an_optimizer_that_wraps_another(wrap):
    assert_trains_and_resumes(partial(Model, wrap, decay))


@pytest.mark.parametrize("wrap", [Lookahead, LookaheadById])
def test_a_wrappers_settings_can_change(wrap):
    first, second = trainer(max_steps=5), trainer(max_steps=6)
    first.fit(Model(wrap, decay), DATA)
    first.save_checkpoint("run.ckpt")
    second.fit(Model(partial(wrap, k=2), decay, lr=0.01), DATA, ckpt_path="run.ckpt")
    (optimizer,) = second.optimizers
    assert (optimizer.k, optimizer.count) == (2, 6)
    assert optimizer.inner.param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**6)


class Relay(lrs.LRScheduler):
    """It steps one of its members, and keeps the present one under a second name."""

    def __init__(self, optimizer, model):
        self.present, self.model, self.floor = lrs.ExponentialLR(optimizer, 0.9), model, lambda: 0.0
        self.members = {"first": self.present, "second": lrs.StepLR(optimizer, 3, 0.5)}
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch == 4:
            self.present = self.members["second"]
        if self.last_epoch:
            self.present.step()


class Late(lrs.LRScheduler):
    """It makes its second scheduler when the warm-up ends."""

    after = None

    def __init__(self, optimizer, model):
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch == 3:
            self.after = lrs.CosineAnnealingLR(self.optimizer, 9)
        elif self.after:
            self.after.step()


@dataclass
class Jitter:
    scale: float = 1.0
    random: object = field(default_factory=lambda: random.Random(0))


class Wandering:
    def __init__(self, model):
        self.model, self.jitter, self.generator = model, Jitter(), torch.Generator().manual_seed(0)

    def __call__(self, step):
        self.jitter.scale *= 0.8 + 0.1 * self.jitter.random.random()
        return self.jitter.scale * torch.rand((), generator=self.generator).item()


class Plain:
    """No base class, and a state that holds the optimizer and its group."""

    def __init__(self, optimizer, model):
        self.optimizer, self.steps, self.group = optimizer, 0, optimizer.param_groups[0]

    def step(self):
        self.steps += 1
        self.group["lr"] = 0.05 / self.steps

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


SCHEDULES = {
    "relay": Relay,
    "late": Late,
    "plain": Plain,
    "callable object": lambda o, model: lrs.LambdaLR(o, Wandering(model)),
    "in a sequence": lambda o, model: lrs.SequentialLR(
        o, [lrs.LinearLR(o), lrs.LambdaLR(o, Wandering(model))], [2]
    ),
    "in a chain": lambda o, model: lrs.ChainedScheduler([lrs.LinearLR(o), Relay(o, model)]),
    "cyclic": lambda o, model: lrs.CyclicLR(o, 0.01, 0.1, 2, scale_fn=Wandering(model)),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_that_holds_objects(name):
    assert_trains_and_resumes(partial(Model, None, SCHEDULES[name]))


def test_a_function_among_a_groups_options_is_not_stored():
    def with_function(inner):
        inner.param_groups[0]["scale"] = lambda: 1
        return inner

    assert_trains_and_resumes(partial(Model, with_function, decay))


def test_a_scheduler_that_is_told_the_step_takes_a_lower_rate():
    class Told:
        """As timm's are: it keeps no count, and is given one."""

        def __init__(self, optimizer, model):
            self.optimizer, (group,) = optimizer, optimizer.param_groups
            self.base_values = [group.setdefault("initial_lr", group["lr"])]
            group["lr"] = 1e-6

        def step(self, count):
            self.optimizer.param_groups[0]["lr"] = self.base_values[0] / count

    class Telling(Model):
        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(self.global_step)

        def on_train_batch_start(self, batch, batch_idx):
            rates.append(self.optimizers().param_groups[0]["lr"])

    rates, first = [], trainer(max_steps=5)
    first.fit(Telling(None, Told), DATA)
    first.save_checkpoint("run.ckpt")
    trainer(max_steps=7).fit(Telling(None, Told, lr=0.01), DATA, ckpt_path="run.ckpt")
    assert rates[4:] == pytest.approx([0.05 / 4, 0.01 / 5, 0.01 / 6])


def test_parameters_that_training_added_to_a_group_come_back():
    class Thawing(Net):
        def configure_optimizers(self):
            return SGD(self.layers[3].parameters(), 0.1, momentum=0.9)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.optimizers().param_groups[0]["params"] += self.layers[0].parameters()

    whole, resumed, stopped = Thawing(), Thawing(), trainer(max_steps=5)
    trainer().fit(whole, DATA)
    stopped.fit(Thawing(), DATA)
    stopped.save_checkpoint("run.ckpt")
    trainer().fit(resumed, DATA, ckpt_path="run.ckpt")
    assert_equal(resumed, whole)
