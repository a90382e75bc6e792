"""`compile="static"` refuses what a replay would get wrong, before any weight has moved."""

import inspect
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from compile_toys import Net, assert_alike, batches, fit

import treadle
from treadle.compile import capture, checks, private

METRIC = torchmetrics.MeanMetric()


class Doing(Net):
    """Its step does one more thing, a function of the module, the loss and `batch_idx`."""

    def __init__(self, action):
        super().__init__()
        self.action, self.count = action, 0
        self.numpy_rng, self.torch_rng = np.random.default_rng(0), torch.Generator()
        self.python_rng = random.Random(0)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.action(self, loss, batch_idx)
        return loss


def count(self, loss, i):
    self.count += 1


def assign_data(self, loss, i):
    self.head.bias.data = self.head.bias.data * 2


UNCAPTURED = "Dynamo cannot capture training_step"
DEEDS = [
    ("uses batch_idx", lambda self, loss, i: loss * i),
    ("uses global_step", lambda self, loss, i: loss * self.global_step),
    ("reads a tensor's value", lambda self, loss, i: self.log("loss", loss.item())),
    ("Data-dependent branching", lambda self, loss, i: 1 if loss > 0 else 2),
    ("shape depends on values", lambda self, loss, i: loss.repeat(2)[loss.repeat(2) > 0]),
    (r"assigns to \.data", assign_data),
    ("draws from random", lambda self, loss, i: loss * self.python_rng.random()),
    (UNCAPTURED, lambda self, loss, i: random.choice([1, 2])),
    (UNCAPTURED, lambda self, loss, i: np.random.rand()),
    (UNCAPTURED, lambda self, loss, i: self.numpy_rng.random()),
    (UNCAPTURED, lambda self, loss, i: torch.rand(1, generator=self.torch_rng)),
    (UNCAPTURED, lambda self, loss, i: METRIC.to(loss.device)(loss)),
    (UNCAPTURED, lambda self, loss, i: loss.tolist()),
    (UNCAPTURED, lambda self, loss, i: time.time()),
    (UNCAPTURED, lambda self, loss, i: print("a step")),
]


@pytest.mark.parametrize(("message", "action"), DEEDS, ids=[message for message, _ in DEEDS])
def test_a_step_that_needs_python_is_refused_by_its_line(message, action, device):
    module = Doing(action)
    with pytest.raises(RuntimeError, match=message) as caught:
        fit(module, device=device)
    source, first = inspect.getsourcelines(action)
    assert f'"{__file__}", line {first + len(source) - 1}\n    {source[-1].strip()}' in str(caught.value)
    assert_alike(module, Net(), tolerance=0)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "action",
    [lambda self, loss, i: loss.cpu(), lambda self, loss, i: torch.tensor([1.0], device=loss.device)],
)
def test_copies_to_and_from_the_gpu_are_refused(action):
    with pytest.raises(RuntimeError, match="copies between the host and the GPU"):
        fit(Doing(action), device="cuda")


@pytest.mark.cuda
def test_draws_on_the_host_are_refused():
    with pytest.raises(RuntimeError, match="draws random numbers on the host"):
        fit(Doing(lambda self, loss, i: self.log("noisy", loss * torch.rand(()))), device="cuda")


@pytest.mark.filterwarnings("error::treadle.utils.messages.TreadleWarning")
def test_an_exception_from_the_step_arrives_as_itself():
    with pytest.raises(ZeroDivisionError):
        fit(Doing(lambda self, loss, i: 1 / 0))


def test_a_value_that_a_hook_changes_at_every_step_is_refused_only_if_it_is_read(compilations):
    class Counting(Doing):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.count += 1

    fit(Counting(lambda self, loss, i: None), batches([8] * 4))
    assert len(compilations()) == 1
    with pytest.raises(RuntimeError, match=r"(?s)depends on count, which changes.*loss \* self.count"):
        fit(Counting(lambda self, loss, i: loss * self.count), batches([8] * 4))


def test_a_step_that_changes_what_it_reads_is_refused_after_three_right_updates():
    module, eager = Doing(count), Doing(count)
    with pytest.raises(RuntimeError, match=r"(?s)depends on count, which changes.*self.count \+= 1"):
        fit(module, batches([8] * 4))
    fit(eager, batches([8] * 4), compile=False, max_steps=3)
    assert module.count == 3
    assert_alike(module, eager)


def test_a_wrong_compilation_is_caught_by_the_comparison(monkeypatch):
    def wrong(graph, inputs):
        return lambda *tensors: [2 * t if t.ndim else t for t in graph(*tensors)]

    monkeypatch.setattr(private, "inductor", wrong)
    with pytest.raises(RuntimeError, match="disagree on the gradients"):
        fit(Net())


@pytest.mark.parametrize("hook", checks.MID_UPDATE_HOOKS)
def test_a_hook_inside_the_update_is_refused_by_its_line(hook):
    def listen(self, *args): ...

    with pytest.raises(RuntimeError, match=rf"(?s)Hooked.{hook} must run in the middle.*def listen"):
        fit(type("Hooked", (Net,), {hook: listen})())


def test_a_callbacks_hook_and_a_gradient_hook_are_refused():
    class Spy(treadle.Callback):
        def on_after_backward(self, trainer, module): ...

    with pytest.raises(RuntimeError, match=r"Spy\.on_after_backward"):
        fit(Net(), callbacks=[Spy()])

    class Masked(Net):
        def on_train_epoch_end(self):
            self.head.bias.register_hook(torch.zeros_like)

    with pytest.raises(RuntimeError, match=r"hook on the gradient of head\.bias"):
        fit(Masked(), batches([8]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        ({"precision": "16-mixed"}, "bf16-mixed"),
        ({"detect_anomaly": True}, "detect_anomaly"),
    ],
)
def test_settings_that_one_graph_cannot_hold(options, message):
    with pytest.raises(RuntimeError, match=message):
        fit(Net(), **options)


def test_manual_mode_and_lbfgs():
    with pytest.raises(RuntimeError, match="manual mode"):
        fit(type("Manual", (Net,), {"automatic_optimization": False})())
    with pytest.raises(RuntimeError, match="LBFGS evaluates the loss several times"):
        fit(Net(lambda module: torch.optim.LBFGS(module.parameters())))


def test_an_optimizer_that_moves_the_weights_and_asks_for_the_loss_again():
    class Probing(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            self.param_groups[0]["params"][0].add_(0.1)
            return closure()

    with pytest.raises(RuntimeError, match="Probing evaluates the loss several times"):
        fit(Net(lambda module: Probing(module.parameters())))


def test_too_many_shapes(monkeypatch):
    monkeypatch.setattr(capture, "MOST_SHAPES", 1)
    with pytest.raises(RuntimeError, match="Pad them"):
        fit(Net())


def test_lazy_layers_and_sparse_gradients():
    lazy, sparse = Net(), Net(lambda module: torch.optim.SGD(module.parameters()))
    lazy.head, sparse.body = torch.nn.LazyLinear(3), torch.nn.EmbeddingBag(3, 16, sparse=True)
    with pytest.raises(RuntimeError, match=r"head\.weight is lazy"):
        fit(lazy)
    with pytest.raises(RuntimeError, match="a gradient is sparse"):
        fit(sparse, [(labels[:, None], labels) for _, labels in batches()])


def test_several_processes():
    context = SimpleNamespace(strategy=SimpleNamespace(world_size=2))
    with pytest.raises(RuntimeError, match="devices=1"):
        checks.check_run(context)
