import dataclasses
import json
import pickle
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Net, batches, loader, net, trainer

Pair = namedtuple("Pair", "loss extra")


@dataclasses.dataclass(frozen=True)
class Out:
    loss: torch.Tensor
    extra: object


def collect(outputs, sizes=None, **options):
    data = [torch.ones(size) for size in sizes or [1] * len(outputs)]
    return trainer(**options).predict(net(predict_step=lambda self, batch, index: outputs[index]), data)


@pytest.fixture(scope="module")
def ragged():
    """Two optimizers, and batches of 3, 2 and 1 splits."""

    def step(self, batch, optimizer_idx):
        return {"loss": self.layers[3].bias.sum() * 0 + batch.sum() + optimizer_idx, "split": batch[0]}

    def two(self):
        return [torch.optim.SGD(self.layers[index].parameters(), lr=0.1) for index in (0, 3)]

    model = net(training_step=step, configure_optimizers=two, truncated_bptt_steps=2)
    return trainer().fit(model, [torch.ones(1, length) for length in (5, 4, 1)]).last_epoch


def test_two_optimizers_and_ragged_splits(ragged):
    assert len(ragged) == 12
    assert [(step.batch_idx, step.split_idx, step.optimizer_idx) for step in ragged.steps[:3]] == [
        (0, 0, 0),
        (0, 0, 1),
        (0, 1, 0),
    ]
    assert ragged.select(optimizer_idx=0).padded("loss").tolist() == [[2, 2, 1], [2, 2, 0], [1, 0, 0]]
    assert ragged.select(optimizer_idx=1).padded("loss", -1).tolist() == [[3, 3, 2], [3, 3, -1], [2, -1, -1]]
    assert ragged.select(optimizer_idx=0).padded("split")[0].tolist() == [[1, 1], [1, 1], [1, 0]]
    assert ragged.select(optimizer_idx=0, split_idx=1).stack("loss").tolist() == [2, 2]
    assert ragged.select(optimizer_idx=0).mean("loss") == (2 * 8 + 1 * 2) / 10


def test_plain_training_has_the_same_shape():
    result = trainer().fit(Net(), loader(12)).last_epoch
    assert result.select(optimizer_idx=0).padded("loss").shape == (3, 1)
    assert (result.stage, result.epoch, result.complete) == ("train", 0, True)
    assert torch.equal(result.stack(), result.cat("loss"))


@pytest.mark.parametrize("method", ["stack", "cat", "padded", "mean"])
def test_optimizers_and_loaders_are_not_mixed_silently(ragged, method):
    with pytest.raises(ValueError, match=r"select\(optimizer_idx=0\)"):
        getattr(ragged, method)("loss")
    with pytest.raises(ValueError, match=r"select\(dataloader_idx=0\)"):
        getattr(trainer().validate(Net(), [loader(), loader()]), method)()


def test_misreadings_get_a_remedy(ragged):
    one = ragged.select(optimizer_idx=0)
    with pytest.raises(TypeError, match=r"result.metrics.*result.steps"):
        one[0]
    with pytest.raises(KeyError, match="Did you mean 'split'"):
        one.cat("splits")
    with pytest.raises(TypeError, match=r"Name one of \['loss', 'split'\]"):
        one.cat()
    with pytest.raises(ValueError, match="Use cat"):
        one.stack("split")
    with pytest.raises(ValueError, match="None of this result's 0 steps"):
        ragged.select(optimizer_idx=7).mean("loss")


@pytest.mark.parametrize("make", [Out, Pair, lambda loss, extra: OrderedDict(loss=loss, extra=extra)])
def test_an_output_keeps_its_type_and_holds_no_graph(make):
    model = net(
        training_step=lambda self, batch: make(self.loss(batch), [self.layers(batch[0]), "text", 3, None])
    )
    step = trainer().fit(model, batches(4)).last_epoch.steps[0]
    assert type(step.output) is type(make(0, 0))
    predictions, *rest = step["extra"]
    assert torch.equal(predictions, Net().layers(batches(4)[0][0]))
    assert rest == ["text", 3, None]
    assert not (predictions.requires_grad or step.loss.requires_grad)


DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex128,
]
tensors = st.builds(
    lambda shape, dtype, flip: (lambda t: t.movedim(0, -1) if flip and shape else t)(
        (torch.rand(shape) * 9).to(dtype)
    ),
    st.lists(st.integers(0, 40), max_size=2),
    st.sampled_from(DTYPES),
    st.booleans(),
)
leaves = (
    tensors | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, list | tuple | dict):
        return type(value), [
            comparable(item) for item in (value.items() if isinstance(value, dict) else value)
        ]
    return type(value), value


@given(st.lists(trees, min_size=1, max_size=8), st.sampled_from([0, 5000, 2**20]))
def test_any_outputs_come_back_as_they_were(outputs, memory):
    result = collect(outputs, output_memory=memory)
    assert comparable([step.output for step in result]) == comparable(outputs)


def test_numpy_and_other_objects_are_snapshots():
    array, names, lock = np.arange(6.0)[::-2], {"a"}, threading.Lock()

    def step(self, batch):
        names.add("b" if "c" in names else "c")
        normal = torch.distributions.Normal(self.layers[3].bias * 1, 1)
        return {
            "loss": self.loss(batch),
            "array": array,
            "number": np.float32(2),
            "names": names,
            "normal": normal,
        }

    result = trainer().fit(net(training_step=step), batches(1, 1)).last_epoch
    first = result.steps[0].output
    assert (first["array"].tolist(), type(first["number"]), first["names"]) == (
        [5, 3, 1],
        np.float32,
        {"a", "c"},
    )
    assert first["normal"].loc.grad_fn is None
    assert result.cat("array").tolist() == [5, 3, 1] * 2
    assert collect([lock]).steps[0].output is lock


def test_a_buffer_that_changes_later_gives_the_value_at_the_time():
    def step(self, batch):
        self.count += 1
        self.log("count", self.count[0], on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": self.loss(batch), "count": self.count, "bias": self.layers[3].bias}

    run = trainer().fit(net(training_step=step, count=torch.zeros(2)), batches(1, 1, 1))
    assert run.last_epoch.stack("count")[:, 0].tolist() == [1, 2, 3]
    assert run.last_epoch.steps[0]["bias"] == Net().layers[3].bias
    assert run.metrics["count"] == 6


def test_cat_and_mean_pass_over_none_and_weigh_by_size():
    outputs = [(torch.ones(3, 2), 1.0), None, (torch.zeros(1, 2), 5)]
    result = collect(outputs, sizes=[3, 9, 1])
    assert (len(result), result.cat(0).shape, result.mean(0), result.mean(-1)) == (3, (4, 2), 0.75, 2.0)
    parts = [torch.randn(2, length, 3) for length in (4, 4, 1)]
    assert torch.equal(collect(parts).cat(dim=-2), torch.cat(parts, 1))


def test_results_are_immutable_and_can_be_pickled():
    run = trainer().fit(Net(), loader(), loader())
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.last_epoch.complete = False
    with pytest.raises(TypeError, match="cannot be changed"):
        run.metrics["val"] = 0
    losses = run.last_epoch.stack("loss").clone()
    run.last_epoch.stack("loss").zero_()
    run.last_epoch.steps[0].loss.zero_()
    assert torch.equal(pickle.loads(pickle.dumps(run)).last_epoch.stack("loss"), losses)
    assert json.loads(json.dumps(run.history)) == [{"val": run.metrics["val"]}]
