"""After `fit`, the weights are those of the loop that one would write by hand, bit for bit."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import Net, assert_equal, by_hand, dataset, loader, net, trainer

import treadle


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
        lambda p: torch.optim.Adam(p, fused=False),
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.RMSprop(p),
    ],
)
def test_default_settings_with_shuffling_dropout_and_validation(make):
    def noisy_validation(self, batch):
        self.log("noise", torch.rand(()) + np.random.rand() + random.random())

    model = net(
        0.3, configure_optimizers=lambda self: make(self.parameters()), validation_step=noisy_validation
    )
    treadle.seed_everything(1)
    treadle.Trainer(max_epochs=3, val_check_interval=2).fit(model, loader(shuffle=True), loader(shuffle=True))
    draws = torch.rand(()), np.random.rand(), random.random()

    expected = Net(0.3)
    treadle.seed_everything(1)
    by_hand(expected, loader(shuffle=True), make(expected.parameters()), epochs=3)
    assert_equal(model, expected)
    assert draws == (torch.rand(()), np.random.rand(), random.random())


def test_a_generator_shared_with_the_validation_loader_is_not_moved_by_it():
    generator = torch.Generator().manual_seed(3)
    loaders = [loader(shuffle=True, generator=generator) for _ in range(2)]
    model = Net()
    trainer(max_epochs=3, num_sanity_val_steps=2).fit(model, *loaders)
    generator.manual_seed(3)
    assert_equal(model, by_hand(Net(), loaders[0], epochs=3))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_clipping_and_schedulers(algorithm):
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [
            {"scheduler": each_step, "interval": "step"},
            torch.optim.lr_scheduler.StepLR(optimizer, 1),
        ]

    model = net(configure_optimizers=configure)
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    assert trainer(max_epochs=2, **options).fit(model, loader(24)).global_step == 4

    expected = Net()
    (optimizer,), (each_step, each_epoch) = configure(expected)
    clip = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
    for _ in range(2):
        for index, batch in enumerate(loader(24)):
            (expected.loss(batch) / 3).backward()
            if index % 3 == 2:
                clip(expected.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
                each_step["scheduler"].step()
        each_epoch.step()
    assert_equal(model, expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    model, expected = Net(), Net()
    trainer(precision=precision).fit(model, loader())
    dtype = {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(precision, torch.float32)
    optimizer = expected.to(dtype).configure_optimizers()
    for batch in loader():
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = expected.loss([part.to(dtype) for part in batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_equal(model, expected)


def test_outside_fit_evaluation_draws_as_plain_code_would():
    model = net(predict_step=lambda self, batch: torch.rand(len(batch[0])))
    data = list(torch.utils.data.DataLoader(dataset(), 4))
    torch.manual_seed(5)
    first, second = (trainer().predict(model, data).cat() for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(torch.cat([first, second]), torch.cat([torch.rand(4) for _ in range(10)]))


class Recurrent(treadle.Module):
    """One small RNN for each optimizer, and a layer that every loss passes through."""

    def __init__(self, optimizers, split_size):
        super().__init__()
        torch.manual_seed(0)
        self.cells = nn.ModuleList(nn.RNN(2, 3, batch_first=True) for _ in range(optimizers)).double()
        self.truncated_bptt_steps = split_size

    def training_step(self, batch, batch_idx, optimizer_idx, hiddens):
        outputs, hiddens = self.cells[optimizer_idx](batch, hiddens)
        outputs = nn.functional.dropout(outputs, 0.2) + self.cells[0].bias_hh_l0
        return {"loss": outputs.square().mean(), "hiddens": hiddens, "last": outputs[:, -1]}

    def configure_optimizers(self):
        return [torch.optim.SGD(cell.parameters(), lr=0.1, momentum=0.5) for cell in self.cells]


def reference(model, data, accumulate, stop_after):
    """Two epochs, with each window's gradient taken from its losses' weighted mean."""
    optimizers, records, done = model.configure_optimizers(), [], 0
    for _ in range(2):
        records, pending = [], [[] for _ in optimizers]
        for batch_idx, batch in enumerate(data):
            splits = batch.split(model.truncated_bptt_steps or batch.shape[1], dim=1)
            states = [None] * len(optimizers)
            closes = (batch_idx + 1) % accumulate == 0 or batch_idx == len(data) - 1
            for split_idx, split in enumerate(splits):
                for index, optimizer in enumerate(optimizers):
                    output = model.training_step(split, batch_idx, index, states[index])
                    states[index] = output["hiddens"].detach()
                    records.append(
                        ((batch_idx, split_idx, index, len(batch)), output["loss"].item(), output["last"])
                    )
                    own = list(model.cells[index].parameters())
                    weight = len(split) * (split.shape[1] if model.truncated_bptt_steps else 1)
                    pending[index].append((weight, torch.autograd.grad(output["loss"], own)))
                    if accumulate == 1 or (closes and split_idx == len(splits) - 1):
                        total = sum(weight for weight, _ in pending[index])
                        for position, parameter in enumerate(own):
                            parameter.grad = sum(
                                found[position] * (weight / total) for weight, found in pending[index]
                            )
                        optimizer.step()
                        pending[index] = []
            done += 1
            if done == stop_after:
                return records
    return records


@settings(max_examples=60)
@given(
    optimizers=st.integers(1, 3),
    split_size=st.none() | st.integers(1, 4),
    accumulate=st.integers(1, 3),
    shapes=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), min_size=1, max_size=5),
    stop_after=st.integers(1, 11),
)
def test_any_optimizers_splits_accumulation_sizes_and_stop(
    optimizers, split_size, accumulate, shapes, stop_after
):
    class Stop(treadle.Callback):
        done = 0

        def on_train_batch_end(self, trainer, *_):
            self.done += 1
            if self.done == stop_after:
                trainer.terminate()

    generator = torch.Generator().manual_seed(0)
    data = [torch.randn(size, length, 2, generator=generator, dtype=torch.float64) for size, length in shapes]
    model = Recurrent(optimizers, split_size)
    run = trainer(max_epochs=2, accumulate_grad_batches=accumulate, callbacks=[Stop()]).fit(model, data)
    expected = Recurrent(optimizers, split_size)
    device = trainer().strategy.root_device  # A recurrent layer rounds differently on each kind.
    records = reference(expected.to(device), [batch.to(device) for batch in data], accumulate, stop_after)

    tolerance = {"rtol": 0, "atol": 0 if accumulate == 1 else 1e-12, "check_device": False}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **tolerance)
    steps = run.last_epoch.steps
    assert [(s.batch_idx, s.split_idx, s.optimizer_idx, s.batch_size) for s in steps] == [
        r[0] for r in records
    ]
    torch.testing.assert_close(
        [(s.loss.item(), s["last"]) for s in steps], [r[1:] for r in records], **tolerance
    )
