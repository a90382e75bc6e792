import random

import numpy as np
import pytest
import torch
from data.reading import BARE, Reader, batches_of
from torch.utils.data import DataLoader, Dataset, IterableDataset

import treadle
from treadle.data.combined import CombinedLoader


class StopsAtNine(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index == 9:
            raise StopIteration
        return index


class Misjudged(IterableDataset):
    def __init__(self, claimed):
        self.claimed = claimed

    def __len__(self):
        return self.claimed

    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_dataset_is_an_error(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        batches_of(DataLoader(StopsAtNine(), 4, num_workers=workers))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("claimed", [0, 10, 40])
def test_an_epoch_ends_with_its_data_at_the_latest(claimed):
    module = Reader()
    trainer = treadle.Trainer(max_epochs=1, accumulate_grad_batches=3, **BARE)
    trainer.fit(module, DataLoader(Misjudged(claimed), 2), [torch.ones(1)])
    assert torch.cat(module.seen).tolist() == list(range(10))
    assert (trainer.global_step, module.weight.item(), module.validations) == (2, 2, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "is empty"),
        (lambda: DataLoader([]), "is empty"),
        (lambda: DataLoader([1], 2, drop_last=True), "drop_last"),
        (lambda: iter(()), "is empty"),
        (lambda: (torch.ones(1) for _ in range(2)), "used up"),
        (StopsAtNine, "Wrap it in a DataLoader"),
        (lambda: 3, "iterable of batches"),
    ],
)
def test_data_that_gives_no_batches_is_an_error_that_says_why(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        batches_of(make(), max_epochs=2)


def test_a_generator_goes_on_across_limited_epochs_and_a_resume():
    def numbers():
        return map(torch.tensor, range(100))

    options = {"limit_train_batches": 3, "enable_checkpointing": True, "ckpt_path": "last"}
    first = batches_of(numbers(), int, max_epochs=2, **options)
    second = batches_of(numbers(), int, max_epochs=4, max_steps=8, **options)
    assert first + second + batches_of(numbers(), int, max_epochs=4, **options) == list(range(12))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("min_size", [(0, 0), (1, 1)]),
        ("max_size", [(0, 0), (1, 1), (2, None)]),
        ("max_size_cycle", [(0, 0), (1, 1), (2, 0)]),
    ],
)
def test_loaders_are_combined_as_lightning_does(mode, expected):
    loaders = CombinedLoader({"a": DataLoader(range(3)), "b": DataLoader(range(2))}, mode)
    found = batches_of(
        loaders, lambda batch: tuple(part if part is None else int(part) for part in batch.values())
    )
    assert found == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_nested_loaders_are_flattened_as_lightning_does(mode):
    from lightning.pytorch.utilities import CombinedLoader as Peer

    loaders = {"pair": [DataLoader(range(3)), {"x": DataLoader(range(2))}], "one": DataLoader(range(5))}
    assert batches_of(CombinedLoader(loaders, mode)) == [batch for batch, *_ in iter(Peer(loaders, mode))]


def test_nested_evaluation_loaders_run_one_after_another():
    class Counts(treadle.Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("batches", 1.0, reduce_fx="sum")

    loaders = {"pair": [DataLoader(range(3)), DataLoader(range(2))], "one": DataLoader(range(5))}
    metrics = treadle.Trainer(**BARE).validate(Counts(), loaders, verbose=False).metrics
    assert dict(metrics) == {"batches/pair.0": 3, "batches/pair.1": 2, "batches/one": 5}


def test_a_replay_that_may_not_be_exact_says_so(monkeypatch):
    class Drawing:
        def __iter__(self):
            return (torch.rand(1) for _ in range(9))

    monkeypatch.setattr("treadle.data.iterators._MAX_RNG_RECORDS", 4)
    batches_of(Drawing(), torch.rand_like, max_steps=6, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="generator of its own"):
        assert len(batches_of(Drawing(), torch.rand_like, ckpt_path="last")) == 3


@pytest.mark.parametrize("draw", [torch.rand, np.random.rand, lambda _: [random.random()]])
def test_a_stream_that_first_draws_late_is_resumed_exactly(draw):
    class Shards:
        def __iter__(self):
            yield from map(torch.tensor, range(40))
            offset = float(draw(1)[0])  # As in shuffling the second shard.
            yield from (torch.tensor(offset + index) for index in range(10))

    def read(**options):
        treadle.seed_everything(0)
        return batches_of(Shards(), lambda batch: (float(batch), float(draw(1)[0])), **options)

    assert read(max_steps=44, enable_checkpointing=True) + read(ckpt_path="last") == read()
