"""Indexing a TensorDataset at once gives what collating its samples gives, or steps aside."""

import numpy as np
import pytest
import torch
from data.reading import batches_of
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, Subset, TensorDataset, random_split
from torch.utils.data._utils.collate import default_collate_fn_map

X, Y = torch.arange(24.0).view(6, 2, 2), torch.arange(6)
PLAIN = TensorDataset(X, Y)


class Shifted(TensorDataset):
    def __getitem__(self, index):
        return tuple(tensor[index] + 1 for tensor in self.tensors)


class Reversed(Subset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Marked(torch.Tensor):
    pass


def details(batch):
    return type(batch), [(type(t), t.dtype, t.stride(), t.requires_grad, t.tolist()) for t in batch]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        pytest.param(PLAIN, {}, id="plain"),
        pytest.param(Subset(Subset(PLAIN, [5, 3, 1, 0, 2]), range(4, 0, -1)), {}, id="subsets"),
        pytest.param(random_split(PLAIN, [5, 1])[0], {}, id="split"),
        pytest.param(Subset(PLAIN, np.array([4, 2, 0])), {}, id="numpy indices"),
        pytest.param(Subset(PLAIN, torch.tensor([4, 2, 0])), {}, id="tensor indices"),
        pytest.param(Subset(PLAIN, [-1, -6, 2]), {}, id="negative indices"),
        pytest.param(Shifted(X, Y), {}, id="subclass"),
        pytest.param(Reversed(PLAIN, [0, 1, 2]), {}, id="subset's subclass"),
        pytest.param(PLAIN, {"collate_fn": lambda samples: samples[0]}, id="collate"),
        pytest.param(PLAIN, {"batch_size": None}, id="unbatched"),
        pytest.param(PLAIN, {"batch_size": 1, "batch_sampler": [(0, 1), range(2, 5)]}, id="other batches"),
        pytest.param(PLAIN, {"sampler": [slice(0, 2), slice(3, 5)]}, id="slices"),
        pytest.param(TensorDataset(X.transpose(1, 2)), {}, id="strided"),
        pytest.param(TensorDataset(X.clone().requires_grad_()), {}, id="gradient"),
        pytest.param(TensorDataset(X.as_subclass(Marked)), {}, id="tensor subclass"),
    ],
)
def test_batches_equal_torchs(dataset, options):
    loader = DataLoader(dataset, **{"batch_size": 4} | options)
    assert batches_of(loader, details) == list(map(details, loader))


def test_a_plain_dataset_is_not_read_sample_by_sample(monkeypatch):
    monkeypatch.setattr(torch, "stack", None)
    assert batches_of(DataLoader(PLAIN, 4), lambda batch: batch[1].tolist()) == [[0, 1, 2, 3], [4, 5]]


def test_patches_of_torch_are_not_gone_around(monkeypatch):
    patches = [
        (TensorDataset, "__getitem__", lambda self, index: (X[0], Y[0])),
        (Subset, "__getitems__", lambda self, indices: [self[0]] * len(indices)),
        (SequentialSampler, "__iter__", lambda self: iter([2, 1, 0])),
        (BatchSampler, "__iter__", lambda self: iter([[2], [1]])),
        (DataLoader, "__iter__", lambda self: iter([[X, Y]])),
    ]
    loader = DataLoader(Subset(PLAIN, [1, 2, 3]), 2)
    for patch in patches:
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            assert batches_of(loader, details) == list(map(details, loader))
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda items, collate_fn_map: sum(items))
    assert batches_of(loader, details) == list(map(details, loader))


@pytest.mark.parametrize("replaced", ["tensors", "indices"])
def test_what_a_step_replaces_is_read_in_the_next_batch(replaced):
    def run(loop):
        subset = Subset(TensorDataset(Y), range(6))

        def look(batch):
            if replaced == "tensors":
                subset.dataset.tensors = (torch.ones(6, requires_grad=True),)
            else:
                subset.indices = [0] * 6
            return details(batch)

        return loop(DataLoader(subset, 3), look)

    assert run(batches_of) == run(lambda loader, look: list(map(look, loader)))


def test_a_step_that_changes_its_batch_leaves_the_dataset_alone():
    dataset = TensorDataset(torch.ones(4))
    batches_of(DataLoader(dataset, 2), lambda batch: batch[0].zero_())
    assert dataset.tensors[0].tolist() == [1, 1, 1, 1]


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        batches_of(DataLoader(PLAIN, 2, sampler=[0, 6]))
