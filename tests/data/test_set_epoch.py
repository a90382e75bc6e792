"""`set_epoch` reaches all that has it, and leaves a user's own call alone."""

import pytest
import torch
from data.loaders import INDICES, LOADERS, ByEpoch, Shards, Subclass, Wrapper
from data.reading import BARE, Reader, batches_of
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, DistributedSampler, Subset

import treadle

pytestmark = pytest.mark.filterwarnings("ignore", "error::treadle.utils.messages.TreadleWarning")
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Offset(Wrapper):
    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch + 100)


def distributed():
    return DistributedSampler(INDICES, 1, 0)


# What has `set_epoch`, and a loader around it.
WRAPPED = {
    "sampler": (distributed, lambda inner: DataLoader(INDICES, 6, sampler=Wrapper(Wrapper(inner)))),
    "forwarded": (lambda: Offset(distributed()), lambda outer: DataLoader(INDICES, 6, sampler=outer)),
    "dataset": (ByEpoch, lambda inner: DataLoader(ConcatDataset([Subset(inner, [1, 2])]), 6)),
    "stream": (Shards, lambda inner: DataLoader(ChainDataset([inner]), 6)),
    "wrapped loader": (ByEpoch, lambda inner: Wrapper(DataLoader(inner, 6))),
    "dataset in workers": (ByEpoch, lambda inner: DataLoader(Subset(inner, [1, 2]), 6, **PERSISTENT)),
    "stream in workers": (Shards, lambda inner: DataLoader(inner, 6, **PERSISTENT)),
    "subclass's workers": (ByEpoch, lambda inner: Subclass(inner, 6, **PERSISTENT)),
}


def by_hand(make_loader, target_of, epochs):
    batches = []
    for epoch in epochs:
        target_of(loader := make_loader()).set_epoch(epoch)
        batches += [batch.tolist() for batch in loader]
    return batches


@pytest.mark.parametrize("name", WRAPPED)
def test_it_reaches_through_wrappers_and_into_workers(name):
    make, wrap = WRAPPED[name]
    target = make()
    expected = by_hand(lambda: wrap(target), lambda _: target, range(3))
    assert batches_of(wrap(make()), torch.Tensor.tolist, max_epochs=3) == expected


@pytest.mark.parametrize("workers", [{}, PERSISTENT])
def test_a_hugging_face_stream_is_shuffled_anew_in_each_epoch(workers):
    def make():
        return LOADERS["hf shuffled"](12, **workers)

    expected = by_hand(make, lambda loader: loader.dataset, range(2))
    assert batches_of(make(), torch.Tensor.tolist, max_epochs=2) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("hook", "epochs"), [("on_train_epoch_start", [50, 51, 52]), ("on_train_epoch_end", [0, 50, 51])]
)
@pytest.mark.parametrize("stops", [[-1], [1, 2, 3, -1]])
def test_a_users_own_call_is_not_undone(hook, epochs, stops):
    def call(self):
        self.data.set_epoch(self.current_epoch + 50)

    seen = []
    for stop in stops:
        module = type("Calls", (Reader,), {hook: call})(torch.Tensor.tolist)
        module.data = Shards()
        trainer = treadle.Trainer(**BARE | {"enable_checkpointing": True}, max_epochs=3, max_steps=stop)
        trainer.fit(module, DataLoader(module.data, 6), ckpt_path="last")
        seen += module.seen
    assert seen == by_hand(lambda: DataLoader(Shards(), 6), lambda loader: loader.dataset, epochs)


def test_a_second_fit_begins_at_epoch_0_again():
    loader = DataLoader(Shards(), 6)
    first, second = (batches_of(loader, torch.Tensor.tolist, max_epochs=2) for _ in range(2))
    assert first == second
