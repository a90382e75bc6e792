"""Where an epoch ends, whatever a loader says of its length."""

import itertools
import math
import sys

import pytest
import torch
from data.loaders import INDICES, LOADERS, Buckets, Subclass, torchdata
from data.reading import BARE, Reader, batches_of
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

import treadle

pytestmark = pytest.mark.filterwarnings("ignore", "error::treadle.utils.messages.TreadleWarning")


def listed(loader, **options):
    return batches_of(loader, torch.Tensor.tolist, **options)


def stream(make, length):
    members = {"__iter__": lambda self: make(self), "__len__": lambda self: length()}
    return type("Stream", (IterableDataset,), members)()


def epochs_with(start_hook, loader, **options):
    """Each epoch's batches, with the length that the Trainer gave during each."""

    class Changes(Reader):
        def on_train_epoch_start(self):
            start_hook(self.current_epoch)

    module = Changes(lambda batch: (module.trainer.num_training_batches, batch.tolist()))
    treadle.Trainer(max_epochs=3, **BARE, **options).fit(module, loader)
    return module.seen


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_data_that_a_start_hook_fills_and_grows_all_runs(kind, workers):
    data = Subset(INDICES, [])
    seen = epochs_with(lambda epoch: data.indices.append(epoch), kind(data, **workers))
    assert seen == [(length, [index]) for length in (1, 2, 3) for index in range(length)]


def test_a_list_that_grows_and_a_fraction_of_it():
    batches = []
    seen = epochs_with(lambda _: batches.extend(torch.ones(2)), batches, limit_train_batches=0.5)
    assert [length for length, _ in seen] == [1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("data", [range(6), stream(lambda _: iter(range(6)), lambda: 6)])
def test_the_batch_size_and_collate_fn_may_change_between_epochs(data):
    def change(epoch):
        loader.batch_sampler.batch_size = 3 - epoch
        loader.collate_fn = lambda items: torch.tensor(items) + 10 * epoch

    loader, expected = DataLoader(data, 6), []
    for epoch in range(3):
        change(epoch)
        expected += [batch.tolist() for batch in loader]
    assert [batch for _, batch in epochs_with(change, loader)] == expected


@pytest.mark.parametrize("kind", [DataLoader, Subclass, torchdata])
@pytest.mark.parametrize(("drop_last", "batches"), [(False, 3), (True, 2)])
def test_an_endless_stream_ends_each_epoch_at_its_length(kind, drop_last, batches):
    loader = kind(stream(lambda _: itertools.count(), lambda: 5), 2, drop_last=drop_last)
    assert listed(loader, max_epochs=2) == [[0, 1], [2, 3], [4, 5]][:batches] * 2


@pytest.mark.parametrize("name", ["endless stream", "endless sampler", "cursor"])
def test_an_endless_loader_goes_on_where_its_epoch_ended(name):
    def make():
        if name != "cursor":
            return LOADERS[name](3)
        data = stream(lambda self: self.cursor, lambda: 12)
        data.cursor = itertools.count()
        return DataLoader(data, 3)

    by_hand = make()
    expected = [batch.tolist() for _ in range(2) for batch in itertools.islice(by_hand, 4)]
    assert listed(make(), max_epochs=2) == expected


def test_the_code_after_a_streams_last_yield_runs():
    def numbers(self):
        yield from (self.offset, self.offset + 1)
        self.offset += 10

    data = stream(numbers, lambda: 2)
    data.offset = 0
    assert listed(DataLoader(data, 2), max_epochs=2) == [[0, 1], [10, 11]]


def test_a_loader_that_starts_again_when_it_has_run_out():
    class Restarting:
        def __init__(self):
            self.batches = iter(torch.arange(2))

        def __len__(self):
            return 2

        def __iter__(self):
            return self

        def __next__(self):
            if (batch := next(self.batches, None)) is None:
                self.batches = iter(torch.arange(2))
                raise StopIteration
            return batch

    assert listed(Restarting(), max_epochs=3) == [0, 1] * 3


@pytest.mark.parametrize("kind", [DataLoader, torchdata])
def test_each_workers_short_last_batch_runs(kind):
    data = stream(lambda _: iter(range(get_worker_info().id, 10, 2)), lambda: 10)
    assert listed(kind(data, 4, num_workers=2)) == [[0, 2, 4, 6], [1, 3, 5, 7], [8], [9]]


@pytest.mark.parametrize("length", [lambda: 1 / 0, lambda: math.inf, lambda: sys.maxsize, lambda: 10**30])
def test_a_length_that_raises_or_is_infinite_is_unknown(length):
    for loader in (
        DataLoader(stream(lambda _: iter(range(2)), length), 2),
        DataLoader(INDICES, 2, sampler=stream(lambda _: iter(range(2)), length)),
        DataLoader(INDICES, batch_sampler=stream(lambda _: iter([[0, 1]]), length)),
    ):
        assert epochs_with(int, loader) == [(math.inf, [0, 1])] * 3


def test_asking_for_the_length_does_not_change_the_order():
    by_hand = Buckets(4)
    expected = [batch for _ in range(2) for batch in iter(by_hand)]
    assert listed(DataLoader(INDICES, batch_sampler=Buckets(4)), max_epochs=2) == expected


def test_a_length_that_is_known_only_once_the_pass_has_begun():
    def batches(_):
        lengths.append(lengths[-1] + 1)
        return iter([[0]] * lengths[-1])

    lengths = [1]
    loader = DataLoader(INDICES, batch_sampler=stream(batches, lambda: lengths[-1]))
    assert len(listed(loader, max_epochs=2)) == 2 + 3


def test_a_batch_that_is_none_is_skipped_and_keeps_its_number():
    class Numbered(Reader):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch_idx)

    trainer = treadle.Trainer(max_epochs=2, accumulate_grad_batches=3, val_check_interval=2, **BARE)
    trainer.fit(module := Numbered(), [torch.ones(1), None] * 2, [None, torch.ones(1)])
    assert (module.seen, trainer.global_step, module.validations) == ([0, 2, 0, 2], 2, 4)
    with pytest.raises(ValueError, match="Every batch of the train loader was None"):
        batches_of(DataLoader(INDICES, 4, collate_fn=lambda _: None))
