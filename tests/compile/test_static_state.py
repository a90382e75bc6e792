"""`compile="static"` never replays a stale value: whatever the step reads, the run equals an eager one."""

import functools
import gc
import os
import weakref
from collections import OrderedDict
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from compile_toys import Net, assert_alike, batches, fit
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.compile import capture
from treadle.utils.messages import TreadleWarning

TWO = batches((8, 8))


class Reverse(torch.autograd.Function):
    """It reads its factor only in the backward pass."""

    @staticmethod
    def forward(ctx, scores, box):
        ctx.box = box
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.box.factor * gradient, None


class Scaled(torch.autograd.Function):
    """Its factor is an attribute of the class."""

    forward = staticmethod(lambda ctx, scores: scores.view_as(scores))
    backward = staticmethod(lambda ctx, gradient: -Scaled.factor * gradient)


class Options(dict):
    __getattr__ = dict.__getitem__


def reader(read, change):
    """A module whose step passes its scores through `read`, and that calls `change` after the first epoch."""
    factor = 1.0

    class Reader(Net):
        weights, scale = {"kl": 1.0}, 1.0

        def __init__(self):
            super().__init__(lambda module: torch.optim.SGD(module.trained(), lr=0.1, momentum=0.5))
            self.box, self.settings = SimpleNamespace(factor=1.0), ModuleType("settings")
            self.order, self.table = OrderedDict(a=1.0, b=2.0), [1.0] * 2000
            self.options, self.rate = Options(factor=2.0), np.float64(1)
            self.cached = functools.cache(lambda device: torch.rand(3, device=device))
            Scaled.factor = 1.0
            self.spare = nn.Parameter(torch.ones(()))
            self.register_buffer("total", torch.ones(()))

        def trained(self):
            return [*self.body.parameters(), *self.head.parameters()]

        def closed_over(self, times=1.0):
            return factor * times

        def change_closure(self):
            nonlocal factor
            factor = 2.0

        def loss(self, batch):
            return nn.functional.cross_entropy(read(self, self(batch[0])), batch[1])

        def on_train_epoch_end(self):
            if change and self.current_epoch == 0:
                change(self)

    return Reader()


def unchanged(self, y):
    return y


def hooked(self, y):
    y.register_hook(lambda gradient: gradient * self.box.factor)
    return y


def counted(self, y):
    self.total += 1
    return y / self.total


def averaged(self, y):
    self.total = self.total / 2 + y.detach().mean()
    self.latest = y
    return y * self.total


def or_else(self, y):
    try:
        return y * self.beta
    except AttributeError:
        return y


def changed_before_backward(self, y):
    self.box.factor = 1.0
    y = Reverse.apply(y, self.box)
    self.box.factor = 3.0
    return y


def set_factor(self):
    self.box.factor = 2.0


def set_beta(self):
    self.beta = 2.0


def replace_bias(self):
    self.head.bias = nn.Parameter(self.head.bias.detach() + 1)


def optimizer(self):
    return self.trainer.optimizers[0]


COMMON = {
    "a dict on the class": (lambda self, y: y * self.weights["kl"], lambda self: self.weights.update(kl=2.0)),
    "a getattr default": (lambda self, y: y * getattr(self, "beta", 1.0), set_beta),
    "a closure": (lambda self, y: y * self.closed_over(), lambda self: self.change_closure()),
    "a custom backward": (lambda self, y: Reverse.apply(y, self.box), set_factor),
    "a replaced parameter": (unchanged, replace_bias),
    "a buffer that the step replaces": (averaged, None),
}
RARE = {
    "a class attribute": (lambda self, y: y * self.scale, lambda self: setattr(type(self), "scale", 2.0)),
    "a tensor hook": (hooked, set_factor),
    "current_epoch": (lambda self, y: y * (1 + self.current_epoch), None),
    "a long list": (lambda self, y: y * self.table[1500], lambda self: self.table.__setitem__(1500, 2.0)),
    "a missing key of vars": (lambda self, y: y * vars(self).get("beta", 1.0), set_beta),
    "a caught AttributeError": (or_else, set_beta),
    "an override in a subclass": (
        unchanged,
        lambda self: setattr(type(self), "forward", lambda self, x: 2 * self.head(self.body(x))),
    ),
    "a default argument": (
        lambda self, y: y * self.closed_over(),
        lambda self: setattr(type(self).closed_over, "__defaults__", (2.0,)),
    ),
    "a missing attribute of a Python module": (
        lambda self, y: y * getattr(self.settings, "beta", 1.0),
        lambda self: set_beta(self.settings),
    ),
    "a replaced method": (
        lambda self, y: y * self.closed_over(),
        lambda self: setattr(type(self), "closed_over", lambda self: 2.0),
    ),
    "a dict's order": (
        lambda self, y: y * next(iter(self.order.values())),
        lambda self: self.order.move_to_end("a"),
    ),
    "the environment": (
        lambda self, y: y * float(os.getenv("FACTOR")),
        lambda self: os.environ.update(FACTOR="2"),
    ),
    "a forward hook": (unchanged, lambda self: self.head.register_forward_hook(lambda *given: given[2] * 2)),
    "a new layer": (unchanged, lambda self: self.body.append(nn.ReLU())),
    "the learning rate": (
        lambda self, y: y * self.optimizers().param_groups[0]["lr"],
        lambda self: optimizer(self).param_groups[0].update(lr=0.5, weight_decay=0.1),
    ),
    "a parameter that joins the optimizer": (
        lambda self, y: y * self.spare,
        lambda self: optimizer(self).add_param_group({"params": [self.spare]}),
    ),
    "a parameter of no optimizer": (lambda self, y: y * self.spare, None),
    "a buffer that the step adds to": (counted, None),
    "checkpointed dropout": (
        lambda self, y: checkpoint(lambda y: nn.functional.dropout(y).sin(), y, use_reentrant=False),
        None,
    ),
    "checkpointed batch norm": (
        lambda self, y: self.head(checkpoint(self.body[1], y.repeat(1, 6)[:, :16], use_reentrant=False)),
        None,
    ),
}
CASES = [pytest.param(*case, id=name) for name, case in COMMON.items()]
CASES += [pytest.param(*case, id=name, marks=pytest.mark.slow) for name, case in RARE.items()]


def assert_as_eager(read, change, device="cpu"):
    found = []
    for compile in ("static", False):
        with mock.patch.dict(os.environ, FACTOR="1"):
            fit(module := reader(read, change), TWO, device=device, compile=compile)
        found.append([module.state_dict(), [parameter.grad for parameter in module.parameters()]])
    assert_alike(*found, tolerance=1e-4)


@pytest.mark.parametrize(("read", "change"), CASES)
def test_what_the_step_reads_is_followed(read, change, device):
    assert_as_eager(read, change, device)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ >= "2.14", reason="a gradient's shape is a symbol, which is refused")
def test_the_last_gradient(device):
    assert_as_eager(lambda self, y: y if (last := self.head.bias.grad) is None else y + last, None, device)


def add_backward_hook(self):
    self.head.register_full_backward_hook(lambda layer, gradients, _: (2 * gradients[0],))


BEYOND_DYNAMO = {
    "an attribute of a Function's class": (
        lambda self, y: Scaled.apply(y),
        lambda self: setattr(Scaled, "factor", 2.0),
    ),
    "a value that changes between the two passes": (changed_before_backward, None),
    "a cached function": (lambda self, y: y * self.cached(y.device), None),
    "a dict's keys as attributes": (lambda self, y: y * self.options.factor, None),
    "a branch on a numpy number": (lambda self, y: 2 * y if self.rate > 0 else y, None),
    "a layer that the step freezes": (lambda self, y: self.body[0].requires_grad_(False) and y, None),
    "a backward hook that is added later": (unchanged, add_backward_hook),
}


@pytest.mark.parametrize(("read", "change"), BEYOND_DYNAMO.values(), ids=BEYOND_DYNAMO)
def test_a_step_beyond_dynamo_runs_uncompiled_with_one_warning(read, change, device):
    with pytest.warns(TreadleWarning, match='compile="static" is not used') as caught:
        assert_as_eager(read, change, device)
    assert sum(warning.category is TreadleWarning for warning in caught) == 1


def test_a_global_module_hook_and_a_switched_off_compiler():
    hook = nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: 2 * output)
    with hook, pytest.warns(TreadleWarning, match="global module hook"):
        assert_as_eager(unchanged, None)
    with torch.compiler.set_stance("force_eager"), pytest.warns(TreadleWarning, match="switched off"):
        assert_as_eager(unchanged, None)


@pytest.mark.slow
def test_a_patched_layer_class(monkeypatch):
    def patch(self):
        monkeypatch.setattr(nn.Tanh, "forward", lambda layer, x: x.sin())

    modules = [reader(unchanged, patch) for _ in range(2)]
    for module, compile in zip(modules, ("static", False), strict=True):
        original = nn.Tanh.forward
        fit(module, TWO, compile=compile)
        nn.Tanh.forward = original
    assert_alike(*modules)


@pytest.mark.slow
def test_a_branch_on_batch_idx():
    class Alternating(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (2 if batch_idx % 3 == 2 else 1)

    module, eager = Alternating(), Alternating()
    fit(module, batches([8] * 7))
    fit(eager, batches([8] * 7), compile=False)
    assert_alike(module, eager)


def test_an_array_is_an_input():
    modules = [reader(lambda self, y: y * self.array[5], lambda self: self.array.fill(2)) for _ in range(2)]
    for module, compile in zip(modules, ("static", False), strict=True):
        module.array = np.ones(2000, dtype=np.float32)
        fit(module, TWO, compile=compile)
    assert_alike(*modules)


def test_a_value_may_change_more_often_than_graphs_are_kept(monkeypatch, compilations):
    monkeypatch.setattr(capture, "_MOST_GRAPHS", 2)
    module, eager = (reader(lambda self, y: y * (1 + self.current_epoch), None) for _ in range(2))
    fit(module, TWO, max_epochs=3)
    fit(eager, TWO, max_epochs=3, compile=False)
    assert_alike(module, eager)
    assert "epoch changed" in compilations()[-1].getMessage()


def test_dynamo_does_not_keep_the_model_alive():
    fit(module := Net(), TWO)
    weight = weakref.ref(module.head.weight)
    del module
    gc.collect()
    gc.collect()  # The first pass frees the code object, on which Dynamo keeps its guards.
    assert weight() is None
