"""Adam and AdamW run torch's fused kernel where that is sure to be right, and nowhere else."""

import copy
import functools
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from toys import Net, assert_close, assert_equal, by_hand, listener, loader, net, trainer

from treadle.optimization.step import FastOptimizerStep
from treadle.utils import torch_private


@pytest.fixture
def fused_calls(monkeypatch):
    calls, real = [], torch_private.fused_adam
    monkeypatch.setattr(torch_private, "fused_adam", lambda *arguments: calls.append(real(*arguments)))
    return calls


@pytest.mark.parametrize("kind", [Adam, AdamW])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "weight_decay": 0.1}, {"maximize": True, "betas": (0.5, 0.9)}]
)
def test_it_equals_torchs_fused_optimizer(kind, options, fused_calls):
    model, expected = net(configure_optimizers=lambda self: kind(self.parameters(), **options)), Net()
    fitting = trainer(max_epochs=2)
    fitting.fit(model, loader())
    optimizer = kind(expected.parameters(), fused=True, **options)
    assert_equal(model, by_hand(expected, loader(), optimizer, epochs=2))
    state = fitting.optimizers[0].state_dict()
    torch.testing.assert_close(state["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert (len(fused_calls), state["param_groups"][0]["fused"]) == (10, None)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_an_optimizer_that_asks_for_the_kernel_gets_it_unless_it_has_to_unscale(is_scaled, fused_calls):
    def run(make_step):
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(6, 4))
        optimizer = Adam([parameter], fused=True)
        step = make_step(optimizer)
        if is_scaled:  # As GradScaler.step does.
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
        for _ in range(3):
            parameter.grad = torch.randn(6, 4)
            step()
        return parameter, optimizer.state[parameter]

    torch.testing.assert_close(
        run(lambda o: FastOptimizerStep(o).step), run(lambda o: o.step), rtol=0, atol=0
    )
    assert len(fused_calls) == (0 if is_scaled else 3)


class MyAdam(Adam):
    pass


def with_hook(parameters):
    optimizer = Adam(parameters)
    optimizer.register_step_pre_hook(lambda *_: parameters[0].grad.mul_(0) is None or None)
    return optimizer


def patched(parameters):
    optimizer = Adam(parameters)
    optimizer.step = lambda: parameters[0].data.add_(1)
    return optimizer


def transposed_state(parameters):
    optimizer = Adam(parameters)
    moments = {name: torch.rand(4, 6).t() for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[parameters[0]] = {"step": torch.tensor(1.0), **moments}
    return optimizer


def same(tensor):
    return tensor


@pytest.mark.parametrize(
    ("make", "as_parameter", "as_gradient"),
    [
        pytest.param(lambda p: Adam(p, fused=False), same, same, id="fused is set"),
        pytest.param(lambda p: Adam(p, foreach=False), same, same, id="foreach is set"),
        pytest.param(lambda p: Adam(p, lr=torch.tensor(0.1)), same, same, id="tensor lr"),
        pytest.param(MyAdam, same, same, id="subclass"),
        pytest.param(lambda p: SGD(p, lr=0.1), torch.Tensor.bfloat16, same, id="SGD"),
        pytest.param(with_hook, same, same, id="hook"),
        pytest.param(patched, same, same, id="patched step"),
        pytest.param(Adam, torch.Tensor.bfloat16, same, id="bf16"),
        pytest.param(Adam, torch.Tensor.cfloat, same, id="complex"),
        pytest.param(Adam, lambda t: t[:, ::2], same, id="not dense"),
        pytest.param(Adam, same, lambda t: t.t().contiguous().t(), id="gradient's strides"),
        pytest.param(transposed_state, same, same, id="state's strides"),
    ],
)
def test_it_falls_back_on_torchs_step(make, as_parameter, as_gradient, fused_calls):
    def run(step):
        torch.manual_seed(0)
        parameter = nn.Parameter(as_parameter(torch.randn(6, 4)))
        optimizer = make([parameter])
        for _ in range(3):
            parameter.grad = as_gradient(torch.randn_like(parameter))
            step(optimizer)
        return parameter

    assert torch.equal(
        run(lambda optimizer: FastOptimizerStep(optimizer).step()), run(lambda optimizer: optimizer.step())
    )
    assert not fused_calls


def test_a_sparse_gradient_gets_torchs_own_error():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        FastOptimizerStep(Adam(table.parameters())).step()


def test_channels_last_and_unused_parameters(fused_calls):
    model = nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Linear(2, 2)]).to(memory_format=torch.channels_last)
    expected, images = copy.deepcopy(model), torch.randn(2, 3, 5, 5)
    for one, step in (
        (model, FastOptimizerStep(Adam(model.parameters())).step),
        (expected, Adam(expected.parameters()).step),
    ):
        one[0](images).square().sum().backward()
        step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert len(fused_calls) == 1


def test_autograd_still_notices_a_weight_that_changed_under_it():
    model = Net()
    model.loss(next(iter(loader()))).backward()
    stale = model.loss(next(iter(loader())))
    FastOptimizerStep(Adam(model.parameters())).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.filterwarnings("error")
def test_a_scheduler_knows_that_the_optimizer_has_stepped(fused_calls):
    def configure(self):
        optimizer = Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer().fit(net(configure_optimizers=configure), loader())
    assert len(fused_calls) == 5


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, p: setattr(p, "grad", p.grad.t().contiguous().t()),
        lambda optimizer, p: setattr(p, "data", p.data.t().contiguous().t()),
        lambda optimizer, p: optimizer.state[p].update(exp_avg=torch.ones(4, 6).t()),
        lambda optimizer, p: optimizer.state[p]["step"].zero_(),
        lambda optimizer, p: optimizer.state[p]["step"].share_memory_(),
        lambda optimizer, p: setattr(optimizer.state[p]["step"], "data", torch.tensor(7.0)),
        lambda optimizer, p: optimizer.state.clear(),
        lambda optimizer, p: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda optimizer, p: setattr(p, "grad", None),
    ],
)
def test_it_notices_what_changes_between_steps(change):
    def run(make_step):
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(6, 4))
        optimizer = Adam([parameter], lr=0.1)
        step = make_step(optimizer)
        for index in range(4):
            parameter.grad = torch.randn(6, 4)
            if index == 2:
                change(optimizer, parameter)
            step()
        return parameter, optimizer.state[parameter]

    torch.testing.assert_close(run(lambda o: FastOptimizerStep(o).step), run(lambda o: o.step))


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("relay", [lambda t: t.t().contiguous().t(), torch.Tensor.t, torch.ones_like])
def test_it_notices_a_moment_whose_data_is_replaced(name, relay):
    def run(make_step):
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(4, 4))
        optimizer = Adam([parameter], lr=0.1)
        step = make_step(optimizer)
        for index in range(4):
            parameter.grad = torch.randn(4, 4)
            if index == 2:
                optimizer.state[parameter][name].data = relay(optimizer.state[parameter][name])
            step()
        return parameter

    torch.testing.assert_close(run(lambda o: FastOptimizerStep(o).step), run(lambda o: o.step))


@pytest.mark.parametrize("from_batch", [None, 2])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Adam, "step"),
        (Adam, "_init_group"),
        (sys.modules["torch.optim.adam"], "adam"),
        (Optimizer, "zero_grad"),
        (torch.Tensor, "backward"),
        (torch.autograd, "backward"),
        ("the optimizer", "step"),
        ("the optimizer", "zero_grad"),
    ],
)
def test_a_patch_of_torch_is_called(owner, name, from_batch, monkeypatch):
    model, calls = Net(), []
    optimizer = Adam(model.parameters())
    model.configure_optimizers = lambda: optimizer

    def patch():
        original = getattr(Adam if isinstance(owner, str) else owner, name)

        @functools.wraps(original)
        def counted(*args, **kwargs):
            calls.append(name)
            return original(*[optimizer] * isinstance(owner, str), *args, **kwargs)

        monkeypatch.setattr(optimizer if isinstance(owner, str) else owner, name, counted)

    if from_batch is None:
        patch()
    patching = listener(on_train_batch_start=lambda _, batch, index: patch() if index == from_batch else None)
    trainer(callbacks=[patching]).fit(model, loader())
    assert len(calls) == 5 - (from_batch or 0)
    assert_close(model, by_hand(expected := Net(), loader(), Adam(expected.parameters())))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.cpu_only  # On a GPU torch takes its foreach path, whose two updates differ from these.
def test_a_parameter_that_is_listed_twice_gets_torchs_two_updates():
    def configure(self):
        return Adam([*self.parameters(), self.layers[0].bias])

    model = net(configure_optimizers=configure)
    trainer().fit(model, loader())
    assert_equal(model, by_hand(net(configure_optimizers=configure), loader()))
