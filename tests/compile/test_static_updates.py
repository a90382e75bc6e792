"""`compile="static"` gives the numbers of a hand-written loop, up to rounding."""

import pickle
import re
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from compile_toys import Net, assert_alike, batches, by_hand, fit
from torch import nn, optim

from treadle.callbacks import LearningRateMonitor, TerminateOnNaN
from treadle.utils.messages import TreadleWarning

EVEN = batches((8, 8, 8))
NEW_DYNAMO = pytest.mark.skipif(torch.__version__ < "2.13", reason="with an older torch it runs uncompiled")


def one_cycle(module):
    optimizer = optim.AdamW(module.parameters(), weight_decay=0.1)
    return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)


def cyclic_sgd(module):
    optimizer = optim.SGD(module.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01)
    return optimizer, optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=3)


def two_groups(module):
    groups = [{"params": module.body.parameters(), "weight_decay": 0.1}, {"params": module.head.parameters()}]
    optimizer = optim.Adam(groups, lr=0.02)
    return optimizer, optim.lr_scheduler.LambdaLR(optimizer, [lambda step: step / 5, lambda step: 0.9**step])


class Signs(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure=None):
        loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad.tanh()
        return loss


OPTIMIZERS = {
    "AdamW with cycling betas": one_cycle,
    "SGD with cycling momentum": cyclic_sgd,
    "Adam in two groups": two_groups,
    "bare SGD": lambda module: optim.SGD(module.parameters(), lr=0.1),
    "amsgrad": lambda module: optim.Adam(module.parameters(), amsgrad=True),
    "RMSprop": lambda module: optim.RMSprop(module.parameters(), lr=0.001),
    "the user's own": lambda module: Signs(module.parameters()),
}


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("optimize", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_weights_losses_and_optimizer_state_match_a_plain_loop(optimize, device, compilations):
    module, plain = Net(optimize), Net(optimize)
    trainer, run = fit(module, EVEN, device=device)
    optimizer, losses = by_hand(plain, EVEN, device=device)
    assert_alike(module, plain)
    assert_alike(run.last_epoch.stack("loss"), losses[3:])
    assert_alike(trainer.optimizers[0].state_dict()["state"], optimizer.state_dict()["state"])
    assert trainer.optimizers[0].state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert len(compilations()) == 1


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping(algorithm, device):
    module, plain = Net(cyclic_sgd), Net(cyclic_sgd)
    fit(module, EVEN, device=device, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm)
    clip = getattr(nn.utils, f"clip_grad_{algorithm}_")
    by_hand(plain, EVEN, device=device, clip=lambda parameters: clip(parameters, 0.05))
    assert_alike(module, plain)


@dataclass
class Out:
    loss: torch.Tensor
    scores: torch.Tensor
    bias: torch.Tensor
    index: int
    note: str


class Talkative(Net):
    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"top": scores.max(), "rows": len(scores), "index": batch_idx}, on_epoch=True)
        return Out(loss, scores, self.head.bias, batch_idx, "fixed")

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        vars(self).setdefault("seen", []).append((outputs.scores.detach(), self.head.bias.grad.clone()))


def test_logs_outputs_validation_and_a_short_last_batch(device, compilations):
    module, eager = Talkative(one_cycle), Talkative(one_cycle)
    _, run = fit(module, None, batches(), device=device)
    _, expected = fit(eager, None, batches(), device=device, compile=False)
    assert_alike(module, eager)
    assert_alike(module.seen, eager.seen)
    assert_alike(list(run.history), list(expected.history))
    assert_alike(run.last_epoch.cat("scores"), expected.last_epoch.cat("scores"))
    assert_alike(run.last_epoch.stack("bias"), expected.last_epoch.stack("bias"))
    assert [(step["index"], step["note"]) for step in run.last_epoch] == [(i, "fixed") for i in range(4)]
    assert pickle.loads(pickle.dumps(module)).state_dict().keys() == eager.state_dict().keys()
    first, second = (record.getMessage() for record in compilations())
    assert "[8, 6], [8] in" in first and "[5, 6], [5] in" in second


class Embedded(Net):
    """Its dropout meets a transposed tensor, and threads share the work on its embedding's gradient."""

    def __init__(self):
        super().__init__(one_cycle)
        self.body = nn.Sequential(nn.Embedding(5, 16), nn.Dropout(0.25), nn.BatchNorm1d(16))
        self.head.bias = None

    def forward(self, words):
        embed, drop, norm = self.body
        return self.head(norm(drop(embed(words).transpose(1, 2)).mean(2)))


@pytest.mark.slow
def test_native_code_matches_a_plain_loop_and_resumes_bit_for_bit(native, compilations, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    data = [(x.repeat(1, 100).abs().long(), labels) for x, labels in EVEN]
    module, again, plain = Embedded(), Embedded(), Embedded()
    fit(module, data, gradient_clip_val=0.5)
    fit(Embedded(), data, gradient_clip_val=0.5, max_steps=4)[0].save_checkpoint("stop.ckpt")
    fit(again, data, gradient_clip_val=0.5, ckpt_path="stop.ckpt")
    by_hand(plain, data, clip=partial(nn.utils.clip_grad_norm_, max_norm=0.5))
    assert_alike(module, plain, 1e-4)
    assert_alike(module, again, tolerance=0)
    assert re.fullmatch(r"Compiled the update for .* in [\d.]+ s\.", compilations()[0].getMessage())


def freeze_then_thaw(module, epoch):
    module.body.requires_grad_(epoch % 2 == 1)


def switch_modes(module, epoch):
    module.body.train(epoch % 2 == 0)


def raise_dropout(module, epoch):
    module.body[3].p = (1 + epoch % 2) / 4


def scale_by_class_attribute(module, epoch):
    module.scale = 1.0 + epoch % 2


def scale_by_global(module, epoch):
    SCALES["loss"] = 1.0 + epoch % 2


def fill_a_plain_tensor(module, epoch):
    module.shift.fill_(epoch)


def replace_a_buffer(module, epoch):
    module.body[1].running_mean = torch.full_like(module.body[1].running_mean, epoch)


def replace_the_data(module, epoch):
    module.head.weight.data = module.head.weight.data * 0.5


def change_a_hyperparameter(module, epoch):
    module.hparams["power"] = 1 + epoch % 2


SCALES = {"loss": 1.0}


class Changeable(Net):
    scale = 1.0

    def __init__(self, change, device):
        super().__init__()
        self.change, self.shift = change, torch.zeros(6, device=device)

    def loss(self, batch):
        loss = super().loss((batch[0] * (1 + self.shift), batch[1]))
        return loss ** self.hparams.get("power", 1) * self.scale * SCALES["loss"]

    def on_train_epoch_start(self):
        self.change(self, self.current_epoch)


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (freeze_then_thaw, 3),
        (switch_modes, 2),
        (raise_dropout, 2),
        (scale_by_class_attribute, 2),
        (scale_by_global, 2),
        (fill_a_plain_tensor, 1),
        (replace_a_buffer, 3),
        (replace_the_data, 3),
        (change_a_hyperparameter, 2),
    ],
)
def test_changes_between_epochs_are_followed(change, most, device, compilations):
    module, plain = Changeable(change, device), Changeable(change, device)
    _, run = fit(module, EVEN, device=device, max_epochs=3)
    _, losses = by_hand(plain, EVEN, device=device, epochs=3, before_epoch=change)
    assert_alike(module, plain)
    assert_alike(run.last_epoch.stack("loss"), losses[-3:])
    assert len(compilations()) <= most


def test_optimizer_state_that_is_loaded_mid_run_is_used(device):
    class Forgetful(Net):
        def on_train_epoch_start(self):
            optimizer = self.trainer.optimizers[0]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": {}})

    module, eager = Forgetful(), Forgetful()
    fit(module, EVEN, device=device)
    fit(eager, EVEN, device=device, compile=False)
    assert_alike(module, eager)


def test_a_resume_equals_no_stop_bit_for_bit(device):
    whole, resumed = Net(one_cycle), Net(one_cycle)
    fit(whole, EVEN, device=device)
    trainer, _ = fit(Net(one_cycle), EVEN, device=device, max_steps=4)
    trainer.save_checkpoint("stop.ckpt")
    fit(resumed, EVEN, device=device, ckpt_path="stop.ckpt")
    assert_alike(resumed, whole, tolerance=0)


class Rivals(Net):
    def training_step(self, batch, optimizer_idx):
        return self.loss(batch) * (1 + optimizer_idx)

    def configure_optimizers(self):
        return [optim.Adam(self.body.parameters(), lr=0.01), optim.SGD(self.head.parameters(), lr=0.1)]


class Recurrent(Net):
    truncated_bptt_steps = 3

    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(1, 16, batch_first=True)

    def training_step(self, batch, hiddens):
        states, hiddens = self.cell(batch[0].unsqueeze(2), hiddens)
        return {"loss": nn.functional.cross_entropy(self.head(states[:, -1]), batch[1]), "hiddens": hiddens}


class Sampling(Net):
    def loss(self, batch):
        scores = self(batch[0])
        wanted = nn.functional.one_hot(batch[1], 3) + torch.randn_like(scores) / 10
        wanted = wanted + torch.bernoulli(scores.detach().sigmoid()) * torch.rand(3, device=self.device)
        return -torch.distributions.Normal(scores, scores.exp()).log_prob(wanted).mean()


class Penalized(Net):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.head(self.body[0](x).tanh()).sum(), x, create_graph=True)
        return slope.square().mean()


class Clamped(Net):
    def loss(self, batch):
        self.head.weight.data.clamp_(-0.1, 0.1)
        return super().loss(batch)


class Idle(Net):
    def training_step(self, batch):
        self.log("mean", batch[0].mean())


@pytest.mark.parametrize(
    "cls", [Rivals, Recurrent, Sampling, pytest.param(Penalized, marks=NEW_DYNAMO), Clamped, Idle]
)
def test_other_kinds_of_step_match_the_eager_run(cls, device):
    module, eager = cls(), cls()
    fit(module, EVEN, device=device)
    fit(eager, EVEN, device=device, compile=False)
    assert_alike(module, eager, 1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.02), ("64-true", 1e-9)])
def test_precision(precision, tolerance, device):
    module, eager = Net(cyclic_sgd), Net(cyclic_sgd)
    _, run = fit(module, EVEN, device=device, precision=precision)
    _, expected = fit(eager, EVEN, device=device, precision=precision, compile=False)
    assert_alike(module, eager, tolerance)
    assert_alike(run.last_epoch.steps[0].loss, expected.last_epoch.steps[0].loss, tolerance)


@NEW_DYNAMO
def test_python_values_in_a_batch_can_be_passed_on(device, compilations):
    class Named(Net):
        def training_step(self, batch):
            self.log("share", batch[4])
            return {"loss": self.loss(batch), "name": batch[2], "words": batch[3]}

    data = [(*batch, f"file{i}", [f"a{i}", f"b{i}"], i / 2) for i, batch in enumerate(EVEN)]
    _, run = fit(Named(), data, device=device)
    assert [step["name"] for step in run.last_epoch] == ["file0", "file1", "file2"]
    assert run.last_epoch.steps[2]["words"] == ["a2", "b2"]
    assert len(compilations()) == 1


def test_a_step_that_computes_with_a_number_in_the_batch_runs_uncompiled(compilations):
    class Weighted(Net):
        def loss(self, batch):
            return super().loss(batch) * batch[2]

    data, module, eager = [(*batch, i + 0.5) for i, batch in enumerate(EVEN)], Weighted(), Weighted()
    with pytest.warns(TreadleWarning, match=r"(?s)would hold batch\[2\].*\* batch\[2\]"):
        fit(module, data)
    fit(eager, data, compile=False)
    assert_alike(module, eager, tolerance=0)
    assert not compilations()


def test_the_built_in_callbacks_that_watch_the_loss_still_work(device):
    data = [EVEN[0], (EVEN[1][0] * torch.nan, EVEN[1][1]), EVEN[2]]
    static, eager = LearningRateMonitor("step"), LearningRateMonitor("step")
    for compile, monitor in (("static", static), (False, eager)):
        options = {"callbacks": [monitor, TerminateOnNaN()], "log_every_n_steps": 1, "logger": True}
        with pytest.warns(TreadleWarning, match="loss is nan"):
            assert fit(Net(one_cycle), data, device=device, compile=compile, **options)[1].global_step == 2
    assert static.lrs == eager.lrs and len(static.lrs["lr-AdamW"]) == 2


class Convolving(Net):
    """Its images have one channel, and it needs the first layer's output in the layout that eager gives."""

    def __init__(self, layout):
        super().__init__(lambda module: optim.SGD(module.parameters(), lr=0.1))
        self.body = nn.ModuleList([nn.Conv2d(1, 8, 2), nn.Conv2d(8, 8, 1)]).to(memory_format=layout)
        self.is_contiguous = layout is torch.contiguous_format

    def forward(self, x):
        first = self.body[0](x.view(-1, 1, 3, 2)).tanh()
        shortcut = first.view(-1, 16) if self.is_contiguous else first.flatten(1)
        return self.head(self.body[1](first).flatten(1) + shortcut)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_in_either_layout(layout, native):
    module, plain = Convolving(layout), Convolving(layout)
    fit(module, EVEN)
    by_hand(plain, EVEN)
    assert_alike(module, plain)


def test_torchs_profiler_sees_the_replay_and_causes_no_new_recording(compilations):
    fit(Net(), EVEN, max_epochs=4, profiler="pytorch")
    assert len(compilations()) == 1


def test_an_lstm_that_the_backward_pass_recomputes():
    class Recomputing(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.LSTM(2, 16, batch_first=True)

        def forward(self, x):
            outputs, _ = torch.utils.checkpoint.checkpoint(self.body, x.view(-1, 3, 2), use_reentrant=False)
            return self.head(outputs[:, -1])

    module, plain = Recomputing(), Recomputing()
    fit(module, EVEN)
    by_hand(plain, EVEN)
    assert_alike(module, plain)
