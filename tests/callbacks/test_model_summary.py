"""The model summary: what it counts, and that it changes nothing."""

import copy
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from treadle.callbacks import ModelSummary


class Net(treadle.Module):
    def __init__(self, example=None, head=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 500), nn.BatchNorm1d(500), nn.Dropout())
        self.head = head or nn.Linear(500, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.example_input_array = example

    def forward(self, x):
        self.calls += 1
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.head(self.body(x + noise))

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(model, *summary, **options):
    treadle.Trainer(
        max_epochs=1,
        callbacks=list(summary),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **options,
    ).fit(model, list(torch.linspace(0, 1, 24).view(2, 3, 4)))


def rows(capsys):
    return [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines() if line[0] != "-"]


def test_it_counts_parameters_and_modes(capsys):
    model = Net()
    model.head.requires_grad_(False).eval()
    fit(model)
    assert rows(capsys) == [
        ["Layer", "Type", "Params", "Mode"],
        ["body", "Sequential", "3,500", "train"],
        ["head", "Linear", "1,002", "eval"],
        ["4,502 parameters (18 kB): 3,500 trainable, 1,002 frozen"],
        ["1 of 6 modules are in eval mode"],
    ]


def test_shared_weights_count_once(capsys):
    model = Net()
    model.twin = nn.Linear(500, 2, bias=False)
    model.twin.weight = model.head.weight
    fit(model)
    assert rows(capsys)[-1][0].startswith("4,502 parameters")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_the_example_gives_shapes(wrap, precision, capsys):
    fit(Net(wrap(torch.ones(1, 4))), ModelSummary(max_depth=-1), precision=precision)
    shapes = {row[0]: row[4:] for row in rows(capsys)}
    assert shapes["body.0"] == ["[1, 4]", "[1, 500]"]
    assert shapes["head"] == ["[1, 500]", "[1, 2]"]


@pytest.mark.parametrize("lazy", [False, True])
def test_training_is_the_same_with_and_without_it(lazy, capsys):
    models = []
    for enabled in (False, True):
        treadle.seed_everything(0)
        models.append(Net(torch.ones(3, 4), nn.LazyLinear(2) if lazy else None))
        fit(models[-1], enable_model_summary=enabled)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert (["head", "LazyLinear", "?", "train"] in rows(capsys)) == lazy


def test_a_bad_example_raises_and_leaves_the_model_as_it_was():
    model = Net(torch.ones(3, 5))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="example_input_array"):
        fit(model)
    torch.testing.assert_close(model.cpu().state_dict(), before)
    assert all(layer.training and not layer._forward_hooks for layer in model.modules())


def test_depth_zero_prints_nothing_and_less_than_minus_one_is_refused(capsys):
    fit(Net(), ModelSummary(max_depth=0))
    assert rows(capsys) == []
    with pytest.raises(ValueError, match="max_depth"):
        ModelSummary(max_depth=-2)
