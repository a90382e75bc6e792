"""`last.ckpt` is recent, healthy, and there when its path is read."""

import itertools
import math
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from checkpoints.experiments import POINTS, Fit, make_trainer
from torch import nn

import treadle
from treadle.callbacks import ModelCheckpoint


def saved_steps():
    return {path.name: torch.load(path)["global_step"] for path in Path().rglob("*.ckpt")}


@pytest.mark.parametrize(
    ("arguments", "minutes"),
    [({}, 10), ({"save_last_interval": timedelta(minutes=4)}, 4), ({"monitor": "val"}, 10)],
)
def test_an_endless_stream_loses_at_most_the_interval(arguments, minutes, monkeypatch):
    real_clock, ages = time.monotonic, []

    class MinuteAStep(Fit):
        def training_step(self, batch):
            path = self.trainer.checkpoint_callback.last_model_path
            ages.append(self.global_step + 1 - (torch.load(path)["global_step"] if path else 0))
            if self.global_step == 25:
                raise MemoryError
            return super().training_step(batch)

    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + 60 * len(ages))
    with pytest.raises(MemoryError):
        make_trainer(callbacks=ModelCheckpoint(**arguments)).fit(MinuteAStep(), itertools.repeat(POINTS))
    assert minutes - 1 <= max(ages) <= minutes and list(saved_steps()) == ["last.ckpt"]


class Spoiling(Fit):
    """In step 4, it writes a value into one element of a tensor."""

    def __init__(self, name, index, value):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))
        self.register_buffer("lowest", torch.tensor([math.inf, 0.0]))
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.register_buffer("huge", torch.full((2,), 3e38))
        self.late_mask = nn.Parameter(torch.zeros(2))

    def on_train_start(self):
        self.late_mask.data[0] = -math.inf

    def on_train_batch_end(self, *_):
        if self.global_step == 4:
            tensors = dict(self.named_parameters()) | dict(self.named_buffers())
            tensors[self.hparams.name].data[self.hparams.index] = self.hparams.value


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("name", "index"), [("norm.running_var", 0), ("teacher", 1), ("transitions", 0), ("lowest", 1)]
)
def test_what_was_finite_and_no_longer_is_replaces_nothing(name, index, value):
    with pytest.warns(treadle.TreadleWarning, match=f"{name} was finite"):
        make_trainer().fit(Spoiling(name, index, value))
    assert saved_steps() == {"epoch=0-step=3.ckpt": 3, "last.ckpt": 3}
    with pytest.warns(
        treadle.TreadleWarning, match=f"{name} was finite"
    ):  # Now in a resumed run's first step.
        module = Spoiling(name, index, value)
        module.on_train_start = lambda: None
        make_trainer().fit(module, ckpt_path="last")
    assert saved_steps()["last.ckpt"] == 3


@pytest.mark.parametrize(("name", "index", "value"), [("lowest", 0, 1.0), ("cache", 0, math.nan)])
def test_infinities_by_design_are_saved(name, index, value):
    make_trainer().fit(Spoiling(name, index, value))
    assert saved_steps() == {"epoch=1-step=6.ckpt": 6, "last.ckpt": 6}


@pytest.mark.parametrize(
    "attribute", ["best_model_path", "last_model_path", "kth_best_model_path", "best_k_models"]
)
def test_a_path_that_a_hook_reads_names_a_file_that_is_there(attribute, monkeypatch):
    save, found = torch.save, []
    monkeypatch.setattr(torch, "save", lambda *arguments: (time.sleep(0.05), save(*arguments)))

    class Reading(Fit):
        def on_train_end(self):
            value = getattr(self.trainer.checkpoint_callback, attribute)
            found.extend(map(os.path.exists, [value] if isinstance(value, str) else value))

    make_trainer(max_epochs=1, callbacks=ModelCheckpoint(monitor="val")).fit(Reading())
    assert found == [True]
