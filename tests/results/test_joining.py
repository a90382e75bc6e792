"""Ragged, nested and text outputs, read with `cat` and `mean`."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from toys import Net, loader, net, trainer

from treadle.results import store


def collect(outputs, **options):
    data = [torch.ones(1)] * len(outputs)
    return trainer(**options).predict(net(predict_step=lambda self, batch, index: outputs[index]), data)


@pytest.fixture(params=["laid out", "packed"])
def either_storage(request, monkeypatch):
    """Run a test also as if the epoch had already seen many shapes."""
    if request.param == "packed":
        monkeypatch.setattr(store, "MOST_SLOTS", 0)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), min_size=1, max_size=6))
def test_padding_equals_pad_sequence(shapes):
    outputs = [torch.randint(9, shape) for shape in shapes]
    samples = [row for output in outputs for row in output]
    expected = pad_sequence(samples, batch_first=True, padding_value=-100)
    assert torch.equal(collect(outputs).cat(pad_value=-100), expected)
    assert torch.equal(collect([output.T for output in outputs]).cat(dim=1, pad_value=-100), expected.T)
    assert torch.equal(collect([list(output) for output in outputs]).cat(pad_value=-100), expected)


def test_padding_widens_the_type_and_its_absence_is_explained(either_storage):
    result = collect([torch.ones(1, 2, dtype=torch.uint8), torch.ones(1, 1, dtype=torch.uint8)])
    assert result.cat(pad_value=-1).tolist() == [[1, 1], [1, -1]]
    with pytest.raises(ValueError, match=r"\(1, 2\), \(1, 1\).*pad_value"):
        result.cat()
    ids = collect([[[5, 6], []], [[7]]]).cat(pad_value=0)
    assert (ids.dtype, ids.tolist()) == (torch.int64, [[5, 6], [0, 0], [7, 0]])


def test_nested_and_sparse_tensors():
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    assert collect([ragged]).cat(pad_value=0).tolist() == [[1, 0], [1, 1]]
    assert collect([torch.eye(2).to_sparse()] * 2).cat().tolist() == [[1, 0], [0, 1]] * 2


@pytest.mark.parametrize("size", [2, 100])
def test_texts_and_lists_are_joined_by_sample(size, either_storage):
    texts, scores = [f"text {i}" for i in range(size + 1)], [float(i) for i in range(size + 1)]
    result = collect(
        [
            {"texts": texts[:size], "scores": scores[:size], "name": "a", "pair": tuple(texts[:size])},
            {"texts": texts[size:], "scores": scores[size:], "name": "b", "pair": tuple(texts[size:])},
        ]
    )
    assert result.cat("texts") == result.cat("pair") == texts
    assert (result.cat("scores"), result.cat("name")) == (scores, ["a", "b"])
    assert result.mean("scores") == (np.mean(scores[:size]) + scores[size]) / 2
    with pytest.raises(TypeError, match="Leave pad_value out"):
        result.cat("texts", pad_value=0)
    with pytest.raises(TypeError, match="not a tensor or a number"):
        result.mean("texts")


@dataclasses.dataclass
class Parts:
    box: torch.Tensor

    @property
    def double(self):
        return 2 * self.box


def test_dots_reach_fields_positions_and_attributes(either_storage):
    def output(value):
        box = torch.full((2,), value)
        nested = {"parts": Parts(box), "pair": (box, {"x": value}), "a.b": {"c": box}, "a": {"b": -1}}
        return nested | {"object": SimpleNamespace(inner={"box": box}), "absent": None}

    result = collect([output(1.0), output(3.0)])
    for key in ("parts.box", "pair.0", "pair.-2", "a.b.c", "object.inner.box"):
        assert (result.cat(key).tolist(), result.mean(key)) == ([1, 1, 3, 3], 2)
        assert result.stack(key).shape == (2, 2) and key in result.steps[0]
    assert (result.mean("parts.double"), result.cat("pair.1.x").tolist()) == (4, [1, 3])
    assert result.steps[1]["absent.box"] is None
    for key in ("parts.bx", "object.nope", "pair.2", "parts.box.x"):
        assert key not in result.steps[0]
        with pytest.raises(KeyError, match="has no"):
            result.cat(key)
    with pytest.raises(KeyError, match=r"Did you mean 'parts.box'"):
        result.cat("parts.bx")
    with pytest.raises(TypeError, match=r"Name one of \['parts.box'\]"):
        result.cat("parts")


def test_results_print_briefly_and_as_escaped_html():
    name = "<b>\x1b[2J"

    def validation_step(self, batch):
        self.log_dict({name: 0.5} | {f"m{number}": 1.0 for number in range(100)})
        return {"<i>": batch[1], "texts": ["a"] * 4}

    run = trainer(max_epochs=30).fit(net(validation_step=validation_step), loader(4), loader(8))
    assert repr(run).startswith("FitResult: MAX_EPOCHS, 30 epochs, 30 steps\n")
    assert repr(run.last_validation).startswith("EpochResult: validate, epoch 29, 2 steps\n")
    assert "float32 [4, 1]" in repr(run.last_validation)
    for result in (run, run.last_validation):
        text, html = repr(result), result._repr_html_()
        assert len(text.splitlines()) < 20 and "<b>\\x1b[2J" in text and "\x1b" not in text
        assert html.count("<tr>") < 30 and "&lt;b&gt;" in html and "<b>" not in html and "<i>" not in html
    assert repr(run.last_epoch.select(optimizer_idx=1)) == "EpochResult: train, epoch 29, 0 steps"


def test_a_finished_job_that_is_run_again_has_its_last_epochs_scalars():
    def fit():
        return trainer(max_epochs=2, enable_checkpointing=True).fit(
            Net(), loader(), loader(), ckpt_path="last"
        )

    first, again = fit(), fit()
    assert (again.last_epoch.epoch, again.last_epoch.complete, again.history) == (1, True, first.history)
    assert torch.equal(again.last_epoch.stack("loss"), first.last_epoch.stack("loss"))
    assert again.last_validation.mean("loss") == first.last_validation.mean("loss")
