"""SGD's direct update, and fused Adam on one thread, give the same bits as torch's own steps."""

import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

from treadle.optimization.step import FastOptimizerStep


def state_after_steps(make_optimizer, make_step, as_gradient=torch.clone):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in ((37, 61), (5,), (3,))]
    optimizer = make_optimizer([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.3}])
    step = make_step(optimizer)
    for index in range(4):
        for parameter in parameters[: 2 if index < 2 else 3]:  # The last one joins late.
            parameter.grad = as_gradient(torch.randn_like(parameter))
        step()
    return parameters, [parameter.grad for parameter in parameters], optimizer.state_dict()["state"]


def assert_same_as_torch(ours, torchs, **options):
    found = state_after_steps(ours, lambda optimizer: FastOptimizerStep(optimizer).step, **options)
    expected = state_after_steps(torchs, lambda optimizer: optimizer.step, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1},
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1},
        {"momentum": 0.9, "nesterov": True},
        {"maximize": True},
        {"lr": torch.tensor(0.1)},
        {"momentum": 0.9, "foreach": True},
    ],
)
def test_sgd_equals_torchs(options):
    assert_same_as_torch(*[lambda groups: SGD(groups, **options)] * 2)


def test_sgd_with_sparse_gradients_equals_torchs():
    assert_same_as_torch(*[lambda groups: SGD(groups, momentum=0.5)] * 2, as_gradient=torch.Tensor.to_sparse)


@pytest.mark.parametrize(("owner", "name"), [(SGD, "_init_group"), (sys.modules[SGD.__module__], "sgd")])
def test_a_patch_of_sgd_is_called(owner, name, monkeypatch):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))
    state_after_steps(SGD, lambda optimizer: FastOptimizerStep(optimizer).step)
    assert len(calls) == 8


def test_a_small_adam_update_equals_one_on_several_threads_and_leaves_their_number():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same_as_torch(Adam, lambda groups: Adam(groups, fused=True))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
